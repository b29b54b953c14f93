import json

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.profiler import ProfilerActivity, profile, record_function, schedule
from minitensor.utils.checkpoint import checkpoint
from minitensor.utils.data import DataLoader
from minitensor.utils.memory import Recorder
from minitensor.vm.device import DeviceExecutor
from tests.support import bits


def network(device="cpu"):
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Sequential(nn.Tanh(), nn.Linear(16, 4, bias=False))).to(device)


def by_key(averages):
    return {row.key: row for row in averages}


def test_ops_have_their_counts_work_and_memory(plain):
    a, b = flow.ones(32, 64, device=plain), flow.ones(64, 128, device=plain)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as recorded:
        (a @ b).exp(), a.exp()
    rows = by_key(recorded.key_averages())
    assert {key: row.count for key, row in rows.items()} == {"matmul": 1, "exp": 2}
    assert (rows["matmul"].flops, rows["matmul"].traffic) == (2 * 32 * 64 * 128, 4 * (32 * 64 + 64 * 128 + 32 * 128))
    assert (rows["exp"].flops, rows["exp"].allocated) == (32 * 192, 4 * 32 * 192)
    assert rows["exp"].peak >= 4 * (32 * 64 + 64 * 128 + 2 * 32 * 128) and rows["exp"].cpu_time_total > 0
    shapes = [row.input_shapes for row in recorded.key_averages(group_by_input_shape=True) if row.key == "exp"]
    assert shapes == [((32, 128),), ((32, 64),)]


def flops_of_products(recorded):
    totals = {}
    for event in recorded.events():
        if event.name.startswith(("linear", "matmul")):
            totals[event.module, event.kind] = totals.get((event.module, event.kind), 0) + event.flops
    return totals


def test_gradients_count_towards_the_module_of_their_forward_op():
    model, x = network(), flow.ones(5, 8)
    with profile() as recorded:
        model(x).sum().backward()
    first, last = 2 * 5 * 8 * 16, 2 * 5 * 16 * 4
    assert flops_of_products(recorded) == {
        ("Sequential.0", "forward"): first,
        ("Sequential.0", "backward"): first,
        ("Sequential.1.1", "forward"): last,
        ("Sequential.1.1", "backward"): 2 * last,
    }
    deep, shallow = by_key(recorded.module_averages()), by_key(recorded.module_averages(depth=1))
    assert set(shallow) == {"Sequential.0", "Sequential.1", "(no module)"}
    assert shallow["Sequential.1"].flops == deep["Sequential.1.0"].flops + deep["Sequential.1.1"].flops


class Training(nn.Graph):
    def __init__(self, device):
        super().__init__()
        self.model = network(device)
        self.add_optimizer(flow.optim.SGD(self.model.parameters(), lr=0.1))

    def build(self, x):
        loss = (self.model(x) * 2).exp().sum()
        loss.backward()
        return loss


def test_a_graph_shows_its_nodes_and_keeps_its_bits(plain):
    watched, unwatched, x = Training(plain), Training(plain), flow.ones(5, 8, device=plain) / 8
    with profile() as recorded:
        watched(x)
    watched(x), unwatched(x), unwatched(x)
    assert bits(watched.model.parameters()) == bits(unwatched.model.parameters())
    assert flops_of_products(recorded)["model.1.1", "backward"] == 2 * 2 * 5 * 16 * 4
    assert {("mul+exp", "forward"), ("sgd", "update")} <= {(event.name, event.kind) for event in recorded.events()}


def test_recomputation_has_rows_of_its_own(no_budget):
    x = flow.ones(1 << 16, requires_grad=True)
    with profile() as checkpointed:
        checkpoint(lambda x: x.exp().sin(), x).sum().backward()
    flow.remat.set_budget(7 << 18)
    with profile() as budgeted:
        y = x.to("cpu+remat")
        for _ in range(12):
            y = y.sin()
        y.sum().backward()
    assert by_key(checkpointed.key_averages())["exp (recomputed)"].count == 1
    replays = sum(event.kind == "recomputed" for event in budgeted.events())
    assert replays > 0 and "sin (recomputed)" in budgeted.key_averages().table()
    assert by_key(budgeted.key_averages())["sin"].count == 12


def test_blocks_tables_and_traces(tmp_path):
    x, recorder = flow.ones(64, 64), Recorder(network())
    with profile() as recorded, recorder as memory:
        x.neg()
        with record_function("squaring"):
            x @ x @ x
    assert len(memory.samples) == 3 and by_key(recorded.key_averages())["squaring"].flops == 4 * 64**3
    heading, *rows, total = recorded.key_averages().table(sort_by="count", row_limit=2).splitlines()
    assert "GFLOP/s" in heading and "GB/s" in heading and len(rows) == 2 and "ms in ops" in total
    assert rows[0].split()[:2] == ["matmul", "2"]
    recorded.export_chrome_trace(tmp_path / "trace.json")
    spans = [x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["ph"] == "X"]
    assert [span["name"] for span in spans] == ["neg", "matmul", "matmul", "squaring"]
    assert spans[0]["ts"] < spans[3]["ts"] < spans[1]["ts"] < spans[2]["ts"] < spans[3]["ts"] + spans[3]["dur"]


def test_a_schedule_picks_the_steps():
    found, plan = [], schedule(wait=1, warmup=1, active=2, repeat=2, skip_first=1)
    with profile(schedule=plan, on_trace_ready=lambda p: found.append([x.flops for x in p.events()])) as recorded:
        for step in range(14):
            flow.ones(step)
            recorded.step()
    assert found == [[3, 4], [7, 8]]


def test_steps_record_only_between_start_and_stop():
    recorded = profile()
    for step in range(6):
        if step == 2:
            recorded.start()
        flow.ones(step)
        if step == 3:
            recorded.stop()
        recorded.step()
    assert [event.flops for event in recorded.events()] == [2, 3]


def test_a_forked_worker_records_nothing():
    def is_timed(samples):
        return DeviceExecutor.timer is not None

    with profile():
        assert list(DataLoader([0], num_workers=1, collate_fn=is_timed, multiprocessing_context="fork")) == [False]


def test_mistakes_are_named_and_an_error_ends_the_recording():
    with pytest.raises(IndexError), profile() as recorded:
        with pytest.raises(RuntimeError, match="already recording"), profile():
            pass
        with pytest.raises(RuntimeError, match="after its block"):
            recorded.events()
        flow.ones(3)[flow.tensor([3])]
    count = len(recorded.events())
    with record_function("unwatched"):
        flow.ones(3)
    assert len(recorded.events()) == count
    with pytest.raises(ValueError, match="cannot sort by 'speed'"):
        recorded.key_averages().table(sort_by="speed")
    with pytest.raises(ValueError, match="at least 1"):
        schedule(wait=1, warmup=1, active=0)
