"""Times each launch, on every device, for as long as a `profile` is open."""

from __future__ import annotations

import enum
import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from minitensor.base import mode
from minitensor.base.devices import CPU
from minitensor.base.paths import StrPath
from minitensor.profiler.attribution import Attribution
from minitensor.profiler.averages import Average, Averages
from minitensor.profiler.events import Event, chrome_events, flops_of, name_of
from minitensor.profiler.scheduling import ProfilerAction
from minitensor.serialization.atomic import replacing
from minitensor.vm import runtime
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.executor import Call

_RECORDING = ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE


class ProfilerActivity(enum.Enum):
    """The kinds of device. A profile always records both."""

    CPU = 0
    CUDA = 2


class _Recording:
    """One stretch of steps. It is the executors' timer."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.attribution, self._outer_observer = Attribution(), mode.current().observer
        self.seconds, self._start = 0.0, time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._start

    def open(self) -> None:
        if DeviceExecutor.timer is not None:
            raise RuntimeError("profile: another is already recording")
        DeviceExecutor.timer = self
        mode.change(observer=self._observe)

    def close(self) -> None:
        DeviceExecutor.timer, self.seconds = None, self.now()
        mode.change(observer=self._outer_observer)

    def _observe(self, *call: Any) -> None:
        self.attribution.observe(*call)
        if self._outer_observer:
            self._outer_observer(*call)

    def __call__(self, call: Call, launch: Callable[[], Any], kind: str | None, module: str | None) -> Any:
        where, current = call.outputs[0].device, mode.current()
        executor = runtime.plain_executor(where)
        executor.wait()
        start, result = self.now(), launch()
        executor.wait()
        seconds = self.now() - start
        if current.is_rerun:
            kind = "recomputed"
        self.events.append(
            Event(
                name_of(call),
                kind or ("backward" if current.inside == "backward" else "forward"),
                self.attribution.current() if module is None else module,
                where,
                tuple(tuple(spec.shape) for spec in call.inputs if spec and not spec.is_number),
                threading.get_native_id(),
                start,
                seconds,
                flops_of(call),
                call.traffic,
                call.workspace_size + sum(nbytes for nbytes, _ in call.allocations),
                executor.allocator.statistics().live,
            )
        )
        return result


# A loader's worker would time its ops, and keep their events, for as long as it lives.
os.register_at_fork(after_in_child=lambda: setattr(DeviceExecutor, "timer", None))


@contextmanager
def record_function(name: str) -> Iterator[None]:
    """Give a block, or a function, a row and a span of its own."""
    if not isinstance(recording := DeviceExecutor.timer, _Recording):
        yield
        return
    first, start, thread = len(recording.events), recording.now(), threading.get_native_id()
    try:
        yield
    finally:
        total = Average.of([x for x in recording.events[first:] if x.kind != "block" and x.thread == thread], name)
        sizes = total.flops, total.traffic, total.allocated, total.peak
        recording.events.append(Event(name, "block", "", CPU, (), thread, start, recording.now() - start, *sizes))


class profile:
    """A block in which every op leaves an `Event`. All is always recorded, so PyTorch's switches change nothing.

    With a `schedule`, call `step` after each step. `on_trace_ready` gets the profile at the end of each recording.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
    ) -> None:
        self._schedule, self._on_trace_ready = schedule or (lambda step: ProfilerAction.RECORD), on_trace_ready
        self._recording: _Recording | None = None
        self._is_started, self.step_num = False, 0

    def _is_recording(self) -> bool:
        return self._recording is not None and DeviceExecutor.timer is self._recording

    def _begin_if_due(self) -> None:
        if self._schedule(self.step_num) in _RECORDING and not self._is_recording():
            (recording := _Recording()).open()
            self._recording = recording

    def _end(self) -> None:
        if self._recording and self._is_recording():
            self._recording.close()
            if self._on_trace_ready:
                self._on_trace_ready(self)

    def start(self) -> None:
        self._begin_if_due()
        self._is_started = True

    def stop(self) -> None:
        self._is_started = False
        self._end()

    def step(self) -> None:
        if self._schedule(self.step_num) is not ProfilerAction.RECORD:
            self._end()
        self.step_num += 1
        if self._is_started:
            self._begin_if_due()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _finished(self) -> _Recording:
        if self._recording is None or self._is_recording():
            raise RuntimeError("profile: no recording has finished; read it after its block")
        return self._recording

    def events(self) -> list[Event]:
        return list(self._finished().events)

    def _averages(self, groups: dict[Any, list[Event]]) -> Averages:
        in_ops = sum(event.seconds for event in self.events() if event.kind != "block")
        return Averages((Average.of(events, *key) for key, events in groups.items()), in_ops, self._finished().seconds)

    def key_averages(self, group_by_input_shape: bool = False) -> Averages:
        """Totals for each op. What was computed a second time, to save memory, has rows of its own."""
        groups = defaultdict(list)
        for event in self.events():
            name = event.name + " (recomputed)" * (event.kind == "recomputed")
            groups[name, event.input_shapes if group_by_input_shape else None].append(event)
        return self._averages(groups)

    def module_averages(self, depth: int | None = None) -> Averages:
        """Totals for each module, forward and backward. One deeper than `depth` counts towards its ancestor."""
        groups = defaultdict(list)
        for event in self.events():
            if event.kind != "block":
                path = event.module.split(".")[: None if depth is None else depth + 1]
                groups[(".".join(path) or "(no module)",)].append(event)
        return self._averages(groups)

    def export_chrome_trace(self, path: StrPath) -> None:
        """Write JSON for Perfetto or chrome://tracing."""
        trace = {"traceEvents": [entry for event in self.events() for entry in chrome_events(event)]}
        with replacing(os.fspath(path)) as temporary:
            Path(temporary).write_text(json.dumps(trace))
