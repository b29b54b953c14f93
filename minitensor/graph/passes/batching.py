"""On a GPU, runs small pointwise ops that are alike and do not depend on each other in one launch.

It changes no bit, but it keeps some tensors for longer. So it comes after the budget is met, and only if it still is.
"""

from collections import defaultdict
from typing import Any

from minitensor.graph.bundling import Schedule, bundled, can_bundle
from minitensor.graph.ir import Node, Program, identity_of
from minitensor.ops.fusion.bundle import ops_in
from minitensor.ops.nn.batch_norm import UPDATE_RUNNING_STATISTICS
from minitensor.ops.optim.foreach import MOST_TENSORS
from minitensor.vm.copies import COPY_
from minitensor.vm.fusion import Read, can_give

_SMALL = 16 << 20  # bytes read and written. Beside more than that, the cost of a launch does not count


def _kind(node: Node) -> Any:
    """What ops must share to be one kernel, or None if this one is to be left alone."""
    ops = ops_in(node.op, node.attrs)
    is_pointwise = all(
        (can_give(op) and op.takes_expressions) or op in (COPY_, UPDATE_RUNNING_STATISTICS) for op in ops
    )
    is_small = sum(spec.extent for spec in (*node.specs, *(read.spec for read in node.reads))) <= _SMALL
    if not (can_bundle(node) and is_pointwise and is_small):
        return None
    operands = (x.spec.dtype if type(x) is Read else identity_of(x) for x in node.inputs)
    return node.specs[0].device, node.specs[0].dtype, node.phase, node.is_recomputed, *ops, *operands


def _can_join(schedule: Schedule, members: list[int], place: int) -> bool:
    is_independent = all(others.isdisjoint(members) for others in schedule.neighbours(place))
    return len(members) < MOST_TENSORS and is_independent and schedule.meeting_place([*members, place]) is not None


def batch_small_ops(program: Program) -> Program:
    schedule, alike = Schedule(program), defaultdict[Any, list[int]](list)
    for place, node in enumerate(program.nodes):
        if node.is_on_gpu and (kind := _kind(node)):
            alike[kind].append(place)
    for places in alike.values():
        while places:
            members = [places.pop(0)]
            while places and _can_join(schedule, members, places[0]):
                members.append(places.pop(0))
            if len(members) > 1:
                nodes = [program.nodes[place] for place in members]
                schedule.gather(members, bundled(nodes, schedule.results_of(members)))
    return program.with_nodes(schedule.finished())
