"""Views and joins that are other ways to say `view`, `permute`, `expand`, `narrow` and `cat`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base.remembering import remembered
from minitensor.base.spec import Size, Spec, dimension, dimensions, integer, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords, takes_out
from minitensor.ops.tensor.indexing import SLICE, skip_to
from minitensor.ops.tensor.joining import cat
from minitensor.ops.tensor.views import PERMUTE, VIEW
from minitensor_kernels import layout


@remembered
def _cuts(spec: Spec, dim: int, edges: Sequence[int]) -> list[tuple[Any, ...]]:
    """The attributes of each slice."""
    skipped = [(None, None, None)] * dimension("split", dim, spec.ndim)
    return [((*skipped, (start, stop, None)),) for start, stop in itertools.pairwise(edges)]


def _pieces(input: Tensor, cuts: list[tuple[Any, ...]]) -> tuple[Tensor, ...]:
    return tuple(map(apply, itertools.repeat(SLICE), itertools.repeat((input,)), cuts))


def _between(input: Tensor, dim: int, edges: Sequence[int]) -> tuple[Tensor, ...]:
    return _pieces(input, _cuts(input._spec, dim, edges))


def _length(op: str, spec: Spec, dim: int) -> int:
    if not spec.ndim:
        raise IndexError(f"{op}: a 0-dim tensor has no dimension {dim}")
    return spec.shape[dimension(op, dim, spec.ndim)]


@remembered
def _splitting(spec: Spec, sections: int | Sequence[int], dim: int) -> list[tuple[Any, ...]]:
    size = _length("split", spec, dim)
    if isinstance(sections, Sequence):
        sizes = [integer("split", "each size", length) for length in sections]
        if sum(sizes) != size or min(sizes, default=0) < 0:
            raise RuntimeError(f"split: sizes {sizes} do not add up to the {size} of dimension {dim}")
        return _cuts(spec, dim, [0, *itertools.accumulate(sizes)])
    if (step := integer("split", "the size", sections)) < min(size, 1):
        raise RuntimeError(f"split: cannot cut {size} elements into pieces of {step}")
    return _cuts(spec, dim, [*range(0, size or 1, step or 1), size])


def split(input: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of one size along a dimension, of which the last may be shorter, or of the listed sizes."""
    return _pieces(input, _splitting(require_tensor("split", input), split_size_or_sections, dim))


def split_method(self: Tensor, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of one size along a dimension, of which the last may be shorter, or of the listed sizes."""
    return split(self, split_size, dim)


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of the listed sizes along a dimension."""
    return split(input, integers("split_with_sizes", "split_sizes", split_sizes), dim)


@remembered
def _chunking(spec: Spec, chunks: int, dim: int) -> list[tuple[Any, ...]]:
    size = _length("chunk", spec, dim)
    if integer("chunk", "chunks", chunks) < 1:
        raise RuntimeError(f"chunk: chunks must be at least 1, not {chunks}")
    return _splitting(spec, layout.ceil_div(size, chunks) if size else [0] * chunks, dim)


@numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views of one size along a dimension, of which the last may be shorter."""
    return _pieces(input, _chunking(require_tensor("chunk", input), chunks, dim))


@numpy_keywords
def tensor_split(input: Tensor, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """So many views of nearly equal size along a dimension, or the views between the listed indices."""
    _, size = skip_to("tensor_split", input, dim)
    cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
    if isinstance(cuts, Sequence):
        return _between(input, dim, [0, *(integer("tensor_split", "each index", cut) for cut in cuts), size])
    if (count := integer("tensor_split", "sections", cuts)) < 1:
        raise RuntimeError(f"tensor_split: sections must be at least 1, not {count}")
    return _between(input, dim, [part * (size // count) + min(part, size % count) for part in range(count + 1)])


def _evenly(op: str, input: Tensor, cuts: int | Sequence[int], dim: int) -> tuple[Tensor, ...]:
    shape = require_tensor(op, input).shape
    if len(shape) <= dim or not (
        isinstance(cuts, Sequence) or (integer(op, "sections", cuts) > 0 and not shape[dim] % cuts)
    ):
        raise RuntimeError(f"{op}: dimension {dim} of shape {list(shape)} cannot be cut into {cuts}")
    return tensor_split(input, cuts, dim)


def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along the second dimension, or of a vector. Sections must be of one size."""
    return _evenly("hsplit", input, indices_or_sections, int(require_tensor("hsplit", input).ndim > 1))


def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along the first dimension. Sections must be of one size."""
    return _evenly("vsplit", input, indices_or_sections, 0)


def dsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along the third dimension. Sections must be of one size."""
    return _evenly("dsplit", input, indices_or_sections, 2)


@remembered
def _moved(ndim: int, source: int | Sequence[int], destination: int | Sequence[int]) -> tuple[int, ...]:
    old, new = dimensions("movedim", source, ndim), dimensions("movedim", destination, ndim)
    if len(old) != len(new):
        raise RuntimeError(f"movedim: source {source} and destination {destination} differ in length")
    others = (dim for dim in range(ndim) if dim not in old)
    return tuple(old[new.index(dim)] if dim in new else next(others) for dim in range(ndim))


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move some dimensions to new places. The others keep their order."""
    return apply(PERMUTE, (input,), (_moved(require_tensor("movedim", input).ndim, source, destination),))


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """Swap two dimensions."""
    ndim = require_tensor("swapaxes", input).ndim
    return input.transpose(dimension("swapaxes", axis0, ndim), dimension("swapaxes", axis1, ndim))


@remembered
def _unflattened(spec: Spec, dim: int, sizes: Sequence[int]) -> tuple[int, ...]:
    size, given = _length("unflatten", spec, dim), integers("unflatten", "sizes", sizes)
    known = math.prod(length for length in given if length != -1)
    parts = [size // known if length == -1 and known else length for length in given]
    if given.count(-1) > 1 or min(parts, default=-1) < 0 or math.prod(parts) != size:
        raise RuntimeError(f"unflatten: sizes {list(given)} do not multiply to the {size} of dimension {dim}")
    dim = dimension("unflatten", dim, spec.ndim)
    return *spec.shape[:dim], *parts, *spec.shape[dim + 1 :]


@numpy_keywords
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Cut one dimension into several. One of their sizes may be -1."""
    return apply(VIEW, (input,), (_unflattened(require_tensor("unflatten", input), dim, sizes),))


def ravel(input: Tensor) -> Tensor:
    """All the elements as a contiguous vector."""
    require_tensor("ravel", input)
    return input.contiguous().view(-1)


@remembered
def _common_shape(op: str, shapes: Sequence[Sequence[int]]) -> Size:
    try:
        return Size(layout.broadcast_shapes(*shapes))
    except ValueError as reason:
        raise RuntimeError(f"{op}: shapes {[*map(list, shapes)]} do not broadcast: {reason}") from None


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    """The shape that all of these broadcast to."""
    return _common_shape("broadcast_shapes", [integers("broadcast_shapes", "a shape", shape) for shape in shapes])


def broadcast_together(op: str, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    shape = _common_shape(op, [require_tensor(op, x).shape for x in tensors])
    return tuple([x if x._spec.shape == shape else x.expand(shape) for x in tensors])


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, expanded to one shape."""
    return broadcast_together("broadcast_tensors", tensors)


def _listed(op: str, tensors: Sequence[Any]) -> list[Tensor]:
    """Tensors that were given one by one, or as one list."""
    listed = list(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors)
    for x in listed:
        require_tensor(op, x)
    return listed


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector expanded along the dimensions of all the others. "xy" swaps the first two; the default is "ij"."""
    vectors = _listed("meshgrid", tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: indexing must be 'ij' or 'xy', not {indexing!r}")
    if len({(x.dtype, x.device) for x in vectors}) != 1 or any(x.ndim > 1 for x in vectors):
        raise RuntimeError(f"meshgrid: expected vectors of one dtype and device, got {[x._spec for x in vectors]}")
    shape = [x.numel() for x in vectors]
    grids = [x.view(x.numel(), *[1] * (len(shape) - 1 - dim)).expand(shape) for dim, x in enumerate(vectors)]
    return tuple(grid.transpose(0, 1) if indexing == "xy" and len(grids) > 1 else grid for grid in grids)


def _each(op: str, tensors: Sequence[Any], change: Callable[[Tensor], Tensor]) -> Any:
    results = tuple(map(change, _listed(op, tensors)))
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results


def _as_2d(x: Tensor) -> Tensor:
    return x if x._spec.ndim > 1 else apply(VIEW, (x,), ((1, x._spec.numel),))


def _as_3d(x: Tensor) -> Tensor:
    return x if x._spec.ndim > 2 else apply(SLICE, (_as_2d(x),), ((..., None),))


def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least one dimension. One tensor gives a tensor, and several a tuple."""
    return _each("atleast_1d", tensors, lambda x: x if x.ndim else x[None])


def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least two dimensions. A vector becomes a row."""
    return _each("atleast_2d", tensors, _as_2d)


def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least three dimensions. A matrix gains a last one."""
    return _each("atleast_3d", tensors, _as_3d)


@takes_out
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second dimension, or vectors end to end."""
    parts = [x if x._spec.ndim else x[None] for x in _listed("hstack", [tensors])]
    return cat(parts, int(bool(parts) and parts[0].ndim > 1))


@takes_out
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first dimension, with vectors as rows."""
    return cat([_as_2d(x) for x in _listed("vstack", [tensors])])


@takes_out
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the third dimension."""
    return cat([_as_3d(x) for x in _listed("dstack", [tensors])], 2)


@takes_out
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second dimension, with vectors as columns."""
    return cat([x if x._spec.ndim > 1 else x.view(x._spec.numel, 1) for x in _listed("column_stack", [tensors])], 1)


moveaxis = movedim
