"""From samples to a batch of tensors with the same structure."""

import copy
import ctypes
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from minitensor.base import dtypes, mode
from minitensor.base.devices import CPU
from minitensor.base.spec import Spec
from minitensor.core.storage import empty_storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.ops.tensor.creation import as_tensor, tensor
from minitensor.ops.tensor.joining import stack
from minitensor.vm.runtime import executor_for

MAX_DEPTH = 32

Path = tuple[Any, ...]  # the keys and positions that lead to a part of a sample

# In a worker, gives an empty tensor in the memory that the batch will travel in, or None if there is none for it.
batch_memory: ContextVar[Callable[[Spec], Tensor | None] | None] = ContextVar("minitensor.batch_memory", default=None)


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers along a new first dimension, inside dicts and sequences up to 32 deep.

    Python floats become float64, strings are gathered in a list, and a plain tuple becomes a list.
    """
    if not len(batch):
        raise ValueError("default_collate: the batch is empty")
    return _collate(list(batch), ())


def default_convert(data: Any) -> Any:
    """Turn the NumPy arrays and scalars of one sample into tensors, and leave the rest."""
    return _convert(data, ())


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU"


def _kind(value: object) -> str | None:
    if isinstance(value, str | bytes):
        return "string"
    if isinstance(value, int | float | np.number | np.bool_):
        return "number"
    if isinstance(value, Tensor) or _is_numeric_array(value):
        return "array"
    return "mapping" if isinstance(value, Mapping) else "sequence" if isinstance(value, Sequence) else None


def _rebuilt(like: Any, path: Path, part: Callable[[Any], Any]) -> Any:
    """A container of the same kind as `like`, with `part(key)` at each of its keys or positions."""
    if len(path) >= MAX_DEPTH:
        raise ValueError(f"a sample is nested more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(like, Mapping):
        result: Any = copy.copy(like) if isinstance(like, dict | UserDict) else {}
        for key in like:
            result[key] = part(key)
        return result
    parts = [part(place) for place in range(len(like))]
    return like._make(parts) if hasattr(like, "_make") else parts


def _convert(data: Any, path: Path) -> Any:
    if _is_numeric_array(data):
        return as_tensor(data, device=CPU)
    if _kind(data) in ("mapping", "sequence"):
        return _rebuilt(data, path, lambda key: _convert(data[key], (*path, key)))
    return data


def _signature(kind: str | None, value: Any) -> object:
    """What all the values that go into one part of a batch must have in common."""
    if kind == "array":
        return f"shape {list(value.shape)}"
    if kind == "mapping":
        return f"keys {sorted(map(repr, value))}".replace('"', "")
    return f"length {len(value)}" if kind == "sequence" else f"a {kind or type(value).__name__}"


def _stacked(samples: list[Tensor]) -> Tensor:
    """Plain samples are copied row by row: `stack` would prepare a new call for each pattern of their alignments."""
    first, is_recorded = samples[0]._spec, mode.current().region is not None or not executor_for(CPU).has_values
    if is_recorded or any(x.dtype is not first.dtype or x.device is not CPU or x.requires_grad for x in samples):
        return stack(samples)
    spec, allocate = first.like((len(samples), *first.shape)), batch_memory.get()
    if allocate is None or (batch := allocate(spec)) is None:
        batch = wrap(spec, empty_storage(spec.extent))
    start, nbytes = None if batch._storage.vm.can_move else batch.data_ptr(), samples[0].nbytes
    for row, sample in enumerate(samples):
        if start is not None and sample.is_contiguous() and not sample._storage.vm.can_move:
            ctypes.memmove(start + row * nbytes, sample.data_ptr(), nbytes)
        else:
            batch[row].copy_(sample)
    return batch


def _collate(values: list[Any], path: Path) -> Any:
    first, where = values[0], "".join(f"[{key!r}]" for key in path)
    kind = _kind(first)
    if kind is None:
        raise TypeError(
            f"default_collate: sample{where} is of type {type(first).__name__}, but a batch can hold only tensors, "
            "numeric arrays, numbers, strings, dicts and sequences; convert it, or pass a collate_fn"
        )
    expected = _signature(kind, first)
    for place, value in enumerate(values):
        if (found := _signature(_kind(value), value)) != expected:
            raise RuntimeError(
                f"default_collate: sample{where} has {expected} in item 0 of the batch, but {found} in item {place}"
            )
    if kind == "string":
        return values
    if kind == "number":
        return tensor(
            values, dtype=dtypes.float64 if any(isinstance(value, float) for value in values) else None, device=CPU
        )
    if kind == "array":
        return _stacked([value if isinstance(value, Tensor) else as_tensor(value, device=CPU) for value in values])
    return _rebuilt(first, path, lambda key: _collate([value[key] for value in values], (*path, key)))
