"""What the functions of linear algebra share: checks, the working precision, and gradients that are known as formulas.

A decomposition is found in float64. Where that takes several ops, they keep no history, and an op that only copies the
result links it to the input.
"""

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
from minitensor.ops.tensor.joining import cat
from minitensor.vm.runtime import executor_for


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


def linking_factors(name: str, gradient: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
    """A function `(a, *factors)` that gives the factors a history. `gradient` gets their gradients, and then them.

    Only one output of an op has a gradient, so they pass through it side by side.
    """

    def apart(packed: Tensor, shapes: tuple[tuple[int, ...], ...]) -> list[Tensor]:
        parts = packed.split([math.prod(shape) for shape in shapes])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    op = linking(
        f"link_{name}", "a", {"a": lambda g, out, shapes: gradient(*apart(g, shapes), *apart(out, shapes))}, "shapes"
    )

    def link(a: Tensor, *factors: Tensor) -> Sequence[Tensor]:
        if not is_recorded(a):
            return factors
        shapes = tuple(x._spec.shape for x in factors)
        return [x.clone() for x in apart(apply(op, (cat([x.flatten() for x in factors]), a), (shapes,)), shapes)]

    return link
