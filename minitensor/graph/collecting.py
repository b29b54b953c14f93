"""Planning makes many objects and few cycles. Collections meanwhile would only walk the whole heap of the program."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collections() -> Iterator[None]:
    """By the threshold, as a budget turns the collector off and on for itself. Blocks may overlap, on any thread."""
    first, *later = gc.get_threshold()
    try:
        if first:  # or else the block that set it may just have ended
            gc.set_threshold(0, *later)
        yield
    finally:
        if first:
            gc.set_threshold(first, *later)
