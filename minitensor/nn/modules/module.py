"""`Module` at PyTorch's path, and hooks on all modules at once. Those run ahead of a module's own."""

from collections.abc import Callable
from typing import Any

from minitensor.core.history import RemovableHandle
from minitensor.module.hooks import GLOBAL_HOOKS, Hook, add_hook
from minitensor.module.loading import IncompatibleKeys
from minitensor.module.module import Module
from minitensor.module.state import EXTRA_STATE_KEY

__all__ = [
    "Module",
    "register_module_buffer_registration_hook",
    "register_module_forward_hook",
    "register_module_forward_pre_hook",
    "register_module_full_backward_hook",
    "register_module_full_backward_pre_hook",
    "register_module_module_registration_hook",
    "register_module_parameter_registration_hook",
]

# Private in PyTorch, but libraries import them.
_EXTRA_STATE_KEY_SUFFIX = EXTRA_STATE_KEY
_IncompatibleKeys = IncompatibleKeys


def register_module_forward_pre_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """`Module.register_forward_pre_hook`, for every module."""
    return add_hook(GLOBAL_HOOKS, Hook("forward_pre", hook), False)


def register_module_forward_hook(
    hook: Callable[..., Any], *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    """`Module.register_forward_hook`, for every module."""
    return add_hook(GLOBAL_HOOKS, Hook("forward", hook, with_kwargs, always_call), False)


def register_module_full_backward_pre_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """`Module.register_full_backward_pre_hook`, for every module."""
    return add_hook(GLOBAL_HOOKS, Hook("backward_pre", hook), False)


def register_module_full_backward_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """`Module.register_full_backward_hook`, for every module."""
    return add_hook(GLOBAL_HOOKS, Hook("backward", hook), False)


def register_module_parameter_registration_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """Call `hook(module, name, parameter)` whenever a module takes a parameter. It may return another."""
    return add_hook(GLOBAL_HOOKS, Hook("parameter", hook), False)


def register_module_buffer_registration_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """Call `hook(module, name, buffer)` whenever a module takes a buffer. It may return another."""
    return add_hook(GLOBAL_HOOKS, Hook("buffer", hook), False)


def register_module_module_registration_hook(hook: Callable[..., Any]) -> RemovableHandle:
    """Call `hook(module, name, child)` whenever a module takes a child. It may return another."""
    return add_hook(GLOBAL_HOOKS, Hook("module", hook), False)
