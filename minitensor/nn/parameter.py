"""`Parameter`, at PyTorch's path."""

from minitensor.core.parameter import Parameter

__all__ = ["Parameter"]
