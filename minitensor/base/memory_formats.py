"""PyTorch's `memory_format` arguments. Convolution chooses its own order, so `channels_last` is only a hint."""

import enum

from minitensor.base import naming
from minitensor.base.spec import Spec
from minitensor_kernels import layout


class memory_format(enum.Enum):
    """How a result is to lie in memory. The two kinds of `channels_last` are accepted, and change no stride."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()

    def __repr__(self) -> str:
        return naming.qualified(self.name)

    __str__ = __repr__


Format = memory_format | None  # for signatures, in which the argument's name hides the class
contiguous_format, preserve_format, channels_last, channels_last_3d = memory_format
legacy_contiguous_format = contiguous_format

_DIMENSIONS = {channels_last: 4, channels_last_3d: 5}


def wants_row_major(op: str, given: Format, ndim: int | None = None) -> bool:
    if given is not None and not isinstance(given, memory_format):
        raise TypeError(f"{op}: memory_format must be one such as minitensor.contiguous_format, not {given!r}")
    if given in _DIMENSIONS and ndim not in (None, _DIMENSIONS[given]):
        raise RuntimeError(f"{op}: {given.name} needs a tensor of {_DIMENSIONS[given]} dimensions, not {ndim}")
    return given is contiguous_format


def lies_as(spec: Spec, given: Format) -> bool:
    wants_row_major("is_contiguous", given)
    if given in _DIMENSIONS:
        order = 0, *range(2, spec.ndim), 1
        return spec.ndim == _DIMENSIONS[given] and layout.is_dense(spec.shape, spec.strides, order)
    return spec.is_contiguous
