"""Tells the user's code from the library's."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType as Frame
from typing import Any

OURS = {"minitensor", "minitensor_kernels"}
_DEPENDENCIES = {"numpy", "numba", "llvmlite", "mpi4py", "tqdm"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def package_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a script, a notebook, or any package that minitensor does not stand on."""
    if (package := package_of(namespace)) in sys.stdlib_module_names:
        return not (namespace.get("__file__") or _STANDARD_LIBRARY).startswith(_STANDARD_LIBRARY)
    return package not in OURS and package not in _DEPENDENCIES


def is_ours(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in OURS


def is_users_class(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    return is_users(vars(home) if home else {"__name__": kind.__module__})


def outwards(frame: Frame | None) -> Iterator[Frame]:
    while frame:
        yield frame
        frame = frame.f_back


def users_line(start: Frame | None = None) -> str:
    """That of the innermost frame that is the user's."""
    frames = list(outwards(start or sys._getframe(1)))  # its own frame would make a cycle, with all the callers'
    frame = next((x for x in frames if is_users(x.f_globals)), frames[-1])
    file, text = frame.f_code.co_filename, linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return f'File "{file}", line {frame.f_lineno}, in {frame.f_code.co_name}' + f": {text}" * bool(text)
