"""What the kernels of attention ask of the hardware.

A block *owns* some rows of one or two operands, and a pair of others *streams* past them, a step of rows in each turn.
An engine brings both into shared memory, and makes the two kinds of product: `compare` and `mix`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from minitensor_kernels import emit
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, Variable

QUAD = 4  # the lanes that share a row
BAND = WARP // QUAD  # the rows, or the columns, of which a thread holds one, or two
TERM_BYTES = 4

# A thread's part of its warp's matrix, as the tensor cores leave it: [i][j] lies `BAND * i` rows and `column_of(j)`
# columns from the thread's first element.
Matrix = list[list[Value]]
Sums = list[list[Variable]]


def column_of(j: int) -> int:
    return j // 2 * BAND + j % 2


class Tile(NamedTuple):
    rows: int  # that a block owns
    warps: int
    step: int
    stages: int  # the steps that shared memory holds
    resident: int  # the blocks that a multiprocessor must have registers for


class Form(NamedTuple):
    """All that a kernel's code depends on, beside the outline of its arguments."""

    role: str  # "forward", "query_grad" or "key_grad"
    engine: str
    dtype: str
    mask_dtype: str | None
    width: int  # narrower operands are padded with zeros
    tile: Tile

    @property
    def by_keys(self) -> bool:
        """Whether the owned rows are keys, and the streamed ones queries."""
        return self.role == "key_grad"

    @property
    def owned(self) -> int:
        return 1 if self.role == "forward" else 2

    @property
    def terms(self) -> int:
        """The numbers that stream with each query. Their table is [heads, queries / BAND, terms, BAND]."""
        return 3 if self.by_keys else 0

    @property
    def row_bytes(self) -> int:
        return self.width * ITEMSIZE[self.dtype]

    @property
    def table_bytes(self) -> int:
        return self.tile.step * self.terms * TERM_BYTES


class Place(NamedTuple):
    """A row of one head."""

    head: Value
    digits: Sequence[Value]  # of the head, along the three dimensions of the batch
    row: Value

    def in_head(self, operand: Any) -> Value:
        """The address of the head's first row."""
        return sum((x.to("int64") * step for x, step in zip(self.digits, operand.steps, strict=True)), operand.address)

    def in_table(self, table: Any) -> Value:
        """The number of the row's band."""
        return self.head * table.bands.to("int32") + (self.row >> 3)


class Engine(ABC):
    def __init__(self, thread: Thread, a: Any, form: Form) -> None:
        self._thread, self._a, self._form, self._tile = thread, a, form, form.tile
        self._warp = thread.from_lane(thread.warp, thread.value(0, "int32"))  # from which ptxas sees that it is uniform
        self.warp_rows = form.tile.rows // form.tile.warps
        self.warp_top = self._warp * self.warp_rows

    @staticmethod
    @abstractmethod
    def shared_bytes(form: Form) -> int: ...

    @property
    def team(self) -> tuple[Value, int]:
        """The first of the block's rows that must skip a turn together with this thread's, and their number."""
        return self.warp_top, self.warp_rows

    @abstractmethod
    def start(self, own: Place, turns: Value, streamed: Callable[[Value], Place]) -> None:
        """Begin loading. `streamed` says where each turn's rows start."""

    @abstractmethod
    def each_turn(self, is_needed: Callable[[Value], Value]) -> AbstractContextManager[Value]:
        """The loop, whose body a team skips in turns that it does not need."""

    @abstractmethod
    def compare(self) -> list[Callable[[], Matrix]]:
        """owned[i] @ streamed[i].T for each owned operand. Ask for the results in order, and as late as possible."""

    @abstractmethod
    def mix(self, sums: Sums, weights: Matrix, which: int) -> None:
        """sums += weights @ streamed[which], by the end of the turn."""

    @abstractmethod
    def _table(self) -> Value:
        """This turn's part, in shared memory."""

    def terms(self, j: int) -> list[Value]:
        """What the table holds for a column of this turn."""
        thread, count = self._thread, self._form.terms
        start = self._table() + (thread.lane & (QUAD - 1)) * (2 * TERM_BYTES)
        pairs = (start + (j // 2 * count + term) * BAND * TERM_BYTES for term in range(count))
        return [thread.lanes_of(thread.load(pair, "float32", 2))[j % 2] for pair in pairs]

    def zeros(self) -> Sums:
        columns = range(self._form.width // QUAD)
        return [[self._thread.variable(0, "float32") for _ in columns] for _ in range(self.warp_rows // BAND)]

    @abstractmethod
    def chunks(self, row: Sequence[Value]) -> list[Value]:
        """A row of sums, rounded. The lanes of a quad get the row's 16-byte chunks in turn."""


class TensorCores(Engine, ABC):
    """Both kinds take weights, and leave sums, in the same registers."""

    @staticmethod
    def _registers(upper: Sequence[Any], lower: Sequence[Any]) -> list[Any]:
        """Two neighbouring rows of a matrix, in the instructions' order."""
        return [x for j in range(0, len(upper), 2) for x in (*upper[j : j + 2], *lower[j : j + 2])]

    @staticmethod
    def _rows(registers: Sequence[Value]) -> Matrix:
        return [[x for at, x in enumerate(registers) if at // 2 % 2 == i] for i in range(2)]

    def _packed(self, values: Sequence[Value]) -> list[Value]:
        return [self._thread.pack(values[j], values[j + 1], self._form.dtype) for j in range(0, len(values), 2)]

    def _left_operands(self, upper: Sequence[Value], lower: Sequence[Value]) -> list[list[Value]]:
        """One for every 16 columns."""
        words = self._packed(self._registers(upper, lower))
        return [words[at : at + 4] for at in range(0, len(words), 4)]

    def chunks(self, row: Sequence[Value]) -> list[Value]:
        thread, words = self._thread, self._packed(row)
        for bit in (1, 2):  # transpose each four words with the quad's four lanes
            is_upper = (thread.lane & bit) != 0
            for low in (at for at in range(len(words)) if not at & bit):
                got = thread.from_partner(emit.select(is_upper, words[low], words[low + bit]), bit)
                words[low] = emit.select(is_upper, got, words[low])
                words[low + bit] = emit.select(is_upper, words[low + bit], got)
        per_chunk = ACCESS_BYTES // ITEMSIZE["int32"]
        return [thread.vector(words[at : at + per_chunk]) for at in range(0, len(words), per_chunk)]
