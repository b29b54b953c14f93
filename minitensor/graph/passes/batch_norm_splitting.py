"""Takes batch norm and its gradient apart, so that each piece can join the launch of a neighbour.

The scale of each channel becomes a node that forward and backward share. The gradient becomes its sums and its map.
On the CPU, this is done only for a gradient whose sums a convolution can take.
"""

from dataclasses import replace
from typing import Any

from minitensor.graph.ir import Node, Program, Uses, Value, identity_of, uses_in
from minitensor.graph.passes.merging import ends_in_sums
from minitensor.ops.fusion.bundle import ops_in
from minitensor.ops.nn.batch_norm import (
    BATCH_NORM,
    BATCH_NORM_BY_SCALE,
    BATCH_NORM_GRAD,
    BATCH_NORM_GRAD_SUMS,
    BATCH_NORM_INPUT_GRAD,
    BATCH_NORM_SCALE,
)
from minitensor.vm.fusion import Read, Term, can_give


def _follows_convolution(node: Node, uses: Uses) -> bool:
    """Whether it is a gradient whose dy comes from such a one, directly or through one map."""
    maker = uses.made_whole(node.inputs[0]) if node.op is BATCH_NORM_GRAD else None
    if not maker:
        return False
    makers = map(uses.made_whole, maker.reads) if can_give(maker.term.op) else [maker]
    return any(each and ends_in_sums(each) for each in makers)


class _Splitter:
    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        self.nodes: list[Node] = []
        self._scales: dict[tuple[Any, ...], Read] = {}

    def add(self, node: Node) -> None:
        gains = node.is_on_gpu or _follows_convolution(node, self._uses)
        if not gains or {BATCH_NORM, BATCH_NORM_GRAD}.isdisjoint(ops_in(node.op, node.attrs)):
            self.nodes.append(node)
        elif (term := self._by_scales(node.term, node)).op is BATCH_NORM_GRAD:
            self._add_gradient(term, node)
        else:
            self.nodes.append(node.with_term(term))

    def _scale(self, reader: Node, *inputs: Any) -> Read:
        if (key := tuple(map(identity_of, inputs))) not in self._scales:
            self.nodes.append(reader.beside(BATCH_NORM_SCALE, inputs))
            self._scales[key] = self.nodes[-1].result()
        return self._scales[key]

    def _by_scales(self, term: Term, node: Node) -> Term:
        if term.op is BATCH_NORM:
            x, mean, variance, weight, bias, eps = term.inputs
            return Term(BATCH_NORM_BY_SCALE, (), (x, mean, self._scale(node, variance, weight, eps), bias), term.spec)
        inputs = {id(x): self._by_scales(x, node) if type(x) is Term else x for x in term.inputs}
        return term._replace(inputs=tuple(inputs[id(x)] for x in term.inputs))

    def _add_gradient(self, term: Term, node: Node) -> None:
        """Each of the two evaluates the incoming gradient's chain for itself, as the whole op does."""
        dy, x, mean, variance, weight, eps = term.inputs
        scale, vector = self._scale(node, variance, weight, eps), node.specs[1]
        level, slope = (Value(vector.extent, vector.device).read(vector) for _ in range(2))
        sums = replace(node, outputs=(*node.outputs[1:], level.memory, slope.memory), specs=(vector,) * 4)
        input_grad = replace(node, outputs=node.outputs[:1], specs=node.specs[:1])
        self.nodes += [
            sums.with_term(Term(BATCH_NORM_GRAD_SUMS, (), (dy, x, mean, variance, eps), vector)),
            input_grad.with_term(term._replace(op=BATCH_NORM_INPUT_GRAD, inputs=(dy, x, mean, scale, level, slope))),
        ]


def split_batch_norm(program: Program) -> Program:
    splitter = _Splitter(uses_in(program))
    for node in program.nodes:
        splitter.add(node)
    return program.with_nodes(splitter.nodes)
