"""What the functions of linear algebra share: checks, the working precision, and gradients that are known as formulas.

A decomposition is found in float64 with no history. An op that only copies the result then links it to the input.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.guards import guard
from minitensor.ops.common.pointwise import floating_input, same_dtype
from minitensor.ops.math.comparison import where
from minitensor.ops.tensor.creation import eye
from minitensor.ops.tensor.joining import cat
from minitensor.vm.runtime import executor_for
from minitensor_kernels.expression import Buffer

PANEL = 32  # columns that are factored one by one, before a product brings the rest up to date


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


def dtype_for(x: Tensor) -> dtypes.dtype:
    """That of the results for an argument. Under autocast, half precision counts as float32."""
    return dtypes.widened(x.dtype) if mode.is_autocasting(x.device.type) else x.dtype


def require_same_dtype(op: str, **named: Tensor) -> None:
    specs = {name: floating_input(op, x, name).like(dtype=dtype_for(x)) for name, x in named.items()}
    try:
        same_dtype(**specs)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None


def requiring(name: str, rule: str) -> Callable[[str, Tensor, Tensor], Tensor]:
    """A function `(op, matrices, faults)` that gives the matrices back, or raises unless each one's fault is 0."""
    check = guard(name, lambda fault: fault.eq(0), LinAlgError, rule)
    # A Graph would drop a check that nothing depends on.
    return lambda op, matrices, faults: matrices - apply(check, (faults,), (op,))[..., None, None]


def first_of(faulty: Tensor) -> Tensor:
    """LAPACK's `info`: the first place along the last dimension that is faulty, counted from 1, or 0 for none."""
    return where(faulty.any(-1), (faulty.cumsum(-1) == 0).sum(-1) + 1, 0).int()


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


def block(x: Buffer, rows: slice | int = slice(None), columns: slice | int = slice(None)) -> Buffer:
    """`x[..., rows, columns]`, in which an integer keeps its dimension."""
    for dim, index in ((-2, rows), (-1, columns)):
        chosen = range(index, index + 1) if isinstance(index, int) else range(x.shape[dim])[index]
        x = x.slice(dim, chosen.start, len(chosen), chosen.step)
    return x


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

    op = linking(name, "a", {"a": lambda g, out, shapes: gradient(*apart(g, shapes), *apart(out, shapes))}, "shapes")

    def link(a: Tensor, *factors: Tensor) -> Sequence[Tensor]:
        if not (a.requires_grad and mode.current().grad_enabled):
            return factors
        shapes = tuple(x._spec.shape for x in factors)
        return [x.clone() for x in apart(apply(op, (cat([x.flatten() for x in factors]), a), (shapes,)), shapes)]

    return link
