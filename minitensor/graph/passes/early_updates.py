"""Updates parameters as soon as their gradients are ready, so that a gradient is used while it is in the cache."""

from collections import defaultdict

from minitensor.graph.ir import Node, Program, Uses, Value, uses_in


def _last_rerun(node: Node, place: int, uses: Uses) -> int:
    """A budget may run a forward node again for its last reader, which can come after its weights' gradients."""
    readers = (reader for value in node.results for reader in uses.readers[value.memory])
    return max((x for x in readers if x < len(uses.nodes)), default=place) if node.phase == "forward" else place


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
        until = _last_rerun(node, place, uses)
        read.update({x: max(until, read.get(x, 0)) for x in node.sources})
    return program.with_nodes(node for place in sorted(after) for node in after[place])
