"""Tables of indices, and of the ways to choose elements."""

import math
from collections.abc import Sequence
from typing import Unpack

from minitensor.base import dtypes
from minitensor.base.devices import device
from minitensor.base.op import Op
from minitensor.base.spec import Spec, integer, integers, make_spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.selection.masking import NONZERO
from minitensor.ops.selection.unique import searchsorted
from minitensor.ops.tensor.creation import Options, arange, finished, requested_spec
from minitensor.ops.tensor.joining import cat, stack
from minitensor.ops.tensor.shaping import meshgrid
from minitensor_kernels.expression import Buffer, call, position
from minitensor_kernels.plan import Plan


def _lower_triangle(rows: int, columns: int, offset: int) -> tuple[int, int, int, int]:
    """Its first row and that one's length, how many rows are not whole, and how many of the next are."""
    top = min(max(-offset, 0), rows)
    shortest = min(max(offset, 0) + 1, columns)
    slanted = min(columns - shortest, rows - top)
    return top, shortest, slanted, rows - top - slanted


def _infer_triangle(like: Spec, rows: int, columns: int, offset: int, upper: bool) -> Spec:
    _, shortest, slanted, whole = _lower_triangle(rows, columns, columns - rows - offset if upper else offset)
    return like.like((2, slanted * (2 * shortest + slanted - 1) // 2 + whole * columns))


def _triangle(plan: Plan, out: Buffer, like: Spec, rows: int, columns: int, offset: int, upper: bool) -> None:
    """An upper triangle is a lower one that is turned by half a circle. In float64, all the floors here are exact."""
    top, shortest, slanted, whole = _lower_triangle(rows, columns, columns - rows - offset if upper else offset)
    lengths = out.shape[1] - whole * columns, whole * columns
    for is_whole, length in enumerate(lengths):
        place, odd = position([length]).to("float64"), 2 * shortest - 1
        place = length - 1 - place if upper else place
        if is_whole:
            row = call("floor", (place + 0.5) * (1 / max(columns, 1)))
            row, column = row + (top + slanted), place - row * columns
        else:
            row = call("floor", (call("sqrt", 8 * place + float(odd * odd)) - odd) * 0.5)
            row, column = row + top, place - row * (row + odd) * 0.5
        found = (rows - 1 - row, columns - 1 - column) if upper else (row, column)
        part = out.slice(1, 0 if is_whole == upper else out.shape[1] - length, length)
        plan.map({part.slice(0, at, 1): value for at, value in enumerate(found)})


TRIANGLE = Op("triangle_indices", "", _infer_triangle, _triangle, attrs="like rows columns offset upper")


def triangle_places(rows: int, columns: int, offset: int, upper: bool, place: device) -> Tensor:
    """The rows, and below them the columns, of the elements of a triangle."""
    return apply(TRIANGLE, (), (make_spec((), dtypes.int64, place), rows, columns, offset, upper))


def _triangle_indices(op: str, row: int, col: int, offset: int, options: Options) -> Tensor:
    spec = requested_spec(op, (row, col), dtypes.int64, options)
    attrs = spec.like(()), *spec.shape, integer(op, "offset", offset), op == "triu_indices"
    return finished(op, apply(TRIANGLE, (), attrs), options)


def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows, and below them the columns, of the elements that `tril` keeps."""
    return _triangle_indices("tril_indices", row, col, offset, options)


def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows, and below them the columns, of the elements that `triu` keeps."""
    return _triangle_indices("triu_indices", row, col, offset, options)


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """For places in a flattened tensor of this shape, the index along each dimension."""
    kind, sizes = require_tensor("unravel_index", indices, "indices").dtype, integers("unravel_index", "shape", shape)
    if kind.is_floating_point or kind is dtypes.bool_ or min(sizes, default=0) < 0:
        raise RuntimeError(f"unravel_index: cannot find {kind.name} indices in shape {list(sizes)}")
    return tuple(indices.long() // math.prod(sizes[dim + 1 :]) % size for dim, size in enumerate(sizes))


def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The first `size` rows of `nonzero`, padded with `fill_value`. Its shape is known, so a Graph can hold it."""
    spec = require_tensor("nonzero_static", input)
    if integer("nonzero_static", "size", size) < 0:
        raise RuntimeError(f"nonzero_static: size must not be negative, got {size}")
    if not (spec.numel and spec.ndim):
        return input.new_full((size, spec.ndim), fill_value, dtype=dtypes.int64)
    return apply(NONZERO, (input.bool(), integer("nonzero_static", "fill_value", fill_value)), (size, False))


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element of each vector. A single vector is given back."""
    if any(require_tensor("cartesian_prod", x).ndim != 1 for x in tensors):
        raise RuntimeError(f"cartesian_prod: expected vectors, got shapes {[list(x.shape) for x in tensors]}")
    return tensors[0] if len(tensors) == 1 else stack(meshgrid(*tensors), -1).flatten(0, -2)


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to take `r` elements of a vector, in the order of `itertools.combinations`."""
    if require_tensor("combinations", input).ndim != 1 or integer("combinations", "r", r) < 0:
        raise RuntimeError(f"combinations: cannot take {r} elements of shape {list(input.shape)}")
    if not r:
        return input.new_empty(0)
    # Without replacement, the k-th index less k never falls either.
    count = max(len(input) if with_replacement else len(input) - r + 1, 0)
    chosen = arange(count, device=input.device)[:, None]
    for taken in range(2, r + 1):
        ends = (count - chosen[:, -1]).cumsum(0)
        numbers = arange(math.comb(count + taken - 1, taken), device=input.device)
        row = searchsorted(ends, numbers, right=True)
        chosen = cat([chosen[row], (numbers - ends[row] + count)[:, None]], 1)
    return input[chosen if with_replacement else chosen + arange(r, device=input.device)]
