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
TITLE, FIRST_TITLE = "Training under compile", "The first compiled step, with empty and with warm disk caches"
LENGTHS_TITLE = "A new length at every step, under compile and in eager mode"
ALIASED = ["-m", "minitensor", "-m", "benchmarks.sides", "minitensor"]


@pytest.fixture(scope="module")
def ratios():
    return defaultdict(list)


def side_for(kind, **environment):
    """Freezing does nothing for training, and would keep PyTorch from caching its traced backward."""
    command = ALIASED if kind == "minitensor" else None
    return Side(kind, command=command, USE_HUB_KERNELS="NO", TORCHINDUCTOR_FREEZING="0", **environment)


@pytest.mark.parametrize("name", NAMES)
def test_training(name, ratios, race, tmp_path, pytestconfig, report):
    caches = {"MINITENSOR_CACHE": str(tmp_path / "ours"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "theirs")}

    def first_step(side, compiles):
        side.set_up("networks.network", name, True, str(tmp_path / "weights.safetensors"), compiles)
        return side.step()[0][0]

    def cold_step(kind):
        with side_for(kind, **caches) as side:
            return first_step(side, True)

    cold = [cold_step(kind) for kind in ("minitensor", "compiled")]
    with ExitStack() as stack:
        sides = [stack.enter_context(side_for(kind, **caches)) for kind in ("minitensor", "compiled")]
        warm = [first_step(side, True) for side in sides]
        for kind in "tuned", "minitensor":
            sides.append(side := stack.enter_context(side_for(kind)))
            first_step(side, False)
        # Each of our sides draws its own weights, and PyTorch's have read those of the first.
        assert [side.result for side in sides[1:3]] == pytest.approx([sides[0].result] * 2, rel=1e-3)
        for side in sides:
            side.step(2)
        times = race(sides, 3 if pytestconfig.getoption("quick") else 7)

    ours, compiled, tuned, eager = race.rounds
    ratio, spread = min(paired_ratio(peer, ours) for peer in (compiled, tuned))
    ratios["PyTorch"].append(ratio)
    ratios["eager mode"].append(gain := paired_ratio(eager, ours)[0])
    headings = "minitensor", "Compiled PyTorch", "Tuned PyTorch", "Our eager mode"
    row = {"Network": name} | {heading: f"{x * 1e3:,.0f} ms" for heading, x in zip(headings, times, strict=True)}
    row |= {"Against PyTorch": at_least(ratio, 1.1), "Spread": f"{spread:.2f}", "Against eager mode": f"{gain:.2f}x"}
    report(TITLE, row)
    pairs = {"Empty, ours / theirs": cold, "Warm, ours / theirs": warm}
    row = {"Network": name} | {heading: "{:.1f} / {:.1f} s".format(*pair) for heading, pair in pairs.items()}
    report(FIRST_TITLE, row | {"Sooner when warm": at_least(warm[1] / warm[0], 10)})


def test_means(ratios, report):
    if not ratios:
        pytest.skip("no network was raced")
    row = {"Network": f"Geometric mean of {len(ratios['PyTorch'])}"}
    for other, target in ("PyTorch", 1.5), ("eager mode", 1.1):
        row[f"Against {other}"] = at_least(statistics.geometric_mean(ratios[other]), target)
    report(TITLE, row)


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
