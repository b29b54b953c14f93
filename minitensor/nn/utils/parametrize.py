"""Making a module's tensor a function of others, which are the ones that are learned and saved."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, SupportsIndex

from minitensor.core.grad_mode import no_grad
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn.modules.collections import ModuleDict
from minitensor.nn.modules.container import ModuleList

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "type_before_parametrizations",
]

_cache: ContextVar[dict[ParametrizationList, Tensor] | None] = ContextVar("minitensor.parametrized", default=None)


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Within the block, each parametrized tensor is computed only the first time that it is read."""
    token = _cache.set({} if (outer := _cache.get()) is None else outer)
    try:
        yield
    finally:
        _cache.reset(token)


def _keep(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _require_like(what: str, result: object, wanted: Tensor) -> None:
    if not isinstance(result, Tensor):
        raise ValueError(f"{what} must return a tensor, not {type(result).__name__}")
    if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
        raise ValueError(f"{what} turns a {wanted._spec} tensor into a {result._spec} one; that takes unsafe=True")


def _inverted(parametrization: Module, value: Any) -> Any:
    """One with no `right_inverse` counts as the identity."""
    with contextlib.suppress(NotImplementedError):
        return parametrization.right_inverse(value) if hasattr(parametrization, "right_inverse") else value
    return value


class ParametrizationList(ModuleList):
    """One tensor's parametrizations in order, and their input: `original`, or else `original0`, `original1`, ..."""

    @no_grad()
    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("ParametrizationList: needs at least one module")
        super().__init__(modules)
        before = original.detach()
        start: Any = functools.reduce(lambda value, x: _inverted(x, value), reversed(modules), original)
        parts = start if isinstance(start, Sequence) else [start]
        if not all(isinstance(part, Tensor) for part in parts):
            raise ValueError(f"right_inverse must return a tensor or a sequence of them, not {start!r}")
        self.unsafe, self.is_tensor, self.ntensors = unsafe, isinstance(start, Tensor), len(parts)
        if self.is_tensor and start.dtype is not original.dtype:
            raise ValueError(f"right_inverse must keep the dtype {original.dtype.name}, but gave {start.dtype.name}")
        if not unsafe:
            _require_like("a parametrization", self._computed_from(parts), before)
        if not self.is_tensor:
            kind = Parameter if isinstance(original, Parameter) else Tensor.detach
            for place, part in enumerate(parts):
                _keep(self, f"original{place}", kind(part).requires_grad_(original.requires_grad))
            return
        if start is not original:
            original.data = start  # it stays the same object, so an optimizer that has it goes on
        _keep(self, "original", original)

    def _originals(self) -> list[Tensor]:
        return [self.original] if self.is_tensor else [getattr(self, f"original{n}") for n in range(self.ntensors)]

    def _computed_from(self, originals: Sequence[Tensor]) -> Any:
        first, *later = self
        return functools.reduce(lambda value, x: x(value), later, first(*originals))

    def forward(self) -> Tensor:
        return self._computed_from(self._originals())

    @no_grad()
    def right_inverse(self, value: Any) -> None:
        """Set the originals so that the parametrized tensor becomes `value`."""
        for parametrization in reversed(self):
            if not hasattr(parametrization, "right_inverse"):
                raise RuntimeError(f"cannot assign through {type(parametrization).__name__}: it has no right_inverse")
            value = parametrization.right_inverse(value)
        originals, parts = self._originals(), value if isinstance(value, Sequence) else [value]
        wanted, given = ([getattr(x, "dtype", type(x)) for x in tensors] for tensors in (originals, parts))
        if given != wanted:
            raise ValueError(f"right_inverse must return tensors of the dtypes {wanted}, not {given}")
        for original, part in zip(originals, parts, strict=True):
            original.data = part


def _lists_of(module: Module) -> Any:
    lists = vars(module).get("_modules", {}).get("parametrizations")
    return lists if isinstance(lists, ModuleDict) else {}


def _blank(base: type) -> Module:
    """Pickles refer to this, so it keeps its place and name."""
    return object.__new__(_parametrized(base))


@functools.cache
def _parametrized(base: Any) -> type[Module]:
    """The class that a module has while it is parametrized, so that all others look up their members at full speed."""

    class Parametrized(base):
        _before_parametrizations = base

        def __getattr__(self, name: str) -> Any:
            if name not in (lists := _lists_of(self)):
                return super().__getattr__(name)
            steps, cache = lists[name], _cache.get()
            if cache is not None and steps not in cache:
                cache[steps] = steps()
            return steps() if cache is None else cache[steps]

        def __setattr__(self, name: str, value: Any) -> None:
            if name in (lists := _lists_of(self)) and not isinstance(value, Parameter):
                lists[name].right_inverse(value)
            else:
                super().__setattr__(name, value)

        def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
            return _blank, (base,), *super().__reduce_ex__(2)[2:]

    Parametrized.__name__ = Parametrized.__qualname__ = f"Parametrized{base.__name__}"
    return Parametrized


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether a module has a parametrized tensor of this name, or of any."""
    return len(_lists_of(module)) > 0 if tensor_name is None else tensor_name in _lists_of(module)


def type_before_parametrizations(module: Module) -> type:
    """The class that a module was made with."""
    return vars(type(module)).get("_before_parametrizations", type(module))


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Module:
    """Make a parameter or a buffer the result of `parametrization`, which is computed whenever it is read.

    The input is `module.parametrizations[tensor_name].original`. It starts as the tensor, or as what the
    parametrization's `right_inverse` makes of it, which may be several tensors. Assigning to the name goes through
    `right_inverse` too. Unless `unsafe`, the shape and the dtype must stay.
    """
    if not isinstance(parametrization, Module):
        raise TypeError(f"register_parametrization: expected an nn.Module, not {type(parametrization).__name__}")
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        steps = module.parametrizations[tensor_name]
        if not unsafe:
            with no_grad():
                _require_like("a parametrization", result := parametrization(before := steps()), before)
                _require_like("right_inverse", _inverted(parametrization, result), before)
        steps.append(parametrization).unsafe |= unsafe
        return module
    if (original := (module._parameters | module._buffers).get(tensor_name)) is None:
        raise ValueError(
            f"register_parametrization: {type(module).__name__} has no parameter or buffer {tensor_name!r}"
        )
    steps = ParametrizationList([parametrization], original, unsafe)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
        module.__class__ = _parametrized(type_before_parametrizations(module))
    module.parametrizations[tensor_name] = steps
    return module


def remove_parametrizations(module: Module, tensor_name: str, leave_parametrized: bool = True) -> Module:
    """Make a tensor an ordinary member again, with its present values, or else with those of its original."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"remove_parametrizations: {type(module).__name__} has no parametrized tensor {tensor_name!r}")
    steps = module.parametrizations[tensor_name]
    if not (steps.is_tensor or leave_parametrized):
        raise ValueError(f"remove_parametrizations: {tensor_name!r} has several originals, so leave it parametrized")
    tensor = steps._originals()[0]
    if leave_parametrized:
        with no_grad():
            values = getattr(module, tensor_name).detach()
        if steps.is_tensor:
            tensor.data = values
        else:
            tensor = Parameter(values, tensor.requires_grad) if isinstance(tensor, Parameter) else values
    del module.parametrizations[tensor_name]
    if not is_parametrized(module):
        module.__class__ = type_before_parametrizations(module)
        del module.parametrizations
    _keep(module, tensor_name, tensor)
    return module
