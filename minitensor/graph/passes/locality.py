"""Brings the uses of a value together, so that a step that streams it need not keep it, or fetch it twice."""

import math
from collections import defaultdict
from dataclasses import replace

from minitensor.graph.ir import Node, Program, uses_in
from minitensor.ops.optim.grad_scaling import CLAMP_EACH, SCALE_EACH
from minitensor.vm.copies import CONTIGUOUS


def bring_uses_together(program: Program) -> Program:
    """A gradient is rescaled just before its next use. A bucket, which cannot move while it travels, is waited for."""
    uses, nodes = uses_in(program), program.nodes
    order: list[tuple[float, ...]] = [(place, math.inf) for place in range(len(nodes) + 1)]
    for place, node in reversed(list(enumerate(nodes))):
        if node.op.poll:
            order[uses.overwriter[node.outputs[0]]] = (*order[place], 0)
        elif node.op in (SCALE_EACH, CLAMP_EACH) and uses.last_until({*node.sources} - {*node.targets}) == math.inf:
            readers = (order[reader][0] for value in node.outputs for reader in uses.readers[value])
            order[place] = min(readers, default=place), place
    return program.with_nodes(nodes[place] for place in sorted(range(len(nodes)), key=order.__getitem__))


def separate_outputs(program: Program, count: int) -> Program:
    """Each of the first `count` results becomes all of a temporary, so that a copy of that value can be the output."""
    uses, variables, results = uses_in(program), set(program.variables), list(program.results)
    after: defaultdict[int, list[Node]] = defaultdict(list)
    for place, read in enumerate(results[:count]):
        value = read.memory
        is_whole = read.spec.is_contiguous and read.spec.extent == value.nbytes and not read.tag
        if not (is_whole and value in uses.maker and uses.root.get(value) not in variables):
            model = uses.node_of(value) or Node(CONTIGUOUS, (), (), (), ())
            after[uses.maker.get(value, len(program.nodes))].append(copy := model.beside(CONTIGUOUS, [read]))
            results[place] = copy.result()
    nodes = [each for place, node in enumerate(program.nodes) for each in (node, *after[place])]
    return replace(program, nodes=(*nodes, *after[len(program.nodes)]), results=tuple(results))
