"""The plans of a Graph, by signature."""

from __future__ import annotations

import warnings

from minitensor.graph.plan import GraphPlan
from minitensor.graph.signature import Signature

_SUSPICIOUS = 12
_MANY_ITEMS = 100_000  # they take a guard a few milliseconds


class PlanCache:
    """The least recently used plan goes when there are too many, but never the first, which is the base."""

    def __init__(self) -> None:
        self.size, self.takes_any_shape = 10, False
        self.base: GraphPlan | None = None
        self._others: list[GraphPlan] = []  # the most recently used last
        self._traces_in_a_row = 0
        self._latest_change: str | None = None

    def plans(self) -> list[GraphPlan]:
        return [self.base, *self._others] if self.base else self._others.copy()

    def find(self, signature: Signature, built_in: object) -> GraphPlan | None:
        for plan in self.plans():
            if plan.trace.signature == signature and plan.trace.built_in == built_in and plan.guard.passes():
                if plan is not self.base:
                    self._others.remove(plan)
                    self._others.append(plan)
                self._traces_in_a_row = 0
                return plan
        return None

    def check_shapes(self, name: str, signature: Signature) -> None:
        known = [tuple(x.like() for x in plan.trace.signature.specs) for plan in self.plans() if plan.guard.holds()]
        if known and not self.takes_any_shape and tuple(x.like() for x in signature.specs) not in known:
            compiled, given = (", ".join(f"{x} on {x.device}" for x in specs) for specs in (known[0], signature.specs))
            raise RuntimeError(
                f"{name} was compiled for inputs ({compiled}), but was given ({given}). "
                "To take other shapes, decorate its __init__ with @nn.Graph.with_dynamic_input_shape()."
            )

    def drop_stale(self) -> None:
        """Those that were traced from modules that have since changed. They would keep old weights alive."""
        self._latest_change = next(filter(None, (plan.guard.first_difference() for plan in self.plans())), None)
        self._others = [plan for plan in self._others if plan.guard.holds()]
        self.base = self.base if self.base and self.base.guard.holds() else None

    def clear(self) -> None:
        self.base, self._others = None, []

    def count_trace(self, name: str, plan: GraphPlan) -> None:
        self._traces_in_a_row += 1
        if self._traces_in_a_row == _SUSPICIOUS:
            warnings.warn(
                f"{name} has been traced again at each of its last {_SUSPICIOUS} calls, which is slow. "
                f"{self._latest_change or 'A shape or a Python argument'} keeps changing; pass a number that changes "
                "as a tensor, and keep counters and logs outside build().",
                stacklevel=5,
            )
        if (largest := plan.guard.largest)[0] > _MANY_ITEMS:
            warnings.warn(
                f"{name} has to read all of {largest[1]} at each call, to see whether it has changed, which is slow. "
                "Make it a tensor, or pass what build() needs of it as an argument.",
                stacklevel=5,
            )

    def add(self, plan: GraphPlan) -> None:
        if self.base is None:
            self.base = plan
        else:
            self._others.append(plan)
        del self._others[: max(len(self._others) + 1 - self.size, 0)]
