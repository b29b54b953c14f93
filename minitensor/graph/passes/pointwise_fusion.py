"""Runs a chain of pointwise ops, with a batch norm at its start or that norm's gradient at its end, as one pass."""

from typing import Any

from minitensor.graph.ir import Node, Program, Uses, Value, uses_in
from minitensor.vm.fusion import MOST_STEPS, Read, Term, can_give, can_take, flatten

_REACH = 32  # nodes. An op that was put off for longer would keep its inputs alive for too long
_SLACK = 64 << 10  # bytes, for such inputs as a norm's statistics


def _with(term: Term, value: Value, maker: Term) -> Term | None:
    """The term with another in place of a value, if it can take that wherever it reads it."""
    inputs: list[Any] = []
    for place, x in enumerate(term.inputs):
        if type(x) is Term:
            x = _with(x, value, maker)
            if x is None:
                return None
        elif type(x) is Read and x.memory is value:
            # Broadcasting it would compute each element many times.
            if not (can_take(term.op, place) and x.spec is maker.spec and x.spec.shape == term.spec.shape):
                return None
            x = maker
        inputs.append(x)
    return term._replace(inputs=tuple(inputs))


def _is_costly_to_delay(giver: Node, start: int, place: int, uses: Uses) -> bool:
    """Whether more than its result would then stay alive across other work, as the terms of a running sum would."""
    kept = sum(x.nbytes for x in giver.sources if x in uses.maker and uses.last(x) <= start)
    waits = any(not can_give(node.term.op) for node in uses.nodes[start + 1 : place])
    return waits and kept > giver.outputs[0].nbytes + _SLACK


def fuse_pointwise(program: Program) -> Program:
    uses = uses_in(program)
    now: dict[Node, Node | None] = {}
    for place, node in enumerate(program.nodes):
        if node.targets or node.op.fault:
            continue
        for read in dict.fromkeys(node.reads):
            maker = uses.made_only_for(read, place)
            if not maker or maker.phase != node.phase or place - uses.maker[read.memory] > _REACH:
                continue
            giver, taker = now.get(maker) or maker, now.get(node) or node
            if _is_costly_to_delay(giver, uses.maker[read.memory], place, uses):
                continue
            if can_give(giver.term.op) and uses.last_until(giver.sources) > place:
                term = _with(taker.term, read.memory, giver.term)
                if term and len(flatten(term)[0]) <= MOST_STEPS:
                    now[maker], now[node] = None, node.computing(term)
    return program.replacing(now)
