"""A GPT under a budget below its weights, gradients and optimizer state: the time, the memory and the traffic."""

import contextlib

import pytest

from benchmarks import disk
from benchmarks.sides import Side
from benchmarks.table import paired_ratio
from benchmarks.targets import at_most

MIB = 1 << 20
GPT = {"layers": 12, "width": 768, "words": 8192, "batch": 8, "length": 256}
LARGE = {"layers": 40, "width": 2048, "words": 8192, "batch": 1, "length": 128}
BUDGET, LARGE_BUDGET = 350 * MIB, 2048 * MIB
DISK_SAMPLE = 2048 * MIB
WARM_STEPS, ROUNDS = 2, 7  # the first step makes the optimizer's state, so it is the second whose order repeats
FEW_LAYERS = 3
TITLE = "A budget for the whole model"


def weight_bytes(sizes):
    layers, width = sizes["layers"], sizes["width"]
    return 4 * (layers * (12 * width + 13) + sizes["words"] + sizes["length"] + 2) * width


@pytest.fixture(scope="module")
def disk_rates():
    return disk.measure(DISK_SAMPLE)


def started(stack, sizes, steps, **options):
    side = stack.enter_context(Side("minitensor"))
    side.set_up("whole_model_step", sizes | options)
    side.step(steps)
    return side


def fill_kernel_cache(sizes, **options):
    """So that the compiler's memory is not measured."""
    with contextlib.ExitStack() as stack:
        started(stack, sizes | {"layers": FEW_LAYERS}, WARM_STEPS, **options)


def each_step(side, before, steps):
    """What has been counted since `before`, for one step."""
    after = side.counters()
    return {name: (after[name] - before[name]) / steps for name in ("bytes_read", "bytes_written", "wait_seconds")}


def cells(side, budget, traffic, rates=None):
    peak, imports = side.memory()
    limit = budget + max(budget // 10, 64 * MIB)
    disk_seconds = rates and rates.seconds(traffic["bytes_read"], traffic["bytes_written"])
    return {
        "Budget": f"{budget // MIB} MiB",
        "Resident": f"{at_most((peak - imports) / MIB, limit / MIB, ' MiB')} ({limit // MIB})",
        "Read": f"{traffic['bytes_read'] / MIB:.0f} MiB",
        "Written": f"{traffic['bytes_written'] / MIB:.0f} MiB",
        "Wait": f"{traffic['wait_seconds']:.2f} s",
        "The disk alone": f"{disk_seconds:.2f} s: {rates}" if rates else "",
    }


@pytest.mark.parametrize(
    ("work", "options", "budget", "target"),
    [
        pytest.param("GPT, eager", {}, BUDGET, 1.35, id="eager"),
        pytest.param("GPT, Graph", {"in_graph": True}, BUDGET, 1.35, id="graph"),
        pytest.param("GPT, LoRA", {"rank": 8}, weight_bytes(GPT) // 2, 1.25, id="lora"),
    ],
)
def test_against_the_plain_step(work, options, budget, target, request, race, report):
    runs = {work: {"budget": budget}}
    if not options:
        runs[f"{work}, no page cache"] = {"budget": budget, "page_cache": False}
    rates = None if options else request.getfixturevalue("disk_rates")
    fill_kernel_cache(GPT, budget=budget, **options)
    with contextlib.ExitStack() as stack:
        plain, *sides = (started(stack, GPT, WARM_STEPS, **options, **run) for run in ({}, *runs.values()))
        counts = [side.counters() for side in sides]
        plain_seconds, *seconds = race([plain, *sides], ROUNDS)
        for name, side, before, time, times in zip(runs, sides, counts, seconds, race.rounds[1:], strict=True):
            assert side.result["losses"] == plain.result["losses"]
            assert not side.result["rewritten"], "frozen weights were written out twice"
            (ratio, spread), is_cached = paired_ratio(times, race.rounds[0]), name == work
            row = {"Work": name, "Step": f"{time:.2f} s", "Against": f"plain, {plain_seconds:.2f} s"}
            row["Ratio"] = f"{at_most(ratio, target)} ({target})" if is_cached else f"{ratio:.2f}x"
            row["Spread"] = f"{spread:.2f}"
            report(TITLE, row | cells(side, budget, each_step(side, before, ROUNDS), None if is_cached else rates))


def test_a_model_larger_than_memory(request, report):
    """Its arithmetic is timed on a few of its layers with no budget, and scaled up by the weights."""
    needed = 4 * weight_bytes(LARGE) * 5 // 4  # a value that is written again takes its new room first
    if (free := disk.free_bytes()) < needed:
        reason = f"the spill file needs {needed >> 30} GiB, and its disk has {free >> 30} GiB free"
        report(TITLE, {"Work": "2B parameters", "Step": f"skipped: {reason}"})
        pytest.skip(reason)
    rates, few = request.getfixturevalue("disk_rates"), LARGE | {"layers": FEW_LAYERS}
    with contextlib.ExitStack() as stack:
        arithmetic = min(started(stack, few, 1).step(2)[0]) * weight_bytes(LARGE) / weight_bytes(few)
    fill_kernel_cache(LARGE, budget=LARGE_BUDGET // 4)
    with contextlib.ExitStack() as stack:
        side = started(stack, LARGE, WARM_STEPS, budget=LARGE_BUDGET)
        before = side.counters()
        time, traffic = side.step()[0][0], each_step(side, before, 1)
        longer = max(arithmetic, rates.seconds(traffic["bytes_read"], traffic["bytes_written"]))
        losses = side.result["losses"]
        row = {"Work": f"{weight_bytes(LARGE) / 4e9:.1f}B parameters, loss {losses[0]:.2f} to {losses[-1]:.2f}"}
        row |= {"Step": f"{time:.1f} s", "Against": f"the longer of the disk and arithmetic, {arithmetic:.1f} s"}
        row["Ratio"] = f"{at_most(time / longer, 1.3)} (aim 1.3)"
        report(TITLE, row | cells(side, LARGE_BUDGET, traffic, rates))
    assert losses[-1] < losses[0]
