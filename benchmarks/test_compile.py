"""Training under `compile`, as unmodified PyTorch programs: against PyTorch at its best, and against our eager mode."""

import statistics
from collections import defaultdict
from contextlib import ExitStack

import pytest

from benchmarks.sides import Side
from benchmarks.table import paired_ratio
from benchmarks.targets import at_least

pytest.importorskip("transformers")

NAMES = ["EfficientNet-B0", "ConvNeXt-T", "ViT-S", "Llama"]
TITLE, FIRST_TITLE = "Training under compile", "The first compiled step, with warm kernels"
ALIASED = ["-m", "minitensor", "-m", "benchmarks.sides", "minitensor"]


@pytest.fixture(scope="module")
def ratios():
    return defaultdict(list)


@pytest.fixture
def start(tmp_path):
    """start(side, network, compiles) gives a new process that has built the network, and its first step's seconds."""
    with ExitStack() as stack:

        def run(kind, name, compiles):
            side = Side(kind, command=ALIASED if kind == "minitensor" else None, USE_HUB_KERNELS="NO")
            stack.enter_context(side).set_up("networks.network", name, True, str(tmp_path / "w.safetensors"), compiles)
            return side, side.step()[0][0]

        yield run


def rounds_of(race, sides, config):
    for side in sides:
        side.step(2)
    return [f"{seconds * 1e3:,.1f} ms" for seconds in race(sides, 3 if config.getoption("quick") else 7)]


@pytest.mark.parametrize("name", NAMES)
def test_against_eager_mode(name, start, ratios, race, pytestconfig, report):
    ours, eager = rounds_of(race, [start("minitensor", name, compiles)[0] for compiles in (True, False)], pytestconfig)
    ratio, spread = paired_ratio(*reversed(race.rounds))
    ratios["eager mode"].append(ratio)
    row = {"Network": name, "Against": "eager mode", "minitensor": ours, "The other": eager}
    report(TITLE, row | {"Speed": f"{ratio:.2f}x", "Spread": f"{spread:.2f}"})


@pytest.mark.parametrize("name", NAMES)
def test_against_pytorch(name, start, ratios, race, pytestconfig, report):
    """Each compiling side first fills its disk cache, in a process that then lies idle."""
    for kind in "minitensor", "compiled":
        start(kind, name, True)
    (ours, our_first), (compiled, their_first) = (start(kind, name, True) for kind in ("minitensor", "compiled"))
    sides = ours, compiled, start("tuned", name, False)[0]
    assert [side.result for side in sides] == pytest.approx([sides[0].result] * len(sides), rel=1e-3)
    times = rounds_of(race, sides, pytestconfig)
    (ratio, spread), best = min((paired_ratio(race.rounds[at], race.rounds[0]), at) for at in (1, 2))
    ratios["PyTorch"].append(ratio)
    row = {"Network": name, "Against": f"{sides[best].name} PyTorch", "minitensor": times[0], "The other": times[best]}
    report(TITLE, row | {"Speed": at_least(ratio, 1.1), "Spread": f"{spread:.2f}"})
    first = {"Network": name, "minitensor": f"{our_first:.2f} s", "PyTorch": f"{their_first:.2f} s"}
    report(FIRST_TITLE, first | {"Sooner": at_least(their_first / our_first, 10)})


@pytest.mark.parametrize(("other", "target"), [("eager mode", 1.1), ("PyTorch", 1.5)])
def test_mean(other, target, ratios, report):
    if not ratios[other]:
        pytest.skip("no network was raced")
    row = {"Network": f"Geometric mean of {len(ratios[other])}", "Against": other}
    report(TITLE, row | {"Speed": at_least(statistics.geometric_mean(ratios[other]), target)})
