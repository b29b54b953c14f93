"""What a plan assumes of a call's arguments."""

from __future__ import annotations

import enum
import types
from typing import Any, NamedTuple

import numpy as np

from minitensor.amp.casting import Caster
from minitensor.base import devices, mode
from minitensor.base.devices import device
from minitensor.base.dtypes import dtype, get_default_dtype
from minitensor.base.nesting import children
from minitensor.base.spec import Spec
from minitensor.core.tensor import Tensor
from minitensor.core.views import edge_of
from minitensor.module.module import Module

# What cannot change without becoming another object, or is watched by the guard.
PLAIN = (
    type(None),
    bool,
    int,
    float,
    str,
    bytes,
    dtype,
    device,
    enum.Enum,
    np.number,
    np.bool_,
    type,
    types.EllipsisType,
)
_KNOWN_BY_IDENTITY = (Module, types.FunctionType, types.BuiltinFunctionType)


class Signature(NamedTuple):
    specs: tuple[Spec, ...]  # of the tensors, with their strides only where the Graph writes to them
    rest: tuple[Any, ...]  # the nesting, the other values, which tensors require grad, autocast and the defaults


def _describe(value: Any, tensors: list[Tensor], depth: int = 0) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", edge_of(value) is not None
    if (items := children(value, depth)) is not None:
        return type(value).__name__, *[(repr(key), _describe(item, tensors, depth + 1)) for key, item in items]
    if not isinstance(value, (*PLAIN, *_KNOWN_BY_IDENTITY)):
        raise TypeError(
            f"a Graph cannot tell when an argument of type {type(value).__name__} changes; pass tensors, "
            "numbers and strings, in tuples, lists, dicts or dataclasses"
        )
    return type(value).__name__, value.hex() if isinstance(value, float) else value


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Signature, list[Tensor]]:
    tensors: list[Tensor] = []
    nesting, caster = _describe((args, kwargs), tensors), mode.current().autocast
    casts = [(name, kind) for name, (on, kind) in caster.settings.items() if on] if isinstance(caster, Caster) else []
    specs = tuple([x._spec.like() for x in tensors])
    defaults = get_default_dtype(), *filter(None, [devices.default()])
    return Signature(specs, (nesting, tuple(casts), *defaults)), tensors
