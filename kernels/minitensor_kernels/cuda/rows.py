"""Which rows a GPU takes through all their folds in one launch, and how its threads share each."""

from collections.abc import Sequence

from minitensor_kernels import layout
from minitensor_kernels.cuda.arguments import INDEX_LIMIT
from minitensor_kernels.cuda.launcher import THREADS
from minitensor_kernels.cuda.pointwise import MOST_LANES
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP
from minitensor_kernels.cuda.row_kernel import Teams
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.rows import Rows

_SMALL = 512  # with fewer elements, the general kernels do, and there are fewer to compile
_LINE_BYTES = 128  # of the cache, which is the least that a team takes at a turn
_HELD_BYTES, _HELD_TURNS = 128, 8  # the most of a row that a thread keeps in registers, as it computes with them
_LARGEST_TEAM = 512  # so that a multiprocessor loads one long row while it computes on another
_MOST_TURNS = 64  # few enough to keep a sum's digits
_FEW_ROWS, _MOST_TURNS_OF_FEW = 32, 16  # beyond which they are better shared among many blocks


def teams_for(rows: Rows) -> Teams:
    """Whatever the number of rows and the other operands, as this fixes the order of the sums."""
    lanes = min(ACCESS_BYTES // rows.itemsize, MOST_LANES)
    if rows.length % lanes and rows.length <= THREADS * _HELD_TURNS:
        lanes = 1
    vectors = ceil_div(rows.length, lanes)
    most_turns = min(_HELD_BYTES // (lanes * max(rows.itemsize, 4)), _HELD_TURNS)
    wanted = max(ceil_div(vectors, most_turns), min(vectors, _LINE_BYTES // (lanes * rows.itemsize), WARP))
    size = min(1 << (wanted - 1).bit_length(), _LARGEST_TEAM)
    held = size <= THREADS and rows.length % lanes == 0
    return Teams(lanes, size, max(THREADS // size, 1), ceil_div(vectors, size), held)


def rows_of(x: Buffer, dims: Sequence[int]) -> Rows | None:
    """If x's rows are consecutive in memory and a team can take each."""
    first = len(x.shape) - len(dims)
    loops = layout.coalesce(x.shape, [x.strides], dims)
    if x.numel < _SMALL or [*dims] != [*range(first, len(x.shape))] or [steps for _, steps in loops] != [(1,)]:
        return None
    rows = Rows(x.numel // loops[0][0], loops[0][0], x.itemsize)
    most_turns = _MOST_TURNS if rows.number >= _FEW_ROWS else _MOST_TURNS_OF_FEW
    return rows if teams_for(rows).turns <= most_turns and rows.number < INDEX_LIMIT // 2 else None
