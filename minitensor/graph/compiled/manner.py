"""What a function is told, when it asks whether it is being compiled.

Libraries take a yes to mean that values cannot be read, which holds here too. But some also steer round the limits of
PyTorch's compiler, into code that no trace can follow. Those are traced again, and told only of a
capture, as by a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Manner:
    says_compiling: bool = True
    was_asked: bool = False

    @contextmanager
    def assumed(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current = ContextVar[Manner | None]("minitensor.manner", default=None)


def is_capturing() -> bool:
    """Whether a compiled function is being traced, or run again as it was traced."""
    return _current.get() is not None


def is_compiling() -> bool:
    if manner := _current.get():
        manner.was_asked = True
    return manner is not None and manner.says_compiling
