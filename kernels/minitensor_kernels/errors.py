"""The error that drivers share with the allocators above them."""


class OutOfMemoryError(RuntimeError):
    """A device could not supply memory. Nothing is damaged: free something, or ask for less, and go on."""
