"""Computes once what the trace computed twice."""

from typing import Any

from minitensor.graph.ir import Node, Program, Value, identity_of, uses_in


def merge_common_subexpressions(program: Program) -> Program:
    overwritten = uses_in(program).overwriter
    first: dict[Any, Node] = {}
    merged: dict[Value, Value] = {}
    kept = []
    for node in program.nodes:
        node = node.reading(merged)
        if not (node.is_recomputed or node.targets or any(value in overwritten for value in node.outputs)):
            original = first.setdefault((node.op, node.attrs, *map(identity_of, node.inputs)), node)
            if original is not node:
                merged.update(zip(node.outputs, original.outputs, strict=True))
                continue
        kept.append(node)
    return program.with_nodes(kept, merged)
