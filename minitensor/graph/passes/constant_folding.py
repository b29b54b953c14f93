"""Moves to the prologue what depends only on variables that the program never writes."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from minitensor.graph.ir import Node, Program, Uses, Value, uses_in
from minitensor.graph.passes.packing import unpacked
from minitensor.ops.fusion.products import PACK_WEIGHT

_SMALL = 64 << 10  # bytes. A larger result is kept from call to call only if it is at most twice its inputs


def fold_constants(program: Program) -> Program:
    uses = uses_in(program)
    fixed = {value for value in program.variables if value not in uses.overwriter}
    prologue, rest = [], []
    for node in program.nodes:
        if (
            fixed.issuperset(node.sources)
            and not node.targets
            and not any(value in uses.overwriter for value in node.outputs)
            and sum(x.nbytes for x in node.outputs) <= max(_SMALL, 2 * sum(x.spec.extent for x in node.reads))
        ):
            fixed.update(node.outputs)
            prologue.append(node)
        else:
            rest.append(node)
    return _with_prologue(program, prologue, rest)


def unfold(program: Program, kept: Collection[Value]) -> Program:
    """With only these folded. The rest is made at each call, just before it is first read, by the same ops.

    A weight is then not packed ahead at all.
    """
    prologue, maker = program.prologue, Uses.of(program.prologue).maker

    def ancestry(values: Iterable[Value], made: set[Value]) -> list[Node]:
        places, pending = [], list(values)
        while pending:
            if (value := pending.pop()) in maker and value not in made:
                places.append(maker[value])
                made.update(prologue[maker[value]].outputs)
                pending += prologue[maker[value]].sources
        return [prologue[place] for place in sorted(places)]

    staying = ancestry(kept, at_hand := set[Value]())
    weights = {x.outputs[0]: x.inputs[0] for x in prologue if x.op is PACK_WEIGHT and x.outputs[0] not in at_hand}
    nodes = [unpacked(node, weights) for node in program.nodes]
    nodes = [each for node in nodes for each in (*ancestry(node.sources, at_hand), node)]
    nodes += ancestry((read.memory for read in program.results), at_hand)
    return _with_prologue(program, staying, nodes)


def _with_prologue(program: Program, prologue: list[Node], rest: list[Node]) -> Program:
    read = Uses.of(rest, program.results).readers
    folded = tuple(value for node in prologue for value in node.outputs if value in read)
    return replace(program, nodes=tuple(rest), prologue=tuple(prologue), folded=folded)
