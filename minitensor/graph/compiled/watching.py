"""Follows a compiled function's trace, and stops it before a deed that only the eager call may do."""

from __future__ import annotations

import _thread
import builtins
import datetime
import functools
import io
import logging
import os
import queue
import socket
import sys
import time
import types
from collections.abc import Callable, Iterable
from typing import Any

from minitensor.base import mode
from minitensor.core.node import Node
from minitensor.core.tensor import Tensor
from minitensor.graph import streams
from minitensor.graph.compiled.refusals import Untraceable
from minitensor.graph.mentions import Depth, Use
from minitensor.graph.sources import Frame, Profile
from minitensor.graph.watch import Watch

_FUNCTIONS = {builtins.print, builtins.input, builtins.open, builtins.breakpoint}
_MODULES = {time.__name__, os.name}
_HARMLESS = {os.fspath, os.getpid, os.cpu_count}
_CHANNELS = io.IOBase, socket.socket, queue.SimpleQueue
_LOCKS = _thread.LockType, _thread.RLock
_CLOCKS = {"now", "today", "utcnow"}
_WRITERS = {"dump", "tofile", "writerow", "writerows"}
# How the names begin of functions in Python that do input or output, or start work elsewhere.
_OUTWARD = (
    *("concurrent.", "csv.", "json.dump.", "multiprocessing.", "pathlib.", "pprint.pp", "queue.", "shutil.", "socket."),
    *("genericpath.", "glob.", "os.makedirs", "os.walk", "subprocess.", "tempfile.", "uuid.uuid1", "uuid.uuid4"),
    *("threading.Barrier.", "threading.Condition.", "threading.Semaphore.", "threading.Thread."),
    *("tqdm.", "traceback.print", "numpy.lib._npyio", "minitensor.utils.tensorboard."),
)
_LOG = logging.Logger._log.__code__


def _reaches_outside(function: Any) -> bool:
    """Whether a built-in function does input or output."""
    owner = getattr(function, "__self__", None)
    if function.__name__ in _WRITERS:
        return True
    if isinstance(owner, types.ModuleType):
        return function in _FUNCTIONS or (owner.__name__ in _MODULES and function not in _HARMLESS)
    if owner is datetime.datetime or owner is datetime.date:
        return function.__name__ in _CLOCKS
    if issubclass(type(owner), _LOCKS):  # a trace that stops would never release it
        return bool(function.__name__ == "acquire")
    return issubclass(type(owner), _CHANNELS)


class StrictProfile(Profile):
    """It refuses input and output, which a Graph lets happen once."""

    _REPORTING = ("warnings",)

    def hear(self, frame: Frame, event: str, called: Any) -> None:
        try:
            if event == "c_call":
                if id(frame.f_code) in self._users and not self._aside and _reaches_outside(called):
                    raise Untraceable(f"it calls {called.__name__}()")
            elif (handler := self._handlers.get(id(frame.f_code), self._meet)) and self._aside in (None, frame):
                handler(frame, event)
        except Untraceable:
            self._resume_in(frame.f_back or frame if event == "call" else frame)
            raise

    def _resume_in(self, frame: Frame) -> None:
        """Python drops a profile that raises, yet an `except` or a `finally` may go on. A trace hook puts it back."""
        previous, local = sys.gettrace(), frame.f_trace

        def resume(*_: object) -> None:
            frame.f_trace = local
            sys.settrace(previous)
            sys.setprofile(self.hear)

        frame.f_trace = resume
        sys.settrace(resume)

    def _meet(self, frame: Frame, event: str) -> None:
        if frame.f_code is _LOG:
            raise Untraceable("it logs a message")
        if event == "call" and frame.f_back and id(frame.f_back.f_code) in self._users:
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}."
            if name.startswith(_OUTWARD):
                raise Untraceable(f"it calls {name[:-1]}()")
        super()._meet(frame, event)


def _add_arguments(watch: Watch, then: Callable[[Frame, str], None] | None, frame: Frame, event: str) -> None:
    if event == "call":
        code = frame.f_code
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            watch.add(frame.f_locals.get(name), name)
    if then:
        then(frame, event)


class StrictWatch(Watch):
    """It also keeps to what could not be taken back afterwards, or seen as it is done, and to the hooks of tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks: dict[Node, dict[object, Any]] = {}
        self._unheard: str | None = None  # a built-in function that a partial calls, which no profile hears of
        self.of_backward: Watch | None = None  # a second watch, for what hooks and Functions read from then on

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> Callable[[Frame, str], None] | None:
        handler = super().enter(code, namespace)
        if not all(streams.is_random(stream) for stream, _ in self.streams.values()):
            raise Untraceable("it can take an item from an iterator", is_lasting=True)
        if self.streams and self.mentions("seed"):  # which may leave it where it happened to stand
            raise Untraceable("it can seed a random generator of Python's or NumPy's", is_lasting=True)
        if self._unheard:
            raise Untraceable(f"it can call {self._unheard}()", is_lasting=True)
        if self.of_backward is None or mode.current().is_rerun:
            return handler
        self.of_backward.enter(code, namespace)
        return functools.partial(_add_arguments, self.of_backward, handler)

    def watch_backward(self, hooks: Iterable[object]) -> Watch:
        """It needs the functions that may run, for their cells."""
        self.of_backward = Watch()
        for function in (*(x for x in self._reached.values() if type(x) is types.FunctionType), *hooks):
            self.of_backward.add(function, use=Depth.HELD)
        return self.of_backward

    def known(self) -> frozenset[int]:
        """The ids of what the function could tell from a copy. It cannot so tell a tensor that no code names."""
        reached = self._reached.items()
        return frozenset(key for (key, use), x in reached if use is not Depth.HELD or not isinstance(x, Tensor))

    def _follow(self, value: Any, use: Use, name: str) -> None:
        super()._follow(value, use, name)
        is_partial = type(value) is functools.partial and use is not Depth.HELD
        if is_partial and isinstance(value.func, types.BuiltinFunctionType) and _reaches_outside(value.func):
            self._unheard = value.func.__name__

    def _follow_tensor(self, tensor: Tensor) -> None:
        super()._follow_tensor(tensor)
        if edge := self.tensors.get(tensor):
            self._hooks.setdefault(edge[0], dict(edge[0].hooks or {}))

    def take_back_hooks(self) -> bool:
        """Whether any had been added or removed."""
        changed = [(node.hooks, then) for node, then in self._hooks.items() if (node.hooks or {}) != then]
        for hooks, then in changed:
            assert hooks is not None
            hooks.clear()
            hooks.update(then)
        return bool(changed)
