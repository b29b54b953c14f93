"""Which calls are worth a trace, which costs as much as many eager ones. It counts calls, so its choices repeat."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from minitensor.graph.compiled.plan import Plan

MOST_PLANS = 32
_MOST_KINDS = 8
_PAID = 16  # the calls after which a plan has paid for its trace
_SCATTERED = 8  # calls with others between them count as one in a row
_RECENT, _IDLE = 8, 512  # calls since a plan's last
_MOST_COUNTED = 1024
_RESTLESS = 32  # new signatures in a row


class Plans:
    """The first call of each kind is traced, whatever its shapes. Any other signature has to come back first.

    Each plan that has not paid doubles how often. So shapes that keep changing cost few traces in any run.
    """

    def __init__(self) -> None:
        self._by_signature: dict[Hashable, list[Plan]] = {}
        self._kinds, self._misses = set[Hashable](), Counter[Hashable]()
        self._latest: Hashable = None
        self._latest_kind: Hashable = None
        self._calls = self._in_a_row = self._unpaid = self._next_sweep = self._new_in_a_row = 0

    def __bool__(self) -> bool:
        return bool(self._by_signature)

    def all(self) -> list[Plan]:
        return [plan for plans in self._by_signature.values() for plan in plans]

    def passes_over(self, kind: Hashable) -> bool:
        """A signature costs time to find, so while each is new it looks at only two calls in a row, now and then."""
        if kind != self._latest_kind:
            self._latest_kind, self._new_in_a_row = kind, 0
        passes = self._new_in_a_row > _RESTLESS and self._new_in_a_row % _RESTLESS > 1
        self._new_in_a_row += passes
        return passes

    def find(self, signature: Hashable) -> Plan | None:
        self._calls += 1
        if self._calls == self._next_sweep:  # of those that `add` spared
            self._keep([x for x in self.all() if self._is_recent(x) or not x.guard.has_replaced_tensors()])
        for plan in self._by_signature.get(signature, ()):
            if plan.guard.passes():
                self._latest, plan.last_use, plan.hits = None, self._calls, plan.hits + 1
                self._new_in_a_row = 0
                self._unpaid -= plan.hits == _PAID
                return plan
        return None

    def admits(self, signature: Hashable, kind: Hashable) -> bool:
        """After a miss."""
        self._latest, self._in_a_row = signature, self._in_a_row + 1 if signature == self._latest else 1
        if len(self._misses) == _MOST_COUNTED:
            self._misses.clear()
        self._misses[signature] += 1
        self._new_in_a_row = self._new_in_a_row + 1 if self._misses[signature] == 1 else 0
        if kind not in self._kinds and len(self._kinds) < _MOST_KINDS:
            return True
        if self._in_a_row >= 1 << self._unpaid:
            return True
        is_frequent = self._misses[signature] >= _SCATTERED << self._unpaid
        return is_frequent and (len(plans := self.all()) < MOST_PLANS or any(map(self._is_idle, plans)))

    def _is_recent(self, plan: Plan) -> bool:
        return self._calls - plan.last_use <= _RECENT

    def _is_idle(self, plan: Plan) -> bool:
        return self._calls - plan.last_use > _IDLE

    def keeps_changing(self, signature: Hashable) -> str | None:
        """The name of some state, if this signature's last two plans were out of date before their second call."""
        latest = self._by_signature.get(signature, [])[:2]
        return latest[0].guard.first_difference() if len(latest) == 2 and not any(x.hits for x in latest) else None

    def add(self, signature: Hashable, kind: Hashable, plan: Plan) -> None:
        """Stale plans go, as they would keep old weights alive. But recent ones stay, for state that comes and goes."""
        current = [x for x in self.all() if self._is_recent(x) or x.guard.holds()]
        self._keep(
            sorted((x for x in current if x.guard.has_its_tensors()), key=lambda x: -x.last_use)[: MOST_PLANS - 1]
        )
        self._by_signature = self._by_signature | {signature: [plan, *self._by_signature.get(signature, ())]}
        self._kinds.add(kind)
        self._misses.pop(signature, None)
        plan.last_use, self._unpaid = self._calls, self._unpaid + 1
        self._next_sweep = self._calls + _RECENT + 1

    def _keep(self, kept: list[Plan]) -> None:
        staying = {key: [x for x in plans if x in kept] for key, plans in self._by_signature.items()}
        self._by_signature = {key: plans for key, plans in staying.items() if plans}
