"""Runs the transfers of a plan that streams, so that a call either changes all of its variables or none."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from minitensor.base.devices import device
from minitensor.core.generator import Generator
from minitensor.graph.ir import Value
from minitensor.graph.passes.streaming import Copy
from minitensor.graph.spilling import StreamedLayout
from minitensor.vm.backing import Backing
from minitensor.vm.device import Replay
from minitensor.vm.io import Span, Transfer
from minitensor.vm.remat.executor import RematExecutor
from minitensor.vm.runtime import executor_for, plain_executor
from minitensor.vm.storage import VmStorage


class Traffic:
    """One call at a time uses it."""

    def __init__(
        self, layout: StreamedLayout, slots: dict[Any, int], executors: Mapping[device, RematExecutor]
    ) -> None:
        self._layout, self._executors = layout, executors
        self._places = {copy: layout.main.place_of(copy.value, slots) for copy in layout.copies}
        self._outputs = {at: x.memory for at, x in enumerate(layout.program.results) if at not in layout.results}
        last_reads = {copy.original: copy for copy in layout.copies if copy.is_read}
        self._fetched = [value for value in last_reads if value in layout.streamed]
        leaving = {*self._outputs.values(), *layout.updates.values()}
        self._last_reads = {copy for value, copy in last_reads.items() if value not in leaving}
        self._backings: dict[Value, Backing] = {}
        self._under_way: dict[Copy, Transfer] = {}

    def pauses(self) -> dict[int, Replay]:
        """What the host does before each of some nodes."""
        ranked = defaultdict[int, list[tuple[int, Replay]]](list)
        for copy in self._layout.copies:
            # A read may go where a write has just ended. Otherwise reads come first, as kernels will wait for them.
            start, end = (2, 4) if copy.is_read else (3 if copy.start < copy.end else 0, 1)
            ranked[copy.start].append((start, partial(self._start, copy)))
            ranked[copy.end].append((end, partial(self._wait, copy)))
        return {at: partial(_each, [x for _, x in sorted(steps, key=lambda x: x[0])]) for at, steps in ranked.items()}

    def _start(self, copy: Copy, storages: list[VmStorage]) -> None:
        value, (slot, offset) = copy.original, self._places[copy]
        span = _span_of(storages[slot]).part(offset, value.nbytes)
        if copy.is_read:
            transfer = self._backings[value].read(span)
        else:
            self._backings[value] = backing = plain_executor(value.device).new_backing(value.nbytes)
            transfer = backing.write(span)
        self._under_way[copy] = transfer
        transfer.start()

    def _wait(self, copy: Copy, storages: list[VmStorage]) -> None:
        counts, began = self._executors[copy.value.device].residents.counts, time.perf_counter()
        self._under_way.pop(copy).wait()
        counts.wait_seconds += time.perf_counter() - began
        if copy.is_read:
            counts.bytes_read += copy.value.nbytes
        else:
            counts.bytes_written += copy.value.nbytes
        if copy in self._last_reads:
            del self._backings[copy.original]

    def cancel(self) -> None:
        """Whatever an error has left under way, before the arena is given back."""
        with ExitStack() as stack:
            while self._under_way:
                stack.callback(self._under_way.popitem()[1].cancel)

    @contextmanager
    def transaction(
        self, storages: Mapping[Value, VmStorage], generators: Sequence[Generator]
    ) -> Iterator[dict[int, VmStorage]]:
        """Around a call, given its variables and inputs. The dict then gets the outputs that were streamed."""
        layout, outputs = self._layout, dict[int, VmStorage]()
        positions = {generator: (generator._seed, generator._offset) for generator in generators}
        before = {x: executor_for(x.device).store(storages[x]) for x in (*self._fetched, *layout.written_early)}
        for variable in layout.updates:  # whatever a write costs its eager dependants is paid before anything changes
            self._replace(storages[variable], before[variable])
        self._backings, changed = dict(before), list(layout.written_early)
        try:
            yield outputs
            for variable, last in layout.updates.items():
                changed.append(variable)
                self._replace(storages[variable], self._backings[last])
            outputs.update({at: executor_for(x.device).adopt(self._backings[x]) for at, x in self._outputs.items()})
        except BaseException:
            for generator, position in positions.items():
                generator._restart(*position)
            for variable in changed:
                self._replace(storages[variable], before[variable])
            raise
        finally:
            self._backings = {}

    def _replace(self, storage: VmStorage, backing: Backing) -> None:
        if executor := self._executors.get(storage.device):
            executor.replace(storage, backing)
        else:
            backing.read(_span_of(storage)).wait()


def _span_of(plain: VmStorage) -> Span:
    with plain.pin(write=True) as pinned:
        return plain_executor(pinned.device).span(pinned.address, pinned.nbytes)


def _each(steps: Sequence[Replay], storages: list[VmStorage]) -> None:
    for step in steps:
        step(storages)
