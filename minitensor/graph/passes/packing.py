"""Lays the frozen weights of linear layers out once as the CPU's panels, which spares every call their packing.

No bit changes. The panels are a second copy, so only the layers that gain by it get one, and only up to a limit.
"""

from collections.abc import Mapping
from dataclasses import replace

from minitensor.base import dtypes
from minitensor.graph.ir import Node, Program, Value, uses_in
from minitensor.ops.fusion.bundle import BUNDLE
from minitensor.ops.fusion.products import LINEAR_FUSED, LINEAR_PACKED, PACK_WEIGHT
from minitensor.ops.math.matmul import LINEAR
from minitensor.vm.fusion import Read
from minitensor_kernels.cpu.matmul import packing_for

_MOST_ROWS = 1024  # beside the work on more, packing does not count
_MOST_BYTES = 512 << 20


def _packing_of(node: Node) -> tuple[int, tuple[int, ...]] | None:
    spec = node.specs[0]
    if node.op not in (LINEAR, LINEAR_FUSED) or spec.device.type != "cpu" or spec.dtype is not dtypes.float32:
        return None
    x, (columns, depth) = node.inputs[0].spec, node.inputs[1].spec.shape
    rows = spec.numel // max(columns, 1)
    return packing_for(rows, columns, depth) if x.is_contiguous and x.numel and rows <= _MOST_ROWS else None


def pack_weights(program: Program) -> Program:
    overwritten, room = uses_in(program).overwriter, _MOST_BYTES
    fixed = {value for value in (*program.variables, *program.folded) if value not in overwritten}
    packers: dict[tuple[Read, object], Node] = {}
    now: dict[Node, Node | None] = {}
    for node in program.nodes:
        if not (packing := _packing_of(node)) or (weight := node.inputs[1]).memory not in fixed:
            continue
        if (weight, packing) not in packers:
            packer = node.beside(PACK_WEIGHT, [weight], packing)
            if packer.outputs[0].nbytes > room:
                continue
            packers[weight, packing], room = packer, room - packer.outputs[0].nbytes
        x, _, bias, residual = (*node.inputs, None)[:4]
        inputs, attrs = (x, packers[weight, packing].result(), bias, residual), (*packing, *(node.attrs or [False]))
        now[node] = replace(node, op=LINEAR_PACKED, inputs=inputs, attrs=attrs)
    program = program.replacing(now)
    read, made = uses_in(program).readers, (packer.outputs[0] for packer in packers.values())
    folded = tuple(value for value in (*program.folded, *made) if value in read)
    return replace(program, prologue=(*program.prologue, *packers.values()), folded=folded)


def unpacked(node: Node, weights: Mapping[Value, Read]) -> Node:
    """The same work on these weights, in place of their panels."""
    if weights.keys().isdisjoint(node.sources):
        return node
    inputs = tuple(weights.get(x.memory, x) if type(x) is Read else x for x in node.inputs)
    if node.op is not BUNDLE:
        return replace(node, op=LINEAR_FUSED, attrs=node.attrs[-1:], inputs=inputs)
    (product, *maps), *rest = node.attrs
    x, panels, *others = product.inputs
    views = x, panels._replace(spec=inputs[panels.slot].spec), *others
    product = product._replace(op=LINEAR_FUSED, attrs=product.attrs[-1:], inputs=views)
    separately = tuple(unpacked(each, weights) for each in node.separately)
    return replace(node, attrs=((product, *maps), *rest), inputs=inputs, separately=separately)
