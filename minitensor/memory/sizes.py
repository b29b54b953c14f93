"""Counts of bytes, as people read and write them."""

import math
import numbers
import re
from fractions import Fraction

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([kmgt])(?:i?b)?|b?)\s*", re.I | re.ASCII)


def format_bytes(count: int) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} B"


def parse_bytes(op: str, size: object) -> int:
    """From a number, or from a string such as "1.5GB". Every unit is a power of 1024."""
    if isinstance(size, str):
        if not (parts := _SIZE.fullmatch(size)):
            raise ValueError(f"{op}: {size[:40]!r} is not a size; write a number and a unit, as in '300MB' or '1.5GiB'")
        if parts[2]:
            return int(Fraction(parts[1]) * 1024 ** "bkmgt".index(parts[2].lower()))
        size = float(parts[1]) if "." in parts[1] else int(parts[1])
    if isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(f"{op}: a size is a number of bytes or a string such as '300MB', not {type(size).__name__}")
    if not 0 <= float(size) < math.inf:
        raise ValueError(f"{op}: {size} is not a number of bytes")
    if not isinstance(size, numbers.Integral) and 0 < float(size) < 1024:  # meant as gigabytes, or as a share
        raise ValueError(f"{op}: {size} is not a number of bytes; give it a unit, as in '{size}GB'")
    return int(math.floor(size))  # noqa: RUF046 (NumPy's integers floor to themselves)
