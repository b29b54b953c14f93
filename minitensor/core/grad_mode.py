"""Turning the recording of gradients off and on, for one thread."""

import functools
from contextvars import ContextVar
from typing import Any, Self, overload

from minitensor.base import mode
from minitensor.base.decorating import Function, within
from minitensor.base.mode import Mode

# Each open block's switch, and the modes outside it and inside. So one switch may be entered twice, or by two threads.
_Block = tuple[object, Mode, Mode]
_open_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("minitensor.grad_mode_blocks", default=())


def is_grad_enabled() -> bool:
    """Whether ops on this thread are being recorded for backward."""
    return mode.current().grad_enabled


class _Switch:
    _enabled: bool

    def __enter__(self) -> None:
        outer = mode.current()
        inner = outer if outer.grad_enabled is self._enabled else outer.but({"grad_enabled": self._enabled})
        mode.restore(inner)
        _open_blocks.set((*_open_blocks.get(), (self, outer, inner)))

    def __exit__(self, *exception: object) -> None:
        # A block that a generator yields from may end out of turn, or on a thread that never entered it.
        place = len(blocks := _open_blocks.get())
        while place:
            switch, outer, inner = blocks[place := place - 1]
            if switch is self:
                _open_blocks.set(blocks[:place] + blocks[place + 1 :])
                now = mode.current()
                mode.restore(outer if now is inner else now.but({"grad_enabled": outer.grad_enabled}))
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
    switches = (switch for switch, _, _ in reversed(_open_blocks.get()) if isinstance(switch, inference_mode))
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
    return mode.change(grad_enabled=enabled).grad_enabled
