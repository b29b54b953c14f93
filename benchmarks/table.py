"""The speed table: a row for each piece of work, against the fastest form of PyTorch. It is saved, and plotted."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.targets import at_least
from minitensor.utils.figures import drawing

TITLE = "Speed against PyTorch"


def paired_ratio(rounds, base_rounds):
    """The median of the rounds' own ratios, and half the distance between their quartiles."""
    ratios = [seconds / base for seconds, base in zip(rounds, base_rounds, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return middle, (high - low) / 2


def against_baseline(rounds, baseline_rounds):
    ratio, spread = paired_ratio(baseline_rounds, rounds)
    return {"Speed against the baseline": f"{ratio:.2f}x, spread {spread:.2f}"}


@dataclass
class Result:
    rounds: list[float]  # the seconds of a step in each
    memory: int | None  # at its peak

    @property
    def seconds(self):
        return statistics.median(self.rounds)

    def __str__(self):
        return f"{self.seconds * 1e3:.{int(self.seconds < 0.1)}f} ms"


@dataclass
class Row:
    work: str
    target: float
    ours: Result
    peers: dict[str, Result]
    share_of_peak: float | None

    @property
    def best(self):
        """The name of the fastest peer."""
        return min(self.peers, key=lambda name: self.peers[name].seconds)

    @property
    def ratio(self):
        return self.peers[self.best].seconds / self.ours.seconds

    @property
    def spread(self):
        return paired_ratio(self.peers[self.best].rounds, self.ours.rounds)[1]

    def cells(self, saved):
        memories = [result.memory for result in (self.ours, self.peers[self.best])]
        return {
            "Work": self.work,
            "minitensor": self.ours,
            **{name.capitalize(): self.peers.get(name, "") for name in ("tuned", "compiled", "default")},
            "Target": f"{self.target}x",
            "Ratio": at_least(self.ratio, self.target),
            "Spread": f"{self.spread:.2f}",
            "MiB, ours / theirs": " / ".join(str(size >> 20) for size in memories) if all(memories) else "",
            "Of peak": f"{self.share_of_peak:.0%}" if self.share_of_peak else "",
            "Saved ratio": f"{saved[self.work]:.2f}x" if self.work in saved else "",
        }


def saved_ratios(path):
    return {row["work"]: row["ratio"] for row in json.loads(Path(path).read_text())["rows"]} if path else {}


def save(path, machine, rows):
    """The ratios as JSON, with a plot beside it."""
    path.parent.mkdir(exist_ok=True)
    records = ",\n".join(json.dumps({"work": row.work, "ratio": round(row.ratio, 3)}) for row in rows)
    path.write_text(f'{{"machine": {json.dumps(machine)}, "rows": [\n{records}\n]}}\n')
    with drawing(path.with_suffix(".png"), (8, 1 + len(rows) / 4)) as figure:
        axes, names = figure.subplots(), [row.work for row in rows]
        colours = ["#4c72b0" if row.ratio >= row.target else "#c44e52" for row in rows]
        axes.barh(names, [row.ratio for row in rows], xerr=[row.spread for row in rows], color=colours)
        axes.plot([row.target for row in rows], names, "|", color="#e5b85c", markersize=13, mew=2.5, label="target")
        axes.axvline(1, color="black", linewidth=1)
        peer = "PyTorch at its best" if any("compiled" in row.peers for row in rows) else "tuned PyTorch"
        axes.set(xlabel=f"times as fast as {peer}", ylim=(len(rows) - 0.4, -0.6))
        axes.legend(loc="lower right")
