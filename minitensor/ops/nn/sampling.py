"""Reading images and volumes between their pixels.

The three ops are linear in the images and in the samples, and each may differentiate its weights by the grid any
number of times. So they are all one another's gradients.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base import mode as modes
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floating_input, widen
from minitensor.ops.tensor.creation import arange
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan
from minitensor_kernels.sampling import Reading, Sampling

MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")

How = tuple[Any, ...]  # the fields of a `Reading`


def _describe(plan: Plan, kind: str, x: Buffer, samples: Buffer, grid: Buffer, slopes: Buffer | None, how: How) -> None:
    if samples.numel:
        plan.sample(Sampling(kind, x, samples, plan.widened(grid), slopes, Reading(*how)))
    else:
        plan.map({slopes or (x if kind == "input_grad" else samples): 0})


def _grid_grad(plan: Plan, out: Buffer, x: Buffer, g: Buffer, grid: Buffer, how: How) -> None:
    with plan.narrowing(out) as slopes:
        _describe(plan, "grid_grad", x, g, grid, slopes, how)


def _over_axes(g: Tensor, how: How, term: Callable[[Tensor, How], Tensor]) -> Tensor:
    """The sum of a term for each coordinate's part of `g`, with the weights differentiated once more by it."""
    terms = (term(part, tuple(Reading(*how).derived(axis))) for axis, part in enumerate(g.unbind(-1)))
    return sum(terms, next(terms))


def _spread(samples: Tensor, grid: Tensor, x: Spec, how: How) -> Tensor:
    return apply(INPUT_GRAD, (samples, grid), (x.shape[2:], how))


GRID_SAMPLE: Op = Op(
    "grid_sample",
    "x grid",
    lambda x, grid, how: x.like((*x.shape[:2], *grid.shape[1:-1])),
    lambda plan, out, x, grid, how: _describe(plan, "forward", x, out, grid, None, how),
    {
        "x": lambda g, grid, specs, how: _spread(g, grid, specs[0], how),
        "grid": lambda g, x, grid, how: apply(GRID_GRAD, (x, g, grid), (how,)),
    },
    attrs="how",
    order=Order.KEEP,
)
INPUT_GRAD: Op = Op(
    "grid_sample_input_grad",
    "samples grid",
    lambda samples, grid, sizes, how: samples.like((*samples.shape[:2], *sizes)),
    lambda plan, out, samples, grid, sizes, how: _describe(plan, "input_grad", out, samples, grid, None, how),
    {
        "samples": lambda g, grid, how: apply(GRID_SAMPLE, (g, grid), (how,)),
        "grid": lambda g, samples, grid, how: apply(GRID_GRAD, (g, samples, grid), (how,)),
    },
    attrs="sizes how",
    order=Order.KEEP,
)
GRID_GRAD: Op = Op(
    "grid_sample_grid_grad",
    "x samples grid",
    lambda x, samples, grid, how: grid.like(),
    _grid_grad,
    {
        "x": lambda g, samples, grid, specs, how: _over_axes(
            g, how, lambda part, how: _spread(part[:, None] * samples, grid, specs[0], how)
        ),
        "samples": lambda g, x, grid, how: _over_axes(
            g, how, lambda part, how: part[:, None] * apply(GRID_SAMPLE, (x, grid), (how,))
        ),
        "grid": lambda g, x, samples, grid, how: _over_axes(
            g, how, lambda part, how: part[..., None] * apply(GRID_GRAD, (x, samples, grid), (how,))
        ),
    },
    attrs="how",
    order=Order.ANY,
)


def _check_sampling(input: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    x, points = floating_input("grid_sample", input), floating_input("grid_sample", grid, "grid")
    for name, given, known in (("mode", mode, MODES), ("padding_mode", padding_mode, PADDINGS)):
        if given not in known:
            raise ValueError(f"grid_sample: {name} must be one of {known}, not {given!r}")
    if x.ndim not in (4, 5) or points.shape[:1] + points.shape[x.ndim - 1 :] != (x.shape[0], x.ndim - 2):
        raise RuntimeError(
            "grid_sample: expected shapes [N, C, H, W] and [N, h, w, 2], or [N, C, D, H, W] and [N, d, h, w, 3], "
            f"got {list(x.shape)} and {list(points.shape)}"
        )
    if 0 in x.shape[2:]:
        raise RuntimeError(f"grid_sample: an input of shape {list(x.shape)} has no pixels")
    if math.prod(x.shape[2:]) >= 2**31:
        raise RuntimeError(f"grid_sample: an input of shape {list(x.shape)} has more than 2**31 - 1 pixels")
    if mode == "bicubic" and x.ndim == 5:
        raise RuntimeError(f"grid_sample: mode 'bicubic' takes images, not volumes of shape {list(x.shape)}")
    if x.dtype is not points.dtype and not modes.is_autocasting(x.device.type):
        raise RuntimeError(f"grid_sample: the input is {x.dtype.name}, but the grid is {points.dtype.name}")


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read [N, C, H, W] at the points (x, y) of a grid [N, h, w, 2], or a volume at points (x, y, z).

    -1 and 1 are the outer edges of the first and the last pixel, or with `align_corners` their centres. `mode` is
    "bilinear", "nearest" or "bicubic", and `padding_mode` is "zeros", "border" or "reflection".
    """
    _check_sampling(input, grid, mode, padding_mode)
    if modes.is_autocasting(input.device.type):
        kind = dtypes.widened(dtypes.promote_types(input.dtype, grid.dtype))
        input, grid = input.to(kind), grid.to(kind)
    return apply(GRID_SAMPLE, (input, grid), ((mode, padding_mode, bool(align_corners), (0,) * (input.ndim - 2)),))


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies affine maps, [N, 2, 3] or [N, 3, 4], to give an output of `size`."""
    spec, shape = floating_input("affine_grid", theta, "theta"), integers("affine_grid", "size", size)
    axes = len(shape) - 2
    if axes not in (2, 3) or spec.shape != (shape[0], axes, axes + 1) or min(shape[1:]) < 1:
        raise ValueError(
            "affine_grid: expected theta [N, 2, 3] for a size [N, C, H, W], or [N, 3, 4] for [N, C, D, H, W], "
            f"with positive sizes, got {list(spec.shape)} and {list(shape)}"
        )
    columns = widen(theta).view(shape[0], *[1] * axes, axes, axes + 1)
    grid = columns[..., axes]
    for dim, count in enumerate(shape[2:]):
        steps = arange(1 - count, count, 2, dtype=columns.dtype, device=theta.device)
        centres = steps / (max(count - 1, 1) if align_corners else count)
        grid = grid + centres.view(count, *[1] * (axes - dim)) * columns[..., axes - 1 - dim]
    return grid.contiguous().to(theta.dtype)
