"""The errors that programs may want to catch by type."""

from minitensor_kernels.errors import OutOfMemoryError

__all__ = ["OutOfMemoryError"]
