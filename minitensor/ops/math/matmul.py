"""Matrix products."""

import math
from collections.abc import Sequence
from dataclasses import replace

from minitensor.base import dtypes
from minitensor.base.dtypes import dtype
from minitensor.base.op import Amp, Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.destinations import into
from minitensor.ops.common.pointwise import same_dtype
from minitensor.ops.tensor.views import view_strides
from minitensor_kernels import layout
from minitensor_kernels.dtypes import is_float
from minitensor_kernels.epilogue import PLAIN, Epilogue
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan


def _product_dtype(**named: Spec | None) -> dtype:
    if (kind := same_dtype(**named)) is dtypes.bool_:
        raise RuntimeError("not defined for bool")
    return kind


def _as_one_matrix(plan: Plan, x: Buffer) -> Buffer:
    """Its rows may have gaps between them."""
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    strides = view_strides(x, shape) if x.numel and x.strides[-1] == 1 else None
    return x.restride(shape, strides) if strides and strides[0] >= shape[1] else plan.dense(x).reshape(*shape)


def _multiply(
    plan: Plan, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None = None, epilogue: Epilogue = PLAIN
) -> None:
    """A stack of matrices times one matrix is a single, taller product."""
    if len(b.shape) == 2 < len(a.shape):
        out, a = _as_one_matrix(plan, out), _as_one_matrix(plan, a)
    epilogue = epilogue.for_view(out)
    if is_float(out.dtype) or out.dtype == "int64":
        plan.matmul(out, a, b, bias, epilogue)
    else:  # narrow integers wrap the same way when they are multiplied wide
        wide = plan.temporary("int64", out.shape)
        a, b = (plan.compute(x.to("int64"), x.shape) for x in (a, b))
        plan.matmul(wide, a, b, bias and plan.compute(bias.to("int64"), bias.shape))
        plan.map({out: epilogue.applied_to(wide, out.dtype)})


def _infer_matmul(a: Spec, b: Spec) -> Spec:
    kind, shapes = _product_dtype(input=a, other=b), f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied"
    if not a.ndim or not b.ndim:
        raise RuntimeError(f"{shapes}: each needs at least one dimension")
    if a.shape[-1] != (depth := b.shape[-2 if b.ndim > 1 else 0]):
        raise RuntimeError(f"{shapes}: the inner sizes {a.shape[-1]} and {depth} differ")
    try:
        batch = layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError as reason:
        raise RuntimeError(f"{shapes}: the batch {reason}") from None
    return a.like((*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.ndim > 1)), kind)


def _matmul(plan: Plan, out: Buffer, a: Buffer, b: Buffer) -> None:
    if len(b.shape) == 1:
        out, b = out.unsqueeze(len(out.shape)), b.unsqueeze(1)
    if len(a.shape) == 1:
        out, a = out.unsqueeze(len(out.shape) - 1), a.unsqueeze(0)
    _multiply(plan, out, a, b)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _as_matrices(g: Tensor, specs: Sequence[Spec]) -> Tensor:
    """The gradient with the dimensions that vector operands lost."""
    g = g.unsqueeze(-1) if specs[1].ndim == 1 else g
    return g.unsqueeze(-2) if specs[0].ndim == 1 else g


def _left_grad(g: Tensor, b: Tensor, specs: Sequence[Spec]) -> Tensor:
    if not g.ndim:
        return g * b
    return _as_matrices(g, specs) @ (b.unsqueeze(0) if b.ndim == 1 else b.mT)


def _right_grad(g: Tensor, a: Tensor, specs: Sequence[Spec]) -> Tensor:
    if not g.ndim:
        return g * a
    g, a = _as_matrices(g, specs), a.unsqueeze(0) if a.ndim == 1 else a
    if specs[1].ndim > 2:
        return a.mT @ g
    product = _rows(a).mT @ _rows(g)
    return product.squeeze(1) if specs[1].ndim == 1 else product


def _product_cost(outputs: Sequence[Spec], inputs: Sequence[Spec]) -> int:
    return 2 * outputs[0].numel * inputs[0].shape[-1]


MATMUL = Op(
    "matmul", "a b", _infer_matmul, _matmul, {"a": _left_grad, "b": _right_grad}, cost=_product_cost, amp="lower"
)


# For matrices in half precision, or equal batches of them, whose product has more to come before it is rounded.
UNROUNDED_MATMUL = Op(
    "unrounded_matmul",
    "a b",
    lambda a, b: _infer_matmul(a, b).like(dtype=dtypes.float32),
    lambda plan, out, a, b: plan.matmul_unrounded(out, a, b),
    {"a": lambda g, b: g.to(b.dtype) @ b.mT, "b": lambda g, a: a.mT @ g.to(a.dtype)},
    cost=_product_cost,
)


def _of_rank(name: str, ndim: int, amp: Amp) -> Op:
    def infer(a: Spec, b: Spec) -> Spec:
        if a.ndim != ndim or b.ndim != ndim or a.shape[:-2] + a.shape[-1:] != b.shape[: max(ndim - 1, 1)]:
            raise RuntimeError(
                f"expected two {ndim}-d tensors with equal {'batches and ' * (ndim > 2)}inner sizes, "
                f"got shapes {list(a.shape)} and {list(b.shape)}"
            )
        if a.dtype is not b.dtype or a.dtype is dtypes.bool_:
            raise RuntimeError(f"expected numbers of one dtype, got {a.dtype.name} and {b.dtype.name}")
        return _infer_matmul(a, b)

    return replace(MATMUL, name=name, infer=infer, amp=amp)


DOT, MM, BMM = _of_rank("dot", 1, "widest"), _of_rank("mm", 2, "lower"), _of_rank("bmm", 3, "lower")


def _infer_linear(x: Spec, weight: Spec, bias: Spec | None) -> Spec:
    kind = _product_dtype(input=x, weight=weight, bias=bias)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise RuntimeError(
            f"an input of shape {list(x.shape)} does not fit a weight of shape {list(weight.shape)}; "
            "expected [..., in_features] and [out_features, in_features]"
        )
    if bias and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"a bias of shape {list(bias.shape)} does not fit a weight of shape {list(weight.shape)}")
    return x.like((*x.shape[:-1], weight.shape[0]), kind)


def plan_linear(
    plan: Plan, out: Buffer, x: Buffer, weight: Buffer, bias: Buffer | None, epilogue: Epilogue = PLAIN
) -> None:
    if len(x.shape) == 1:
        out, x = out.unsqueeze(0), x.unsqueeze(0)
    _multiply(plan, out, x, weight.permute(1, 0), bias, epilogue)


LINEAR = Op(
    "linear",
    "x weight bias",
    _infer_linear,
    plan_linear,
    {
        "x": lambda g, weight: matmul(g, weight),
        "weight": lambda g, x: matmul(_rows(g).mT, _rows(x)),
        "bias": lambda g: g,
    },
    optional="bias",
    cost=_product_cost,
    amp="lower",
)


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The matrix product over the last two dimensions. The others broadcast, and either side may be a vector."""
    return apply(MATMUL, (input, other)) if out is None else into(out, matmul, input, other)


def dot(input: Tensor, tensor: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`matmul` for two vectors."""
    return apply(DOT, (input, tensor)) if out is None else into(out, dot, input, tensor)


def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`matmul` for two matrices."""
    return apply(MM, (input, mat2)) if out is None else into(out, mm, input, mat2)


def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`matmul` for two batches of matrices."""
    return apply(BMM, (input, mat2)) if out is None else into(out, bmm, input, mat2)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`. A vector of weights gives no dimension of outputs."""
    if isinstance(weight, Tensor) and len(weight._spec.shape) == 1:
        return linear(input, weight[None], bias if bias is None else bias.flatten()).squeeze(-1)
    return apply(LINEAR, (input, weight, bias))
