"""Follows the user's code while a trace runs."""

from __future__ import annotations

import contextlib
import gc
import random
import signal
import sys
import types
from collections.abc import Callable, Container, Iterator
from typing import Any, Protocol

from minitensor.base import mode
from minitensor.base.callers import OURS, is_users, outwards, package_of, users_line

Frame = types.FrameType
_Handler = Callable[[Frame, str], None]


def _is_import(code: types.CodeType) -> bool:
    return code.co_name == "<module>" and code.co_filename != "<string>"  # which is that of `eval`


class Listener(Protocol):
    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> _Handler | None:
        """The first call of a user's function, before it runs. It may return a handler for all of its events."""

    def imported(self, namespace: dict[str, Any]) -> None: ...
    def drew_entropy(self, line: str) -> None: ...


class Profile:
    """It hears of every call and return on this thread, so most must cost no more than one look-up."""

    _REPORTING: Container[str] = "logging", "warnings"

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._users: set[int] = set()  # the ids of the user's codes that it has met
        self._handlers: dict[int, _Handler | None] = {}
        self._codes: list[types.CodeType] = []  # so that none of those ids is used again
        self._aside: Frame | None = None  # that is being passed over
        handlers = (*gc.callbacks, *map(signal.getsignal, signal.valid_signals()))
        self._interruptions = [getattr(handler, "__code__", None) for handler in handlers]

    def hear(self, frame: Frame, event: str, _: object) -> None:
        if (handler := self._handlers.get(id(frame.f_code), self._meet)) and self._aside in (None, frame):
            handler(frame, event)

    def close(self) -> None:
        self._handlers.clear()  # some are its own methods, and a cycle would keep the listener's tensors

    def _meet(self, frame: Frame, event: str) -> None:
        if event != "call":
            return
        code, namespace = frame.f_code, frame.f_globals
        is_aside = code in self._interruptions or package_of(namespace) in self._REPORTING
        if _is_import(code) or code.co_name == "__del__" or is_aside:
            handler: _Handler | None = self._pass_over
        elif namespace is vars(random):
            handler = self._check_entropy
        elif not is_users(namespace):
            handler = None
        elif mode.current().interceptor is mode.EAGER:  # the library's own work, such as compiling a kernel
            return
        else:
            handler = self._listener.enter(code, namespace)
            self._users.add(id(code))
        self._codes.append(code)
        self._handlers[id(code)] = handler
        if handler:
            handler(frame, event)

    def _pass_over(self, frame: Frame, event: str) -> None:
        """For what is no part of the step, with all that it calls: an import, a report, or an interruption."""
        self._aside = None if event == "return" else frame
        if event == "return" and _is_import(frame.f_code):
            self._listener.imported(frame.f_globals)

    def _check_entropy(self, frame: Frame, event: str) -> None:
        """A generator that is made with no seed, NumPy's too, takes one from the system by way of `random`."""
        code = frame.f_code
        is_unseeded = code is random.Random.seed.__code__ and frame.f_locals["a"] is None
        if event == "call" and (is_unseeded or code.co_qualname.startswith("SystemRandom.")):
            for caller in outwards(frame):
                if is_users(caller.f_globals):
                    return self._listener.drew_entropy(users_line(caller))
                if package_of(caller.f_globals) in OURS:
                    return None
        return None


@contextlib.contextmanager
def following(profile: Profile) -> Iterator[None]:
    """By the profile hook, which leaves debuggers and coverage their own."""
    previous: Any = sys.getprofile()
    try:
        sys.setprofile(profile.hear)  # once: Python 3.11 can crash if a collection's callback replaces it
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile, before Python 3.12
            previous.enable()
        profile.close()


class _Found(BaseException):
    pass


def line_that_causes(has_happened: Callable[[], bool], run: Callable[[], object]) -> str:
    """Run a line of the user's at a time, and stop after the one that makes something happen."""
    latest = fallback = users_line()

    def step(frame: Frame, event: str, _: object) -> Any:
        nonlocal latest
        if not is_users(frame.f_globals):
            return None
        if has_happened():
            raise _Found
        if event != "call":
            latest = users_line(frame.f_back if event == "return" else frame)
        return sys.gettrace()  # itself, which to name would make a cycle

    previous = sys.gettrace()
    try:
        sys.settrace(step)
        with contextlib.suppress(Exception):  # the caller has a better error to raise
            run()
    except _Found:
        return latest
    finally:
        sys.settrace(previous)
    return fallback
