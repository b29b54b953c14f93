"""The other ways in which PyTorch lets a caller write an argument."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def numpy_keywords(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let a function take `axis` for `dim`, and `keepdims` for `keepdim`."""

    @functools.wraps(function)
    def respelled(*args: Any, **keywords: Any) -> Result:
        if not keywords:
            return function(*args)  # type: ignore[call-arg]
        for theirs in keywords.keys() & _NUMPY_KEYWORDS:
            if (ours := _NUMPY_KEYWORDS[theirs]) in keywords:
                raise TypeError(f"{function.__name__}: give {ours} or {theirs}, not both")
            keywords[ours] = keywords.pop(theirs)
        return function(*args, **keywords)

    return respelled


def spread_or_named(op: str, spread: tuple[Any, ...], named: int | Sequence[int] | None) -> Any:
    """Integers given as in `zeros(2, 3)`, or as in `zeros(size=(2, 3))`."""
    if named is not None and spread:
        raise TypeError(f"{op}: got the same argument twice, as {spread} and by keyword as {named}")
    return spread if named is None else named
