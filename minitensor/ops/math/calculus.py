"""Integrals and derivatives of functions that are known at some points."""

from collections.abc import Sequence

from minitensor.base import dtypes
from minitensor.base.dtypes import dtype
from minitensor.base.spec import Spec, dimensions
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords
from minitensor.ops.common.pointwise import floating, widen
from minitensor.ops.math.reduction import reduction, summand, with_kept_dims
from minitensor.ops.tensor.indexing import skip_to
from minitensor.ops.tensor.joining import cat
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan

Spacing = float | Tensor


def _area(plan: Plan, y: Buffer, dims: tuple[int]) -> Expr:
    """With steps of 1, each inner value counts once, and each end half."""
    (dim,) = dims
    first, inner, last = (y.slice(dim, *part) for part in ((0, 1), (1, y.shape[dim] - 2), (y.shape[dim] - 1, 1)))
    (total,) = plan.reduce_rows("add", [summand(plan, inner)], inner, dims)
    return total + (summand(plan, first) + summand(plan, last)) / 2


def _area_grad(g: Tensor, specs: Sequence[Spec], dims: tuple[int]) -> Tensor:
    (y,), (dim,) = specs, dims
    whole = with_kept_dims(g, y, dims)
    half, inner = (
        (whole / 2).to(y.dtype),
        whole.to(y.dtype).expand(*y.shape[:dim], y.shape[dim] - 2, *y.shape[dim + 1 :]),
    )
    return cat([half, inner, half], dim)


AREA = reduction("trapezoid", _area, lambda y: dtypes.widened(y.dtype), _area_grad)


def _strips(op: str, y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> tuple[Tensor, dtype]:
    """The area of each trapezoid, along the last dimension."""
    if x is not None and dx is not None:
        raise TypeError(f"{op}: give x or dx, not both")
    skipped, length = skip_to(op, y, dim)
    specs = [y._spec] if x is None else [y._spec, require_tensor(op, x, "x")]
    if any(spec.dtype is dtypes.bool_ for spec in specs):
        raise RuntimeError(f"{op}: not defined for bool")
    kind = floating(*specs)
    heights = widen(y.to(kind)).movedim(dim, -1)
    widths: Spacing = 1.0 if dx is None else dx
    if x is not None:
        points = x if x.ndim == 1 else x[(None,) * (y.ndim - x.ndim)].movedim(len(skipped), -1)
        if points.shape[-1] != length:
            raise RuntimeError(f"{op}: points of shape {list(x.shape)} do not fit dimension {dim} of {list(y.shape)}")
        widths = points.to(dtypes.promote_types(points.dtype, heights.dtype)).diff()
    return (heights[..., 1:] + heights[..., :-1]) * widths / 2, kind


@numpy_keywords
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """The area under straight lines through the values along `dim`. They stand at `x`, or `dx` apart, or 1."""
    skipped, length = skip_to("trapezoid", y, dim)
    if x is None and length > 2 and y.is_floating_point():
        area = apply(AREA, (y,), ((len(skipped),), False))
        return (area if dx is None else area * dx).to(y.dtype)
    areas, kind = _strips("trapezoid", y, x, dx, dim)
    return areas.sum(-1).to(kind)


@numpy_keywords
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """`trapezoid` up to each value but the first."""
    areas, kind = _strips("cumulative_trapezoid", y, x, dx, dim)
    return areas.cumsum(-1).movedim(-1, dim).to(kind)


def _even_slopes(y: Tensor, step: Spacing, edge_order: int) -> list[Tensor]:
    first, last = y[..., 1:2] - y[..., :1], y[..., -1:] - y[..., -2:-1]
    if edge_order == 2:
        first = first + (first - (y[..., 2:3] - y[..., 1:2])) / 2
        last = last + (last - (y[..., -2:-1] - y[..., -3:-2])) / 2
    return [first / step, (y[..., 2:] - y[..., :-2]) / (2 * step), last / step]


def _slopes(y: Tensor, spacing: Spacing, edge_order: int) -> list[Tensor]:
    """At the first, the inner and the last points of the last dimension: that of the parabola through three."""
    if (length := y.shape[-1]) <= edge_order:
        raise RuntimeError(f"gradient: edge_order={edge_order} needs more than the {length} values of a dimension")
    if not (isinstance(spacing, Tensor) and spacing.ndim):
        return _even_slopes(y, spacing, edge_order)
    if spacing.shape != (length,):
        raise RuntimeError(f"gradient: points of shape {list(spacing.shape)} do not fit {length} values")
    steps = spacing.to(y.dtype).diff()
    chords = y.diff() / steps
    bends = chords.diff() / (steps[1:] + steps[:-1])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    return [first, chords[..., :-1] + bends * steps[:-1], last]


@numpy_keywords
def gradient(
    input: Tensor,
    *,
    spacing: Spacing | Sequence[Spacing] | None = None,
    dim: int | Sequence[int] | None = None,
    edge_order: int = 1,
) -> tuple[Tensor, ...]:
    """The slope along each of `dim`, by central differences. A spacing is a step, or a vector of the points."""
    spec = require_tensor("gradient", input)
    dims = range(spec.ndim) if dim is None else dimensions("gradient", dim, spec.ndim)
    spacings = spacing if isinstance(spacing, Sequence) else [1.0 if spacing is None else spacing] * len(dims)
    if spec.dtype is dtypes.bool_:
        raise RuntimeError("gradient: not defined for bool")
    if len(spacings) != len(dims) or edge_order not in (1, 2):
        raise RuntimeError(
            f"gradient: expected {len(dims)} spacings and edge_order 1 or 2, got {len(spacings)} and {edge_order}"
        )
    kind = floating(spec, *(x._spec for x in spacings if isinstance(x, Tensor)))
    y = widen(input.to(kind))
    return tuple(
        cat([piece.movedim(-1, d).to(kind) for piece in _slopes(y.movedim(d, -1), step, edge_order)], d)
        for d, step in zip(dims, spacings, strict=True)
    )
