"""What an open `autocast` block does to the inputs of each op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from minitensor.base import dtypes, mode
from minitensor.base.dtypes import dtype
from minitensor.base.op import Amp, Op
from minitensor.core.apply import apply
from minitensor.core.node import AccumulateGrad
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.vm.copies import CLONE
from minitensor.vm.runtime import executor_for

_ELIGIBLE = frozenset((dtypes.float16, dtypes.bfloat16, dtypes.float32))


class Setting(NamedTuple):
    enabled: bool
    dtype: dtype


@dataclass(frozen=True, slots=True)
class Caster:
    settings: Mapping[str, Setting]  # by device type
    cache_enabled: bool
    # The casts of weights, each with the state of its weight, while that lives. Nested blocks share them.
    cache: WeakKeyDictionary[Storage, dict[tuple[Any, ...], tuple[tuple[Any, ...], Tensor]]]
    outer: Caster | None

    def is_enabled(self, device_type: str) -> bool:
        return self.settings[device_type].enabled

    def afresh(self) -> Caster:
        """The same settings, for use after the block has ended."""
        return replace(self, cache=WeakKeyDictionary())

    def __call__(self, op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        if op.amp == "keep":
            return inputs
        return [self._cast(x, op.amp, inputs) if isinstance(x, Tensor) else x for x in inputs]

    def _cast(self, x: Tensor, amp: Amp, inputs: Sequence[Any]) -> Tensor:
        given, device_type = x._spec.dtype, x._spec.device.type
        enabled, wanted = self.settings[device_type]
        if not enabled or given not in _ELIGIBLE or (amp == "float32_on_cuda" and device_type != "cuda"):
            return x
        floats = (other for other in inputs if isinstance(other, Tensor) and other.is_floating_point())  # not indices
        if amp == "widest" and all(other.dtype is given for other in floats):
            return x
        if amp != "lower":
            wanted = dtypes.float32
        if given is wanted:
            return x
        if self.cache_enabled and given is dtypes.float32 and x._edge and isinstance(x._edge[0], AccumulateGrad):
            return self._cast_weight(x, wanted)
        return apply(CLONE, (x,), (wanted,))

    def _cast_weight(self, x: Tensor, wanted: dtype) -> Tensor:
        """A cast that is made under `no_grad` has no history, and one from before a write has old values."""
        casts, current = self.cache.setdefault(x._storage, {}), mode.current()
        key, state = (x._edge, wanted, current.grad_enabled), (x._storage.version, x._spec, x._offset)
        entry = casts.get(key)
        if entry is None or entry[0] != state:
            # Even under `no_grad` the cast gets a recipe, so that a budget can drop it while it waits here.
            with mode.using(inside="function") if executor_for(x._spec.device).can_spill else nullcontext():
                entry = casts[key] = state, apply(CLONE, (x,), (wanted,))
        elif region := current.region:  # its rerun will make this cast for itself
            region.note((CLONE, (wanted,)), (x,), (entry[1],), False)
        return entry[1]
