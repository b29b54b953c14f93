"""Private and deprecated functions of PyTorch's that libraries call. minitensor's own programs have no use for them."""

from typing import Any

from minitensor import accelerator, amp
from minitensor.base import devices, dtypes
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.nn import functional
from minitensor.ops.tensor.copies import parse_destination
from minitensor.ops.tensor.tensor_types import TypedStorage


def _parse_to(
    *args: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False, memory_format: Any = None
) -> tuple[devices.device | None, dtypes.dtype | None, bool, Any]:
    if args and isinstance(args[-1], bool):
        args, non_blocking = args[:-1], args[-1]
    return *parse_destination("to", args, device, dtype), non_blocking, memory_format


def _get_accelerator() -> devices.device:
    return accelerator.current_accelerator() or devices.CPU


def typename(obj: object) -> str:
    if isinstance(obj, Tensor):
        return obj.type()
    named: Any = obj if hasattr(obj, "__qualname__") else type(obj)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")


def is_storage(obj: object) -> bool:
    return isinstance(obj, Storage | TypedStorage)


def fill(input: Tensor, value: float | Tensor) -> Tensor:
    return input.clone().fill_(value)


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return functional.dropout(input, p, train)


def dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    return functional.dropout(input, p, train, inplace=True)


def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return functional.embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


def is_autocast_cpu_enabled() -> bool:
    return amp.is_autocast_enabled("cpu")


def get_autocast_cpu_dtype() -> dtypes.dtype:
    return amp.get_autocast_dtype("cpu")


def get_autocast_gpu_dtype() -> dtypes.dtype:
    return amp.get_autocast_dtype("cuda")


def cpu_autocast(
    enabled: bool = True, dtype: dtypes.dtype = dtypes.bfloat16, cache_enabled: bool = True
) -> amp.autocast:
    return amp.autocast("cpu", dtype, enabled, cache_enabled)
