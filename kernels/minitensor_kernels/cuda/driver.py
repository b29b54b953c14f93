"""What minitensor asks of a CUDA driver. `bindings` answers with NVIDIA's, and `emulator` on the CPU.

Addresses and handles are integers. Any thread may call any method.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

from minitensor_kernels.errors import OutOfMemoryError

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
STUCK_TAG = -2  # in a fault record: a kernel gave up waiting at an mbarrier


class CudaError(RuntimeError):
    """The driver refused a call, or a kernel broke the rules of the hardware."""


class CudaOutOfMemoryError(CudaError, OutOfMemoryError):
    """The driver had no room for something of its own, such as a context, a kernel's code or a graph."""


class CudaUnavailableError(RuntimeError):
    """There is no way to run CUDA kernels here. The message says what to do."""


class Binary(NamedTuple):
    """One compiled kernel. Each of its parameters is 8 bytes, but for any tensor maps at their end."""

    name: str
    ptx: str
    cubin: bytes
    report: str  # what ptxas said of its registers, stack and spills


class Properties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    shared_memory_per_block_optin: int


class Entries(NamedTuple):
    """For launching from native code: `push_context`, `launch` and `pop_context`. Each returns a CUresult.

    To the CUDA runtime a thread's context is its current device, so a launch has to leave that as it was.
    """

    context: int
    push_context: int  # the address of a C function with the signature of cuCtxPushCurrent
    pop_context: int  # and of one with that of cuCtxPopCurrent
    launch: int  # and of one with that of cuLaunchKernelEx, which is given `kernelParams` and no `extra`
    replace_address: int  # and of one with that of cuTensorMapReplaceAddress


class Im2col(NamedTuple):
    """Which pixels of images a copy walks through. Each pair is along the width, and then down the height."""

    lower: tuple[int, int]  # the first pixel
    upper: tuple[int, int]  # the last that may be visited, counted from the image's last
    strides: tuple[int, int]


class TensorMap(NamedTuple):
    """How TMA sees a tensor, and the box that one copy takes from it. Dimensions count from the innermost.

    With `im2col`, the tensor is [C, W, H, N], and the box is a number of channels and a number of pixels.
    """

    itemsize: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of all dimensions but the first, whose elements are consecutive
    box: tuple[int, ...]
    swizzled: bool = True  # in lines of 128 bytes
    im2col: Im2col | None = None


Direction = Literal["to_device", "to_host", "within"]


def whole_granules(size: int, granularity: int) -> int:
    """The size, rounded up."""
    if size < 0:
        raise CudaError(f"a size cannot be negative, and this is {size}")
    return size + -size % granularity


class Reservation(ABC):
    """A range of device addresses, of which only the start has memory behind it. It lasts as long as the driver."""

    address: int  # aligned to at least 512
    size: int  # of the address range
    committed: int  # bytes from the start that have memory behind them
    granularity: int  # `size` and `committed` are multiples of it

    @abstractmethod
    def commit(self, size: int) -> bool:
        """Back at least the first `size` bytes, rounded up to the granularity. Work may be pending meanwhile.

        False, with nothing changed, if the GPU has too little memory or the range is too short.
        """

    @abstractmethod
    def trim(self, size: int) -> None:
        """Return all memory past the first `size` bytes, rounded up to the granularity, and keep the contents below.

        The caller sees to it that no work on any part of the range is pending.
        """


class Gpu(ABC):
    properties: Properties
    entries: Entries
    # False asks for a block of exactly the right size for each tensor, so that an overrun leaves its block.
    wants_pooling: bool
    driver_version: str | None = None  # an emulator has none, and its kernels need no self-check

    @abstractmethod
    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes."""

    @abstractmethod
    def allocate(self, size: int) -> int | None:
        """Device memory aligned to at least 256 bytes, or None if there is not enough."""

    @abstractmethod
    def free(self, address: int) -> None:
        """The caller sees to it that no work that uses the memory is pending."""

    @abstractmethod
    def reserve(self, size: int) -> Reservation:
        """At least this many addresses, with nothing committed. No other GPU may use them, even in a copy."""

    @abstractmethod
    def allocate_pinned(self, size: int) -> int | None:
        """Page-locked main memory, which every GPU may copy from and to asynchronously."""

    @abstractmethod
    def free_pinned(self, address: int) -> None: ...

    @abstractmethod
    def create_stream(self) -> int:
        """A stream that is ordered with no other except by events."""

    @abstractmethod
    def synchronize_stream(self, stream: int) -> None: ...

    @abstractmethod
    def copy(self, destination: int, source: int, size: int, direction: Direction, stream: int) -> None:
        """Queue a copy. The host's side must be pinned memory, and is read or written when the stream gets there.

        The two sides must not overlap.
        """

    @abstractmethod
    def clear(self, address: int, size: int, stream: int) -> None:
        """Queue the zeroing of device memory."""

    @abstractmethod
    def create_event(self, timing: bool = False) -> int: ...

    @abstractmethod
    def destroy_event(self, event: int) -> None:
        """Allowed while the event is pending."""

    @abstractmethod
    def record_event(self, event: int, stream: int) -> None: ...

    @abstractmethod
    def record_all_streams(self, event: int) -> None:
        """Record the work on every stream of the GPU, those of other libraries too. None may be capturing."""

    @abstractmethod
    def wait_event(self, stream: int, event: int) -> None:
        """Hold the stream's later work until the event's latest record. Streams 1 and 2 are the default ones."""

    @abstractmethod
    def query_event(self, event: int) -> bool: ...

    @abstractmethod
    def synchronize_event(self, event: int) -> None: ...

    @abstractmethod
    def elapsed_milliseconds(self, start: int, end: int) -> float: ...

    @abstractmethod
    def load(self, binary: Binary, shared_bytes: int) -> int:
        """A function that may be launched with up to this much dynamic shared memory."""

    @abstractmethod
    def encode_tensor_map(self, layout: TensorMap, address: int) -> bytes:
        """A kernel's parameter. `entries.replace_address` points a copy of it, suitably aligned, at other memory."""

    @abstractmethod
    def explain(self, result: int) -> CudaError:
        """The error for a non-zero result from one of the `entries`."""

    @abstractmethod
    def capture(self, stream: int, enqueue: Callable[[], object]) -> int:
        """A graph of the kernels, "within" copies and clears that `enqueue` puts on the stream. None of them runs.

        Arguments are frozen, and the graph keeps no memory alive. Nothing else may use the stream meanwhile, while
        calls that do not concern it are free to go on. It must come from `create_stream`, and is usable again
        afterwards, even if `enqueue` raises.
        """

    @abstractmethod
    def launch_graph(self, graph: int, stream: int) -> None:
        """Queue the graph's work, which also waits for its earlier launches. One thread at a time may use a graph."""

    @abstractmethod
    def destroy_graph(self, graph: int) -> None:
        """Allowed while a launch of it is pending."""


class Driver(ABC):
    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def gpu(self, index: int) -> Gpu:
        """The same object for the same index."""
