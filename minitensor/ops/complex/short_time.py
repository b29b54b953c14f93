"""The short-time Fourier transform, and its inverse."""

import warnings

from minitensor.base.notices import warn_once
from minitensor.base.spec import integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.guards import guard
from minitensor.ops.complex.fourier import fft, ifft, irfft, rfft
from minitensor.ops.complex.pairs import view_as_real
from minitensor.ops.nn.padding import pad
from minitensor.ops.tensor.creation import arange

CHECK_COVERED = guard(
    "check_covered",
    lambda x: (x >= 1e-11) | x.ne(x),
    RuntimeError,
    "the squares of the overlapping windows must add up to more than 0 at every sample",
)


def _framing(
    op: str, x: Tensor, n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None
) -> tuple[int, int, Tensor]:
    """The hop, the window's length, and the window in the middle of `n_fft` samples."""
    n_fft = integer(op, "n_fft", n_fft)
    hop = n_fft // 4 if hop_length is None else integer(op, "hop_length", hop_length)
    width = n_fft if win_length is None else integer(op, "win_length", win_length)
    if not (hop > 0 and 0 < width <= n_fft):
        raise RuntimeError(f"{op}: expected 0 < hop_length and 0 < win_length <= n_fft, got {hop}, {width} and {n_fft}")
    if window is None:
        warn_once(f"{op}: no window was given, so a rectangular one is used, which leaks; pass one such as hann_window")
        window = x.new_ones(width, dtype=x.dtype.to_real())
    elif require_tensor(op, window, "window").shape != (width,):
        raise RuntimeError(f"{op}: expected a window of shape [{width}], got {list(window.shape)}")
    margin = n_fft - width
    return hop, width, pad(window, (margin // 2, margin - margin // 2)) if margin else window


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The spectra of overlapping frames of a signal, or of a batch of signals, as [..., frequencies, frames]."""
    spec = require_tensor("stft", input)
    if spec.ndim not in (1, 2) or not spec.dtype.is_differentiable:
        raise RuntimeError(f"stft: expected floating-point or complex samples of shape [L] or [N, L], got {spec}")
    hop, width, window = _framing("stft", input, n_fft, hop_length, win_length, window)
    is_complex = spec.dtype.is_complex or window.dtype.is_complex
    if return_complex is None and not is_complex:
        raise RuntimeError("stft: a real input needs return_complex; pass return_complex=True")
    if onesided and is_complex:
        raise RuntimeError("stft: the spectrum of a complex input or window cannot be onesided")
    if center and align_to_window is not None:
        raise RuntimeError("stft: align_to_window can be given only with center=False")
    if center:
        input = pad(input, (n_fft // 2,) * 2, pad_mode)
    if input.shape[-1] < n_fft:
        raise RuntimeError(f"stft: a frame of {n_fft} samples does not fit in a signal of {input.shape[-1]}")
    if align_to_window:
        input = pad(input, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    transform = fft if is_complex or not (onesided or onesided is None) else rfft
    spectra = transform(input.unfold(-1, n_fft, hop) * window, norm="ortho" if normalized else None).mT
    return spectra if return_complex or return_complex is None else view_as_real(spectra)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is nearest to these spectra, cut or padded with zeros to `length`."""
    spec = require_tensor("istft", input)
    if spec.ndim not in (2, 3) or not spec.dtype.is_complex or not spec.numel:
        raise RuntimeError(f"istft: expected complex spectra of shape [F, T] or [N, F, T], none 0, got {spec}")
    hop, width, window = _framing("istft", input, n_fft, hop_length, win_length, window)
    bins, count = spec.shape[-2:]
    onesided = bins != n_fft if onesided is None else onesided
    if bins != (wanted := n_fft // 2 + 1 if onesided else n_fft):
        raise RuntimeError(f"istft: n_fft={n_fft} and onesided={onesided} need {wanted} frequencies, got {bins}")
    if hop > width:
        raise RuntimeError(f"istft: a hop of {hop} leaves gaps between windows of {width}")
    if onesided if return_complex else window.dtype.is_complex:
        raise RuntimeError("istft: a complex window needs return_complex, and that needs spectra that are not onesided")
    frames = (ifft if return_complex else irfft)(input.mT, n_fft, norm="ortho" if normalized else None) * window

    total = n_fft + hop * (count - 1)
    places = arange(total, device=spec.device).unfold(0, n_fft, hop).flatten()
    start = n_fft // 2 if center else 0
    end = total - start if length is None else start + integer("istft", "length", length)
    if end <= start:
        raise RuntimeError(f"istft: the signal would have {end - start} samples")

    def overlapped(parts: Tensor) -> Tensor:
        return parts.new_zeros(*parts.shape[:-2], total).index_add_(-1, places, parts.flatten(-2))[..., start:end]

    weights = overlapped((window * window).expand(count, n_fft))
    is_covered = apply(CHECK_COVERED, (weights.detach().abs(),), ("istft",)) != 0
    signal = overlapped(frames) / weights.where(is_covered, 1)  # a Graph would drop a check that nothing depends on
    if end > total:
        warnings.warn(f"istft: the frames end {end - total} samples before length, so zeros follow", stacklevel=2)
        signal = pad(signal, (0, end - total))
    return signal
