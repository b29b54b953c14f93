"""Locks that survive a fork."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

# Its hook has to be registered before ours, and so to run after it: a thread may compile while it holds our locks.
import minitensor_kernels.cpu.compiler  # noqa: F401

Lock = TypeVar("Lock", bound=Any)

_locks: list[Any] = []
before_fork: list[Callable[[], None]] = []  # called once all the locks are held


def fork_safe(lock: Lock) -> Lock:
    """Hold a process-wide `RLock` across each fork, so that the child inherits whole state and a free lock."""
    _locks.append(lock)
    os.register_at_fork(after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)
    return lock


def _take_together() -> None:
    """Wait for one lock at a time, holding no other. So it does not matter in which order threads nest them."""
    awaited: list[Any] = []
    while True:
        with ExitStack() as held:
            for lock in awaited + [lock for lock in _locks if lock not in awaited]:
                if not lock.acquire(blocking=lock in awaited):
                    awaited = [lock]
                    break
                held.callback(lock.release)
            else:
                held.pop_all()
                return


def _prepare() -> None:
    try:
        _take_together()
    except BaseException:  # Ctrl-C, which cannot stop the fork
        _take_together()
        raise
    finally:
        for action in before_fork:
            action()


os.register_at_fork(before=_prepare)
