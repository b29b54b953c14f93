"""Ops that only the Graphs which 0.1.0 saved still run."""

import math
from dataclasses import replace

from minitensor.base.op import Order
from minitensor.graph.ir import Node
from minitensor.ops.common.guards import guard
from minitensor.ops.nn.batch_norm import BATCH_NORM

# Of `multinomial`.
guard("check_weights", lambda x: (x >= 0) & (x < math.inf), RuntimeError, "a weight must be finite and not negative")
guard("check_totals", lambda x: x > 0, RuntimeError, "the weights of a row must add up to more than 0")

_TRANSPOSING_BATCH_NORM = replace(BATCH_NORM, name="transposing_batch_norm", order=Order.CHANNELS_LAST)


def as_saved(node: Node) -> Node:
    """Batch norm used to write channels-last even where it read row-major, and the nodes after it count on that."""
    if node.op is BATCH_NORM and node.outputs[0].tag and not any(read.memory.tag for read in node.reads):
        return replace(node, op=_TRANSPOSING_BATCH_NORM)
    return node
