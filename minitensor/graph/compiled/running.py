"""Runs a list of nodes on storages where they lie, and gives storages of their own to the values that outlast it.

Nothing is copied in or out, and nothing is kept between calls. So calls may overlap, on any thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from minitensor.base import mode
from minitensor.base.devices import device
from minitensor.base.errors import OutOfMemoryError
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.history import detach
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import edge_of
from minitensor.graph.collecting import no_collections
from minitensor.graph.executable import Environment, Routine
from minitensor.graph.ir import Node, Uses, Value
from minitensor.graph.tracer import table_of
from minitensor.vm import runtime
from minitensor.vm.copies import COPY_
from minitensor.vm.device import DeviceExecutor, Replay
from minitensor.vm.executor import Call
from minitensor.vm.fusion import FUSED, Read, Term, fuse, term_of
from minitensor.vm.runtime import call_on
from minitensor.vm.storage import VmStorage
from minitensor.vm.transfer import write_bytes
from minitensor_kernels.cpu import launcher
from minitensor_kernels.cpu.linking import Linker

_MOST_STAGES = 8
_LEAST_FREED = 8 << 20  # bytes, for which a stage is worth ending


def is_under_budget(devices: Sequence[device]) -> bool:
    return any(runtime.executor_for(where).can_spill for where in devices)


def lying_as(x: Tensor, spec: Spec, tag: Spec | None, misalignment: int) -> Tensor:
    """The tensor itself if it lies so, and otherwise a copy that does, with the same history."""
    if x._spec is spec and x._storage.vm.tag is tag and x._offset & 15 == misalignment:
        return x
    vm = runtime.executor_for(spec.device).allocate(misalignment + spec.extent)
    vm.tag = tag
    copy = target = wrap(spec, Storage(vm), misalignment)
    with mode.using(grad_enabled=False, region=None, autocast=None):
        source = detach(x)
        for dim in (dim for dim, stride in enumerate(spec.strides) if not stride and spec.numel):
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
        apply(COPY_, (target, source))
    copy._edge = edge_of(x)
    return copy


def offsets_of(tensors: Sequence[Tensor]) -> dict[int, int]:
    """A value begins at the aligned address before its tensor."""
    return {place: x._offset & ~15 for place, x in enumerate(tensors) if x._offset > 15}


def tables_for(numbers: Sequence[Value], draws: Sequence[int]) -> list[VmStorage]:
    """A call's random draws, on each device that reads them."""
    tables = [runtime.executor_for(value.device).allocate(value.nbytes) for value in numbers]
    for table in tables:
        write_bytes(table, 0, memoryview(bytearray(table_of((), draws)[: table.nbytes])))
    return tables


def _call(op: Op, attrs: tuple[Any, ...], inputs: Sequence[Any]) -> list[VmStorage]:
    call, operands = call_on(op, attrs, inputs)
    return call.run(call, operands)


def _run(node: Node, inputs: Sequence[Any]) -> list[VmStorage]:
    try:
        return _call(node.op, node.attrs, inputs)
    except OutOfMemoryError:
        if node.op is not FUSED:
            raise
    layouts = [(spec, value.tag) for spec, value in zip(node.specs, node.outputs, strict=True)]
    return _step_by_step(term_of(FUSED, node.attrs, inputs, node.specs[0]), layouts)


def _step_by_step(term: Term, layouts: Sequence[tuple[Spec, Spec | None]]) -> list[VmStorage]:
    """For a fused op whose operands do not all fit in the budget at once, where those of each step would."""
    inputs = [
        Read(_step_by_step(x, [(x.spec, None)])[0], 0, x.spec, None) if type(x) is Term else x for x in term.inputs
    ]
    return _call(FUSED, *fuse(term._replace(inputs=tuple(inputs)), layouts))


class _Routine(Routine):
    def _join(self, executor: DeviceExecutor, calls: Sequence[tuple[Call, list[Any]]], count: int) -> Replay:
        """A CUDA graph holds its addresses, and these are new at each call. So one native call queues the kernels."""
        if executor.link is None:
            return executor.join(calls, count)
        linker = Linker()
        for call, operands in calls:
            linker.add(call.launch, operands)
        launch = launcher.assemble(linker.stages, count, releases_gil=True)

        def replay(storages: list[VmStorage]) -> None:
            if (code := launch(storages)) is not None:
                raise executor.failure(calls[0][0], code)

        return replay


class _Stage(NamedTuple):
    """Nodes that run with no Python between them."""

    allocations: list[tuple[int, Any, int, Any]]  # a slot, and how to fill it: `allocate`, a size and a tag
    steps: list[Replay]
    spent: list[int]  # slots


class Runner:
    def __init__(self, nodes: Sequence[Node], given: Sequence[Value], results: Sequence[Value], freed: int = 0) -> None:
        """It lets go of the first `freed` of the given values after their last use, in case the caller has too."""
        self._nodes, self._given, self._freed = nodes, given, set(given[:freed])
        self._uses = uses = Uses.of(nodes)
        self._results = [uses.root.get(x, x) for x in results]
        self._ends = {uses.root.get(x, x): uses.last(x) for x in (*given, *uses.maker)}  # the latest version is last
        self._ends.update(dict.fromkeys(self._results, len(nodes)))
        self.devices = list({x.device: None for x in self._ends})
        self._linked: tuple[Environment, list[_Stage], list[int], int] | None = None

    def __call__(self, storages: list[Any], offsets: Mapping[int, int]) -> list[VmStorage]:
        """It takes the list over. `offsets` are of the given values that do not start their storages, by place."""
        if DeviceExecutor.timer is not None or is_under_budget(self.devices):
            return self._run_one_by_one(storages, offsets)
        if self._linked is None or self._linked[0] != Environment.now():
            self._linked = self._link()
        _, stages, results, count = self._linked
        for place, offset in offsets.items():
            storages[place] = storages[place].window(offset, self._given[place].nbytes)
        storages += [None] * count
        for allocations, steps, spent in stages:
            for slot, allocate, nbytes, tag in allocations:
                storages[slot] = allocate(nbytes, tag)
            for step in steps:
                step(storages)
            for slot in spent:
                storages[slot] = None
        return [storages[slot] for slot in results]

    def _run_one_by_one(self, storages: list[Any], offsets: Mapping[int, int]) -> list[VmStorage]:
        """The same kernels as eager calls, so a budget evicts, recomputes and spills their values as it does others."""
        held, root = dict(zip(self._given, storages, strict=True)), self._uses.root
        starts = {self._given[place]: offset for place, offset in offsets.items()}
        storages.clear()

        def bound(x: Any) -> Any:
            if type(x) is not Read:
                return x
            first = root.get(x.memory, x.memory)
            return Read(held[first], x.offset + starts.get(first, 0), x.spec, x.tag)

        def fits(node: Node) -> bool:
            try:
                held.update(zip(node.outputs, _run(node, list(map(bound, node.inputs))), strict=False))
            except OutOfMemoryError:
                if not node.separately:
                    raise
                return False
            return True

        for place, node in enumerate(self._nodes):
            if not fits(node):
                for each in node.separately:
                    fits(each)
                for value in {x for each in node.separately for x in each.outputs}.difference(node.outputs):
                    del held[value]
            for value in (root.get(x, x) for x in (*node.sources, *node.outputs)):
                if self._ends[value] == place:
                    held.pop(value, None)
        return [held[value] for value in self._results]

    def _cuts(self) -> list[int]:
        """Where stages begin and end. Backward lets go of activations after each, and so makes room for gradients."""
        ends = sorted((self._ends[value] + 1, value.nbytes) for value in self._freed)
        share, total, cuts = max(sum(x for _, x in ends) // _MOST_STAGES, _LEAST_FREED), 0, {0, len(self._nodes)}
        for place, nbytes in ends:
            if (total := total + nbytes) >= share:
                total = 0
                cuts.add(min(place, len(self._nodes)))
        return sorted(cuts)

    def _outlasting(self, start: int, end: int) -> list[Value]:
        """The values that a stage makes for later ones, or for the caller."""
        return [x for node in self._nodes[start:end] for x in node.outputs if self._ends.get(x, 0) >= end]

    @no_collections()
    def _link(self) -> tuple[Environment, list[_Stage], list[int], int]:
        uses, spans = self._uses, list(itertools.pairwise(self._cuts()))
        slots: dict[Any, int] = {x: place for place, x in enumerate((*self._given, *self.devices))}
        lasting = [self._outlasting(start, end) for start, end in spans]
        slots.update({x: place for place, x in enumerate(itertools.chain(*lasting), len(slots))})
        count = len(slots) - len(self._given)
        slots.update({x: slots[first] for x, first in uses.root.items() if first in slots})
        stages = []
        for (start, end), made in zip(spans, lasting, strict=True):
            routine = _Routine(self._nodes[start:end], {}, slots.keys(), (), {})
            arenas = routine.memory.pack()
            wanted = [(x, x.device, x.nbytes, x.tag) for x in made] + [(x, x, size, None) for x, size in arenas.items()]
            allocations: Any = [(slots[x], runtime.plain_executor(where).allocate, *rest) for x, where, *rest in wanted]
            ours = (x for x in (*self._freed, *itertools.chain(*lasting)) if start <= self._ends[x] < end)
            stages.append(_Stage(allocations, routine.link(slots, {}), [slots[x] for x in (*ours, *arenas)]))
        return Environment.now(), stages, [slots[value] for value in self._results], count
