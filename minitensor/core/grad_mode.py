"""Turning the recording of gradients off and on, for one thread."""

import functools
from contextvars import ContextVar
from typing import Any, Self, overload

from minitensor.base import mode
from minitensor.base.decorating import Function, within

# Each open block's switch, and what it is to restore. Kept here, one switch can be entered twice, or by two threads.
_open_blocks: ContextVar[tuple[tuple[object, bool], ...]] = ContextVar("minitensor.grad_mode_blocks", default=())


def is_grad_enabled() -> bool:
    """Whether ops on this thread are being recorded for backward."""
    return mode.current().grad_enabled


class _Switch:
    _enabled: bool

    def __enter__(self) -> None:
        _open_blocks.set((*_open_blocks.get(), (self, _set(self._enabled))))

    def __exit__(self, *exception: object) -> None:
        # A block that a generator yields from may end out of turn, or on a thread that never entered it.
        place = len(blocks := _open_blocks.get())
        while place:
            if blocks[place := place - 1][0] is self:
                _open_blocks.set(blocks[:place] + blocks[place + 1 :])
                _set(blocks[place][1])
                return

    def __call__(self, function: Function) -> Function:
        return within(functools.partial(mode.using, grad_enabled=self._enabled), function)


class _FixedSwitch(_Switch):
    """Decorates with or without parentheses."""

    @overload
    def __new__(cls) -> Self: ...
    @overload
    def __new__(cls, function: Function) -> Function: ...  # type: ignore[misc]
    def __new__(cls, function: Any = None) -> Any:
        switch = object.__new__(cls)
        return switch if function is None else switch(function)


class no_grad(_FixedSwitch):
    """A context or a decorator in which nothing is recorded for backward."""

    _enabled = False


class enable_grad(_FixedSwitch):
    """A context or a decorator that undoes `no_grad`."""

    _enabled = True


class inference_mode(_Switch):
    """`no_grad`, or with `mode=False` `enable_grad`. Its results are ordinary tensors, which autograd may use later."""

    @overload
    def __new__(cls, mode: bool = True) -> Self: ...
    @overload
    def __new__(cls, mode: Function) -> Function: ...  # type: ignore[misc]
    def __new__(cls, mode: Any = True) -> Any:
        if callable(mode):
            return cls()(mode)
        switch = super().__new__(cls)
        switch._enabled = not mode
        return switch

    def __call__(self, function: Function) -> Function:
        return within(lambda: self, function)


def is_inference_mode_enabled() -> bool:
    """Whether the innermost `inference_mode` of this thread is on."""
    switches = (switch for switch, _ in reversed(_open_blocks.get()) if isinstance(switch, inference_mode))
    return next((not switch._enabled for switch in switches), False)


class set_grad_enabled(_Switch):
    """Sets the mode at once. As a context it also puts the old one back, and as a decorator it acts on each call."""

    def __init__(self, mode: bool) -> None:
        self._enabled = bool(mode)
        self._before: bool | None = _set(self._enabled)

    def _undo(self) -> None:
        if self._before is not None:
            _set(self._before)
            self._before = None

    def __enter__(self) -> None:
        self._undo()
        super().__enter__()

    def __call__(self, function: Function) -> Function:
        self._undo()
        return super().__call__(function)


def _set(enabled: bool) -> bool:
    if (before := mode.current()).grad_enabled is not enabled:
        mode.restore(before.but({"grad_enabled": enabled}))
    return before.grad_enabled
