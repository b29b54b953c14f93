"""Copies, casts and fills."""

from typing import Any

import numpy as np

from minitensor.base import devices, dtypes, mode
from minitensor.base.dtypes import dtype
from minitensor.base.memory_formats import Format, wants_row_major
from minitensor.base.spec import Spec, result_dtype
from minitensor.core.apply import apply
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, require_tensor, wrap
from minitensor.ops.common.pointwise import Operand, spec_of
from minitensor.vm import runtime
from minitensor.vm.copies import CLONE, CONTIGUOUS, COPY_
from minitensor.vm.transfer import TRANSFER, arriving
from minitensor_kernels.dtypes import limits

_REAL_NUMBERS = int, float, np.number
_COMPLEX_NUMBERS = complex, np.complexfloating
_SIGNED_TWINS = {dtypes.uint16: (dtypes.int16, dtypes.int32), dtypes.uint32: (dtypes.int32, dtypes.int64)}


def clone(input: Tensor, *, memory_format: Format = None) -> Tensor:
    """A copy in new memory, through which gradients flow."""
    spec = require_tensor("clone", input)
    if memory_format is not None and wants_row_major("clone", memory_format, spec.ndim) and not spec.is_contiguous:
        return contiguous(input)
    return apply(CLONE, (input,), (spec.dtype,))


def contiguous(self: Tensor, memory_format: Format = None) -> Tensor:
    """The tensor itself if it is row-major without gaps, and otherwise such a copy."""
    if memory_format is not None:
        wants_row_major("contiguous", memory_format, self._spec.ndim)
    return self if self._spec.is_contiguous else apply(CONTIGUOUS, (self,))


def parse_destination(
    op: str, args: tuple[Any, ...], device: Any = None, dtype: dtype | None = None
) -> tuple[devices.device | None, dtype | None]:
    """Sort out the forms `to(dtype)`, `to(device, dtype)` and `to(other)`."""
    for argument in args:
        if type(argument) is devices.device:
            device = argument
        elif isinstance(argument, Tensor):
            device, dtype = argument._spec.device, argument._spec.dtype
        elif isinstance(kind := dtypes.from_python(argument), dtypes.dtype):
            dtype = kind
        elif isinstance(argument, devices.DeviceLike) and not isinstance(argument, bool):
            device = argument
        elif argument is not None and argument is not Tensor:  # which OneFlow programs pass to unwrap a proxy
            raise TypeError(f"{op}: expected a device, a dtype or a tensor, not {argument!r}")
    if device is not None and device is not devices.CPU:
        device = devices.resolve(device)
    return device, dtype and dtypes.checked(op, dtype, dtype)


def _widened(x: Tensor) -> Tensor:
    """Files of tokens hold uint16 or uint32. Those have no kernels, but their bits can be read as signed."""
    twin, wider = _SIGNED_TWINS[x.dtype]
    return to(x.view(twin), wider).bitwise_and_(2 ** (8 * x.itemsize) - 1)


def to(
    self: Tensor,
    *args: Any,
    device: devices.DeviceLike | None = None,
    dtype: dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Format = None,
) -> Tensor:
    """Convert to a dtype, a device, or those of another tensor. Returns the tensor itself if nothing would change.

    With `non_blocking`, a pinned source must not be written, nor a result on the CPU read, before a synchronisation.
    """
    if len(args) == 1 and args[0] is self._spec.dtype and device is None and not copy and memory_format is None:
        return self  # as most composed ops end
    if memory_format is not None and wants_row_major("to", memory_format, self._spec.ndim):
        self = contiguous(self)
    if len(args) > 1 and type(args[-1]) is bool:  # `non_blocking` and `copy` may follow the destination
        flags = 2 if len(args) > 2 and type(args[-2]) is bool else 1
        args, (non_blocking, copy) = args[:-flags], (*args[-flags:], copy)[:2]
    if len(args) == 1 and type(args[0]) is dtypes.dtype and device is None:
        destination, dtype = None, args[0]
    else:
        destination, dtype = parse_destination("to", args, device, dtype)
    dtype = dtype or self._spec.dtype
    if destination is None or destination is self._spec.device:
        if dtype is self._spec.dtype:
            return apply(CLONE, (self,), (dtype,)) if copy else self
        if self._spec.dtype in _SIGNED_TWINS and dtype.has_kernels:
            return to(_widened(self), dtype)
        return apply(CLONE, (self,), (dtype,))
    # A GPU does the casting: it is the faster, and the host could not cast what has yet to arrive.
    source = to(self, dtype) if destination.type == "cpu" else self
    return to(apply(TRANSFER, (source,), (destination, bool(non_blocking))), dtype)


def cpu(self: Tensor, memory_format: Format = None) -> Tensor:
    """A copy on the CPU, or this tensor if it is there already."""
    return to(self, devices.for_cpu(self.device), memory_format=memory_format)


def cuda(
    self: Tensor, device: devices.DeviceLike | None = None, non_blocking: bool = False, memory_format: Format = None
) -> Tensor:
    """A copy on a GPU, or this tensor if it is there already."""
    return to(
        self, devices.for_cuda("cuda", device, self.device), non_blocking=non_blocking, memory_format=memory_format
    )


def is_pinned(self: Tensor) -> bool:
    """Whether the storage is in page-locked memory, which a GPU can copy from directly."""
    mode.side_effect("memory cannot be pinned")
    return runtime.cuda.is_pinned(self._storage.vm)


def pinned_empty(op: str, spec: Spec) -> Tensor:
    if spec.device is not devices.CPU:
        raise RuntimeError(f"{op}: only plain CPU tensors can be pinned, not one on {spec.device}")
    return wrap(spec, Storage(runtime.cuda.allocate_pinned(spec.extent)))


def pin_memory(self: Tensor) -> Tensor:
    """The tensor itself if it is in page-locked memory, and otherwise such a copy. A GPU reads that directly."""
    return self if is_pinned(self) else copy_(pinned_empty("pin_memory", arriving(self._spec, self.device)), self)


def is_complex(input: Tensor) -> bool:
    """Whether the dtype is a complex one."""
    return require_tensor("is_complex", input).dtype.is_complex


def result_type(tensor1: Operand, tensor2: Operand) -> dtype:
    """The dtype of an arithmetic op's result, for two tensors or numbers."""
    return result_dtype(*(spec_of("result_type", x) for x in (tensor1, tensor2)))


def type_as(self: Tensor, other: Tensor) -> Tensor:
    """This tensor with the dtype of `other`, and on its device."""
    spec = require_tensor("type_as", other, "other")
    return to(self, spec.dtype) if spec.device is self._spec.device else to(self, spec.dtype, spec.device)


def check_fits(op: str, value: Any, dtype: dtype) -> None:
    """A number that is to be stored must not wrap. Like PyTorch, this lets a uint8 take -1 for 255."""
    if isinstance(value, _COMPLEX_NUMBERS):
        if value.imag and not dtype.is_complex:
            raise RuntimeError(f"{op}: the value {value} cannot be converted to {dtype.name} without overflow")
    elif dtypes.can_cast(dtype, dtypes.int64) and dtype is not dtypes.bool_ and isinstance(value, _REAL_NUMBERS):
        lowest, highest = limits(dtype.name)
        if not (lowest or -highest) - 1 < (value.item() if isinstance(value, np.number) else value) < highest + 1:
            raise RuntimeError(f"{op}: the value {value} cannot be converted to {dtype.name} without overflow")


def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrite this tensor with `src`, broadcast and cast to fit. `src` may be on any device."""
    if non_blocking and isinstance(src, Tensor) and self.is_cuda:
        src = to(src, self.device, non_blocking=True)
    return apply(COPY_, (self, src))


def fill_(self: Tensor, value: Operand) -> Tensor:
    """Set every element to a number, or to the value of a 0-dim tensor."""
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"fill_: expected a single value, got a tensor of shape {list(value.shape)}")
    check_fits("fill_", value, self._spec.dtype)
    return apply(COPY_, (self, value))


def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return apply(COPY_, (self, 0))
