"""Races the cases, and reports the worst first."""

import json
import statistics
from typing import NamedTuple

from benchmarks.ops.cases import op_of
from benchmarks.targets import at_least, at_most
from minitensor.utils.figures import drawing

FLOOR, MEAN, SMALL_COST = 0.8, 1.5, 1.5


class Result(NamedTuple):
    name: str
    op: str
    size: str
    dtype: str
    layout: str
    direction: str
    ours: float
    theirs: float

    @property
    def speed(self):
        return self.theirs / self.ours

    @property
    def passes(self):
        return self.speed >= (1 / SMALL_COST if self.size == "small" else FLOOR)

    def cells(self):
        ratio = (
            at_most(1 / self.speed, SMALL_COST, "x its time") if self.size == "small" else at_least(self.speed, FLOOR)
        )
        return {
            "Op": self.name,
            "Inputs": f"{self.size}, {self.dtype}, {self.layout}",
            "Pass": self.direction,
            "minitensor": f"{self.ours * 1e6:,.1f} us",
            "PyTorch": f"{self.theirs * 1e6:,.1f} us",
            "Ratio": ratio,
        }


class NotRacedError(Exception):
    """PyTorch refuses every variant of a case, or minitensor refuses one that PyTorch takes."""


def race(ours, theirs, row, size, variants, rounds):
    """A result for each variant that PyTorch has: each side's best time in any round."""
    theirs.set_up("ops.timing.case", size, row.name, variants)
    first = theirs.step()[1]
    taken = {variant: seconds for variant, seconds in zip(variants, first, strict=True) if not isinstance(seconds, str)}
    if not taken:
        raise NotRacedError(f"{row.name}, {size}: PyTorch: {first[0]}")
    ours.set_up("ops.timing.case", size, row.name, list(taken))
    our_rounds, their_rounds = [ours.step()[1]], [first]
    if refusals := [seconds for seconds in our_rounds[0] if isinstance(seconds, str)]:
        raise NotRacedError(f"{row.name}, {size}: minitensor: {refusals[0]}")
    for _ in range(rounds - 1):
        their_rounds.append(theirs.step()[1])
        our_rounds.append(ours.step()[1])
    their_times = dict(zip(variants, zip(*their_rounds, strict=True), strict=True))
    return [
        Result(row.name, op_of(row), size, *variant, min(times), min(their_times[variant]))
        for variant, times in zip(taken, zip(*our_rounds, strict=True), strict=True)
    ]


def worst_of_each_op(results):
    """In order, from the worst of all."""
    worst = {}
    for result in sorted(results, key=lambda result: result.speed):
        worst.setdefault((result.op, result.size), result)
    return list(worst.values())


def summary(results):
    """A row for each kind of input and pass, and one for all of each size."""
    groups = {}
    for result in results:
        if result.size != "small" and result.dtype != "int64":
            groups.setdefault(f"{result.size}, {result.dtype}, {result.layout}, {result.direction}", []).append(result)
    for result in results:
        groups.setdefault(f"{result.size}, all", []).append(result)
    for label, group in groups.items():
        mean = statistics.geometric_mean(result.speed for result in group)
        yield {
            "Inputs": label,
            "Ops": len({result.op for result in group}),
            "Timings": len(group),
            "Geometric mean of speed": f"{mean:.2f}x" if label.startswith("small") else at_least(mean, MEAN),
            "Short of their target": sum(not result.passes for result in group),
        }


def save(path, results):
    """As JSON, with a plot beside it."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("[\n" + ",\n".join(json.dumps(result._asdict()) for result in results) + "\n]\n")
    lines = {}
    for result in results:
        label = f"{result.size}, {result.direction}" if result.size == "small" else f"{result.size}, {result.dtype}"
        if result.dtype != "int64":
            lines.setdefault(label, []).append(result.speed)
    with drawing(path.with_suffix(".png"), (8, 4.5)) as figure:
        axes = figure.subplots()
        for label, speeds in lines.items():
            shares = [100 * (place + 0.5) / len(speeds) for place in range(len(speeds))]
            axes.plot(shares, sorted(speeds), ".", markersize=3, label=f"{label} ({len(speeds):,})")
        axes.axhline(1, color="black", linewidth=1)
        axes.axhline(FLOOR, color="#c44e52", linewidth=1, linestyle=":", label="target for each large one")
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.set(
            xlabel="timings, from the worst to the best (%)", ylabel="times as fast as tuned PyTorch", xlim=(0, 100)
        )
        axes.legend(markerscale=3)
