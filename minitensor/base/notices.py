"""Warnings about a request that is accepted, but gains nothing here."""

import sys
import warnings

given: set[str] = set()


def warn_once(message: str) -> None:
    """Once in a process, and at the line that called into the library."""
    if message not in given:
        given.add(message)
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "minitensor":
            level, frame = level + 1, frame.f_back
        warnings.warn(message, stacklevel=level)
