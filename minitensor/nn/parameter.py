"""`Parameter` and `Buffer`, at PyTorch's path."""

from minitensor.core.parameter import Buffer, Parameter

__all__ = ["Buffer", "Parameter"]
