"""Hooks around an optimizer's step, whichever class defines that step, and around saving and loading its state."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar, cast

from minitensor.core.history import RemovableHandle

Step = TypeVar("Step", bound=Callable[..., Any])


def with_hooks(step: Step) -> Step:
    """Only the outermost `step` runs them, so that one that calls `super().step()` does not run them twice."""

    @functools.wraps(step)
    def hooked(self: "StepHooks", *args: Any, **kwargs: Any) -> Any:
        if not self._step_hooks or type(self).step is not hooked:
            return step(self, *args, **kwargs)
        arguments, hooks = (self, *args), list(self._step_hooks.values())  # a hook may remove itself
        for hook in (hook for hook, comes_first in hooks if comes_first):
            arguments, kwargs = hook(self, arguments, kwargs) or (arguments, kwargs)
        result = step(*arguments, **kwargs)
        for hook in (hook for hook, comes_first in hooks if not comes_first):
            hook(self, arguments, kwargs)
        return result

    return cast(Step, hooked)


class StepHooks:
    # Made on first use, since an optimizer that wraps another often does not call `__init__`.
    _step_hooks: dict[object, tuple[Callable[..., Any], bool]] | None = None
    step: Callable[..., Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        owner = next(base for base in cls.__mro__ if "step" in vars(base))
        if owner is cls or not issubclass(owner, StepHooks):
            cls.step = with_hooks(cls.step)

    def _add_step_hook(self, hook: Callable[..., Any], comes_first: bool) -> RemovableHandle:
        if not callable(hook):
            raise TypeError(f"a step hook must be callable, not {type(hook).__name__}")
        if self._step_hooks is None:
            self._step_hooks = {}
        self._step_hooks[key := object()] = hook, comes_first
        return RemovableHandle(self._step_hooks, key)

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step. It may return new `(args, kwargs)`."""
        return self._add_step_hook(hook, comes_first=True)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return self._add_step_hook(hook, comes_first=False)


class StateHooks:
    _state_hooks: OrderedDict[object, tuple[str, Callable[..., Any]]] | None = None

    def _add_state_hook(self, event: str, hook: Callable[..., Any], prepend: bool) -> RemovableHandle:
        if not callable(hook):
            raise TypeError(f"a hook on the state must be callable, not {type(hook).__name__}")
        if self._state_hooks is None:
            self._state_hooks = OrderedDict()
        self._state_hooks[key := object()] = event, hook
        self._state_hooks.move_to_end(key, last=not prepend)
        return RemovableHandle(self._state_hooks, key)

    def _state_hooks_for(self, event: str) -> list[Callable[..., Any]]:
        return [hook for when, hook in (self._state_hooks or {}).values() if when == event]

    def _announce(self, event: str) -> None:
        for hook in self._state_hooks_for(event):
            hook(self)

    def _edited(self, event: str, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in self._state_hooks_for(event):
            state_dict = state_dict if (result := hook(self, state_dict)) is None else result
        return state_dict

    def register_state_dict_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return self._add_state_hook("save_pre", hook, prepend)

    def register_state_dict_post_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on the result of `state_dict`. It may return another."""
        return self._add_state_hook("save", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on a shallow copy of what is to be loaded. It may return another."""
        return self._add_state_hook("load_pre", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` after `load_state_dict`."""
        return self._add_state_hook("load", hook, prepend)
