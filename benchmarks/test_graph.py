"""nn.Graph beside our own eager mode, and the time that it takes to get ready."""

import os
import statistics

import pytest

from benchmarks.sides import Side
from benchmarks.targets import at_least, at_most


def race_steps(race, weights_file, batch, budget, rounds, steps=1):
    """The seconds and the peak allocated bytes of eager mode, of a Graph, and of one with a share of eager's peak."""
    with Side("minitensor") as eager, Side("minitensor") as graph, Side("minitensor") as small:
        eager.set_up("training_step", batch, weights_file)
        first, peak = eager.step(2)[1], eager.counters()["allocated"]
        graph.set_up("graph_step", batch, weights_file)
        sides = [eager, graph]
        if budget:
            small.set_up("graph_step", batch, weights_file, "cpu", False, int(budget * peak))
            sides.append(small)
        losses = [first, *(side.step(2)[1] for side in sides[1:])]
        assert losses[1:] == [losses[1]] * (len(sides) - 1) and losses[0] == pytest.approx(losses[1], rel=1e-3)
        seconds = race(sides, rounds=rounds, steps=steps)
        return seconds, [peak, *(side.counters()["allocated"] for side in sides[1:])]


@pytest.mark.parametrize(("batch", "target"), [(1, 1.15), (16, 1.08)])
def test_step(batch, target, weights_file, race, report):
    (eager, graph), peaks = race_steps(race, weights_file, batch, None, rounds=11, steps=5 if batch == 1 else 1)
    share = peaks[1] / peaks[0]
    report(
        "ResNet-50 training step in a Graph",
        {
            "Batch": batch,
            "Eager": f"{eager * 1e3:.0f} ms, {peaks[0] >> 20} MiB",
            "Graph": f"{graph * 1e3:.0f} ms, {peaks[1] >> 20} MiB",
            "Target": f"{target}x",
            "Speed": at_least(eager / graph, target),
            "Memory (0.85x at 16)": at_most(share, 0.85) if batch == 16 else f"{share:.2f}x",
        },
    )


def test_budget(weights_file, race, report):
    (eager, graph, small), peaks = race_steps(race, weights_file, 32, 0.5, rounds=9)
    assert peaks[2] <= peaks[0] / 2 + 512  # and the loss of the step before
    cells = (
        f"{seconds * 1e3:.0f} ms, {peak >> 20} MiB" for seconds, peak in zip((eager, graph, small), peaks, strict=True)
    )
    row = dict(zip(("Eager", "Graph", "Graph with the budget"), cells, strict=True))
    report(
        "A Graph at batch 32 in half of eager mode's peak",
        row | {"Cost (8%)": at_most(100 * (small / graph - 1), 8, "%")},
    )


def in_new_processes(*workload, count=3):
    """The least seconds of a step that each process takes once, and what that step returned."""
    results = []
    for _ in range(count):
        with Side("minitensor") as side:
            side.set_up("graph_start", *workload)
            (seconds,), result = side.step()
        results.append((seconds, result))
    return min(results, key=lambda pair: pair[0])


def test_compiling(report):
    (first, few), (second, many) = (in_new_processes(True, "compile", None, False, depth, count=2) for depth in (1, 11))
    report(
        "Tracing and compiling a training step, with a warm kernel cache",
        {
            f"ResNet-50, {few} ops (3 s)": at_most(first, 3, " s"),
            f"Eleven times its blocks, {many} ops": f"{second:.2f} s",
            "Time for each op, against ResNet-50's (1x)": at_most(second / many / (first / few), 1),
        },
    )


@pytest.mark.parametrize("trains", [False, True])
def test_runtime_state(trains, tmp_path, report):
    compiling, path = in_new_processes(trains, "compile")[0], str(tmp_path / "state")
    for with_eager in (False, True):
        saving = in_new_processes(trains, "save", path, with_eager, count=1)[0]
        loading, reading = in_new_processes(trains, "load", path)
        report(
            "ResNet-50's runtime state",
            {
                "Graph": "training" if trains else "inference",
                "with_eager": with_eager,
                "File": f"{os.path.getsize(path) / 2**20:.0f} MiB",
                "Saving": f"{saving:.2f} s",
                "Reading the file": f"{reading:.2f} s",
                "Loading": f"{loading - reading:.2f} s",
                "Compiling": f"{compiling:.2f} s",
                "Loading's speed (3x)": at_least(compiling / (loading - reading), 3),
            },
        )


@pytest.mark.parametrize("trains", [False, True])
def test_guards(trains, pytestconfig, report):
    """All of their time, as a share of the rest of the step, with caches as cold as the step before left them."""
    with Side("minitensor") as side:
        side.set_up("guarded_step", trains, pytestconfig.getoption("--device"))
        rounds = [side.step(3) for _ in range(11)]
    step, guards = statistics.median(x[-1] for x, _ in rounds), statistics.median(x for _, x in rounds)
    report(
        "Guards in a ResNet-50 Graph's step at batch 1",
        {
            "Graph": "training" if trains else "inference",
            "Step": f"{step * 1e3:.1f} ms",
            "Guards": f"{guards * 1e6:.0f} us",
            "Cost (2%)": at_most(100 * guards / (step - guards), 2, "%"),
        },
    )
