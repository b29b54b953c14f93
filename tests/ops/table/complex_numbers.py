"""Each row takes real tensors, makes complex ones of them, and gives back real ones. So every check applies."""

import numpy as np

from tests.ops.references import short_time_spectra
from tests.ops.table.row import NONZERO, Input, N, Refusal, Row, floating, ones

PART, SIGNAL = Input((N, 3), -2, 2), Input((N, 8), -1, 1)


def through_complex(name, call, reference, *inputs, **fields):
    """bfloat16 has no complex counterpart, so all but float64 is computed as float32."""

    def run(library, *tensors):
        y = call(library, *(x if x.dtype is library.float64 else x.float() for x in tensors))
        y = library.view_as_real(y) if y.is_complex() else y
        return y.to(tensors[0].dtype) if tensors[0].is_floating_point() else y

    def expected(*arrays):
        y = reference(*arrays)
        return np.stack([y.real, y.imag], -1) if np.iscomplexobj(y) else y

    return Row(name, run, expected, inputs, result=floating, **fields)


def of_complex(name, call, reference, real=PART, imag=PART, **fields):
    return through_complex(
        name, lambda f, x, y: call(f, f.complex(x, y)), lambda x, y: reference(x + 1j * y), real, imag, **fields
    )


def window_for(library, x):
    return library.hamming_window(4, dtype=x.dtype, device=x.device)


def spectra(library, x):
    return library.stft(x, 4, 2, window=window_for(library, x), return_complex=True)


ROWS = [
    of_complex("conj times", lambda f, z: z.conj() * (z + 2j), lambda z: z.conj() * (z + 2j), zero_dim=True),
    of_complex("div complex", lambda f, z: z / (z + 3), lambda z: z / (z + 3)),
    of_complex("exp complex", lambda f, z: z.exp(), np.exp),
    of_complex("abs complex", lambda f, z: z.abs(), abs, NONZERO._replace(shape=(N, 3)), zero_dim=True),
    of_complex("fft", lambda f, z: f.fft.fft(z, 4), lambda z: np.fft.fft(z, 4)),
    through_complex(
        "istft of stft",
        lambda f, x: f.istft(spectra(f, x), 4, 2, window=window_for(f, x)),
        lambda x: x,
        SIGNAL,
        empty=False,
    ),
    through_complex("stft", spectra, lambda x: short_time_spectra(x, np.hamming(5)[:-1], 2), SIGNAL),
]


def numbers(*shape):
    return ones(*shape, dtype="complex64")


REFUSALS = [
    Refusal(lambda f: f.view_as_real(ones(2)), RuntimeError, "view_as_real: .*float32"),
    Refusal(lambda f: f.view_as_complex(ones(2, 3)), RuntimeError, r"view_as_complex: .*\[2, 3\]"),
    Refusal(lambda f: f.view_as_complex(ones(2, 2).T), RuntimeError, r"view_as_complex: .*stride.*\[1, 2\]"),
    Refusal(lambda f: f.view_as_complex(ones(3)[1:]), RuntimeError, "view_as_complex: .*offset.*1"),
    Refusal(lambda f: f.view_as_complex(ones(2, dtype="int64")), RuntimeError, "view_as_complex: .*int64"),
    Refusal(lambda f: f.complex(ones(2), ones(2, dtype="float64")), RuntimeError, "complex: .*float32.*float64"),
    Refusal(lambda f: f.polar(ones(2), ones(3)), RuntimeError, r"polar: .*\[2\] and \[3\]"),
    Refusal(lambda f: ones(2).imag, RuntimeError, "imag: .*float32"),
    Refusal(lambda f: numbers(2) * numbers(3), RuntimeError, r"mul: shapes \[2\] and \[3\]"),
    Refusal(lambda f: numbers(2, 3) @ numbers(2, 3), RuntimeError, r"matmul: shapes \[2, 3\] and \[2, 3\]"),
    Refusal(lambda f: numbers(2) @ ones(2), RuntimeError, "matmul: .*complex64 and float32"),
    Refusal(lambda f: ones(2).add_(1j), RuntimeError, "add_: .*complex64.*float32"),
    Refusal(lambda f: ones(2).mul_(numbers(2)), RuntimeError, "mul_: .*complex64.*float32"),
    Refusal(lambda f: ones(2).fill_(1j), RuntimeError, "fill_: .*1j.*float32"),
    Refusal(lambda f: numbers(2) < 1, NotImplementedError, "lt: .*complex"),
    Refusal(lambda f: numbers(2).floor(), NotImplementedError, "floor: .*complex"),
    Refusal(lambda f: f.fft.rfft(numbers(2)), RuntimeError, "rfft: .*complex64"),
    Refusal(lambda f: f.fft.fft(ones(2), -1), RuntimeError, "fft: .*point.*-1"),
    Refusal(lambda f: f.fft.irfft(numbers(1)), RuntimeError, "irfft: .*point.*0"),
    Refusal(lambda f: f.fft.ifft(ones(2), norm="unit"), RuntimeError, "ifft: .*'unit'"),
    Refusal(lambda f: f.fft.fft(ones()), IndexError, "fft: .*0-dim"),
    Refusal(lambda f: f.fft.fft(ones(2).bfloat16()), RuntimeError, "fft: bfloat16"),
    Refusal(lambda f: f.fft.fftn(ones(2, 2), (2,), (0, 1)), RuntimeError, r"fftn: .*\[2\].*\[0, 1\]"),
    Refusal(lambda f: f.fft.fft2(ones(2, 2), dim=(1, -1)), RuntimeError, "fft2: .*twice"),
    Refusal(lambda f: f.stft(ones(8), 4, window=ones(4)), RuntimeError, "stft: .*return_complex"),
    Refusal(lambda f: f.stft(ones(8), 4, window=ones(3)), RuntimeError, r"stft: .*\[4\].*\[3\]"),
    Refusal(lambda f: f.stft(numbers(3), 4, 1, 4, ones(4), False), RuntimeError, "stft: .*4 samples.*3"),
    Refusal(lambda f: f.istft(numbers(2, 5), 4, window=ones(4)), RuntimeError, "istft: .*3 frequencies, got 2"),
    Refusal(lambda f: f.istft(numbers(3, 5), 4, window=ones(4) * 0), RuntimeError, "istft: .*windows.*got 0"),
    Refusal(lambda f: f.hann_window(4, dtype=f.int64), RuntimeError, "hann_window: .*int64"),
]
