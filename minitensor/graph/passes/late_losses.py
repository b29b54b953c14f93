"""On a GPU, puts a cross-entropy off until its gradient is due, if backward does not need the loss.

The two then read each row of logits from memory once. The product that makes the logits waits too, so of a loss that
is taken in parts, only one part's logits are ever alive.
"""

from minitensor.graph.bundling import bundled, can_bundle
from minitensor.graph.ir import Node, Program, Uses, uses_in
from minitensor.ops.fusion.bundle import ops_in
from minitensor.ops.math.matmul import LINEAR, MATMUL, MM
from minitensor.ops.nn.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRAD


def _first_to_wait(loss: Node, uses: Uses) -> Node:
    """The product, if the logits have no other use. Backward keeps its factors anyway."""
    logits = loss.inputs[0].memory
    maker = uses.node_of(logits) or loss
    is_product = ops_in(maker.op, maker.attrs) in ([LINEAR], [MATMUL], [MM])
    return maker if is_product and len(uses.readers[logits]) == 2 else loss


def _reordered(nodes: list[Node], loss: Node) -> list[Node] | None:
    """Of the nodes from the first that waits to the gradient. All that depends on the first waits too."""
    first, *between, gradient = nodes
    early, late, made, read = [], [first], set(first.outputs), set(first.sources)
    for node in between:
        if made.isdisjoint(node.sources) and read.isdisjoint(node.targets):
            early.append(node)
        elif node.targets or (node is not loss and not set(node.outputs).isdisjoint(gradient.sources)):
            return None
        else:
            late.append(node)
            made.update(node.outputs)
            read.update(node.sources)
    results = [*loss.results, gradient.result()]
    return [*early, *(bundled([loss, gradient], results) if node is loss else node for node in late)]


def delay_losses(program: Program) -> Program:
    uses, nodes = uses_in(program), list(program.nodes)
    for loss in program.nodes:
        is_loss = loss.op is CROSS_ENTROPY and loss.is_on_gpu
        readers = uses.plain_readers(loss.outputs[1]) if is_loss and can_bundle(loss) else []
        if len(readers) != 1:
            continue
        gradient = readers[0]
        if ops_in(gradient.op, gradient.attrs) == [CROSS_ENTROPY_GRAD] and can_bundle(gradient):
            span = slice(nodes.index(_first_to_wait(loss, uses)), nodes.index(gradient) + 1)
            nodes[span] = _reordered(nodes[span], loss) or nodes[span]
    return program.with_nodes(nodes)
