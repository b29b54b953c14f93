"""Margins around a tensor."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import as_complex_number
from minitensor.ops.tensor.copies import check_fits
from minitensor.ops.tensor.indexing import SLICE
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan

Margins = tuple[int, ...]  # before and after, for the last dimension first

_MODES = "constant", "reflect", "replicate", "circular"


class _Run(NamedTuple):
    """Padded places along a dimension, and the places in the input whose values they take."""

    start: int
    size: int
    source: int
    step: int


def _sides(margins: Margins) -> Iterator[tuple[int, int, int]]:
    """Each dimension, counted from the end, with its two margins."""
    return zip(range(-1, -1 - len(margins) // 2, -1), margins[::2], margins[1::2], strict=True)


def _runs(size: int, before: int, after: int, mode: str) -> list[_Run]:
    """The input's own run, and then the margins'. Those of "reflect" and "replicate" also see what is cropped."""
    left, right, first = max(before, 0), max(after, 0), max(-before, 0)
    kept = size - first + min(after, 0)
    sources = {
        "constant": (0, 0, 0),
        "reflect": (left, size - 2, -1),
        "replicate": (0, size - 1, 0),
        "circular": (first + kept - left, first, 1),
        "symmetric": (left - 1, size - 1, -1),  # for images alone
    }[mode]
    ends = _Run(0, left, sources[0], sources[2]), _Run(left + kept, right, sources[1], sources[2])
    return [_Run(left, kept, first, 1), *(run for run in ends if run.size)]


def _pieces(padded: Buffer, x: Buffer, margins: Margins, mode: str, fill: Buffer | None) -> list[tuple[Buffer, Buffer]]:
    """The pieces of the padded tensor, each with its source. The first is the input's own."""
    pieces, filled = [(padded, x)], []
    for dim, before, after in reversed([*_sides(margins)]):
        runs = _runs(x.shape[dim], before, after, mode)
        if fill is not None:
            filled += [(pieces[0][0].slice(dim, run.start, run.size), fill) for run in runs[1:]]
        pieces = [
            (piece.slice(dim, run.start, run.size), source.slice(dim, run.source, run.size, run.step))
            for piece, source in pieces
            for run in (runs if fill is None else runs[:1])
        ]
    return pieces + filled


def _infer(x: Spec, value: Spec, margins: Margins, mode: str) -> Spec:
    if len(margins) % 2 or len(margins) > 2 * x.ndim:
        raise RuntimeError(f"{margins} is not pairs of margins for a tensor of shape {list(x.shape)}")
    shape = list(x.shape)
    for dim, before, after in _sides(margins):
        size = shape[dim]
        if (kept := size + min(before, 0) + min(after, 0)) < 0:
            raise RuntimeError(f"margins {before} and {after} crop more than the {size} elements there are")
        widest = {"reflect": size - 1, "symmetric": size, "circular": kept}.get(mode, max(before, after))
        if mode != "constant" and (not size or max(before, after) > widest):
            raise RuntimeError(f"margins {before} and {after} are too wide for mode {mode!r} on {size} elements")
        shape[dim] += before + after
    return x.like(shape)


def _pad(plan: Plan, out: Buffer, x: Buffer, value: Expr, margins: Margins, mode: str) -> None:
    fill = plan.compute(value.to(out.dtype), ()) if mode == "constant" else None
    plan.map_each([{piece: source} for piece, source in _pieces(out, x, margins, mode, fill)])


def _add_margins(plan: Plan, dx: Buffer, g: Buffer, margins: Margins, mode: str) -> None:
    with plan.narrowing(dx) as total:
        (inside, own), *others = _pieces(g, total, margins, mode, None)
        if own.numel < total.numel:
            plan.map({total: 0})
        plan.map({own: inside})
        for terms, sums in others:
            if repeated := [dim for dim, size in enumerate(sums.shape) if size > 1 and not sums.strides[dim]]:
                (terms,) = plan.reduce("add", [terms.to(plan.accumulator(g.dtype))], repeated)
                sums = sums.restride(terms.shape, sums.strides)
            plan.map({sums: sums + terms.to(sums.dtype)})


def _grad(g: Tensor, margins: Margins, mode: str) -> Tensor:
    if mode != "constant":
        return apply(PAD_GRAD, (g,), (margins, mode))
    if min(margins, default=0) < 0:
        return apply(PAD, (g, 0), (tuple(-margin for margin in margins), mode))
    inside = [(before, g.shape[dim] - after, None) for dim, before, after in _sides(margins)]
    return apply(SLICE, (g,), ((..., *reversed(inside)),))


def _infer_grad(g: Spec, margins: Margins, mode: str) -> Spec:
    shape = list(g.shape)
    for dim, before, after in _sides(margins):
        shape[dim] -= before + after
    return g.like(shape)


PAD: Op = Op("pad", "x value", _infer, _pad, {"x": _grad}, attrs="margins mode", numbers="value", order=Order.KEEP)
PAD_GRAD = Op(
    "pad_grad", "x", _infer_grad, _add_margins, {"x": lambda g, margins, mode: apply(PAD, (g, 0), (margins, mode))},
    attrs="margins mode", order=Order.KEEP,
)  # fmt: skip


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Add margins, given as (before, after) for the last dimension, then the one before it, and so on.

    They hold `value`, or by `mode` "reflect", "replicate" or "circular" the input's own. A negative margin crops.
    """
    margins, kind = integers("pad", "pad", pad), require_tensor("pad", input).dtype
    if mode not in _MODES:
        raise ValueError(f"pad: mode must be 'constant', 'reflect', 'replicate' or 'circular', not {mode!r}")
    if value is None or (not value and mode != "constant"):
        return apply(PAD, (input, 0), (margins, mode))
    if mode != "constant":
        raise ValueError(f"pad: mode {mode!r} takes no value, got {value}")
    check_fits("pad", fill := as_complex_number("pad", value), kind)
    return apply(PAD, (input, fill), (margins, mode))
