"""Runs `build` under a tracer, with backward and the update, and gives the program that it amounts to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from minitensor.base import mode
from minitensor.base.nesting import leaves, map_leaves
from minitensor.core.history import requires_grad, requires_grad_
from minitensor.core.node import set_history
from minitensor.core.tensor import Tensor
from minitensor.graph import sources
from minitensor.graph.arguments import Arguments, Write, parts_of
from minitensor.graph.attempt import Attempt
from minitensor.graph.guard import Guard
from minitensor.graph.holding import guard_cuts
from minitensor.graph.ir import Value
from minitensor.graph.members import Members
from minitensor.graph.passes.amp import casting_to
from minitensor.graph.passes.loss_scaling import ScaledGradients
from minitensor.graph.plan import OUTPUT, Trace
from minitensor.graph.signature import PLAIN, Signature
from minitensor.graph.tracer import TraceError, Tracer
from minitensor.graph.watch import Watch
from minitensor.ops.tensor.joining import cat, stack


def capture(members: Members, build: Callable[..., Any], arguments: Any, signature: Signature) -> tuple[Trace, Guard]:
    """`arguments` are the call's `(args, kwargs)`."""
    members.training.make_variables()
    attempt = partial(_Step, members, build, arguments, signature)
    first = attempt()
    trace = first.run()
    if found := first.objection(attempt):
        (deed, advice), find_line = found
        raise TraceError(f"build() {deed}, {advice}\n  {find_line()}")
    if first.effects.histories and any(node.phase == "backward" for node in trace.program.nodes):
        _check_next_call(first, attempt)
    members.training.add_to(first.watch)
    guard = Guard(first.watch, first.effects)
    if members.training.trainers:
        guard_cuts(guard, trace.program.devices())
    return trace, guard


def _check_next_call(first: _Step, attempt: Callable[[], _Step]) -> None:
    """Run as eager mode's next call would, so as to refuse a backward pass that reaches into the first."""
    before = {tensor: tensor._edge for tensor in first.effects.histories}
    try:
        for tensor, edge in first.effects.histories.items():
            set_history(tensor, edge)
        second = attempt()
        second.tracer.previous_call = first.tracer.beginning
        second.run()
    finally:
        for tensor, old in before.items():
            set_history(tensor, old)


class _Step(Attempt):
    """Of `build`, with the update after it."""

    def __init__(self, members: Members, build: Callable[..., Any], arguments: Any, signature: Signature) -> None:
        self._members, self._build, self._arguments, self._signature = members, build, arguments, signature
        rates, self._built_in = members.training.rates()
        super().__init__(tracer := Tracer(first_draw=len(rates)), members.watch(Watch()))
        tracer.joins_slices = members.config._fuses
        self._modules = members.named_modules()
        for part in parts_of(arguments):
            self.watch.add(part if callable(part) else type(part))
        tracer.names = {module: path for path, module in reversed(self._modules.items())}
        self._scaled = ScaledGradients(members.training.scaling, members.training.parameters(), tracer.grad_holders)
        tracer.on_loss = partial(_loss_for_backward, members, self._scaled)

    def run(self) -> Trace:
        tracer, training, config = self.tracer, self._members.training, self._members.config
        modes = tuple(module.training for module in self._modules.values())
        given = [x for x in leaves(self._arguments) if isinstance(x, Tensor)]
        reads = [Value(spec.extent, spec.device).read(spec) for spec in self._signature.specs]
        inputs = [requires_grad_(tracer.tensor(read), requires_grad(x)) for read, x in zip(reads, given, strict=True)]
        aliases = [x.detach() for x in inputs]  # which `build` cannot give other data
        with self.tracing(grad_enabled=True):
            for parameter in training.parameters():
                tracer.borrow_grad(parameter)
            with casting_to(config._amp_dtype), sources.following(sources.Profile(self.watch)):
                outputs, writes = self._in_parts(inputs, config._accumulation_steps)
            with mode.using(autocast=None):
                report = training.trace_update(tracer, self._scaled) if training.trainers else []
            report += tracer.checks.finish()
            tensors = [leaf for leaf in leaves(outputs) if _is_tensor(leaf)]
            written = [place for place, x in enumerate(aliases) if tracer.read(x) != reads[place]]
            results = tuple(map(tracer.read, (*tensors, *(aliases[place] for place in written), *report)))
        program = self.program(reads, results)
        nesting = map_leaves(lambda leaf: OUTPUT if isinstance(leaf, Tensor) else leaf, outputs)
        facts = nesting, len(tensors), written, self._built_in, modes, writes, list(tracer.captured.values())
        checks = tracer.checks if tracer.checks.findings else None
        return Trace(self._signature, program, list(tracer.variables), tracer.generators, *facts, checks)

    def _in_parts(self, inputs: list[Tensor], parts: int) -> tuple[Any, list[Write]]:
        """Call `build` on each part of the batch, and join what it returns. See `Trace.outputs`."""
        if uneven := [x for x in inputs if x.ndim and len(x) % parts]:
            raise ValueError(f"an input of shape {list(uneven[0].shape)} cannot be cut into {parts} accumulation steps")
        results = []
        for part in range(parts):
            cut = (x.narrow(0, len(x) // parts * part, len(x) // parts) if parts > 1 and x.ndim else x for x in inputs)
            args, kwargs = _with_tensors(self._arguments, cut)
            copies = Arguments((args, kwargs))
            self.tracer.is_accumulating = is_partial = part < parts - 1
            self.tracer.on_grad_use = partial(self._scaled.unscale, is_partial)
            result = self._build(*args, **kwargs)
            writes, made = copies.writes()
            if writes and parts > 1:
                self.tracer.refuse("with gradient accumulation, a dict or a list that is passed cannot be written to")
            if others := [leaf for leaf in leaves(made) if not isinstance(leaf, (Tensor, *PLAIN))]:
                self.tracer.refuse(f"a {type(others[0]).__name__} cannot be left in a dict or a list that is passed")
            results.append((result, made) if writes else result)
        if parts == 1:
            return results[0], writes
        columns = zip(*map(leaves, results), strict=True)
        return map_leaves(lambda _: _joined(next(columns)), results[0]), []


def _is_tensor(leaf: object) -> bool:
    if not isinstance(leaf, (Tensor, *PLAIN)):
        raise TypeError(
            f"build() may return tensors, numbers and strings, in tuples, lists, dicts or dataclasses, "
            f"but not {type(leaf).__name__}"
        )
    return isinstance(leaf, Tensor)


def _loss_for_backward(members: Members, scaled: ScaledGradients, loss: Tensor, has_gradient: bool) -> Tensor:
    if not members.training.trainers:
        mode.side_effect("backward() has no effect without an optimizer; call add_optimizer, or use autograd.grad")
    steps = members.config._accumulation_steps
    loss = loss if has_gradient or loss.numel() == 1 else loss.mean()
    return scaled.scale(loss if steps == 1 else loss / steps)


def _with_tensors(nesting: Any, tensors: Iterator[Tensor]) -> Any:
    return map_leaves(lambda leaf: next(tensors) if isinstance(leaf, Tensor) else leaf, nesting)


def _joined(parts: tuple[Any, ...]) -> Any:
    return (cat if parts[0].ndim else stack)(parts) if isinstance(parts[0], Tensor) else parts[0]
