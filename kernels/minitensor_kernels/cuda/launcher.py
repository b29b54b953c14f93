"""Queues kernels on a stream from native code.

Each CUDA launch is a stage of the CPU's launcher, whose "kernel" calls the driver. So an op of many kernels is still
one call from Python, and its addresses are bound the same way on both devices.
"""

import threading
from abc import ABC
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import launcher
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.stage import Stage
from minitensor_kernels.cuda import arguments, toolchain
from minitensor_kernels.cuda.driver import Card
from minitensor_kernels.expression import Late, Narrowed
from minitensor_kernels.plan import FAULT, Launch, Plan

THREADS = 256  # in a block, unless a kernel has a reason to differ
_STREAM_ARGUMENT = 4  # of a stage


class Queue:
    """Where kernels go: a card's stream, and 16 bytes of its memory in which they report a bad index or divisor."""

    def __init__(self, card: Card, stream: int, fault_record: int) -> None:
        self.card, self.stream, self.fault_record = card, stream, fault_record
        self.architecture = card.properties.major * 10 + card.properties.minor
        self.functions: dict[Kernel, int] = {}  # every kernel that has been loaded
        self._loading = threading.Lock()

    def function(self, kernel: Kernel, shared_bytes: int) -> int:
        with self._loading:
            if kernel not in self.functions:
                self.functions[kernel] = self.card.load(toolchain.binary_of(kernel, self.architecture), shared_bytes)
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
        self, kernel: Kernel, blocks: int, named: dict[str, Any], threads: int = THREADS, shared_bytes: int = 0
    ) -> None:
        """The kernel's builder gets a `Thread`, the named arguments, and its variant, which must fix `shared_bytes`."""
        if blocks >= arguments.INDEX_LIMIT:
            raise RuntimeError(f"this op would need {blocks} blocks of threads, and CUDA allows 2**31 - 1")
        words: list[Any] = []
        outline = arguments.flatten(named, words)
        self.grids.append(
            Grid(kernel._replace(variant=(outline, threads, *kernel.variant)), words, blocks, threads, shared_bytes)
        )

    def finish(self) -> Launch:
        stages, queue = [], self.queue
        for kernel, words, blocks, threads, shared_bytes in self.grids:
            narrowed = [place for place, word in enumerate(words) if isinstance(word, Narrowed)]
            header = [Late((FAULT,)), *queue.card.entries, queue.stream, queue.function(kernel, shared_bytes)]
            header += [blocks, threads, shared_bytes, len(words), len(narrowed)]
            plain = [word.word if isinstance(word, Narrowed) else word for word in words]
            stages.append(Stage(Kernel("cuda.launcher", "build"), header + plain + narrowed, 1))
        # The driver blocks when its queue is full, and other Python threads should not wait with it.
        return launcher.make_launch(stages, self.operand_count + bool(self.workspace_size), releases_gil=True)


def on_stream(stages: Sequence[list[int]], stream: int) -> list[list[int]]:
    """Encoded stages, with their kernels sent to another stream."""
    at = 3 + 3 * _STREAM_ARGUMENT
    return [[*words[:at], stream, *words[at + 1 :]] for words in stages]


def build() -> ir.Module:
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, _, _)):
        fault, context, set_context, launch, stream, function, *sizes, count, narrowed_count = code.words(args, 11)
        words, pointers = args + 8 * 11, code.stack(count)
        with code.loop(0, narrowed_count) as index:
            word = words + code.load(words + (count + index) * 8) * 8
            code.store(word, code.load(word, "float64").to("float32"))
        with code.loop(0, count) as index:
            code.store(pointers + index * 8, words + index * 8)
        blocks, threads, shared_bytes = (size.to("int32") for size in sizes)
        one, result = code.value(1, "int32"), code.variable(code.call(set_context, context, result="int32"))
        with code.when(result.value == 0):
            shape = blocks, one, one, threads, one, one
            result.value = code.call(launch, function, *shape, shared_bytes, stream, pointers, 0, result="int32")
        with code.when(result.value != 0):
            code.store(fault, 1)
            code.store(fault + 8, result.value.to("int64"))
    return module
