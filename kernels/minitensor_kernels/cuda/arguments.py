"""A kernel's arguments, by name.

The host gives dicts and lists of numbers, and the kernel's builder gets the same structure with a `Value` for each
number. The structure, without its numbers, is part of the kernel's key.
"""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from minitensor_kernels.cuda.driver import TensorMap
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Late, Narrowed
from minitensor_kernels.operands import Loop

INDEX_LIMIT = 2**31  # threads count in 32 bits, and a larger job is cut into several launches


class Divisor(NamedTuple):
    """A size to divide by. A GPU has no integer divider, so the host works out a multiplier and a shift."""

    size: int

    def words(self) -> tuple[int, int, int]:
        size = max(self.size, 1)
        if size >= INDEX_LIMIT:
            raise RuntimeError(f"on CUDA, this op cannot take a dimension of {size} elements; the limit is 2**31 - 1")
        shift = (size - 1).bit_length()
        return size, (((1 << shift) - size) << 32) // size + 1, shift


class Division:
    """A `Divisor` in the kernel."""

    def __init__(self, thread: Thread, words: Sequence[Value]) -> None:
        self._thread = thread
        self.size, self._multiplier, self._shift = (word.to("int32") for word in words)

    def split(self, index: Value) -> tuple[Value, Value]:
        """The quotient and the remainder of an int32 that is not negative."""
        total = self._thread.high_product(index, self._multiplier) + index
        quotient = (total.bits("uint32") >> self._shift.bits("uint32")).bits("int32")
        return quotient, index - quotient * self.size


class Mapped(NamedTuple):
    """A tensor for TMA. The kernel gets the address of its tensor map."""

    address: Late
    layout: TensorMap


def digits(walk: Any, index: Value) -> list[Value]:
    """An index as its outer, middle and inner parts."""
    rest, inner = walk.sizes[1].split(index)
    return [*walk.sizes[0].split(rest), inner]


def flatten(structure: Any, words: list[Any]) -> Any:
    """Append the structure's numbers to `words`, and return its outline."""
    if isinstance(structure, Divisor):
        words += structure.words()
        return "divisor"
    if isinstance(structure, Mapped):
        words.append(structure)
        return "tensor map"
    if isinstance(structure, dict):
        return "fields", tuple((name, flatten(value, words)) for name, value in structure.items())
    if isinstance(structure, list | tuple) and not isinstance(structure, Narrowed):
        return "items", tuple(flatten(item, words) for item in structure)
    words.append(structure)
    return "word"


def count_of(kind: str, outline: Any) -> int:
    if isinstance(outline, str):
        return outline == kind
    return sum(count_of(kind, part[1] if outline[0] == "fields" else part) for part in outline[1])


def word_count(outline: Any) -> int:
    return count_of("word", outline) + 3 * count_of("divisor", outline)


def rebuild(thread: Thread, outline: Any, words: Iterator[Value], tensor_maps: Iterator[Value]) -> Any:
    if outline == "tensor map":
        return next(tensor_maps)
    if isinstance(outline, str):
        return next(words) if outline == "word" else Division(thread, [next(words) for _ in range(3)])
    if outline[0] == "fields":
        return SimpleNamespace(**{name: rebuild(thread, part, words, tensor_maps) for name, part in outline[1]})
    return [rebuild(thread, part, words, tensor_maps) for part in outline[1]]


def nest(loops: Sequence[Loop], operands: int) -> list[tuple[Divisor, Sequence[int]]]:
    """Loops as `locate` wants them. Three are padded to four, so that one kernel serves more shapes."""
    padding = [(1, (0,) * operands)] * (len(loops) in (0, 3))
    return [(Divisor(size), steps) for size, steps in reversed([*padding, *loops])]


def locate(starts: Sequence[Value], loops: Sequence[Any], index: Value) -> list[Value]:
    """Where each operand stands at the `index`th step through the loops."""
    places = list(starts)
    for depth, (size, steps) in enumerate(loops, 1):
        index, here = (index, index) if depth == len(loops) else size.split(index)
        places = [place + here.bits("uint32").to("int64") * step for place, step in zip(places, steps, strict=True)]
    return places
