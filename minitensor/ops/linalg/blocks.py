"""What the kernels of decompositions share. They halve a matrix until a routine of `factoring` can take it.

So nearly all of the arithmetic is in products.
"""

from minitensor.ops.common.guards import require_zeros
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, Expr, call, position, where
from minitensor_kernels.plan import Plan

PANEL = 32  # columns that are factored one by one
_LINE = 8  # elements of float64 in a cache line


def block(x: Buffer, rows: slice | int = slice(None), columns: slice | int = slice(None)) -> Buffer:
    """`x[..., rows, columns]`, in which an integer keeps its dimension."""
    for dim, index in ((-2, rows), (-1, columns)):
        chosen = range(index, index + 1) if isinstance(index, int) else range(x.shape[dim])[index]
        x = x.slice(dim, chosen.start, len(chosen), chosen.step)
    return x


def transposed(x: Buffer) -> Buffer:
    return x.permute(*range(len(x.shape) - 2), -1, -2)


def diagonal(x: Buffer) -> Buffer:
    """As a row."""
    return x.restride([*x.shape[:-2], 1, min(x.shape[-2:])], [*x.strides[:-2], 0, sum(x.strides[-2:])])


def as_row(vectors: Buffer) -> Buffer:
    return vectors.unsqueeze(len(vectors.shape) - 1)


def as_matrix(numbers: Buffer) -> Buffer:
    return numbers.unsqueeze(len(numbers.shape), len(numbers.shape) + 1)


def depth_below(x: Buffer) -> Expr:
    """How far below the diagonal each element lies."""
    return position(x.shape[-2:]).restride(x.shape[-2:], [1, -1])


def half_of(count: int) -> int:
    return layout.round_up(count // 2, PANEL)


def room(plan: Plan, like: Buffer, rows: int, columns: int, dtype: str = "float64") -> Buffer:
    """A stack of matrices. Long rows are an odd number of cache lines apart, so that a column fits in the cache."""
    pitch = (layout.ceil_div(columns, _LINE) | 1) * _LINE if columns > PANEL else columns
    return plan.temporary(dtype, [*like.shape[:-2], rows, pitch]).slice(-1, 0, columns)


def copied(plan: Plan, like: Buffer, value: Expr, dtype: str = "float64") -> Buffer:
    plan.map({(copy := room(plan, like, like.shape[-2], like.shape[-1], dtype)): value})
    return copy


def product(plan: Plan, a: Buffer, b: Buffer) -> Buffer:
    stack = layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    plan.matmul(result := plan.temporary(a.dtype, [*stack, a.shape[-2], b.shape[-1]]), a, b)
    return result


def subtract_product(plan: Plan, x: Buffer, a: Buffer, b: Buffer) -> None:
    if x.numel and a.numel:
        with plan.scope():
            plan.map({x: x - product(plan, a, b)})


def units(plan: Plan, a: Buffer, dims: tuple[int, ...] = (-2, -1)) -> Buffer:
    """For each matrix or line, a power of two near its largest element. Dividing by it keeps squares in range.

    It is NaN for one that is not finite.
    """
    (peak,) = plan.reduce("maximum", [call("abs", a)], [len(a.shape) + dim for dim in dims])
    exponent = call("floor", call("log2", size := peak.to("float64")))
    unit = where(size > 0, call("exp2", call("maximum", call("minimum", exponent, 1022), -1022)), 1)
    return plan.compute(unit + size * 0, peak.shape)


def first_of(plan: Plan, info: Buffer, row: Buffer, is_faulty: Expr, refuses: bool) -> None:
    """LAPACK's `info`: the first place in the row that is faulty, counted from 1, or 0 for none."""
    count, along = row.shape[-1], [len(row.shape) - 1]
    (first,) = plan.reduce("minimum", [where(is_faulty, position([count]), count)], along)
    plan.map({as_matrix(info): where(first < count, first + 1, 0)})
    if refuses:
        require_zeros(plan, info.to("int64"), len(info.shape))
