"""Batches in page-locked memory, from which a GPU copies without the host's help."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

from minitensor.utils.data.collate import MAX_DEPTH


def pinned(batch: Any, depth: int = 0) -> Any:
    """The same containers, with `pin_memory()` called on whatever has it."""
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    if depth > MAX_DEPTH:
        raise ValueError(f"DataLoader: a batch to pin is nested more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            result[key] = pinned(value, depth + 1)
        return result
    if isinstance(batch, list | tuple):
        items = [pinned(item, depth + 1) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
