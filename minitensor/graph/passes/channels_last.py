"""Does not make an image row-major only for it to be read channels-last.

A view of a tagged tensor makes it row-major first. Where all its views only turn it back, as `permute(0, 2, 3, 1)`
before a layer norm does, they can read the image as it was made. So can the sum of each channel, as for a layer
scale's gradient. A sum may then add its terms in another order.
"""

from dataclasses import replace

from minitensor.graph.bundling import bundled, can_bundle
from minitensor.graph.ir import Node, Program, Uses, Value, uses_in
from minitensor.graph.regions import moved
from minitensor.ops.math.reduction import SUM
from minitensor.ops.nn.batch_norm import CHANNEL_SUM
from minitensor.vm.copies import CONTIGUOUS
from minitensor.vm.fusion import Read, can_give, key_of
from minitensor.vm.preparing import infer


def _gives_the_same(node: Node, views: dict[Read, Read]) -> bool:
    call = infer(key_of(node.op, node.attrs, node.viewing(views).inputs))
    layouts = tuple((value.nbytes, value.tag) for value in node.outputs)
    return (call.outputs, tuple(call.allocations)) == (node.specs, layouts)


def _views_of(copy: Node, home: Read, uses: Uses) -> dict[Read, Read]:
    """For each read of the copy, a contiguous one of the image. Empty if there is none for some."""
    readers = uses.plain_readers(copy.outputs[0])
    reads = {read for node in readers for read in node.reads if read.memory is copy.outputs[0]}
    views = {read: view for read in reads if (view := moved(read, copy.specs[0], home)) and view.spec.is_contiguous}
    are_plain = all(not node.op.is_variadic and not node.targets for node in readers)
    return views if are_plain and len(views) == len(reads) and all(_gives_the_same(x, views) for x in readers) else {}


def _writing_to(maker: Node, home: Read) -> Node:
    if can_give(maker.term.op):
        return replace(maker, outputs=(home.memory,), specs=(home.spec,)).computing(maker.term)
    return bundled([maker], [home], {maker.outputs[0]: home})


def _sums_channels(node: Node) -> bool:
    is_sum = node.op is SUM and node.attrs[0] == (0, 2, 3) and node.specs[0].dtype.is_floating_point
    return is_sum and node.inputs[0].tag is not None


def keep_channels_last(program: Program) -> Program:
    uses, now, views, same = uses_in(program), dict[Node, Node | None](), dict[Read, Read](), dict[Value, Value]()
    for place, node in enumerate(program.nodes):
        if _sums_channels(node):
            now[node] = replace(node.beside(CHANNEL_SUM, node.inputs), outputs=node.outputs)
        maker = uses.made_only_for(node.inputs[0], place) if node.op is CONTIGUOUS else None
        if not maker or not (tag := maker.outputs[0].tag) or len(maker.outputs) > 1 or not can_bundle(maker):
            continue
        home = Value(tag.extent, tag.device).read(tag)
        if not maker.op.fault and (found := _views_of(node, home, uses)):
            now[maker], now[node] = _writing_to(maker.viewing(views), home), None
            views |= found
            for again in (x for x in uses.plain_readers(node.outputs[0]) if x.op is CONTIGUOUS):
                if again.outputs[0].nbytes == tag.extent and uses.plain_readers(again.outputs[0]):
                    now[again], same[again.outputs[0]] = None, home.memory
    return program.with_nodes((node.viewing(views) for node in program.replacing(now).nodes), same)
