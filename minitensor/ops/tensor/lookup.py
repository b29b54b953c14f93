"""Reading and writing whole slices by index.

These ops treat `count` dimensions, from `dim` on, as one row-major dimension that a single tensor of indices points
into. The slices that it names have the shape `x.shape[:dim] + index.shape + x.shape[dim + count:]`. `TAKE`, `INDEX_PUT`
and `INDEX_FILL` count a negative index into a single dimension from its end.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Amp, Op, Order
from minitensor.base.spec import Spec, broadcast, dimension
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords, takes_out
from minitensor.ops.common.pointwise import Number, Operand, same_dtype
from minitensor.ops.tensor.copies import check_fits
from minitensor.ops.tensor.indexing import fault_along, gather, out_of_bounds, require_indices
from minitensor_kernels.dtypes import is_half, limits
from minitensor_kernels.expression import Buffer, Expr, call, number, position, where
from minitensor_kernels.plan import Plan
from minitensor_kernels.rewriting import flattened


def check_range(plan: Plan, index: Buffer, size: int) -> None:
    """Make an index outside `range(size)` a fault, by looking each one up in a table that takes no room."""
    index = index.unsqueeze(len(index.shape))
    table = plan.compute(number(0).to("uint8"), ()).expand((*index.shape[:-1], size))
    plan.gather(plan.temporary("uint8", index.shape), table, index, len(index.shape) - 1)


def _infer_places(index: Spec, earlier: Spec | None, *attrs: Any) -> Spec:
    return index.like(broadcast(index, earlier or index), dtypes.int64)


def _places(plan: Plan, out: Buffer, index: Buffer, earlier: Buffer | None, caller: str, dim: int, size: int) -> None:
    if out.numel:
        wide = index.to("int64")
        wrapped = out if earlier is None else plan.temporary("int64", index.shape)
        plan.map({wrapped: where((wide < 0) & (wide >= -size), wide + size, wide)})
        check_range(plan, wrapped, size)
        if earlier is not None:
            plan.map({out: earlier * size + wrapped})


# Checks indices, counts the negative ones from the end, and appends them as one more digit to `earlier` places.
PLACES = Op(
    "index_places",
    "index earlier",
    _infer_places,
    _places,
    attrs="caller dim size",
    optional="earlier",
    fault=lambda value, index, earlier, caller, dim, size: out_of_bounds(caller, value, dim, size),
)


def places(caller: str, index: Tensor, dim: int, size: int, earlier: Tensor | None = None) -> Tensor:
    require_indices(require_tensor(caller, index, "index"), f"{caller}: ")
    return apply(PLACES, (index, earlier), (caller, dim, size))


def _spliced(items: Sequence[int], dim: int, count: int, *middle: int) -> tuple[int, ...]:
    return *items[:dim], *middle, *items[dim + count :]


def _lined_up(
    plan: Plan, slices: Buffer, x: Buffer, index: Buffer, dim: int, count: int
) -> tuple[Buffer, Buffer, Buffer]:
    """The three with one dimension each to index along, as a gather or a scatter wants them."""
    listed_shape = _spliced(x.shape, dim, count, index.numel)
    listed = flattened(slices, dim, dim + len(index.shape)) or plan.dense(slices).reshape(*listed_shape)
    index = flattened(index, 0, len(index.shape)) or plan.dense(index).reshape(index.numel)
    if (indexed := flattened(x, dim, dim + count)) is None:
        # A place becomes an offset in memory, so that x need not be copied.
        sizes, strides = x.shape[dim : dim + count], x.strides[dim : dim + count]
        rest = index.to("int32" if math.prod(sizes) <= limits("int32")[1] else "int64")  # which divides in vectors
        offset: Expr = number(0)
        for size, stride in zip(sizes[:0:-1], strides[:0:-1], strict=True):
            whole = call("trunc_divide", rest, size)
            offset, rest = offset + (rest - whole * size).to("int64") * stride, whole
        reach = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        index = plan.compute(offset + rest.to("int64") * strides[0], index.shape)
        indexed = x.restride(_spliced(x.shape, dim, count, reach), _spliced(x.strides, dim, count, 1))
    return listed, indexed, index.unsqueeze(*range(1, len(listed_shape) - dim)).expand(listed_shape)


def infer_take(x: Spec, index: Spec, dim: int, count: int) -> Spec:
    require_indices(index)
    return x.like(_spliced(x.shape, dim, count, *index.shape))


def take_slices(plan: Plan, out: Buffer, x: Buffer, index: Buffer, dim: int, count: int, wraps: bool = False) -> None:
    plan.gather(*_lined_up(plan, out, x, index, dim, count), dim, wraps)


def _bad_place(name: str, value: int, x: Spec, dim: int, count: int) -> Exception:
    return out_of_bounds(name, value, dim, math.prod(x.shape[dim : dim + count]))


def _take_grad(g: Tensor, index: Tensor, specs: Sequence[Spec], dim: int, count: int) -> Tensor:
    return apply(INDEX_PUT_, (g.new_zeros(specs[0].shape), index, g), (dim, count, "add"))


def taking(name: str, fault: Callable[..., Exception]) -> Op:
    """The record of an op that reads slices."""
    kernel = partial(take_slices, wraps=True)
    return Op(name, "x index", infer_take, kernel, {"x": _take_grad}, attrs="dim count", fault=fault)


TAKE = taking("take", lambda value, x, index, dim, count: _bad_place("index", value, x, dim, count))
TAKE_ELEMENTS = taking("take_elements", lambda value, x, index, dim, count: _bad_place("take", value, x, dim, count))


def _infer_select(x: Spec, index: Spec, dim: int) -> Spec:
    """The indices are a vector, or are spread over the whole result."""
    require_indices(index)
    return x.like(index.shape if index.ndim == x.ndim else _spliced(x.shape, dim, 1, index.numel))


def _select(plan: Plan, out: Buffer, x: Buffer, index: Buffer, dim: int) -> None:
    if len(index.shape) < len(x.shape):
        index = index.unsqueeze(*range(1, len(x.shape) - dim)).expand(out.shape)
    plan.gather(out, x, index, dim)


def _select_grad(g: Tensor, index: Tensor, specs: Sequence[Spec], dim: int) -> Tensor:
    return apply(INDEX_ADD_, (g.new_zeros(specs[0].shape), index, g), (dim, 1, "add"))


INDEX_SELECT = Op(
    "index_select", "x index", _infer_select, _select, {"x": _select_grad},
    attrs="dim", order=Order.ANY, fault=fault_along("index_select"),
)  # fmt: skip


@takes_out
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that a vector of indices names."""
    x, chosen = require_tensor("index_select", input), require_tensor("index_select", index, "index")
    dim = dimension("index_select", dim, x.ndim)
    if x.ndim and chosen.ndim < 2:
        return apply(INDEX_SELECT, (input, index if chosen.ndim else index[None]), (dim,))
    if x.ndim or chosen.numel != 1:
        raise IndexError(
            f"index_select: cannot index shape {list(x.shape)} by shape {list(chosen.shape)}; expected a vector"
        )
    return apply(INDEX_SELECT, (input[None], index.reshape(1)), (dim,)).view(())


def _infer_put(x: Spec, index: Spec, source: Spec, dim: int, count: int, how: str) -> Spec:
    slices = infer_take(x, index, dim, count)
    if broadcast(source, slices) != slices.shape:
        raise RuntimeError(f"values of shape {list(source.shape)} do not fit into {list(slices.shape)}")
    same_dtype(input=x, source=None if source.is_number else source)
    return x.like()


def ready_to_write(plan: Plan, out: Buffer, x: Buffer, source: Expr) -> Buffer:
    """Start `out` as a copy of x, unless it is x. Returns the source as a buffer, even if it is a number."""
    if out is not x:
        plan.map({out: x})
    return source if isinstance(source, Buffer) else plan.compute(source.to(out.dtype), ())


def _put(
    plan: Plan, out: Buffer, x: Buffer, index: Buffer, source: Expr, dim: int, count: int, how: str, wraps: bool
) -> None:
    slices = ready_to_write(plan, out, x, source).expand(_spliced(x.shape, dim, count, *index.shape))
    if out is x and slices.numel:
        plan.check_indices(index, math.prod(x.shape[dim : dim + count]), wraps)
    # Sums of halves may go by way of a copy of the target, which a view by offsets cannot stand: it overlaps itself.
    needs_copy = how == "add" and is_half(out.dtype) and flattened(out, dim, dim + count) is None
    target = plan.dense(out) if needs_copy else out
    listed, indexed, index = _lined_up(plan, slices, target, index, dim, count)
    plan.scatter(indexed, listed, index, dim, how, wraps)
    if needs_copy:
        plan.map({out: target})


def _last_writes(plan: Plan, out: Buffer, index: Buffer, dim: int, size: int) -> None:
    if out.numel:
        kind = next(kind for kind in ("int16", "int32", "int64") if index.shape[dim] <= limits(kind)[1])
        turns = plan.compute(position([index.shape[dim]]).to(kind), [index.shape[dim]])
        turns = turns.unsqueeze(*range(1, len(index.shape) - dim)).expand(index.shape)
        last_turns = plan.temporary(kind, _spliced(index.shape, dim, 1, size))  # read only where it is written
        plan.scatter(last_turns, turns, index, dim, "set", True)
        plan.gather(found := plan.temporary(kind, index.shape), last_turns, index, dim, True)
        plan.map({out: found.eq(turns)})


# For each write by index into `size` places along `dim`, whether no later one goes to the same place.
LAST_WRITES = Op(
    "last_writes", "index", lambda index, *_: index.like(dtype=dtypes.bool_), _last_writes, attrs="dim size",
    fault=lambda value, index, dim, size: out_of_bounds("index", value, dim, size),
)  # fmt: skip


def _source_grad(g: Tensor, index: Tensor, dim: int, count: int, how: str) -> Tensor:
    taken = apply(TAKE, (g, index), (dim, count))
    if how == "add" or index.numel() < 2:
        return taken
    stays = apply(LAST_WRITES, (index.flatten(),), (0, math.prod(g._spec.shape[dim : dim + count])))
    return taken.where(stays.view(*index.shape, *[1] * (g.ndim - dim - count)), 0)


def _putting(name: str, amp: Amp = "keep", wraps: bool = False) -> tuple[Op, Op]:
    """The records of an op that writes slices: to a copy, and in place."""

    def kept(g: Tensor, index: Tensor, dim: int, count: int, how: str) -> Tensor:
        return g if how == "add" else apply(INDEX_PUT, (g, index, 0), (dim, count, "set"))

    op = Op(
        name,
        "x index source",
        _infer_put,
        partial(_put, wraps=wraps),
        {"x": kept, "source": _source_grad},
        attrs="dim count how",
        numbers="source",
        order=Order.ANY,
        fault=lambda value, x, index, source, dim, count, how: _bad_place(name, value, x, dim, count),
        amp=amp,
    )
    return op, op.in_place()


INDEX_PUT, INDEX_PUT_ = _putting("index_put", "widest", wraps=True)
INDEX_COPY, INDEX_COPY_ = _putting("index_copy", "widest")
INDEX_ADD, INDEX_ADD_ = _putting("index_add")
INDEX_FILL, INDEX_FILL_ = _putting("index_fill", wraps=True)


def write(op: Op, x: Tensor, index: Tensor, source: Operand, attrs: tuple[Any, ...]) -> Tensor:
    """Apply an op that writes by index. Unlike a pointwise one, it cannot read the very tensor that it writes."""
    if not isinstance(source, Tensor):
        check_fits(op.name, source, x._spec.dtype)
    if op.mutates:
        index = index.clone() if _is_same_memory(index, x) else index
        source = source.clone() if isinstance(source, Tensor) and _is_same_memory(source, x) else source
    return apply(op, (x, index, source), attrs)


def _is_same_memory(x: Tensor, target: Tensor) -> bool:
    """Memory that NumPy or DLPack lends may lie under two storages, so that is taken to be the same."""
    if x._spec is not target._spec:
        return False
    return x._storage is target._storage or not (x._storage.vm.owned and target._storage.vm.owned)


def _write_along(op: Op, input: Tensor, dim: int, index: Tensor, source: Operand, how: str) -> Tensor:
    shape = require_tensor(op.name, input).shape
    dim = dimension(op.name, dim, len(shape))
    chosen = require_tensor(op.name, index, "index")
    if chosen.ndim > 1:
        raise IndexError(f"{op.name}: expected a vector of indices, got shape {list(index.shape)}")
    index = index if chosen.ndim else index[None]
    if op is not INDEX_FILL and op is not INDEX_FILL_:
        given = require_tensor(op.name, source, "source").shape or (1,)
        if given != (*shape[:dim], chosen.numel, *shape[dim + 1 :]):
            raise RuntimeError(
                f"{op.name}: a source of shape {list(given)} does not fit {chosen.numel} indices into dimension {dim} "
                f"of shape {list(shape)}"
            )
    return write(op, input, index, source, (dim, min(len(shape), 1), how))


def _scaled(op: Op, source: Tensor, alpha: Number) -> Tensor:
    kind = require_tensor(op.name, source, "source").dtype
    return source if alpha == 1 else (source * (alpha if kind.is_differentiable else int(alpha))).to(kind)


@takes_out
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """Add `alpha` times each slice of `source` to the slice that its index names, in order."""
    return _write_along(INDEX_ADD, input, dim, index, _scaled(INDEX_ADD, source, alpha), "add")


@numpy_keywords
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    return _write_along(INDEX_ADD_, input, dim, index, _scaled(INDEX_ADD_, source, alpha), "add")


@takes_out
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Put each slice of `source` where its index says. Of equal indices, the last wins."""
    return _write_along(INDEX_COPY, input, dim, index, source, "set")


@numpy_keywords
def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write_along(INDEX_COPY_, input, dim, index, source, "set")


def _fill_along(op: Op, input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    kind = require_tensor(op.name, input).dtype
    if not isinstance(value, Tensor):
        return _write_along(op, input, dim, index, value, "set")
    if value.ndim:
        raise RuntimeError(f"{op.name}: expected a single value, got a tensor of shape {list(value.shape)}")
    # By way of a mask, so that a repeated index counts once in the value's gradient.
    dim = dimension(op.name, dim, input.ndim)
    mask = input.new_zeros([size if d == dim else 1 for d, size in enumerate(input.shape)], dtype=dtypes.bool_)
    mask = _write_along(op, mask, dim, index, True, "set")
    return (input.masked_fill_ if op.mutates else input.masked_fill)(mask, value.to(kind))


@numpy_keywords
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """Fill the slices along `dim` that a vector of indices names."""
    return _fill_along(INDEX_FILL, input, dim, index, value)


@numpy_keywords
def index_fill_(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return _fill_along(INDEX_FILL_, input, dim, index, value)


@takes_out
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at these places of the flattened tensor, in the shape of `index`."""
    spec = require_tensor("take", input)
    require_indices(require_tensor("take", index, "index"), "take: ")
    chosen = index if spec.is_contiguous else places("take", index, 0, spec.numel)
    return apply(TAKE_ELEMENTS, (input, chosen), (0, spec.ndim))


@takes_out
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other dimensions broadcast. Without `dim`, both tensors are flattened."""
    x, index = require_tensor("take_along_dim", input), require_tensor("take_along_dim", indices, "indices")
    if dim is None:
        return take_along_dim(input.flatten(), indices.flatten(), 0)
    dim = dimension("take_along_dim", dim, x.ndim)
    pairs = [pair for other, pair in enumerate(zip(x.shape, index.shape, strict=False)) if other != dim]
    if x.ndim != index.ndim or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise RuntimeError(f"take_along_dim: indices of shape {list(index.shape)} do not fit shape {list(x.shape)}")
    shape = [b if a == 1 else a for a, b in pairs]
    shape[dim:dim] = [-1] * bool(x.ndim)
    indices = places("take_along_dim", indices, dim, x.shape[dim] if x.ndim else 1)
    return gather(input.expand(shape), dim, indices.expand(shape))
