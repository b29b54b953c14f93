"""What all pointwise ops share: broadcasting, promotion, and one kernel skeleton."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.dtypes import dtype
from minitensor.base.op import Op, Order
from minitensor.base.spec import NUMBER_SPECS, Spec, broadcast, make_spec, result_dtype
from minitensor.core.tensor import Tensor, require_tensor
from minitensor_kernels import expression, layout
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan

Number = bool | int | float
Operand = Tensor | Number

_REALS = frozenset((bool, int, float))


def as_number(op: str, value: Any) -> Number:
    if type(value) in _REALS:
        return value
    value = value.item() if isinstance(value, Tensor | np.generic) else value
    if not isinstance(value, int | float):
        raise TypeError(f"{op}: expected a number, not {type(value).__name__}")
    return value


def as_complex_number(op: str, value: Any) -> Any:
    """As `as_number`, for an op that takes complex ones too."""
    if type(value) in _REALS:
        return value
    value = value.item() if isinstance(value, Tensor | np.generic) else value
    return value if isinstance(value, complex) else as_number(op, value)


def spec_of(op: str, value: Any) -> Spec:
    """The spec of a tensor or of a number, as promotion sees it."""
    spec = NUMBER_SPECS.get(type(value.item() if isinstance(value, np.generic) else value))
    return spec or require_tensor(op, value, "an operand that is no number")


def widen(x: Tensor) -> Tensor:
    """A half-precision tensor as float32, so that a chain of ops neither overflows nor rounds on the way."""
    kind = dtypes.widened(x._spec.dtype)
    return x if kind is x._spec.dtype else x.to(kind)


def floating(*specs: Spec) -> dtype:
    """Integers and bools are computed in the default dtype."""
    promoted = result_dtype(*specs)
    return promoted if promoted.is_differentiable else dtypes.default


def numeric(*specs: Spec) -> dtype:
    if (promoted := result_dtype(*specs)) is dtypes.bool_:
        raise RuntimeError("not defined for bool; use the logical operators, or convert to an integer dtype")
    return promoted


def integral(*specs: Spec) -> dtype:
    if (promoted := result_dtype(*specs)).is_floating_point:
        raise RuntimeError(f"needs integers or bools, not {promoted.name}")
    return promoted


def floats_only(*specs: Spec) -> dtype:
    if not (promoted := result_dtype(*specs)).is_floating_point:
        raise RuntimeError(f"needs a floating-point tensor, not {promoted.name}")
    return promoted


def floating_input(op: str, x: Tensor, name: str = "input") -> Spec:
    """The spec of an argument that must be a floating-point tensor."""
    if not (spec := require_tensor(op, x, name)).dtype.is_floating_point:
        raise RuntimeError(f"{op}: needs a floating-point tensor, not {spec.dtype.name}")
    return spec


def same_dtype(**named: Spec | None) -> dtype:
    """The dtype of tensors that an op does not promote."""
    given = {name: spec.dtype for name, spec in named.items() if spec}
    if len(set(given.values())) > 1:
        listed = ", ".join(f"{name} is {kind.name}" for name, kind in given.items())
        raise RuntimeError(f"the dtypes must be the same, but {listed}")
    return next(iter(given.values()))


def _agreed_order(shape: tuple[int, ...], specs: tuple[Spec, ...]) -> list[int]:
    """The dimensions from the outermost in memory. For each pair, the first input that varies along both decides."""
    inputs = [layout.broadcast_strides(spec.shape, spec.strides, shape) for spec in specs]
    order = list(range(len(shape)))
    for place in reversed(range(len(shape))):
        moving = place
        for later in range(place + 1, len(shape)):
            pairs = ((strides[order[moving]], strides[order[later]]) for strides in inputs)
            ours, theirs = next((pair for pair in pairs if all(pair) and pair[0] != pair[1]), (0, 0))
            if ours > theirs:
                break
            if ours < theirs:
                order[moving], order[later], moving = order[later], order[moving], later
    return order


def result_spec(dtype: dtype, *specs: Spec) -> Spec:
    """The broadcast shape, without gaps, and lying in memory in the order of the inputs."""
    shape = broadcast(*specs)
    device, *_ = [spec.device for spec in specs if spec.device is not CPU] or [CPU]  # numbers and 0-dim tensors follow
    if all(spec.is_contiguous for spec in specs):
        return make_spec(shape, dtype, device)
    return make_spec(shape, dtype, device, layout.dense_strides(shape, _agreed_order(shape, specs)))


def pointwise(
    name: str,
    inputs: str,
    grad: Mapping[str, Callable[..., Any]] | None = None,
    *,
    formula: Callable[..., Expr] | None = None,
    compute: Callable[..., dtype] = result_dtype,
    result: dtype | None = None,
    **fields: Any,
) -> Op:
    """The record of an op that applies `formula` to its inputs, or else the scalar function of its own name.

    The inputs are read in the dtype that `compute` picks, which is also the result's unless `result` is given.
    """

    def infer(*specs: Spec | None) -> Spec:
        given = [spec for spec in specs if spec]
        computed = compute(*given)
        return result_spec(result or computed, *given)

    def kernel(plan: Plan, out: Buffer, *operands: Expr) -> None:
        plan.map({out: formula(*operands) if formula else expression.call(name, *operands)})

    fields |= {"numbers": inputs, "ends_in_map": True, "takes_expressions": inputs}
    return Op(name, inputs, infer, kernel, grad or {}, order=Order.KEEP, compute=compute, **fields)
