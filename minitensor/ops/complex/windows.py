"""Windows for the frames of a signal. A periodic one is the symmetric one of one more point, without its last."""

import math
from collections.abc import Callable
from typing import Unpack

from minitensor.base import dtypes
from minitensor.base.spec import integer
from minitensor.core.tensor import Tensor
from minitensor.ops.math.bessel import i0e
from minitensor.ops.tensor.creation import Options, arange, finished, ones, requested_spec


def _window(op: str, length: int, periodic: bool, options: Options, height: Callable[[Tensor], Tensor]) -> Tensor:
    """`height` takes places from -1 to 1, in float64."""
    spec = requested_spec(op, integer(op, "window_length", length), dtypes.default, options)
    if not spec.dtype.is_floating_point:
        raise RuntimeError(f"{op}: needs a floating-point dtype, not {spec.dtype.name}")
    if length < 2:
        return ones(length, **options)
    span = length if periodic else length - 1
    places = arange(-span, 2 * length - span, 2, dtype=dtypes.float64, device=spec.device) / span
    return finished(op, height(places).to(spec.dtype), options)


def hann_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """One period of a raised cosine, from 0 to 1 and back."""
    return _window("hann_window", window_length, periodic, options, lambda x: 0.5 + 0.5 * (math.pi * x).cos())


def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Unpack[Options]
) -> Tensor:
    """One period of `alpha - beta * cos`."""
    return _window("hamming_window", window_length, periodic, options, lambda x: alpha + beta * (math.pi * x).cos())


def blackman_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """Blackman's sum of two cosines, which leaks less than Hann's and has a wider peak."""

    def height(x: Tensor) -> Tensor:
        return 0.42 + 0.5 * (math.pi * x).cos() + 0.08 * (math.tau * x).cos()

    return _window("blackman_window", window_length, periodic, options, height)


def bartlett_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """A triangle, from 0 to 1 and back."""
    return _window("bartlett_window", window_length, periodic, options, lambda x: 1 - x.abs())


def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[Options]) -> Tensor:
    """Kaiser's window of Bessel functions. A greater `beta` leaks less, and has a wider peak."""

    def height(x: Tensor) -> Tensor:
        rise, top = abs(beta) * (1 - x * x).sqrt(), x.new_full((), abs(beta))
        return i0e(rise) / i0e(top) * (rise - top).exp()

    return _window("kaiser_window", window_length, periodic, options, height)
