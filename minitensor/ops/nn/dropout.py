"""Dropout, of elements and of whole channels."""

from minitensor.base.op import Op, Order
from minitensor.core.apply import apply
from minitensor.core.generator import default_generator
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating_input, floats_only, result_spec, widen
from minitensor.ops.draws import check_probability, draw_of
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer, Expr, where
from minitensor_kernels.plan import Plan


def _drop(plan: Plan, out: Buffer, x: Buffer, p: Expr, scale: Expr, seed: Expr, offset: Expr) -> None:
    plan.map({out: x * where(draw_of("uniform", out, seed, offset) < p, 0, scale.to(widened(x.dtype)))})


# The gradient draws the mask again, so none is saved.
DROPOUT: Op = Op(
    "dropout",
    "x p scale seed offset",
    lambda x, *numbers: result_spec(floats_only(x), x),
    _drop,
    {"x": lambda g, p, scale, seed, offset: apply(DROPOUT, (g, p, scale, seed, offset))},
    numbers="p scale seed offset",
    order=Order.KEEP,
    ends_in_map=True,
    takes_expressions="x",
)
DROPOUT_ = DROPOUT.in_place()


def _drop_channels(op: str, x: Tensor, spatial: int, p: float, training: bool, inplace: bool) -> Tensor:
    check_probability(op, p)
    if not training or p == 0:
        return x
    floating_input(op, x)
    scales = dropout(widen(x.new_ones(*x.shape[: x.ndim - spatial], *[1] * spatial)), p)
    return x.mul_(scales) if inplace else (x * scales).to(x.dtype)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of [N, C, L] or [C, L]."""
    if require_tensor("dropout1d", input).ndim not in (2, 3):
        raise RuntimeError(f"dropout1d: expected an input of shape [N, C, L] or [C, L], got {list(input.shape)}")
    return _drop_channels("dropout1d", input, 1, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of [N, C, ...]. The first dimension is always taken for the batch."""
    if require_tensor("dropout2d", input).ndim < 2:
        raise RuntimeError(f"dropout2d: expected an input of shape [N, C, ...], got {list(input.shape)}")
    return _drop_channels("dropout2d", input, input.ndim - 2, p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of [N, C, D, H, W]. With any other number of dimensions, the channels come first."""
    ndim = require_tensor("dropout3d", input).ndim
    return _drop_channels("dropout3d", input, 3 if ndim == 5 else max(ndim - 1, 0), p, training, inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p`, and scale the others to keep the mean."""
    require_tensor("dropout", input)
    check_probability("dropout", p)
    if not training or p == 0:
        return input
    scale = 1 / (1 - p) if p < 1 else 0.0
    return apply(DROPOUT_ if inplace else DROPOUT, (input, float(p), scale, *default_generator._draw(input.device)))
