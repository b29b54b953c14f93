"""Memory shared with other libraries, by DLPack and by `__cuda_array_interface__`.

NumPy makes and consumes the capsules, as their deleters have to be C functions. It knows neither GPUs nor bfloat16,
so it is told of main memory, which it never reads, and of int16, and the capsule's labels are rewritten with ctypes.
"""

from __future__ import annotations

import ctypes
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np

from minitensor.base import devices, dtypes
from minitensor.base.devices import CPU, device
from minitensor.base.spec import make_spec
from minitensor.core import exchange
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, require_tensor, wrap
from minitensor.core.views import edge_of
from minitensor.vm import runtime
from minitensor.vm.storage import ALIGNMENT, ForeignMemory, VmStorage

_VERSION = 1, 0
_ON_CPU, _ON_CUDA, _ON_PINNED = 1, 2, 3
_INTEGER, _BFLOAT = 0, 4
_NO_STREAM, _DEFAULT_STREAM = -1, 1
_READ_ONLY, _IS_COPIED = 1, 2
_FLAGS_OFFSET = 24


class _Labels(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _labels(capsule: Any) -> _Labels:
    if (name := _name_of(capsule)) not in _TENSOR_OFFSETS:
        raise ValueError("from_dlpack: this is no DLPack capsule, or it has been used already")
    start, offset = _pointer_of(capsule, name), _TENSOR_OFFSETS[name]
    if offset and (major := ctypes.c_uint32.from_address(start).value) > _VERSION[0]:
        raise BufferError(f"from_dlpack: the capsule is of DLPack {major}, and minitensor reads DLPack {_VERSION[0]}")
    return _Labels.from_address(start + offset)


def _flags(capsule: Any) -> ctypes.c_uint64:
    """A capsule from before DLPack 1.0 has none, and so counts as writable, as it does in PyTorch."""
    if _TENSOR_OFFSETS[name := _name_of(capsule)]:
        return ctypes.c_uint64.from_address(_pointer_of(capsule, name) + _FLAGS_OFFSET)
    return ctypes.c_uint64()


def dlpack_device(self: Tensor) -> tuple[int, int]:
    if self.is_meta:
        raise BufferError("a meta tensor has no memory to share")
    return (_ON_CPU, 0) if self.is_cpu else (_ON_CUDA, self.device.index or 0)


def _checked_stream(op: str, stream: Any) -> int:
    if stream is not None and (not isinstance(stream, int) or stream == 0 or stream < _NO_STREAM):
        raise ValueError(f"{op}: a stream is None, -1, 1 or 2 for a default stream, or a handle, not {stream!r}")
    return stream or _DEFAULT_STREAM


def _lend(vm: VmStorage, stream: int) -> None:
    """Another library's stream waits for our work, and whatever next uses the memory waits for that library's."""
    streams = runtime.cuda.executor(vm.device).streams
    if streams.follow_all not in vm.delete_hooks:
        vm.set_delete_hooks((*vm.delete_hooks, streams.follow_all))
    if stream not in (_NO_STREAM, streams.compute):
        streams.order(streams.compute, stream)


def wait_for_borrowers(vm: VmStorage) -> None:
    """For memory that is about to be given up while its storage lives on, so that no delete hook will wait."""
    if vm.delete_hooks:
        runtime.plain_executor(vm.device).follow_borrowers()


def _after(gpu: device, stream: int) -> None:
    streams = runtime.cuda.executor(gpu).streams
    if stream not in (_NO_STREAM, streams.compute):
        streams.order(stream, streams.compute)


def _capsule(tensor: Tensor, stream: Any, max_version: Any) -> Any:
    spec, vm, place = tensor._spec, tensor._storage.make_row_major(), dlpack_device(tensor)
    if spec.device is not spec.device._plain:
        raise BufferError(f"a tensor on {spec.device} may move, and cannot be shared; use .to('{spec.device._plain}')")
    if tensor.is_cuda:
        _lend(vm, _checked_stream("__dlpack__", stream))
    elif stream not in (None, _NO_STREAM):
        raise ValueError(f"__dlpack__: a CPU tensor has no streams, but was given {stream!r}")
    disguised = make_spec(spec.shape, dtypes.int16 if spec.dtype is dtypes.bfloat16 else spec.dtype, CPU, spec.strides)
    array = exchange.array_over(wrap(disguised, tensor._storage, tensor._offset), exchange.is_writable(vm))
    capsule = array.__dlpack__(max_version=max_version)
    labels = _labels(capsule)
    labels.device_type, labels.device_id = place
    if spec.dtype is dtypes.bfloat16:
        labels.code = _BFLOAT
    if tensor.is_cuda and not spec.numel:
        labels.data = None
    return capsule


def export_dlpack(
    self: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule whose values are ready for work on the consumer's `stream`."""
    if edge_of(self):
        raise BufferError("a tensor that requires grad cannot be exported; use tensor.detach()")
    exported = self
    if dl_device is not None and tuple(dl_device) != dlpack_device(self):
        if copy is False or dl_device[0] not in (_ON_CPU, _ON_CUDA):
            raise BufferError(f"__dlpack__: a tensor on {self.device} cannot be shared with DLPack device {dl_device}")
        exported = self.to(CPU if dl_device[0] == _ON_CPU else device("cuda", dl_device[1]))
    elif copy:
        exported = self.to(self.device._plain, copy=True)
    capsule = _capsule(exported, stream, max_version)
    if exported is not self:
        _flags(capsule).value |= _IS_COPIED
    return capsule


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule that shares the tensor's memory, for one consumer. On a GPU it is for the default stream."""
    require_tensor("to_dlpack", tensor, "tensor")
    # Every consumer reads the kind from before DLPack 1.0, but only the later kind can say that it is read-only.
    return _capsule(tensor, None, None if exchange.is_writable(tensor._storage.vm) else _VERSION)


class _Lease:
    """Keeps the owner of a GPU's memory, and in the end leaves it to the GPU, whose kernels may still need it."""

    def __init__(self, owner: object, orphans: deque[object]) -> None:
        self._owner, self._orphans = owner, orphans

    def __del__(self) -> None:
        self._orphans.append(self._owner)


def _undisguised(tensor: Tensor, dtype: dtypes.dtype, where: device) -> Tensor:
    """From a CPU tensor over foreign memory, the tensor that is really there."""
    spec = make_spec(tensor.shape, dtype, where, tensor._spec.strides)
    address, owner, writable = tensor._storage.vm.memory
    offset = 0
    if where is not CPU:
        streams = runtime.cuda.executor(where).streams
        streams.let_go()
        owner, offset = _Lease(owner, streams.orphans), address % ALIGNMENT if spec.numel else 0
    memory = ForeignMemory(address - offset, owner, writable)
    return wrap(spec, Storage(VmStorage(memory, offset + spec.extent, False, None, where)), offset)


def _gpu_of(producer: Any) -> device | None:
    kind, index = producer.__dlpack_device__() if hasattr(producer, "__dlpack_device__") else (_ON_CPU, 0)
    return device("cuda", index) if kind == _ON_CUDA else None


def _request(producer: Any, copy: bool | None) -> Any:
    if not hasattr(producer, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(producer).__name__} does not support DLPack")
    gpu = _gpu_of(producer)
    options = {"stream": runtime.cuda.executor(gpu).streams.compute} if gpu else {}
    try:
        return producer.__dlpack__(max_version=_VERSION, **options, **({"copy": False} if copy is False else {}))
    except TypeError:  # from before DLPack 1.0
        return producer.__dlpack__(**options)


def from_dlpack(ext_tensor: Any, *, device: devices.DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares memory with a DLPack capsule, or with any object that has `__dlpack__`.

    It is a copy if `device` is another than the source's, or if `copy` is True. `copy=False` refuses to make one.
    """
    is_bare = type(ext_tensor).__name__ == "PyCapsule"
    shared = _consume(ext_tensor if is_bare else _request(ext_tensor, copy), is_bare)
    where = shared.device if device is None else devices.resolve(device)
    if copy is False and where is not shared.device:
        raise ValueError(f"from_dlpack: memory on {shared.device} cannot be seen on {where} without a copy")
    return shared.to(where, copy=bool(copy))


def _consume(capsule: Any, is_bare: bool) -> Tensor:
    labels = _labels(capsule)
    is_writable = not _flags(capsule).value & _READ_ONLY  # before 2.2.5, NumPy makes every array read-only
    kind, index, code = labels.device_type, labels.device_id, labels.code
    if kind not in (_ON_CPU, _ON_CUDA, _ON_PINNED):
        raise BufferError(f"from_dlpack: DLPack device type {kind} is neither the CPU nor a CUDA GPU")
    where, is_bfloat16 = device("cuda", index) if kind == _ON_CUDA else CPU, (code, labels.bits) == (_BFLOAT, 16)
    if is_bare and where is not CPU:
        _after(where, _DEFAULT_STREAM)
    labels.device_type, labels.device_id, labels.code = _ON_CPU, 0, _INTEGER if is_bfloat16 else code
    try:
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    finally:  # the array keeps the DLTensor alive, or else the capsule still does
        labels.device_type, labels.device_id, labels.code = kind, index, code
    shared = exchange.share("from_dlpack", array, is_writable)
    return _undisguised(shared, dtypes.bfloat16 if is_bfloat16 else shared.dtype, where)


def cuda_array_interface(self: Tensor) -> dict[str, Any]:
    """Version 3 of the protocol. Only a tensor on a GPU has the attribute."""
    spec = self._spec
    if not self.is_cuda or spec.dtype is dtypes.bfloat16 or spec.device is not spec.device._plain:
        raise AttributeError(f"a {spec.dtype.name} tensor on {spec.device} has no __cuda_array_interface__")
    if edge_of(self):
        raise RuntimeError("__cuda_array_interface__: the tensor requires grad; use tensor.detach()")
    vm = self._storage.make_row_major()
    _lend(vm, _DEFAULT_STREAM)  # for the consumers that pay no heed to `stream`
    return {
        "version": 3,
        "shape": spec.shape,
        "typestr": np.dtype(spec.dtype.name).str,
        "strides": None if spec.is_contiguous else tuple(stride * self.itemsize for stride in spec.strides),
        "data": (vm.pin_for_life() + self._offset if spec.numel else 0, not exchange.is_writable(vm)),
        "stream": runtime.cuda.executor(spec.device).streams.compute,
    }


def from_cuda_array(producer: Any) -> Tensor:
    """The protocol names no GPU, so that is the current one unless the producer also speaks DLPack."""
    interface, gpu = producer.__cuda_array_interface__, _gpu_of(producer) or devices.current.gpu
    if interface.get("mask") is not None:
        raise ValueError("as_tensor: a masked CUDA array cannot become a tensor")
    _after(gpu, _checked_stream("as_tensor", interface.get("stream")))
    layout = {key: interface.get(key) for key in ("shape", "typestr", "strides", "data")}
    if 0 in layout["shape"]:
        array = np.empty(layout["shape"], layout["typestr"])
    else:
        array = np.asarray(SimpleNamespace(__array_interface__={"version": 3, **layout}, producer=producer))
    shared = exchange.share("as_tensor", array, array.flags.writeable)
    return _undisguised(shared, shared.dtype, gpu)
