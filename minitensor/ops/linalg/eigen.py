"""The kernels of `eigh` and `svd`.

A symmetric matrix is reflected to a tridiagonal one, which plane rotations then make diagonal. The right singular
vectors of A are the eigenvectors of `A.mT @ A`. Squaring costs half of float64's digits, which leaves all of float32's.
"""

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.ops.common.guards import require_zeros
from minitensor.ops.linalg.blocks import (
    as_row,
    block,
    copied,
    depth_below,
    diagonal,
    product,
    room,
    transposed,
    units,
)
from minitensor.ops.linalg.matrices import refusal
from minitensor.ops.linalg.qr import factor_columns, fill_with_q
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, Expr, call, number, where
from minitensor_kernels.factoring import BESIDE, DIAGONAL, LINES, SPARE_LINES
from minitensor_kernels.plan import Plan

_STRIP = 256  # the most columns of the vectors that one team turns. Each team works out all the rotations for itself
_NOT_FINITE = refusal("the matrix must be finite")


def _finite_units(plan: Plan, a: Buffer) -> Buffer:
    unit = units(plan, a)
    require_zeros(plan, unit.ne(unit).to("int64"), len(unit.shape))
    return unit


def _eigen(
    plan: Plan, a: Buffer, with_vectors: bool, descending: bool, is_rough: bool = False
) -> tuple[Buffer, Buffer]:
    """The sorted eigenvalues as a row, and their vectors as rows. It overwrites `a`, whose elements are near 1."""
    *stack, size, _ = a.shape
    scales, later = room(plan, a, 1, size - 1), slice(1, None)
    plan.for_each_matrix("tridiagonalize", [a, scales, room(plan, a, SPARE_LINES, size)])
    length = size if with_vectors else 0
    count = 2 * layout.ceil_div(length, 2 * _STRIP) if length > _STRIP // 2 else 1
    width = layout.ceil_div(length, count)
    padded = room(plan, a, size, count * width)
    if with_vectors:
        plan.map({padded: depth_below(padded).eq(0)})
        fill_with_q(plan, block(padded, later, slice(1, size)), block(a, columns=later), scales)

    strips = padded.restride([*stack, count, size, width], [*padded.strides[:-2], width, *padded.strides[-2:]])
    lines = room(plan, strips, LINES, size)
    plan.map({block(lines, DIAGONAL): diagonal(a).unsqueeze(len(stack))})
    plan.map({block(lines, BESIDE, slice(-1)): diagonal(block(a, columns=later)).unsqueeze(len(stack))})
    plan.for_each_matrix("diagonalize", [strips, lines], is_rough)
    plan.for_each_matrix("sort_rows", [strips, lines], descending)
    return lines.restride([*stack, 1, size], [*lines.strides[:-3], 0, 1]), block(padded, columns=slice(length))


def _signs(plan: Plan, rows: Buffer) -> Expr:
    """Those that make the largest element of each row positive."""
    highest, lowest = plan.reduce("maximum", [rows, -rows], [len(rows.shape) - 1])
    return where(highest < lowest, -1.0, 1.0)


def _eigh(plan: Plan, out: Buffer, vectors: Buffer, a: Buffer, with_vectors: bool, caller: str) -> None:
    """It reads the lower triangle."""
    if not a.numel:
        return
    symmetric = copied(plan, a, where(depth_below(a) < 0, transposed(a), a))
    unit = _finite_units(plan, symmetric)
    plan.map({symmetric: symmetric / unit})
    values, rows = _eigen(plan, symmetric, with_vectors, descending=False, is_rough=a.dtype != "float64")
    plan.map({as_row(out): values * unit})
    if with_vectors:
        plan.map({vectors: rows * _signs(plan, rows)})


def _infer_eigh(a: Spec, with_vectors: bool, caller: str) -> tuple[Spec, Spec]:
    return a.like(a.shape[:-1]), a.like(None if with_vectors else (0,))


def _scaled_with_gram(plan: Plan, a: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    unit = _finite_units(plan, a)
    x = copied(plan, a, a.to("float64") / unit)
    gram = product(plan, transposed(x), x)
    return x, copied(plan, gram, gram), unit


def _singular_values(plan: Plan, out: Buffer, a: Buffer, caller: str) -> None:
    if a.numel:
        _, gram, unit = _scaled_with_gram(plan, a)
        squares, _ = _eigen(plan, gram, with_vectors=False, descending=True)
        plan.map({as_row(out): call("sqrt", call("maximum", squares, 0)) * unit})


def _principal_rows(plan: Plan, out: Buffer, unit: Buffer, a: Buffer, caller: str) -> None:
    if not a.numel:
        plan.map({unit: number(1.0)})
        return
    x, gram, found = _scaled_with_gram(plan, a)
    _, right = _eigen(plan, gram, with_vectors=True, descending=True)
    plan.map({block(out, columns=slice(a.shape[-2])): product(plan, right, transposed(x))})
    plan.map({block(out, columns=slice(a.shape[-2], None)): right})
    plan.map({unit: found})


def _infer_principal_rows(a: Spec, caller: str) -> tuple[Spec, Spec]:
    *stack, rows, columns = a.shape
    return a.like((*stack, columns, rows + columns), dtypes.float64), a.like((*stack, 1, 1), dtypes.float64)


def _assemble(plan: Plan, ut: Buffer, s: Buffer, vt: Buffer, rows: Buffer, unit: Buffer, *_: object) -> None:
    """U is the Q of the images, which also has columns for values that are zero."""
    count, length = vt.shape[-1], ut.shape[-1]
    both = copied(plan, rows, rows)
    images, right = block(both, columns=slice(length)), block(both, columns=slice(length, None))
    (squares,) = plan.reduce("add", [images * images], [len(rows.shape) - 1])
    values = copied(plan, transposed(squares), call("sqrt", transposed(squares)))
    plan.for_each_matrix("sort_rows", [both, values], True)
    plan.map({as_row(s): values * unit})

    scales, left, signs = room(plan, rows, 1, count), room(plan, rows, ut.shape[-2], length), _signs(plan, right)
    plan.map({vt: right * signs})
    if ut.numel:
        factor_columns(plan, images, scales)
        fill_with_q(plan, left, images, scales)
        paired, extra = slice(count), slice(count, None)
        plan.map({block(ut, paired): block(left, paired) * where(transposed(diagonal(images)) < 0, -signs, signs)})
        plan.map({block(ut, extra): block(left, extra)})


def _infer_assemble(rows: Spec, unit: Spec, left_count: int, dtype: dtypes.dtype) -> tuple[Spec, ...]:
    *stack, count, width = rows.shape
    return tuple(
        rows.like((*stack, *shape), dtype) for shape in ((left_count, width - count), (count,), (count, count))
    )


def _cost(outputs: tuple[Spec, ...], inputs: tuple[Spec, ...], *_: object) -> int:
    return 20 * inputs[0].numel * min(inputs[0].shape[-2:])


EIGH = Op(
    "eigh", "a", _infer_eigh, _eigh, attrs="with_vectors caller", outputs="out vectors", fault=_NOT_FINITE, cost=_cost
)
# The rest are for matrices with no more columns than rows.
SINGULAR_VALUES = Op(
    "svdvals",
    "a",
    lambda a, caller: a.like((*a.shape[:-2], a.shape[-1])),
    _singular_values,
    attrs="caller",
    fault=_NOT_FINITE,
    cost=_cost,
)
# A row for each right singular vector v: `A @ v / unit`, which is its image, and then v.
PRINCIPAL_ROWS = Op(
    "principal_rows",
    "a",
    _infer_principal_rows,
    _principal_rows,
    attrs="caller",
    outputs="out unit",
    fault=_NOT_FINITE,
    cost=_cost,
)
# From those, the transposes of U and V, with S between them.
ASSEMBLE_SVD = Op(
    "svd", "rows unit", _infer_assemble, _assemble, attrs="left_count dtype", outputs="out s vt", cost=_cost
)
