"""Saving and loading tensors, and the values around them, as safetensors files. PyTorch's files load too."""

from minitensor.serialization.allowed import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals
from minitensor.serialization.errors import LoadError
from minitensor.serialization.files import load, save, save_for_pytorch

__all__ = [
    "LoadError",
    "add_safe_globals",
    "clear_safe_globals",
    "get_safe_globals",
    "load",
    "safe_globals",
    "save",
    "save_for_pytorch",
]
