"""Copies of views, and copies of tensors in which a view has other values."""

from collections.abc import Callable
from typing import Any

from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, dimensions, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import overwriting
from minitensor.ops.selection import diagonals
from minitensor.ops.selection.overlaying import OVERLAY
from minitensor.ops.tensor import indexing, shaping, views
from minitensor.ops.tensor.indexing import skip_to
from minitensor.vm.copies import CONTIGUOUS


@remembered
def _overlay(op: str, x: Spec, source: Spec, is_diagonal: bool, attrs: tuple[Any, ...]) -> tuple[Any, ...]:
    view = diagonals.DIAGONAL if is_diagonal else indexing.SLICE
    try:
        part, _ = view.infer(x, *attrs)
    except (IndexError, ValueError) as error:
        raise type(error)(f"{op}: {error}") from None
    if part.shape != source.shape:
        raise RuntimeError(
            f"{op}: src has shape {list(source.shape)}, but the part that it replaces has {list(part.shape)}"
        )
    return tuple(x.shape), view, attrs


def _replaced(op: str, input: Tensor, src: Tensor, is_diagonal: bool, *attrs: Any) -> Tensor:
    overlay = _overlay(op, input._spec, require_tensor(op, src, "src"), is_diagonal, attrs)
    return apply(OVERLAY, (input, src if src.device is input.device else src.to(input.device)), overlay)


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` in place of `select(dim, index)`."""
    op = "select_scatter"
    return _replaced(op, input, src, False, (*skip_to(op, input, dim)[0], integer(op, "index", index)))


@takes_out
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy with `src` in place of the slice `start:end:step` of a dimension."""
    op = "slice_scatter"
    bounds = tuple([x if x is None else integer(op, "each bound", x) for x in (start, end, step)])
    return _replaced(op, input, src, False, (*skip_to(op, input, dim)[0], bounds))


def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy with `src` in place of `diagonal(offset, dim1, dim2)`."""
    op = "diagonal_scatter"
    dims = dimensions(op, (dim1, dim2), require_tensor(op, input).ndim)
    return _replaced(op, input, src, True, integer(op, "offset", offset), dims)


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """A copy with `source` written, or added, at these places of the flattened tensor: the reverse of `take`."""
    shape = require_tensor("put", input).shape
    if require_tensor("put", index, "index").numel != require_tensor("put", source, "source").numel:
        raise IndexError(f"put: {index.numel()} indices do not fit a source of shape {list(source.shape)}")
    return input.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(shape)


put_ = overwriting(put)


def _copying(view: Callable[..., Any], name: str) -> Callable[..., Any]:
    def copy(input: Tensor, *args: Any, **keywords: Any) -> Any:
        require_tensor(name, input)
        seen = view(input, *args, **keywords)
        return tuple(apply(CONTIGUOUS, (x,)) for x in seen) if isinstance(seen, tuple) else apply(CONTIGUOUS, (seen,))

    copy.__name__ = copy.__qualname__ = name
    copy.__doc__ = f"`{name.removesuffix('_copy')}`, copied into new memory."
    return takes_out(copy)


diagonal_copy = _copying(diagonals.diagonal, "diagonal_copy")
narrow_copy = _copying(indexing.narrow, "narrow_copy")
select_copy = _copying(indexing.select, "select_copy")
unbind_copy = _copying(indexing.unbind, "unbind_copy")
split_copy = _copying(shaping.split, "split_copy")
split_with_sizes_copy = _copying(shaping.split_with_sizes, "split_with_sizes_copy")
expand_copy = _copying(views.expand, "expand_copy")
permute_copy = _copying(views.permute, "permute_copy")
squeeze_copy = _copying(views.squeeze, "squeeze_copy")
t_copy = _copying(views.t, "t_copy")
transpose_copy = _copying(views.transpose, "transpose_copy")
unfold_copy = _copying(views.unfold, "unfold_copy")
unsqueeze_copy = _copying(views.unsqueeze, "unsqueeze_copy")
