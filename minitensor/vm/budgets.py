"""What has been asked for: the budget of each device, and which plain devices are under theirs."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Literal

from minitensor.base.devices import CPU, CUDA, device
from minitensor.memory.sizes import parse_bytes

VARIABLE = "MINITENSOR_BUDGET"

Size = int | Literal["auto"] | None


def parse_size(op: str, size: object) -> Size:
    if isinstance(size, str) and size.strip().lower() == "auto":
        return "auto"
    return None if size is None else parse_bytes(op, size)


def names_for(where: device) -> tuple[device, ...]:
    return (where, CUDA) if where.type == "cuda" else (where,)


@dataclass(frozen=True)
class Budgets:
    """Devices are plain ones here, and a "cuda" with no index stands for every GPU."""

    default: Size = None
    sizes: dict[device, Size] = field(default_factory=dict)
    covered: frozenset[device] = frozenset()

    @classmethod
    def from_environment(cls) -> Budgets:
        if not (size := os.environ.get(VARIABLE)):
            return cls()
        return cls(parse_size(VARIABLE, size), {}, frozenset({CPU, CUDA}))

    def changed(self, size: Size, devices: list[device] | None) -> Budgets:
        if devices is None:
            return Budgets(size, {}, self.covered)
        kept = {where: old for where, old in self.sizes.items() if set(devices).isdisjoint(names_for(where))}
        return Budgets(self.default, kept | dict.fromkeys(devices, size), self.covered.union(devices))

    def size_for(self, where: device) -> Size:
        return next((self.sizes[name] for name in names_for(where) if name in self.sizes), self.default)

    def covers(self, where: device) -> bool:
        return not self.covered.isdisjoint(names_for(where))

    @property
    def limits_any(self) -> bool:
        return self.default is not None or any(size is not None for size in self.sizes.values())
