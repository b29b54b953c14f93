"""From a program to native code: its calls are prepared, given addresses, and joined."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from minitensor.base.devices import CPU, META, device
from minitensor.graph.ir import Node, Program, Value, size_of_copy, sizes_of
from minitensor.graph.passes.memory_plan import MemoryPlan
from minitensor.graph.passes.recomputation import Price
from minitensor.vm import runtime
from minitensor.vm.device import DeviceExecutor, Replay, tf32
from minitensor.vm.executor import Call
from minitensor.vm.fusion import Read
from minitensor.vm.runtime import call_on
from minitensor.vm.storage import VmStorage
from minitensor.vm.transfer import copy_bytes
from minitensor_kernels.cpu import threads
from minitensor_kernels.cpu.linking import Place

_POLL_SECONDS = 1e-3  # of kernels, as their device's rates have it


class Environment(NamedTuple):
    """What prepared calls have built in."""

    threads: int
    tf32: tuple[bool, ...]
    cuda: object

    @classmethod
    def now(cls) -> Environment:
        return cls(threads.pool().count, tuple(tf32.values()), runtime.cuda)


def prices_of(nodes: Sequence[Node]) -> dict[Node, Price]:
    rates = {where: runtime.plain_executor(where).rates() for where in {node.specs[0].device for node in nodes}}
    calls = ((node, call_on(node.op, node.attrs, node.inputs)[0]) for node in nodes)
    return {node: Price(rates[node.specs[0].device].seconds(call), call.workspace_size) for node, call in calls}


def _with_origin(call: Call, node: Node) -> Call:
    """It is prepared again, as a GPU's launch holds the tag by which its fault is known."""
    if not (node.origin and call.op.fault):
        return call
    return runtime.plain_executor(call.outputs[0].device).prepare(replace(call, origin=node.origin))


class Routine:
    """A list of nodes, with its prepared calls and its `MemoryPlan`."""

    def __init__(
        self,
        nodes: Sequence[Node],
        given: Mapping[Value, int],
        outside: Collection[Value],
        results: Sequence[Read],
        lent: Mapping[Value, int],
    ) -> None:
        self.nodes = nodes
        prepared = [call_on(node.op, node.attrs, node.inputs) for node in nodes]
        self.calls = [_with_origin(call, node) for (call, _), node in zip(prepared, nodes, strict=True)]
        self._operands = [operands for _, operands in prepared]
        for node, call in zip(nodes, self.calls, strict=True):
            if any(now.dtype is not traced.dtype for now, traced in zip(call.outputs, node.specs, strict=False)):
                raise RuntimeError(f"{node.op.name}: the default dtype has changed since this Graph was traced")
        self.memory = MemoryPlan(nodes, [call.workspace_size for call in self.calls], given, outside, results, lent)

    def place_of(self, value: Value, slots: dict[Any, int]) -> Place:
        """`slots` numbers the storages: arenas by their devices, and the others by their first values."""
        if block := self.memory.blocks.get(value):
            return Place(slots[block.device], block.offset)
        return Place(slots[self.memory.uses.root.get(value, value)], 0)

    def link(self, slots: dict[Any, int], pauses: Mapping[int, Replay]) -> list[Replay]:
        """One native call for each run of nodes on a device, with the host's own work in between.

        Some of that is `pauses`, each before the node at its place.
        """
        steps = [pauses[0]] if 0 in pauses else []
        polls, first = self._polls(), 0
        homes = [None if node.op.host else node.specs[0].device for node in self.nodes]
        for place, (where, following) in enumerate(itertools.pairwise([*homes, None])):
            if where is None or following is not where or place in polls or place + 1 in pauses:
                steps.append(self._step(range(first, place + 1), slots))
                steps += (partial(_poll, poll) for poll in polls.get(place, ()))
                steps += filter(None, [pauses.get(first := place + 1)])
        return steps

    def link_timed(self, slots: dict[Any, int], pauses: Mapping[int, Replay]) -> list[Replay]:
        """For the profiler: a step for each node."""
        steps = [pauses.get(0)]
        for place, (node, call) in enumerate(zip(self.nodes, self.calls, strict=True)):
            steps += partial(_timed, node, call, self._step([place], slots)), pauses.get(place + 1)
        return list(filter(None, steps))

    def _step(self, places: Sequence[int], slots: dict[Any, int]) -> Replay:
        """For some nodes on one device, or for one that the host runs."""
        if (node := self.nodes[places[0]]).op.host:
            return (self._host_call if node.is_host_call else self._transfer)(places[0], slots)
        segment = [(self.calls[place], self._bound(place, slots)) for place in places]
        replay = self._join(runtime.plain_executor(node.specs[0].device), segment, max(slots.values()) + 1)
        has_meta = any((x.device if type(x) is Value else x)._plain is META for x in slots)
        return partial(_without_meta, replay) if has_meta and node.specs[0].device._plain is not META else replay

    def _join(self, executor: DeviceExecutor, calls: Sequence[tuple[Call, list[Any]]], count: int) -> Replay:
        return executor.join(calls, count)

    def _polls(self) -> dict[int, list[Callable[[], None]]]:
        """After which nodes to attend to the work that host calls have left under way.

        A GPU's kernels need no such pauses: they are only queued, so the host soon comes to where it waits.
        """
        polls, ends, seconds = {}, dict[Callable[[], None], int](), 0.0
        for place, (node, call) in enumerate(zip(self.nodes, self.calls, strict=True)):
            if poll := node.op.poll:
                ends[poll] = max(ends.get(poll, 0), self.memory.uses.overwriter.get(node.outputs[0], 0))
            elif (due := [poll for poll, end in ends.items() if end > place]) and node.specs[0].device._plain is CPU:
                seconds += runtime.plain_executor(CPU).rates().seconds(call)
                if seconds >= _POLL_SECONDS:
                    polls[place], seconds = due, 0.0
        return polls

    def _bound(self, place: int, slots: dict[Any, int]) -> list[Any]:
        operands = self._operands[place] + ([] if self.calls[place].mutates else list(self.nodes[place].outputs))
        bound = [self.place_of(x, slots) if type(x) is Value else x for x in operands]
        workspace = self.memory.workspaces.get(place)
        return [*bound, Place(slots[workspace.device], workspace.offset)] if workspace else bound

    def _host_call(self, place: int, slots: dict[Any, int]) -> Replay:
        call = self.calls[place]
        operands = self._operands[place]
        places = {x: self.place_of(x, slots) for x in self.nodes[place].sources}

        def replay(storages: list[VmStorage]) -> None:
            call.run(call, [_window(places[x], x, storages) if type(x) is Value else x for x in operands])

        return replay

    def _transfer(self, place: int, slots: dict[Any, int]) -> Replay:
        source, result = self.nodes[place].inputs[0], self.nodes[place].outputs[0]
        to, (slot, start) = self.place_of(result, slots), self.place_of(source.memory, slots)

        def replay(storages: list[VmStorage]) -> None:
            copy_bytes(_window(to, result, storages), storages[slot], start + source.offset, non_blocking=False)

        return replay


def _timed(node: Node, call: Call, replay: Replay, storages: list[VmStorage]) -> None:
    if (timer := DeviceExecutor.timer) is None:
        return replay(storages)
    return timer(call, partial(replay, storages), "recomputed" if node.is_recomputed else node.phase, node.scope)


def _without_meta(replay: Replay, storages: list[VmStorage]) -> None:
    """A launch asks every storage for its address, even those that it does not use."""
    nothing = runtime.plain_executor(CPU).storage_at(0, 0, None)
    replay([nothing if x.device is META else x for x in storages])


def _window(place: Place, value: Value, storages: list[VmStorage]) -> VmStorage:
    """A value's bytes as a storage, which keeps the one that they lie in alive."""
    return storages[place.operand].window(place.offset, value.nbytes)


def _poll(poll: Callable[[], None], storages: list[VmStorage]) -> None:
    poll()


class Layout:
    """A program, and the memory that it takes on this machine."""

    streamed: Collection[Value] = ()  # the variables and inputs that are read from their backings

    def __init__(self, program: Program) -> None:
        self.program = program
        self.outside = (*program.variables, *program.folded)  # whose storages a call uses where they are
        # By their places, those that are copied into the arena, and out of it.
        self.inputs, self.results = dict(enumerate(program.inputs)), dict(enumerate(program.results))
        self.main = Routine(program.nodes, dict.fromkeys(self._given(), -1), set(self.outside), program.results, {})
        self.prologue = Routine(program.prologue, {}, set(self.outside), (), {})
        self.fixed_bytes = sizes_of(self.outside)  # what is not in the arena: the caller's tensors too
        for read in (*program.inputs, *program.results):
            self.fixed_bytes[read.spec.device] += size_of_copy(read)

    def _given(self) -> list[Value]:
        return [*(read.memory for read in self.inputs.values()), *self.program.numbers]

    def seconds(self, where: device) -> float:
        """An estimate of all the work of a call on a device."""
        rates = runtime.plain_executor(where).rates()
        return sum(rates.seconds(call) for call in self.main.calls if call.outputs[0].device is where)

    def elapsed(self, where: device) -> float:
        """The same, less what runs beside its kernels."""
        return self.seconds(where)

    def repeats(self, where: device) -> int:
        return sum(node.is_recomputed and node.specs[0].device is where for node in self.program.nodes)

    @cached_property
    def arenas(self) -> dict[device, int]:
        main, prologue = self.main.memory.pack(tries=4), self.prologue.memory.pack()
        return {where: max(main.get(where, 0), prologue.get(where, 0)) for where in main | prologue}

    def total(self, where: device) -> int:
        return self.fixed_bytes[where] + self.arenas.get(where, 0)

    @property
    def devices(self) -> list[device]:
        return list(dict.fromkeys([*self.fixed_bytes, *self.arenas]))
