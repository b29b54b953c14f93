"""Trading time for memory by hand: a checkpointed function saves nothing, and runs again when backward reaches it."""

from minitensor.autograd.checkpoint import CheckpointError, checkpoint, checkpoint_sequential

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential"]
