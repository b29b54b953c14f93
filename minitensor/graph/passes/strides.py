"""On a GPU, lays a temporary out as the products that read or write it want it, which saves them a copy.

Filters and their gradients lie channels-last. The rows of a large half-precision matrix start at multiples of 16
bytes, which can change the order of a sum along them.
"""

from minitensor.base.spec import Spec
from minitensor.graph.bundling import bundled, can_bundle
from minitensor.graph.ir import Node, Program, Uses, Value, uses_in
from minitensor.graph.regions import moved
from minitensor.ops.fusion.products import CONV2D_FUSED, CONV2D_INPUT_GRAD_FUSED, CONV2D_STATISTICS, LINEAR_FUSED
from minitensor.ops.math.matmul import LINEAR, MATMUL, MM
from minitensor.ops.nn.attention import ATTENTION_GRAD
from minitensor.ops.nn.convolution import CONV2D, CONV2D_INPUT_GRAD, CONV2D_WEIGHT_GRAD
from minitensor.ops.nn.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRAD
from minitensor.vm.copies import CLONE
from minitensor.vm.fusion import Read, can_give
from minitensor_kernels import layout
from minitensor_kernels.dtypes import is_half

_READ_FILTERS = {CONV2D, CONV2D_FUSED, CONV2D_STATISTICS, CONV2D_INPUT_GRAD, CONV2D_INPUT_GRAD_FUSED}
_MATRIX_PRODUCTS = {LINEAR, LINEAR_FUSED, MATMUL, MM}
_WORK_BY_ROWS = {CLONE, CROSS_ENTROPY, CROSS_ENTROPY_GRAD}  # no slower for gaps between the rows

_ROW_ALIGNMENT = 16  # bytes
_LARGE, _LONG = 1 << 20, 64  # bytes in a matrix, and elements in a row, from which padding pays


def takes_any_strides(node: Node) -> bool:
    """For its results. Most kernels count on getting those that their op infers."""
    on_gpu = node.is_on_gpu and node.op in (CONV2D_WEIGHT_GRAD, CROSS_ENTROPY_GRAD)
    return can_give(node.op) or node.op is ATTENTION_GRAD or on_gpu


def _reads_as_factor(node: Node, value: Value) -> bool:
    """Of a product with a matrix on the right, as opposed to its bias or its residual."""
    is_product = node.op in _MATRIX_PRODUCTS and node.inputs[1].spec.ndim == 2
    return is_product and all(read.memory is not value for read in node.reads[2:])


def _for_filters(maker: Node, readers: list[Node]) -> tuple[int, ...] | None:
    are_filters = maker.op is CLONE and all(x.op in _READ_FILTERS and x.inputs[1] == maker.result() for x in readers)
    is_gradient = maker.op is CONV2D_WEIGHT_GRAD and all(x.op is CLONE for x in readers)
    return layout.dense_strides(maker.specs[0].shape, layout.CHANNELS_LAST) if are_filters or is_gradient else None


def _for_rows(maker: Node, readers: list[Node]) -> tuple[int, ...] | None:
    value, spec, users = maker.outputs[0], maker.specs[0], [maker, *readers]
    if spec.ndim < 2 or spec.shape[-1] < _LONG or value.nbytes < _LARGE or not is_half(spec.dtype.name):
        return None
    products = [node for node in users if _reads_as_factor(node, value)]
    if not (spec.is_contiguous and products) or maker.op is LINEAR_FUSED:  # whose residual would have to lie alike
        return None
    padded = *spec.shape[:-1], layout.round_up(spec.shape[-1], _ROW_ALIGNMENT // spec.dtype.itemsize)
    return layout.dense_strides(padded) if all(x in products or x.op in _WORK_BY_ROWS for x in users) else None


def _better_layout(maker: Node, uses: Uses) -> Spec | None:
    value, spec = maker.outputs[0], maker.specs[0]
    if len(maker.outputs) > 1 or value.tag or not (readers := uses.plain_readers(value)):
        return None
    if not (strides := _for_filters(maker, readers) or _for_rows(maker, readers)):
        return None
    differs = any(size > 1 and old != new for size, old, new in zip(spec.shape, spec.strides, strides, strict=True))
    return spec.viewed(spec.shape, strides) if differs and all(map(can_bundle, (maker, *readers))) else None


def choose_strides(program: Program) -> Program:
    uses, homes, views = uses_in(program), dict[Value, Read](), dict[Read, Read]()
    for maker in program.nodes:
        if maker.is_on_gpu and (spec := _better_layout(maker, uses)):
            value, home = maker.outputs[0], Value(spec.extent, spec.device).read(spec)
            reads = {x for place in uses.readers[value] for x in program.nodes[place].reads if x.memory is value}
            found = {read: view for read in reads if (view := moved(read, maker.specs[0], home))}
            if len(found) == len(reads):
                homes[value] = home
                views |= found

    def rewritten(node: Node) -> Node:
        new = node.viewing(views)
        if node.outputs[0] in homes:
            return bundled([new], [homes[node.outputs[0]]], homes)
        # Left to itself, a cast would lie as its input now does.
        return bundled([new], [new.result()]) if new is not node and node.op is CLONE else new

    return program.with_nodes(map(rewritten, program.nodes))
