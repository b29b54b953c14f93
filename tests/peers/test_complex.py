"""Complex numbers, spectra and their text against PyTorch."""

import io
import itertools
import re
from collections import Counter

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_close, to_array

torch = pytest.importorskip("torch")

# Their samples reach outside their tensors, give a dtype that NumPy lacks, or hold a function of PyTorch's.
UNCOMPARABLE = re.compile(r"as_strided.*|chalf|.*with_distance_loss")
REFUSAL = re.compile(r"\w+Error: \w+: .*complex")
LEAST_OPS = 230


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.slow
def test_each_op_gives_pytorchs_results_or_refuses_by_name():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    from tests.peers.known_differences import UNPREDICTABLE
    from tests.peers.samples import Unusable, counterpart, difference

    matches, wrong = Counter(), {}
    for entry in op_db:
        if (
            counterpart(entry)
            and entry.supports_dtype(torch.complex128, "cpu")
            and not UNCOMPARABLE.fullmatch(entry.name)
        ):
            torch.manual_seed(0)
            samples = list(entry.sample_inputs("cpu", torch.complex128, entry.supports_autograd, set_seed=False))
            for sample in samples[:: len(samples) // 12 + 1]:
                try:
                    found = difference(entry, sample, not UNPREDICTABLE.fullmatch(entry.name))
                except Unusable:
                    continue
                if found is None:
                    matches[entry.name] += 1
                elif not REFUSAL.match(found):
                    wrong[entry.name] = found
    print(f"\n{matches.total()} samples of {len(matches)} ops match")
    assert not wrong, "\n".join(f"{name}: {found}" for name, found in wrong.items())
    assert len(matches) >= LEAST_OPS


@pytest.mark.parametrize("n", [400, 1009, 4096])
def test_a_transform_in_float32_is_about_as_accurate(n):
    x = noise(16, n).astype("float32")
    exact = np.fft.rfft(x.astype("float64"))
    ours, theirs = (np.linalg.norm(f.fft.rfft(f.tensor(x)).numpy() - exact) for f in (flow, torch))
    assert ours < 1.5 * theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_mode": "constant", "normalized": True, "onesided": False},
        {"center": False, "align_to_window": True},
        {"center": False, "return_complex": False},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:stft with return_complex=False")
def test_short_time_spectra(options):
    def spectra(f):
        window = f.hann_window(12, dtype=f.float64)
        return f.stft(f.tensor(noise(2, 50)), 16, 5, 12, window, **{"return_complex": True} | options)

    assert_close(spectra(flow), spectra(torch).numpy(), 0, 1e-13)


def test_whispers_log_spectrogram():
    def features(f):
        audio = f.tensor(noise(16_000).astype("float32"))
        spectra = f.stft(audio, 400, 160, window=f.hann_window(400), return_complex=True)
        return (spectra[..., :-1].abs() ** 2).clamp(min=0.1).log10()

    assert_close(features(flow), features(torch).numpy(), 0, 1e-4)


def test_promotion():
    names = "bool", "int64", "float16", "float32", "float64", "complex32", "complex64", "complex128"
    operands = [*itertools.product(names, [(), (1,)]), 2.5, 1j]
    for pair in itertools.product(operands, repeat=2):
        ours, theirs = (
            f.result_type(*(f.empty(x[1], dtype=getattr(f, x[0])) if isinstance(x, tuple) else x for x in pair))
            for f in (flow, torch)
        )
        assert f"torch.{ours.name}" == str(theirs), pair


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
)
def test_limits_of_the_tiny_floats(name):
    ours, theirs = (f.finfo(getattr(f, name)) for f in (flow, torch))
    for field in ("bits", "eps", "max", "min", "tiny"):
        assert getattr(ours, field) == getattr(theirs, field), field


@pytest.mark.parametrize("name", ["complex64", "complex128", "uint16", "float8_e4m3fn"])
def test_pytorchs_files_load(name):
    data = torch.arange(32, dtype=torch.uint8)
    torch.save(data.view(getattr(torch, name)), stream := io.BytesIO())
    stream.seek(0)
    loaded = flow.load(stream)
    assert (loaded.dtype.name, to_array(loaded.view(flow.uint8)).tolist()) == (name, data.tolist())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": 2, "linewidth": 40},
        {"sci_mode": False},
        {"sci_mode": True},
        {"threshold": 5, "edgeitems": 1},
        {"profile": "short", "threshold": 5},
    ],
    ids=str,
)
def test_printed_text(options):
    real = [noise(5, 9), noise(9) * 10.0 ** np.arange(-4, 5), np.arange(12.0) ** 4, np.array([np.nan, 1.5, -np.inf])]
    arrays = [x.astype("float32") for x in real] + [(x - 1j * x[::-1]).astype("complex64") for x in real[:3]]
    texts = []
    for f in (flow, torch):
        try:
            f.set_printoptions(**options)
            texts.append([str(f.tensor(x)) for x in arrays])
        finally:
            f.set_printoptions(profile="default")
    assert texts[0] == texts[1]
