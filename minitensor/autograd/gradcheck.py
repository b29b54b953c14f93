"""Checks gradients against central differences."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.autograd.engine import grad
from minitensor.base import dtypes
from minitensor.core.generator import Generator
from minitensor.core.grad_mode import enable_grad
from minitensor.core.tensor import Tensor
from minitensor.ops import draws
from minitensor.ops.complex.pairs import view_as_real
from minitensor.ops.math import comparison
from minitensor.ops.tensor import creation, joining


class GradcheckError(RuntimeError):
    """A computed gradient differs from the numerical one."""


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _as_real(x: Tensor) -> Tensor:
    """The two parts of a complex number count as two variables, or as two outputs."""
    return view_as_real(x) if x.dtype.is_complex else x


def _float_outputs(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    return [_as_real(x) for x in _as_tuple(function(*inputs)) if isinstance(x, Tensor) and x.dtype.is_differentiable]


def _variables(inputs: Sequence[Any]) -> list[Tensor]:
    return [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return joining.cat([_as_real(x.detach()).double().flatten() for x in tensors])


def _numerical(function: Callable[..., Any], inputs: Sequence[Any], variable: Tensor, eps: float) -> list[Tensor]:
    """For each element of a variable, the derivative of all outputs. It is nudged in place, as a module may hold it."""
    data, columns = _as_real(variable.detach()), []
    for index in itertools.product(*map(range, data.shape)):
        value, sides = data[index].item(), []
        try:
            for nudge in (eps, -eps):
                data[index] = value + nudge
                sides.append(_flat(_float_outputs(function, inputs)))
        finally:
            data[index] = value
        columns.append((sides[0] - sides[1]) / (2 * eps))
    return columns


def _analytical(outputs: Sequence[Tensor], variables: Sequence[Tensor]) -> list[Tensor]:
    """For each element of the outputs, its gradient for all variables."""
    rows = []
    for output in outputs:
        for index in itertools.product(*map(range, output.shape)):
            if output.requires_grad:
                seed = creation.zeros_like(output)
                seed[index] = 1
                rows.append(_flat(grad(output, variables, seed, retain_graph=True, materialize_grads=True)))
            else:
                rows.append(_flat([creation.zeros_like(x) for x in variables]))
    return rows


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Whether the whole Jacobian of `func`, for the inputs that require grad, matches finite differences."""
    inputs = _as_tuple(inputs)
    variables = _variables(inputs)
    if not variables:
        raise ValueError("gradcheck: at least one input must require grad")
    if any(x.dtype.to_real() is not dtypes.float64 for x in variables):
        warnings.warn("gradcheck: an input is not float64, so rounding will probably fail the check", stacklevel=3)
    rows = _analytical(_float_outputs(func, inputs), variables)
    columns = [column for x in variables for column in _numerical(func, inputs, x, eps)] if rows else []
    if not columns:
        return True
    computed, expected = joining.stack(rows), joining.stack(columns, 1)
    wrong = ~comparison.isclose(computed, expected, rtol, atol)
    if wrong.any() and raise_exception:
        row, column = divmod(wrong.flatten().argmax().item(), len(columns))
        raise GradcheckError(
            f"Jacobian mismatch at output element {row} and input element {column}, counting through all tensors: "
            f"backward gives {computed[row, column]}, and finite differences give {expected[row, column]}"
        )
    return not wrong.any()


@enable_grad()
def gradgradcheck(func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any) -> bool:
    """`gradcheck` for the gradient of `func`, with `grad_outputs` or random ones."""
    inputs = _as_tuple(inputs)

    def differentiable_outputs(arguments: Sequence[Any]) -> list[Tensor]:
        return [x for x in _float_outputs(func, arguments) if x.requires_grad]

    if grad_outputs is None:
        generator = Generator()
        grad_outputs = [
            draws.randn_like(x, generator=generator, requires_grad=True) for x in differentiable_outputs(inputs)
        ]

    def gradients(*arguments: Any) -> tuple[Any, ...]:
        given, seeds = arguments[: len(inputs)], [*map(_as_real, arguments[len(inputs) :])]
        return grad(differentiable_outputs(given), _variables(given), seeds, create_graph=True, allow_unused=True)

    return gradcheck(gradients, (*inputs, *_as_tuple(grad_outputs)), **options)
