"""Tables of indices, and of the ways to choose elements."""

import math
from collections.abc import Sequence
from typing import Unpack

from minitensor.base import dtypes
from minitensor.base.devices import device
from minitensor.base.spec import integer, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.math.comparison import where
from minitensor.ops.selection.masking import TRUE_PLACES
from minitensor.ops.selection.unique import searchsorted
from minitensor.ops.tensor.creation import Options, arange, finished, requested_spec
from minitensor.ops.tensor.joining import cat, stack
from minitensor.ops.tensor.shaping import meshgrid


def triangle_places(rows: int, columns: int, offset: int, upper: bool, place: device) -> tuple[Tensor, Tensor]:
    """The row and the column of each element of a triangle. Their number is known without looking at any value."""
    edges = range(offset + (not upper), rows + offset + (not upper))  # where each row's part begins or ends
    total = sum(min(max(edge, 0), columns) for edge in edges)
    cuts = (arange(rows, device=place) + edges.start).clamp(0, columns)
    ends = (columns - cuts if upper else cuts).cumsum(0)
    numbers = arange(rows * columns - total if upper else total, device=place)
    row = searchsorted(ends, numbers, right=True)
    return row, numbers - ends[row] + (columns if upper else cuts[row])


def _triangle_indices(op: str, row: int, col: int, offset: int, options: Options) -> Tensor:
    spec = requested_spec(op, (row, col), dtypes.int64, options)
    places = triangle_places(
        spec.shape[0], spec.shape[1], integer(op, "offset", offset), op == "triu_indices", spec.device
    )
    return finished(op, stack(places).to(spec.dtype), options)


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
    found = apply(TRUE_PLACES, (input.bool(),), (size,))
    return where(found[:, None] < spec.numel, stack(unravel_index(found, spec.shape), 1), fill_value)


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
