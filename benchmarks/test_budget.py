"""What memory costs in time: ResNet-50 at batch 32 under budgets or checkpointed, and a GPT at twice its batch."""

import contextlib
from pathlib import Path

import pytest

from benchmarks.sides import Side
from benchmarks.table import paired_ratio
from benchmarks.targets import at_least, at_most
from minitensor.utils.figures import drawing

BATCH = 32
PLOT = Path(__file__).parent.parent / "build" / "time-against-memory.png"
LIMITS = {1.1: 3, 1 / 2: 7, 1 / 3: 15}  # extra time in percent, by share of the plain peak
# In several races, each with its own plain run, since all of the processes at once would need 20 GiB.
RACES = {
    "targets": [("minitensor", share) for share in LIMITS],
    "others": [("minitensor", 0.7), ("minitensor", 0.4), ("minitensor", 0.28), ("minitensor", "checkpoint")],
    "PyTorch": [("tuned", None), ("tuned", "checkpoint")],
}


@pytest.fixture(scope="module")
def plain_peak(weights_file):
    """Finding it also fills the kernel cache, so that the compiler's memory is not measured."""
    with Side("minitensor") as side:
        side.set_up("training_step", BATCH, weights_file)
        side.step(2)
        peak = side.counters()["allocated"]
        side.set_up("training_step", BATCH, weights_file, "cpu", False, int(0.28 * peak))
        side.step(2)
    return peak


@pytest.fixture(scope="module")
def points():
    """By line, the resident MiB and the time as a share of our plain step's."""
    lines = {"minitensor, with a budget": [], "minitensor, checkpointed": [], "PyTorch, plain and checkpointed": []}
    yield lines
    PLOT.parent.mkdir(exist_ok=True)
    with drawing(PLOT, (7, 4)) as figure:
        axes = figure.subplots()
        for (label, line), style in zip(lines.items(), ("o-", "s", "^:"), strict=True):
            axes.plot(*zip(*sorted(line), strict=True), style, label=label)
        axes.set(xlabel="peak resident memory, less imports (MiB)", ylabel="step time / minitensor's plain step")
        axes.set(title=f"ResNet-50 training on the CPU, batch {BATCH}", xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()


@pytest.mark.parametrize("name", RACES)
def test_time_against_memory(name, plain_peak, weights_file, points, race, report):
    entries = [("minitensor", None), *RACES[name]]
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(Side(framework)) for framework, _ in entries]
        for side, (_, saving) in zip(sides, entries, strict=True):
            budget = int(saving * plain_peak) if isinstance(saving, float) else saving
            side.set_up("training_step", BATCH, weights_file, "cpu", False, budget)
            side.step()
        seconds = race(sides, rounds := 15 if name == "targets" else 5)
        losses = [side.step()[1] for side in sides]
        assert losses == (pytest.approx([losses[0]] * 3, rel=0.01) if name == "PyTorch" else [losses[0]] * len(sides))
        results = [(side.memory(), side.counters()) for side in sides]

    steps = rounds + 2
    for (framework, saving), time, times, result in zip(entries, seconds, race.rounds, results, strict=True):
        (peak, imports), counts = result
        # The machine drifts by more than a budget costs, so each step is compared with the plain one of its own round.
        ratio, spread = paired_ratio(times, race.rounds[0])
        is_ours, is_budget = framework == "minitensor", isinstance(saving, float)
        resident, extra = (peak - imports) >> 20, 100 * (ratio - 1)
        line = list(points)[2 if not is_ours else saving == "checkpoint"]
        if (framework, saving) == entries[0] and name != "targets":
            continue
        points[line].append((resident, ratio))
        report(
            f"ResNet-50 at batch {BATCH}: time against memory",
            {
                "Run": ("minitensor" if is_ours else "Tuned PyTorch")
                + (f", budget {saving:.2f}" if is_budget else ", checkpointed" if saving else ""),
                "Allocated": f"{counts['allocated'] >> 20} MiB" if is_ours else "",
                "Resident": f"{resident} MiB",
                "Step": f"{time * 1e3:.0f} ms",
                "Extra time": at_most(extra, LIMITS[saving], "%") if saving in LIMITS else f"{extra:.1f}%",
                "Spread": f"{spread:.1%}",
                "Estimate": f"{counts['extra_time']:.1%}" if is_budget else "",
                "Replays": counts["replays"] // steps if is_budget else "",
                "Spills": counts["spills"] // steps if is_budget else "",
            },
        )


def test_twice_the_batch_in_the_same_memory(race, report):
    with Side("minitensor") as plain, Side("minitensor") as small:
        plain.set_up("gpt_step", 12, 4, 512, 0.1)
        plain.step(2)
        budget = plain.counters()["allocated"]
        small.set_up("gpt_step", 12, 8, 512, 0.1, budget)
        small.step(2)
        (four, eight), counts = race([plain, small], rounds=2, steps=2, summary=min), small.counters()
    row = {"4 x 512, no budget": f"{2048 / four:.0f} tokens/s, {budget >> 20} MiB"}
    row |= {
        "8 x 512, that budget": f"{4096 / eight:.0f} tokens/s, {counts['peak'] >> 20} MiB",
        "Spills": counts["spills"],
    }
    report("GPT-2 training under a budget", row | {"Throughput (0.85x)": at_least(2 * four / eight, 0.85)})
