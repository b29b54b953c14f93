"""Tells whether two runs of a function computed a tensor the same way, without looking at its values.

Each state of a storage gets a number. A result's number follows from its op and from its inputs' numbers, so equal
work gives equal numbers in any run. A storage that no observed op made gets a number of its own, and a new one
whenever it has been written. Work that differs between runs matters only if it leads to a tensor that is compared.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor


class Origin(NamedTuple):
    number: int
    maker: str  # for errors
    modified: str | None = None  # an ancestor that has changed since it was first seen
    # Saved-tensor hooks may return it with other strides, so its layout is no part of its identity.
    may_be_laid_out_anew: bool = False


class Provenance:
    def __init__(self) -> None:
        self._counter = itertools.count()
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._storages: weakref.WeakKeyDictionary[Storage, tuple[int, Origin]] = weakref.WeakKeyDictionary()

    def origin(self, tensor: Tensor) -> Origin:
        version, origin = self._storages.get(tensor._storage, (None, None))
        if origin is None or version != tensor._storage.version:
            origin = Origin(next(self._counter), "outside the function", origin and repr(tensor._spec))
            self.assign(tensor, origin)
        return origin

    def assign(self, tensor: Tensor, origin: Origin) -> None:
        self._storages[tensor._storage] = tensor._storage.version, origin

    def identity(self, operand: Any) -> Any:
        if not isinstance(operand, Tensor):
            return operand.hex() if type(operand) is float else (type(operand), operand)
        origin, spec = self.origin(operand), operand._spec
        return origin.number, spec.shape, spec.dtype, origin.may_be_laid_out_anew or (spec.strides, operand._offset)

    def note(self, how: tuple[Any, ...], inputs: Sequence[Any], outputs: Sequence[Tensor], overwrote: bool) -> None:
        for target in outputs if overwrote else ():  # as an input it is what it was, whatever its version now
            if known := self._storages.get(target._storage):
                self.assign(target, known[1])
        identities = tuple(map(self.identity, inputs))
        modified = next(filter(None, (self.origin(x).modified for x in inputs if isinstance(x, Tensor))), None)
        for place, output in enumerate(outputs):
            number = self._numbers.setdefault((how, identities, place), next(self._counter))
            is_loose = overwrote and self.origin(output).may_be_laid_out_anew
            self.assign(output, Origin(number, getattr(how[0], "name", "data"), modified, is_loose))
