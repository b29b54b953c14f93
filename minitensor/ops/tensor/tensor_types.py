"""The old way to name a dtype and a device together: `FloatTensor`, `cuda.LongTensor` and `Tensor.type`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

import numpy as np

from minitensor.base import devices, dtypes
from minitensor.base.spec import Size
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, check_subclass
from minitensor.ops.tensor import copies, creation, views

Subclass = TypeVar("Subclass", bound=Tensor)


def from_sizes_or_data(args: tuple[Any, ...], dtype: dtypes.dtype, device: devices.DeviceLike | None) -> Tensor:
    if device is None and devices.default():  # which these old forms do not follow, as in PyTorch
        device = args[0].device if args and isinstance(args[0], Tensor) else devices.CPU
    if len(args) == 1 and not isinstance(args[0], int | np.integer | Size):
        return creation.tensor(args[0], dtype=dtype, device=device)
    return creation.empty(*(args or (0,)), dtype=dtype, device=device)


def new(self: Tensor, *args: Any, device: devices.DeviceLike | None = None) -> Tensor:
    """The old way to make a tensor of the same dtype and device: uninitialised from sizes, or from data."""
    return from_sizes_or_data(args, self.dtype, devices.resolve(device, self.device))


def is_signed(self: Tensor) -> bool:
    """Whether the dtype has negative numbers."""
    return self.dtype.is_signed


def as_subclass(self: Tensor, cls: type[Subclass]) -> Subclass:
    """A view of the whole tensor, through which gradients flow, as an instance of `cls`. Ops give plain tensors."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"as_subclass: expected Tensor or a subclass of it, not {cls!r}")
    check_subclass(cls)
    alias = views.view(self, self.shape)
    alias.__class__ = cls
    return cast(Subclass, alias)


def apply_(self: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replace each element by what a Python function returns for it. That is slow, and has no gradient."""
    if self.requires_grad:
        raise RuntimeError("apply_: the tensor requires grad; call it on detach()")
    results = [callable(value) for value in self.flatten().tolist()]
    return self.copy_(creation.tensor(results, dtype=self.dtype, device=self.device).view(self.shape))


@dataclass(frozen=True)
class TypedStorage:
    """A storage that is measured in elements."""

    _untyped: Storage
    dtype: dtypes.dtype

    @property
    def device(self) -> devices.device:
        return self._untyped.device

    def untyped(self) -> Storage:
        return self._untyped

    def data_ptr(self) -> int:
        return self._untyped.data_ptr()

    def nbytes(self) -> int:
        return self._untyped.nbytes()

    def element_size(self) -> int:
        return self.dtype.itemsize

    def size(self) -> int:
        return self.nbytes() // self.element_size()

    __len__ = size


def storage(self: Tensor) -> TypedStorage:
    """The old form of `untyped_storage`, whose size counts elements. It gives no access to them."""
    return TypedStorage(self._storage, self.dtype)


class TensorType(type):
    """The class of `FloatTensor` and its kin. Calling one makes a plain tensor, and `isinstance` looks at a tensor."""

    dtype: dtypes.dtype
    is_cuda: bool

    def __call__(cls, *args: Any, device: devices.DeviceLike | None = None) -> Tensor:
        where = devices.resolve(device, devices.CUDA if cls.is_cuda else devices.CPU)
        if (where.type == "cuda") != cls.is_cuda:
            raise RuntimeError(f"{cls.__name__}: cannot make a tensor on {where}; use minitensor.tensor(device=)")
        return from_sizes_or_data(args, cls.dtype, where)

    def __instancecheck__(cls, instance: object) -> bool:
        where = "cuda" if cls.is_cuda else "cpu"
        return isinstance(instance, Tensor) and (instance.dtype, instance.device.type) == (cls.dtype, where)


def _family(module: str, is_cuda: bool) -> dict[dtypes.dtype, TensorType]:
    def member(dtype: dtypes.dtype, name: str) -> TensorType:
        about = f"Makes a tensor of {dtype.name} {'on a GPU' if is_cuda else 'on the CPU'}, from data or from sizes."
        fields = {"dtype": dtype, "is_cuda": is_cuda, "__module__": module, "__doc__": about}
        return TensorType(f"{name}Tensor", (), fields)

    return {dtype: member(dtype, name) for dtype, name in dtypes.OLD_NAMES.items()}


ON_CPU, ON_CUDA = _family("minitensor", is_cuda=False), _family("minitensor.cuda", is_cuda=True)
_BY_NAME = {f"{kind.__module__}.{kind.__name__}": kind for kind in [*ON_CPU.values(), *ON_CUDA.values()]}
_BY_NAME |= {name.replace("minitensor", peer): kind for name, kind in _BY_NAME.items() for peer in ("torch", "oneflow")}


def _tensor_type(given: Any, complaint: str) -> TensorType:
    kind = ON_CPU[dtypes.get_default_dtype()] if given is Tensor else given
    kind = _BY_NAME.get(kind) if isinstance(kind, str) else kind
    if not isinstance(kind, TensorType):
        raise TypeError(f"{complaint} a type such as 'torch.FloatTensor', not {given!r}")
    return kind


def set_default_tensor_type(t: type | str) -> None:
    """`set_default_dtype`, for a type such as `DoubleTensor` or its name. New tensors stay on the CPU."""
    if (kind := _tensor_type(t, "set_default_tensor_type: expected")).is_cuda:
        raise NotImplementedError("set_default_tensor_type: use set_default_device for a GPU")
    creation.set_default_dtype(kind.dtype)


def parse_type(op: str, given: Any) -> tuple[Callable[[devices.device], devices.device], dtypes.dtype]:
    """For a dtype or a tensor type: where a tensor is to go from the device that it is on, and its new dtype."""
    if isinstance(given := dtypes.from_python(given), dtypes.dtype):
        return lambda now: now, given
    if (kind := _tensor_type(given, f"{op}: expected a dtype, or")).is_cuda:
        return lambda now: now if now.type == "cuda" else devices.resolve(devices.CUDA), kind.dtype
    return devices.for_cpu, kind.dtype


def _old_name(kind: dtypes.dtype) -> str:
    name = dtypes.OLD_NAMES.get(kind.to_real()) or kind.name.capitalize().replace("Uint", "UInt")
    return f"Complex{name}" if kind.is_complex else name


@overload
def type_(self: Tensor, dtype: None = None) -> str: ...
@overload
def type_(self: Tensor, dtype: dtypes.dtype | type | str, non_blocking: bool = False) -> Tensor: ...
def type_(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Tensor | str:
    """Convert to a dtype, or to a type such as `FloatTensor`. With neither, give PyTorch's name for the type."""
    if dtype is None:  # scripts compare this with strings, which a change of imports leaves as they were
        return f"torch.{'' if self.is_cpu else self.device.type + '.'}{_old_name(self.dtype)}Tensor"
    place, kind = parse_type("type", dtype)
    return copies.to(self, place(self.device), kind, non_blocking=non_blocking)
