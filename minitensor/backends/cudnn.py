"""`allow_tf32`, at first True, lets float32 convolutions on a GPU round their inputs to TF32.

`benchmark`, `deterministic` and `enabled` may be set, and change nothing: a kernel is chosen by size, and always
repeats its bits.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from minitensor.backends.flags import precision_switch, tf32_switch

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "flags", "is_available", "version"]

allow_tf32: bool
benchmark, deterministic, enabled = False, True, True


def is_available() -> bool:
    """Always False: convolutions on a GPU are minitensor's own kernels."""
    return False


def version() -> None:
    """Always None, as in a PyTorch without cuDNN."""


@contextmanager
def flags(
    enabled: bool = False, benchmark: bool = False, deterministic: bool = False, allow_tf32: bool = True
) -> Iterator[None]:
    """Set all four switches for the length of a block."""
    module = sys.modules[__name__]
    wanted = {"allow_tf32": allow_tf32, "benchmark": benchmark, "deterministic": deterministic, "enabled": enabled}
    before = {name: getattr(module, name) for name in wanted}
    try:
        for name, value in wanted.items():
            setattr(module, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(module, name, value)


class _Convolution:
    __slots__ = ()
    fp32_precision = precision_switch("convolution")


conv = _Convolution()


class _Switches(ModuleType):
    allow_tf32 = tf32_switch("convolution")
    fp32_precision = precision_switch("convolution")


sys.modules[__name__].__class__ = _Switches
