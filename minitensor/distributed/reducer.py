"""Follows a backward pass, and averages the gradients of the wrapped models that it runs through.

All that the ranks say to each other in a step, they say here. A forward pass only notes what it has recorded, so any
one rank can make one alone.
"""

from __future__ import annotations

import weakref
import zlib
from collections import deque
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from minitensor.autograd import observing
from minitensor.base import mode
from minitensor.base.nesting import children
from minitensor.core.history import grad_fn
from minitensor.core.node import Node
from minitensor.core.tensor import Tensor
from minitensor.distributed import rounds
from minitensor.distributed.buckets import Bucket, GradientBucket

_MOST_DEPTH = 4  # to which a model's result is searched for tensors


class Replica(Protocol):
    """One rank's copy of a model."""

    def _buckets(self, taken: Container[Tensor]) -> list[Bucket]:
        """For its parameters and buffers as they are now, but for those that another replica is sending."""


class _Expectation:
    """What tells that a backward pass is to average a replica's gradients."""

    def __init__(self) -> None:
        self.outputs: weakref.WeakSet[Node] = weakref.WeakSet()  # of every forward that asked for it
        self.is_owed = False  # to the latest forward, whose outputs may be hidden in objects of any kind


# In the order in which they were made, which unlike that of their calls is sure to be the same on every rank.
_expectations: weakref.WeakKeyDictionary[Replica, _Expectation] = weakref.WeakKeyDictionary()
_under_way: ContextVar[Reduction | None] = ContextVar("minitensor.reduction", default=None)


def register(replica: Replica) -> _Expectation:
    observing.backward_observer = _observe
    return _expectations.get(replica) or _expectations.setdefault(replica, _Expectation())


def note_forward(replica: Replica, result: Any, wants_average: bool) -> None:
    expectation = register(replica)
    expectation.is_owed = wants_average
    for node in _makers_of(result) if wants_average else ():
        expectation.outputs.add(node)
        node.owners = {replica, *getattr(node, "owners", ())}


def _makers_of(result: Any, depth: int = 0) -> Iterator[Node]:
    if isinstance(result, Tensor):
        yield from filter(None, [grad_fn(result)])
    elif depth < _MOST_DEPTH:
        for _, item in children(result, depth) or ():
            yield from _makers_of(item, depth + 1)


def _leaves_of(bucket: Bucket) -> list[Node]:
    return [x._edge[0] for x in bucket.members if x._edge] if isinstance(bucket, GradientBucket) else []


def _buckets_due(nodes: Collection[Node]) -> list[Bucket]:
    due: list[Bucket] = []
    for replica, expectation in reversed(list(_expectations.items())):
        is_reached = any(node in nodes for node in expectation.outputs)
        if is_reached or expectation.is_owed:
            buckets = replica._buckets({x for bucket in due for x in bucket.members})
            if is_reached or any(leaf in nodes for bucket in buckets for leaf in _leaves_of(bucket)):
                expectation.is_owed = False
                due += buckets
    return sorted(due, key=lambda bucket: not isinstance(bucket, GradientBucket))


@contextmanager
def _observe(nodes: Collection[Node]) -> Iterator[observing.Passed | None]:
    buckets = _buckets_due(nodes)
    if outer := _under_way.get():
        outer.check_inner_pass(nodes, buckets)
    if outer or not buckets:
        yield None
        return
    token = _under_way.set(reduction := Reduction(buckets, nodes))
    try:
        yield reduction.passed
        reduction.finish()
    finally:
        _under_way.reset(token)


class Reduction:
    """Sends buckets in their order, each as soon as a pass over `nodes` has finished its gradients."""

    def __init__(self, buckets: Sequence[Bucket], nodes: Collection[Node] = ()) -> None:
        self._buckets, self._sent_count = buckets, 0
        self._checksum = zlib.crc32(" ".join(bucket.signature() for bucket in buckets).encode())
        self._in_flight: deque[tuple[Bucket, Tensor]] = deque()
        self._polls = all(bucket.executor.has_values for bucket in buckets)  # a Graph's plan does its own polling
        self._leaves = [_leaves_of(bucket) for bucket in buckets]
        # A parameter that the graph does not lead to holds nothing up, unless a pass within this one may yet reach it.
        may_nest = any(node.is_opaque for node in nodes)
        self._unfinished = {leaf for group in self._leaves for leaf in group if may_nest or leaf in nodes}

    def passed(self, node: Node) -> None:
        if node in self._unfinished:
            self._unfinished.remove(node)
            while self._is_next_ready():
                self._send()
        while self._in_flight and self._polls and rounds.has_arrived():
            self._receive()

    def _is_next_ready(self) -> bool:
        place = self._sent_count
        if place == len(self._buckets) or not self._leaves[place] or self._buckets[place].executor.can_spill:
            return False
        return self._unfinished.isdisjoint(self._leaves[place])

    def finish(self, one_at_a_time: bool = False) -> None:
        while self._sent_count < len(self._buckets):
            # A remat device's buckets count towards its budget. They have waited for the activations to make room.
            is_alone = one_at_a_time or self._buckets[self._sent_count].executor.can_spill
            self._send()
            while is_alone and self._in_flight:
                self._receive()
        while self._in_flight:
            self._receive()

    def _send(self) -> None:
        bucket = self._buckets[self._sent_count]
        with mode.using(grad_enabled=False, region=None):
            flat = bucket.fill()
            rounds.start_(flat, rounds.Ticket(bucket.combination, self._sent_count, len(self._buckets), self._checksum))
        self._in_flight.append((bucket, flat))
        self._sent_count += 1

    def _receive(self) -> None:
        bucket, flat = self._in_flight.popleft()
        with mode.using(grad_enabled=False, region=None):
            rounds.finish_(flat)
            bucket.empty(flat)

    def check_inner_pass(self, nodes: Collection[Node], buckets: Sequence[Bucket]) -> None:
        """Gradients from a pass that runs within this one travel with its own, if they are in time."""
        unsent = {leaf for group in self._leaves[self._sent_count :] for leaf in group}
        concerned = (leaf for group in (*self._leaves, *map(_leaves_of, buckets)) for leaf in group)
        if any(leaf in nodes and leaf not in unsent for leaf in concerned):
            raise RuntimeError(
                "DistributedDataParallel: a backward() within another came to a parameter too late for its gradient "
                "to be averaged. To compute a part of the model again in backward, use utils.checkpoint."
            )
