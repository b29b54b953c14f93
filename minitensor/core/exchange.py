"""Data in and out of tensors: Python values and NumPy arrays. NumPy only ever carries the bytes."""

from __future__ import annotations

import ctypes
import functools
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from minitensor.base import dtypes, mode
from minitensor.base.devices import CPU, device
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, make_spec
from minitensor.core.batching import require_values
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.vm.copies import cast
from minitensor.vm.runtime import executor_for
from minitensor.vm.storage import ForeignMemory, VmStorage
from minitensor.vm.transfer import arriving, move

Result = TypeVar("Result")

# NumPy lacks these two, so their values travel in wider ones. It also lacks the floats of a byte or less.
_CARRIERS = {dtypes.bfloat16: dtypes.float32, dtypes.complex32: dtypes.complex64}
UNREADABLE = [kind for kind in dtypes.ALL.values() if kind.is_floating_point and kind.itemsize == 1]
SHARED = {name: kind for name, kind in dtypes.ALL.items() if kind not in (*_CARRIERS, *UNREADABLE)}
_NUMPY_TYPES = {kind: np.dtype(name) for name, kind in SHARED.items()}


@functools.lru_cache(maxsize=256)  # NumPy takes a microsecond to work out a name
def dtype_of(op: str, kind: np.dtype[Any]) -> dtypes.dtype:
    if kind.name not in SHARED:
        raise TypeError(f"{op}: cannot take data of type {kind}; the supported types are {', '.join(SHARED)}")
    return SHARED[kind.name]


class _Exported:
    """Shows NumPy a storage's bytes, and keeps them alive for the array."""

    def __init__(self, storage: Storage, offset: int, spec: Spec, writable: bool) -> None:
        self.storage, self.vm = storage, (vm := storage.vm)
        self._loan, spec = vm.lend(), vm.tag or spec
        _exports.add(self)
        if writable:
            _loans[storage] = _loans.get(storage, 0) + 1
        self.__array_interface__ = {**_interface_of(spec), "data": (self._loan.pin_for_life() + offset, not writable)}


@remembered
def _interface_of(spec: Spec) -> dict[str, Any]:
    steps = tuple(stride * spec.dtype.itemsize for stride in spec.strides)
    return {"version": 3, "typestr": _NUMPY_TYPES[spec.dtype].str, "shape": spec.shape, "strides": steps}


_exports: weakref.WeakSet[_Exported] = weakref.WeakSet()
_loans: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()  # how often each has been lent to write


def may_change_unseen(storages: Sequence[Storage]) -> bool:
    """Whether an array or another library can now write to any of these."""
    is_foreign = any(not storage.vm.owned for storage in storages)
    return is_foreign or bool(_exports and not exported().isdisjoint(storage.vm for storage in storages))


def change_marks(storages: Sequence[Storage]) -> object:
    """Something that stays equal for as long as none of these can have been written, even through NumPy."""
    if may_change_unseen(storages):
        return object()
    return [storage.version for storage in storages], [_loans.get(storage) for storage in storages]


def exported() -> set[VmStorage]:
    """The storages whose bytes NumPy, or a consumer of DLPack, can see."""
    return {export.vm for export in list(_exports)} if _exports else set()


def array_over(tensor: Tensor, writable: bool) -> np.ndarray:
    mode.side_effect()
    spec = tensor._spec
    if not spec.numel:
        return np.empty(spec.shape, spec.dtype.name)
    return np.asarray(_Exported(tensor._storage, tensor._offset, spec, writable))


def _cast(tensor: Tensor, dtype: dtypes.dtype) -> Tensor:
    spec, vm = cast(tensor._spec, tensor._storage.vm, tensor._offset, dtype)
    return wrap(spec, Storage(vm))


def _moved(tensor: Tensor, destination: device) -> Tensor:
    """The tensor itself if it is there, and otherwise a copy that has no history."""
    require_values(tensor)
    spec = tensor._spec
    if spec.device is destination:
        return tensor
    return wrap(arriving(spec, destination), Storage(move(spec, tensor._storage.vm, tensor._offset, destination)))


def carrier(dtype: dtypes.dtype) -> dtypes.dtype:
    """The dtype in which NumPy holds these values."""
    if dtype.itemsize == 1 and dtype in UNREADABLE:
        raise NotImplementedError(f"{dtype.name} values cannot be read or given; view(uint8) shows their bits")
    return _CARRIERS.get(dtype, dtype)


def as_carried(data: Any, dtype: dtypes.dtype) -> np.ndarray:
    """An array of nested lists or of a number. A float that is too large becomes infinite."""
    kind = _NUMPY_TYPES[carrier(dtype)]
    return _quiet_array(data, kind) if dtype.is_differentiable and dtype is not dtypes.float64 else np.array(data, kind)


_quiet_array = np.errstate(over="ignore")(np.array)


def peek(tensor: Tensor, read: Callable[[np.ndarray], Result]) -> Result:
    """What `read` makes of a read-only array of the values on any device. The array is good only until it returns.

    Unlike an export, this leaves the storage as it is: in its order, and under a budget with its recipe or its backing.
    """
    tensor, dtype = _moved(tensor, CPU), carrier(tensor._spec.dtype)
    tensor = tensor if dtype is tensor._spec.dtype else _cast(tensor, dtype)
    if not ((vm := tensor._storage.vm).can_move and tensor._spec.numel):
        return read(array_over(tensor, False))
    with vm.pin() as pinned:
        return read(array_over(wrap(tensor._spec, Storage(pinned), tensor._offset), False))


def is_writable(vm: VmStorage) -> bool:
    return vm.owned or vm.memory is None or vm.memory.writable


def to_numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """An array that shares the tensor's memory. Gradients do not pass through it.

    `force` copies a tensor from a GPU. A "+remat" tensor's bytes may move at any time, so its array is a copy,
    which on the CPU is read-only.
    """
    if (kind := self._spec.dtype).name not in SHARED:
        advice = "cfloat()" if kind.is_complex else "float()" if kind.has_kernels else "view(uint8)"
        raise TypeError(f"numpy: NumPy has no {kind.name}; use tensor.{advice}.numpy()")
    if self._spec.device is CPU:
        require_values(self)
        return array_over(self, is_writable(self._storage.make_row_major()))
    if not force and self.is_cuda:
        raise TypeError(f"numpy: can't convert a {self.device} tensor to an array; use tensor.cpu() to copy it first")
    (moved := _moved(self, CPU))._storage.make_row_major()
    return array_over(moved, not self.is_cpu)  # a copy of main memory would lose writes


def as_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if copy is False and self._spec.device is not CPU:
        raise ValueError(f"a tensor on {self.device} cannot be seen as an array without a copy")
    return np.array(to_numpy(self), dtype, copy=copy)


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor that shares an array's memory. It is read-only if the array is."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, not {type(ndarray).__name__}")
    return known_by_values(share("from_numpy", ndarray, ndarray.flags.writeable), ndarray)


def known_by_values(tensor: Tensor, source: np.ndarray) -> Tensor:
    """No op makes this tensor, so a checkpoint knows it by its values."""
    if region := mode.current().region:
        region.note((tensor._spec, zlib.crc32(source.tobytes())), (), (tensor,), False)
    return tensor


@remembered
def _spec_of_array(dtype: dtypes.dtype, shape: tuple[int, ...], steps: tuple[int, ...]) -> Spec | None:
    """None if no strides can say it. Along a dimension of one element, any step will do."""
    if any(size > 1 and (step < 0 or step % dtype.itemsize) for size, step in zip(shape, steps, strict=True)):
        return None
    return make_spec(shape, dtype, CPU, [abs(step) // dtype.itemsize for step in steps])


def share(op: str, ndarray: np.ndarray, writable: bool) -> Tensor:
    ndarray = np.asarray(ndarray)  # a proxy passes `isinstance` too, but has not an array's layout
    spec = _spec_of_array(dtype_of(op, ndarray.dtype), ndarray.shape, ndarray.strides)
    if spec is None or not ndarray.dtype.isnative or not ndarray.flags.aligned:
        raise ValueError(
            f"{op}: cannot share an array of type {ndarray.dtype.str} with strides {ndarray.strides}: it must be "
            "aligned, in native byte order, and have no negative strides. minitensor.tensor(array) makes a copy."
        )
    # NumPy's ABI puts the address first. To ask for it would take as long as all the rest.
    address = ctypes.c_size_t.from_address(id(ndarray) + object.__basicsize__).value
    storage = Storage(VmStorage(ForeignMemory(address, ndarray, writable), spec.extent, False))
    mode.current().interceptor.on_made(storage)
    return wrap(spec, storage)


def copy_in(array: np.ndarray, dtype: dtypes.dtype, destination: device = CPU) -> Tensor:
    """A contiguous tensor in the allocator's memory, with an array's values."""
    return known_by_values(
        mode.current().interceptor.constant(functools.partial(_copied, array, dtype, destination)), array
    )


def _copied(array: np.ndarray, dtype: dtypes.dtype, destination: device) -> Tensor:
    spec = _spec_in_memory(array.shape, dtype)
    if (vm := executor_for(CPU).allocate(spec.extent)).can_move:
        with vm.pin(write=True) as pinned:
            _write(pinned.address, spec, array)
    else:
        _write(vm.pin_for_life(), spec, array)
    tensor = wrap(spec, Storage(vm))
    tensor = tensor if spec.dtype is dtype else _cast(tensor, dtype)
    return tensor if destination is CPU else _moved(tensor, destination)


@remembered
def _spec_in_memory(shape: tuple[int, ...], dtype: dtypes.dtype) -> Spec:
    return make_spec(shape, carrier(dtype), CPU)


def _write(address: int, spec: Spec, array: np.ndarray) -> None:
    memory, kind = _view_of(address, spec.extent, _WRITABLE), _NUMPY_TYPES[spec.dtype]
    if array.dtype is kind:
        np.ndarray(spec.shape, kind, memory)[...] = array
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(np.ndarray(spec.shape, kind, memory), array, casting="unsafe")


_C_TYPES: dict[dtypes.dtype, Any] = {
    dtype: np.ctypeslib.as_ctypes_type(np.dtype(name))
    for name, dtype in dtypes.BY_NAME.items()
    if dtype not in (dtypes.float16, dtypes.bfloat16)
}
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY, _WRITABLE = 0x100, 0x200


def item(self: Tensor) -> Any:
    """The value of a tensor of one element, as a Python number."""
    spec, vm = self._spec, self._storage.vm
    if spec.numel != 1:
        raise RuntimeError(f"item: a tensor of shape {list(spec.shape)} is not a single number")
    if spec.device is not CPU or spec.dtype not in _C_TYPES or vm.can_move:
        return peek(self, np.ndarray.item)
    return _C_TYPES[spec.dtype].from_address(vm.pin_for_life() + self._offset).value


def tolist(self: Tensor) -> Any:
    """The values as nested lists, or as a number for a 0-dim tensor."""
    spec, vm = self._spec, self._storage.vm
    is_plain = spec.device is CPU and spec.is_contiguous and vm.tag is None and not vm.can_move
    if not (is_plain and spec.dtype in _C_TYPES and spec.numel):
        return peek(self, np.ndarray.tolist)
    memory = _view_of(vm.pin_for_life() + self._offset, spec.extent, _READ_ONLY)
    return memory.cast(_C_TYPES[spec.dtype]._type_, spec.shape).tolist()
