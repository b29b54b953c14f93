"""Objects that give another value each time they are asked, which a replay would never do: generators and iterators."""

from __future__ import annotations

import contextlib
import io
import pickle
import random
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from minitensor.base.callers import is_ours, is_users_class


def is_random(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")  # it is imported only on demand
    kinds = (numpy.Generator, numpy.RandomState, numpy.BitGenerator) if numpy else ()
    return isinstance(value, (random.Random, *kinds)) and not isinstance(value, random.SystemRandom)


def is_stream(value: object) -> bool:
    """An iterator that is written in Python is not one here: it keeps its place in attributes, which are watched."""
    if isinstance(value, Iterator):
        return not (isinstance(value, io.IOBase) or is_ours(type(value)) or is_users_class(type(value)))
    return is_random(value)


def position_of(stream: Any, resumptions: dict[types.FrameType, int]) -> object:
    """Something that stays equal until the stream is drawn from. `resumptions` comes to hold its generators' frames."""
    if is_random(stream):
        return stream.getstate() if isinstance(stream, random.Random) else pickle.dumps(stream)
    if isinstance(stream, types.GeneratorType):
        return stream.gi_frame and resumptions.setdefault(stream.gi_frame, 0)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(TypeError, RuntimeError):
        _, arguments, *rest = stream.__reduce__()
        parts = [*arguments, *(part for state in rest for part in (state if type(state) is tuple else [state]))]
        return [position_of(x, resumptions) if is_stream(x) else _summary(x) for x in parts]
    return repr(stream)


def rewind(stream: Any, position: Any) -> None:
    """Put a random generator back. An iterator cannot be."""
    if isinstance(stream, random.Random):
        stream.setstate(position)
    elif is_random(stream) and hasattr(stream, "set_state"):
        stream.set_state(pickle.loads(position).get_state(legacy=False))
    elif is_random(stream):
        now, then = (getattr(x, "bit_generator", x) for x in (stream, pickle.loads(position)))
        now.state = then.state


def _summary(part: object) -> object:
    return part if isinstance(part, int | float | range) else len(part) if isinstance(part, list) else None
