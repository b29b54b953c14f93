"""One compiled form of a Graph, for one signature."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from minitensor.base.devices import device
from minitensor.base.nesting import map_leaves
from minitensor.core import exchange
from minitensor.core.generator import Generator
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.graph.aliasing import Aliasing
from minitensor.graph.anomalies import TracedChecks
from minitensor.graph.arguments import Write
from minitensor.graph.budgeting import Room, within_budget
from minitensor.graph.executable import Environment
from minitensor.graph.guard import Guard
from minitensor.graph.holding import compacted, count_call, holding, rooms_on, under_budgets
from minitensor.graph.ir import Program, uses_in
from minitensor.graph.passes.constant_folding import unfold
from minitensor.graph.sharing import Claim, Shared
from minitensor.graph.signature import Signature
from minitensor.graph.spilling import StreamedLayout
from minitensor.graph.tracer import table_of
from minitensor.graph.traffic import Traffic
from minitensor.vm import runtime
from minitensor.vm.budgets import Size
from minitensor.vm.copies import COPY_
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.executor import prepared
from minitensor.vm.fusion import Read
from minitensor.vm.remat.exclusion import exclusively
from minitensor.vm.storage import VmStorage

_MUCH_MORE = 1.03  # times the room that a layout was made for
_NO_EXCLUSION = nullcontext()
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
    checks: TracedChecks | None = None  # of `detect_anomaly`. With them, the last result has their flags


class GraphPlan:
    def __init__(
        self, trace: Trace, guard: Guard, shared: Shared, budget: Size, given: list[Any] | None = None
    ) -> None:
        """`given` are the prologue's results, if it cannot be run."""
        self.trace, self.guard, self._shared, self._given = trace, guard, shared, given or []
        program = trace.program
        self._folded = shared.folded_for(program, trace.storages)
        if given:
            program = replace(program, variables=program.variables + program.folded, prologue=(), folded=())
        self._program, self._devices = program, program.devices()
        self._variables = dict(zip(program.variables, (*trace.storages, *self._given), strict=True))
        self._executors = under_budgets(self._devices)
        self._budget = self._available() if budget == "auto" else budget
        self._lay_out(self._rooms_now(()))
        overwritten = uses_in(program).overwriter
        self._written = {storage for value, storage in self._variables.items() if value in overwritten}
        self._aliasing = Aliasing(trace.storages, self._written, trace.written_inputs)

    # Laying out

    def _available(self) -> int | None:
        """What it can have on its GPUs, or with none on the CPU. A device under a budget needs no other limit."""
        ours = [where for where in self._devices if where.type == "cuda"] or self._devices
        variables = self._variables.values()
        return min((self._shared.available(x, variables) for x in ours if x not in self._executors), default=None)

    def _rooms_now(self, inputs: Sequence[Tensor]) -> dict[device, Room]:
        if not self._executors:
            return {}
        storages = {value: storage.vm for value, storage in self._variables.items()}
        given = {at: inputs[at]._storage.vm if inputs else None for at in self.trace.written_inputs}
        return rooms_on(self._executors, storages, {self._program.inputs[at]: vm for at, vm in given.items()})

    def _lay_out(self, rooms: dict[device, Room]) -> None:
        variables, executors = set(self._variables.values()), self._executors
        beside = self._shared.variables_beside(variables)
        own = None if self._budget is None else Room(self._budget - beside, beside)
        layout, self._costs = within_budget(self._program, self.trace.output_count, own, rooms)
        self.layout, self._rooms = layout, rooms
        self._environment: Environment | None = Environment.now()
        self._slots = slots = {x: place for place, x in enumerate((*layout.arenas, *layout.outside))}
        self._inputs = {place: self._located(read) for place, read in layout.inputs.items()}
        self._results = {place: self._located(read) for place, read in layout.results.items()}
        self._tables = {table: layout.main.place_of(table, slots) for table in layout.program.numbers}
        self._traffic = Traffic(layout, slots, executors) if isinstance(layout, StreamedLayout) else None
        pauses = self._traffic.pauses() if self._traffic else {}
        self._prologue, self._steps = layout.prologue.link(slots, {}), layout.main.link(slots, pauses)
        self._timed_steps = cache(partial(layout.main.link_timed, slots, pauses))
        arenas, fixed_bytes = (
            Counter({where: size for where, size in sizes.items() if where not in executors})
            for sizes in (layout.arenas, layout.fixed_bytes)
        )
        folded = [self._folded[value] for value in layout.program.folded]
        self._claim = Claim(arenas, fixed_bytes, variables, folded, self._budget)
        self._held = [storage for value, storage in self._variables.items() if value not in layout.streamed]
        read = {value for node in layout.program.prologue for value in node.sources}
        self._folded_from = [storage for value, storage in self._variables.items() if value in read]

    def _suits(self, rooms: dict[device, Room]) -> bool:
        """Arrays come and go, so a little more room is not worth another layout."""
        return all(
            self.layout.total(where) <= room.nbytes <= _MUCH_MORE * self._rooms[where].nbytes
            and not any(value in self.layout.streamed for value in room.fixed)
            for where, room in rooms.items()
        )

    def _has_room(self) -> bool:
        """A plan that shares its memory may have come since it was laid out."""
        if self._budget is None:
            return True
        need = max((self._claim.arenas + self._claim.fixed_bytes).values(), default=0)
        return need + self._shared.variables_beside(self._claim.variables) <= self._budget

    def _arrange(self, inputs: Sequence[Tensor]) -> None:
        """Lay it out again if need be, and take its memory on the devices that have no budget."""
        shared, environment = self._shared, Environment.now()
        if (executors := under_budgets(self._devices)) != self._executors:
            self._executors, self._environment, shared.environment = executors, None, None
        if shared.environment != environment:
            shared.release()  # what was folded has TF32 built in too
            shared.environment = environment
        rooms = self._rooms_now(inputs)
        if self._environment != environment or not self._suits(rooms):
            self._lay_out(rooms)
        if not shared.is_arranged_for(self._claim):
            if not self._has_room():
                self._lay_out(rooms)
            shared.arrange_for(self._claim)

    def exclusion(self) -> AbstractContextManager[object]:
        """Around a call and all that it changes. Under a budget, Ctrl-C and other threads' ops wait for its end."""
        return exclusively if under_budgets(self._devices) else _NO_EXCLUSION

    # Running

    def _held_folded(self) -> list[Storage]:
        return [x.held() for x in self._claim.folded]

    def _marks_if_stale(self) -> object:
        marks = exchange.change_marks(self._folded_from) if self._prologue else None
        return None if marks == self._claim.folded_at else marks

    def _storages(self, still: Mapping[Any, VmStorage], marks: object) -> list[VmStorage]:
        """Those of a call, with the folded ones brought up to `marks`, if there are any. `still` is from `holding`."""
        storages = [still.get(where) or self._shared.arenas[where] for where in self.layout.arenas]
        outside = [storage.vm for storage in (*self._held, *self._held_folded())]
        storages += map(still.get, outside, outside) if still else outside
        if marks:
            self._claim.folded_at = None
            for step in self._prologue:
                step(storages)
            self._claim.folded_at = marks
        return storages

    def _holding(
        self, read: Sequence[VmStorage], written: Sequence[VmStorage], will_fold: bool
    ) -> AbstractContextManager[dict[Any, VmStorage]]:
        folded = [storage.vm for storage in self._held_folded()]
        read, written = [*(x.vm for x in self._held), *folded, *read], [*written, *folded * will_fold]
        return holding(self._executors, read, written, self.layout.arenas, self._costs)

    def warm_up(self) -> None:
        with self.exclusion():
            self._arrange(())
            if marks := self._marks_if_stale():
                with self._holding((), (), will_fold=True) as still:
                    self._storages(still, marks)

    def as_folded(self) -> tuple[Program, list[Storage]]:
        """Its program with what the budget has left folded, and those results."""
        self.warm_up()
        if self._given:
            return self.trace.program, self._given
        return unfold(self.trace.program, self.layout.program.folded), self._held_folded()

    def run(self, inputs: Sequence[Tensor], rates: Iterable[float]) -> tuple[Any, list[Tensor]]:
        """Returns what `build` would, and the training's report. The caller holds the shared lock, and `exclusion`."""
        if objection := self._aliasing.objection([x._storage for x in inputs]):
            raise RuntimeError(objection)
        self._arrange(inputs)
        sources, copied = [_read_of(x) for x in inputs], self.layout.results
        written = dict(enumerate(self.trace.written_inputs, self.trace.output_count))
        targets = {at: sources[written[at]] if at in written else _fresh_for(x) for at, x in copied.items()}
        for storage in (*self._written, *(inputs[place]._storage for place in written.values())):
            storage.version += 1
        if self._executors:
            made = self._run_under_budgets(sources, targets, rates)
        else:
            self._replay(self._storages({}, self._marks_if_stale()), sources, targets, rates)
            made = {place: read.memory for place, read in targets.items()}
        results = [x for x in enumerate(self._program.results) if x[0] not in written]
        tensors = iter([wrap(read.spec.like(), Storage(made[place])) for place, read in results])
        return map_leaves(lambda leaf: next(tensors) if leaf is OUTPUT else leaf, self.trace.outputs), list(tensors)

    def _run_under_budgets(
        self, sources: list[Read], targets: dict[int, Read], rates: Iterable[float]
    ) -> dict[int, VmStorage]:
        """Returns the storages of the results."""
        layout, traffic, marks = self.layout, self._traffic, self._marks_if_stale()
        kept = self.trace.written_inputs
        sources = [x if at in kept else compacted(x, at not in layout.inputs) for at, x in enumerate(sources)]
        read = [sources[place].memory for place in layout.inputs]
        written = [*(x.vm for x in self._held if x in self._written), *(x.memory for x in targets.values())]
        with ExitStack() as stack:
            streamed: dict[int, VmStorage] = {}
            if traffic:
                storages = {value: storage.vm for value, storage in self._variables.items()}
                storages |= {x.memory: given.memory for x, given in zip(layout.program.inputs, sources, strict=True)}
                streamed = stack.enter_context(traffic.transaction(storages, self.trace.generators))
            still = stack.enter_context(self._holding(read, written, bool(marks)))
            if traffic:
                stack.callback(traffic.cancel)
            sources = [x._replace(memory=still.get(x.memory, x.memory)) for x in sources]
            pinned = {place: x._replace(memory=still.get(x.memory, x.memory)) for place, x in targets.items()}
            self._replay(self._storages(still, marks), sources, pinned, rates)
        count_call(self._executors, self._costs)
        return {place: x.memory for place, x in targets.items()} | streamed

    def _replay(
        self, storages: list[VmStorage], sources: list[Read], targets: dict[int, Read], rates: Iterable[float]
    ) -> None:
        for place, (slot, *rest) in self._inputs.items():
            _copy((storages[slot], *rest), sources[place])
        draws = [number for generator in self.trace.generators for number in generator._advance()]
        numbers = table_of(rates, draws)
        for table, (slot, offset) in self._tables.items():
            runtime.plain_executor(table.device).write(storages[slot], offset, numbers[: table.nbytes])
        for step in self._steps if DeviceExecutor.timer is None else self._timed_steps():
            step(storages)
        for place, (slot, *rest) in self._results.items():
            _copy(targets[place], (storages[slot], *rest))

    def _located(self, read: Read) -> Read:
        """With a slot for its memory."""
        slot, offset = self.layout.main.place_of(read.memory, self._slots)
        return Read(slot, offset + read.offset, read.spec, read.tag)


def _read_of(x: Tensor) -> Read:
    return Read(x._storage.vm, x._offset, x._spec, x._storage.vm.tag)


def _fresh_for(read: Read) -> Read:
    spec = read.spec.like()
    return Read(runtime.executor_for(spec.device).allocate(spec.extent), 0, spec, None)


def _copy(target: Sequence[Any], source: Sequence[Any]) -> None:
    """Between plain storages. Each has the fields of a Read."""
    (to, at, spec, tag), (origin, start, given, order) = target, source
    key = COPY_, (), spec, tag, not at & 15, given, order, not start & 15
    runtime.plain_executor(spec.device).run(prepared.get(key) or runtime.prepare(key), [to, at, origin, start])
