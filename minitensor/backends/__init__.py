"""Switches for how a GPU computes, under PyTorch's names. Neither cuDNN nor cuBLAS is used.

`fp32_precision`, which is "tf32" or "ieee", sets both `allow_tf32` switches at once.
"""

import sys
from types import ModuleType

from minitensor.backends import cuda, cudnn, mps
from minitensor.backends.flags import precision_switch

__all__ = ["cuda", "cudnn", "mps"]

fp32_precision: str


class _Switches(ModuleType):
    fp32_precision = precision_switch("matmul", "convolution")


sys.modules[__name__].__class__ = _Switches
