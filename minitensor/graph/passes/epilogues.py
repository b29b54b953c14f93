"""Gives a convolution or a linear layer the work of the ops after it, to do on each tile before it is stored.

A layer's own bias is in its kernel already. One that is added afterwards is left to pointwise fusion: the kernel adds
its bias before the last of its sums, which would change rounding.
"""

from dataclasses import replace
from typing import Any

from minitensor.graph.ir import Node, Program, Uses, Value, uses_in
from minitensor.ops.fusion.products import (
    CONV2D_FUSED,
    CONV2D_INPUT_GRAD_FUSED,
    CONV2D_PACKED,
    CONV2D_STATISTICS,
    LINEAR_FUSED,
)
from minitensor.ops.math.arithmetic import ADD
from minitensor.ops.math.matmul import LINEAR, MATMUL, MM
from minitensor.ops.nn.activation import RELU
from minitensor.ops.nn.batch_norm import BATCH_STATISTICS
from minitensor.ops.nn.convolution import CONV2D, CONV2D_INPUT_GRAD
from minitensor.ops.nn.quantized import QUANTIZED_LINEAR, QUANTIZED_LINEAR_FUSED
from minitensor.vm.fusion import Read

_WITH_EPILOGUE = {
    CONV2D: CONV2D_FUSED,
    CONV2D_PACKED: CONV2D_PACKED,
    LINEAR: LINEAR_FUSED,
    QUANTIZED_LINEAR: QUANTIZED_LINEAR_FUSED,
    CONV2D_INPUT_GRAD: CONV2D_INPUT_GRAD_FUSED,
}


def fuse_statistics(program: Program) -> Program:
    """Batch norm's sums are then taken in another order, which changes rounding."""
    uses = uses_in(program)
    replaced: dict[Node, Node | None] = {}
    same: dict[Value, Value] = {}
    for node in program.nodes:
        product = uses.made_whole(node.inputs[0]) if node.op is BATCH_STATISTICS else None
        if product and product.op is CONV2D:
            outputs, specs = product.outputs + node.outputs, product.specs + node.specs
            fused = replaced.setdefault(product, replace(product, op=CONV2D_STATISTICS, outputs=outputs, specs=specs))
            assert fused
            same.update(zip(node.outputs, fused.outputs[1:], strict=True))  # a checkpoint may ask for them again
            replaced[node] = None
    return program.replacing(replaced, same)


def _as_linear(product: Node) -> Node:
    """On a GPU, where the two are one kernel. A sum of products, as of a shared weight's gradient, is then a chain."""
    if product.op not in (MATMUL, MM) or not product.is_on_gpu or product.inputs[1].spec.ndim != 2:
        return product
    x, other = product.inputs
    weight = other._replace(spec=other.spec.viewed(other.spec.shape[::-1], other.spec.strides[::-1]))
    return replace(product, op=LINEAR, inputs=(x, weight, None))


def _taking_over(product: Node, node: Node, other: Any) -> Node | None:
    """The product, doing also the work of `node`: a ReLU, or the addition of `other`."""
    spec, op = product.specs[0], _WITH_EPILOGUE.get(product.op, product.op)
    if op not in _WITH_EPILOGUE.values() or (node.specs[0], node.outputs[0].tag) != (spec, product.outputs[0].tag):
        return None
    names = op.inputs.split()
    inputs = dict(zip(names, (*product.inputs, None), strict=False))
    attrs = dict(zip(op.attrs.split(), (*product.attrs, False), strict=False))
    if attrs.get("relu") or not spec.dtype.is_floating_point:
        return None
    if node.op is RELU and "relu" in attrs:
        attrs["relu"] = True
    elif type(other) is Read and other.spec.like() is spec and not inputs["residual"]:
        inputs["residual"] = other
    else:
        return None
    return replace(product, op=op, attrs=tuple(attrs.values()), inputs=tuple(inputs.values()), outputs=node.outputs)


def _candidates(node: Node, place: int, uses: Uses) -> list[tuple[Node, Any]]:
    """The nodes that work for this one alone, the latest first, each with this one's other input."""
    if node.op not in (RELU, ADD) or len(node.sources) != len(node.reads):
        return []
    pairs = [(node.inputs[0], None)] if node.op is RELU else [node.inputs, node.inputs[::-1]]
    found = [(uses.made_only_for(x, place), other) for x, other in pairs]
    return sorted(((x, other) for x, other in found if x), key=lambda pair: -uses.maker[pair[0].outputs[0]])


def fuse_into_products(program: Program) -> Program:
    uses = uses_in(program)
    now: dict[Node, Node | None] = {}
    for place, node in enumerate(program.nodes):
        for maker, other in _candidates(node, place, uses):
            product = now.get(maker) or _as_linear(maker)
            if uses.last_until(product.sources) > place and (fused := _taking_over(product, node, other)):
                now[maker], now[node] = None, fused
                break
    return program.replacing(now)
