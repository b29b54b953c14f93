"""Runs cases in child processes. They set up side by side, and take turns on the GPU, so that each has it to itself.

A case is a function of a `Trial`. A hang or a bad access costs that case alone. As each ends, its rows are printed and
appended to a file as a line of JSON, and a second run skips the cases that the file shows to have passed.
"""

import contextlib
import enum
import json
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import NamedTuple

import minitensor as flow
from benchmarks.tables import format_tables
from minitensor.vm.runtime import using_driver
from minitensor_kernels.cuda.emulator import EmulatedDriver

_POLL_SECONDS = 0.5


class Mode(enum.Enum):
    GPU = "on the GPU"
    REHEARSE = "on the emulator, at small sizes"
    PREBUILD = "at full size on a driver that runs nothing, which leaves the kernels in the cache"


class Case(NamedTuple):
    name: str
    function: Callable  # of a Trial and the arguments. It must be a module's own, for the child to import
    arguments: tuple = ()
    seconds: float = 60  # its limit on a GPU, which does not count its waits for a turn


class Trial:
    """What a case sees of the runner."""

    def __init__(self, mode, connection=None):
        self._mode, self._connection, self.has_turn = mode, connection, False
        self.on_gpu, self.has_values = mode is Mode.GPU, mode is not Mode.PREBUILD

    def size(self, full, small):
        return small if self._mode is Mode.REHEARSE else full

    def report(self, table, row):
        """Add a row, a dict of plain values, to the table of that title. It is kept even if the case then fails."""
        self._connection.send(("row", {"table": table, **row}))

    def take_turn(self):
        """Wait until the GPU is this case's alone. It stays so until the process has gone, and its memory with it."""
        if self.on_gpu and not self.has_turn:
            self._connection.send(("ask", None))
            self._connection.recv()
        self.has_turn = True

    @contextlib.contextmanager
    def turn(self):
        """`take_turn`, for the length of a block that does not fail. Whatever is timed belongs in one."""
        had_turn = self.has_turn
        self.take_turn()
        yield
        if not had_turn:
            flow.cuda.synchronize()
            self.has_turn = False
            self._connection.send(("release", None))


def _run_case(case, mode, architecture, connection):
    os.setpgid(0, 0)  # so that a kill reaches the processes that it starts
    emulated = {"capability": divmod(architecture, 10), "run_kernels": mode is Mode.REHEARSE, "pooling": True}
    try:
        with using_driver(None if mode is Mode.GPU else EmulatedDriver(**emulated)):
            flow.manual_seed(0)
            connection.send(("gpu", flow.cuda.get_device_name()))
            flow.cuda.synchronize()  # which makes the context, outside any turn
            case.function(Trial(mode, connection), *case.arguments)
            flow.cuda.synchronize()
    except Exception:
        connection.send(("end", traceback.format_exc()))
    else:
        connection.send(("end", None))


class _Child:
    def __init__(self, context, case, mode, architecture):
        self.case, self.record = case, {"case": case.name, "gpu": None, "error": None, "rows": []}
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_run_case, args=(case, mode, architecture, theirs))
        self._process.start()
        theirs.close()
        self.is_waiting = self.has_turn = self.has_ended = False
        self.seconds = self.gpu_seconds = 0.0

    def receive(self):
        try:
            kind, content = self.connection.recv()
        except (EOFError, ConnectionError):
            kind, content = "end", "its process died"
        if kind == "row":
            self.record["rows"].append(content)
        elif kind == "gpu":
            self.record["gpu"] = content
        elif kind == "end":
            self.end(content)
        else:
            self.is_waiting, self.has_turn = kind == "ask", False

    def give_turn(self):
        self.is_waiting, self.has_turn = False, True
        with contextlib.suppress(ConnectionError):  # the next `receive` finds that it has died
            self.connection.send(True)

    def charge(self, seconds):
        self.seconds += seconds * (not self.is_waiting)
        self.gpu_seconds += seconds * self.has_turn

    def end(self, error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # in case it has no group yet
        self._process.join(10)
        self.record |= {"error": error, "seconds": round(self.seconds, 1), "gpu_seconds": round(self.gpu_seconds, 1)}
        self.has_ended, self.is_waiting, self.has_turn = True, False, False


def read_results(path):
    """The latest record of each case, by its name. A line that was cut short counts for nothing."""
    records = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            record = json.loads(line)
            records[record["case"]] = record
    return records


def _keep(record, path, mode):
    with path.open("a") as file:
        print(f"\n{json.dumps(record)}", file=file)
    outcome = f"FAILED: {record['error']}" if record["error"] else "done"
    print(
        f"\n# {record['case']} ({record['gpu']}, {record['seconds']} s, {record['gpu_seconds']} s in turns): {outcome}"
    )
    tables = format_tables(record["rows"])
    print(tables if mode is Mode.GPU else "", end="", flush=True)  # elsewhere their times only stand in


def run(cases, path, mode, *, architecture=90, workers=1, seconds=float("inf"), preload=()):
    """Run cases, the first being the most wanted, for so many seconds at most.

    `architecture` is the emulator's. The modules of `preload` are imported once for all the children.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*preload, *{case.function.__module__ for case in cases}])
    pending, children, start = list(cases), [], time.monotonic()
    try:
        while (pending or children) and time.monotonic() < start + seconds:
            while pending and len(children) < workers:
                children.append(_Child(context, pending.pop(0), mode, architecture))
            before = time.monotonic()
            ready = wait([child.connection for child in children], _POLL_SECONDS)
            elapsed = time.monotonic() - before
            for child in children.copy():
                child.charge(elapsed)
                if child.connection in ready:
                    child.receive()
                elif mode is Mode.GPU and child.seconds > child.case.seconds:
                    child.end(f"it ran past its limit of {child.case.seconds} s")
                if child.has_ended:
                    children.remove(child)
                    _keep(child.record, path, mode)
            waiting = [child for child in children if child.is_waiting]
            if waiting and not any(child.has_turn for child in children):
                waiting[0].give_turn()
    finally:
        for child in children:
            child.end("the command was stopped, or ran out of time")
            _keep(child.record, path, mode)
