"""Calls on complex tensors have no kernels. Each is lowered, by its op's rule, to real ops on pairs of floats.

No such call is ever prepared, so `apply` looks here only when its cache misses, and real calls pay nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from minitensor.base.dtypes import complex32, complex64, complex128, dtype
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.vm.preparing import check_as_real

Rule = TypeVar("Rule", bound=Callable[..., Any])

_rules: dict[str, Callable[..., Any]] = {}
_COMPLEX = complex32, complex64, complex128


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Make a function the rule of the ops with these names. It is called as `rule(op, *inputs, *attrs)`."""

    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(names, rule))
        return rule

    return register


def is_needed(specs: Sequence[Spec | None], attrs: tuple[Any, ...]) -> bool:
    """Whether a call reads or makes complex numbers."""
    kinds = {x.dtype if type(x) is Spec else x for x in (*specs, *attrs) if type(x) in (Spec, dtype)}
    return not kinds.isdisjoint(_COMPLEX)


def lowered(op: Op, inputs: Sequence[Any], specs: Sequence[Spec | None], attrs: tuple[Any, ...]) -> Any:
    if op.name not in _rules:
        raise NotImplementedError(f"{op.name}: not implemented for complex numbers; view_as_real() gives their parts")
    check_as_real(op, tuple(specs), attrs)
    return _rules[op.name](op, *inputs, *attrs)
