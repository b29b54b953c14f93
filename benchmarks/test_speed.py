"""The speed table. Every side takes the same steps, and their results are checked against each other."""

import contextlib
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minitensor as flow
from benchmarks import peak, table
from benchmarks.ranks import Ranks
from benchmarks.sides import HELD_TO_AVX2, Side
from benchmarks.targets import at_most
from minitensor_kernels.cpu import target

BATCHES, QUICK_BATCHES = (1, 2, 4, 8, 16), (1, 8)
GPT = 6, 4, 256, 0  # layers, batch, length, dropout
# What direct algorithms would do, so a share of the peak can pass 100%.
INFERENCE_FLOPS, TRAINING_FLOPS = 8.18e9, 24.3e9  # for each image
GPT_FLOPS = 6 * 4 * 256 * (6 * (12 * 768 + 256) * 768 + 768 * 50257)
_SECONDS_IN_A_TURN = 0.4  # short steps are taken several at a time
_BESIDE_TENSORS = 350 << 20  # the interpreter, LLVM, and what is left of loading the weights


class Table:
    def __init__(self, config):
        self.device, self.is_quick, self.rows = config.getoption("device"), config.getoption("quick"), []
        self.peers = ("tuned",) if self.is_quick else ("tuned", "compiled", "default")
        self.saved = table.saved_ratios(config.getoption("against")) if self.device == "cpu" else {}
        self.peak = peak.of_processor() if self.device == "cpu" else peak.of_gpu()
        name = flow.cuda.get_device_name() if self.device == "cuda" else target.host().cpu
        self.machine = f"{name}, {flow.get_num_threads()} cores, {self.peak / 1e9:.0f} GFLOP/s at its peak"


@pytest.fixture(scope="module")
def speed(pytestconfig):
    yield (made := Table(pytestconfig))
    if made.rows:
        table.save(Path(__file__).parent.parent / "build" / "speed.json", made.machine, made.rows)


@pytest.fixture
def start(pytestconfig):
    """start(name, workload, ...) gives a side that is ready to take its first step. Ours may have a `baseline`."""
    with contextlib.ExitStack() as stack:

        def new_side(name, *workload, kind=Side, **options):
            (side := stack.enter_context(kind(name, **options))).set_up(*workload)
            checkout = name == "minitensor" and "checkout" not in options and pytestconfig.getoption("baseline")
            side.baseline = checkout and new_side(name, *workload, kind=kind, checkout=checkout, **options)
            return side

        yield new_side


def check_training(sides, rel=1e-4, rel_of_the_fall=0.02):
    """The same first loss, and the same fall from there in two updates."""
    first, third = zip(*[(side.step()[1], side.step(2)[1]) for side in sides], strict=True)
    falls = [before - after for before, after in zip(first, third, strict=True)]
    assert first == pytest.approx([first[0]] * len(sides), rel=rel)
    assert falls == pytest.approx([falls[0]] * len(sides), rel=rel_of_the_fall)


@pytest.fixture
def compare(speed, race, report):
    """compare({work: (side, target)}, peers, flops) races warmed-up sides, and adds a row for each of ours."""

    def add_rows(ours, peers, flops=None, rounds=9, counts_memory=True):
        baselines = {work: side.baseline for work, (side, _) in ours.items() if side.baseline}
        for side in baselines.values():
            side.step(3)  # as the others did, when their results were checked
        sides = [*(side for side, _ in ours.values()), *peers, *baselines.values()]
        steps = max(round(_SECONDS_IN_A_TURN / sides[0].step()[0][0]), 1)
        race(sides, rounds=min(rounds, 5) if speed.is_quick else rounds, steps=min(steps, 10))
        memories = [side.peak(speed.device) if counts_memory else None for side in sides]
        results = list(map(table.Result, race.rounds, memories))
        theirs = {side.name: result for side, result in zip(peers, results[len(ours) :], strict=False)}
        earlier = dict(zip(baselines, results[len(ours) + len(peers) :], strict=True))
        for (work, (_, must)), result in zip(ours.items(), results, strict=False):
            speed.rows.append(
                row := table.Row(work, must, result, theirs, flops and flops / result.seconds / speed.peak)
            )
            gain = table.against_baseline(result.rounds, earlier[work].rounds) if earlier else {}
            report(f"{table.TITLE}: {speed.machine}", row.cells(speed.saved) | gain)

    return add_rows


def skip_unless(is_wanted, reason="not in the quick form"):
    if not is_wanted:
        pytest.skip(reason)


def tolerances(speed):
    return {} if speed.device == "cpu" else {"rel": 0.01, "rel_of_the_fall": 0.2}  # a GPU convolves in TF32


@pytest.mark.parametrize("batch", BATCHES)
def test_training(batch, speed, weights_file, start, compare):
    skip_unless(batch in QUICK_BATCHES or not speed.is_quick)
    arguments = batch, weights_file, speed.device
    eager, graph = start("minitensor", "training_step", *arguments), start("minitensor", "graph_step", *arguments)
    peers = [start(name, "training_step", *arguments) for name in speed.peers]
    check_training([eager, graph, *peers], **tolerances(speed))
    ours = {f"ResNet-50, eager, batch {batch}": (eager, 1.1)}
    ours[f"ResNet-50, Graph, batch {batch}"] = graph, 1.6 if batch == 16 else 1.25
    compare(ours, peers, batch * TRAINING_FLOPS)


def test_training_in_bfloat16(speed, weights_file, start, compare):
    skip_unless(speed.device == "cuda" or target.host().multiplies_bfloat16, "needs bfloat16 instructions")
    arguments = 16, weights_file, speed.device, "bfloat16"
    graph, peers = (
        start("minitensor", "graph_step", *arguments),
        [start(x, "training_step", *arguments) for x in speed.peers],
    )
    check_training([graph, *peers], rel=0.02, rel_of_the_fall=0.5)
    compare({"ResNet-50, Graph, bfloat16, batch 16": (graph, 1.4)}, peers, 16 * TRAINING_FLOPS)


@pytest.mark.parametrize(("batch", "must"), [(1, 1.3), (16, 1.5)])
def test_inference(batch, must, speed, weights_file, start, compare):
    graph, *peers = sides = [
        start(x, "inference", batch, weights_file, speed.device) for x in ("minitensor", *speed.peers)
    ]
    sizes = [side.step(3)[1] for side in sides]
    assert sizes == pytest.approx([sizes[0]] * len(sides), rel=tolerances(speed).get("rel", 1e-4))
    compare({f"ResNet-50 inference, Graph, batch {batch}": (graph, must)}, peers, batch * INFERENCE_FLOPS)


def test_gpt(speed, start, compare):
    graph, *peers = sides = [start(x, "gpt_step", *GPT, None, True, speed.device) for x in ("minitensor", *speed.peers)]
    check_training(sides, **tolerances(speed))
    compare({"GPT, Graph, batch 4 x 256": (graph, 1.1)}, peers, GPT_FLOPS, rounds=5)


@pytest.mark.parametrize("batch", BATCHES)
def test_two_ranks(batch, speed, weights_file, start, compare):
    skip_unless(batch in QUICK_BATCHES or not speed.is_quick)
    has_cores = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1
    skip_unless(speed.device == "cpu" and has_cores, "shares out the processor's cores")
    names = "minitensor", *speed.peers
    ours, *peers = sides = [start(name, "parallel_step", batch, weights_file, kind=Ranks, count=2) for name in names]
    check_training(sides)  # ranks that kept their own gradients would fall twice as far
    compare({f"ResNet-50, two ranks, batch {batch} each": (ours, 1.1)}, peers, 2 * batch * TRAINING_FLOPS, rounds=5)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEG files of ImageNet's usual size, with enough grain to take about 100 KB, as its photographs do."""
    folder, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(128):
        shapes = Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375))
        grainy = np.asarray(shapes) + generator.normal(0, 16, (375, 500, 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)
    return sorted(map(str, folder.iterdir())) * 6  # 24 batches, which the workers share evenly


@pytest.mark.parametrize("workers", [1, 4, 8])
def test_loading(workers, speed, photos, start, compare):
    skip_unless(speed.device == "cpu" or not speed.is_quick)
    names = "minitensor", *(name for name in speed.peers if name != "compiled")
    ours, *peers = sides = [start(name, "loading_epoch", photos, 32, workers) for name in names]
    checksums = [side.step()[1] for side in sides]
    assert checksums == pytest.approx([checksums[0]] * len(sides), rel=1e-4)
    work = f"Loading {len(photos)} JPEG files, {workers} worker{'s' * (workers > 1)}"
    compare({work: (ours, 1.0)}, peers, rounds=5, counts_memory=False)


def test_in_half_the_memory(speed, weights_file, start, compare):
    skip_unless(not speed.is_quick)
    arguments = 32, weights_file, speed.device
    peers = [start(name, "training_step", *arguments) for name in speed.peers]
    losses = [side.step(2)[1] for side in peers]
    half = min(side.peak(speed.device) for side in peers) // 2
    # A budget counts tensors. On the CPU, the peak is the whole process's.
    budget = half - (_BESIDE_TENSORS if speed.device == "cpu" else 0)
    graph = start("minitensor", "graph_step", *arguments, False, budget)
    assert losses == pytest.approx([graph.step(2)[1]] * len(peers), rel=tolerances(speed).get("rel", 1e-3))
    compare({"ResNet-50, Graph, batch 32, in half the memory": (graph, 1.1)}, peers, 32 * TRAINING_FLOPS, rounds=5)
    assert graph.peak(speed.device) <= half


def test_held_to_avx2(speed, weights_file, start, compare):
    skip_unless(not speed.is_quick)
    skip_unless(speed.device == "cpu" and target.host().vector_bytes == 64, "needs wider vectors to give up")
    ours, peer = (start(name, "training_step", 8, weights_file, **HELD_TO_AVX2) for name in ("minitensor", "tuned"))
    check_training([ours, peer])
    compare({"ResNet-50, eager, batch 8, held to AVX2": (ours, 1.1)}, [peer])


@pytest.mark.parametrize("workload", ["training_step", "graph_step"])
def test_mixed_precision_without_bfloat16_instructions(workload, speed, weights_file, start, race, report):
    skip_unless(speed.device == "cpu" and not speed.is_quick)
    held = HELD_TO_AVX2 if target.host().multiplies_bfloat16 else {}
    sides = [start("minitensor", workload, 16, weights_file, "cpu", dtype, **held) for dtype in ("bfloat16", False)]
    check_training(sides, rel=0.02, rel_of_the_fall=0.5)
    narrow, wide = race(sides, rounds=7)
    cells = {"Step": "Graph" if workload == "graph_step" else "eager", "float32": f"{wide * 1e3:.0f} ms"}
    cells |= {"bfloat16": f"{narrow * 1e3:.0f} ms", "Cost (15%)": at_most(100 * (narrow / wide - 1), 15, "%")}
    report("ResNet-50 at batch 16 in mixed precision, without bfloat16 instructions", cells)
