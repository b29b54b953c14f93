"""Data loading, checkpointing, the memory recorder, and exchange with other libraries."""

from minitensor.utils import checkpoint, data, dlpack, hooks, memory

__all__ = ["checkpoint", "data", "dlpack", "hooks", "memory"]
