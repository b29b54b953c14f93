"""Seeing where a device's memory goes over a step."""

from __future__ import annotations

import json
import os
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from minitensor.base import devices, mode
from minitensor.base.paths import StrPath
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.memory.allocator import ALIGNMENT, MIB
from minitensor.module.module import Module
from minitensor.optim.optimizer import Optimizer
from minitensor.serialization.atomic import replacing
from minitensor.utils.figures import drawing
from minitensor.vm import runtime
from minitensor.vm.executor import Call
from minitensor_kernels.layout import round_up

__all__ = ["Recorder", "Sample"]

_COLOURS = {"parameters": "#4c72b0", "gradients": "#c44e52", "activations": "#8fc49b", "workspace": "#e5b85c"}


@dataclass(slots=True)
class Sample:
    """The bytes in use while one op ran."""

    op: str
    seconds: float  # from the start until the op returned. On a GPU, that is when it was queued
    is_recomputed: bool  # by remat or by a checkpoint
    evictions: int  # and spills, since the sample before
    parameters: int  # with buffers and optimizer state
    gradients: int  # of parameters, and on their way through backward
    activations: int  # and whatever else is on the device, such as the batch
    workspace: int
    stored: int = 0  # the bytes that a budget has written out, which are not part of the total
    # Since the sample before:
    bytes_written: int = 0
    bytes_read: int = 0
    wait_seconds: float = 0.0  # for those transfers

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.activations + self.workspace


def _resident_bytes(storages: Iterable[Storage]) -> int:
    return sum(round_up(storage.vm.nbytes, ALIGNMENT) for storage in storages if storage.vm.is_resident)


class Recorder:
    """A block in which each op on the model's device leaves a `Sample` in `samples`.

    The model and the optimizer tell it which tensors are parameters. Recording slows the host.
    """

    def __init__(
        self, model: Module, optimizer: Optimizer | None = None, device: devices.DeviceLike | None = None
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self.device = devices.resolve(device, next((x.device for x in model.parameters()), devices.CPU))
        self.samples: list[Sample] = []
        self.budget: int | None = None

    def _state(self) -> set[Storage]:
        state = self._optimizer._offloadable() if self._optimizer else ()
        return self._here([*self._model.parameters(), *self._model.buffers(), *state])

    def _here(self, tensors: Iterable[Tensor | None]) -> set[Storage]:
        return {x._storage for x in tensors if x is not None and x.device is self.device}

    def __enter__(self) -> Self:
        self._executor, self._launcher = runtime.executor_for(self.device), runtime.plain_executor(self.device)
        if self._launcher.watcher is not None:
            raise RuntimeError(f"Recorder: another is already recording {self.device}")
        self.samples, self.budget = [], self._executor.budget
        self._parameters = weakref.WeakSet(self._state())
        self._gradients = weakref.WeakSet(self._here(x._grad for x in self._model.parameters()))
        self._births: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self._usage = self._executor.usage()
        self._outer_observer = mode.change(observer=self._observe).observer
        self._start, self._launcher.watcher = time.perf_counter(), self._sample
        return self

    def __exit__(self, *exception: object) -> None:
        self._launcher.watcher = None
        mode.change(observer=self._outer_observer)
        for storage in self._state().intersection(self._births):  # optimizer state that the first step made
            size = _resident_bytes([storage])
            for sample in self.samples[self._births[storage] :]:
                sample.parameters, sample.activations = sample.parameters + size, sample.activations - size

    def _observe(self, op: Any, inputs: Sequence[Any], attrs: Any, result: Any) -> None:
        made = self._here(result if isinstance(result, tuple) else [result])
        for storage in made - {x._storage for x in inputs if isinstance(x, Tensor)}:
            self._births[storage] = len(self.samples)
            if mode.current().inside == "backward":
                self._gradients.add(storage)
        if self._outer_observer:
            self._outer_observer(op, inputs, attrs, result)

    def _sample(self, call: Call, is_replay: bool) -> None:
        if call.outputs[0].device is not self.device:
            return
        current, before, usage = mode.current(), self._usage, self._executor.usage()
        parameters, gradients = _resident_bytes(self._parameters), _resident_bytes(self._gradients)
        if current.inside == "backward" and not is_replay:
            gradients += sum(round_up(nbytes, ALIGNMENT) for nbytes, _ in call.allocations)
        workspace = round_up(call.workspace_size, ALIGNMENT)
        self.samples.append(
            Sample(
                call.op.name,
                time.perf_counter() - self._start,
                is_replay or current.is_rerun,
                max(usage.evictions - before.evictions, 0),
                parameters,
                gradients,
                usage.live - parameters - gradients - workspace,
                workspace,
                usage.stored,
                max(usage.bytes_written - before.bytes_written, 0),  # `reset_stats` may have come between
                max(usage.bytes_read - before.bytes_read, 0),
                max(usage.wait_seconds - before.wait_seconds, 0.0),
            )
        )
        self._usage = usage

    @property
    def peak(self) -> int:
        return max((sample.total for sample in self.samples), default=0)

    def _starts(self) -> list[float]:
        if not self.samples:
            raise RuntimeError(f"Recorder: no op has been recorded on {self.device}")
        return [0.0, *(sample.seconds for sample in self.samples[:-1])]

    def plot(self, path: StrPath) -> None:
        """Draw the samples as PNG, JPEG, PDF or SVG. It needs matplotlib."""
        samples, times = self.samples, [*self._starts(), self.samples[-1].seconds]
        layers = [[getattr(sample, kind) / MIB for sample in (*samples, samples[-1])] for kind in _COLOURS]
        has_transfers = any(sample.stored for sample in samples)
        with drawing(path, (10, 4.2 + 2.2 * has_transfers)) as figure:
            if has_transfers:
                axes, below = figure.subplots(2, sharex=True, height_ratios=(2, 1))
                self._plot_transfers(below, times)
            else:
                axes = figure.subplots()
            axes.stackplot(times, layers, labels=list(_COLOURS), colors=list(_COLOURS.values()), step="post", lw=0)
            if self.budget is not None:
                axes.axhline(self.budget / MIB, color="black", linestyle="--", linewidth=1, label="budget")
            if evicting := [(start, x.total / MIB) for start, x in zip(times, samples, strict=False) if x.evictions]:
                axes.plot(*zip(*evicting, strict=True), "v", color="#7b3294", markersize=4, label="evictions")
            spans = [(start, x.seconds - start) for start, x in zip(times, samples, strict=False) if x.is_recomputed]
            if spans:
                place = {"transform": axes.get_xaxis_transform()}
                axes.broken_barh(spans, (0, 0.025), color="black", linewidth=0, label="recomputing", **place)
            axes.set(title=f"{self.device}: peak {self.peak / MIB:,.1f} MiB", xlabel="seconds", ylabel="MiB")
            axes.set(xlim=(0, times[-1]), ylim=(0, None))
            axes.label_outer()
            figure.legend(loc="outside right upper")

    def _plot_transfers(self, axes: Any, times: list[float]) -> None:
        samples = self.samples
        stored = [x.stored / MIB for x in (*samples, samples[-1])]
        axes.fill_between(times, stored, step="post", color="#d0d0d0", linewidth=0, label="off the device")
        for kind, label, colour in (
            ("bytes_written", "written out", "#d95f02"),
            ("bytes_read", "read back", "#1b9e77"),
        ):
            totals = accumulate((getattr(x, kind) / MIB for x in samples), initial=0)
            axes.plot(times, list(totals), color=colour, linewidth=1.2, label=f"{label} so far")
        waits = [(start, x.wait_seconds) for start, x in zip(times, samples, strict=False) if x.wait_seconds]
        label = f"waiting: {sum(seconds for _, seconds in waits):.2f} s"
        axes.broken_barh(waits, (0, 0.05), color="#e7298a", lw=0, label=label, transform=axes.get_xaxis_transform())
        axes.set(xlabel="seconds", ylabel="MiB", ylim=(0, None))

    def export_chrome_trace(self, path: StrPath) -> None:
        """Write JSON for Perfetto or chrome://tracing: the ops, the bytes of each kind, evictions and transfers."""
        events: list[dict[str, Any]] = []
        for start, sample in zip(self._starts(), self.samples, strict=True):
            at = {"pid": 0, "tid": 0, "ts": start * 1e6}
            kind, microseconds = "recomputed" if sample.is_recomputed else "op", (sample.seconds - start) * 1e6
            sizes = {kind: getattr(sample, kind) for kind in _COLOURS}
            events.append(at | {"ph": "X", "name": sample.op, "cat": kind, "dur": microseconds})
            events.append(at | {"ph": "C", "name": f"bytes on {self.device}", "args": sizes})
            if sample.stored:
                moved = {x: getattr(sample, x) for x in ("stored", "bytes_written", "bytes_read", "wait_seconds")}
                events += (at | {"ph": "C", "name": name, "args": {name: x}} for name, x in moved.items())
            if sample.evictions:
                events.append(at | {"ph": "i", "s": "t", "name": "eviction", "args": {"count": sample.evictions}})
        with replacing(os.fspath(path)) as temporary:
            Path(temporary).write_text(json.dumps({"traceEvents": events, "otherData": {"budget": self.budget}}))
