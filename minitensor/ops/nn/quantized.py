"""Weights of 8 or 4 bits. One is an int8 tensor of codes and scales, laid out as `minitensor_kernels.quantized` says.

That tensor is padded, so each op is also told the `features` of the matrix that it stands for: (outputs, depth).
"""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floats_only, same_dtype
from minitensor.ops.tensor.indexing import require_indices
from minitensor.ops.tensor.lookup import check_range
from minitensor_kernels.epilogue import PLAIN, Epilogue
from minitensor_kernels.expression import Buffer, number
from minitensor_kernels.plan import Plan
from minitensor_kernels.quantized import Quantized, add_lookup, stored_shape
from minitensor_kernels.quantizing import add_quantizing

Features = tuple[int, int]

BITS = 8, 4


def is_quantized(weight: object) -> TypeGuard[Tensor]:
    return isinstance(weight, Tensor) and weight._spec.dtype is dtypes.int8 and len(weight._spec.shape) == 5


def bits_of(weight: Tensor) -> int:
    return weight.shape[2] // 2


def check_weight(weight: Spec, features: Features) -> None:
    if weight.dtype is not dtypes.int8 or all(weight.shape != stored_shape(*features, bits) for bits in BITS):
        raise RuntimeError(
            f"a weight of {weight.dtype.name} {list(weight.shape)} is not a quantised matrix of shape {list(features)}"
        )


def _quantized(plan: Plan, weight: Buffer, features: Features) -> Quantized:
    data = plan.dense(weight) if weight.address.is_multiple_of(16) else plan.compute(weight, weight.shape)
    return Quantized(data, *features)


def _infer_quantize(weight: Spec, importance: Spec | None, bits: int) -> Spec:
    floats_only(weight)
    if weight.ndim != 2 or bits not in BITS:
        raise RuntimeError(f"expected a matrix, and 8 or 4 bits; got shape {list(weight.shape)} and {bits}")
    if importance and (importance.shape, importance.dtype) != (weight.shape[1:], dtypes.float32):
        raise RuntimeError(f"expected a float32 importance for each of {weight.shape[1]} inputs")
    return weight.like(stored_shape(weight.shape[0], weight.shape[1], bits), dtypes.int8)


def _quantize(plan: Plan, out: Buffer, weight: Buffer, importance: Buffer | None, bits: int) -> None:
    importance = importance or plan.compute(number(1).to("float32"), [1]).expand(weight.shape[1:])
    add_quantizing(plan, Quantized(out, *weight.shape), weight, importance)


QUANTIZE = Op(
    "quantize",
    "weight importance",
    _infer_quantize,
    _quantize,
    attrs="bits",
    optional="importance",
    cost=lambda outputs, inputs, bits: 500 * inputs[0].numel,
)


def _infer_linear(x: Spec, weight: Spec, bias: Spec | None, features: Features, transposed: bool) -> Spec:
    check_weight(weight, features)
    floats_only(x)
    same_dtype(input=x, bias=bias)
    columns, depth = features[::-1] if transposed else features
    if x.shape[-1:] != (depth,):
        raise RuntimeError(f"an input of shape {list(x.shape)} does not fit a weight of shape {[columns, depth]}")
    if bias and bias.shape != (columns,):
        raise RuntimeError(f"a bias of shape {list(bias.shape)} does not fit a weight of shape {[columns, depth]}")
    return x.like((*x.shape[:-1], columns))


def plan_quantized_linear(
    plan: Plan,
    out: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    features: Features,
    transposed: bool,
    epilogue: Epilogue = PLAIN,
) -> None:
    if not (out.numel and x.numel):
        plan.map({out: epilogue.applied_to(bias or number(0), out.dtype)})
        return
    rows = math.prod(x.shape[:-1])
    out, x = out.reshape(rows, out.shape[-1]), plan.dense(x).reshape(rows, x.shape[-1])
    plan.matmul_quantized(out, x, _quantized(plan, weight, features), bias, epilogue.for_view(out), transposed)


def _input_grad(g: Tensor, weight: Tensor, features: Features, transposed: bool) -> Tensor:
    return apply(QUANTIZED_LINEAR, (g, weight, None), (features, not transposed))


def _cost(outputs: Sequence[Spec], inputs: Sequence[Spec], *attrs: Any) -> int:
    return 2 * outputs[0].numel * inputs[0].shape[-1]


QUANTIZED_LINEAR = Op(
    "quantized_linear",
    "x weight bias",
    _infer_linear,
    plan_quantized_linear,
    {"x": _input_grad, "bias": lambda g: g},
    attrs="features transposed",
    optional="bias",
    cost=_cost,
    amp="lower",
)


def _infer_fused(x: Spec, weight: Spec, bias: Spec | None, residual: Spec | None, *attrs: Any) -> Spec:
    product = _infer_linear(x, weight, bias, *attrs[:2])
    if residual and residual.like() is not product:
        raise RuntimeError(
            f"a residual of shape {list(residual.shape)} does not fit a product of {list(product.shape)}"
        )
    return product


def _fused(plan: Plan, out: Buffer, x: Buffer, weight: Buffer, bias: Any, residual: Any, *attrs: Any) -> None:
    features, transposed, relu = attrs
    epilogue = Epilogue(residual and plan.dense(residual), relu)
    plan_quantized_linear(plan, out, x, weight, bias, features, transposed, epilogue)


# As `linear_fused`, for a Graph.
QUANTIZED_LINEAR_FUSED = Op(
    "quantized_linear_fused",
    "x weight bias residual",
    _infer_fused,
    _fused,
    attrs="features transposed relu",
    optional="bias residual",
    cost=_cost,
)


def _infer_embedding(weight: Spec, index: Spec, features: Features, dtype: dtypes.dtype) -> Spec:
    check_weight(weight, features)
    require_indices(index)
    return weight.like((*index.shape, features[1]), dtype)


def _embedding(plan: Plan, out: Buffer, weight: Buffer, index: Buffer, features: Features, dtype: dtypes.dtype) -> None:
    if index.numel:
        index = plan.compute(index.to("int64"), index.shape)
        check_range(plan, index, features[0])
        add_lookup(plan, out, _quantized(plan, weight, features), index)


def _bad_row(value: int, weight: Spec, index: Spec, features: Features, dtype: dtypes.dtype) -> Exception:
    return IndexError(f"embedding: index {value} is out of bounds for {features[0]} embeddings")


QUANTIZED_EMBEDDING = Op(
    "quantized_embedding",
    "weight index",
    _infer_embedding,
    _embedding,
    attrs="features dtype",
    fault=_bad_row,
    cost=lambda outputs, *rest: 4 * outputs[0].numel,
)


def quantize(weight: Tensor, bits: int, importance: Tensor | None = None) -> Tensor:
    """The codes and scales of a matrix, whose values must be within `quantizing.LIMIT` of zero.

    The search counts each column's squared errors in proportion to its `importance`.
    """
    return apply(QUANTIZE, (weight.detach(), importance), (bits,))


def quantized_linear(input: Tensor, weight: Tensor, bias: Tensor | None, features: Features) -> Tensor:
    """`linear` with a quantised weight, which gets no gradient."""
    return apply(QUANTIZED_LINEAR, (input, weight, bias), (features, False))


def quantized_embedding(input: Tensor, weight: Tensor, features: Features, dtype: dtypes.dtype) -> Tensor:
    """The row of a quantised weight for each index."""
    return apply(QUANTIZED_EMBEDDING, (weight, input), (features, dtype))
