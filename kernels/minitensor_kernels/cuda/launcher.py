"""Queues kernels on a stream from native code.

Each CUDA launch is a stage of the CPU's launcher, whose "kernel" calls the driver. So an op of many kernels is still
one call from Python, and its addresses are bound the same way on both devices.
"""

import array
import threading
from abc import ABC
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import launcher
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.stage import Stage
from minitensor_kernels.cuda import arguments, toolchain
from minitensor_kernels.cuda.arguments import Mapped
from minitensor_kernels.cuda.driver import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, Gpu
from minitensor_kernels.cuda.ptx import HOPPER
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.errors import OutOfMemoryError
from minitensor_kernels.expression import Late, Narrowed
from minitensor_kernels.plan import FAULT, Launch, Plan

Made = TypeVar("Made")

THREADS = 256  # in a block, unless a kernel has a reason to differ
_STREAM_ARGUMENT, _HEADER_WORDS = 6, 15  # of a stage
_MAP_WORDS = TENSOR_MAP_BYTES // 8
_PROGRAMMATIC_STREAM_SERIALIZATION, _ATTRIBUTE_WORDS = 6, 9  # a CUlaunchAttributeID, and the size of its structure
# The modules whose kernels check themselves but have no stand-in, with the family that each is checked in.
SOLE_KERNELS = {
    "cuda.bags": "resampling",
    "cuda.ranking": "sorts",
    "cuda.resampling": "resampling",
    "cuda.sampling": "resampling",
    "cuda.scan": "scans",
    "cuda.searching": "scans",
    "cuda.teams": "decompositions",
}


class Queue:
    """Where kernels go: a GPU's stream, and 16 bytes of its memory in which they report a bad index or divisor."""

    def __init__(self, gpu: Gpu, stream: int, fault_record: int) -> None:
        self.gpu, self.stream, self.fault_record = gpu, stream, fault_record
        self.architecture = gpu.properties.major * 10 + gpu.properties.minor
        self.allows: Callable[[str], bool] = lambda family: True  # whether a family that checks itself may be used
        self.require: Callable[[str], None] = lambda family: None  # raises if one with no stand-in may not
        self.make_room: Callable[[], None] = lambda: None  # gives cached memory back to the driver
        self.functions: dict[Kernel, int] = {}  # every kernel that has been loaded
        self._loading = threading.Lock()

    @property
    def starts_early(self) -> bool:
        """See `Thread.wait_for_kernel_ahead`."""
        return self.architecture >= HOPPER and self.allows("early_starts")

    def with_room(self, make: Callable[[], Made]) -> Made:
        """Have the driver make something that takes memory, all of which the allocator's cache may be holding."""
        try:
            return make()
        except OutOfMemoryError:
            self.make_room()
        return make()

    def function(self, kernel: Kernel, shared_bytes: int) -> int:
        with self._loading:
            if kernel not in self.functions:
                binary = toolchain.binary_of(kernel, self.architecture)
                self.functions[kernel] = self.with_room(lambda: self.gpu.load(binary, shared_bytes))
            return self.functions[kernel]


class Grid(NamedTuple):
    kernel: Kernel
    words: Sequence[Any]
    blocks: int
    threads: int
    shared_bytes: int


class GridPlan(Plan, ABC):
    """Its launch returns None, or the driver's error code. A kernel that meets a bad value reports `fault_tag`."""

    narrows_numbers = True

    def __init__(self, queue: Queue, fault_tag: int) -> None:
        super().__init__()
        self.queue, self.grids = queue, list[Grid]()
        self.fault = [queue.fault_record, fault_tag]

    def add_grid(
        self,
        kernel: Kernel,
        blocks: int,
        named: dict[str, Any],
        threads: int = THREADS,
        shared_bytes: int = 0,
        resident: int = 0,
        cluster: int = 1,
    ) -> None:
        """The kernel's builder gets a `Thread`, the named arguments, and its variant, which must fix `shared_bytes`.

        With `resident`, the kernel keeps to so few registers that a multiprocessor holds that many blocks. A `cluster`
        of neighbouring blocks runs at the same time.
        """
        if blocks >= arguments.INDEX_LIMIT:
            raise RuntimeError(f"this op would need {blocks} blocks of threads, and CUDA allows 2**31 - 1")
        if family := SOLE_KERNELS.get(kernel.family):
            self.queue.require(family)
        words: list[Any] = []
        options = threads, resident, cluster, self.queue.allows("fast_maths")
        variant = arguments.flatten(named, words), options, *kernel.variant
        self.grids.append(Grid(kernel._replace(variant=variant), words, blocks, threads, shared_bytes))

    def _stage(self, grid: Grid) -> Stage:
        queue, maps = self.queue, [word for word in grid.words if isinstance(word, Mapped)]
        words = [word for word in grid.words if not isinstance(word, Mapped)]
        narrowed = [place for place, word in enumerate(words) if isinstance(word, Narrowed)]
        header = [Late((FAULT,)), *queue.gpu.entries, queue.stream, queue.function(grid.kernel, grid.shared_bytes)]
        header += [grid.blocks, grid.threads, grid.shared_bytes, int(queue.starts_early)]
        header += [len(words), len(narrowed), len(maps)]
        body = [word.word if isinstance(word, Narrowed) else word for word in words] + narrowed
        for address, layout in maps:  # the address is not known yet, so any other stands in for it
            body += [address, *array.array("q", queue.gpu.encode_tensor_map(layout, queue.fault_record))]
        return Stage(Kernel("cuda.launcher", "build"), header + body, 1)

    def finish(self) -> Launch:
        stages = [*map(self._stage, self.grids)]
        # The driver blocks when its queue is full, and other Python threads should not wait with it.
        return launcher.make_launch(stages, self.operand_count + bool(self.workspace_size), releases_gil=True)


def on_stream(stages: Sequence[list[int]], stream: int) -> list[list[int]]:
    """Encoded stages, with their kernels sent to another stream."""
    at = 3 + 3 * _STREAM_ARGUMENT
    return [[*words[:at], stream, *words[at + 1 :]] for words in stages]


def _launch_config(
    code: Code, stream: Value, blocks: Value, threads: Value, shared_bytes: Value, starts_early: Value
) -> Value:
    """The address of a CUlaunchConfig, whose one attribute counts only if the kernel may start early."""
    config, attribute = code.stack(7), code.stack(_ATTRIBUTE_WORDS)
    for place in range(_ATTRIBUTE_WORDS):
        code.store(attribute + 8 * place, {0: _PROGRAMMATIC_STREAM_SERIALIZATION, 1: 1}.get(place, 0))
    sizes: list[Value | int] = [blocks, 1, 1, threads, 1, 1, shared_bytes, 0]
    for place, size in enumerate(sizes):
        code.store(config + 4 * place, code.value(size).to("int32"))
    for place, word in enumerate([stream, attribute, starts_early], 4):
        code.store(config + 8 * place, word)
    return config


def build() -> ir.Module:
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, _, _)):
        fault, context, push, pop, launch, replace_address, stream, function, *rest = code.words(args, _HEADER_WORDS)
        *shape, count, narrowed_count, map_count = rest
        words, pointers = args + 8 * _HEADER_WORDS, code.stack(count + map_count)
        maps = (code.stack((map_count + 1) * _MAP_WORDS) + (TENSOR_MAP_ALIGNMENT - 1)) & -TENSOR_MAP_ALIGNMENT
        config = _launch_config(code, stream, *shape)
        with code.loop(0, narrowed_count) as index:
            word = words + code.load(words + (count + index) * 8) * 8
            code.store(word, code.load(word, "float64").to("float32"))
        with code.loop(0, count) as index:
            code.store(pointers + index * 8, words + index * 8)
        pushed = code.call(push, context, result="int32")
        result = code.variable(pushed)
        with code.loop(0, map_count) as index, code.when(result.value == 0):
            given, copy = words + (count + narrowed_count + index * (1 + _MAP_WORDS)) * 8, maps + index * _MAP_WORDS * 8
            code.store(copy, code.load(given + 8, lanes=_MAP_WORDS))
            code.store(pointers + (count + index) * 8, copy)
            result.value = code.call(replace_address, copy, code.load(given), result="int32")
        with code.when(result.value == 0):
            result.value = code.call(launch, config, function, pointers, 0, result="int32")
        with code.when(pushed == 0):
            code.call(pop, code.stack(1), result="int32")
        with code.when(result.value != 0):
            code.store(fault, 1)
            code.store(fault + 8, result.value.to("int64"))
    return module
