"""What the kernels are told. The host fills these records with numbers, and a kernel reads them back as `Value`s.

Steps, pitches and offsets count bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from minitensor_kernels import emit
from minitensor_kernels.cpu import operands
from minitensor_kernels.cpu.attention.blocks import WORD, lanes
from minitensor_kernels.emit import Code, Value


class Block(NamedTuple):
    """Rows of words in the scratch."""

    address: Any
    pitch: Any

    def at(self, row: Value | int, column: Value | int = 0) -> Block:
        return Block(self.address + row * self.pitch + column * WORD, self.pitch)

    def read(self, row: Value | int, column: Value | int) -> Value:
        return self.address.code.load(self.at(row, column).address, "float32", lanes())

    def write(self, row: Value | int, column: Value | int, vector: Value) -> None:
        vector.code.store(self.at(row, column).address, vector)

    def clear(self, top: Value | int, bottom: Value) -> None:
        code = bottom.code
        with code.loop(self.at(top).address, self.at(bottom).address, lanes() * WORD) as place:
            code.store(place, code.value(0, "float32").splat(lanes()))


class Matrix(NamedTuple):
    """One head of an operand, and the routines of `blocks` that suit it."""

    address: Any = 0
    row_step: Any = 0
    column_step: Any = 0
    move: Any = 0  # fetches it as float32, or stores a result
    along: Any = 0  # these two fetch it as a factor, whose depth runs along its rows or down its columns
    down: Any = 0

    def at(self, row: Value | int, column: Value | int = 0) -> Matrix:
        return self._replace(address=self.address + row * self.row_step + column * self.column_step)

    def copy(self, block: Block, rows: Value | int, columns: Value | int, routine: str = "move") -> None:
        self.address.code.call(getattr(self, routine), *block, *self[:3], rows, columns, result=None)


class Job(NamedTuple):
    next_task: Any  # the counter that threads draw tasks from
    tasks: Any
    multiply: Any
    queries: Any
    keys: Any
    width: Any
    value_width: Any
    scale: Any  # the bits of a float64
    members: Any  # heads of the queries that a task takes with one head of the keys
    splits: Any  # tasks that share those
    scratch: Any
    scratch_size: Any  # of each thread's

    def product(
        self, c: Block, a: Block, b: Block, sizes: Sequence[Value], *, transposes: bool = False, adds: Value | int = 0
    ) -> None:
        """`sizes` are c's rows and columns, and the depth in words. With `transposes`, the depth runs down `a`."""
        steps = (WORD, a.pitch) if transposes else (a.pitch, WORD)
        self.multiply.code.call(self.multiply, *c, a.address, *steps, *b, *sizes, adds, result=None)


class Reader:
    """A kernel's arguments, in order: the job, records of its own, its matrices, and the loops over their heads."""

    def __init__(self, code: Code, args: Value, part: Value) -> None:
        self._code, self._args, self._next = code, args, args
        self.job = self.read(Job)
        self._scratch = self.job.scratch + part * self.job.scratch_size

    def read(self, kind: Any) -> Any:
        words = self._code.words(self._next, len(kind._fields))
        self._next += 8 * len(words)
        return kind(*words)

    def read_blocks(self, kind: Any) -> Any:
        """A record of blocks, whose addresses the host gives as offsets into a thread's scratch."""
        blocks = [self.read(Block) for _ in kind._fields]
        return kind(*(Block(self._scratch + offset, pitch) for offset, pitch in blocks))

    def read_matrices(self, count: int) -> None:
        self._matrices = [self.read(Matrix) for _ in range(count)]

    def at_head(self, head: Value) -> list[Matrix]:
        starts, loop_count = [x.address for x in self._matrices], self._code.load(self._next)
        places = operands.locate(self._code, starts, self._next + 8, loop_count, head)
        return [x._replace(address=place) for x, place in zip(self._matrices, places, strict=True)]

    @contextmanager
    def each_task(self, count: Value | None = None) -> Iterator[Value]:
        code, task = self._code, self._code.variable(0)

        def draw() -> Value:
            counter = code.pointer(self._args, emit.ir_type("int64"))
            task.value = self._args.like(code.builder.atomic_rmw("add", counter, code.value(1).ir, "monotonic"))
            return task.value < (self.job.tasks if count is None else count)

        with code.as_long_as(draw):
            yield task.value
