"""Making a layer without drawing its values."""

import inspect
from typing import Any

from minitensor.module.module import Module

__all__ = ["skip_init"]


def skip_init(module_cls: type[Module], *args: Any, device: Any = "cpu", **kwargs: Any) -> Any:
    """A layer whose parameters and buffers have memory but no values yet. Its class must take a `device`."""
    if not issubclass(module_cls, Module) or "device" not in inspect.signature(module_cls).parameters:
        raise RuntimeError(f"skip_init: {module_cls.__name__} is not a Module that takes a device")
    return module_cls(*args, device="meta", **kwargs).to_empty(device=device)  # type: ignore[call-arg]
