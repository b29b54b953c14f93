"""One compiled form of a Graph, for one signature."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from minitensor.base.nesting import map_leaves
from minitensor.core import exchange
from minitensor.core.generator import Generator
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.graph.arguments import Write
from minitensor.graph.budgeting import within_budget
from minitensor.graph.guard import Guard
from minitensor.graph.ir import Program
from minitensor.graph.passes.constant_folding import unfold
from minitensor.graph.sharing import Claim, Shared
from minitensor.graph.signature import Signature
from minitensor.graph.tracer import NUMBER_BYTES
from minitensor.vm import runtime
from minitensor.vm.copies import CONTIGUOUS, COPY_
from minitensor.vm.device import DeviceExecutor, tf32
from minitensor.vm.fusion import Read
from minitensor.vm.runtime import call_on
from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu import threads

_RATE, _DRAW = (struct.Struct(f"<{code}{NUMBER_BYTES - 8}x") for code in "dq")
OUTPUT = object()  # stands for a tensor in the nesting that `build` returned


@dataclass
class Trace:
    """All that tracing found out. The program's results are the outputs, the written inputs, and then a report."""

    signature: Signature
    program: Program
    storages: list[Storage]  # of the program's variables
    generators: list[Generator]
    outputs: Any  # a nesting of OUTPUT and plain values. With `writes`, it is paired with a list of what they take
    output_count: int
    written_inputs: list[int]
    built_in: tuple[object, ...]  # of the optimizers and the scaler
    modes: tuple[bool, ...]  # whether each of the Graph's modules was training
    writes: list[Write]  # to the containers among the arguments
    captured: list[Tensor]  # the tensors from outside that it uses


class _Environment(NamedTuple):
    """What prepared calls have built in."""

    threads: int
    tf32: tuple[bool, ...]
    cuda: object

    @classmethod
    def now(cls) -> _Environment:
        return cls(threads.pool().count, tuple(tf32.values()), runtime.cuda)


class GraphPlan:
    def __init__(
        self, trace: Trace, guard: Guard, shared: Shared, budget: int | None, given: list[Any] | None = None
    ) -> None:
        """`given` are the prologue's results, if it cannot be run."""
        self.trace, self.guard, self._shared, self._budget, self._given = trace, guard, shared, budget, given or []
        self._folded = shared.folded_for(trace.program, trace.storages)
        self._lay_out()
        overwritten = self.layout.main.memory.uses.overwriter
        pairs = zip(trace.program.variables, trace.storages, strict=True)
        self._written = {storage for value, storage in pairs if value in overwritten}
        self._has_foreign_memory = not all(storage.vm.owned for storage in trace.storages)

    def _lay_out(self) -> None:
        program, variables = self.trace.program, {*self.trace.storages, *self._given}
        if self._given:
            program = replace(program, variables=program.variables + program.folded, prologue=(), folded=())
        self.layout = layout = within_budget(program, self._budget, self._shared.variables_beside(variables))
        program, self._environment = layout.program, _Environment.now()
        self._slots = slots = {
            x: place for place, x in enumerate((*layout.arenas, *program.variables, *program.folded))
        }
        self._prologue, self._steps = layout.prologue.link(slots), layout.main.link(slots)
        self._timed_steps = cache(partial(layout.main.link_timed, slots))
        self._claim = Claim(layout, variables, [self._folded[value] for value in program.folded], self._budget)
        read = {value for node in program.prologue for value in node.sources}
        self._folded_from = [
            x for value, x in zip(program.variables, self.trace.storages, strict=False) if value in read
        ]

    def _located(self, read: Read, storages: list[VmStorage]) -> Read:
        slot, offset = self.layout.main.place_of(read.memory, self._slots)
        return Read(storages[slot], offset + read.offset, read.spec, read.tag)

    def _has_room(self) -> bool:
        """A plan that shares its memory may have come since it was laid out."""
        if self._budget is None:
            return True
        return self.layout.need + self._shared.variables_beside(self._claim.variables) <= self._budget

    def ready(self) -> list[VmStorage]:
        """The storages of a call, with the folded ones up to date."""
        shared, environment = self._shared, _Environment.now()
        if shared.environment != environment:
            shared.release()  # what was folded has TF32 built in too
            shared.environment = environment
        if self._environment != environment:
            self._lay_out()
        if not shared.is_arranged_for(self._claim):
            if not self._has_room():
                self._lay_out()
            shared.arrange_for(self._claim)
        claim, storages = self._claim, [shared.arenas[where] for where in self.layout.arenas]
        storages += [storage.vm for storage in (*self.trace.storages, *self._given, *self._held())]
        if self._prologue and (marks := exchange.change_marks(self._folded_from)) != claim.folded_at:
            claim.folded_at = None
            for step in self._prologue:
                step(storages)
            claim.folded_at = marks
        return storages

    def _held(self) -> list[Storage]:
        return [x.held() for x in self._claim.folded]

    def as_folded(self) -> tuple[Program, list[Storage]]:
        """Its program with what the budget has left folded, and those results."""
        self.ready()
        if self._given:
            return self.trace.program, self._given
        return unfold(self.trace.program, self.layout.program.folded), self._held()

    def run(self, inputs: Sequence[Tensor], rates: Iterable[float]) -> tuple[Any, list[Tensor]]:
        """Returns what `build` would, and the training's report. The caller holds the shared lock."""
        trace, program = self.trace, self.layout.program
        self._check_aliasing(inputs)
        storages = self.ready()
        for read, x in zip(program.inputs, inputs, strict=True):
            _copy(self._located(read, storages), _read_of(x))
        draws = [number for generator in trace.generators for number in generator._advance()]
        numbers = b"".join([*map(_RATE.pack, rates), *map(_DRAW.pack, draws)])
        for table in program.numbers:
            slot, offset = self.layout.main.place_of(table, self._slots)
            runtime.plain_executor(table.device).write(storages[slot], offset, numbers[: table.nbytes])
        for storage in self._written:
            storage.version += 1
        for step in self._steps if DeviceExecutor.timer is None else self._timed_steps():
            step(storages)

        results = [self._located(read, storages) for read in program.results]
        count, written = trace.output_count, trace.written_inputs
        for place, read in zip(written, results[count:], strict=False):
            inputs[place]._storage.version += 1
            _copy(_read_of(inputs[place]), read)
        fresh = map(_fresh_copy, results[:count])
        outputs = map_leaves(lambda leaf: next(fresh) if leaf is OUTPUT else leaf, trace.outputs)
        return outputs, [_fresh_copy(read) for read in results[count + len(written) :]]

    def _check_aliasing(self, inputs: Sequence[Tensor]) -> None:
        """Inputs are copied in, so a write would not be seen through another name for the same memory."""
        storages = [x._storage for x in inputs]
        clash = not self._written.isdisjoint(storages)
        for place in self.trace.written_inputs:
            clash |= storages.count(storages[place]) > 1 or storages[place] in self.trace.storages
            if not exchange.is_writable(storages[place].vm):
                raise RuntimeError(f"this Graph writes to input {place}, which shares the memory of a read-only array")
        if clash:
            raise RuntimeError("an input of this Graph shares memory with a tensor that it writes to; pass a clone()")
        if self._has_foreign_memory or not all(x.vm.owned for x in storages):
            written = self._written.union(storages[place] for place in self.trace.written_inputs)
            if written and _overlap_where_written({*storages, *self.trace.storages}, written):
                raise RuntimeError(
                    "two tensors share memory through an array, and this Graph writes to one; clone() it"
                )


def _overlap_where_written(storages: set[Storage], written: set[Storage]) -> bool:
    spans = [(x.vm.pin_for_life(), x.vm.nbytes, x in written) for x in storages if x.vm.nbytes and not x.vm.absence]
    end_of_any = end_of_written = 0
    for start, nbytes, is_written in sorted(spans):
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, start + nbytes)
        end_of_written = max(end_of_written, start + nbytes) if is_written else end_of_written
    return False


def _read_of(x: Tensor) -> Read:
    return Read(x._storage.vm, x._offset, x._spec, x._storage.vm.tag)


def _copy(target: Read, source: Read) -> None:
    call, operands = call_on(COPY_, (), (target, source))
    call.run(call, operands)


def _fresh_copy(read: Read) -> Tensor:
    call, operands = call_on(CONTIGUOUS, (), (read,))
    return wrap(call.outputs[0], Storage(call.run(call, operands)[0]))
