"""The names by which pickles refer to containers, paths, dates, NumPy's arrays and the like, and what makes each."""

import argparse
import datetime
import math
import pathlib
import re
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any
from uuid import UUID, SafeUUID

import numpy as np

from minitensor.serialization.allowed import name_of
from minitensor.serialization.limits import MAX_DECIMAL_LENGTH, MAX_TERM_BITS, naturals, of_type
from minitensor.serialization.unpickling import Maker

NUMPY_NUMBER = re.compile(r"[<>|][biufc]\d{1,2}")
_TEXT = re.compile(r"[<>|][US]\d{1,8}")
_OBJECT_FLAGS = 63
_PATHS: dict[str, type[pathlib.PurePath]] = {
    "PosixPath": pathlib.PosixPath,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "WindowsPath": pathlib.PureWindowsPath,  # the other kind can only be made on Windows
}


def numpy_dtype(code: Any) -> np.dtype[Any]:
    if not NUMPY_NUMBER.fullmatch(code):
        raise ValueError(f"{code!r} is not a NumPy type of number")
    return np.dtype(code)


def with_metadata(state: OrderedDict[Any, Any], attributes: Any) -> OrderedDict[Any, Any]:
    """A module's state dict carries the versions of its layers as an attribute. Any other attribute is dropped."""
    if isinstance(attributes, dict) and isinstance(metadata := attributes.get("_metadata"), dict):
        vars(state)["_metadata"] = metadata
    return state


def _bytes(data: str | bytes | bytearray = b"", encoding: str = "latin1") -> bytes:
    """Protocol 2 has no bytes: it spells them as text."""
    if encoding not in ("latin1", "latin-1") or not isinstance(data, str | bytes | bytearray):
        raise ValueError("bytes must be given as such, or as Latin-1 text")
    return data.encode("latin1") if isinstance(data, str) else bytes(data)


def _dtype(code: str, state: Any) -> np.dtype[Any]:
    if state[7:] == (_OBJECT_FLAGS,):
        return np.dtype(object)
    code = of_type(str, state[1]) + code
    return np.dtype(code) if _TEXT.fullmatch(code) else numpy_dtype(code)


def _scalar(dtype: Any, data: Any) -> Any:
    return _array(data, dtype, (), "C")[()] if dtype.itemsize else dtype.type()  # an empty string has no bytes


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise TypeError(f"expected a NumPy dtype, not a {type(dtype).__name__}")
    shape = naturals([*of_type(tuple, shape)])
    if isinstance(data, str) and len(data) < math.prod(shape) * dtype.itemsize:  # Python 2's, and valid as UTF-8
        data = data.encode()
    return np.frombuffer(_bytes(data), dtype).reshape(shape, order=order).copy("K")


def _filled_array(blank: None, state: Any) -> np.ndarray:
    _, shape, dtype, is_column_major, data = state
    if dtype.kind == "O":  # its values come as a list, in row-major order
        return np.fromiter(of_type(list, data), object).reshape(naturals([*of_type(tuple, shape)]))
    return _array(data, dtype, shape, "F" if is_column_major else "C")


def _with_attributes(namespace: Any, state: Any) -> Any:
    vars(namespace).update(of_type(dict, state or {}))
    return namespace


def _path(kind: type[pathlib.PurePath]) -> Maker:
    return Maker(lambda *parts: kind(*(of_type(str, part) for part in parts)), value=kind)


def _moment(kind: type) -> Maker:
    return Maker(lambda packed, *zone: kind(_bytes(packed), *zone))


def _decimal(text: Any) -> Decimal:
    if len(of_type(str, text)) > MAX_DECIMAL_LENGTH:
        raise ValueError(f"a Decimal has more than {MAX_DECIMAL_LENGTH} characters")
    return Decimal(text)


def _term(number: Any) -> int:
    term = int(number if isinstance(number, np.integer) else of_type(int, number))
    if term.bit_length() > MAX_TERM_BITS:
        raise ValueError(f"a Fraction or a range has an integer of more than {MAX_TERM_BITS} bits")
    return term


def _uuid(blank: None, state: Any) -> UUID:
    return UUID(int=of_type(int, of_type(dict, state)["int"]), is_safe=SafeUUID(state.get("is_safe")))


def _defaultdict(factory: Any = None) -> defaultdict[Any, Any]:
    if isinstance(factory, Maker) or not (factory is None or callable(factory)):
        raise ValueError("a defaultdict's factory must be the class of a plain value, or one of the safe globals")
    return defaultdict(factory)


_CLASSES: dict[type, Maker] = {
    bytearray: Maker(lambda *parts: bytearray(_bytes(*parts))),
    bytes: Maker(_bytes),
    complex: Maker(lambda real, imaginary: complex(of_type(float, real), of_type(float, imaginary))),
    frozenset: Maker(lambda members: frozenset(of_type(list, members))),
    range: Maker(lambda *terms: range(*map(_term, terms))),
    set: Maker(lambda members: set(of_type(list, members))),
    slice: Maker(slice),
    Counter: Maker(lambda counts: Counter(of_type(dict, counts))),
    OrderedDict: Maker(lambda pairs=None: OrderedDict([] if pairs is None else of_type(list, pairs)), with_metadata),
    defaultdict: Maker(_defaultdict),
    deque: Maker(lambda nothing=(), maxlen=None: deque(of_type(tuple, nothing), maxlen)),
    argparse.Namespace: Maker(lambda: argparse.Namespace(), _with_attributes),
    SimpleNamespace: Maker(lambda: SimpleNamespace(), _with_attributes),
    **{kind: _moment(kind) for kind in (datetime.date, datetime.datetime, datetime.time)},
    datetime.timedelta: Maker(datetime.timedelta),
    datetime.timezone: Maker(datetime.timezone),
    Decimal: Maker(_decimal),
    Fraction: Maker(lambda above, below: Fraction(_term(above), _term(below))),
    UUID: Maker(lambda: None, _uuid),
    np.dtype: Maker(lambda code, *flags: of_type(str, code), _dtype),
}
NAMES: dict[str, Any] = {
    **{name_of(kind): maker._replace(value=kind) for kind, maker in _CLASSES.items()},
    **{name_of(kind): kind for kind in (dict, list, int, float, np.ndarray)},  # values, which no file can call
    **{f"{module}.{name}": _path(kind) for module in ("pathlib", "pathlib._local") for name, kind in _PATHS.items()},
    "_codecs.encode": Maker(_bytes),
}
NAMES |= {"builtins.long": int, "builtins.xrange": NAMES["builtins.range"]}  # their names in protocol 2
for _core in ("numpy.core", "numpy._core"):
    NAMES[f"{_core}.multiarray._reconstruct"] = Maker(lambda *placeholders: None, _filled_array)
    NAMES[f"{_core}.multiarray.scalar"] = Maker(_scalar)
    NAMES[f"{_core}.numeric._frombuffer"] = Maker(_array)
