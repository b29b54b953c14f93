"""The slow way to call a module: with its forward and backward hooks."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple

from minitensor.autograd.function import Function
from minitensor.core.grad_mode import is_grad_enabled
from minitensor.core.history import RemovableHandle
from minitensor.core.tensor import Tensor
from minitensor.module.protocol import ModuleLike

Gradients = tuple[Tensor | None, ...]
Registration = Literal["parameter", "buffer", "module"]
Event = Literal[
    "forward_pre", "forward", "backward_pre", "backward", "save_pre", "save", "load_pre", "load", Registration
]


class Hook(NamedTuple):
    event: Event
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False
    with_module: bool = True


GLOBAL_HOOKS: OrderedDict[object, Hook] = OrderedDict()  # of every module, ahead of its own


def add_hook(hooks: OrderedDict[object, Hook], hook: Hook, prepend: bool) -> RemovableHandle:
    if not callable(hook.function):
        raise TypeError(f"a {hook.event} hook must be callable, not {type(hook.function).__name__}")
    key = object()
    hooks[key] = hook
    hooks.move_to_end(key, last=not prepend)
    return RemovableHandle(hooks, key)


def hooks_for(module: Any, event: str) -> list[Hook]:
    """A list of its own, as a hook may remove itself."""
    return [hook for hook in (*GLOBAL_HOOKS.values(), *module._hook_records.values()) if hook.event == event]


def registered(kind: Registration, module: ModuleLike, name: str, member: Any) -> Any:
    """What a module is to keep, once the hooks on registration have had their say."""
    for hook in hooks_for(module, kind) if GLOBAL_HOOKS else ():
        member = member if (result := hook.function(module, name, member)) is None else result
    return member


class _HooksOfEvent(MutableMapping[object, Callable[..., Any]]):
    """A live view of one event's functions, by their handles' ids."""

    def __init__(self, hooks: OrderedDict[object, Hook], event: Event) -> None:
        self._hooks, self._event = hooks, event

    def _now(self) -> dict[object, Hook]:
        return {key: hook for key, hook in self._hooks.items() if hook.event == self._event}

    def __iter__(self) -> Iterator[object]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())

    def __getitem__(self, key: object) -> Callable[..., Any]:
        return self._now()[key].function

    def __setitem__(self, key: object, function: Callable[..., Any]) -> None:
        if (old := self._hooks.get(key, Hook(self._event, function))).event != self._event:
            raise KeyError(f"{key!r} is already the key of a {old.event} hook")
        self._hooks[key] = old._replace(function=function)

    def __delitem__(self, key: object) -> None:
        if key not in self._now():
            raise KeyError(key)
        del self._hooks[key]

    def copy(self) -> OrderedDict[object, Callable[..., Any]]:
        return OrderedDict(self)

    def __repr__(self) -> str:
        return repr(self.copy())


class HookTable:
    """PyTorch's dict for one event, as an attribute. A module has one for all events, so that a call tests one."""

    def __init__(self, event: Event) -> None:
        self._event = event

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self if module is None else _HooksOfEvent(module._hook_records, self._event)

    def __set__(self, module: Any, functions: Mapping[object, Callable[..., Any]]) -> None:
        table, functions = self.__get__(module), dict(functions)
        for key in table.keys() - functions.keys():
            del table[key]
        table.update(functions)


def call_with_hooks(module: ModuleLike, /, *args: Any, **kwargs: Any) -> Any:
    output, pending = None, hooks_for(module, "forward")
    try:
        for hook in hooks_for(module, "forward_pre"):
            args, kwargs = _run_pre_hook(hook, module, args, kwargs)
        backward = _BackwardHooks(module)
        args = backward.watch_inputs(args)
        output = module.forward(*args, **kwargs)
        pending = hooks_for(module, "forward")
        while pending:
            output = _run_forward_hook(pending.pop(0), module, args, kwargs, output)
    except Exception:
        for hook in pending:
            try:
                if hook.always_call:
                    _run_forward_hook(hook, module, args, kwargs, output)
            except Exception as error:
                warnings.warn(f"an always_call hook raised {error!r} while another error was on its way", stacklevel=3)
        raise
    return backward.watch_output(output)


def _run_pre_hook(hook: Hook, module: ModuleLike, args: Any, kwargs: Any) -> tuple[Any, ...]:
    result = hook.function(module, args, kwargs) if hook.with_kwargs else hook.function(module, args)
    if result is None:
        return args, kwargs
    if not hook.with_kwargs:
        return result if isinstance(result, tuple) else (result,), kwargs
    if not isinstance(result, tuple) or len(result) != 2:
        raise RuntimeError(f"a forward pre-hook with_kwargs must return None or (args, kwargs), not {result!r}")
    return result


def _run_forward_hook(hook: Hook, module: ModuleLike, args: Any, kwargs: Any, output: Any) -> Any:
    result = hook.function(module, args, kwargs, output) if hook.with_kwargs else hook.function(module, args, output)
    return output if result is None else result


class ModuleHook(Function):
    """The identity, whose backward passes all the gradients through a callback at once."""

    @staticmethod
    def forward(ctx: Any, callback: Callable[[Gradients], Gradients], *values: Tensor | None) -> Any:
        ctx.callback = callback
        ctx.set_materialize_grads(False)
        return values

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        changed = zip(ctx.callback(grads), ctx.needs_input_grad[1:], strict=True)
        return None, *(grad if needed else None for grad, needed in changed)


def _needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _watched(values: Sequence[Any], callback: Callable[[Gradients], Gradients]) -> list[Any]:
    tapped = ModuleHook.apply(callback, *(value if _needs_grad(value) else None for value in values))
    return [value if tap is None else tap for value, tap in zip(values, tapped, strict=True)]


def _replaced(grads: Gradients, result: Any) -> Gradients:
    if result is None:
        return grads
    if not isinstance(result, tuple | list) or len(result) != len(grads):
        got = len(result) if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise RuntimeError(f"a backward hook must return None or a tuple of {len(grads)} gradients, but gave {got}")
    return tuple(result)


class _BackwardHooks:
    """The backward hooks of one call. The graph holds this object, so it holds nothing of the graph between passes."""

    def __init__(self, module: ModuleLike) -> None:
        self._module = module
        self._pre_hooks, self._hooks = hooks_for(module, "backward_pre"), hooks_for(module, "backward")
        self._active = bool(self._pre_hooks or self._hooks) and is_grad_enabled()
        self._input_count, self._watches_inputs = 0, False
        self._grad_output: Gradients | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._input_count = len(args)
        self._watches_inputs = self._active and any(map(_needs_grad, args))
        return tuple(_watched(args, self._at_inputs)) if self._watches_inputs else args

    def watch_output(self, output: Any) -> Any:
        if not self._active:
            return output
        if isinstance(output, Tensor):
            return _watched([output], self._at_outputs)[0]
        if not isinstance(output, tuple):
            warnings.warn(
                f"the backward hooks of {type(self._module).__name__} will not run: its output is a "
                f"{type(output).__name__}, not a tensor or a tuple",
                stacklevel=4,
            )
            return output
        return getattr(output, "_make", type(output))(_watched(output, self._at_outputs))

    def _at_outputs(self, grads: Gradients) -> Gradients:
        for hook in self._pre_hooks:
            grads = _replaced(grads, hook.function(self._module, grads))
        self._grad_output = grads
        # If backward will never reach the inputs, the hooks run now.
        if not self._watches_inputs and any(grad is not None for grad in self._at_inputs((None,) * self._input_count)):
            raise RuntimeError("a backward hook returned a gradient, but no input of the module requires grad")
        return grads

    def _at_inputs(self, grads: Gradients) -> Gradients:
        grad_output, self._grad_output = self._grad_output, None
        if grad_output is not None:  # a second derivative can reach the inputs without passing the outputs
            for hook in self._hooks:
                grads = _replaced(grads, hook.function(self._module, grads, grad_output))
        return grads
