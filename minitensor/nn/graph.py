"""`nn.Graph`: a step is traced once, rewritten by passes, and then replayed natively."""

from minitensor.graph.config import GraphConfig, GraphModule
from minitensor.graph.graph import Graph
from minitensor.graph.tracer import TraceError

__all__ = ["Graph", "GraphConfig", "GraphModule", "TraceError"]
