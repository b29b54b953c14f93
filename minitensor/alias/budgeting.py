"""A whole program under a budget: what that cost, or in a dry run whether its first steps fit."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from minitensor import remat
from minitensor.alias.journal import Journal
from minitensor.base import mode
from minitensor.base.callers import outwards, package_of
from minitensor.base.devices import CPU, CUDA
from minitensor.base.errors import OutOfMemoryError
from minitensor.core.dry_run import report
from minitensor.core.tensor import Tensor
from minitensor.memory.sizes import format_bytes
from minitensor.vm import budgets, runtime
from minitensor.vm.dry import DryDevices
from minitensor.vm.executor import prepared

_STEPS = 3  # the first makes the optimizer's state, and transfers run ahead from the third
_MOST_MODULE_CALLS = 20_000  # with no backward pass. Generating from zeros may never end
_SPAWNERS = "multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver"
_SHELLS = "sh", "bash", "dash", "zsh"
_WRITERS = "accelerate", "cp", "curl", "mv", "rm", "rsync", "tar", "torchrun", "unzip", "wget"
_FITS, _DOES_NOT_FIT, _CANNOT_TELL = range(3)  # exit statuses


def budgeted(budget: str | None, dry_run: bool) -> AbstractContextManager[None]:
    """The block is the program. Its child processes get the budget too. A dry run ends the process."""
    if budget:
        remat.set_budget(budget, ["cpu", "cuda"])
        os.environ[budgets.VARIABLE] = budget
    return _dry() if dry_run else _accounted()


def _say(line: str, is_interrupting: bool = False) -> None:
    """A program that is interrupted may be in the middle of a line, as a progress bar always is."""
    with suppress(OSError, ValueError):  # the program may have closed it
        print("\n" * is_interrupting + f"minitensor: {line}", file=sys.stderr, flush=True)


@contextmanager
def _accounted() -> Iterator[None]:
    process, has_budget = os.getpid(), runtime.budgets.limits_any
    try:
        yield
    finally:
        if has_budget and os.getpid() == process:
            _say(_account(remat.stats(), remat.get_budget()))


def _account(stats: remat.Stats, budget: int | None) -> str:
    peak = f"peak {format_bytes(stats.peak)}" + ("" if budget is None else f" of a budget of {format_bytes(budget)}")
    return (
        f"{peak}, floor {format_bytes(stats.floor)}; {format_bytes(stats.bytes_written)} written, "
        f"{format_bytes(stats.bytes_read)} read, {stats.replays} ops run again, about {stats.extra_time:.0%} extra time"
    )


class _Stop(BaseException):
    """No `except Exception` of the program's catches it."""


class _FirstSteps(mode.Interceptor):
    """Stops the program once it has shown what it needs. A step is a change to the weights between backward passes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = prepared
        self.reason: str | None = None
        self.is_cut_short = False  # whether it has shown too little
        self._steps = self._module_calls = 0
        self._weights: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # the versions of their storages

    def stop(self, reason: str, is_cut_short: bool = False) -> NoReturn:
        if self.reason is None:
            self.reason, self.is_cut_short = reason, is_cut_short and not self._count_steps()
        raise _Stop

    def _count_steps(self) -> int:
        if any(storage.version != version for storage, version in self._weights.items()):
            self._steps += 1
            self._weights.clear()
        return self._steps

    def on_accumulate(self, leaf: Tensor) -> None:
        self._weights[leaf._storage] = leaf._storage.version

    def backward(self, run: Callable[[list[Any]], object], outputs: list[Any], has_gradients: bool) -> None:
        if self._count_steps() >= _STEPS:
            self.stop(f"it had taken {_STEPS} steps")
        self._module_calls = 0
        run(outputs)

    def module_call(self, module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        self._module_calls += 1
        if self.reason or self._module_calls > _MOST_MODULE_CALLS:
            self.stop(f"it had called modules {_MOST_MODULE_CALLS:,} times with no backward pass")
        return forward

    def needs_values(self, what: str) -> None:
        self.stop(f"it needed true values, for {what}", is_cut_short=True)

    def side_effect(self, what: str = mode.READING) -> None:
        """safetensors writes from compiled code, where the journal cannot see it. But first it asks for addresses."""
        for frame in outwards(sys._getframe(1)):
            if package_of(frame.f_globals) == "safetensors" and frame.f_code.co_name.startswith("save"):
                self.needs_values("a file that is saved")

    def hear(self, event: str, details: tuple[Any, ...]) -> None:
        if started := _started(event, details):
            self.stop(f"it would start {started}, which would run for real", is_cut_short=True)


def _started(event: str, details: tuple[Any, ...]) -> str | None:
    """The program that an audit event starts, if it is apt to change files. Libraries ask others about the machine."""
    if event == "import" and details[0] in _SPAWNERS:  # they start it with no event of its own
        return "another Python"
    if event == "os.system":
        return "a shell"
    if event not in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
        return None
    name = os.path.basename(os.fsdecode(details[0]))
    if name.startswith("python") or sys.executable in details[1]:
        return "another Python"
    return "a shell" if name in _SHELLS else name if name in _WRITERS else None


@contextmanager
def _dry() -> Iterator[None]:
    steps, dry, process = _FirstSteps(), DryDevices(lifts_budgets=True), os.getpid()
    journal = Journal(lambda reason: steps.stop(reason, is_cut_short=True))
    sys.addaudithook(steps.hear)
    with (
        dry.installed(replace(runtime.budgets, covered=frozenset({CPU, CUDA}))),
        mode.using(interceptor=steps),
        open(os.devnull, "w") as nowhere,
    ):
        status = _CANNOT_TELL
        try:
            with redirect_stdout(nowhere), _until_stopped():
                yield
            if os.getpid() == process:
                status, verdict = _verdict(dry, steps)
                _say(f"dry run, until {steps.reason or 'the program ended'}: {verdict}", bool(steps.reason))
        except OutOfMemoryError as error:  # a Graph's plan, which cannot go on under another budget
            status = _DOES_NOT_FIT
            _say(f"dry run: does not fit: {error}")
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            _say("dry run: cannot tell, as the program failed. Every value reads as zero in a dry run")
        finally:
            if os.getpid() == process:
                journal.undo()
        os._exit(status)  # or its threads and its exit handlers would go on, and write what they like


@contextmanager
def _until_stopped() -> Iterator[None]:
    try:
        yield
    except _Stop:
        pass
    except SystemExit as ending:
        if ending.code:
            raise


def _verdict(dry: DryDevices, steps: _FirstSteps) -> tuple[int, str]:
    used = [executor.plain.device for executor in runtime.remat_executors() if executor.residents.counts.peak]
    reports = {where: report(dry, where) for where in used}
    text = "; ".join(f"on {where}, " * (len(used) > 1) + str(each) for where, each in reports.items())
    if not all(each.fits for each in reports.values()):
        return _DOES_NOT_FIT, text
    if steps.is_cut_short or not reports:
        return _CANNOT_TELL, "cannot tell, as it had taken no step" + f". So far: {text}" * bool(reports)
    return _FITS, text
