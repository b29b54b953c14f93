"""`allow_tf32`, at first True, lets float32 convolutions on a GPU round their inputs to TF32.

`benchmark`, `deterministic` and `enabled` may be set, and change nothing: a kernel is chosen by size, and always
repeats its bits.
"""

import sys
from types import ModuleType

from minitensor.backends.flags import tf32_switch

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "is_available"]

allow_tf32: bool
benchmark, deterministic, enabled = False, True, True


def is_available() -> bool:
    """Always False: convolutions on a GPU are minitensor's own kernels."""
    return False


class _Switches(ModuleType):
    allow_tf32 = tf32_switch("convolution")


sys.modules[__name__].__class__ = _Switches
