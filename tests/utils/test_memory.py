import json
import os

import pytest

import minitensor as flow
from minitensor.utils.checkpoint import checkpoint
from minitensor.utils.memory import Recorder
from tests import nets
from tests.support import memory_of


def record(device, forward=lambda model, x: model(x)):
    model = nets.residual_net(4).to(device)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    images = nets.batch(device)[0]
    memory_of(device).reset_peak_memory_stats()
    with Recorder(model, optimizer) as recorder:
        forward(model, images).sum().backward()
        optimizer.step()
    weights, buffers = (sum(-(-x.nbytes // 512) * 512 for x in xs) for xs in (model.parameters(), model.buffers()))
    return recorder, weights, buffers


def test_the_kinds_add_up_to_the_allocators_count(plain, without_gc):
    recorder, weights, buffers = record(plain)
    first, last = recorder.samples[0], recorder.samples[-1]
    assert recorder.peak == memory_of(plain).max_memory_allocated()
    assert (first.op, first.parameters, first.gradients) == ("conv2d", weights + buffers, 0) and first.workspace
    assert (last.op, last.parameters, last.gradients) == ("sgd", 2 * weights + buffers, weights)
    assert max(x.activations for x in recorder.samples) > last.activations + 8 * 8192
    assert max(x.gradients for x in recorder.samples) > weights + 8192


def test_a_checkpoints_rerun_is_marked():
    samples = record(flow.device("cpu"), checkpoint)[0].samples
    assert [x.is_recomputed for x in samples if x.op == "conv2d"] == [False] * 4 + [True] * 4


def test_evictions_and_the_budget_reach_the_plot_and_the_trace(remat, tmp_path):
    image = pytest.importorskip("PIL.Image")
    record(remat)
    flow.remat.set_budget(budget := flow.remat.stats().floor + 16384)
    flow.remat.reset_stats()
    recorder, stats = record(remat)[0], flow.remat.stats()
    assert stats.floor <= recorder.peak <= stats.peak <= recorder.budget == budget  # the peak may come between ops
    assert min(min(x.activations, x.gradients) for x in recorder.samples) >= 0

    recorder.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(x["args"]["count"] for x in events if x["name"] == "eviction") == stats.evictions + stats.spills > 0
    assert max(sum(x["args"].values()) for x in events if x["name"] == f"bytes on {remat}") == recorder.peak
    assert any(x.get("cat") == "recomputed" for x in events)

    recorder.plot(tmp_path / "memory.png")
    with image.open(tmp_path / "memory.png") as picture:
        counts = {colour: count for count, colour in picture.convert("RGB").getcolors(1 << 20)}
    assert min(counts[0x4C, 0x72, 0xB0], counts[0xC4, 0x4E, 0x52], counts[0x8F, 0xC4, 0x9B]) > 2000


def test_transfers_reach_the_samples_the_plot_and_the_trace(remat, tmp_path):
    model = flow.nn.Sequential(*(flow.nn.Linear(128, 128, bias=False) for _ in range(8))).to(remat)
    flow.remat.set_budget("400KB")
    flow.remat.reset_stats()
    with Recorder(model) as recorder:
        model(flow.ones(1, 128, device=remat)).sum().backward()
    stats, samples = flow.remat.stats(), recorder.samples
    assert sum(x.bytes_read for x in samples) == stats.bytes_read > 0 and samples[-1].stored >= 10 << 16
    assert sum(x.bytes_written for x in samples) == stats.bytes_written and any(x.wait_seconds for x in samples)
    recorder.plot(tmp_path / "plot.svg")
    recorder.export_chrome_trace(tmp_path / "trace.json")
    assert "read back so far" in (tmp_path / "plot.svg").read_text()
    assert "bytes_read" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}


def test_misuse(tmp_path):
    recorder = Recorder(flow.nn.ReLU())
    with recorder, pytest.raises(RuntimeError, match="already recording"), Recorder(flow.nn.ReLU()):
        pass
    with pytest.raises(RuntimeError, match="no op has been recorded"):
        recorder.plot(tmp_path / "memory.png")


def test_a_forked_child_does_not_go_on_recording():
    with Recorder(flow.nn.Linear(2, 2)) as recorder:
        if not (child := os.fork()):
            flow.ones(2), os._exit(len(recorder.samples))
    assert os.waitpid(child, 0)[1] == 0
