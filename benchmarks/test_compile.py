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
LENGTHS_TITLE = "A new length at every step, under compile and in eager mode"
ALIASED = ["-m", "minitensor", "-m", "benchmarks.sides", "minitensor"]


@pytest.fixture(scope="module")
def ratios():
    return defaultdict(list)


def side_for(kind):
    """Freezing does nothing for training, and would keep PyTorch from caching its traced backward."""
    command = ALIASED if kind == "minitensor" else None
    return Side(kind, command=command, USE_HUB_KERNELS="NO", TORCHINDUCTOR_FREEZING="0")


@pytest.fixture
def start(tmp_path):
    """start(side, network, compiles) gives a new process that has built the network, and its first step's seconds.

    With `warms`, another process has first taken that step, and so filled the disk caches.
    """
    with ExitStack() as stack:

        def first_step(side, name, compiles):
            side.set_up("networks.network", name, True, str(tmp_path / "w.safetensors"), compiles)
            return side.step()[0][0]

        def run(kind, name, compiles, warms=False):
            if warms:
                with side_for(kind) as earlier:
                    first_step(earlier, name, compiles)
            return (side := stack.enter_context(side_for(kind))), first_step(side, name, compiles)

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
    ours, our_first = start("minitensor", name, True, warms=True)
    compiled, their_first = start("compiled", name, True, warms=True)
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


@pytest.mark.parametrize(("work", "steps"), [("training", 4), ("decoding", 20)])
def test_changing_lengths(work, steps, race, report):
    """The first step, which is traced, is shown apart. The rest must not be slower by more than the spread."""
    with side_for("minitensor") as compiled, side_for("minitensor") as eager:
        for side, compiles in (compiled, True), (eager, False):
            side.set_up(f"lengths.{work}", compiles)
        first = [f"{side.step(2)[0][0]:.2f} s" for side in (compiled, eager)]
        times = [f"{seconds * 1e3:,.2f} ms" for seconds in race([compiled, eager], 21, steps, statistics.fmean)]
        assert compiled.result == pytest.approx(eager.result, rel=1e-3)
    ratio, spread = paired_ratio(*reversed(race.rounds))
    row = {"Work": work, "Compiled": times[0], "Eager": times[1], "Speed": at_least(ratio, 1 - spread)}
    report(LENGTHS_TITLE, row | {"Spread": f"{spread:.2f}", "First steps": " and ".join(first)})
