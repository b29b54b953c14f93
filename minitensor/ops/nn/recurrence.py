"""A run of a recurrent network's steps as one op forward, and one backward.

The inputs' share of the gates is one product for the whole run, and so is each weight's gradient. A step is then one
product, with weights that are packed once, and one map.

Only an op's first output has a gradient, so that holds every state: [parts, steps + 1, batch, hidden], in the order of
time, with the given state before the first step. A projected h fills only the first of its columns.
"""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.forms import cast_as_for
from minitensor.ops.common.pointwise import floats_only, same_dtype
from minitensor.ops.math.comparison import where
from minitensor.ops.math.matmul import LINEAR, linear
from minitensor.ops.nn.recurrent_cells import CELLS, Cell, Maths, Values
from minitensor.ops.tensor.joining import cat, stack
from minitensor_kernels import expression
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan

State = tuple[Tensor, ...]  # (h,), or for an LSTM (h, c)

_STRETCH_ROWS = 1024
_ON_EXPRESSIONS = Maths(partial(call, "sigmoid"), partial(call, "tanh"), expression.where)
_ON_TENSORS = Maths(lambda x: x.sigmoid(), lambda x: x.tanh(), where)


class Weights(NamedTuple):
    """Of one layer in one direction."""

    ih: Tensor
    hh: Tensor
    ih_bias: Tensor | None = None
    hh_bias: Tensor | None = None
    projection: Tensor | None = None

    def autocast(self) -> "Weights":
        return Weights(*cast_as_for(LINEAR, *self))  # type: ignore[arg-type]


def _times(steps: int, reverse: bool) -> list[tuple[int, int, int]]:
    """In the order of the work: each step, and the places of the states before and after it."""
    return [(t, t + 1, t) for t in reversed(range(steps))] if reverse else [(t, t, t + 1) for t in range(steps)]


# The kernels


def _at(x: Buffer, *indices: int) -> Buffer:
    for index in indices:
        x = x.slice(0, index, 1).restride(x.shape[1:], x.strides[1:])
    return x


def _split(x: Buffer, count: int) -> list[Buffer]:
    size = x.shape[-1] // count
    return [x.slice(-1, gate * size, size) for gate in range(count)]


def _state_at(states: Buffer, place: int, width: int) -> list[Buffer]:
    h, *rest = (_at(states, part, place) for part in range(states.shape[0]))
    return [h.slice(1, 0, width), *rest]


def _rows(share: range, dim: int, *buffers: Buffer | None) -> list[Any]:
    return [x and x.slice(dim, share.start, len(share)) for x in buffers]


def _if_live(live: Buffer | None, step: int, value: Expr, otherwise: Expr | float) -> Expr:
    return expression.where(_at(live, step).unsqueeze(1), value, otherwise) if live else value


def _recur(
    plan: Plan,
    states: Buffer,
    kept: Buffer,
    x: Buffer,
    h: Buffer,
    c: Buffer | None,
    ih: Buffer,
    hh: Buffer,
    ih_bias: Buffer | None,
    hh_bias: Buffer | None,
    projection: Buffer | None,
    live: Buffer | None,
    kind: str,
    reverse: bool,
    keeps: bool,
) -> None:
    if not states.numel:
        return
    cell, (steps, batch, features), width = CELLS[kind], x.shape, hh.shape[1]
    # The inputs' share is found for a stretch of steps at a time, unless all the gates are kept anyway.
    times, stretch = _times(steps, reverse), max(steps if keeps else _STRETCH_ROWS // batch, 1)
    entry, recurrent = (plan.multiplier(weight.permute(1, 0), steps) for weight in (ih, hh))
    projector = plan.multiplier(projection.permute(1, 0), steps) if projection else None
    # Sums that stay in float32 can take the biases, and the inputs' share, while they are still in registers.
    is_summed, bias = bool(cell.adds_shares and entry.packed and recurrent.packed), None
    if is_summed and (biases := [given.widen() for given in (ih_bias, hh_bias) if given]):
        bias = plan.compute(reduce(operator.add, biases), hh.shape[:1])

    def biased(product: Buffer, bias: Buffer | None) -> Values:
        gates = _split(product, cell.gates)
        return [*map(operator.add, gates, _split(bias, cell.gates))] if bias else [gate.widen() for gate in gates]

    def shares_at(step: int, from_input: Buffer, h: Buffer) -> tuple[Values, Values]:
        if is_summed:
            return biased(plan.multiply(h, recurrent, from_input, step), None), [expression.number(-0.0)] * cell.gates
        return biased(from_input, ih_bias), biased(plan.multiply(h, recurrent, turn=step), hh_bias)

    def run(states: Buffer, kept: Buffer, x: Buffer, live: Buffer | None, h: Buffer, c: Buffer | None) -> None:
        rows, first = h.shape[0], _state_at(states, times[0][1], width)
        factor, wide = plan.temporary(x.dtype, h.shape), plan.temporary(x.dtype, first[-1].shape)
        plan.map_each([{first[0]: h, factor: h}, *([{first[1]: c}] if c else [])])

        def take_step(from_input: Buffer, step: int, earlier: int, later: int) -> None:
            before, after = _state_at(states, earlier, width), _state_at(states, later, width)
            (new_h, *new_c), keep = cell.forward(_ON_EXPRESSIONS, *shares_at(step, from_input, factor), before)
            assignments = {_at(kept, at, step): value for at, value in enumerate([*keep, new_h][: kept.shape[0]])}
            if new_c:
                assignments[after[1]] = _if_live(live, step, new_c[0], before[1])
            if projector:
                plan.map(assignments | {wide: new_h})
                assignments, new_h = {}, plan.multiply(wide, projector)
            plan.map(assignments | dict.fromkeys((after[0], factor), _if_live(live, step, new_h, before[0])))

        for done in range(0, steps, stretch):
            start, count = min(times[done : done + stretch])[0], min(stretch, steps - done)
            with plan.scope():
                inputs = plan.dense(x.slice(0, start, count)).reshape(count * rows, features)
                from_inputs = plan.multiply(inputs, entry, bias).reshape(count, rows, hh.shape[0])
                for time in times[done : done + stretch]:
                    with plan.scope():
                        take_step(_at(from_inputs, time[0] - start), *time)

    for share in plan.shares(batch, recurrent):
        run(*_rows(share, 2, states, kept), *_rows(share, 1, x, live), *_rows(share, 0, h, c))
    plan.map({_at(states, 0).slice(2, width, states.shape[3] - width): 0})


def _recur_backward(
    plan: Plan,
    dinput: Buffer,
    dhidden: Buffer,
    dprojected: Buffer,
    dfirst: Buffer,
    g: Buffer,
    states: Buffer,
    kept: Buffer,
    hh: Buffer,
    projection: Buffer | None,
    live: Buffer | None,
    kind: str,
    reverse: bool,
) -> None:
    if not states.numel:
        return
    cell, (steps, batch, _), width = CELLS[kind], dinput.shape, hh.shape[1]
    times, dhidden = _times(steps, reverse), dinput if cell.adds_shares else dhidden
    recurrent, projector = plan.multiplier(hh, steps), plan.multiplier(projection, steps) if projection else None
    zero = expression.number(0.0)

    def run(*buffers: Any) -> None:
        g, states, kept, dfirst, dinput, dhidden, dprojected, live = buffers
        # The gradient of the state that the next step back made, less what h gets through the gates that followed.
        carried = [plan.compute(part.widen(), part.shape) for part in _state_at(g, times[-1][2], width)]

        def totals_after(following: int | None) -> list[Expr]:
            recalled = None if following is None else plan.multiply(_at(dhidden, following), recurrent, turn=following)
            return [carried[0] + recalled if recalled else carried[0], *carried[1:]]

        following = None
        for step, earlier, later in reversed(times):
            with plan.scope():
                totals, given, following = totals_after(following), _state_at(g, earlier, width), step
                gradients = [_if_live(live, step, total, 0) for total in totals]
                if projector:
                    passed = given[0] + _if_live(live, step, zero, totals[0])
                    plan.map({_at(dprojected, step): gradients[0], carried[0]: passed})
                    gradients[0] = plan.multiply(_at(dprojected, step), projector)
                before, after = _state_at(states, earlier, width), _state_at(states, later, width)
                keep = [_at(kept, at, step) for at in range(cell.kept)]
                slopes = cell.backward(_ON_EXPRESSIONS, gradients, keep, before, after)
                assignments = dict(zip(_split(_at(dinput, step), cell.gates), slopes.from_input, strict=True))
                if not cell.adds_shares:
                    assignments |= zip(_split(_at(dhidden, step), cell.gates), slopes.from_hidden, strict=True)
                for part in range(bool(projector), cell.parts):
                    passed = _if_live(live, step, slopes.state[part] or zero, totals[part])
                    assignments[carried[part]] = given[part] + passed
                plan.map(assignments)
        firsts = zip(_state_at(dfirst, 0, width), totals_after(following), strict=True)
        plan.map_each([{part: total} for part, total in firsts])

    for share in plan.shares(batch, recurrent):
        run(*_rows(share, 2, g, states, kept, dfirst), *_rows(share, 1, dinput, dhidden, dprojected, live))
    plan.map({_at(dfirst, 0, 0).slice(1, width, dfirst.shape[3] - width): 0})


def _infer(
    x: Spec,
    h: Spec,
    c: Spec | None,
    ih: Spec,
    hh: Spec,
    ih_bias: Spec | None,
    hh_bias: Spec | None,
    projection: Spec | None,
    live: Spec | None,
    kind: str,
    reverse: bool,
    keeps: bool,
) -> tuple[Spec, Spec]:
    weights = {"weight_ih": ih, "weight_hh": hh, "bias_ih": ih_bias, "bias_hh": hh_bias, "weight_hr": projection}
    same_dtype(input=x, **weights)
    if widened(floats_only(x).name) != widened(same_dtype(h=h, c=c).name):
        same_dtype(input=x, h=h)
    cell, (steps, batch, features), width, hidden = CELLS[kind], x.shape, h.shape[1], (c or h).shape[1]
    rows = cell.gates * hidden
    wanted = (rows, features), (rows, width), (rows,), (rows,), (width, hidden)
    for (name, weight), shape in zip(weights.items(), wanted, strict=True):
        if weight and weight.shape != shape:
            raise RuntimeError(f"{name} must have the shape {list(shape)}, not {list(weight.shape)}")
    count = cell.kept + bool(projection) if keeps else 0
    return h.like((cell.parts, steps + 1, batch, hidden)), x.like((count, steps, batch, hidden))


def _infer_backward(
    g: Spec, states: Spec, kept: Spec, hh: Spec, projection: Spec | None, live: Spec | None, kind: str, reverse: bool
) -> tuple[Spec, ...]:
    """The gradients of the gates' two shares, of the projected h, and of the given state. Some may be empty."""
    (parts, _, batch, hidden), steps = states.shape, kept.shape[1]
    widths = hh.shape[0], 0 if CELLS[kind].adds_shares else hh.shape[0], hh.shape[1] if projection else 0
    return *(hh.like((steps, batch, width)) for width in widths), states.like((parts, 1, batch, hidden))


def _cost(steps: int, batch: int, *weights: Spec | None) -> int:
    return 2 * steps * batch * sum(weight.numel for weight in weights if weight)


RECURRENCE_GRAD = Op(
    "recurrence_grad",
    "g states kept hh projection live",
    _infer_backward,
    _recur_backward,
    attrs="kind reverse",
    outputs="dinput dhidden dprojected dfirst",
    optional="projection live",
    cost=lambda outputs, inputs, *_: _cost(*outputs[0].shape[:2], *inputs[3:5]),
)


# The same in simple ops, for second derivatives and for complex numbers


def _parts(state: Tensor, width: int) -> list[Tensor]:
    """h, of this width, and any c."""
    h, *rest = state.unbind(0)
    return [h if h.shape[-1] == width else h[..., :width], *rest]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """The reverse of `_parts`."""
    (h, *rest), missing = parts, parts[-1].shape[-1] - parts[0].shape[-1]
    return stack([cat([h, h.new_zeros(len(h), missing)], 1) if missing else h, *rest])


def _spelled_step(cell: Cell, x: Tensor, before: Values, weights: Weights) -> tuple[Values, Values]:
    shares = linear(x, weights.ih, weights.ih_bias), linear(before[0].to(x.dtype), weights.hh, weights.hh_bias)
    return cell.forward(_ON_TENSORS, *(share.chunk(cell.gates, -1) for share in shares), before)  # type: ignore[call-arg]


def _spelled(cell: Cell, x: Tensor, state: State, weights: Weights, live: Tensor | None, reverse: bool) -> Tensor:
    states = [state]
    for step, _, _ in _times(len(x), reverse):
        (h, *c), _ = _spelled_step(cell, x[step], states[-1], weights)
        new = zip((h if weights.projection is None else linear(h, weights.projection), *c), states[-1], strict=True)
        states.append(tuple(a if live is None else where(live[step, :, None], a, b) for a, b in new))
    return stack([_joined(state) for state in states[:: -1 if reverse else 1]], 1)


def _spelled_backward(
    cell: Cell, g: Tensor, states: Tensor, keep: Values, weights: Weights, live: Tensor | None, reverse: bool
) -> tuple[Tensor, ...]:
    """The results of RECURRENCE_GRAD, with all of them filled in."""
    hh, projection, times = weights.hh, weights.projection, _times(g.shape[1] - 1, reverse)
    given, passed = ([_parts(state, hh.shape[1]) for state in x.unbind(1)] for x in (g, states))
    totals, kept, found = given[times[-1][2]], [value.unbind(0) for value in keep], []
    for step, earlier, later in reversed(times):
        gradients = totals if live is None else [where(live[step, :, None], total, 0) for total in totals]
        dprojected = gradients[0].to(hh.dtype)
        gradients = gradients if projection is None else [dprojected @ projection, gradients[1]]
        slopes = cell.backward(_ON_TENSORS, gradients, [value[step] for value in kept], passed[earlier], passed[later])
        found.append((*(cat(list(gates), 1).to(hh.dtype) for gates in slopes[:2]), dprojected))
        skipped = [0] * len(totals) if live is None else [where(live[step, :, None], 0, total) for total in totals]
        totals = [
            a + b + (0 if c is None else c) for a, b, c in zip(given[earlier], skipped, slopes.state, strict=True)
        ]
        totals[0] = totals[0] + found[-1][1] @ hh
    return *(stack(each) for each in zip(*found[:: 1 if reverse else -1], strict=True)), _joined(totals).unsqueeze(1)


def _gradients(
    g: Tensor,
    states: Tensor,
    kept: Tensor,
    x: Tensor,
    ih: Tensor,
    hh: Tensor,
    ih_bias: Tensor | None,
    hh_bias: Tensor | None,
    projection: Tensor | None,
    live: Tensor | None,
    kind: str,
    reverse: bool,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    cell, width = CELLS[kind], hh.shape[1]
    before = _parts(states.narrow(1, int(reverse), len(x)), width)
    if mode.current().grad_enabled:
        weights = Weights(ih, hh, ih_bias, hh_bias, projection)
        (unprojected, *_), keep = _spelled_step(cell, x, before, weights)
        dinput, dhidden, dprojected, dfirst = _spelled_backward(cell, g, states, keep, weights, live, reverse)
    else:
        inputs = g, states, kept, hh, projection, live
        dinput, dhidden, dprojected, dfirst = apply(RECURRENCE_GRAD, inputs, (kind, reverse))
        dhidden, unprojected = dinput if cell.adds_shares else dhidden, None if projection is None else kept[-1]

    def for_weight(dy: Tensor, x: Any) -> Tensor:
        return dy.flatten(0, 1).mT @ x.flatten(0, 1).to(dy.dtype)

    dih_bias = dinput.sum((0, 1)) if needs[5] or needs[6] else None
    rules = (
        lambda: dinput @ ih,
        lambda: dfirst[0, 0, :, :width],
        lambda: dfirst[1, 0],
        lambda: for_weight(dinput, x),
        lambda: for_weight(dhidden, before[0]),
        lambda: dih_bias,
        lambda: dih_bias if cell.adds_shares else dhidden.sum((0, 1)),
        lambda: for_weight(dprojected, unprojected),
    )
    return [rule() if needed else None for rule, needed in zip(rules, needs, strict=True)]


RECURRENCE = Op(
    "recurrence",
    "x h c ih hh ih_bias hh_bias projection live",
    _infer,
    _recur,
    {"x h c ih hh ih_bias hh_bias projection": _gradients},
    attrs="kind reverse keeps",
    outputs="states kept",
    optional="c ih_bias hh_bias projection live",
    cost=lambda outputs, inputs, *_: _cost(*inputs[0].shape[:2], *inputs[3:8]),
)


def recur(
    kind: str, x: Tensor, state: State, weights: Weights, live: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """All states, for x of [steps, batch, features]. A row keeps its state where `live`, [steps, batch], is False."""
    if x.dtype.is_complex:
        return _spelled(CELLS[kind], x, state, weights, live, reverse)
    if mode.is_autocasting(x.device.type):
        (x,), weights = cast_as_for(LINEAR, x), weights.autocast()
        # A state that is carried past the gates keeps its digits.
        carried = [part.dtype for part in state if CELLS[kind].kept]
        state = tuple(part.to(reduce(dtypes.promote_types, carried, x.dtype)) for part in state)
    elif state[0].dtype is not x.dtype:
        raise RuntimeError(f"recurrence: the input is {x.dtype.name}, but the state is {state[0].dtype.name}")
    h, c = state if len(state) > 1 else (state[0], None)
    return apply(RECURRENCE, (x, h, c, *weights, live), (kind, reverse, mode.current().grad_enabled))[0]
