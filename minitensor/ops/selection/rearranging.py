"""Copies that repeat elements or put them in another order, and differences between neighbours."""

from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op, Order
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, dimension, dimensions, integer, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords, spread_or_named, takes_out
from minitensor.ops.common.pointwise import result_spec
from minitensor.ops.selection.unique import searchsorted
from minitensor.ops.tensor.creation import Shape, arange
from minitensor.ops.tensor.indexing import skip_to
from minitensor.ops.tensor.joining import cat
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan


def _flip(plan: Plan, out: Buffer, x: Buffer, dims: tuple[int, ...]) -> None:
    for dim in dims if x.shape else ():
        x = x.slice(dim, x.shape[dim] - 1, x.shape[dim], -1)
    plan.map({out: x})


FLIP = Op(
    "flip", "x", lambda x, dims: x.like(), _flip, {"x": lambda g, dims: flip(g, dims)}, attrs="dims", order=Order.KEEP
)


@remembered
def _flipping(x: Spec, which: Any, dims: Sequence[int] | None) -> tuple[tuple[int, ...] | None, tuple[Any, ...]]:
    """As in PyTorch, the result lies in the input's order. Gives that unless it is row-major, and the attributes."""
    chosen = dimensions("flip", spread_or_named("flip", which, dims), x.ndim)
    result = result_spec(x.dtype, x)
    if result.is_contiguous:
        return None, (chosen,)
    order = layout.memory_order(result.strides)
    return order, (tuple(map(order.index, chosen)),)


def flip(input: Tensor, *which: int | Sequence[int], dims: Sequence[int] | None = None) -> Tensor:
    """A copy with these dimensions reversed."""
    order, chosen = _flipping(require_tensor("flip", input), which, dims)
    if order is None:
        return apply(FLIP, (input,), chosen)
    return apply(FLIP, (input.permute(order),), chosen).permute([*map(order.index, range(len(order)))])


def flipud(input: Tensor) -> Tensor:
    """A copy with the first dimension reversed."""
    skip_to("flipud", input, 0)
    return flip(input, 0)


def fliplr(input: Tensor) -> Tensor:
    """A copy with the second dimension reversed."""
    skip_to("fliplr", input, 1)
    return flip(input, 1)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turn by `k` right angles, from the first of two dimensions towards the second."""
    plane = dimensions("rot90", dims, require_tensor("rot90", input).ndim)
    if len(plane) != 2:
        raise RuntimeError(f"rot90: expected two dimensions, not {dims}")
    turns = integer("rot90", "k", k) % 4
    flipped = flip(input, [(), plane[1:], plane, plane[:1]][turns])
    return flipped.transpose(*plane) if turns % 2 else flipped


def _roll(plan: Plan, out: Buffer, x: Buffer, shifts: tuple[int, ...], dims: tuple[int, ...]) -> None:
    pieces = [(out, x)]
    for shift, dim in zip(shifts, dims, strict=True):
        rest = x.shape[dim] - shift
        cuts = [cut for cut in ((shift, 0, rest), (0, rest, shift)) if cut[2]]
        pieces = [(a.slice(dim, to, size), b.slice(dim, at, size)) for a, b in pieces for to, at, size in cuts]
    plan.map_each([{piece: source} for piece, source in pieces])


# Each dimension appears once, with a shift within its size.
ROLL = Op(
    "roll", "x", lambda x, shifts, dims: x.like(), _roll,
    {"x": lambda g, shifts, dims: roll(g, [-shift for shift in shifts], dims)}, attrs="shifts dims", order=Order.KEEP,
)  # fmt: skip


@remembered
def _rolling(x: Spec, shifts: int | Sequence[int], dims: int | Sequence[int] | None) -> tuple[bool, tuple[Any, ...]]:
    """Whether it is the flattened tensor that rolls, and the attributes."""
    steps, along = integers("roll", "shifts", shifts), () if dims is None else integers("roll", "dims", dims)
    if len(steps) != (len(along) or 1):
        raise RuntimeError(f"roll: shifts {shifts} and dims {dims} differ in length")
    if not (shape := x.shape if along else (x.numel,)):
        raise IndexError(f"roll: a 0-dim tensor has no dimension {along[0]}")
    totals: dict[int, int] = {}
    for step, given in zip(steps, along or (0,), strict=True):
        dim = dimension("roll", given, len(shape))
        totals[dim] = (totals.get(dim, 0) + step) % (shape[dim] or 1)
    return not along, (tuple(totals.values()), tuple(totals))


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    """Shift along dimensions, or the flattened tensor. What leaves at one end comes in at the other."""
    x = require_tensor("roll", input)
    is_flat, attrs = _rolling(x, shifts, dims)
    return apply(ROLL, (input.flatten(),), attrs).view(x.shape) if is_flat else apply(ROLL, (input,), attrs)


def _parted(shape: Sequence[int], counts: Sequence[int], is_interleaved: bool) -> list[int]:
    """The shape of repeats, with each dimension as two: the count and the size."""
    return [n for pair in zip(counts, shape, strict=True) for n in (pair[::-1] if is_interleaved else pair)]


def _infer_repeat(x: Spec, counts: tuple[int, ...], is_interleaved: bool) -> Spec:
    return x.like([count * size for count, size in zip(counts, x.shape, strict=True)])


def _repeat(plan: Plan, out: Buffer, x: Buffer, counts: tuple[int, ...], is_interleaved: bool) -> None:
    spread = x.unsqueeze(*range(is_interleaved, 2 * len(counts), 2))
    plan.map({out.reshape(*_parted(x.shape, counts, is_interleaved)): spread})


def _repeat_grad(g: Tensor, specs: Sequence[Spec], counts: tuple[int, ...], is_interleaved: bool) -> Tensor:
    shape, copies = specs[0].shape, [dim for dim, count in enumerate(counts) if count != 1]
    for dim in reversed(copies):
        g = g.unflatten(dim, _parted([shape[dim]], [counts[dim]], is_interleaved))
    return g.sum([dim + earlier + is_interleaved for earlier, dim in enumerate(copies)]) if copies else g


# Copies of the whole side by side, or of each element on the spot. There is a count for each dimension.
REPEAT = Op(
    "repeat", "x", _infer_repeat, _repeat, {"x": _repeat_grad},
    attrs="counts is_interleaved", order=Order.ANY, only_moves=True,
)  # fmt: skip


def _repeated(op: str, x: Tensor, counts: tuple[int, ...]) -> Tensor:
    missing = len(counts) - x._spec.ndim
    if missing < 0 or (counts and min(counts) < 0):
        raise RuntimeError(f"{op}: cannot repeat shape {list(x.shape)} {list(counts)} times")
    return apply(REPEAT, (x[(None,) * missing] if missing else x,), (counts, False))


def repeat(self: Tensor, *counts: Shape, repeats: Shape | None = None) -> Tensor:
    """Copies of the whole tensor side by side, so many along each dimension."""
    return _repeated("repeat", self, integers("repeat", "the counts", spread_or_named("repeat", counts, repeats)))


def tile(input: Tensor, *counts: Shape, dims: Shape | None = None) -> Tensor:
    """Like `repeat`, but the counts for the first dimensions may be left out."""
    given = integers("tile", "the counts", spread_or_named("tile", counts, dims))
    return _repeated("tile", input, (1,) * (require_tensor("tile", input).ndim - len(given)) + given)


@numpy_keywords
def repeat_interleave(
    input: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each slice along `dim`, or each element, on the spot. Given counts alone, it repeats 0, 1, 2 and so on."""
    spec = require_tensor("repeat_interleave", input)
    if repeats is None:
        input, repeats = arange(spec.numel, dtype=spec.dtype, device=spec.device), input
    input, dim = (input.flatten(), 0) if dim is None else (input, dim)
    skipped, size = skip_to("repeat_interleave", input, dim)
    dim = len(skipped)
    if isinstance(repeats, Tensor):
        if repeats.dtype not in (dtypes.int64, dtypes.int32) or repeats.shape not in ((), (1,), (size,)):
            raise RuntimeError(f"repeat_interleave: expected 1 or {size} integer counts, not {repeats._spec}")
        ends = repeats.expand(size).cumsum(0)
        if repeats.is_meta and output_size is not None:
            least, total = 0, integer("repeat_interleave", "output_size", output_size)
        else:
            mode.current().interceptor.needs_values("the shape that repeat_interleave gives for a tensor of counts")
            least, total = (int(repeats.amin()), int(ends[-1])) if size else (0, 0)
    else:
        least = integer("repeat_interleave", "repeats", repeats)
        total = least * size
    if least < 0:
        raise RuntimeError(f"repeat_interleave: a count must not be negative, got {least}")
    if output_size not in (None, total):
        raise RuntimeError(f"repeat_interleave: output_size is {output_size}, but the counts add up to {total}")
    if isinstance(repeats, Tensor):
        return input.index_select(dim, searchsorted(ends, arange(total, device=ends.device), right=True))
    return apply(REPEAT, (input,), ((1,) * dim + (least,) + (1,) * (input._spec.ndim - dim - 1), True))


@takes_out
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Each element less the one before it, `n` times over, after joining `prepend` and `append` to the ends."""
    skip_to("diff", input, dim)
    if integer("diff", "n", n) < 0:
        raise RuntimeError(f"diff: n must not be negative, got {n}")
    if not n:
        return input.clone()
    if prepend is not None or append is not None:
        input = cat([part for part in (prepend, input, append) if part is not None], dim)
    skipped = [slice(None)] * dimension("diff", dim, input.ndim)
    for _ in range(min(n, input.shape[dim] + 1)):
        later, earlier = input[(*skipped, slice(1, None))], input[(*skipped, slice(-1))]
        input = later != earlier if input.dtype is dtypes.bool_ else later - earlier
    return input
