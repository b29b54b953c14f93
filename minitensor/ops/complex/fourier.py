"""The functions of `minitensor.fft`. Each is one `DFT` for each of its dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Unpack

from minitensor.base import dtypes
from minitensor.base.spec import dimension, dimensions, integer, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.complex.dft import DFT, RealSide
from minitensor.ops.complex.pairs import result_from, view_as_real
from minitensor.ops.selection.rearranging import roll
from minitensor.ops.tensor.creation import Options, arange, finished, requested_spec

# Between complex sequences, from a real one to half of its spectrum, or from such a half to the real one.
Kind = Literal["complex", "from_real", "to_real"]
Sizes = Sequence[int] | None


def _scale(op: str, norm: str | None, n: int, inverse: bool) -> float:
    if norm not in (None, "backward", "forward", "ortho"):
        raise RuntimeError(f"{op}: norm must be 'backward', 'forward' or 'ortho', not {norm!r}")
    return 1 / math.sqrt(n) if norm == "ortho" else 1 / n if inverse != (norm == "forward") else 1.0


def _along(op: str, x: Tensor, dim: int, n: int, norm: str | None, kind: Kind, inverse: bool) -> Tensor:
    if n < 1:
        raise RuntimeError(f"{op}: a transform needs at least one point, not {n}")
    half = n // 2 + 1
    if x.shape[dim] > (used := half if kind == "to_real" else n):
        x = x.narrow(dim, 0, used)
    if kind == "to_real":
        x = x.to(x.dtype.to_complex())
    real: RealSide = "output" if kind == "to_real" else None if x.dtype.is_complex else "input"
    attrs = dim, n, half if kind == "from_real" else n, real, kind == "to_real", inverse, _scale(op, norm, n, inverse)
    result: Tensor = apply(DFT, (x if real == "input" else view_as_real(x),), attrs)
    return result if real == "output" else result_from(result)


def _transform(op: str, x: Tensor, sizes: Any, dims: Any, norm: str | None, kind: Kind, inverse: bool) -> Tensor:
    spec = require_tensor(op, x)
    if kind == "from_real" and spec.dtype.is_complex:
        raise RuntimeError(f"{op}: needs a real tensor, not {spec.dtype.name}")
    x = x if spec.dtype.is_floating_point or spec.dtype.is_complex else x.to(dtypes.default)
    sizes = None if sizes is None else integers(op, "the sizes", sizes)
    if dims is None:
        dims = range(-len(spec.shape if sizes is None else sizes), 0)
    if (dims := dimensions(op, dims, spec.ndim)) and not spec.ndim:
        raise IndexError(f"{op}: a 0-dim tensor has no dimension to transform")
    if sizes is not None and len(sizes) != len(dims):
        raise RuntimeError(f"{op}: got the sizes {list(sizes)} for the dimensions {list(dims)}")
    if not dims:
        if kind != "complex":
            raise RuntimeError(f"{op}: needs at least one dimension to transform")
        return x.to(x.dtype.to_complex(), copy=True)
    usual = [spec.shape[dim] for dim in dims]
    usual[-1] = 2 * (usual[-1] - 1) if kind == "to_real" else usual[-1]
    lengths = [n if given == -1 else given for n, given in zip(usual, sizes or usual, strict=True)]
    steps = list(zip(dims, lengths, strict=True))  # the last one has the real side, if there is any
    for dim, n in steps if kind == "to_real" else reversed(steps):
        x = _along(op, x, dim, n, norm, kind if dim == dims[-1] else "complex", inverse)
    return x


def _family(name: str, kind: Kind, inverse: bool, doc: str) -> tuple[Callable[..., Tensor], ...]:
    """A transform along one dimension, along two, and along any number."""

    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        if n is not None and integer(name, "n", n) < 1:
            raise RuntimeError(f"{name}: a transform needs at least one point, not {n}")
        return _transform(name, input, n, integer(name, "dim", dim), norm, kind, inverse)

    def two(input: Tensor, s: Sizes = None, dim: Sequence[int] = (-2, -1), norm: str | None = None) -> Tensor:
        return _transform(f"{name}2", input, s, dim, norm, kind, inverse)

    def many(input: Tensor, s: Sizes = None, dim: Sizes = None, norm: str | None = None) -> Tensor:
        return _transform(f"{name}n", input, s, dim, norm, kind, inverse)

    docs = doc, f"`{name}` over two dimensions.", f"`{name}` over `dim`, or else the last `len(s)` dimensions, or all."
    for function, suffix, text in zip((one, two, many), ("", "2", "n"), docs, strict=True):
        function.__name__ = function.__qualname__ = name + suffix
        function.__doc__ = text
    return takes_out(one), takes_out(two), takes_out(many)


fft, fft2, fftn = _family("fft", "complex", False, "The Fourier transform of `n` points, cut or padded with zeros.")
ifft, ifft2, ifftn = _family("ifft", "complex", True, "The inverse of `fft`.")
rfft, rfft2, rfftn = _family("rfft", "from_real", False, "The `n // 2 + 1` terms that fix a real signal's `fft`.")
irfft, irfft2, irfftn = _family("irfft", "to_real", True, "The inverse of `rfft`. An odd length needs `n`.")
hfft, hfft2, hfftn = _family("hfft", "to_real", False, "The real `fft` of a Hermitian signal, from its first half.")
ihfft, ihfft2, ihfftn = _family("ihfft", "from_real", True, "The inverse of `hfft`.")


def _frequencies(op: str, n: int, count: int, d: float, options: Options) -> Tensor:
    spec = requested_spec(op, count, dtypes.default, options)
    if not spec.dtype.is_differentiable:
        raise RuntimeError(f"{op}: needs a floating-point or complex dtype, not {spec.dtype.name}")
    cycles = arange(count, dtype=dtypes.float64, device=spec.device)
    if op == "fftfreq":
        cycles = cycles.where(cycles < (n + 1) // 2, cycles - n)
    return finished(op, (cycles / (n * d)).to(spec.dtype), options)


@takes_out
def fftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequency of each term of `fft`, for `n` samples that lie `d` apart."""
    return _frequencies("fftfreq", n, integer("fftfreq", "n", n), d, options)


@takes_out
def rfftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequency of each term of `rfft`, for `n` samples that lie `d` apart."""
    return _frequencies("rfftfreq", n, integer("rfftfreq", "n", n) // 2 + 1 if n >= 0 else n, d, options)


def _shifted(op: str, x: Tensor, dim: int | Sizes, sign: int) -> Tensor:
    ndim = require_tensor(op, x).ndim
    dims = range(ndim) if dim is None else [dimension(op, each, ndim) for each in integers(op, "dim", dim)]
    return roll(x, [sign * (x.shape[each] // 2) for each in dims], dims) if dims and ndim else x.clone()


def fftshift(input: Tensor, dim: int | Sizes = None) -> Tensor:
    """Put a spectrum in order of frequency, with zero in the middle: along `dim`, or along every dimension."""
    return _shifted("fftshift", input, dim, 1)


def ifftshift(input: Tensor, dim: int | Sizes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", input, dim, -1)
