"""Which tensors travel between ranks together, and how they go into one flat tensor and come out again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from minitensor.base import dtypes, mode
from minitensor.base.devices import device
from minitensor.base.dtypes import dtype
from minitensor.core.exchange import peek
from minitensor.core.history import detach
from minitensor.core.parameter import Parameter
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.distributed.rounds import Combination
from minitensor.ops.optim.packing import MOST_PARTS, edges_in_pack, pack, unpack_
from minitensor.ops.tensor.creation import tensor
from minitensor.vm.runtime import executor_for


def grouped(tensors: Sequence[Tensor], most_bytes: int, sent_as: Callable[[dtype], dtype]) -> list[list[Tensor]]:
    """Runs of one device and one dtype to send, in the order in which they end. A larger tensor goes alone."""
    groups: list[list[int]] = []
    unfilled: dict[tuple[device, dtype], tuple[list[int], int]] = {}
    for place, x in enumerate(tensors):
        kind = x._spec.device, sent_as(x._spec.dtype)
        (group, taken), nbytes = unfilled.get(kind, ([], 0)), x._spec.numel * kind[1].itemsize
        if not group or taken + nbytes > most_bytes or len(group) == MOST_PARTS:
            groups.append(group := [])
            taken = 0
        group.append(place)
        unfilled[kind] = group, taken + nbytes
    return [[tensors[place] for place in group] for group in sorted(groups, key=max)]


class Bucket:
    """`empty` takes what the ranks have made of the tensor that `fill` gave. Call both under `no_grad`."""

    combination: Combination

    def __init__(self, members: list[Tensor], dtype: dtype) -> None:
        self.members, self.dtype, self.device = members, dtype, members[0].device
        self.executor = executor_for(self.device)
        self._edges = edges_in_pack([x._spec.numel for x in members], dtype.itemsize)

    def signature(self) -> str:
        """What has to be the same on every rank."""
        return f"{self.combination} {self.dtype.name} {self._edges}"

    def fill(self) -> Tensor:
        raise NotImplementedError

    def empty(self, flat: Tensor) -> None:
        raise NotImplementedError


class ValueBucket(Bucket):
    """Its members take rank 0's values."""

    combination = "broadcast"

    @classmethod
    def all_for(cls, tensors: Sequence[Tensor], most_bytes: int) -> list[Bucket]:
        members = [_without_repeats(x) for x in tensors if x._spec.numel]
        return [cls(group, group[0].dtype) for group in grouped(members, most_bytes, lambda same: same)]

    def fill(self) -> Tensor:
        return pack(self.members, self.dtype)

    def empty(self, flat: Tensor) -> None:
        # A constant buffer gets the values that it had. Counting that as a write would spoil graphs that have saved it.
        versions = {x._storage: x._storage.version for x in self.members if not isinstance(x, Parameter)}
        # A trace cannot compare values. Its plan counts the write at every call.
        altered = self._altered_by(flat) if versions and self.executor.has_values else set()
        unpack_(self.members, flat, self._edges[:-1])
        for storage in versions.keys() - altered:
            storage.version = versions[storage]

    def _altered_by(self, flat: Tensor) -> set[Storage]:
        differs = self.fill().view(dtypes.uint8) != flat.view(dtypes.uint8)
        ranges = itertools.pairwise(edge * self.dtype.itemsize for edge in self._edges)
        flags = peek(differs, lambda array: [array[start:stop].any() for start, stop in ranges])
        return {x._storage for x in itertools.compress(self.members, flags)}


def _without_repeats(x: Tensor) -> Tensor:
    """An expanded tensor cannot be written, but what it was expanded from can."""
    for dim, (size, stride) in enumerate(zip(x._spec.shape, x._spec.strides, strict=True)):
        if size > 1 and not stride:
            x = detach(x).narrow(dim, 0, 1)
    return x


class GradientBucket(Bucket):
    """Its members' gradients become their means over the ranks, where a missing one counts as zeros.

    After the gradients comes a mark for each, which stays zero only if no rank had it.
    """

    combination = "sum"

    def __init__(self, parameters: list[Tensor], numbers: list[int], world_size: int, lends_views: bool) -> None:
        super().__init__(parameters, dtypes.widened(parameters[0].dtype))
        self._numbers = numbers  # among all the model's parameters
        self._world_size, self._interceptor = world_size, mode.current().interceptor
        # In a Graph nothing can tell a view from a copy, and the arena need not hold each gradient twice.
        self._lends_views = lends_views or not self.executor.has_values

    @classmethod
    def all_for(cls, parameters: Sequence[Tensor], most_bytes: int, world_size: int, lends_views: bool) -> list[Bucket]:
        """For those that require grad: the last first, as that is roughly the order in which backward finishes them."""
        numbers = {x: number for number, x in enumerate(parameters) if x._edge}
        groups = grouped([*reversed(numbers)], most_bytes, dtypes.widened)
        return [cls(group, [numbers[x] for x in group], world_size, lends_views) for group in groups]

    def signature(self) -> str:
        return f"{super().signature()} {self._numbers}"

    def fill(self) -> Tensor:
        parts, self._is_present = [], []
        for x in self.members:
            grad, is_present = self._interceptor.local_grad(x)
            parts.append(x.new_zeros(()).expand(x.shape) if grad is None else grad)
            self._is_present.append(is_present)
        marks = tensor(self._is_present, dtype=self.dtype, device=self.device)
        # Dividing first costs no pass of its own, and a sum cannot overflow where the mean would not.
        return pack([*parts, marks], self.dtype, self._world_size)

    def empty(self, flat: Tensor) -> None:
        marks = flat.narrow(0, self._edges[-1], len(self.members))
        # Reading the marks waits for a GPU, and a trace cannot read them at all.
        has_values = self.executor.has_values
        is_used = marks.tolist() if has_values and not all(self._is_present) else [True] * len(marks)
        grads, starts = [], []
        for place, (x, start) in enumerate(zip(self.members, self._edges, strict=False)):
            if not is_used[place]:
                continue
            if self._lends_views or x._grad is None or x._grad.requires_grad:
                mean = flat.narrow(0, start, x._spec.numel).view(x.shape)
                x._grad = detach(mean.to(x.dtype, copy=not self._lends_views))
            else:
                grads.append(x._grad)
                starts.append(start)
            if not (has_values or self._is_present[place]):
                self._interceptor.on_maybe_absent(x, marks[place] == 0)
        if grads:
            unpack_(grads, flat, starts)
