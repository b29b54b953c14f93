"""Makes the public functions that differ only in their op, and the in-place forms of composed ones."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.core.views import edge_of
from minitensor.ops.common.destinations import into, without_autocast
from minitensor.ops.common.pointwise import Operand

Parameters = ParamSpec("Parameters")
Function = TypeVar("Function", bound=Callable[..., Any])


def _named(function: Function, name: str, doc: str | None, owner: str = "Tensor") -> Function:
    """A pickle finds it in its owner, which is `Tensor` for those that are also methods."""
    function.__module__, function.__qualname__, function.__name__ = "minitensor", f"{owner}.{name}", name
    function.__doc__ = doc or f"`{name[:-1]}`, written into its first argument."
    return function


def unary(op: Op, doc: str | None = None, owner: str = "Tensor") -> Callable[[Tensor], Tensor]:
    """The public function of an op of one input. An in-place op needs no `doc`."""

    def function(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        return apply(op, (input,)) if out is None else into(out, function, input)

    return _named(function, op.name, doc, owner)


def binary(op: Op, doc: str | None = None, owner: str = "Tensor") -> Callable[[Operand, Operand], Tensor]:
    """The public function of an op of two inputs. An in-place op needs no `doc`."""

    def function(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
        return apply(op, (input, other)) if out is None else into(out, function, input, other)

    return _named(function, op.name, doc, owner)


def unary_forms(op: Op, doc: str) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    return unary(op, doc), unary(op.in_place())


def binary_forms(op: Op, doc: str) -> tuple[Callable[[Operand, Operand], Tensor], Callable[[Tensor, Operand], Tensor]]:
    return binary(op, doc), binary(op.in_place())


def overwriting(
    function: Callable[Concatenate[Tensor, Parameters], Tensor], name: str = ""
) -> Callable[Concatenate[Tensor, Parameters], Tensor]:
    """The in-place form of a function that has no in-place op: it copies the result over the first argument."""
    name = name or f"{function.__name__}_"

    @functools.wraps(function)
    def write(input: Tensor, /, *args: Parameters.args, **keywords: Parameters.kwargs) -> Tensor:
        target = require_tensor(name, input)
        source = input
        for x in (input, *args, *keywords.values()):
            if isinstance(x, Tensor) and edge_of(x) and mode.current().grad_enabled:
                source = input.clone()  # backward may want the old values
                break
        result = without_autocast(function, source, *args, **keywords)
        if result._spec.shape != target.shape or not dtypes.can_cast(result._spec.dtype, target.dtype):
            raise RuntimeError(f"{name}: a result of {result._spec} cannot be stored in {target}")
        return input.copy_(result)

    return _named(write, name, None)


def cast_as_for(op: Op, *inputs: Tensor) -> list[Tensor]:
    """The inputs as autocast would hand them to `op`, for a composed function of the same class."""
    autocast = mode.current().autocast
    return list(autocast(op, inputs) if autocast else inputs)
