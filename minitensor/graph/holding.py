"""How a plan stands towards the devices that are under a budget: the room that it has there, and holding that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from minitensor.base.devices import device
from minitensor.graph.budgeting import Cost, Room
from minitensor.graph.guard import Guard
from minitensor.graph.ir import Value, size_of_copy
from minitensor.memory.allocator import ALIGNMENT
from minitensor.vm import runtime
from minitensor.vm.copies import row_major_copy
from minitensor.vm.fusion import Read
from minitensor.vm.remat.executor import RematExecutor
from minitensor.vm.storage import VmStorage
from minitensor_kernels.layout import round_up

Executors = Mapping[device, RematExecutor]


def under_budgets(devices: Iterable[device]) -> Executors:
    executors = {where: x for where in devices if isinstance(x := runtime.executor_for(where), RematExecutor)}
    for where in executors:
        if where.rematable and where._plain in executors:  # a plan would take the same room twice
            raise RuntimeError(f"a Graph cannot use both {where} and {where._plain} while they share a budget; use one")
    return executors


def guard_cuts(guard: Guard, devices: Collection[device]) -> None:
    """For a training plan, whose ops over many tensors are cut by bytes under a budget."""
    guard.add(lambda: [under_budgets(devices).keys()], ["which devices are under a budget"])


def rooms_on(
    executors: Executors, variables: Mapping[Value, VmStorage], written: Mapping[Read, VmStorage | None]
) -> dict[device, Room]:
    """For a plan with these variables, and these inputs that it writes, which it counts by the sizes of their values.

    A storage that is older than the budget, or lent to an array, takes none of the room that is left. One that is
    larger than its value takes more. Neither can be streamed, and nor can an input that is written.
    """
    fixed, excess = {read.memory for read in written}, Counter[device]()
    for executor in executors.values():
        executor.collect()
    for value, vm in variables.items():
        if not _is_movable(vm) or vm.nbytes != value.nbytes:
            fixed.add(value)
            excess[value.device] += _counted(vm) - value.size
    for read, given in written.items():
        excess[read.spec.device] += max(_counted(given) - size_of_copy(read), 0) if given else 0
    return {at: Room(x.room - excess[at], x.residents.lent + excess[at], fixed) for at, x in executors.items()}


def _is_movable(vm: VmStorage) -> bool:
    return vm.can_move and not vm.has_address


def _counted(vm: VmStorage) -> int:
    return round_up(vm.nbytes, ALIGNMENT) if _is_movable(vm) else 0


def compacted(read: Read, is_streamed: bool) -> Read:
    """An input with a storage of no more than its own size, as it would be held whole. To be streamed, it fills it."""
    vm, spec = read.memory, read.spec
    if is_streamed:
        is_fit = spec.is_contiguous and spec.extent == vm.nbytes and not read.tag
    else:
        is_fit = _counted(vm) <= size_of_copy(read)
    return read if is_fit else Read(row_major_copy(spec, vm, read.offset), 0, spec.like(), None)


@contextmanager
def holding(
    executors: Executors,
    read: Sequence[VmStorage],
    written: Sequence[VmStorage],
    arenas: Mapping[device, int],
    costs: Mapping[device, Cost],
) -> Iterator[dict[Any, VmStorage]]:
    """Gives a plain storage for each of those that are under a budget, and for each such device its arena."""
    still: dict[Any, VmStorage] = {}
    storages = dict.fromkeys([*read, *written])
    with ExitStack() as stack:
        for where, executor in executors.items():
            ours, counts = [x for x in storages if x.device is where], executor.residents.counts
            floor = max(counts.floor, costs[where].floor)  # a plan takes what room there is, but could do with less
            pinned, still[where] = stack.enter_context(executor.hold("a Graph", ours, written, arenas.get(where, 0)))
            counts.floor = floor
            still.update(zip(ours, pinned, strict=True))
        yield still


def count_call(executors: Executors, costs: Mapping[device, Cost]) -> None:
    for where, cost in costs.items():
        counts = executors[where].residents.counts
        counts.replays += cost.replays
        counts.useful_seconds += cost.useful_seconds
        counts.extra_seconds += cost.extra_seconds
