"""Notes what a program does to files, through Python's audit events, and undoes it."""

import os
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from minitensor_kernels import cache

_WRITING = os.O_WRONLY | os.O_RDWR
_REMOVALS = {"os.remove": 1, "os.rmdir": 1, "shutil.rmtree": 1, "os.truncate": None}  # with the place of `dir_fd`


def _caches() -> list[Path]:
    """What goes there is no output, and other processes share it."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    models = os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME") or root / "huggingface") / "hub"
    return [Path(os.path.realpath(folder)) for folder in (cache.folder(), models, "/dev", "/proc")]


def _entry(name: Any) -> Path:
    """A link is itself here, as it is to a rename."""
    path = Path(os.path.abspath(os.fsdecode(name)))
    return Path(os.path.realpath(path.parent), path.name)


class Journal:
    """New files and folders are noted, and a file is set aside before it is written. Other changes go to `refuse`."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse, self._caches, self._process = refuse, _caches(), os.getpid()
        self._made: set[Path] = set()
        self._originals: dict[Path, Path] = {}
        self._lock, self._is_listening = threading.RLock(), True
        sys.addaudithook(self._hear)

    def _hear(self, event: str, details: tuple[Any, ...]) -> None:
        if event.startswith(("open", "os.", "shutil.")) and os.getpid() == self._process:
            with self._lock:
                if self._is_listening:
                    self._is_listening = False  # to its own work
                    try:
                        self._note(event, details)
                    finally:
                        self._is_listening = True

    def _note(self, event: str, details: tuple[Any, ...]) -> None:
        if not details or not isinstance(details[0], str | bytes | os.PathLike):
            return
        if event == "open" and details[2] & _WRITING:
            self._before_writing(Path(os.path.realpath(os.fsdecode(details[0]))), details[2])
        elif event in ("os.mkdir", "os.link", "os.symlink"):
            if not os.path.lexists(path := _entry(details[event != "os.mkdir"])) and not self._is_free(path):
                self._made.add(path)
        elif event == "os.rename":
            source, target = map(self._expendable, details[:2])
            moved = {path for path in self._made if path.is_relative_to(source)}
            self._made |= {target / path.relative_to(source) for path in moved}
        elif event in _REMOVALS and ((place := _REMOVALS[event]) is None or details[place] in (None, -1)):
            self._expendable(details[0])

    def _is_free(self, path: Path) -> bool:
        return path in self._made or "__pycache__" in path.parts or any(map(path.is_relative_to, self._caches))

    def _expendable(self, name: Any) -> Path:
        if os.path.lexists(path := _entry(name)) and not self._is_free(path):
            self._refuse(f"it would replace or remove '{path}'")
        return path

    def _before_writing(self, path: Path, flags: int) -> None:
        if self._is_free(path) or (path.exists() and (flags & os.O_EXCL or not path.is_file())):
            return
        original = path.with_name(f".{path.name}.before-dry-run-{self._process}")
        if exists := path.exists():
            self._originals[path] = path.rename(original)
        self._made.add(path)
        if exists and flags & os.O_TRUNC:
            path.touch()
        elif exists:
            shutil.copy2(original, path)

    def undo(self) -> None:
        with self._lock:
            self._is_listening = False
            for path in sorted(self._made, reverse=True):
                with suppress(OSError):  # it has gone, or another process has put something in it
                    (path.rmdir if path.is_dir() and not path.is_symlink() else path.unlink)()
            for path, original in self._originals.items():
                original.replace(path)
