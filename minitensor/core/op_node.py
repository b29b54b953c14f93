"""The node of an op's call: what it saves, and how backward runs the op's rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from minitensor.base.dtypes import widened
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.node import Edge, Node, already_released
from minitensor.core.saved import Saved
from minitensor.core.tensor import Tensor

Names = tuple[tuple[str, int], ...]


@functools.lru_cache(maxsize=4096)
def wanted_by_rules(op: Op, needs: tuple[bool, ...]) -> tuple[Names, Names]:
    """The inputs and the outputs, by name and number, that the rules for the needed gradients ask for."""
    rules = [rule for rule in op.rules if op.is_variadic or any(needs[target] for target in rule.targets)]
    asked = dict.fromkeys(name for rule in rules for name in rule.parameters)
    inputs, outputs = (
        tuple((name, names.index(name)) for name in asked if name in names)
        for names in (op.inputs.split(), op.outputs.split())
    )
    return inputs, outputs


class OpNode(Node):
    """A call of an op. Its backward runs the op's rules."""

    __slots__ = ("attrs", "input_specs", "mixes_widths", "needs", "op", "saved")

    needs: tuple[bool, ...]  # worked out once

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
        self.needs = tuple(map(bool, edges))
        self.op, self.attrs, self.input_specs, self.mixes_widths = op, attrs, inputs, mixes_widths
        self.saved: dict[str, Any] | None = {}  # by name: a Saved, a number or None

    def name(self) -> str:
        return "".join(word.capitalize() for word in self.op.name.split("_")) + "Backward"

    def describe(self, saved: str) -> str:
        return f"{self.op.name}'s {saved}"

    def release(self) -> None:
        if self.saved:
            for value in self.saved.values():
                if isinstance(value, Saved):
                    self.saved = None

    def backward(self, grads: Sequence[Tensor | None], needs: tuple[bool, ...]) -> Sequence[Tensor | None]:
        if (saved := self.saved) is None:
            raise already_released(self)
        names, wanted, rules = _rules_to_run(self.op, needs)
        known = [grads[0], self.input_specs, *wanted, *self.attrs]
        for name in names:
            known.append(value.unpack(self, name) if isinstance(value := saved[name], Saved) else value)
        if self.mixes_widths:  # the wider operand, or its gradient, may lie outside the range of half precision
            known = [x.to(widened(x._spec.dtype)) if isinstance(x, Tensor) else x for x in known]
        results: list[Tensor | None] = [None] * len(needs)
        for rule, arguments, places in rules:
            if type(places) is int:
                results[places] = rule(*arguments(known))
            else:
                for place, gradient in zip(places, rule(*arguments(known)), strict=True):
                    results[place] = gradient
        return results


@functools.lru_cache(maxsize=4096)
def _rules_to_run(op: Op, needs: tuple[bool, ...]) -> tuple[list[str], list[tuple[bool, ...]], list[tuple[Any, ...]]]:
    """The saved values that they ask for, the `needs` of each, and each with a getter of its arguments and its places.

    A getter picks from `g`, `specs`, those `needs`, the attributes and the saved values, listed in that order.
    """
    names = [name for wanted in wanted_by_rules(op, needs) for name, _ in wanted]
    placed = [(rule, range(len(needs)) if op.is_variadic else rule.targets) for rule in op.rules]
    placed = [(rule, places) for rule, places in placed if any(needs[place] for place in places)]
    known, rules = ["g", "specs", *range(len(placed)), *op.attrs.split(), *names], []
    for number, (rule, places) in enumerate(placed):
        picks = [known.index(name if name in known else number) for name in rule.parameters]
        # Of one item or none, only a slice gives a sequence.
        arguments = itemgetter(*picks) if len(picks) > 1 else itemgetter(slice(sum(picks), sum(picks) + len(picks)))
        rules.append((rule.function, arguments, places if op.is_variadic or len(places) > 1 else places[0]))
    return names, [tuple(needs[place] for place in places) for _, places in placed], rules
