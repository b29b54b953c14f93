"""Cuts a traced program into a forward that also gives what backward reads, and a backward for the outputs in use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from minitensor.base import dtypes
from minitensor.base.spec import make_spec
from minitensor.graph.compiled.refusals import Untraceable
from minitensor.graph.compiled.tracing import Backward, Trace
from minitensor.graph.ir import Node, Program, Uses, Value, uses_in
from minitensor.graph.passes import pipeline, rewritten
from minitensor.graph.passes.channels_last import keep_channels_last
from minitensor.graph.passes.cheap_recomputation import recompute_what_is_cheap
from minitensor.graph.passes.dead_code import drop_dead_code
from minitensor.graph.passes.in_place import undo_writes_in_place
from minitensor.ops.math.arithmetic import ADD
from minitensor.ops.tensor.creation import FULL
from minitensor.vm.copies import CLONE
from minitensor.vm.fusion import Read


def _whole(value: Value, maker: Node | None = None) -> Read:
    """As it was made if that fills it, and otherwise as bytes."""
    if value.tag:
        return value.read(value.tag.like())
    spec = maker.specs[maker.outputs.index(value)] if maker and not maker.targets else None
    if not (spec and spec.extent == spec.numel * spec.dtype.itemsize == value.nbytes):
        spec = make_spec([value.nbytes], dtypes.uint8, value.device)
    return value.read(spec)


def _copy_of(value: Value, maker: Node | None) -> Node:
    whole = _whole(value, maker)
    return Node(CLONE, (), (), (), ()).beside(CLONE, [whole], (whole.spec.dtype,))


def _with_own_storages(program: Program, count: int) -> Program:
    """Each result is made by a node, and none shares its bytes with one of the first `count`. Passes may merge them."""
    uses, nodes, results, taken = uses_in(program), list(program.nodes), [], set[Value]()
    for place, read in enumerate(program.results):
        root = uses.root.get(read.memory, read.memory)
        if root in taken or root not in uses.maker:
            nodes.append(_copy_of(read.memory, uses.node_of(root) if root is read.memory else None))
            read = read._replace(memory=nodes[-1].outputs[0])
        elif place < count:
            taken.add(root)
        results.append(read)
    return replace(program, nodes=tuple(nodes), results=tuple(results))


def _given_to(nodes: Sequence[Node], results: Iterable[Read]) -> list[Value]:
    uses = Uses.of(nodes, results)
    return [value for value in uses.readers if value not in uses.maker]


def _saving_less(joint: Program, count: int) -> Program:
    """The caller may write to the first `count` results, and to what it gave, unless eager mode would have saved those.

    So nothing is recomputed from a large one of them, and a small one is copied.
    """
    outputs, gradients = {x.memory for x in joint.results[:count]}, joint.results[count:]
    saved = {*_given_to([x for x in joint.nodes if x.phase != "forward"], gradients), *joint.numbers}
    nodes = recompute_what_is_cheap(replace(joint, results=gradients)).nodes
    first, later = [x for x in nodes if x.phase == "forward"], [x for x in nodes if x.phase != "forward"]
    uses = Uses.of(first)
    exposed = (x for x in _given_to(later, gradients) if x in outputs or uses.root.get(x, x) not in uses.maker)
    copies = {x: _copy_of(x, uses.node_of(x)) for x in exposed if x not in saved}
    stand_ins = {x: copy.outputs[0] for x, copy in copies.items()}
    return joint.with_nodes([*first, *copies.values(), *(x.reading(stand_ins) for x in later)])


class Halves:
    """Forward's results are the trace's, and then the rest of `saved`. An input that it writes is a variable to it."""

    def __init__(self, trace: Trace) -> None:
        whole, self._traced = trace.program, trace.backward
        overwritten = Uses.of(whole.nodes[: trace.cut]).overwriter
        self.written_inputs = [place for place, x in enumerate(whole.inputs) if x.memory in overwritten]
        written = [whole.inputs[place].memory for place in self.written_inputs]
        inputs = tuple(x for x in whole.inputs if x.memory not in overwritten)
        nodes = [x if x.phase == "forward" else replace(x, phase="forward") for x in whole.nodes[: trace.cut]]
        forward = replace(whole, inputs=inputs, variables=(*whole.variables, *written), nodes=tuple(nodes))
        self.saved: list[Read] = []
        self.origins: dict[Value, Value] = {}  # of the inputs and variables that backward reads: their first values
        if self._traced:
            forward = self._cut(forward, whole.nodes[trace.cut :], self._traced)
        self._note_state(forward, set(whole.variables))
        program = rewritten(forward, pipeline(fuses=True, folds=not self._traced))
        self.forward = _with_own_storages(program, len(whole.results))

    def _note_state(self, forward: Program, variables: set[Value]) -> None:
        """Of the variables that it writes, which have a say in its results. Running statistics have none."""
        uses, wanted = uses_in(forward), {x.memory for x in forward.results} | self.origins.keys()
        for node in reversed(forward.nodes):
            if not wanted.isdisjoint(node.outputs) and uses.root.get(node.outputs[0]) not in variables:
                wanted.update(node.sources)
        written = variables & uses.overwriter.keys()
        read = {value for value in wanted if uses.root.get(value, value) in written}
        self.stateful = {uses.root.get(value, value) for value in read}
        self.only_written, self.reads_what_it_overwrites = written - self.stateful, not read.isdisjoint(uses.overwriter)

    def _cut(self, forward: Program, later: Sequence[Node], traced: Backward) -> Program:
        inputs, results = (*forward.inputs, *traced.seeds), (*forward.results, *traced.gradients)
        joint = replace(forward, inputs=inputs, nodes=(*forward.nodes, *later), results=results)
        count = len(forward.results)

        def save_less(program: Program) -> Program:
            return _saving_less(program, count)

        joint = rewritten(joint, [drop_dead_code, undo_writes_in_place, keep_channels_last, save_less, drop_dead_code])
        first = [node for node in joint.nodes if node.phase == "forward"]
        self._nodes, self._gradients = [node for node in joint.nodes if node.phase != "forward"], joint.results[count:]
        uses, given = Uses.of(first), _given_to(self._nodes, self._gradients)
        if not Uses.of(self._nodes).overwriter.keys().isdisjoint(given):
            raise Untraceable("its backward writes to a tensor that it is given", is_lasting=True)
        self._numbers, seeds = joint.numbers, {x.memory for x in traced.seeds}
        for value in (x for x in given if x not in seeds and x not in joint.numbers):
            if (root := uses.root.get(value, value)) in uses.maker:
                self.saved.append(_whole(root, uses.node_of(root))._replace(memory=value))
            else:
                self.origins[value] = root
        results = joint.results[:count]
        places = {read.memory: place for place, read in enumerate(results)}
        extra = [read for read in self.saved if read.memory not in places]
        places.update({read.memory: place for place, read in enumerate(extra, count)})
        self.saved_places = [places[read.memory] for read in self.saved]
        return replace(forward, nodes=tuple(first), results=(*results, *extra))

    def backward(self, present: int, needs: Sequence[bool]) -> tuple[Program, list[int]]:
        """For a mask of the outputs that have gradients. With the places of the gradients that are its results."""
        program, places = self._pruned(present, needs)
        return _with_own_storages(rewritten(program, pipeline(fuses=True, folds=False)), len(places)), places

    def read_beside(self, present: int) -> set[Value]:
        """What backward would read for the outputs that share no history with these, and so can have a pass later."""
        assert self._traced
        others = (1 << len(self._traced.seeds)) - 1
        for mask in self._traced.overlaps:
            others &= ~mask if mask & present else -1
        needs = [True] * len(self._gradients)
        return {x.memory for x in self._pruned(others, needs)[0].inputs} if others else set()

    def _pruned(self, present: int, needs: Sequence[bool]) -> tuple[Program, list[int]]:
        """Backward is linear in its seeds. So what comes only from absent ones is absent, and is zero to the rest."""
        traced = self._traced
        assert traced
        is_there = {seed.memory: bool(present >> place & 1) for place, seed in enumerate(traced.seeds)}
        nodes, same, zeroed = list[Node](), dict[Value, Value](), set[Value]()
        overwritten = Uses.of(self._nodes).overwriter
        for node in self._nodes:
            flags = {value: is_there[value] for value in node.sources if value in is_there}
            owner = traced.owners.get(node.outputs[0], 0)
            if flags or owner:
                is_there.update(dict.fromkeys(node.outputs, any(flags.values()) if flags else bool(owner & present)))
                if not is_there[node.outputs[0]]:
                    continue
            absent = [x for x in node.reads if flags.get(x.memory) is False]
            if absent and (term := _other_term(node, absent[0])) and not overwritten.keys() & {term, *node.outputs}:
                same[node.outputs[0]] = same.get(term, term)
                continue
            for read in (x for x in absent if x.memory not in zeroed):
                zeroed.add(read.memory)
                nodes.append(_zeros(read))
            nodes.append(node)
        gradients = enumerate(zip(self._gradients, traced.reach, needs, strict=True))
        places = [at for at, (x, reach, need) in gradients if need and reach & present and is_there.get(x.memory, True)]
        program = Program((), (), self._numbers, (), tuple(self._gradients[place] for place in places))
        program = drop_dead_code(program.with_nodes(nodes, same))
        given = [value for value in _given_to(program.nodes, program.results) if value not in self._numbers]
        return replace(program, inputs=tuple(map(_whole, given))), places


def _other_term(node: Node, absent: Read) -> Value | None:
    """Of a sum, if it lies just as the sum does."""
    if node.op is not ADD or len(node.reads) != len(node.inputs):
        return None
    other, result = node.inputs[node.inputs[0] == absent], node.result()
    is_alike = other._replace(memory=result.memory) == result and other.memory.nbytes == result.memory.nbytes
    return other.memory if is_alike else None


def _zeros(read: Read) -> Node:
    """In its reader's shape if that fills it, so that the two may be fused."""
    value, spec = read.memory, read.spec
    if not (spec.is_contiguous and spec.extent == value.nbytes):
        spec = _whole(value).spec
    node = Node(FULL, (spec,), (0,), (value,), (spec,), "backward")
    return node.computing(node.term) if value.tag else node
