"""Turns a pointwise write over a whole temporary into an op with a new result, which other passes are free to move.

Nothing is lost by it: the memory plan puts the result back over its input wherever that is read for the last time.
"""

from dataclasses import replace

from minitensor.base.op import REGISTRY
from minitensor.graph.ir import Node, Program, uses_in
from minitensor.vm.fusion import can_give, key_of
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
