"""Keeps everything else out during the bookkeeping of a remat device."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, at ten times the cost
import gc
import os
import signal
import threading
from contextlib import ExitStack
from itertools import compress
from typing import Any

from minitensor.base.forking import fork_safe

_NAMES = "INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU"
_SIGNALS = [int(getattr(signal, f"SIG{name}")) for name in _NAMES]


class _Exclusion:
    """Other threads wait. So do signal handlers and the garbage collector, which could raise, or run ops, at any line.

    So Ctrl-C never finds a tensor half moved, and a handler that saves a checkpoint finds the device whole.
    """

    def __init__(self) -> None:
        self._lock = fork_safe(threading.RLock())
        self._depth, self._was_collecting = 0, False
        # For the main thread alone, which is where handlers run:
        self._main, self._main_depth = threading.main_thread().ident, 0
        self._displaced: dict[int, Any] = {}
        self._arrived: dict[int, Any] = {}
        os.register_at_fork(after_in_child=self._forget_waiting_thread)

    def _defer(self, number: int, frame: Any) -> None:
        self._arrived[number] = frame

    def __enter__(self) -> None:
        if threading.get_ident() == self._main:
            if not self._main_depth:
                self._displace_handlers()
            self._main_depth += 1
        self._lock.acquire()
        if not self._depth:
            self._was_collecting = gc.isenabled()
            gc.disable()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth and self._was_collecting:
            gc.enable()
        self._lock.release()
        if threading.get_ident() == self._main:
            self._main_depth -= 1
            if not self._main_depth:
                self._restore_handlers()

    # Handlers are changed one at a time, so those that are in place may raise, or run an op, at any of these lines.

    def _displace_handlers(self) -> None:
        try:
            for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
                if callable(handler := _signal.getsignal(number)) and handler != self._defer:
                    self._displaced[number] = handler
                    _signal.signal(number, self._defer)
        except BaseException:
            self._restore_handlers()
            raise

    def _restore_handlers(self) -> None:
        try:
            self._put_back()
        except BaseException:
            self._put_back()
            raise
        finally:
            if self._arrived:
                self._run_arrived()

    def _put_back(self) -> None:
        for number in reversed([*self._displaced]):
            if _signal.getsignal(number) == self._defer:
                _signal.signal(number, self._displaced[number])

    def _run_arrived(self) -> None:
        """Each handler runs, even if another raises. Ctrl-C's is the last, so that no other error hides it."""
        arrived, self._arrived = self._arrived, {}
        with ExitStack() as stack:
            for number in filter(arrived.__contains__, _SIGNALS):
                stack.callback(self._displaced[number], number, arrived[number])

    def _forget_waiting_thread(self) -> None:
        """Another thread may fork while the main one waits for the lock. It is then the child's main thread."""
        self._main, self._main_depth, self._arrived = threading.get_ident(), 0, {}
        self._put_back()


exclusively = _Exclusion()
