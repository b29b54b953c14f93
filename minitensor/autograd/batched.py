"""A `Function` inside `vmap`. It sees only samples, so their wholes are given a history that leads to its backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minitensor.base import mode
from minitensor.core.batching import Level, innermost
from minitensor.core.history import detach
from minitensor.core.node import Node
from minitensor.core.tensor import Tensor
from minitensor.core.views import edge_of


class _OnWholes(Node):
    __slots__ = ("inner", "level")

    returns_fresh_gradients = False

    def __init__(self, inner: Node, level: Level, inputs: Sequence[Any], outputs: Sequence[Tensor | None]) -> None:
        edges = [edge and edge_of(x) for edge, x in zip(inner.edges, inputs, strict=True)]
        super().__init__(edges, [None if x is None else x._spec for x in outputs])
        self.inner, self.level = inner, level
        if on_node := mode.current().interceptor.on_node:
            on_node(self)

    def name(self) -> str:
        return self.inner.name()

    def release(self) -> None:
        self.inner.release()

    def backward(self, grads: Sequence[Tensor | None], needs: tuple[bool, ...]) -> Sequence[Tensor | None]:
        """For an input that the samples share, the engine adds up their gradients as it would after a broadcast."""
        results = self.inner.backward([None if g is None else self.level.sample(g) for g in grads], needs)
        return [None if x is None else self.level.whole(x) for x in results]


def with_wholes_recorded(node: Node, inputs: Sequence[Any], outputs: Sequence[Tensor | None]) -> Sequence[Any]:
    """The node's outputs, on wholes that have a history. None stands for one that has no gradient."""
    if (level := innermost((*inputs, *outputs))) is None:
        return outputs
    sources = [level.whole(x) if level.holds(x) else x for x in inputs]
    wholes = [None if x is None else detach(level.whole(x)) for x in outputs]
    outer = _OnWholes(node, level, sources, wholes)
    recorded = with_wholes_recorded(outer, sources, wholes)
    for index, whole in enumerate(recorded):
        if whole is not None:
            whole._edge = outer, index
    return [None if whole is None else level.sample(whole) for whole in recorded]
