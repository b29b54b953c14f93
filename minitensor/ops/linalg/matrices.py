"""What the functions of linear algebra share: checks, the working precision, and gradients that are known as formulas.

A decomposition is found in float64. Where that takes several ops, they keep no history, and an op that only copies the
result links it to the input.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floating_input, same_dtype
from minitensor.ops.tensor.creation import eye
from minitensor.vm.runtime import executor_for
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan

Shapes = tuple[tuple[int, ...], ...]


class LinAlgError(RuntimeError):
    """A matrix is singular, or not positive definite, where it has to be."""


def require_matrices(op: str, x: Tensor, name: str = "A", *, square: bool = False) -> Spec:
    spec = floating_input(op, x, name)
    if spec.ndim < 2 or (square and spec.shape[-1] != spec.shape[-2]):
        raise RuntimeError(f"{op}: {name} must be {'square ' * square}matrices, not of shape {list(spec.shape)}")
    return spec


def working(op: str, x: Tensor, name: str = "A", *, square: bool = False) -> Tensor:
    """A matrix argument in float64, which autocast leaves alone."""
    require_matrices(op, x, name, square=square)
    return x.to(dtypes.float64)


def widened(op: str, x: Tensor, name: str = "A", *, square: bool = False) -> Tensor:
    """A matrix argument in at least float32, which is what its gradient is found in."""
    dtype = dtypes.widened(require_matrices(op, x, name, square=square).dtype)
    return x.to(dtype)


def is_recorded(x: Tensor) -> bool:
    return x.requires_grad and mode.current().grad_enabled


def dtype_for(x: Tensor) -> dtypes.dtype:
    """That of the results for an argument. Under autocast, half precision counts as float32."""
    return dtypes.widened(x.dtype) if mode.is_autocasting(x.device.type) else x.dtype


def require_same_dtype(op: str, **named: Tensor) -> None:
    specs = {name: floating_input(op, x, name).like(dtype=dtype_for(x)) for name, x in named.items()}
    try:
        same_dtype(**specs)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None


def refusal(rule: str) -> Callable[..., Exception]:
    """The `fault` of an op whose last attribute names the function that asks."""
    return lambda value, *rest: LinAlgError(f"{rest[-1]}: {rule.format(value)}")


def can_read(x: Tensor) -> bool:
    """Whether an iteration can look at values to stop early. If not, it runs on through steps that change nothing."""
    return executor_for(x.device).has_values and mode.current().batch is None


def identity(like: Tensor, rows: int, columns: int | None = None) -> Tensor:
    """With the batch, the dtype and the device of `like`."""
    return eye(rows, columns, dtype=like.dtype, device=like.device).expand(*like.shape[:-2], -1, -1)


def diagonals(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def mirrored(x: Tensor) -> Tensor:
    """The symmetric matrices that have these lower triangles."""
    return x.tril() + x.tril(-1).mT


def linking(name: str, inputs: str, grad: Mapping[str, Callable[..., Any]], attrs: str = "") -> Op:
    """The record of an op that copies its first input, a result that was computed from the others with no history."""
    return Op(
        name,
        f"result {inputs}",
        lambda result, *_: result.like(),
        lambda plan, out, result, *_: plan.map({out: result}),
        grad,
        attrs=attrs,
    )


def _slots(packed: Buffer, shapes: Shapes) -> list[Buffer]:
    starts = itertools.accumulate(map(math.prod, shapes), initial=0)
    return [packed.slice(0, at, math.prod(shape)).reshape(*shape) for at, shape in zip(starts, shapes, strict=False)]


def _pack(plan: Plan, out: Buffer, *factors: Any) -> None:
    plan.map_each([{slot: x} for slot, x in zip(_slots(out, factors[-1]), factors[:-1], strict=False)])


def _embed(plan: Plan, out: Buffer, x: Buffer, shapes: Shapes, which: int) -> None:
    plan.map_each([{slot: x if at == which else 0} for at, slot in enumerate(_slots(out, shapes))])


def _infer_packed(x: Spec, shapes: Shapes, *_: object) -> Spec:
    return x.like((sum(map(math.prod, shapes)),))


# A copy of one of the factors that lie side by side, and one factor among zeros. Each is the other's gradient.
TAKE_FACTOR: Op = Op(
    "take_factor",
    "packed",
    lambda packed, shapes, which: packed.like(shapes[which]),
    lambda plan, out, packed, shapes, which: plan.map({out: _slots(plan.dense(packed), shapes)[which]}),
    {"packed": lambda g, shapes, which: apply(EMBED_FACTOR, (g,), (shapes, which))},
    attrs="shapes which",
)
EMBED_FACTOR: Op = Op(
    "embed_factor",
    "x",
    _infer_packed,
    _embed,
    {"x": lambda g, shapes, which: apply(TAKE_FACTOR, (g,), (shapes, which))},
    attrs="shapes which",
)


def _apart(packed: Tensor, shapes: Shapes) -> list[Tensor]:
    return [apply(TAKE_FACTOR, (packed,), (shapes, which)) for which in range(len(shapes))]


def linking_factors(name: str, factors: str, gradient: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
    """A function `(a, *factors)` that gives the factors a history. `gradient` gets their gradients, and then them.

    Only one output of an op has a gradient, so they pass through it side by side.
    """
    op = Op(
        f"link_{name}",
        f"{factors} a",
        lambda first, *rest: _infer_packed(first, rest[-1]),
        _pack,
        {"a": lambda g, out, shapes: gradient(*_apart(g, shapes), *_apart(out, shapes))},
        attrs="shapes",
    )

    def link(a: Tensor, *factors: Tensor) -> Sequence[Tensor]:
        if not is_recorded(a):
            return factors
        shapes = tuple([x._spec.shape for x in factors])
        return _apart(apply(op, (*factors, a), (shapes,)), shapes)

    return link
