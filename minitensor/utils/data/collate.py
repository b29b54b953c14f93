"""From samples to a batch of tensors with the same structure."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import numpy as np

from minitensor.base import dtypes, mode
from minitensor.base.devices import CPU
from minitensor.base.spec import Spec, make_spec
from minitensor.core.exchange import array_over, copy_in, dtype_of
from minitensor.core.storage import empty_storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import edge_of
from minitensor.ops.tensor.creation import as_tensor, tensor
from minitensor.ops.tensor.joining import stack
from minitensor.ops.tensor.lookup import index_select
from minitensor.utils.data.addresses import addresses_of
from minitensor.vm import rows
from minitensor.vm.runtime import executor_for

MAX_DEPTH = 32
_STRINGS, _NUMBERS, _SEQUENCES = (str, bytes), (int, float, np.number, np.bool_), (tuple, list)

Path = tuple[Any, ...]  # the keys and positions that lead to a part of a sample

_shape_of, _dtype_of = attrgetter("shape"), attrgetter("dtype")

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
    if isinstance(value, Tensor):
        return "array"
    if isinstance(value, _STRINGS):
        return "string"
    if isinstance(value, _NUMBERS):
        return "number"
    if isinstance(value, _SEQUENCES):
        return "sequence"
    if _is_numeric_array(value):
        return "array"
    return "mapping" if isinstance(value, Mapping) else "sequence" if isinstance(value, Sequence) else None


def _rebuilt(like: Any, path: Path, part: Callable[[Any], Any]) -> Any:
    """A container of the same kind as `like`, with `part(key)` at each of its keys or positions."""
    if len(path) >= MAX_DEPTH:
        raise ValueError(f"a sample is nested more than {MAX_DEPTH} deep, or contains itself")
    if not isinstance(like, _SEQUENCES) and isinstance(like, Mapping):
        result: Any = copy.copy(like) if type(like) is not dict and isinstance(like, dict | UserDict) else {}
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


def _check_alike(values: list[Any], types: set[type], path: Path) -> str:
    """The kind that they are all of."""
    first, kind = values[0], _kind(values[0])
    if len(types) == 1 and kind and _are_plainly_alike(kind, values):
        return kind
    where = "".join(f"[{key!r}]" for key in path)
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
    return kind


def _are_plainly_alike(kind: str, values: list[Any]) -> bool:
    """A test of values of one type that runs no Python for each. Those that fail it may still be alike."""
    if isinstance(values[0], Tensor):
        return len({x._spec for x in values}) == 1
    if kind == "array":
        return len(set(map(_shape_of, values))) == len(set(map(_dtype_of, values))) == 1
    if kind == "mapping":
        return len(set(map(tuple, values))) == 1
    return kind != "sequence" or len(set(map(len, values))) == 1


def _is_unrecorded() -> bool:
    """Whether bytes may be copied with no op, as neither a checkpoint nor a trace is looking on."""
    return mode.current().region is None and executor_for(CPU).has_values


def _empty_batch(count: int, shape: tuple[int, ...], dtype: dtypes.dtype) -> Tensor:
    spec, allocate = make_spec((count, *shape), dtype, CPU), batch_memory.get()
    if allocate is None or (batch := allocate(spec)) is None:
        batch = wrap(spec, empty_storage(spec.extent))
    return batch


def _joined(samples: list[Any]) -> Tensor | None:
    """The batch, if all are tensors of one contiguous spec whose bytes may simply be copied."""
    if not isinstance(samples[0], Tensor) or not (spec := samples[0]._spec).is_contiguous or spec.device is not CPU:
        return None
    if not _is_unrecorded() or (addresses := addresses_of(samples, spec)) is None:
        return None
    batch = _empty_batch(len(samples), spec.shape, spec.dtype)
    return batch if rows.pick_rows(batch._storage.vm, spec.extent, addresses) else _filled(batch, samples)


def _filled(batch: Tensor, samples: list[Tensor]) -> Tensor:
    for row, sample in enumerate(samples):
        batch[row].copy_(sample)
    return batch


def _stacked(samples: list[Tensor]) -> Tensor:
    """Plain samples are copied row by row: `stack` would prepare a new call for each pattern of their alignments."""
    first = samples[0]._spec
    if not _is_unrecorded() or any(x.dtype is not first.dtype or x.device is not CPU or edge_of(x) for x in samples):
        return stack(samples)
    return _filled(_empty_batch(len(samples), first.shape, first.dtype), samples)


def rows_of(whole: Tensor, indices: list[int]) -> Tensor:
    """The batch of the samples `whole[index]`, with no tensor made for each where nothing can tell."""
    spec = whole._spec
    if spec.ndim and min(indices) >= 0 and max(indices) < spec.shape[0]:
        row, step = spec.viewed(spec.shape[1:], spec.strides[1:]), spec.strides[0] * spec.dtype.itemsize
        is_plain = spec.device is CPU and row.is_contiguous and _is_unrecorded() and not edge_of(whole)
        if is_plain and (source := rows.fixed_address(whole._storage.vm)) is not None:
            batch = _empty_batch(len(indices), row.shape, row.dtype)
            if rows.pick_rows(batch._storage.vm, row.extent, indices, source + whole._offset, step):
                return batch
            del batch  # before its replacement is made
        if spec.dtype.has_kernels:
            return index_select(whole, 0, copy_in(np.array(indices, np.int64), dtypes.int64, spec.device)).contiguous()
    return _collate([whole[index] for index in indices], ())


def _stacked_arrays(arrays: list[Any]) -> Tensor:
    first = arrays[0]
    is_plain = set(map(type, arrays)) == {np.ndarray} and first.ndim and len(set(map(_dtype_of, arrays))) == 1
    if not (is_plain and _is_unrecorded()) or executor_for(CPU).can_spill:
        samples = [x if isinstance(x, Tensor) else as_tensor(x, device=CPU) for x in arrays]
        return batch if (batch := _joined(samples)) is not None else _stacked(samples)
    batch = _empty_batch(len(arrays), first.shape, dtype_of("default_collate", first.dtype))
    np.concatenate(arrays, out=array_over(batch, True).reshape(len(arrays) * len(first), *first.shape[1:]))
    return batch


def _numbers(values: list[Any], types: set[type]) -> Tensor:
    if len(types) == 1 and (array := np.array(values)).dtype == np.dtype(type(values[0])):  # unless an int is too large
        return copy_in(array, dtype_of("default_collate", array.dtype))
    return tensor(values, dtype=dtypes.float64 if any(issubclass(x, float) for x in types) else None, device=CPU)


def _collate(values: list[Any], path: Path) -> Any:
    if (batch := _joined(values)) is not None:
        return batch
    kind = _check_alike(values, types := set(map(type, values)), path)
    if kind == "string":
        return values
    if kind == "number":
        return _numbers(values, types)
    if kind == "array":
        return (_stacked if all(issubclass(each, Tensor) for each in types) else _stacked_arrays)(values)
    return _rebuilt(values[0], path, lambda key: _collate([value[key] for value in values], (*path, key)))
