"""Layer, RMS and group norm, which all normalise the last few dimensions of some view of their input.

As in batch norm the statistics are an op of their own, so the normalisation is one cheap pass to run again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, integer, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.forms import cast_as_for
from minitensor.ops.common.pointwise import floats_only, same_dtype
from minitensor.ops.math.reduction import element_count
from minitensor.ops.nn.group_norm import GROUP_NORM
from minitensor.ops.nn.norm_grads import differentiable_grads
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan

Dims = tuple[int, ...]


def _means(plan: Plan, terms: Sequence[Expr], x: Buffer, dims: Dims) -> Sequence[Expr]:
    terms = [term.to(plan.accumulator(x.dtype)) for term in terms]
    return plan.reduce_rows("add", terms, x, dims, lambda total: (total / element_count(x, dims)).to(widened(x.dtype)))


def _infer_statistics(x: Spec, eps: Spec, dims: Dims, centred: bool) -> tuple[Spec, Spec]:
    row = x.like([1 if dim in dims else size for dim, size in enumerate(x.shape)], dtypes.widened(x.dtype))
    return row, row


def _statistics(plan: Plan, mean: Buffer, inverse: Buffer, x: Buffer, eps: Expr, dims: Dims, centred: bool) -> None:
    """Two passes, so that neither a large mean nor one outlier costs the variance its digits."""
    centre = _means(plan, [x], x, dims)[0] if centred else 0.0
    deviation = (x - centre if centred else x).to(plan.accumulator(x.dtype))
    (squares,) = plan.reduce_rows("add", [deviation * deviation], x, dims)
    plan.map({mean: centre, inverse: 1 / call("sqrt", squares / element_count(x, dims) + eps)})


LAYER_STATISTICS = Op(
    "layer_statistics",
    "x eps",
    _infer_statistics,
    _statistics,
    attrs="dims centred",
    outputs="mean inverse",
    numbers="eps",
)


def _normalised(x: Buffer, mean: Buffer | None, inverse: Buffer) -> Expr:
    return (x - mean if mean else x) * inverse


def _normalise(
    plan: Plan,
    out: Buffer,
    x: Buffer,
    mean: Buffer | None,
    inverse: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    *_: object,
) -> None:
    value = _normalised(x, mean, inverse)
    value = value * weight if weight else value
    plan.map({out: value + bias if bias else value})


def _input_grad(
    plan: Plan,
    dx: Buffer,
    dy: Buffer,
    x: Buffer,
    mean: Buffer | None,
    inverse: Buffer,
    weight: Buffer | None,
    dims: Dims,
) -> None:
    normalised, scaled = _normalised(x, mean, inverse), dy * weight if weight else dy.widen()
    slope, *level = _means(plan, [scaled * normalised, *([scaled] if mean else [])], x, dims)
    plan.map({dx: ((scaled - level[0] if level else scaled) - normalised * slope) * inverse})


LAYER_NORM_GRAD = Op(
    "layer_norm_grad",
    "dy x mean inverse weight",
    lambda dy, x, *_: x.like(),
    _input_grad,
    attrs="dims",
    optional="mean weight",
    widens="dy",
    ends_in_map=True,
)


def _affine_grads(
    plan: Plan, dweight: Buffer, dbias: Buffer, dy: Buffer, x: Buffer, mean: Buffer | None, inverse: Buffer, shape: Dims
) -> None:
    leading, wide = range(len(x.shape) - len(shape)), plan.accumulator(x.dtype)
    dweight, dbias = dweight.unsqueeze(*leading), dbias.unsqueeze(*leading)
    shared = [dim for dim, size in enumerate(dweight.shape) if size == 1]
    terms = (dy * _normalised(x, mean, inverse)).to(wide), dy.to(wide)
    plan.reduce_and_map("add", terms, shared, lambda moment, total: {dweight: moment, dbias: total})


LAYER_NORM_AFFINE_GRAD = Op(
    "layer_norm_affine_grad",
    "dy x mean inverse",
    lambda dy, x, mean, inverse, shape: (inverse.like(shape),) * 2,
    _affine_grads,
    attrs="shape",
    outputs="dweight dbias",
    optional="mean",
    widens="dy",
)


def _all_grads(plan: Plan, dx: Buffer, dweight: Buffer, dbias: Buffer, *rest: Any) -> None:
    dy, x, mean, inverse, weight, dims, shape = rest
    _input_grad(plan, dx, dy, x, mean, inverse, weight, dims)
    _affine_grads(plan, dweight, dbias, dy, x, mean, inverse, shape)


LAYER_NORM_GRADS = Op(
    "layer_norm_grads",
    "dy x mean inverse weight",
    lambda dy, x, mean, inverse, weight, dims, shape: (x.like(), *[inverse.like(shape)] * 2),
    _all_grads,
    attrs="dims shape",
    outputs="dx dweight dbias",
    optional="mean weight",
)


def _layer_norm_grads(
    g: Tensor,
    x: Tensor,
    mean: Tensor | None,
    inverse: Tensor,
    weight: Tensor | None,
    eps: float,
    dims: Dims,
    specs: Sequence[Spec],
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    if not mode.current().grad_enabled:
        # On a GPU, a Graph joins the two ops itself, with the sum that follows the first between them.
        if needs[0] and any(needs[1:]) and x.device.type != "cuda":
            return apply(LAYER_NORM_GRADS, (g, x, mean, inverse, weight), (dims, (specs[3] or specs[4]).shape))
        dx = apply(LAYER_NORM_GRAD, (g, x, mean, inverse, weight), (dims,)) if needs[0] else None
        if not any(needs[1:]):
            return dx, None, None
        return dx, *apply(LAYER_NORM_AFFINE_GRAD, (g, x, mean, inverse), ((specs[3] or specs[4]).shape,))
    return differentiable_grads(g, x, weight, eps, dims, mean is not None)


# `mean` and `inverse` are x's own, and the gradient allows for that. Without a mean this is RMS norm.
LAYER_NORM = Op(
    "layer_norm",
    "x mean inverse weight bias eps",
    lambda x, *_: x.like(),
    _normalise,
    {"x weight bias": _layer_norm_grads},
    attrs="dims",
    numbers="eps",
    optional="mean weight bias",
    amp="float32_on_cuda",
    ends_in_map=True,
)


@functools.lru_cache(maxsize=1024)
def _check_specs(x: Spec, weight: Spec | None, bias: Spec | None, shape: Dims, mixes: bool) -> None:
    floats_only(x)
    for name, spec in (("weight", weight), ("bias", bias)):
        if spec and spec.shape != shape:
            raise RuntimeError(
                f"an input of shape {list(x.shape)} needs {name} of shape {list(shape)}, not {list(spec.shape)}"
            )
        if spec and dtypes.widened(x.dtype) is not (dtypes.widened(spec.dtype) if mixes else spec.dtype):
            same_dtype(input=x, **{name: spec})


def _check(op: str, input: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Dims) -> None:
    """The parameters have the input's dtype, or float32 if that is half-precision. Autocast lets more of them mix."""
    scale = None if weight is None else require_tensor(op, weight, "weight")
    shift = None if bias is None else require_tensor(op, bias, "bias")
    try:
        _check_specs(input._spec, scale, shift, shape, mode.is_autocasting(input._spec.device.type))
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None


def _normalise_last(
    x: Tensor, count: int, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool
) -> Tensor:
    dims = tuple(range(x._spec.ndim - count, x._spec.ndim))
    mean, inverse = apply(LAYER_STATISTICS, (x, float(eps)), (dims, centred))
    return apply(LAYER_NORM, (x, mean if centred else None, inverse, weight, bias, float(eps)), (dims,))


def _last_sizes(op: str, input: Tensor, normalized_shape: int | Sequence[int]) -> Dims:
    given, shape = require_tensor(op, input).shape, integers(op, "normalized_shape", normalized_shape)
    if not shape or given[-len(shape) :] != shape:
        raise RuntimeError(f"{op}: normalized_shape {list(shape)} must be the last one or more sizes of {list(given)}")
    return shape


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Bring the last dimensions, of sizes `normalized_shape`, to mean 0 and variance 1. Then scale and shift."""
    shape = _last_sizes("layer_norm", input, normalized_shape)
    _check("layer_norm", input, weight, bias, shape)
    return _normalise_last(input, len(shape), weight, bias, eps, True)


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide the last dimensions by their root mean square, then scale. `eps` defaults to that of the compute dtype."""
    shape = _last_sizes("rms_norm", input, normalized_shape)
    _check("rms_norm", input, weight, None, shape)
    eps = dtypes.finfo(dtypes.widened(input.dtype)).eps if eps is None else eps
    return _normalise_last(input, len(shape), weight, None, eps, False)


def normalise_groups(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if x.ndim == 4 and x.numel():
        return apply(GROUP_NORM, (x, weight, bias, float(eps)), (groups,))[0]
    shape = x._spec.shape
    grouped = groups, shape[1] // groups
    weight = None if weight is None else weight.reshape(*grouped, 1)
    bias = None if bias is None else bias.reshape(*grouped, 1)
    return _normalise_last(x.reshape(shape[0], *grouped, math.prod(shape[2:])), 2, weight, bias, eps, True).view(shape)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels in each sample of [N, C, ...]. Then scale and shift each channel."""
    shape, groups = require_tensor("group_norm", input).shape, integer("group_norm", "num_groups", num_groups)
    if len(shape) < 2 or groups < 1 or shape[1] % groups:
        raise RuntimeError(f"group_norm: expected [N, C, ...] with C in {groups} equal groups, got shape {list(shape)}")
    _check("group_norm", input, weight, bias, shape[1:2])
    return normalise_groups(cast_as_for(LAYER_NORM, input)[0], groups, weight, bias, eps)
