"""Races between the sides, and the tables that report them. A missed target is marked; unequal work is an error."""

import statistics
from collections import defaultdict
from pathlib import Path

import pytest
from safetensors.numpy import save_file

import minitensor as flow
from benchmarks.sides import Side
from benchmarks.tables import table_lines
from minitensor.vision import models

_tables = defaultdict(list)


class _Stopwatch:
    """Shows pytest-benchmark the time that our process measured, without the pipe and the pauses around it."""

    now = 0.0

    def __call__(self):
        return self.now


_stopwatch = _Stopwatch()


def _checkout(path):
    if not Path(path, "benchmarks", "sides.py").is_file():
        raise pytest.UsageError(f"--baseline: {path} is not a checkout of minitensor")
    return Path(path).resolve()


def pytest_addoption(parser):
    documented = Path(__file__).with_name("speed.json")
    parser.addoption("--quick", action="store_true", help="fewer rows, rounds and peers in the speed table")
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="for the speed table")
    parser.addoption("--against", default=documented, metavar="FILE", help="a saved speed table to show beside it")
    parser.addoption("--baseline", type=_checkout, help="another checkout, to race in the speed table and small ops")


def pytest_collection_modifyitems(items):
    for item in items:
        if "race" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=_stopwatch))


@pytest.fixture
def race(benchmark):
    """race(sides, rounds, steps) runs the sides in turn, ours first, and gives each one's seconds for a step.

    Afterwards, `race.rounds` has each one's seconds in every round.
    """

    def run(sides, rounds, steps=1, summary=statistics.median):
        run.rounds = times = [[] for _ in sides]

        def one_round():
            for side, seconds in zip(sides, times, strict=True):
                seconds.append(summary(side.step(steps)[0]))
            _stopwatch.now += times[0][-1]

        benchmark.pedantic(one_round, rounds=rounds)
        return [summary(seconds) for seconds in times]

    return run


@pytest.fixture(scope="module")
def rivals():
    """minitensor and tuned PyTorch, for many short races."""
    with Side("minitensor") as ours, Side("tuned") as theirs:
        yield ours, theirs


@pytest.fixture(scope="session")
def weights_file(tmp_path_factory):
    """The ResNet-50 that every side starts from. Its residual branches are weak, so that losses can be compared:
    at full strength, rounding alone moves PyTorch's third loss by a tenth of its fall."""
    path = str(tmp_path_factory.mktemp("weights") / "resnet50.safetensors")
    flow.manual_seed(0)
    weights = {name: tensor.numpy() for name, tensor in models.resnet50().state_dict().items()}
    save_file({name: array / 10 if name.endswith("bn3.weight") else array for name, array in weights.items()}, path)
    return path


@pytest.fixture
def report(capsys):
    def add_row(title, row):
        _tables[title].append(row)
        with capsys.disabled():  # a whole run is long, so show each row as it comes
            print("\n" + " | ".join(map(str, row.values())), flush=True)

    return add_row


def pytest_terminal_summary(terminalreporter):
    for title, rows in _tables.items():
        terminalreporter.section(title)
        for line in table_lines(rows):
            terminalreporter.line(line)
