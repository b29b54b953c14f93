"""Updates parameters as soon as their gradients are ready, so that a gradient is used while it is in the cache."""

from collections import defaultdict

from minitensor.graph.ir import Node, Program, Value, uses_in
from minitensor.ops.fusion.bundle import BUNDLE


def update_early(program: Program) -> Program:
    uses = uses_in(program)
    after: defaultdict[int, list[Node]] = defaultdict(list)
    made: dict[Value, int] = {}
    read: dict[Value, int] = {}
    # A bad index or divisor in the forward pass must stop the step before it has changed any parameter.
    earliest = max((at for at, node in enumerate(program.nodes) if node.phase == "forward"), default=0)
    for place, node in enumerate(program.nodes):
        if node.phase == "update":
            waits = [made.get(x, 0) for x in node.sources] + [read.get(x, 0) for x in node.targets]
            place = max([earliest, *waits])
        after[place].append(node)
        made.update(dict.fromkeys(node.outputs, place))
        # A budget may have to run a bundle again for one result, after the gradients of another's inputs are ready.
        until = max(map(uses.last, node.outputs)) if node.op is BUNDLE and node.phase == "forward" else place
        read.update({x: max(until, read.get(x, 0)) for x in node.sources})
    return program.with_nodes(node for place in sorted(after) for node in after[place])
