"""Why a compiled function runs eagerly."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from minitensor.base.callers import is_users, users_line

_raised = ContextVar["list[Untraceable] | None"]("minitensor.refusals", default=None)


class Untraceable(BaseException):
    """It is no Exception, so that the function's own handlers let it through."""

    is_expected = False  # the program has asked for it, so it gets no warning

    def __init__(self, reason: str, find_line: Callable[[], str] | None = None, is_lasting: bool = False) -> None:
        """Unless it `is_lasting`, it may be of something that only a first call does, such as filling a cache."""
        super().__init__(reason)
        self.reason, self.find_line, self.is_lasting = reason, find_line or users_line().__str__, is_lasting
        if (raised := _raised.get()) is not None:
            raised.append(self)

    @classmethod
    def from_error(cls, error: Exception) -> Untraceable:
        """Which the eager call raises too, unless it came of the tensors' having no values."""
        frames = [x for x in traceback.walk_tb(error.__traceback__) if is_users(x[0].f_globals)]
        line = f'File "{frames[-1][0].f_code.co_filename}", line {frames[-1][1]}' if frames else users_line()
        return cls(f"its trace raised {error!r:.200}", line.__str__)


class Disabled(Untraceable):
    is_expected = True

    def __init__(self, reason: str) -> None:
        super().__init__(reason, is_lasting=True)


class Needless(Disabled):
    """Nothing is lost by running it eagerly, so even `fullgraph` lets it pass."""


@contextmanager
def insisting() -> Iterator[None]:
    """The first refusal within the block ends it, even if a bare `except` has swallowed that and gone another way."""
    token = _raised.set(raised := list[Untraceable]())
    try:
        with suppress(Untraceable):
            yield
        if raised:
            raise raised[0]
    finally:
        _raised.reset(token)
        raised.clear()  # or its traceback would be a cycle
