"""Whether a family of kernels may run on a GPU, or the proven kernels must stand in for it.

The first question about a family has it checked against those kernels, by `minitensor.cuda.self_check`. That runs in a
process of its own, as a hang cannot be cancelled and a bad access spoils a context for good. The verdict is cached on
disk, and never changes within a process, since a replay must repeat its bits.

Nothing can stand in for the sole kernels of an op. Those are checked against the CPU's, and raise if they fail.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from minitensor.vm.executor import prepared
from minitensor_kernels import cache
from minitensor_kernels.cuda.driver import Gpu
from minitensor_kernels.cuda.launcher import SOLE_KERNELS

SOLE_FAMILIES = tuple(sorted(set(SOLE_KERNELS.values())))
FAMILIES = (
    "early_starts",
    "fast_maths",
    "few_rows",
    "fused_attention",
    "mma_epilogues",
    "row_kernels",
    "wgmma_attention",
    "wgmma_products",
    *SOLE_FAMILIES,
)
VARIABLE = "MINITENSOR_CUDA_KERNELS"
FAILED = 3  # the check's exit status if it has a verdict against the family, which it then prints

_COMMAND = "-P", "-m", "minitensor.cuda.self_check"
_MOST_SECONDS = 300  # compiling included. The check has a far shorter limit of its own for running kernels


class _Verdict(NamedTuple):
    objection: str  # empty for a family that passed
    is_decided: bool = True


class _UndecidedError(Exception):
    """The check could not run, which says nothing of the kernels."""


_overrides: dict[str, bool] = {}
_verdicts: dict[tuple[str, str], _Verdict] = {}  # by the family and the GPU's name
_asking = threading.RLock()


def _parse(choices: str) -> dict[str, bool]:
    forced: dict[str, bool] = {}
    for choice in choices.replace(",", " ").split():
        sign, name = choice[0], choice[1:]
        if sign not in "+-" or name not in (*FAMILIES, "all"):
            raise RuntimeError(f"{VARIABLE} has {choice!r}: write + or - and then one of all, {', '.join(FAMILIES)}")
        forced |= dict.fromkeys(FAMILIES if name == "all" else [name], sign == "+")
    return forced


@functools.cache
def _forced_by_environment() -> dict[str, bool]:
    return _parse(os.environ.get(VARIABLE, ""))


@contextlib.contextmanager
def forcing(choices: str) -> Iterator[None]:
    """For checks and benchmarks: plan the block's calls as if the environment's variable ended in these choices."""
    global _overrides
    before, _overrides = _overrides, _overrides | _parse(choices)
    prepared.clear()
    try:
        yield
    finally:
        _overrides = before
        prepared.clear()


def allows(gpu: Gpu, index: int, family: str) -> bool:
    """Whether to use a family, or the kernels that stand in for it."""
    if (forced := _forced(family)) is not None:
        return forced
    verdict, is_new = _verdict_on(gpu, index, family)
    if verdict.objection and is_new:
        _warn(family, verdict, f"Slower kernels stand in on {gpu.properties.name}", "-")
    return not verdict.objection


def require(gpu: Gpu, index: int, family: str) -> None:
    """Raise if a sole family has failed its check."""
    if _forced(family) is not None:
        return
    verdict, is_new = _verdict_on(gpu, index, family)
    if verdict.objection and verdict.is_decided:
        raise RuntimeError(
            f"minitensor's {family} {verdict.objection} on {gpu.properties.name}. Run this op on the CPU, "
            f"or set {VARIABLE}=+{family} to use them anyway."
        )
    if verdict.objection and is_new:
        _warn(family, verdict, f"They run unchecked on {gpu.properties.name}", "+")


def _forced(family: str) -> bool | None:
    assert family in FAMILIES, family
    return _overrides.get(family, _forced_by_environment().get(family))


def _warn(family: str, verdict: _Verdict, outcome: str, sign: str) -> None:
    advice = f"Set {VARIABLE}={sign}{family} to choose that with no check"
    warnings.warn(f"minitensor's {family} {verdict.objection}. {outcome}. {advice}.", RuntimeWarning, stacklevel=1)


def _verdict_on(gpu: Gpu, index: int, family: str) -> tuple[_Verdict, bool]:
    """With whether this process asks for the first time. An emulated GPU has no driver, and needs no check."""
    if gpu.driver_version is None:
        return _Verdict(""), False
    with _asking:
        if is_new := (key := (family, gpu.properties.name)) not in _verdicts:
            try:
                _verdicts[key] = _Verdict(objection_to(gpu, index, family))
            except _UndecidedError as error:
                _verdicts[key] = _Verdict(f"could not be checked ({error})", is_decided=False)
        return _verdicts[key], is_new


def objection_to(gpu: Gpu, index: int, family: str) -> str:
    """Why the family must not run, or nothing. It raises if the check cannot run."""
    name = _entry_name(gpu, family)
    if (known := cache.read(name)) is not None:
        return known.decode()
    with _one_process_at_a_time():
        return cache.fetch(name, lambda: _check(family, index).encode()).decode()


def _entry_name(gpu: Gpu, family: str) -> str:
    """Planners name their kernels' modules without importing them, so the digest is of every module."""
    root = Path(cache.__file__).parent
    paths = (path.relative_to(root).with_suffix("") for path in root.glob("cuda/**/*.py"))
    source = cache.source_digest(*sorted(".".join(path.parts) for path in paths if "emulator" not in path.parts))
    identity = repr((family, source, gpu.properties.name, gpu.driver_version))
    return f"verdict_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


@contextlib.contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """Of ranks that start together, one checks and the others read its verdict. With no folder to lock, each checks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            cache.folder().mkdir(parents=True, exist_ok=True)
            folder = os.open(cache.folder(), os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # or a process that was forked meanwhile would hold it
        yield


def _check(family: str, index: int) -> str:
    """The child is a command of its own, so it never imports the user's script. It finds packages as we do."""
    if not sys.executable or getattr(sys, "frozen", False):  # which would start the user's program again
        raise _UndecidedError("there is no Python to run the check")
    paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    try:
        child = subprocess.run(
            [sys.executable, *_COMMAND, family, str(index)],
            env=os.environ | {"PYTHONPATH": paths},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_MOST_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _UndecidedError(error) from None
    if child.returncode == -signal.SIGALRM:
        return "failed the self-check (a kernel did not end)"
    if child.returncode == FAILED:
        return f"failed the self-check ({_last_line(child.stdout)})"
    if child.returncode or _last_line(child.stdout) != "passed":  # a status of 0 is also what an ignored SIGCHLD gives
        raise _UndecidedError(_last_line(child.stderr) or f"its process ended with status {child.returncode}")
    return ""


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
