"""Diagonals and triangles of matrices."""

import functools
import itertools
from collections.abc import Sequence

from minitensor.base import dtypes, mode
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, dimensions, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.pointwise import widen
from minitensor.ops.math.reduction import SUM
from minitensor.ops.selection.overlaying import OVERLAY
from minitensor.ops.tensor.creation import empty
from minitensor.ops.tensor.joining import MOST_PARTS
from minitensor_kernels.expression import Buffer, Expr, Position, where
from minitensor_kernels.plan import Plan


def _infer_diagonal(x: Spec, offset: int, dims: tuple[int, int]) -> tuple[Spec, int]:
    (rows, columns), (down, along) = ([listed[dim] for dim in dims] for listed in (x.shape, x.strides))
    row, column = max(-offset, 0), max(offset, 0)
    others = [dim for dim in range(x.ndim) if dim not in dims]
    shape = [*(x.shape[dim] for dim in others), max(min(rows - row, columns - column), 0)]
    return x.viewed(shape, [*(x.strides[dim] for dim in others), down + along]), row * down + column * along


def _on_diagonal(values: Tensor, shape: Sequence[int], offset: int, dims: tuple[int, ...]) -> Tensor:
    return apply(OVERLAY, (0, values), (tuple(shape), DIAGONAL, (offset, dims)))


DIAGONAL: Op = Op(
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


def _corners(blocks: Sequence[Spec] | Sequence[Buffer]) -> list[tuple[int, ...]]:
    """Of each block, and past the last."""
    sides = zip(*(x.shape for x in blocks), strict=True)
    return list(zip(*(itertools.accumulate(sizes, initial=0) for sizes in sides), strict=True))


def _infer_blocks(blocks: Sequence[Spec]) -> Spec:
    return blocks[0].like(_corners(blocks)[-1], functools.reduce(dtypes.promote_types, (x.dtype for x in blocks)))


def _lay_blocks(plan: Plan, out: Buffer, blocks: Sequence[Buffer]) -> None:
    plan.map({out: 0})
    places = zip(blocks, _corners(blocks), strict=False)
    plan.map_each([{out.slice(0, top, x.shape[0]).slice(1, left, x.shape[1]): x} for x, (top, left) in places])


def _blocks_grad(g: Tensor, specs: Sequence[Spec]) -> list[Tensor]:
    return [g[top:bottom, left:right] for (top, left), (bottom, right) in itertools.pairwise(_corners(specs))]


BLOCK_DIAG = Op("block_diag", "*blocks", _infer_blocks, _lay_blocks, {"*blocks": _blocks_grad})


def block_diag(*tensors: Tensor) -> Tensor:
    """The matrix with these blocks along its diagonal. A vector is a row."""
    if not tensors:
        return empty(1, 0)
    if any(require_tensor("block_diag", x).ndim > 2 for x in tensors):
        raise RuntimeError(f"block_diag: expected matrices, got shapes {[list(x.shape) for x in tensors]}")
    blocks = [x if x.ndim == 2 else x.view(1, x.numel()) for x in tensors]
    while len(blocks) > MOST_PARTS:
        blocks = [apply(BLOCK_DIAG, blocks[at : at + MOST_PARTS]) for at in range(0, len(blocks), MOST_PARTS)]
    return apply(BLOCK_DIAG, blocks)


def fill_diagonal_(self: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """Set the elements whose indices are all equal. With `wrap`, a tall matrix starts again after a row's gap."""
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise RuntimeError(f"fill_diagonal_: expected a matrix or equal sizes, got shape {list(self.shape)}")
    for start in range(0, len(self) if wrap and self.ndim == 2 else 1, self.shape[1] + 1):
        line = self[start:] if start else self
        while line.ndim > 1:
            line = diagonal(line)
        line.fill_(fill_value)
    return self


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if require_tensor("trace", input).ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, got shape {list(input.shape)}")
    line = apply(DIAGONAL, (input,), (0, (0, 1)))
    is_widened = mode.is_autocasting(input._spec.device.type) and not input.is_cuda
    return apply(SUM, (widen(line) if is_widened else line,), ((0,), False))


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
