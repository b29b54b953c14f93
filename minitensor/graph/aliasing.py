"""A trace takes its inputs and its variables to lie apart, so it would not see a write through another name."""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.core import exchange
from minitensor.core.storage import Storage


class Aliasing:
    def __init__(self, variables: Sequence[Storage], written: set[Storage], written_inputs: Sequence[int]) -> None:
        self._variables, self._written, self._written_inputs = set(variables), written, written_inputs
        self._has_foreign_memory = not all(storage.vm.owned for storage in variables)

    def objection(self, inputs: list[Storage]) -> str | None:
        """Why a plan cannot run on inputs with these storages, if it cannot."""
        clash = not self._written.isdisjoint(inputs)
        for place in self._written_inputs:
            clash |= inputs.count(inputs[place]) > 1 or inputs[place] in self._variables
            if not exchange.is_writable(inputs[place].vm):
                return f"this Graph writes to input {place}, which shares the memory of a read-only array"
        if clash:
            return "an input of this Graph shares memory with a tensor that it writes to; pass a clone()"
        if self._has_foreign_memory or not all(x.vm.owned for x in inputs):
            written = self._written.union(inputs[place] for place in self._written_inputs)
            if written and _overlap_where_written(self._variables.union(inputs), written):
                return "two tensors share memory through an array, and this Graph writes to one; clone() it"
        return None


def _overlap_where_written(storages: set[Storage], written: set[Storage]) -> bool:
    spans = []
    for storage in (x for x in storages if x.vm.nbytes and x.vm.has_address):
        with storage.vm.pin() as pinned:
            spans.append((pinned.address, pinned.nbytes, storage in written))
    end_of_any = end_of_written = 0
    for start, nbytes, is_written in sorted(spans):
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, start + nbytes)
        end_of_written = max(end_of_written, start + nbytes) if is_written else end_of_written
    return False
