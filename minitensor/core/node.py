"""The graph that backward walks. References run only from results to inputs, so dropping a result frees its history."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base.dtypes import widened
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.saved import Saved
from minitensor.core.tensor import Tensor

Edge = tuple["Node", int]  # a node, and which of its outputs
Hook = Callable[[Tensor], Tensor | None]

_sequence = itertools.count()


class Node:
    """One step of a computation. `edges` leads to its inputs, with None for those that need no gradient."""

    __slots__ = ("__weakref__", "edges", "hooks", "keepers", "owners", "sequence", "specs")

    # Whether nothing else holds a gradient that `backward` returns, unless it shares memory with one that came in.
    returns_fresh_gradients = True
    # Whether `backward` is the user's code, which may run a pass of its own to leaves that this graph does not show.
    is_opaque = False
    owners: set[object]  # if set, what has to outlive it, such as the wrapper that will average its gradients

    def __init__(self, edges: Sequence[Edge | None], specs: Sequence[Spec | None]) -> None:
        self.edges = edges
        self.specs = specs  # of the outputs
        self.sequence = next(_sequence)  # greater than that of any node behind it
        self.hooks: dict[object, tuple[int, Hook]] | None = None
        self.keepers: dict[int, weakref.ref[Tensor]] | None = None  # by output, the tensors whose `grad` to fill

    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"<{self.name()}>"

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.edges)

    def backward(self, grads: Sequence[Tensor | None], needs: Sequence[bool]) -> Sequence[Tensor | None]:
        """From the gradients of the outputs, those of the inputs that are needed."""
        raise NotImplementedError

    def describe(self, saved: str) -> str:
        """What to call a saved tensor in an error."""
        return saved

    def release(self) -> None:
        """Let go of the saved tensors."""

    def keep_gradient(self, index: int, tensor: Tensor) -> None:
        self.keepers = {**(self.keepers or {}), index: weakref.ref(tensor)}


class AccumulateGrad(Node):
    """The end of the way, for a leaf tensor."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__((), (tensor._spec,))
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


Names = tuple[tuple[str, int], ...]


@functools.cache
def wanted_by_rules(op: Op, needs: tuple[bool, ...]) -> tuple[Names, Names]:
    """The inputs and the outputs, by name and number, that the rules for the needed gradients ask for."""
    rules = [rule for rule in op.rules if any(needs[target] for target in rule.targets)]
    asked = dict.fromkeys(name for rule in rules for name in rule.parameters)
    inputs, outputs = (
        tuple((name, names.index(name)) for name in asked if name in names)
        for names in (op.inputs.split(), op.outputs.split())
    )
    return inputs, outputs


class OpNode(Node):
    """A call of an op. Its backward runs the op's rules."""

    __slots__ = ("attrs", "input_specs", "mixes_widths", "op", "saved")

    def __init__(
        self,
        op: Op,
        attrs: tuple[Any, ...],
        edges: Sequence[Edge | None],
        inputs: Sequence[Spec | None],
        out: Spec,
        mixes_widths: bool = False,
    ) -> None:
        Node.__init__(self, edges, (out,))
        self.op, self.attrs, self.input_specs, self.mixes_widths = op, attrs, inputs, mixes_widths
        self.saved: dict[str, Any] | None = {}  # by name: a Saved, a number or None

    def name(self) -> str:
        return "".join(word.capitalize() for word in self.op.name.split("_")) + "Backward"

    def describe(self, saved: str) -> str:
        return f"{self.op.name}'s {saved}"

    def release(self) -> None:
        for value in (self.saved or {}).values():
            if isinstance(value, Saved):
                self.saved = None

    def backward(self, grads: Sequence[Tensor | None], needs: Sequence[bool]) -> Sequence[Tensor | None]:
        op, saved = self.op, self.saved
        if saved is None:
            raise already_released(self)
        results: list[Tensor | None] = [None] * len(needs)
        unpacked: dict[str, Any] = {}  # once, however many rules ask
        for rule, places, wanted, sources in _rules_to_run(op, tuple(needs)):
            arguments: list[Any] = []
            for source in sources:
                if type(source) is int:
                    arguments.append(self.attrs[source])
                elif source in saved:
                    if source not in unpacked:
                        value = saved[source]
                        unpacked[source] = value.unpack(self, source) if isinstance(value, Saved) else value
                    arguments.append(unpacked[source])
                else:
                    arguments.append(grads[0] if source == "g" else self.input_specs if source == "specs" else wanted)
            if self.mixes_widths:  # the wider operand, or its gradient, may lie outside the range of half precision
                arguments = [x.to(widened(x._spec.dtype)) if isinstance(x, Tensor) else x for x in arguments]
            answer = rule(*arguments)
            if len(places) == 1 and not op.is_variadic:
                results[places[0]] = answer
            else:
                for place, gradient in zip(places, answer, strict=True):
                    results[place] = gradient
        return results


@functools.lru_cache(maxsize=4096)
def _rules_to_run(op: Op, needs: tuple[bool, ...]) -> list[tuple[Any, ...]]:
    """Each with its inputs' places, which of those are needed, and its parameters: names, or attributes' numbers."""
    attrs, chosen = op.attrs.split(), []
    for targets, rule, parameters in op.rules:
        places = range(len(needs)) if op.is_variadic else targets
        if any(wanted := tuple(needs[place] for place in places)):
            chosen.append((rule, places, wanted, [attrs.index(name) if name in attrs else name for name in parameters]))
    return chosen
