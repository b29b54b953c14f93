"""Diagonals and triangles of matrices."""

import functools
from collections.abc import Sequence

from minitensor.base import dtypes, mode
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, dimensions, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.tensor.creation import empty
from minitensor.ops.tensor.shaping import atleast_2d
from minitensor_kernels.expression import Buffer, Expr, Position, where
from minitensor_kernels.plan import Plan


def _infer_diagonal(x: Spec, offset: int, dims: tuple[int, int]) -> tuple[Spec, int]:
    (rows, columns), (down, along) = ([listed[dim] for dim in dims] for listed in (x.shape, x.strides))
    row, column = max(-offset, 0), max(offset, 0)
    others = [dim for dim in range(x.ndim) if dim not in dims]
    shape = [*(x.shape[dim] for dim in others), max(min(rows - row, columns - column), 0)]
    return x.viewed(shape, [*(x.strides[dim] for dim in others), down + along]), row * down + column * along


def _on_diagonal(values: Tensor, shape: Sequence[int], offset: int, dims: tuple[int, ...]) -> Tensor:
    whole = values.new_zeros(shape)
    apply(DIAGONAL, (whole,), (offset, dims)).copy_(values)
    return whole


DIAGONAL = Op(
    "diagonal",
    "x",
    _infer_diagonal,
    None,
    {"x": lambda g, specs, offset, dims: _on_diagonal(g, specs[0].shape, offset, dims)},
    attrs="offset dims",
)


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of the diagonal of two dimensions, as a new last one. A positive offset is above the main diagonal."""
    dims = dimensions("diagonal", (dim1, dim2), require_tensor("diagonal", input).ndim)
    return apply(DIAGONAL, (input,), (integer("diagonal", "offset", offset), dims))


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices of zeros, with the last dimension of `input` on a diagonal."""
    *shape, length = require_tensor("diag_embed", input).shape or (1,)
    dims, offset = dimensions("diag_embed", (dim1, dim2), input.ndim + 1), integer("diag_embed", "offset", offset)
    for dim in sorted(dims):
        shape.insert(dim, length + abs(offset))
    return _on_diagonal(input, shape, offset, dims)


@takes_out
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on its diagonal, or a copy of a matrix's diagonal."""
    if require_tensor("diag", input).ndim not in (1, 2):
        raise RuntimeError(f"diag: expected a vector or a matrix, got shape {list(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The matrix with all the elements on a diagonal."""
    require_tensor("diagflat", input)
    return diag_embed(input.flatten(), offset)


def block_diag(*tensors: Tensor) -> Tensor:
    """The matrix with these blocks along its diagonal. A vector is a row."""
    if not tensors:
        return empty(1, 0)
    if any(require_tensor("block_diag", x).ndim > 2 for x in tensors):
        raise RuntimeError(f"block_diag: expected matrices, got shapes {[list(x.shape) for x in tensors]}")
    blocks = atleast_2d(list(tensors))
    kind = functools.reduce(dtypes.promote_types, (x.dtype for x in blocks))
    whole = blocks[0].new_zeros([sum(x.shape[dim] for x in blocks) for dim in (0, 1)], dtype=kind)
    row = column = 0
    for x in blocks:
        whole[row : row + x.shape[0], column : column + x.shape[1]] = x
        row, column = row + x.shape[0], column + x.shape[1]
    return whole


def fill_diagonal_(self: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """Set the elements whose indices are all equal. With `wrap`, a tall matrix starts again after a row's gap."""
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise RuntimeError(f"fill_diagonal_: expected a matrix or equal sizes, got shape {list(self.shape)}")
    for start in range(0, len(self) if wrap and self.ndim == 2 else 1, self.shape[1] + 1):
        line = self[start:]
        while line.ndim > 1:
            line = diagonal(line)
        line.fill_(fill_value)
    return self


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if require_tensor("trace", input).ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, got shape {list(input.shape)}")
    is_widened = not input.is_cuda and mode.is_autocasting(input.device.type)
    return diagonal(input).sum(dtype=dtypes.widened(input.dtype) if is_widened and input.is_floating_point() else None)


def _triangle(name: str) -> tuple[Op, Op]:
    def infer(x: Spec, diagonal: Spec) -> Spec:
        if x.ndim < 2:
            raise RuntimeError(f"expected at least 2 dimensions, got shape {list(x.shape)}")
        return x.like()

    def kernel(plan: Plan, out: Buffer, x: Expr, diagonal: Expr) -> None:
        height = Position("int64", out.shape[-2:], (0, 1)) - Position("int64", out.shape[-2:], (1, 0))
        plan.map({out: where(height <= diagonal if name == "tril" else height >= diagonal, x, 0)})

    def grad(g: Tensor, diagonal: int) -> Tensor:
        return apply(op, (g, diagonal))

    op = Op(
        name,
        "x diagonal",
        infer,
        kernel,
        {"x": grad},
        numbers="diagonal",
        order=Order.KEEP,
        ends_in_map=True,
        takes_expressions="x",
    )
    return op, op.in_place()


TRIL, TRIL_ = _triangle("tril")
TRIU, TRIU_ = _triangle("triu")


@takes_out
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices with zeros above a diagonal."""
    return apply(TRIL, (input, integer("tril", "diagonal", diagonal)))


def tril_(input: Tensor, diagonal: int = 0) -> Tensor:
    return apply(TRIL_, (input, integer("tril_", "diagonal", diagonal)))


@takes_out
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices with zeros below a diagonal."""
    return apply(TRIU, (input, integer("triu", "diagonal", diagonal)))


def triu_(input: Tensor, diagonal: int = 0) -> Tensor:
    return apply(TRIU_, (input, integer("triu_", "diagonal", diagonal)))


def linalg_diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """`diagonal`, by default of the last two dimensions."""
    return diagonal(A, offset, dim1, dim2)
