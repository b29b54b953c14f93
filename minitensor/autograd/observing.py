"""How a higher layer works beside a backward pass, as data parallelism does to send gradients while others are made."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from minitensor.core.node import Node

# Called once for each node, whether or not a gradient came to it. After a leaf's node, the leaf's `grad` is complete.
Passed = Callable[[Node], None]

# If set, it is shown the nodes of each pass that fills `grad`, and the pass runs within the block that it returns.
backward_observer: Callable[[Collection[Node]], AbstractContextManager[Passed | None]] | None = None
