"""One compiled form of a Graph, for one signature, and what its forms share."""

from __future__ import annotations

import os
import struct
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from minitensor.base.devices import device
from minitensor.base.nesting import map_leaves
from minitensor.core import exchange
from minitensor.core.generator import Generator
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.graph.arguments import Write
from minitensor.graph.budgeting import within_budget
from minitensor.graph.guard import Guard
from minitensor.graph.ir import Program, Value, identity_of
from minitensor.graph.signature import Signature
from minitensor.graph.tracer import NUMBER_BYTES
from minitensor.vm import runtime
from minitensor.vm.copies import CONTIGUOUS, COPY_
from minitensor.vm.executor import Executor, tf32
from minitensor.vm.fusion import Read, call_on
from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu import threads

_RATE, _DRAW = (struct.Struct(f"<{code}{NUMBER_BYTES - 8}x") for code in "dq")


class Output:
    """Stands for a tensor in the nesting that `build` returned."""

    __slots__ = ()


OUTPUT = Output()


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


class _Recipe:
    def __init__(self, value: Value) -> None:
        self._value = value

    @cached_property
    def storage(self) -> Storage:
        return Storage(runtime.plain_executor(self._value.device).allocate(self._value.nbytes))


class Shared:
    """What the plans of a Graph, and of those that share from it, have in common. One of them runs at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self.recipes: weakref.WeakValueDictionary[Any, _Recipe] = weakref.WeakValueDictionary()
        self.arenas: dict[device, VmStorage] = {}
        _all_shared.add(self)

    def fit_arenas(self) -> None:
        """Each as large as its largest plan needs. No two are ever held at once."""
        wanted: dict[device, int] = {}
        for plan in self.plans:
            wanted |= {where: max(size, wanted.get(where, 0)) for where, size in plan.layout.arenas.items()}
        self.arenas = {where: vm for where, vm in self.arenas.items() if wanted.get(where) == vm.nbytes}
        for where in wanted.keys() - self.arenas.keys():
            self.arenas[where] = runtime.plain_executor(where).allocate(wanted[where])


_all_shared = weakref.WeakSet[Shared]()


def _renew_locks() -> None:
    """A thread that was in a call is not in a forked child. The fork cannot wait for it, as a trace runs user code."""
    for shared in _all_shared:
        shared.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


class _Environment(NamedTuple):
    """What prepared calls have built in."""

    threads: int
    tf32: tuple[bool, ...]
    cuda: object

    @classmethod
    def now(cls) -> _Environment:
        return cls(threads.pool().count, tuple(tf32.values()), runtime.cuda)


class Plan:
    def __init__(
        self, trace: Trace, guard: Guard, shared: Shared, budget: int | None, folded: list[Any] | None = None
    ) -> None:
        """`folded` are the prologue's results, if they are to be taken as given."""
        self.trace, self.guard, self._shared, self._budget = trace, guard, shared, budget
        self._lay_out()
        program = self.layout.program
        self._recipes = _recipes(trace, shared)
        self.folded: list[Storage] = folded or [self._recipes[value].storage for value in program.folded]
        overwritten = self.layout.main.memory.uses.overwriter
        pairs = list(zip(program.variables, trace.storages, strict=True))
        read = {value for node in program.prologue for value in node.sources}
        self._written = {storage for value, storage in pairs if value in overwritten}
        self._folded_from = [storage for value, storage in pairs if value in read]
        self._has_foreign_memory = not all(storage.vm.owned for storage in trace.storages)
        self._folded_at: object = None
        self._can_fold = folded is None

    def _lay_out(self) -> None:
        self.layout = layout = within_budget(self.trace.program, self._budget)
        program, self._environment = layout.program, _Environment.now()
        self._slots = slots = {
            x: place for place, x in enumerate((*layout.arenas, *program.variables, *program.folded))
        }
        self._prologue, self._steps = layout.prologue.link(slots), layout.main.link(slots)
        self._timed_steps = cache(partial(layout.main.link_timed, slots))

    def _located(self, read: Read, storages: list[VmStorage]) -> Read:
        slot, offset = self.layout.main.place_of(read.memory, self._slots)
        return Read(storages[slot], offset + read.offset, read.spec, read.tag)

    def ready(self) -> list[VmStorage]:
        """The storages of a call, with the folded ones up to date."""
        shared = self._shared
        if self._environment != _Environment.now():
            self._lay_out()
            shared.plans.discard(self)
        if self not in shared.plans or not shared.arenas.keys() >= self.layout.arenas.keys():
            shared.plans.add(self)
            try:
                shared.fit_arenas()
            except BaseException:
                shared.plans.discard(self)  # or the smaller plans would ask for its arena too
                raise
        storages = [shared.arenas[where] for where in self.layout.arenas]
        storages += [storage.vm for storage in (*self.trace.storages, *self.folded)]
        if self._prologue and self._can_fold and (marks := exchange.change_marks(self._folded_from)) != self._folded_at:
            self._folded_at = None
            for step in self._prologue:
                step(storages)
            self._folded_at = marks
        return storages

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
            runtime.plain_executor(table.device).write(storages[slot].address + offset, numbers[: table.nbytes])
        for storage in self._written:
            storage.version += 1
        for step in self._steps if Executor.timer is None else self._timed_steps():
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
    spans = [(x.vm.address, x.vm.nbytes, x in written) for x in storages if x.vm.nbytes and x.vm.is_resident]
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
    call.executor.run(call, operands)


def _fresh_copy(read: Read) -> Tensor:
    call, operands = call_on(CONTIGUOUS, (), (read,))
    return wrap(call.outputs[0], Storage(call.executor.run(call, operands)[0]))


def _recipes(trace: Trace, shared: Shared) -> dict[Value, Any]:
    """Plans that fold the same variables in the same way get the same `_Recipe`, and so one storage for the result."""
    recipes: dict[Value, Any] = dict(zip(trace.program.variables, trace.storages, strict=True))
    for node in trace.program.prologue:
        inputs = [x._replace(memory=recipes[x.memory]) if type(x) is Read else identity_of(x) for x in node.inputs]
        for place, value in enumerate(node.outputs):
            recipes[value] = shared.recipes.setdefault((node.op, node.attrs, place, *inputs), _Recipe(value))
    return recipes
