"""Tensors over bytes that exist already: a storage's, or those of a Python buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minitensor.base import devices, dtypes, mode
from minitensor.base.dtypes import dtype
from minitensor.base.spec import integer, integers, make_spec
from minitensor.core import exchange, history, sharing
from minitensor.core.storage import Storage, empty_storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.ops.tensor.creation import tensor


def _count(op: str, nbytes: int, kind: dtype) -> int:
    if nbytes % kind.itemsize:
        raise ValueError(f"{op}: {nbytes} bytes are not a whole number of {kind.name} elements")
    return nbytes // kind.itemsize


def _over(op: str, storage: Storage, kind: dtype) -> Tensor:
    storage.make_row_major()
    return wrap(make_spec([_count(op, storage.nbytes(), kind)], kind, storage.device), storage)


def frombuffer(buffer: Any, *, dtype: dtype, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    """A 1-d tensor that shares a buffer's memory, from `offset` bytes on. It is read-only if the buffer is."""
    kind = dtypes.checked("frombuffer", dtype, dtypes.default)
    count, offset = integer("frombuffer", "count", count), integer("frombuffer", "offset", offset)
    if not _is_buffer(buffer):
        raise ValueError(f"frombuffer: {type(buffer).__name__} does not support the buffer protocol")
    data = np.frombuffer(buffer, np.uint8)
    if not count or not 0 <= offset < data.size or offset + count * kind.itemsize > data.size:
        wanted = f"{count if count >= 0 else 'any'} {kind.name} elements"
        raise ValueError(f"frombuffer: cannot take {wanted} at offset {offset} from a buffer of {data.size} bytes")
    data = data[offset:][: count * kind.itemsize if count > 0 else None]
    if data.ctypes.data % kind.itemsize:
        raise ValueError(f"frombuffer: the bytes at offset {offset} are not aligned for {kind.name}; copy them first")
    return history.requires_grad_(_over("frombuffer", exchange.from_numpy(data)._storage, kind), requires_grad)


def _is_buffer(obj: Any) -> bool:
    try:
        memoryview(obj).release()
    except TypeError:
        return False
    return True


def _shared(obj: Any, kind: dtype | None) -> Tensor | None:
    """A tensor on the object's own memory, if that can be had."""
    if isinstance(obj, Tensor):
        return obj
    if isinstance(obj, Storage):
        return _over("asarray", obj, kind or dtypes.default)
    if isinstance(obj, np.ndarray | np.generic):
        try:
            return exchange.from_numpy(obj)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return None
    if hasattr(obj, "__dlpack__") or type(obj).__name__ == "PyCapsule":
        return sharing.from_dlpack(obj)
    if hasattr(obj, "__cuda_array_interface__"):
        return sharing.from_cuda_array(obj)
    return frombuffer(obj, dtype=kind or dtypes.default) if _is_buffer(obj) else None


def asarray(
    obj: Any,
    *,
    dtype: dtype | None = None,
    device: devices.DeviceLike | None = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """A tensor from a tensor, an array, a storage, a buffer or numbers, which shares their memory where it can.

    The bytes of a storage or a buffer are read as `dtype`, and all else is cast to it. `copy=True` always copies, and
    `copy=False` refuses to.
    """
    kind = None if dtype is None else dtypes.checked("asarray", dtype, dtypes.default)
    if (shared := _shared(obj, kind)) is None:
        if copy is False:
            raise ValueError(f"asarray: this {type(obj).__name__} cannot become a tensor without a copy")
        return tensor(obj, dtype=kind, device=device, requires_grad=bool(requires_grad))
    where, kind = devices.resolve(device, devices.default() or shared.device), kind or shared.dtype
    if copy is False and (where is not shared.device or kind is not shared.dtype):
        raise ValueError(
            f"asarray: {shared.dtype.name} on {shared.device} cannot be seen as {kind.name} on {where} without a copy"
        )
    result = shared.to(where, kind, copy=bool(copy))
    if requires_grad is None or requires_grad == history.requires_grad(result):
        return result
    return history.requires_grad_(result) if requires_grad else history.detach(result)


def set_(
    self: Tensor,
    source: Tensor | Storage | None = None,
    storage_offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Make this tensor a view of another's memory, or of a storage. With no source it becomes empty."""
    if mode.current().grad_enabled and any(isinstance(x, Tensor) and x.requires_grad for x in (self, source)):
        raise RuntimeError("set_: this cannot be recorded for a tensor that requires grad; do it under no_grad()")
    source = empty_storage(0, self.device) if source is None else source
    if not isinstance(source, Tensor | Storage):
        raise TypeError(f"set_: the source must be a tensor or a storage, not {type(source).__name__}")
    if source.device is not self.device:
        raise RuntimeError(f"set_: a tensor on {self.device} cannot use memory on {source.device}")
    if isinstance(source, Tensor) and source.dtype is not self.dtype:
        raise RuntimeError(f"set_: a {self.dtype.name} tensor cannot be set to one of {source.dtype.name}")
    if size is None and (storage_offset or stride is not None):
        raise TypeError("set_: storage_offset and stride need a size")
    if size is None:
        history.set_data(self, source if isinstance(source, Tensor) else _over("set_", source, self.dtype))
        return self
    storage, start = (source._storage, source._offset) if isinstance(source, Tensor) else (source, 0)
    strides = integers("set_", "stride", stride) if stride else None
    spec = make_spec(integers("set_", "size", size), self.dtype, self.device, strides)
    offset = start + integer("set_", "storage_offset", storage_offset) * self.itemsize
    if offset < start or (spec.numel and offset + spec.extent > storage.nbytes()):
        raise RuntimeError(
            f"set_: a {spec} tensor with strides {list(spec.strides)} and offset {storage_offset} does not fit in a "
            f"storage of {storage.nbytes()} bytes"
        )
    history.set_data(self, wrap(spec, storage, offset))
    return self
