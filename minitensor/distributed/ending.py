"""How a rank ends. If it fails, the whole job ends with it. Otherwise it takes leave of the others."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import NoReturn

from minitensor.base import launchers
from minitensor.distributed import job, membership

_GRACE_SECONDS = 3.0  # for the script's own threads and exit handlers, after a failure
_FORWARDING_SECONDS = 0.1  # for the launcher to pass on the traceback, as an abort drops what it has not read

_failure: int | None = None  # the exit status
_how = "has ended"


class _Exit(SystemExit):
    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.callers = traceback.extract_stack()[:-2]  # once it is uncaught, the exception has no traceback


def _watch_system_exit() -> None:
    """Python has no hook for an uncaught SystemExit. But it reads `code` then, when no Python code is running.

    A built-in class refuses new attributes, so that one is wrapped in the dict behind the class's read-only view.
    """
    (attributes,) = gc.get_referents(vars(SystemExit))
    field = attributes["code"]

    def code(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            _note_exit(field.__get__(error), getattr(error, "callers", []))
        return field.__get__(error)

    attributes["code"] = property(code, field.__set__, field.__delete__, field.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def _exit(status: object = None, /) -> NoReturn:
    # A thread ends quietly only by SystemExit itself.
    is_main = membership.is_rank() and threading.current_thread() is threading.main_thread()
    raise (_Exit if is_main else SystemExit)(status)


def watch() -> None:
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if membership.is_rank():
            _note_exception(kind)
        previous(kind, error, trace)

    sys.excepthook, sys.exit = report, _exit
    vars(builtins).update(exit=_exit, quit=_exit)
    _watch_system_exit()
    atexit.register(_end)


@contextlib.contextmanager
def noting_exit() -> Iterator[None]:
    """Around a whole script, this sees any SystemExit while it still has its traceback."""
    try:
        yield
    except SystemExit as error:
        _note_exit(error.code, traceback.extract_tb(error.__traceback__))
        raise


def _note_exception(kind: type) -> None:
    _fail(128 + signal.SIGINT if kind is KeyboardInterrupt else 1, f"raised {kind.__name__}:\n")


def _note_exit(code: object, callers: list[traceback.FrameSummary]) -> None:
    """Tell of an exit that nothing will catch."""
    global _how
    if membership.is_rank() and _failure is None:
        frames = [frame for frame in callers if frame.filename != __file__]
        _how = f"called sys.exit({'' if code is None else repr(code)}):\n{''.join(traceback.format_list(frames))}"
        if code not in (None, 0):
            _fail(code if isinstance(code, int) and 0 < code < 256 else 1, _how)


def _fail(status: int, how: str) -> None:
    global _failure
    _failure = status
    sys.stderr.write(f"minitensor: ending the job, as rank {launchers.place().rank} {how}")
    deadline = threading.Timer(_GRACE_SECONDS, _abort, (status,))
    deadline.daemon = True
    deadline.start()


def _abort(status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    time.sleep(_FORWARDING_SECONDS)
    if mpi := membership.running_mpi():
        mpi.COMM_WORLD.Abort(status)
    os.kill(os.getpid(), signal.SIGKILL)  # before MPI starts, MPICH's launcher ends a job for a signal alone


def _end() -> None:
    if not membership.is_rank():
        return
    # Libraries that dress up tracebacks replace our hook. Only an uncaught exception comes through the outermost frame.
    if _failure is None and (trace := getattr(sys, "last_traceback", None)) and trace.tb_frame.f_back is None:
        _note_exception(type(sys.last_value))
    if _failure is not None:
        _abort(_failure)
    try:
        if job.joined is None and _may_be_awaited():
            with contextlib.suppress(ImportError):
                job.join()
        if job.joined and membership.running_mpi():
            job.joined.leave(_how)
    except BaseException:  # such as Ctrl-C, while the others go on
        traceback.print_exc()
        _abort(1)


def _may_be_awaited() -> bool:
    """Under MPICH, ranks that start MPI wait for ever for one that has exited without. So that one starts it too.

    A rank can do so only once. A process that does not lead its group may be one of several that a shell runs in turn.
    """
    is_whole_rank = os.getpgrp() == os.getpid()
    return launchers.place().told_by is launchers.MPICH and is_whole_rank and "mpi4py.MPI" not in sys.modules
