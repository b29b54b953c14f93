"""The other ways in which PyTorch lets a caller write an argument."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from minitensor.ops.common.destinations import into

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


@functools.cache
def _takes_dtype(function: Callable[..., Any]) -> bool:
    return "dtype" in inspect.signature(function).parameters


def _also_taking(function: Callable[Parameters, Result], extras: set[str]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def respelled(*args: Any, **keywords: Any) -> Result:
        if not keywords:
            return function(*args)  # type: ignore[call-arg]
        if extras.isdisjoint(keywords):
            return function(*args, **keywords)
        for theirs in keywords.keys() & _NUMPY_KEYWORDS:
            if (ours := _NUMPY_KEYWORDS[theirs]) in keywords:
                raise TypeError(f"{function.__name__}: give {ours} or {theirs}, not both")
            keywords[ours] = keywords.pop(theirs)
        if "out" not in extras or (out := keywords.pop("out", None)) is None:
            return function(*args, **keywords)
        if _takes_dtype(function) and keywords.get("dtype") is None:
            keywords["dtype"] = getattr(out, "dtype", None)  # a sum is taken in the dtype that is to hold it
        return into(out, function, *args, **keywords)

    return respelled


def numpy_keywords(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let a function take `axis` for `dim`, and `keepdims` for `keepdim`."""
    return _also_taking(function, {*_NUMPY_KEYWORDS})


def takes_out(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let a function take `out`, and NumPy's keywords. One that would feel this extra call uses `into` itself."""
    return _also_taking(function, {*_NUMPY_KEYWORDS, "out"})


def spread_or_named(op: str, spread: tuple[Any, ...], named: int | Sequence[int] | None) -> Any:
    """Integers given as in `zeros(2, 3)`, or as in `zeros(size=(2, 3))`."""
    if named is not None and spread:
        raise TypeError(f"{op}: got the same argument twice, as {spread} and by keyword as {named}")
    return spread if named is None else named
