"""Keeps Ctrl-C from being lost in a finalizer.

A signal's handler runs in whatever Python code is running. If that is a `__del__`, a weak reference's callback or a
hook of `fork`, Python prints the exception and goes on. Here it is raised again, in the code that the finalizer
interrupted. Tensors are freed so often that they have no such finalizer at all: see `Finalized`.
"""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class Finalized:
    """Each instance has its own finalizer. If that is a built-in function, no signal's handler can cut it short."""

    __slots__ = ("__del__",)

    __del__: Callable[[], object]


def _came_from_a_signal(error: BaseException) -> bool:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) or any(frame.f_code in handlers for frame, _ in frames)


def _class_for(error: BaseException) -> type[BaseException]:
    """A thread can only be told to raise a class, so this gives one whose call returns the error itself."""
    kind = type(error)
    return kind if kind is KeyboardInterrupt else type(kind.__name__, (kind,), {"__new__": lambda *_: error})


def _raise_again(error: BaseException, frame: FrameType) -> None:
    """Once the frame's instruction has ended, as that may have many more finalizers to run."""
    debugger, own = sys.gettrace(), (frame.f_trace, frame.f_trace_opcodes)

    def at_next_instruction(frame: FrameType, event: str, argument: Any) -> None:
        sys.settrace(debugger)
        frame.f_trace, frame.f_trace_opcodes = own
        # To raise here could skip the release of a lock. This goes off as we return, and Python picks a safe place.
        fuse = Finalized()
        fuse.__del__ = partial(_raise_in_thread, threading.get_ident(), _class_for(error))

    frame.f_trace, frame.f_trace_opcodes = at_next_instruction, True
    sys.settrace(lambda *_: None)


def _on_unraisable(report: Callable[[Any], object], unraisable: Any) -> None:
    error, interrupted = unraisable.exc_value, sys._getframe().f_back
    if interrupted is not None and error is not None and _came_from_a_signal(error):
        _raise_again(error, interrupted)
    else:
        report(unraisable)


def install() -> None:
    """A finalizer cannot do this for itself, as the handler may run before its first `try`. Other errors pass on."""
    sys.unraisablehook = partial(_on_unraisable, sys.unraisablehook)
