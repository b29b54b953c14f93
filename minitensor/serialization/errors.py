"""How a file that cannot be loaded is reported."""

import contextlib
from collections.abc import Iterator

from minitensor.base.errors import OutOfMemoryError

MALFORMED = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError  # what bad values cause


class LoadError(RuntimeError):
    """A file is damaged, or is not of a kind that `load` reads. The message names the file and the cause."""

    __module__ = "minitensor.serialization"


class Unreadable(Exception):
    """The cause alone. `load` adds the file's name."""


@contextlib.contextmanager
def interpreting(part: str) -> Iterator[None]:
    """Blame the file for whatever goes wrong in making sense of `part`, which may hold any JSON at all."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MALFORMED as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise Unreadable(f"{part} is malformed: {reason:.300}") from None
