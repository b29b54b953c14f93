"""Connectionist temporal classification: the loss of a sequence of labels, summed over its alignments in time.

An alignment is a path through states, which are the labels with a blank before, between and after them. At each step it
stays, moves on by one, or skips a blank that lies between two different labels.
"""

import math
from collections.abc import Sequence

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, integer, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating_input, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.nn.loss import reduced
from minitensor.ops.tensor.creation import arange
from minitensor.ops.tensor.indexing import gathering
from minitensor.ops.tensor.joining import cat, stack
from minitensor_kernels import expression
from minitensor_kernels.expression import Buffer, call
from minitensor_kernels.plan import Plan

Lengths = Tensor | Sequence[int] | int

_STEPS_AT_ONCE = 32  # a call has a pass for each step, and each new shape is planned anew


def _advance(plan: Plan, out: Buffer, start: Buffer, emitted: Buffer, may_skip: Buffer) -> None:
    steps, batch, states = out.shape
    leaving = plan.temporary(out.dtype, [batch, 2 + states])
    skipping, moving, staying = (leaving.slice(1, first, states) for first in range(3))
    skipped = expression.where(may_skip, skipping, -math.inf)
    peak = call("maximum", call("maximum", staying, moving), skipped)
    peak = expression.where(peak > -math.inf, peak, 0)
    total = peak + call("log", call("exp", staying - peak) + call("exp", moving - peak) + call("exp", skipped - peak))
    plan.map({leaving: -math.inf})
    for step in range(steps):
        plan.map({staying.unsqueeze(0): (out.slice(0, step - 1, 1) if step else start) + emitted.slice(0, step, 1)})
        plan.map({out.slice(0, step, 1): total})


CTC_ADVANCE = Op("ctc_advance", "start emitted may_skip", lambda start, emitted, may_skip: emitted.like(), _advance)


def _bad_label(value: int, log_probs: Spec, *_: object) -> Exception:
    return IndexError(f"ctc_loss: label {value} is not among the {log_probs.shape[2]} classes")


def _bad_length(value: int, allowed: Spec, *_: object) -> Exception:
    return RuntimeError(
        f"ctc_loss: a length must be from 0 to the {allowed.numel - 1} that there is room for, not {value}"
    )


CTC_EMIT, CTC_LENGTH = gathering("ctc_emit", _bad_label), gathering("ctc_length", _bad_length)


def _emitted(log_probs: Tensor, states: Tensor) -> Tensor:
    return apply(CTC_EMIT, (log_probs, states.expand(len(log_probs), -1, -1)), (2,))


def _arrivals(emitted: Tensor, states: Tensor) -> Tensor:
    """[T + 1, N, states]: the log-probability of all the paths that reach a state at a step, before it emits."""
    numbers = arange(states.shape[1], device=states.device)
    may_skip = (numbers >= 2) & (states != states.roll(2, 1))
    parts = [emitted.new_zeros(1, *states.shape).masked_fill(numbers >= 2, -math.inf)]
    for first in range(0, len(emitted), _STEPS_AT_ONCE):
        parts.append(apply(CTC_ADVANCE, (parts[-1][-1:], emitted[first : first + _STEPS_AT_ONCE], may_skip)))
    return cat(parts)


def _grad(
    g: Tensor, log_probs: Tensor, losses: Tensor, arrivals: Tensor, states: Tensor, steps: Tensor, last: Tensor
) -> Tensor:
    """The paths that leave a state are those that reach it in the problem turned round.

    Like PyTorch's, this is the slope for the scores that `log_softmax` was given: it adds the probabilities, which the
    gradient of `log_softmax` then takes away.
    """
    if mode.current().grad_enabled:
        raise NotImplementedError("ctc_loss: its gradient cannot be differentiated, so create_graph must be False")
    emitted = _emitted(log_probs, states)
    earlier = (steps - 1 - arange(len(emitted), device=g.device).unsqueeze(1)).unsqueeze(2)
    mirrored = last.unsqueeze(1) - arange(states.shape[1], device=g.device)
    times, places = (index.clamp(min=0).expand(emitted.shape) for index in (earlier, mirrored))

    def turned(x: Tensor) -> Tensor:
        return x.gather(0, times).gather(2, places)

    departures = turned(_arrivals(turned(emitted), states.gather(1, mirrored.clamp(min=0))))
    shares = where(mirrored >= 0, (arrivals[:-1] + emitted + departures + losses.unsqueeze(1)).exp(), 0)
    slopes = log_probs.exp().scatter_add_(2, states.expand(shares.shape), -shares)
    is_impossible, g = (losses == math.inf).unsqueeze(1), g.unsqueeze(1)
    return where(earlier >= 0, where(is_impossible, where(g == 0, g, math.nan), slopes * g), 0)


# It passes on losses that are known already, and gives them their gradient.
CTC_LOSS = Op(
    "ctc_loss",
    "log_probs losses arrivals states steps last",
    lambda log_probs, losses, *_: losses.like(),
    lambda plan, out, log_probs, losses, *_: plan.map({out: losses}),
    {"log_probs": _grad},
)


def _per_sample(name: str, lengths: Lengths, log_probs: Tensor) -> Tensor:
    if not isinstance(lengths, Tensor):
        lengths = log_probs.new_tensor(integers("ctc_loss", name, lengths), dtype=dtypes.int64)
    if lengths.is_floating_point() or lengths.numel() != log_probs.shape[1]:
        raise RuntimeError(f"ctc_loss: {name} must be {log_probs.shape[1]} integers, got {lengths._spec}")
    return lengths.reshape(-1).to(log_probs.device, dtypes.int64)


def _at_most(lengths: Tensor, limit: int) -> Tensor:
    return apply(CTC_LENGTH, (arange(limit + 1, device=lengths.device), lengths), (0,))


def _as_rows(targets: Tensor, lengths: Tensor) -> Tensor:
    """Sequences that lay end to end. Their lengths decide a shape, so they are read."""
    sizes = lengths.tolist()
    if sum(sizes) != len(targets) or min(sizes, default=0) < 0:
        raise RuntimeError(f"ctc_loss: target_lengths {sizes} do not add up to the {len(targets)} labels of targets")
    places = (lengths.cumsum(0) - lengths).unsqueeze(1) + arange(max(sizes, default=0), device=targets.device)
    return targets[places.clamp(max=len(targets) - 1)]


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log-probability of sequences of labels, under the `log_softmax` of scores [T, N, C] or [T, C].

    `targets` is [N, S], or all the sequences end to end. "mean" first divides each loss by its target's length. With
    `zero_infinity`, a target that is too long for its input counts as zero.
    """
    op = "ctc_loss"
    scores, labels = floating_input(op, log_probs, "log_probs"), require_tensor(op, targets, "targets")
    x = widen(log_probs.unsqueeze(1) if scores.ndim == 2 else log_probs)
    if x.ndim != 3 or labels.ndim not in (1, 2) or labels.shape[:-1] not in ((), x.shape[1:2]):
        raise RuntimeError(
            f"{op}: expected log_probs of shape [T, N, C] or [T, C], and targets of [N, S] or [total], "
            f"got {list(scores.shape)} and {list(labels.shape)}"
        )
    if not 0 <= integer(op, "blank", blank) < x.shape[2]:
        raise RuntimeError(f"{op}: blank {blank} is not among the {x.shape[2]} classes")
    steps = _at_most(_per_sample("input_lengths", input_lengths, x), len(x))
    lengths, targets = _per_sample("target_lengths", target_lengths, x), targets.to(x.device, dtypes.int64)
    if labels.ndim == 1:
        targets = targets.unsqueeze(0) if scores.ndim == 2 else _as_rows(targets, lengths)
    (batch, longest), last = targets.shape, 2 * _at_most(lengths, targets.shape[1])
    targets = where(arange(longest, device=x.device) < lengths.unsqueeze(1), targets, blank)
    blanks = targets.new_full((batch, 1), blank)
    states = cat([stack([blanks.expand(batch, longest), targets], 2).flatten(1), blanks], 1)
    arrivals = _arrivals(_emitted(x.detach(), states), states)
    losses = -arrivals[steps, arange(batch, device=x.device), last]
    losses = apply(CTC_LOSS, (x, losses, arrivals, states, steps, last))
    losses = where(losses == math.inf, 0, losses) if zero_infinity else losses
    losses = losses / lengths.clamp(min=1) if reduction == "mean" else losses
    total = reduced(op, losses.squeeze(0) if scores.ndim == 2 else losses, reduction)
    return total if mode.is_autocasting(x.device.type) else total.to(scores.dtype)
