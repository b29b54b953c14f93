"""The handle that registering a hook gives, at PyTorch's path."""

from minitensor.core.history import RemovableHandle

__all__ = ["RemovableHandle"]
