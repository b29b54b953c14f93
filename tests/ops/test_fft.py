"""Fourier transforms against NumPy's. The op table runs them on CUDA, under a budget and in a Graph."""

import numpy as np
import pytest

import minitensor as flow
from minitensor_kernels.plan import Plan
from tests.support import assert_close, assert_same, bits, to_array

slow = pytest.mark.slow
ERROR = {"complex64": 4e-7, "complex128": 1.5e-15}  # of the whole result, relative


def noise(*shape, dtype="complex128"):
    real, imag = np.random.default_rng(0).standard_normal((2, *shape))
    return (real + 1j * imag if "complex" in dtype else real).astype(dtype)


def error_of(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(to_array(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("n", [1, 22, 840])
def test_each_radix_and_a_larger_prime(n):
    x = noise(2, n, dtype="complex64")
    assert error_of(flow.fft.fft(flow.tensor(x)), np.fft.fft(x.astype("complex128"))) < ERROR["complex64"]


@slow
@pytest.mark.parametrize("dtype", ERROR)
def test_every_short_length_and_some_long_ones(dtype):
    for n in [*range(1, 70), 400, 1009, 4096, 3**9, 65537, 2**18]:
        x = noise(2, n, dtype=dtype)
        assert error_of(flow.fft.fft(flow.tensor(x)), np.fft.fft(x.astype("complex128"))) < ERROR[dtype], n


@slow
@pytest.mark.parametrize("lines", [2, 37])
def test_real_signals_of_every_short_length(lines):
    for n in [*range(2, 34), 400, 4096]:
        x, z = noise(lines, n, dtype="float64"), noise(lines, n // 2 + 1)
        for name, given in ("rfft", x), ("ihfft", x), ("irfft", z), ("hfft", z):
            ours = getattr(flow.fft, name)(flow.tensor(given), n)
            assert error_of(ours, getattr(np.fft, name)(given, n)) < ERROR["complex128"], (name, n)


@slow
@pytest.mark.parametrize("n", [11, 420])
def test_on_cuda_whatever_tf32_allows(n, cuda, monkeypatch):
    monkeypatch.setattr(flow.backends.cuda.matmul, "allow_tf32", True)
    x = noise(2, n, dtype="complex64")
    assert error_of(flow.fft.fft(flow.tensor(x, device=cuda)), np.fft.fft(x.astype("complex128"))) < ERROR["complex64"]


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
@pytest.mark.parametrize(
    ("n", "dim", "norm"), [(None, -1, None), (3, 0, "ortho"), pytest.param(12, 1, "forward", marks=slow)]
)
def test_one_dimension(name, n, dim, norm):
    x = noise(4, 4, dtype="float64" if name in ("rfft", "ihfft") else "complex128")
    assert_close(
        getattr(flow.fft, name)(flow.tensor(x), n, dim, norm), getattr(np.fft, name)(x, n, dim, norm), 0, 1e-14
    )


@slow
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_several_dimensions(name):
    x = noise(3, 4, 5, dtype="float64" if name == "rfft" else "complex128")
    for suffix, *arguments in [("2",), ("n",), ("n", (6, 3), (2, 0), "ortho"), ("2", (-1, 7), (0, 1), "forward")]:
        ours, theirs = (getattr(library.fft, name + suffix) for library in (flow, np))
        assert_close(ours(flow.tensor(x), *arguments), theirs(x, *arguments), 0, 1e-13)


@slow
@pytest.mark.parametrize("name", ["fft", "ifft2", "rfft", "irfft", "hfft", "ihfft", "irfftn"])
@pytest.mark.parametrize("n", [3, 6, 11])
def test_gradients(name, n):
    x = flow.tensor(noise(2, 4, dtype="float64" if name in ("rfft", "ihfft") else "complex128"), requires_grad=True)
    sizes = (2, n) if name[-1] in "2n" else n
    assert flow.autograd.gradcheck(lambda x: getattr(flow.fft, name)(x, sizes), x)


@pytest.mark.parametrize("shape", [(40, 4, 1), (3, 4, 40), (7, 4, 5)])
def test_tiles_change_no_bit(shape, monkeypatch):
    x = flow.tensor(noise(*shape, dtype="complex64"))
    whole = flow.fft.fft(x, dim=1)
    monkeypatch.setattr(Plan, "tile_elements", 1)
    assert bits([flow.fft.fft(x[None], dim=2)[0]]) == bits([whole])  # a new shape is planned anew


def test_the_spectrum_of_a_real_signal_is_real_at_both_ends():
    """Or the angle of a negative term could be pi or -pi."""
    ends = flow.fft.rfft(flow.tensor(noise(2, 22, dtype="float32"))).imag[:, ::11]
    assert to_array(ends).tobytes() == bytes(16)


def test_autocast_widens_half_precision_and_leaves_float32_alone():
    x = flow.tensor(noise(2, 4, dtype="float32")).bfloat16()
    with flow.autocast("cpu"):
        found = [flow.fft.rfft(x), flow.fft.rfft(x.float())]
    assert bits(found) == bits([flow.fft.rfft(x.float())] * 2)


def test_integers_and_empty_batches():
    assert flow.fft.rfft(flow.arange(4)).tolist() == [6, -2 + 2j, -2]
    assert flow.fft.rfft(flow.ones(0, 4)).shape == (0, 3)


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies_and_shifts(n):
    for name in ("fftfreq", "rfftfreq"):
        assert_close(getattr(flow.fft, name)(n, 0.5), getattr(np.fft, name)(n, 0.5))
    x = np.arange(3 * n).reshape(3, n)
    for name in ("fftshift", "ifftshift"):
        for dim in (None, 1, (0,)):
            assert_same(getattr(flow.fft, name)(flow.tensor(x), dim), getattr(np.fft, name)(x, dim))


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett", pytest.param("kaiser", marks=slow)])
def test_windows(name):
    ours = getattr(flow, f"{name}_window")
    theirs = (lambda n: np.kaiser(n, 12)) if name == "kaiser" else getattr(np, name.replace("hann", "hanning"))
    for n in (0, 1, 2, 9):
        assert_close(ours(n, False), theirs(n))
        assert_close(ours(n), theirs(n + 1)[:-1] if n > 1 else np.ones(n))


@pytest.mark.slow
def test_threads_that_take_their_own_tiles_change_no_bit(threads):
    x, results = flow.randn(701, 600), []
    for count in 1, 2, 5:
        threads(count)
        results.append(flow.view_as_real(flow.fft.rfft(x)))
    assert [flow.equal(result, results[0]) for result in results[1:]] == [True, True]
    assert np.abs(flow.view_as_complex(results[0]).numpy() - np.fft.rfft(x.numpy())).max() < 1e-4
