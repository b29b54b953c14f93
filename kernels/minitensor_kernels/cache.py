"""Compiled code on disk, shared by every process.

An entry is named by its kernel's key, the target, and the source of the kernel's module with all that it imports, so
editing one family recompiles that family alone. Entries appear by an atomic rename and carry a checksum: racing
processes need no lock, and a damaged entry is compiled again. Without a writable folder, every process compiles.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_ROOT = Path(__file__).parent
_IMPORT = re.compile(rb"^from minitensor_kernels([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_SIZE = 32
_PATIENCE_SECONDS = 2.0

_seconds_compiling = 0.0
_suspended: list[Iterator[bytes]] = []  # never closed: Python 3.12 would link each to the frames that close it


class Kernel(NamedTuple):
    """Plain data that rebuilds a kernel: `builder(*variant)` in the module `family` of this package makes its code."""

    family: str
    builder: str
    variant: tuple[Any, ...] = ()

    def build(self) -> Any:
        return getattr(importlib.import_module(f"minitensor_kernels.{self.family}"), self.builder)(*self.variant)


def folder() -> Path:
    if chosen := os.environ.get("MINITENSOR_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "minitensor"


@functools.cache
def _source(module: str) -> bytes:
    path = _ROOT / f"{module.replace('.', '/')}.py"
    return path.read_bytes() if path.is_file() else b""


@functools.cache
def source_digest(*modules: str) -> str:
    """A hash of these modules of the package, and of all those that they import."""
    reached, pending = set(modules), list(modules)
    while pending:
        for package, names in _IMPORT.findall(_source(pending.pop())):
            paths = [package, *(package + b"." + name for name in re.findall(rb"\w+", names))]
            found = {path.decode().lstrip(".") for path in paths} - reached
            reached |= found
            pending += found
    return hashlib.sha256(b"".join(map(_source, sorted(reached)))).hexdigest()


def entry_name(kernel: Kernel, compiler: str, target: str) -> str:
    identity = repr((kernel, source_digest(kernel.family, compiler), target))
    return f"{kernel.family.replace('.', '_')}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def read(name: str) -> bytes | None:
    """The entry's code, if it is there and whole."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    code = stored[_CHECKSUM_SIZE:]
    return code if hashlib.sha256(code).digest() == stored[:_CHECKSUM_SIZE] else None


def fetch(name: str, compile_it: Callable[[], bytes]) -> bytes:
    if (code := read(name)) is not None:
        return code
    start = time.perf_counter()
    code = _apart_from_callers(compile_it)
    _explain_wait(time.perf_counter() - start, _keep(folder() / name, hashlib.sha256(code).digest() + code))
    return code


def _apart_from_callers(compile_it: Callable[[], bytes]) -> bytes:
    """Numba leaves exceptions in reference cycles, and their frames would keep every caller's tensors alive.

    A generator that has yielded forgets who called it, so the chain of frames ends there.
    """
    generator = (run() for run in [compile_it])
    _suspended.append(generator)
    return next(generator)


def _keep(path: Path, content: bytes) -> bool:
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True


def _explain_wait(seconds: float, kept: bool) -> None:
    """Speak once, when the process has spent long enough compiling for a person to wonder."""
    global _seconds_compiling
    before, _seconds_compiling = _seconds_compiling, _seconds_compiling + seconds
    if before < _PATIENCE_SECONDS <= _seconds_compiling:
        outlook = (
            f"later runs load them from {folder()}"
            if kept
            else f"{folder()} is not writable, so set MINITENSOR_CACHE to a folder that is"
        )
        print(f"minitensor: compiling kernels on first use; {outlook}", file=sys.stderr)
