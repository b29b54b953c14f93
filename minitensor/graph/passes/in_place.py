"""Turns a pointwise write over a whole temporary into an op with a new result, which other passes are free to move.

Nothing is lost by it: the memory plan puts the result back over its input wherever that is read for the last time.
"""

from dataclasses import replace

from minitensor.base.op import REGISTRY
from minitensor.graph.ir import Node, Program, Value, uses_in
from minitensor.vm.copies import COPY_
from minitensor.vm.fusion import Read, can_give, key_of
from minitensor.vm.preparing import infer


def _out_of_place(node: Node) -> Node:
    plain = REGISTRY[node.op.name.removesuffix("_")]
    call = infer(key_of(plain, node.attrs, node.inputs))
    if (call.outputs, call.allocations[0][1]) == (node.specs, node.outputs[0].tag):
        return replace(node, op=plain)
    return node.computing(node.term)  # which keeps the target's dtype and layout


def undo_writes_in_place(program: Program) -> Program:
    root, variables = uses_in(program).root, set(program.variables)

    def is_undoable(node: Node) -> bool:
        if not (node.op.mutates and can_give(node.op)) or root[node.outputs[0]] in variables:
            return False
        spec = node.specs[0]
        return spec.extent == spec.numel * spec.dtype.itemsize == node.outputs[0].nbytes

    return program.with_nodes(_out_of_place(node) if is_undoable(node) else node for node in program.nodes)


def drop_whole_copies(program: Program) -> Program:
    """A temporary that takes a copy of all of another becomes that one. The gradient of `x[:, :]` is such a copy."""
    uses, nodes, same = uses_in(program), list[Node](), dict[Value, Value]()

    def is_plain(x: Read) -> bool:
        is_whole = x.spec.is_contiguous and x.spec.extent == x.memory.nbytes and not x.tag
        return is_whole and x.memory in uses.maker and x.memory not in uses.root

    for node in program.nodes:
        if node.op is COPY_ and len(node.reads) == 2 and all(map(is_plain, node.reads)):
            target, source = node.inputs
            if target.spec.like() is source.spec.like() and uses.overwriter.keys().isdisjoint(
                [source.memory, *node.outputs]
            ):
                same[node.outputs[0]] = source.memory
                continue
        nodes.append(node)
    return program.with_nodes(nodes, same)
