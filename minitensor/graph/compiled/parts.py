"""Which modules are compiled by themselves, when the function that calls them cannot be traced."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from minitensor.base.callers import is_users_class
from minitensor.module.module import Module

Part = TypeVar("Part")

_PERIOD = 32  # calls of the function, from one look for modules that have gone out of use to the next
_MOST_PATIENCE = 32


class Parts(Generic[Part]):
    """Only a module that outlives a call is worth a trace. Modules go by their ids, as some cannot be hashed.

    Each time that some are taken on, the next have to come in twice as many calls. So passing copies cost few traces.
    """

    def __init__(self, function: Callable[..., object], make: Callable[[Module], Part]) -> None:
        self._function, self._make, self._calls = function, make, 0
        self.lasting = weakref.WeakValueDictionary[int, Module]()  # that a trace has come to, or enough calls
        self._met: dict[int, weakref.ref[Module]] = {}  # other modules, in this call
        self._counts: dict[int, tuple[weakref.ref[Module], int]] = {}  # of the earlier calls that have met each
        self._patience = 1
        self._parts: dict[int, Part] = {}  # each keeps its module alive
        self._used: dict[int, Module] = {}  # in this period

    def of(self, module: Module) -> Part | None:
        """None for a layer of the library's own, which is an op or two."""
        if (found := self._parts.get(key := id(module))) is None:
            if module is self._function or not (module._modules or is_users_class(type(module))):
                return None
            if key not in self.lasting:
                self._met[key] = weakref.ref(module)
                return None
            found = self._parts[key] = self._make(module)
        self._used[key] = module
        return found

    def next_call(self) -> None:
        if self._met:
            self._count_those_met()
        self._calls += 1
        if self._parts and not self._calls % _PERIOD:
            self._drop_unused()

    def _count_those_met(self) -> None:
        met, self._met = self._met.copy(), {}
        counts = {key: x for key, x in self._counts.items() if x[0]() is not None}
        counts |= {key: (ref, counts.get(key, (ref, 0))[1] + 1) for key, ref in met.items()}
        ready = {key: x for key, (ref, count) in counts.items() if count >= self._patience and (x := ref()) is not None}
        self.lasting.update(ready)
        self._counts = {key: x for key, x in counts.items() if key not in ready}
        if ready:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)

    def _drop_unused(self) -> None:
        """One that is within a module in use stays, as an expert that is seldom chosen does."""
        owner = getattr(self._function, "__self__", self._function)
        in_use = [*self._used.values(), *([owner] if isinstance(owner, Module) else [])]
        kept: set[int] = set()
        for module in in_use:
            if id(module) not in kept:
                kept.update(map(id, module.modules()))
        for key in self._parts.keys() - kept:
            self._parts.pop(key, None)
            self.lasting.pop(key, None)
        self._used = {}
