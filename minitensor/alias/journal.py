"""Notes what a program does to files, through Python's audit events, for `undoing.py` to undo."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from minitensor.alias import undoing
from minitensor.base.forking import fork_safe
from minitensor_kernels import cache

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def _caches() -> list[Path]:
    """What goes there is no output, and other processes share it."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    models = os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME") or root / "huggingface") / "hub"
    return [Path(os.path.realpath(folder)) for folder in (cache.folder(), models, "/proc")]


def _entry(name: Any, dir_fd: int | None) -> Path:
    """A link is itself here, as it is to a rename."""
    path = Path("" if dir_fd in (None, -1) else f"/proc/self/fd/{dir_fd}", os.fsdecode(name))
    return Path(os.path.realpath(path.parent), path.name)


def _target(name: Any) -> Path:
    return Path(os.path.realpath(os.fsdecode(name)))


def _may_have_dir_fd(name: Any) -> bool:
    """The event of `os.open` leaves out its `dir_fd`, so a relative name may lie in any folder that is open."""
    return not os.path.isabs(name) and any(entry.is_dir() for entry in list(Path("/proc/self/fd").iterdir()))


class Journal:
    """New files and folders are noted, and a file is set aside before it is written. Other changes go to `refuse`.

    Forked processes go on with it. Once it has been undone, any change that it hears of fails.
    """

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse, self._caches = refuse, _caches()
        self._made: set[Path] = set()
        self._lock, self._is_listening = fork_safe(threading.RLock()), True
        reading, self._pipe = os.pipe()
        command = [sys.executable, "-I", "-S", undoing.__file__]
        self._undoer = subprocess.Popen(command, stdin=reading, start_new_session=True)  # where Ctrl-C does not reach
        os.close(reading)
        sys.addaudithook(self._hear)

    def _hear(self, event: str, details: tuple[Any, ...]) -> None:
        if event.startswith(("open", "os.", "shutil.")):
            with self._lock:
                if self._is_listening:
                    try:
                        self._is_listening = False  # to its own work
                        self._note((event, *details))
                    finally:
                        self._is_listening = True

    def _note(self, call: tuple[Any, ...]) -> None:
        if len(call) < 2 or not isinstance(call[1], str | bytes | os.PathLike):
            return
        match call:
            case "open", name, None, flags if flags & _WRITING and _may_have_dir_fd(name):
                self._refuse(f"it would write '{os.fsdecode(name)}', perhaps in a folder given by dir_fd")
            case "open", name, _, flags if flags & _WRITING:
                self._before_writing(_target(name), flags)
            case "os.truncate", name, _:
                self._before_writing(_target(name), 0)
            case ("os.mkdir", name, _, dir_fd) | ("os.symlink", _, name, dir_fd):
                self._before_making(_entry(name, dir_fd))
            case "os.link", old, name, old_dir_fd, dir_fd:  # a write by the new name would reach the old file
                self._expendable(_target(_entry(old, old_dir_fd)), "link to")
                self._before_making(_entry(name, dir_fd))
            case "os.rename", old, name, old_dir_fd, dir_fd:
                source, target = self._expendable(_entry(old, old_dir_fd)), self._expendable(_entry(name, dir_fd))
                for path in sorted(path for path in self._made if path.is_relative_to(source)):
                    self._claim(target / path.relative_to(source))
            case "os.remove" | "os.rmdir" | "shutil.rmtree", name, dir_fd:
                self._expendable(_entry(name, dir_fd))

    def _is_cached(self, path: Path) -> bool:
        return "__pycache__" in path.parts or any(map(path.is_relative_to, self._caches))

    def _tell(self, path: Path, original: Path | None = None) -> None:
        os.write(self._pipe, json.dumps([str(path), original and str(original)]).encode() + b"\n")

    def _claim(self, path: Path) -> None:
        if not self._is_cached(path):
            self._tell(path)
            self._made.add(path)

    def _expendable(self, path: Path, verb: str = "replace or remove") -> Path:
        if not self._made.isdisjoint([path, *path.parents]):
            self._claim(path)
        elif os.path.lexists(path) and not self._is_cached(path):
            self._refuse(f"it would {verb} '{path}'")
        return path

    def _before_making(self, path: Path) -> None:
        if not os.path.lexists(path):
            self._claim(path)

    def _before_writing(self, path: Path, flags: int) -> None:
        if path in self._made or not path.exists():
            self._claim(path)
        elif path.is_file() and not flags & os.O_EXCL and not self._is_cached(path):
            self._tell(path, original := path.with_name(f".{path.name}.before-dry-run-{secrets.token_hex(4)}"))
            path.rename(original)
            self._claim(path)
            if flags & os.O_TRUNC:
                path.touch()
            else:
                shutil.copy2(original, path)

    def undo(self) -> None:
        with self._lock:
            os.write(self._pipe, b"\n")
            self._undoer.wait()
