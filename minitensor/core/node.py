"""The graph that backward walks. References run only from results to inputs, so dropping a result frees its history."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Sequence

from minitensor.base.spec import Spec
from minitensor.core.tensor import Tensor

Edge = tuple["Node", int]  # a node, and which of its outputs
Hook = Callable[[Tensor], Tensor | None]

sequence = itertools.count()


class Node:
    """One step of a computation. `edges` leads to its inputs, with None for those that need no gradient."""

    __slots__ = ("__weakref__", "edges", "hooks", "keepers", "owners", "sequence", "site", "specs")

    # Whether nothing else holds a gradient that `backward` returns, unless it shares memory with one that came in.
    returns_fresh_gradients = True
    # Whether `backward` is the user's code, which may run a pass of its own to leaves that this graph does not show.
    is_opaque = False
    owners: set[object]  # if set, what has to outlive it, such as the wrapper that will average its gradients
    site: object  # set only under `detect_anomaly`: the module and the line that recorded it

    def __init__(self, edges: Sequence[Edge | None], specs: Sequence[Spec | None]) -> None:
        self.edges = edges
        self.specs = specs  # of the outputs
        self.sequence = next(sequence)  # greater than that of any node behind it
        self.hooks: dict[object, tuple[int, Hook]] | None = None
        self.keepers: dict[int, weakref.ref[Tensor]] | None = None  # by output, the tensors whose `grad` to fill

    @property
    def needs(self) -> tuple[bool, ...]:
        """Which inputs need a gradient."""
        return tuple(map(bool, self.edges))

    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"<{self.name()}>"

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.edges)

    def backward(self, grads: Sequence[Tensor | None], needs: tuple[bool, ...]) -> Sequence[Tensor | None]:
        """From the gradients of the outputs, those of the inputs that are needed."""
        raise NotImplementedError

    def unfinished(self, present: int) -> Collection[int]:
        """The outputs whose gradients `backward` adds to, and then shows to their hooks and keepers itself.

        `present` has a bit for each output that has a gradient.
        """
        return ()

    def describe(self, saved: str) -> str:
        """What to call a saved tensor in an error."""
        return saved

    def on_last_pass(self) -> None:
        """Told before a `backward` that `release` will follow, so that it may free things as it goes."""

    def release(self) -> None:
        """Let go of the saved tensors."""

    def keep_gradient(self, index: int, tensor: Tensor) -> None:
        self.keepers = {**(self.keepers or {}), index: weakref.ref(tensor)}


class AccumulateGrad(Node):
    """The end of the way, for a leaf tensor."""

    __slots__ = ("post_hooks",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__((), (tensor._spec,))
        self.post_hooks: dict[object, Callable[[Tensor], object]] = {}
        self.keep_gradient(0, tensor)


def set_history(tensor: Tensor, edge: Edge | None) -> None:
    """Point a tensor at a new node. `retain_grad` follows it, while hooks stay with the old value."""
    if tensor._edge is not None:
        node, index = tensor._edge
        if node.keepers and index in node.keepers and node.keepers[index]() is tensor:
            del node.keepers[index]
            if edge:
                edge[0].keep_gradient(edge[1], tensor)
    tensor._edge = edge


def already_released(node: Node) -> RuntimeError:
    return RuntimeError(
        f"Trying to backward through the graph a second time: {node.name()} has freed its saved tensors. "
        "Pass retain_graph=True to the first call."
    )
