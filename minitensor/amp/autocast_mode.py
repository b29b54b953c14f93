"""Turning autocast on and off, for one thread and one type of device."""

import warnings
from typing import Any, Self
from weakref import WeakKeyDictionary

from minitensor.amp.casting import Caster, Setting
from minitensor.base import dtypes, mode
from minitensor.base.decorating import Function, within
from minitensor.base.nesting import map_leaves
from minitensor.core.tensor import Tensor

_DEFAULTS = {"cpu": Setting(False, dtypes.bfloat16), "cuda": Setting(False, dtypes.float16)}
_DEFAULTS["meta"] = _DEFAULTS["cpu"]


def _open_block() -> Caster | None:
    caster = mode.current().autocast
    return caster if isinstance(caster, Caster) else None


def _setting(op: str, device_type: str) -> Setting:
    if not isinstance(device_type, str):
        raise ValueError(f"{op}: device_type must be a string such as 'cuda', not {device_type!r}")
    if device_type not in _DEFAULTS:
        raise RuntimeError(f"{op}: device_type must be 'cpu', 'cuda' or 'meta', not {device_type!r}")
    block = _open_block()
    return (block.settings if block else _DEFAULTS)[device_type]


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` takes this type of device."""
    return device_type in _DEFAULTS


def _cast(value: Any, device_type: str, dtype: dtypes.dtype) -> Any:
    """The floating-point tensors of that device in a nesting, but for float64, in `dtype`."""

    def cast(x: Any) -> Any:
        is_eligible = isinstance(x, Tensor) and x.device.type == device_type and x.is_floating_point()
        return x.to(dtype) if is_eligible and x.dtype is not dtypes.float64 else x

    return map_leaves(cast, value)


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether autocast is on for this type of device, on this thread."""
    return _setting("is_autocast_enabled", device_type).enabled


def get_autocast_dtype(device_type: str) -> dtypes.dtype:
    """The half precision that autocast uses, or would use, on this type of device."""
    return _setting("get_autocast_dtype", device_type).dtype


class autocast:
    """A context or a decorator in which convolutions and matrix products run in half precision, and losses in float32.

    `dtype` and `cache_enabled` default to those of the enclosing block, or else to float16 on "cuda", bfloat16 on
    "cpu", and True. With the cache, a weight is cast once until it changes or the outermost block ends. In-place ops
    and float64 tensors are left alone. Call `backward` outside the block: gradients follow their forward ops' dtypes.
    """

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        dtype = dtypes.checked("autocast", dtype, _setting("autocast", device_type).dtype)
        if enabled and dtype not in (dtypes.float16, dtypes.bfloat16):
            warnings.warn(f"autocast: disabled, since the dtype is {dtype.name}, not float16 or bfloat16", stacklevel=2)
            enabled = False
        if cache_enabled is None:
            cache_enabled = (block := _open_block()) is None or block.cache_enabled
        self._changes, self._cache_enabled = {device_type: Setting(bool(enabled), dtype)}, bool(cache_enabled)

    def __call__(self, function: Function) -> Function:
        return within(lambda: self, function)

    # All that changes is in the mode, so one object can be entered twice, or by two threads.
    def __enter__(self) -> Self:
        outer = _open_block()
        settings, cache = (outer.settings, outer.cache) if outer else (_DEFAULTS, WeakKeyDictionary())
        mode.change(autocast=Caster({**settings, **self._changes}, self._cache_enabled, cache, outer))
        return self

    def __exit__(self, *exception: object) -> None:
        if block := _open_block():  # a generator may end its block on a thread that never entered it
            mode.change(autocast=block.outer)
            if block.outer is None:
                block.cache.clear()
