"""One emulated GPU."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

from minitensor_kernels.cuda.driver import (
    TENSOR_MAP_ALIGNMENT,
    Binary,
    CudaError,
    Direction,
    Entries,
    Gpu,
    Properties,
    Reservation,
    TensorMap,
)
from minitensor_kernels.cuda.emulator import limits, tensor_maps
from minitensor_kernels.cuda.emulator.graphs import Graph, Node
from minitensor_kernels.cuda.emulator.machine import Launch, LaunchProfile, Machine
from minitensor_kernels.cuda.emulator.memory import Allocation
from minitensor_kernels.cuda.emulator.reservation import EmulatedReservation
from minitensor_kernels.cuda.emulator.streams import Event, Record, Stream, Work, force

Item = TypeVar("Item")

_SWITCH_CONTEXT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
_REPLACE_ADDRESS = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)
_DEFAULT_STREAMS = 0, 1, 2
_GATHERING_STREAM = 3  # waits for all others, on behalf of `record_all_streams`
_PATIENT_POLLS = 3  # how often a pending event says so before its work is run

_handles = itertools.count(0x1000)  # of every kind and GPU, so that none passes for another
_results = itertools.count(1000)  # above the driver's own, and a new one for each refusal
_contexts: dict[int, list[int | None]] = {}  # by thread: `threading.local` forgets a native thread between calls


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig. The one attribute that the launcher gives lets a kernel start before the one ahead has ended."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


def _context_stack() -> list[int | None]:
    return _contexts.setdefault(threading.get_ident(), [])


@_SWITCH_CONTEXT
def _push_context(context: int | None) -> int:
    _context_stack().append(context)
    return 0


@_SWITCH_CONTEXT
def _pop_context(_: int | None) -> int:
    _context_stack().pop()
    return 0


def _replace_address(tensor_map: int, address: int) -> None:
    if tensor_map % TENSOR_MAP_ALIGNMENT:
        raise CudaError(f"a tensor map must lie at a multiple of {TENSOR_MAP_ALIGNMENT}, and {tensor_map:#x} is not")
    tensor_maps.check_address(address)
    ctypes.c_int64.from_address(tensor_map).value = address


class EmulatedGpu(Gpu):
    """A kernel's fault is raised by the next call that synchronises, and the GPU stays usable.

    Four attributes are for measuring. `launches` counts kernels, those of a graph at each replay, and `graph_launches`
    counts the replays. While `profile` is a list, each launch appends a `LaunchProfile` to it when it runs. While
    `sample_blocks` is a number, a launch runs only that many evenly spaced blocks, and may read memory that was never
    written.
    """

    def __init__(self, machine: Machine, index: int, properties: Properties, lazy: bool, pooling: bool) -> None:
        self.properties, self.wants_pooling = properties, pooling
        self.launches = self.graph_launches = 0
        self.profile: list[LaunchProfile] | None = None
        self.sample_blocks: int | None = None
        self._machine, self._lock, self._index, self._lazy = machine, machine.lock, index, lazy
        self._used = 0
        self._reservations: list[Reservation] = []
        legacy = Stream(lazy)
        self._streams = {0: legacy, 1: legacy, 2: Stream(lazy), _GATHERING_STREAM: Stream(lazy)}
        self._functions: dict[int, limits.Function] = {}
        self._graphs: dict[int, Graph] = {}
        self._captures: dict[int, Graph] = {}  # by stream
        self._refusals: dict[int, CudaError] = {}
        self._fault: CudaError | None = None
        launch, replace_address = self._entry(self._launch), self._entry(_replace_address)
        self._callbacks = _push_context, _pop_context, _LAUNCH(launch), _REPLACE_ADDRESS(replace_address)
        self.entries = Entries(next(_handles), *(ctypes.cast(x, ctypes.c_void_p).value or 0 for x in self._callbacks))

    def _find(self, items: Mapping[int, Item], handle: int, kind: str) -> Item:
        if handle not in items:
            raise CudaError(f"{handle:#x} is no {kind} of GPU {self._index}")
        return items[handle]

    def _stream(self, handle: int) -> Stream:
        return self._find(self._streams, handle, "stream")

    def _event(self, handle: int) -> Event:
        return self._find(self._machine.events, handle, "event")

    def _enqueue(self, stream: int, node: Node, kernels: int = 0) -> None:
        work = node()  # which checks it, in a capture too
        if graph := self._captures.get(stream):
            graph.nodes.append(node)
            graph.kernels += kernels
        else:
            self._stream(stream).submit(work)
            self.launches += kernels

    def _raise_fault(self) -> None:
        fault, self._fault = self._fault, None
        if fault:
            raise fault

    # Memory

    def memory_info(self) -> tuple[int, int]:
        committed = sum(reservation.committed for reservation in self._reservations)
        return self.properties.total_memory - self._used - committed, self.properties.total_memory

    def allocate(self, size: int) -> int | None:
        with self._lock:
            if size > self.memory_info()[0] or not (made := self._machine.device_memory.allocate(size, self._index)):
                return None
            self._used += size
            return made.address

    def free(self, address: int) -> None:
        with self._lock:
            freed = self._machine.device_memory.free(address, self._index)
            self._used -= freed.size

    def reserve(self, size: int) -> Reservation:
        with self._lock:
            reservation = EmulatedReservation(self._machine, self._index, size, lambda: self.memory_info()[0])
            self._reservations.append(reservation)
            return reservation

    def allocate_pinned(self, size: int) -> int | None:
        with self._lock:
            return self._machine.pinned_memory.allocate(size)

    def free_pinned(self, address: int) -> None:
        with self._lock:
            self._machine.pinned_memory.free(address)

    def _check_reachable(self, *allocations: Allocation) -> None:
        for each in allocations:
            if each.gpu != self._index and self._machine.device_memory.is_reserved(each):
                raise CudaError(f"GPU {self._index} has no access to a reservation of GPU {each.gpu}")

    def copy(self, destination: int, source: int, size: int, direction: Direction, stream: int) -> None:
        with self._lock:
            if direction != "within":
                self._refuse_in_capture(stream, f"a copy {direction}")
            self._enqueue(stream, functools.partial(self._copy_work, destination, source, size, direction))

    def _copy_work(self, destination: int, source: int, size: int, direction: Direction) -> Work:
        device, pinned = self._machine.device_memory, self._machine.pinned_memory
        written = (pinned if direction == "to_host" else device).holding(destination, size)
        read = (pinned if direction == "to_device" else device).holding(source, size)
        if written is read and abs(destination - source) < size:
            raise CudaError(f"the {size} bytes at {source:#x} overlap those at {destination:#x} they are copied to")
        self._check_reachable(written, read)

        def run() -> None:
            (data, marks), (source_data, source_marks) = written.span(destination, size), read.span(source, size)
            data[:] = source_data
            if direction != "to_host":
                marks[:] = 1 if direction == "to_device" else source_marks
            elif not source_marks.all():
                data[source_marks == 0] = 0xFF

        return Work(run, (written, read))

    def clear(self, address: int, size: int, stream: int) -> None:
        with self._lock:
            self._enqueue(stream, functools.partial(self._clear_work, address, size))

    def _clear_work(self, address: int, size: int) -> Work:
        written = self._machine.device_memory.holding(address, size)
        self._check_reachable(written)

        def run() -> None:
            data, marks = written.span(address, size)
            data[:], marks[:] = 0, 1

        return Work(run, (written,))

    # Streams and events

    def create_stream(self) -> int:
        handle = next(_handles)
        self._streams[handle] = Stream(self._lazy)
        return handle

    def synchronize_stream(self, stream: int) -> None:
        with self._lock:
            self._refuse_in_capture(stream, "synchronising")
            self._stream(stream).drain()
            self._raise_fault()

    def create_event(self, timing: bool = False) -> int:
        handle = next(_handles)
        self._machine.events[handle] = Event(timing, self._index)
        return handle

    def destroy_event(self, event: int) -> None:
        with self._lock:
            self._event(event)
            del self._machine.events[event]

    def record_event(self, event: int, stream: int) -> None:
        with self._lock:
            found = self._event(event)
            if found.gpu != self._index:
                raise CudaError(f"an event of GPU {found.gpu} cannot be recorded on GPU {self._index}")
            self._refuse_in_capture(stream, "recording an event")
            found.latest = self._stream(stream).record()

    def record_all_streams(self, event: int) -> None:
        with self._lock:
            for stream in list(self._streams):
                self.record_event(event, stream)
                self.wait_event(_GATHERING_STREAM, event)
            self.record_event(event, _GATHERING_STREAM)

    def wait_event(self, stream: int, event: int) -> None:
        with self._lock:
            self._refuse_in_capture(stream, "waiting for an event")
            waiting = self._stream(stream)
            if record := self._event(event).latest:
                waiting.wait(record)

    def query_event(self, event: int) -> bool:
        with self._lock:
            if not (record := self._event(event).latest):
                return True
            record.polls += 1
            if record.polls > _PATIENT_POLLS:
                force(record)
            return record.happened

    def synchronize_event(self, event: int) -> None:
        with self._lock:
            if record := self._event(event).latest:
                force(record)
            self._raise_fault()

    def _timed(self, event: int) -> Record:
        found = self._event(event)
        if not found.timing:
            raise CudaError(f"event {event:#x} was not created for timing")
        if not (found.latest and found.latest.happened):
            raise CudaError(f"event {event:#x} has not happened yet: record it, and then synchronise")
        return found.latest

    def elapsed_milliseconds(self, start: int, end: int) -> float:
        with self._lock:
            return 1000 * (self._timed(end).seconds - self._timed(start).seconds)

    # Kernels

    def load(self, binary: Binary, shared_bytes: int) -> int:
        handle = next(_handles)
        self._functions[handle] = limits.load(binary, shared_bytes, self.properties)
        return handle

    def encode_tensor_map(self, layout: TensorMap, address: int) -> bytes:
        return tensor_maps.encode(layout, address, 10 * self.properties.major + self.properties.minor)

    def explain(self, result: int) -> CudaError:
        return self._refusals.pop(result, None) or CudaError(f"CUDA error {result}")

    def _entry(self, function: Callable[..., None]) -> Callable[..., int]:
        """The function as native code calls it: it returns a number that `explain` turns back into its error."""

        def call(*arguments: int) -> int:
            try:
                function(*arguments)
            except BaseException as error:  # ctypes would print it, and return 0
                refusal = error if isinstance(error, CudaError) else CudaError(f"a launch failed with {error!r}")
                self._refusals[result := next(_results)] = refusal
                return result
            return 0

        return call

    def _launch(self, config_address: int, handle: int | None, pointers: int, extra: int | None) -> None:
        if extra:
            raise CudaError("a launch takes `kernelParams`, and no `extra`")
        config = LaunchConfig.from_address(config_address)
        grid, block, shared_bytes = tuple(config.grid), tuple(config.block), config.shared_bytes
        function = self._find(self._functions, handle or 0, "function")
        kernel, machine = function.program.description, self._machine
        if _context_stack()[-1:] != [self.entries.context]:
            raise CudaError(f"cannot launch {kernel.name}: the context of GPU {self._index} is not current")
        function.check(grid, block, shared_bytes)
        if kernel.parameters and not pointers:
            raise CudaError(f"cannot launch {kernel.name} without its {len(kernel.parameters) // 2} arguments")
        arguments = machine.copy_arguments(pointers, function.program)
        settings = function.registers, config.attribute_count > 0, self._index

        def node() -> Work:
            memory, profile, sample = machine.device_memory, self.profile, self.sample_blocks or 0
            launch = Launch(
                function.program, grid, block, shared_bytes, arguments, *settings, profile is not None, sample
            )
            run = functools.partial(self._run, launch, profile, memory.commitments())
            return Work(run, memory.pointed_to(arguments))

        with self._lock:
            self._enqueue(config.stream or 0, node, kernels=1)

    def _run(self, launch: Launch, profile: list[LaunchProfile] | None, commitments: Mapping[Allocation, int]) -> None:
        try:
            with self._machine.device_memory.limited_to(commitments):
                self._machine.run(launch)
        except CudaError as fault:
            self._fault = self._fault or fault  # later faults are likely to follow from the first
        else:
            if profile is not None:
                profile.append(self._machine.profile(launch))

    # Graphs

    def _refuse_in_capture(self, stream: int, what: str) -> None:
        """As on a GPU, the capture fails even if this error is caught."""
        if graph := self._captures.get(stream):
            graph.spoilt_by = graph.spoilt_by or what
            raise CudaError(f"{what} is not allowed while stream {stream:#x} is capturing")

    def capture(self, stream: int, enqueue: Callable[[], object]) -> int:
        with self._lock:
            self._stream(stream)
            if stream in _DEFAULT_STREAMS:
                raise CudaError(f"cannot capture on default stream {stream}")
            if stream in self._captures:
                raise CudaError(f"stream {stream:#x} is capturing already")
            graph = self._captures[stream] = Graph()
        try:
            enqueue()
        finally:
            del self._captures[stream]
        if graph.spoilt_by:
            raise CudaError(f"the capture on stream {stream:#x} was spoilt by {graph.spoilt_by}")
        self._graphs[handle := next(_handles)] = graph
        return handle

    def launch_graph(self, graph: int, stream: int) -> None:
        with self._lock:
            found = self._find(self._graphs, graph, "graph")
            self._refuse_in_capture(stream, "launching a graph")
            found.launch(self._stream(stream))
            self.launches += found.kernels
            self.graph_launches += 1

    def destroy_graph(self, graph: int) -> None:
        with self._lock:
            self._find(self._graphs, graph, "graph")
            del self._graphs[graph]
