"""Data loading, checkpointing, the memory recorder, logs, and exchange with other libraries."""

from minitensor.utils import checkpoint, data, dlpack, hooks, memory, tensorboard

__all__ = ["checkpoint", "data", "dlpack", "hooks", "memory", "tensorboard"]
