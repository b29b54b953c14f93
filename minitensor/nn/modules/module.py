"""`Module`, at PyTorch's path."""

from minitensor.module.module import Module

__all__ = ["Module"]
