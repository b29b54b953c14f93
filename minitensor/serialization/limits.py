"""What a header may hold, and JSON parsing that keeps to it. `save` obeys the same limits as `load`."""

import itertools
import json
import reprlib
from typing import Any

MAX_HEADER_BYTES = 32 << 20
MAX_VALUES = 1_000_000  # containers and dict keys count too
MAX_DEPTH = 64  # containers within containers
MAX_DECIMAL_LENGTH = 1000  # in characters: one text can be made into any number of them
MAX_TERM_BITS = 8192  # of each integer of a Fraction or a range. Making one divides them, in quadratic time

# These apply only to PyTorch's files.
MAX_PICKLE_BYTES = 256 << 20  # NumPy arrays are inside the pickle, and tensors' bytes are not
MAX_INSTRUCTIONS = 4_000_000
MAX_INFLATION = 100  # of a zip archive that someone has compressed

_MAX_JSON_DEPTH = 3 * MAX_DEPTH + 8  # a dict takes three levels of JSON, and the manifest and a leaf a few more
_MAX_JSON_VALUES = 5 * MAX_VALUES  # a tagged value takes several
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS_IN_DEPTH = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def to_json(value: Any, **options: bool) -> str:
    """Of a value that has no cycle."""
    return json.dumps(value, separators=(",", ":"), check_circular=False, **options)  # type: ignore[arg-type]


def parse_json(text: bytes) -> Any:
    check_json(text)
    return json.loads(text.decode(), object_pairs_hook=_without_duplicates)


def check_json(text: bytes) -> None:
    """The parser recurses on the C stack, and a value takes many times its text, so both are measured beforehand."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if sum(map(outside_strings.count, b",[{")) > _MAX_JSON_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES} values")
    steps = memoryview(outside_strings.translate(_STEPS_IN_DEPTH, b",")).cast("b")
    if max(itertools.accumulate(steps), default=0) > _MAX_JSON_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


def natural(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"expected a size or an offset, not {reprlib.repr(value)}")
    return value


def naturals(values: Any) -> tuple[int, ...]:
    return tuple(map(natural, of_type(list, values)))


def of_type(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected a {kind.__name__}, not {reprlib.repr(value)}")
    return value
