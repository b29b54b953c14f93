"""Routines that go through one matrix step by step, written once for both devices.

A *team* is the lanes of a CPU's vectors, or the threads of a GPU's block. All of it follows a routine's scalar code
together, and `each` gives every member some columns. A stack of matrices has a team for each.
"""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from minitensor_kernels import emit, layout
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.expression import Buffer
from minitensor_kernels.operands import Loop

Combine = Callable[[Value, Value], Value]


class Columns(NamedTuple):
    """Neighbouring columns. A matrix that is indexed with them must have the elements of a row side by side."""

    first: Value
    lanes: int = 1
    mask: Value | None = None

    @property
    def numbers(self) -> Value:
        return self.first if self.lanes == 1 else self.first + self.first.code.lane_numbers(self.lanes)


@dataclass
class Matrix:
    dtype: str
    address: Value
    rows: Value
    columns: Value
    row_step: Value
    column_step: Value

    def _place(self, row: Value | int, column: Columns | Value | int) -> Value:
        across = column.first * ITEMSIZE[self.dtype] if isinstance(column, Columns) else self.column_step * column
        return self.address + self.row_step * row + across

    def __getitem__(self, index: tuple[Value | int, Columns | Value | int]) -> Value:
        vector = index[1][1:] if isinstance(index[1], Columns) else ()
        return self.address.code.load(self._place(*index), self.dtype, *vector)

    def __setitem__(self, index: tuple[Value | int, Columns | Value | int], value: Value) -> None:
        self.address.code.store(self._place(*index), value, index[1].mask if isinstance(index[1], Columns) else None)


class Team(ABC):
    """What one of these methods writes, all members see once it has ended."""

    def __init__(self, code: Code) -> None:
        self.code = code

    @abstractmethod
    def each(self, start: Value | int, stop: Value) -> Callable[[Callable[[Columns], None]], None]:
        """A decorator that runs its function over these columns. Members may write only what no other reads."""

    @abstractmethod
    def fold(
        self, start: Value, stop: Value, combine: Combine, neutral: Value, term: Callable[[Columns], Value]
    ) -> Value:
        """One value from a term for each column. Every member gets it."""

    @abstractmethod
    def alone(self) -> AbstractContextManager[None]:
        """A block that one member runs. Any store outside `each` belongs in one."""

    @abstractmethod
    def multiply_add(self, a: Value, b: Value, c: Value) -> Value: ...

    def total(self, start: Value, stop: Value, term: Callable[[Columns], Value]) -> Value:
        return self.fold(start, stop, operator.add, self.code.value(0, "float64"), term)

    def place_of_greatest(self, start: Value, stop: Value, key: Callable[[Columns], Value]) -> Value:
        """The first, if there are several. It is one of the columns even among NaNs."""
        peak = self.fold(start, stop, emit.greatest, self.code.value(-math.inf, "float64"), key)
        return self.fold(start, stop, emit.least, stop, lambda at: emit.select(key(at) < peak, stop, at.numbers))


@dataclass
class Job:
    """A routine of `factoring`, for each place in the stacks of its matrices."""

    routine: str
    options: tuple[bool, ...]
    matrices: Sequence[Buffer]
    stacks: list[Loop]

    @property
    def count(self) -> int:
        return math.prod(size for size, _ in self.stacks)

    @property
    def width(self) -> int:
        return self.matrices[0].shape[-1]

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(x.dtype for x in self.matrices)

    @property
    def geometries(self) -> list[list[int]]:
        """The fields of each `Matrix` that follow its address."""
        return [[*x.shape[-2:], *x.byte_strides[-2:]] for x in self.matrices]


def describe(routine: str, matrices: Sequence[Buffer], options: tuple[bool, ...]) -> Job:
    """The stacks broadcast to that of the first matrix."""
    stack = matrices[0].shape[:-2]
    steps = [x.expand((*stack, *x.shape[-2:])).byte_strides for x in matrices]
    return Job(routine, options, matrices, layout.coalesce(stack, steps, range(len(stack))))
