"""A GPU that accepts everything and does nothing, for timing the host's share of the work."""

import ctypes
import itertools
from collections.abc import Callable

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import compiler
from minitensor_kernels.cuda.driver import (
    Binary,
    CudaError,
    Direction,
    Entries,
    Gpu,
    Properties,
    Reservation,
    TensorMap,
    whole_granules,
)
from minitensor_kernels.cuda.emulator import abi, tensor_maps
from minitensor_kernels.cuda.emulator.memory import PinnedMemory
from minitensor_kernels.cuda.emulator.reservation import GRANULARITY

_handles = itertools.count(0x1000)
_regions = itertools.count()


def build_success() -> str:
    return f"define i32 @{compiler.ENTRY}(ptr %context) {{ ret i32 0 }}"


def build_launch() -> str:
    """A stream's handle is the address of its count of launches. The default streams' count is at the function's."""
    return f"""
        define i32 @{compiler.ENTRY}(ptr %config, ptr %function) {{
            %field = getelementptr i8, ptr %config, i64 32
            %stream = load ptr, ptr %field
            %is_default = icmp ule ptr %stream, inttoptr (i64 2 to ptr)
            %count = select i1 %is_default, ptr %function, ptr %stream
            atomicrmw add ptr %count, i64 1 monotonic
            ret i32 0
        }}"""


class _IdleReservation(Reservation):
    granularity = GRANULARITY

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size, self.committed = address, whole_granules(size, GRANULARITY), 0

    def commit(self, size: int) -> bool:
        if size > self.size:
            return False
        self.committed = max(self.committed, whole_granules(size, GRANULARITY))
        return True

    def trim(self, size: int) -> None:
        self.committed = min(self.committed, whole_granules(size, GRANULARITY))


class IdleGpu(Gpu):
    def __init__(self, properties: Properties, pooling: bool) -> None:
        self.properties, self.wants_pooling = properties, pooling
        builders = ("build_success", "build_success", "build_launch", "build_success")
        self.entries = Entries(
            next(_handles), *(compiler.address_of(Kernel("cuda.emulator.idle", b)) for b in builders)
        )
        self.graph_launches = self._replayed_kernels = 0
        self._default_count = ctypes.c_int64()
        self._counts: dict[int, ctypes.c_int64] = {}  # by stream
        self._graphs: dict[int, int] = {}  # how many kernels each has
        self._pinned = PinnedMemory()

    @property
    def launches(self) -> int:
        return self._replayed_kernels + sum(count.value for count in (self._default_count, *self._counts.values()))

    def memory_info(self) -> tuple[int, int]:
        return self.properties.total_memory, self.properties.total_memory

    def allocate(self, size: int) -> int:
        return abi.REGIONS[next(_regions) % len(abi.REGIONS)] << abi.REGION_BITS

    def reserve(self, size: int) -> Reservation:
        return _IdleReservation(self.allocate(size), size)

    def allocate_pinned(self, size: int) -> int | None:
        return self._pinned.allocate(size)

    def free_pinned(self, address: int) -> None:
        self._pinned.free(address)

    def create_stream(self) -> int:
        count = ctypes.c_int64()
        self._counts[ctypes.addressof(count)] = count
        return ctypes.addressof(count)

    def create_event(self, timing: bool = False) -> int:
        return next(_handles)

    def query_event(self, event: int) -> bool:
        return True

    def elapsed_milliseconds(self, start: int, end: int) -> float:
        return 0.0

    def load(self, binary: Binary, shared_bytes: int) -> int:
        return ctypes.addressof(self._default_count)

    def encode_tensor_map(self, layout: TensorMap, address: int) -> bytes:
        return tensor_maps.encode(layout, address, 10 * self.properties.major + self.properties.minor)

    def explain(self, result: int) -> CudaError:
        return CudaError(f"CUDA error {result}")

    def capture(self, stream: int, enqueue: Callable[[], object]) -> int:
        count = self._counts[stream]
        before = count.value
        try:
            enqueue()
            self._graphs[graph := next(_handles)] = count.value - before
        finally:
            count.value = before
        return graph

    def launch_graph(self, graph: int, stream: int) -> None:
        self._replayed_kernels += self._graphs[graph]
        self.graph_launches += 1

    def destroy_graph(self, graph: int) -> None:
        del self._graphs[graph]

    def free(self, address: int) -> None: ...

    def synchronize_stream(self, stream: int) -> None: ...

    def copy(self, destination: int, source: int, size: int, direction: Direction, stream: int) -> None: ...

    def clear(self, address: int, size: int, stream: int) -> None: ...

    def destroy_event(self, event: int) -> None: ...

    def record_event(self, event: int, stream: int) -> None: ...

    def record_all_streams(self, event: int) -> None: ...

    def wait_event(self, stream: int, event: int) -> None: ...

    def synchronize_event(self, event: int) -> None: ...
