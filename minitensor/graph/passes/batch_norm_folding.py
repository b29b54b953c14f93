"""Folds a batch norm with fixed statistics into the convolution before it. This changes rounding.

Float16 is left alone, as a filter times its scale can pass that type's range at either end.
"""

from dataclasses import replace

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor
from minitensor.graph.ir import Node, Program, Value, uses_in
from minitensor.graph.tracer import Tracer
from minitensor.ops.fusion.products import CONV2D_PACKED
from minitensor.ops.nn.batch_norm import BATCH_NORM
from minitensor.ops.nn.convolution import CONV2D
from minitensor.vm.copies import CLONE
from minitensor.vm.fusion import Read
from minitensor_kernels.cpu.convolution import panels_shape
from minitensor_kernels.window import Window


def _packed(filters: Tensor, window: Window, groups: int) -> Tensor | None:
    """As the CPU's panels, which spares every call their packing."""
    is_plain = filters.device.type == "cpu" and filters.dtype is dtypes.float32 and groups == 1
    if not is_plain or not (shape := panels_shape(filters.shape[0], filters.shape[1], window)):
        return None
    blocks, count, *sizes, depth, width = shape
    return filters.reshape(count, width, blocks, depth, *sizes).permute(2, 0, 4, 5, 3, 1).contiguous()


def _as_the_kernel_reads(filters: Tensor) -> Tensor:
    """The CPU's vectors run across the filters. Tensor cores, and pairs of bfloat16, want the channels side by side."""
    if filters.device.type == "cpu" and filters.dtype is not dtypes.bfloat16:
        return filters.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)
    return filters.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def _merged(convolution: Node, norm: Node, weight: Read) -> list[Node]:
    """Nodes for the new weight and bias, which constant folding then takes, and the convolution with them."""
    tracer, dtype, (window, groups) = Tracer(), convolution.specs[0].dtype, convolution.attrs
    with tracer.installed(grad_enabled=False, autocast=None, region=None):
        reads = weight, convolution.inputs[2], *norm.inputs[1:5]
        filters, bias, mean, variance, gain, shift = (x and tracer.tensor(x).to(dtypes.widened(dtype)) for x in reads)
        scale = (variance + norm.inputs[5]).rsqrt()
        scale = scale if gain is None else scale * gain
        offset = (-mean if bias is None else bias - mean) * scale
        filters = (filters * scale.view(-1, 1, 1, 1)).to(dtype)
        x, offset = convolution.inputs[0], tracer.read((offset if shift is None else offset + shift).to(dtype))
        if (panels := _packed(filters, window, groups)) is None:
            merged = replace(convolution, inputs=(x, tracer.read(_as_the_kernel_reads(filters)), offset))
        else:
            inputs = x, tracer.read(panels), offset, None
            merged = replace(convolution, op=CONV2D_PACKED, inputs=inputs, attrs=(window, False))
    return [*tracer.nodes, replace(merged, outputs=norm.outputs)]


def fold_batch_norm(program: Program) -> Program:
    uses = uses_in(program)
    fixed: set[Value] = {value for value in program.variables if value not in uses.overwriter}
    for node in program.nodes:
        if fixed.issuperset(node.sources):
            fixed.update(value for value in node.outputs if value not in uses.overwriter)
    replaced: dict[Node, list[Node]] = {}
    for place, node in enumerate(program.nodes):
        convolution = uses.made_only_for(node.inputs[0], place) if node.op is BATCH_NORM else None
        if not convolution or convolution.op is not CONV2D or node.attrs != (False,):
            continue
        is_fixed = fixed.issuperset(x.memory for x in (*convolution.reads[1:], *node.reads[1:]))
        if is_fixed and convolution.specs[0].dtype is not dtypes.float16:
            weight = convolution.inputs[1]
            if (cast := uses.made_whole(weight)) and cast.op is CLONE:  # round once, after scaling
                weight = cast.inputs[0]
            replaced |= {convolution: [], node: _merged(convolution, node, weight)}
    return program.with_nodes(new for node in program.nodes for new in replaced.get(node, [node]))
