"""The memory that the plans of a Graph, and of those that share from it, have in common. One plan runs at a time.

A device that is under a budget has no arena here, and none of its storages count: it makes room for each call itself.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from minitensor.base.devices import device
from minitensor.core.storage import Storage
from minitensor.graph.ir import Program, Value, identity_of
from minitensor.memory.allocator import ALIGNMENT
from minitensor.vm import runtime
from minitensor.vm.fusion import Read
from minitensor.vm.storage import VmStorage
from minitensor_kernels.layout import round_up


@dataclass(eq=False)
class Folded:
    """A result of a prologue. Its memory is taken when a plan needs it, and a budget may give it back."""

    value: Value
    storage: Storage | None = None

    def held(self) -> Storage:
        self.storage = self.storage or Storage(runtime.executor_for(self.value.device).allocate(self.value.nbytes))
        return self.storage


@dataclass(eq=False)
class Claim:
    """What one plan needs."""

    arenas: Counter[device]
    fixed_bytes: Counter[device]
    variables: Collection[Storage]
    folded: list[Folded]
    budget: int | None
    folded_at: object = None  # the marks of the variables when its prologue last ran


def _bytes_by_device(storages: Iterable[Storage]) -> Counter[device]:
    totals = Counter[device]()
    for storage in storages:
        totals[storage.device] += round_up(storage.vm.nbytes, ALIGNMENT)
    return Counter({where: total for where, total in totals.items() if not runtime.executor_for(where).can_spill})


class Shared:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.arenas: dict[device, VmStorage] = {}
        self.environment: object = None  # that they were made for, with the folded results
        self._claims = weakref.WeakSet[Claim]()
        self._latest = weakref.WeakSet[Claim]()  # the one that the memory is arranged for, if any
        self._folded: weakref.WeakValueDictionary[Any, Folded] = weakref.WeakValueDictionary()
        _all.add(self)

    def folded_for(self, program: Program, storages: list[Storage]) -> dict[Value, Folded]:
        """Plans that fold the same variables in the same way get the same results."""
        known: dict[Value, Any] = dict(zip(program.variables, storages, strict=True))
        for node in program.prologue:
            inputs = [x._replace(memory=known[x.memory]) if type(x) is Read else identity_of(x) for x in node.inputs]
            for place, value in enumerate(node.outputs):
                known[value] = self._folded.setdefault((node.op, node.attrs, place, *inputs), Folded(value))
        return known

    def variables_beside(self, own: Collection[Storage]) -> int:
        """The most bytes on one device that only other plans use, such as an optimizer's state during evaluation."""
        others = {storage for claim in self._claims for storage in claim.variables}.difference(own)
        return max(_bytes_by_device(others).values(), default=0)

    def available(self, where: device, own: Iterable[Storage]) -> int:
        """What a device has free or cached, and what these variables and those of the other plans hold there."""
        variables = {storage for claim in self._claims for storage in claim.variables}.union(own)
        counts = runtime.statistics(where)
        spare = runtime.plain_executor(where).free_bytes() + counts.reserved - counts.live
        return spare + _bytes_by_device(variables)[where]

    def is_arranged_for(self, claim: Claim) -> bool:
        return claim in self._latest

    def arrange_for(self, claim: Claim) -> None:
        """Each arena as large as its largest plan needs, unless the budget has no room for what other plans hold."""
        wanted = Counter[device]()
        for each in (claim, *self._claims):
            wanted |= each.arenas
        if claim.budget is not None:
            others = {x for each in self._claims for x in each.folded}.difference(claim.folded)
            totals = claim.fixed_bytes + wanted + _bytes_by_device(x.storage for x in others if x.storage)
            if max(totals.values(), default=0) + self.variables_beside(claim.variables) > claim.budget:
                self._release(others)
                wanted = claim.arenas
        self._latest.clear()
        self.arenas = {where: vm for where, vm in self.arenas.items() if wanted[where] == vm.nbytes}
        for where in claim.arenas.keys() - self.arenas.keys():  # no two are ever held at once
            self.arenas[where] = runtime.plain_executor(where).allocate(wanted[where])
        for folded in claim.folded:
            folded.held()
        self._claims.add(claim)  # only now, or after a failure the smaller plans would ask for its arena too
        self._latest.add(claim)

    def release(self) -> None:
        """All that can be made again."""
        self._release({x for claim in self._claims for x in claim.folded})
        self._latest.clear()
        self.arenas = {}

    def _release(self, folded: set[Folded]) -> None:
        for each in folded:
            each.storage = None
        for claim in self._claims:
            if not folded.isdisjoint(claim.folded):
                claim.folded_at = None


_all = weakref.WeakSet[Shared]()


def _renew_locks() -> None:
    """A thread that was in a call is not in a forked child. The fork cannot wait for it, as a trace runs user code."""
    for shared in _all:
        shared.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
