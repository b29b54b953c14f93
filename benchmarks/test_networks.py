"""Whole networks in eager mode, as unmodified PyTorch programs."""

import statistics

import pytest

from benchmarks.sides import Side
from benchmarks.table import paired_ratio
from benchmarks.targets import at_least

pytest.importorskip("transformers")

NAMES = [
    "EfficientNet-B0", "MobileNetV3", "ResNeXt-50", "RegNetY-800MF", "DenseNet-121", "ConvNeXt-T", "ViT-S", "Swin-T",
    "BERT", "GPT-2", "Llama", "T5", "Whisper", "U-Net", "LSTM", "MLP",
]  # fmt: skip
TITLE = "Networks in eager mode, against tuned PyTorch"
ROUND_SECONDS = 0.1


@pytest.fixture(scope="module")
def sides():
    aliased = ["-m", "minitensor", "-m", "benchmarks.sides", "minitensor"]
    with Side("minitensor", command=aliased) as ours, Side("tuned", USE_HUB_KERNELS="NO") as theirs:
        yield ours, theirs


@pytest.fixture(scope="module")
def ratios():
    return {"training": [], "inference": []}


@pytest.mark.parametrize("work", ["training", "inference"])
@pytest.mark.parametrize("name", NAMES)
def test_network(name, work, sides, ratios, tmp_path, pytestconfig, race, report):
    for side in sides:
        side.set_up("networks.network", name, work == "training", str(tmp_path / "weights.safetensors"))
        seconds, _ = side.step(2)
    assert sides[0].result == pytest.approx(sides[1].result, rel=1e-3)
    ours, theirs = race(sides, 3 if pytestconfig.getoption("quick") else 7, max(1, int(ROUND_SECONDS / seconds[1])))
    ratio, spread = paired_ratio(*reversed(race.rounds))
    ratios[work].append(ratio)
    times = {"minitensor": f"{ours * 1e3:,.2f} ms", "PyTorch": f"{theirs * 1e3:,.2f} ms"}
    report(TITLE, {"Network": name, "Work": work, **times, "Speed": at_least(ratio, 1.1), "Spread": f"{spread:.2f}"})


@pytest.mark.parametrize("work", ["training", "inference"])
def test_mean(work, ratios, report):
    if not ratios[work]:
        pytest.skip("no network was raced")
    mean = statistics.geometric_mean(ratios[work])
    report(TITLE, {"Network": f"Geometric mean of {len(ratios[work])}", "Work": work, "Speed": at_least(mean, 1.5)})
