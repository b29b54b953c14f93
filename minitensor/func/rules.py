"""How an op runs on all the samples of a `vmap` at once. An op with no rule runs once for each sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.batching import Level
from minitensor.core.tensor import Tensor
from minitensor.ops.math.comparison import WHERE
from minitensor.ops.math.matmul import MATMUL
from minitensor.ops.tensor.creation import arange, empty
from minitensor.ops.tensor.indexing import GATHER, SLICE
from minitensor.ops.tensor.joining import stack
from minitensor.ops.tensor.lookup import TAKE, places
from minitensor.vm.executor import Call

# From a call on samples and its inputs, the wholes of its outputs. None leaves the call to the loop.
Rule = Callable[[Level, Call, Sequence[Any]], Any]


def run_batched(level: Level, call: Call, inputs: Sequence[Any]) -> Sequence[Tensor]:
    rule = _broadcasting if _is_pointwise(call.op) else RULES.get(call.op.name)
    if rule is None or (result := rule(level, call, inputs)) is None:
        return one_by_one(level, call, inputs)
    return _as_tuple(result)


def one_by_one(level: Level, call: Call, inputs: Sequence[Any]) -> Sequence[Tensor]:
    if not level.size:
        return [empty(0, *spec.shape, dtype=spec.dtype, device=spec.device) for spec in call.outputs]
    columns = [level.whole(x).unbind() if level.holds(x) else [x] * level.size for x in inputs]
    results = [_as_tuple(apply(call.op, row, call.attrs)) for row in zip(*columns, strict=True)]
    return () if call.mutates else [stack(column) for column in zip(*results, strict=True)]


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _is_pointwise(op: Op) -> bool:
    """A random one is not: its numbers depend on where an element lies."""
    return op.ends_in_map and op.takes_expressions == op.inputs != "" and "seed" not in op.inputs.split()


def _aligned(level: Level, x: Any, ndim: int) -> Any:
    """A whole whose samples broadcast against shapes of `ndim` dimensions. Anything else broadcasts as it is."""
    if not level.holds(x):
        return x
    whole = level.whole(x)
    return whole if x.ndim == ndim else whole.view(level.size, *[1] * (ndim - x.ndim), *x.shape)


def _broadcasting(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor:
    op, specs = call.op, [spec for spec in call.inputs if spec]
    wholes = [_aligned(level, x, max(spec.ndim for spec in specs)) for x in inputs]
    kinds = {spec.dtype for spec in specs if not spec.is_number} - {dtypes.bool_}
    if len(kinds) > 1 and (op.compute or op is WHERE) and any(level.holds(x) and not x.ndim for x in inputs):
        # A sample of no dimensions has less say in promotion than its whole would have.
        kind = op.compute(*specs) if op.compute else call.outputs[0].dtype
        for place, x in enumerate(wholes):
            if place >= call.mutates and isinstance(x, Tensor) and x.dtype in kinds:
                wholes[place] = x.to(kind)
    return apply(op, wholes, call.attrs)


def _masked_fill(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor | None:
    return None if level.holds(inputs[2]) else _broadcasting(level, call, inputs)


def _loss(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor:
    (dims, averages), ndim = call.attrs, max(spec.ndim for spec in call.inputs if spec)
    return apply(call.op, [_aligned(level, x, ndim) for x in inputs], (tuple(dim + 1 for dim in dims), averages))


def _with_wholes(level: Level, op: Op, inputs: Sequence[Any], shared: str) -> dict[int, Tensor] | None:
    """By their places, the wholes of all tensors but the `shared` inputs. None if one of those is batched."""
    fixed = {place for place, name in enumerate(op.inputs.split()) if name in shared.split()}
    if any(level.holds(inputs[place]) for place in fixed):
        return None
    return {place: level.whole(x) for place, x in enumerate(inputs) if place not in fixed and isinstance(x, Tensor)}


def _leading(shared: str = "") -> Rule:
    """For an op that takes any dimensions before those that it works along."""

    def shifted(name: str, value: Any) -> Any:
        if name == "counts":
            return 1, *value
        return value + 1 if name == "dim" else tuple(dim + 1 for dim in value) if name == "dims" else value

    def rule(level: Level, call: Call, inputs: Sequence[Any]) -> Any:
        wholes, names = _with_wholes(level, call.op, inputs, shared), call.op.attrs.split()
        if wholes is None or ("dim" in names and any(x.ndim == 1 for x in wholes.values())):
            return None  # a sample of no dimensions answers to dimension 0, but its whole does not to 1
        return apply(call.op, [wholes.get(*each) for each in enumerate(inputs)], tuple(map(shifted, names, call.attrs)))

    return rule


def _stack(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor:
    return stack([*map(level.whole, inputs)], call.attrs[0] + 1)


def _overlay(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor:
    shape, view, (first, *others) = call.attrs
    wholes = [level.whole(x) if isinstance(x, Tensor) else x for x in inputs]
    attrs = (((None, None, None), *first),) if view is SLICE else (first, tuple(dim + 1 for dim in others[0]))
    return apply(call.op, wholes, ((level.size, *shape), view, attrs))


def _merging(shared: str = "") -> Rule:
    """For an op whose first dimension is a batch already."""

    def rule(level: Level, call: Call, inputs: Sequence[Any]) -> Any:
        if (wholes := _with_wholes(level, call.op, inputs, shared)) is None:
            return None
        merged = [wholes[place].flatten(0, 1) if place in wholes else x for place, x in enumerate(inputs)]
        named = zip(call.op.attrs.split(), call.attrs, strict=True)
        attrs = tuple((level.size * x[0], *x[1:]) if name == "shape" else x for name, x in named)
        results = zip(_as_tuple(apply(call.op, merged, attrs)), call.outputs, strict=True)
        return tuple(x.reshape(level.size, *spec.shape) for x, spec in results)

    return rule


def _product(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor:
    a, b = inputs
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    product = apply(MATMUL, [_aligned(level, x, max(a.ndim, b.ndim)) for x in (a, b)])
    return product.view(level.size, *call.outputs[0].shape)


def _linear(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor:
    x, weight, bias = inputs
    if not level.holds(weight) and not level.holds(bias):
        return apply(call.op, (level.whole(x), weight, bias))
    product = x @ weight.T
    return level.whole(product if bias is None else product + bias)


def _embedding(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor | None:
    (weight, index), (_, by_frequency) = inputs, call.attrs
    return None if by_frequency or level.holds(weight) else apply(call.op, (weight, level.whole(index)), call.attrs)


def _places_in_whole(level: Level, caller: str, x: Tensor, index: Tensor, dim: int, count: int) -> Tensor:
    """Indices into a whole whose samples lie along `dim`, just before the dimensions that are indexed."""
    samples = arange(level.size, device=index.device).view(level.size, *[1] * index.ndim)
    return places(caller, level.whole(index), dim, math.prod(x.shape[dim : dim + count]), samples)


def _take(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor:
    (x, index), (dim, count) = inputs, call.attrs
    if not level.holds(index):
        return apply(TAKE, (level.whole(x), index), (dim + 1, count))
    if not level.holds(x):
        return apply(TAKE, (x, level.whole(index)), (dim, count)).movedim(dim, 0)
    chosen = _places_in_whole(level, "take", x, index, dim, count)
    return apply(TAKE, (level.whole(x).movedim(0, dim), chosen), (dim, count + 1)).movedim(dim, 0)


def _index_select(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor:
    (x, index), (dim,) = inputs, call.attrs
    if not level.holds(index):
        return apply(call.op, (level.whole(x), index), (dim + 1,))
    shape = level.size, *call.outputs[0].shape
    spread = level.whole(index).view(level.size, *[1] * dim, len(index), *[1] * (x.ndim - dim - 1)).expand(shape)
    return apply(GATHER, (level.whole(x), spread), (dim + 1,))


def _put(level: Level, call: Call, inputs: Sequence[Any]) -> Tensor:
    (x, index, source), (dim, count, how) = inputs, call.attrs
    source = _aligned(level, source, ndim := x.ndim - count + index.ndim)
    if not level.holds(index):
        return apply(call.op, (level.whole(x), index, source), (dim + 1, count, how))
    if isinstance(source, Tensor):
        source = source.view(*[1] * (ndim + 1 - source.ndim), *source.shape).movedim(0, dim)
    chosen = _places_in_whole(level, call.op.name, x, index, dim, count)
    return apply(call.op, (level.whole(x).movedim(0, dim), chosen, source), (dim, count + 1, how)).movedim(dim, 0)


_NAMES: list[tuple[Rule, str]] = [
    (_broadcasting, "contiguous copy_ transfer index_places solve_triangular cdist_by_product"),
    (_broadcasting, "blend_pixels conj complex_mul complex_div complex_function complex_abs"),
    (_masked_fill, "masked_fill masked_fill_"),
    (_leading(), "sum prod mean amax amin any all argmax argmin norm logsumexp cumsum cumprod cummax cummin rank sort"),
    (_leading(), "kthvalue median mode cumprod_grad logcumsumexp max min var std p_norm nansum nanmean glu glu_grad"),
    (_leading(), "prod_grad extreme_grad norm_grad p_norm_grad var_grad std_grad logsumexp_grad"),
    (_leading(), "nansum_grad nanmean_grad over_labels over_labels_grad trapezoid"),
    (_loss, "mse_loss l1_loss huber_loss smooth_l1_loss binary_cross_entropy_with_logits soft_margin_loss"),
    (_loss, "kl_div kl_div_of_logs poisson_nll_loss margin_ranking_loss"),
    (_broadcasting, "nextafter"),
    (_leading(), "softmax log_softmax softmax_grad log_softmax_grad one_hot fft"),
    (_leading(), "householder_product cat cross flip roll repeat pad_grad resample luma"),
    (_leading(), "gather pick_label scatter scatter_ scatter_add_ scatter_reduce last_writes"),
    (_leading("value"), "pad"),
    (_leading("weight"), "nll nll_grad"),
    (_leading("diagonal"), "tril tril_ triu triu_"),
    (_leading("eps weight bias"), "layer_statistics layer_norm layer_norm_grad"),
    (_leading("weight bias"), "quantized_linear quantized_embedding"),
    (_embedding, "embedding"),
    (_merging("weight bias"), "group_norm conv2d conv2d_input_grad conv_transpose2d"),
    (_merging(), "pixel_sum pixel_mean max_pool2d max_pool2d_grad avg_pool2d avg_pool2d_grad"),
    (_merging(), "avg_pool3d avg_pool3d_grad grid_sample grid_sample_input_grad grid_sample_grid_grad"),
    (_product, "matmul mm bmm mv dot"),
    (_linear, "linear"),
    (_stack, "stack"),
    (_overlay, "overlay"),
    (_take, "take take_elements"),
    (_index_select, "index_select"),
    (_put, "index_put index_put_ index_copy index_copy_ index_add index_add_ index_fill index_fill_"),
]
RULES = {name: rule for rule, names in _NAMES for name in names.split()}
