"""Does not keep for backward what is one pointwise pass away from a tensor that is kept anyway.

The result of batch norm and ReLU is such a one. Where backward only takes a mask from it, fusion then makes the
recomputation free: it reads the norm's input, which that pass was reading already.
"""

from collections.abc import Container
from dataclasses import replace

from minitensor.graph.ir import Node, Program, Uses, Value, uses_in
from minitensor.vm.fusion import can_give

_SMALL = 64 << 10  # bytes. Less is not worth dropping, and costs nothing to keep for longer
_MOST_STEPS = 4


def _chain(node: Node, until: int, uses: Uses, dropped: Container[Value]) -> list[Node]:
    """The nodes that make its result from one large value that lives until then. Empty if there are none."""
    chain: list[Node] = []
    while len(chain) < _MOST_STEPS and not node.targets and can_give(node.term.op):
        chain.insert(0, node)
        large = [read for read in node.reads if read.memory.nbytes > _SMALL]
        if len(large) != 1 or uses.last_until(node.sources) <= until or large[0].memory in dropped:
            break
        if uses.last(large[0].memory) >= until:
            return chain
        if (earlier := uses.made_whole(large[0])) is None:
            break
        node = earlier
    return []


def _is_worth_it(chain: list[Node]) -> bool:
    """A GPU spends its time on memory, so there a pass must not read more than it lets go, as a cast to half does."""
    return not chain[0].is_on_gpu or all(x.spec.extent <= chain[-1].outputs[0].nbytes for x in chain[0].reads)


def recompute_what_is_cheap(program: Program) -> Program:
    uses, nodes = uses_in(program), program.nodes
    chains: dict[Value, list[Node]] = {}
    for node in nodes:
        value, last = node.outputs[0], uses.last(node.outputs[0])
        is_saved = node.phase == "forward" and last < len(nodes) and nodes[last].phase == "backward"
        is_free = value.nbytes > _SMALL and value not in uses.overwriter
        if is_saved and is_free and (chain := _chain(node, last, uses, chains)) and _is_worth_it(chain):
            chains[value] = chain

    result: list[Node] = []
    shared: dict[Value, Value] = {}
    for node in nodes:
        stand_ins: dict[Value, Value] = {}
        for value in (x for x in node.sources if x in chains and node.phase == "backward"):
            # A pointwise reader gets a chain of its own, to fuse with.
            copies = {} if can_give(node.op) else shared
            for step in chains[value] if value not in copies else ():
                result.append(again := replace(step.repeated(copies), phase="backward"))
                copies[step.outputs[0]] = again.outputs[0]
            stand_ins[value] = copies[value]
        result.append(node.reading(stand_ins))
    return program.with_nodes(result)
