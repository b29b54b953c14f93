"""`compile`, and what goes with it."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

from minitensor.base import mode
from minitensor.graph.compiled import manner
from minitensor.graph.compiled.function import Session, call_uncompiled, sessions
from minitensor.graph.compiled.refusals import Disabled
from minitensor.module.module import Module

__all__ = [
    "allow_in_graph",
    "assume_constant_result",
    "compile",
    "cudagraph_mark_step_begin",
    "disable",
    "is_compiling",
    "is_dynamo_compiling",
    "is_exporting",
    "reset",
]

_IGNORED = {"backend", "dynamic", "mode", "name", "options"}
_SWITCHES = "TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"
_OWN = frozenset(("_orig_mod", "_wrap", "_call", "_forward", "__call__", "__reduce_ex__"))
# Module's methods that return the module.
_CHAINED = frozenset(
    "apply bfloat16 cpu cuda double eval float half requires_grad_ share_memory to to_empty train type".split()  # noqa: SIM905
)

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class CompiledFunction:
    """What `compile` makes of a function. As a method, it has plans for each instance."""

    __slots__ = ("__dict__", "__weakref__", "_session")

    def __init__(self, function: Callable[..., Any], fullgraph: bool) -> None:
        self._session = Session(function, fullgraph)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._session(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self._session.function
        if instance is None or not isinstance(function, types.FunctionType):
            return self
        if mode.current().interceptor.executor or not isinstance(getattr(instance, "__dict__", None), dict):
            return types.MethodType(self, instance)
        bound = vars(instance).get(key := f"_compiled {function.__qualname__}")
        if bound is None or bound._session.function != types.MethodType(function, instance):  # a copy has another's
            bound = vars(instance)[key] = _Method(types.MethodType(function, instance), self._session.fullgraph)
        return bound

    def __reduce__(self) -> Any:
        """A copy has no plans. A decorated function goes by its name, which is now this object's."""
        function = self._session.function
        if isinstance(function, types.FunctionType) and function.__globals__.get(function.__name__) is self:
            return function.__name__
        return type(self), (function, self._session.fullgraph)


class _Method(CompiledFunction):
    def __reduce__(self) -> Any:
        return type(None), ()


class _Forward(CompiledFunction):
    """What `Module.compile` puts in the place of `forward`."""

    def for_copy(self, module: Module) -> _Forward:
        """A shallow copy of a module has the attributes of the original, and must not run that."""
        function = self._session.function
        if not isinstance(function, types.MethodType) or function.__func__ is not type(module).forward:
            return self
        return _Forward(types.MethodType(function.__func__, module), self._session.fullgraph)


class OptimizedModule(Module):
    """What `compile` makes of a module: the module itself in all but its call. `_orig_mod` stays eager."""

    __slots__ = ("_call", "_forward", "_orig_mod", "_wrap")
    _call: Any
    _forward: Any
    _orig_mod: Any

    def __init__(self, module: Module, wrap: Wrap) -> None:
        self._wrap, self._call, self._orig_mod = wrap, None, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        found = getattr(module := self._orig_mod, name)
        if name == "forward":
            if getattr(self._forward, "__wrapped__", None) != found:
                self._forward = self._wrap(found)
            return self._forward
        if name in _CHAINED and isinstance(found, types.MethodType):
            return functools.wraps(found)(
                lambda *args, **kwargs: self if (x := found(*args, **kwargs)) is module else x
            )
        return found

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_orig_mod"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _OWN:
            return setattr(self._orig_mod, name, value)
        if name == "_orig_mod" and value is not getattr(self._call, "__wrapped__", None):
            self._call, self._forward = self._wrap(value), None
        return object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OptimizedModule, (self._orig_mod, self._wrap)

    def __dir__(self) -> list[str]:
        return [*dir(self._orig_mod), "_orig_mod"]

    def __repr__(self) -> str:
        return repr(self._orig_mod)

    # For a compiled Sequential and the like

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._orig_mod)

    def __getitem__(self, key: Any) -> Any:
        return self._orig_mod[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._orig_mod[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._orig_mod[key]


def _wrapped(wrap: Wrap, model: Callable[..., Any]) -> Any:
    if type(model) is OptimizedModule:
        model = model._orig_mod
    return OptimizedModule(model, wrap) if isinstance(model, Module) else wrap(model)


def compile(model: Any = None, *, fullgraph: bool = False, disable: bool = False, **options: Any) -> Any:
    """Return a module or a function whose forward and backward run as plans, or with no `model` a decorator.

    What cannot be traced runs eagerly, with one warning, or with `fullgraph` raises `nn.graph.TraceError`. A module's
    attributes and state dict keys stay as they are. `backend`, `mode`, `dynamic` and `options` change nothing.
    """
    if unknown := options.keys() - _IGNORED:
        raise TypeError(f"compile() got an unexpected keyword argument {unknown.pop()!r}")
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, disable=disable)
    if not callable(model):
        raise TypeError(f"compile: expected a module or a function, not {type(model).__name__}")
    if disable or any(os.environ.get(name) == "1" for name in _SWITCHES):
        return model
    return _wrapped(functools.partial(CompiledFunction, fullgraph=bool(fullgraph)), model)


def _compile_in_place(self: Module, **options: Any) -> None:
    """Run `forward` through `minitensor.compile` from now on. The module's own hooks run eagerly around it."""
    forward: Any = self.forward
    forward = forward._session.function if type(forward) in (CompiledFunction, _Forward) else forward
    compiled = compile(forward, **options)
    self.forward = forward if compiled is forward else _Forward(forward, compiled._session.fullgraph)


def install() -> None:
    """`Module` lies below the compiler, and cannot import it."""
    _compile_in_place.__name__, _compile_in_place.__qualname__ = "compile", "Module.compile"
    Module.compile = _compile_in_place


def _never_traced(function: Callable[..., Any], recursive: bool) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        if manner.is_capturing() and mode.current().interceptor.executor:
            raise Disabled("it calls a function under compiler.disable")
        return call_uncompiled(function, args, kwargs) if recursive else function(*args, **kwargs)

    return eagerly


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Keep a function, a module or a class's instances out of `compile`, and if `recursive` the modules that it calls.

    Whatever calls it runs eagerly too, with no warning. With no `fn` this gives a decorator.
    """
    if fn is None:
        return functools.partial(disable, recursive=recursive)
    if not callable(fn):
        raise TypeError(f"disable: expected a module or a function, not {type(fn).__name__}")
    if isinstance(fn, type):
        fn.__call__ = _never_traced(fn.__call__, recursive)  # type: ignore[method-assign]
        return fn
    return _wrapped(functools.partial(_never_traced, recursive=recursive), fn)


def is_compiling() -> bool:
    """Whether `compile` is tracing the caller, whose tensors then have no values."""
    return manner.is_compiling()


def is_exporting() -> bool:
    """Always False."""
    return False


def reset() -> None:
    """Drop every compiled function's plans, and all that it has learnt of what can be traced."""
    for session in list(sessions):
        session.reset()


def allow_in_graph(fn: Any = None, *settings: Any, **options: Any) -> Any:
    """A hint to PyTorch's compiler. It returns the function as it is, or with none a decorator that does."""
    return (lambda decorated: decorated) if fn is None else fn


def cudagraph_mark_step_begin() -> None:
    """Do nothing, as a compiled call's results are never overwritten by the next."""


is_dynamo_compiling, assume_constant_result = is_compiling, allow_in_graph
