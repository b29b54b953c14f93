"""The node of an op's call: what it saves, and how backward runs the op's rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from minitensor.base.dtypes import widened
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.node import Edge, Node, already_released
from minitensor.core.saved import Saved
from minitensor.core.tensor import Tensor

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
