"""A Graph follows its device's budget, by streaming what does not fit, with no change of bits."""

import errno
import io as streams
import itertools
import re
import signal
from functools import partial

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn, optim, remat
from minitensor.graph import traffic
from minitensor.graph.spilling import StreamedLayout
from minitensor.memory.statistics import Statistics
from minitensor.vm import io
from tests.graph.support import Inference, Training, count_traces, layout_of, least_budget, weights
from tests.support import bits, budgeted

WIDTH = 128
WEIGHT = 4 * WIDTH * WIDTH  # bytes


def deep_net(device="cpu", depth=6):
    flow.manual_seed(0)
    layers = ((nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout(0.1)) for _ in range(depth))
    return nn.Sequential(*itertools.chain(*layers)).to(device)


def batch(device="cpu", size=32):
    x = flow.linspace(-9, 9, size * WIDTH).sin().view(size, WIDTH)
    return x.to(device), (flow.arange(size) % WIDTH).to(device)


def adam(device="cpu", depth=6, clip=0.1, **options):
    model = deep_net(device, depth)
    optimizer = optim.AdamW([{"params": model.parameters()} | ({"clip_grad_max_norm": clip} if clip else {})])
    return Training(model, optimizer, optim.lr_scheduler.StepLR(optimizer, 1, 0.5), **options)


def state_of(graph):
    state = graph.state_dict()
    tensors = [*state.pop("model").values(), *(x for x in state.values() if isinstance(x, flow.Tensor))]
    return bits([*tensors, flow.get_rng_state()]), state["System-Train-Schedule-0"]


def floor_of(graph, *inputs):
    least = least_budget(graph, *inputs)
    graph.config.set_memory_budget(None)
    return least


def set_budget(size, device="cpu"):
    remat.set_budget(size, device)
    remat.reset_stats()


def steps(graph, count=2, device="cpu", size=32):
    return bits([graph(*batch(device, size)) for _ in range(count)]), state_of(graph)


@pytest.mark.parametrize("clip", [0.1, None])
def test_every_budget_from_the_floor_up_holds_and_changes_no_bit(clip, monkeypatch):
    budgets = 9
    expected, traces, moved = steps(adam(clip=clip), budgets), count_traces(monkeypatch), []
    with budgeted(None):
        graph, inputs, losses = adam(clip=clip), batch(), []
        floor = floor_of(graph, *inputs)
        assert 4 * WEIGHT < floor < 8 * WEIGHT  # an update, and all that is small
        for budget in np.geomspace(floor, 40 * WEIGHT, budgets).round().astype(int).tolist():
            set_budget(budget)
            losses += bits([graph(*inputs)])
            assert (stats := remat.stats()).peak <= budget and stats.floor == floor
            moved.append(sum(layout.traffic(flow.device("cpu"))) if (layout := layout_of(graph)).streamed else 0)
        assert (losses, state_of(graph)) == expected
        assert moved[0] > moved[2] > moved[4] > moved[-1] == 0 and len(traces) == 2  # the first did not fit

        set_budget(floor - 1)
        with pytest.raises(flow.OutOfMemoryError, match=f"least budget that works is {floor} bytes.* op is adam"):
            graph(*inputs)


def test_a_gpu_streams_with_the_same_bits(cuda):
    expected = steps(adam(cuda, 3), device=cuda)
    for spare in (0, 4 * WEIGHT, 40 * WEIGHT):
        with budgeted(None, [cuda]):
            graph = adam(cuda, 3)
            set_budget(budget := floor_of(graph, *batch(cuda)) + spare, cuda)
            assert steps(graph, device=cuda) == expected and remat.stats(cuda).peak <= budget
            assert isinstance(layout_of(graph), StreamedLayout) == (spare < 40 * WEIGHT)


def test_a_remat_device_streams_with_the_same_bits(plain, remat):
    def train(where):
        graph = adam(where, 2, scaler=flow.amp.GradScaler(2.0))
        graph.model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(where) + flow.tensor(0.5, device=where))
        losses = [graph(batch(plain)[0], batch(where)[1]) for _ in range(2)]
        assert losses[0].device is where
        resumed = Inference(graph.model.eval())
        return bits([*losses, resumed(batch(where)[0])]), state_of(graph)

    expected = train(flow.empty(0, device=plain).device)
    for budget in (None, 6 * WEIGHT):
        flow.remat.set_budget(budget), flow.remat.reset_stats()
        assert train(flow.empty(0, device=remat).device) == expected
    assert 0 < flow.remat.stats().peak <= budget and flow.remat.stats().bytes_read > 6 * WEIGHT


def test_two_names_of_one_budget_are_refused():
    with budgeted(None), pytest.raises(RuntimeError, match=r"both cpu\+remat and cpu while they share a budget"):
        nn.Graph.trace(lambda x: x.to("cpu+remat") + 1)(flow.ones(2))


def test_a_model_many_times_the_budget_is_built_traced_and_trained_inside_it():
    def train():
        graph = adam(scaler=flow.amp.GradScaler(init_scale=2.0**17, growth_interval=2))
        graph.config.enable_amp()
        graph.config.set_gradient_accumulation_steps(2)
        return steps(graph, 4)

    expected, before = train(), flow.cpu.memory_allocated()
    flow.cpu.reset_peak_memory_stats()
    with budgeted(budget := 8 * WEIGHT):
        assert train() == expected and flow.cpu.max_memory_allocated() - before <= budget + 2 * WEIGHT


def test_the_lower_of_two_budgets_counts():
    with budgeted(20 * WEIGHT):
        for own, limit in ((9 * WEIGHT, 9 * WEIGHT), (90 * WEIGHT, 20 * WEIGHT)):
            (graph := adam()).config.set_memory_budget(own)
            graph(*batch())
            assert 0.6 * limit < layout_of(graph).total(flow.device("cpu")) <= limit


def test_a_graphs_own_budget_may_be_what_is_free(monkeypatch):
    inputs, cpu = batch(size=512), flow.device("cpu")
    (graph := adam())._compile(*inputs)
    whole, held = layout_of(graph).total(cpu), sum(x.size for x in layout_of(graph).program.variables)
    monkeypatch.setattr(type(flow.vm.cpu.cpu_executor), "free_bytes", lambda _: whole - held - 8 * WEIGHT)
    monkeypatch.setattr(flow.vm.runtime, "statistics", lambda _: Statistics())  # nothing is cached
    graph.config.set_memory_budget("auto")
    graph(*inputs)
    assert 0.8 * whole < layout_of(graph).total(cpu) <= whole - 8 * WEIGHT


def test_frozen_weights_cost_no_writes_and_those_that_fit_no_reads():
    x = batch(size=2)[0]
    expected = bits([Inference(deep_net(depth=16).eval())(x)])
    with budgeted(14 * WEIGHT):
        graph = Inference(deep_net(depth=16).eval())
        graph(x), graph(x), remat.reset_stats()
        assert bits([graph(x)]) == expected
        stats, (read, written) = remat.stats(), layout_of(graph).traffic(flow.device("cpu"))
        assert stats.bytes_written == written == 0 and 0 < stats.bytes_read == read <= 10 * WEIGHT
        assert re.search(r"on cpu, which reads .* KiB and writes 0", repr(graph))


def test_transfers_run_beside_kernels():
    with budgeted(12 * WEIGHT):
        (graph := adam(clip=None))(*batch())
        copies = layout_of(graph).copies
        assert sum(copy.start < copy.end for copy in copies) > 0.7 * len(copies)


@pytest.mark.parametrize(("rate", "is_recomputed"), [(1e6, True), (1e15, False)])
def test_activations_are_recomputed_or_written_out_by_cost(rate, is_recomputed, monkeypatch):
    expected, rates = steps(adam(), size=256), flow.vm.cpu.cpu_executor.rates()
    monkeypatch.setattr(type(flow.vm.cpu.cpu_executor), "rates", lambda _: rates._replace(stored_bytes=rate))
    with budgeted(None):
        (graph := adam())._compile(*batch(size=256))
        set_budget(24 * WEIGHT)
        assert steps(graph, size=256) == expected
        assert (remat.stats().replays > 4) == is_recomputed


def test_eager_code_and_other_plans_come_between_calls(monkeypatch):
    def run():
        train, saved, results = adam(), streams.BytesIO(), []
        (evaluate := Inference(train.model)).share_from(train)
        for size in (32, 8, 32):
            results += train(*batch(size=size)), train.model(batch()[0])  # which keeps its history
            train.model.eval()
            results.append(evaluate(batch()[0]))
            train.model.train()
            with flow.no_grad():
                train.model[0].weight.mul_(0.5)
        flow.save((train.state_dict(), train.runtime_state_dict()), saved)
        results.append(train(*batch()))
        state, plans = flow.load(streams.BytesIO(saved.getvalue()))
        (resumed := adam()).load_state_dict(state)
        resumed.load_runtime_state_dict(plans)
        return bits([*results, resumed(*batch())]), state_of(resumed)

    expected = run()
    for budget in (8 * WEIGHT, 100 * WEIGHT):
        with budgeted(budget), monkeypatch.context() as patch:
            traces = count_traces(patch)
            assert run() == expected and remat.stats().peak <= budget and len(traces) == 3


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_runtime_state_from_no_budget_does_not_raise_the_floor(loads_first):
    (source := adam())._compile(*batch())
    saved, expected = source.runtime_state_dict(), steps(adam())
    if loads_first:
        (graph := adam()).load_runtime_state_dict(saved)
    with budgeted(6 * WEIGHT):  # less than its gradients, which the saved plan clips all at once
        if not loads_first:
            (graph := adam()).load_runtime_state_dict(saved)
        assert steps(graph) == expected


def test_a_runtime_state_on_meta_draws_nothing_from_the_default_generator():
    model, x = nn.Dropout(), flow.ones(3, device="meta")
    (source := Inference(model))(x)
    (loaded := nn.Graph()).load_runtime_state_dict(source.runtime_state_dict())
    before = bits([flow.get_rng_state()])
    assert loaded(x).is_meta and bits([flow.get_rng_state()]) == before


def test_tensors_that_arrays_see_or_that_are_older_than_the_budget_stay_where_they_are():
    def run(graph):
        losses, array = [graph(*batch())], graph.model[4].weight.detach().numpy()
        losses.append(graph(*batch()))
        return bits(losses), array.tobytes(), state_of(graph)

    expected = run(adam())
    with budgeted(9 * WEIGHT):
        assert run(adam()) == expected and remat.stats().peak <= 9 * WEIGHT
    (older := adam())._compile(*batch())
    with budgeted(5 * WEIGHT):  # less than its gradients, which it was traced to clip all at once
        assert run(older) == expected and 0 < remat.stats().peak <= 5 * WEIGHT


def test_many_inputs_and_outputs_do_not_raise_the_floor():
    def function(total, parts):
        total[1].add_(parts[0][0])
        return [x.tanh() for x in parts], parts[1], parts[2].exp().t(), parts[3].exp()[0]

    def run(graph):
        parts, total = [flow.full((WIDTH, WIDTH), place / 9) for place in range(20)], flow.ones(9, WIDTH)
        parts[4], parts[5] = parts[4].tril().t(), flow.cat(parts[5:7])[1 : WIDTH + 1]
        tanhs, *others = graph(total[2:4], parts)
        return bits([*tanhs, *others, total])

    expected = run(function)
    for budget in (4 * WEIGHT, 30 * WEIGHT, 99 * WEIGHT):
        with budgeted(budget):
            assert run(nn.Graph.trace(function)) == expected and remat.stats().peak <= budget


def test_the_profiler_sees_each_op_of_a_plan_that_streams():
    expected = steps(adam(), 1)
    with budgeted(8 * WEIGHT):
        graph = adam()
        with flow.profiler.profile() as profile:
            assert steps(graph, 1) == expected
        assert sum(event.kind == "update" for event in profile.events()) >= len([*graph.model.parameters()])


def test_meta_counts_the_transfers_that_it_would_make():
    with budgeted(8 * WEIGHT, ["meta"]):
        graph, inputs = adam("meta"), batch("meta")
        graph(*inputs), graph(*inputs), remat.reset_stats(), graph(*inputs)
        stats = remat.stats("meta")
        assert stats.bytes_read > stats.bytes_written > 18 * WEIGHT and stats.peak <= 8 * WEIGHT and stats.extra_time


class Disk:
    """Fails every read and write after the next `left`."""

    def __init__(self, monkeypatch):
        self.left = float("inf")
        for name in ("read_at", "write_at"):
            monkeypatch.setattr(io, name, partial(self._do, getattr(io, name)))

    def _do(self, work, *arguments):
        self.left -= 1
        if self.left < 0:
            raise OSError(errno.EIO, "the disk has failed")
        return work(*arguments)


@pytest.mark.parametrize(
    ("depth", "spare", "holds_weights"),
    [(2, 2 * WEIGHT, False), (9, 15 * WEIGHT, True), pytest.param(3, 0, False, marks=pytest.mark.slow)],
)
def test_a_call_whose_transfer_fails_changes_nothing_and_can_be_made_again(depth, spare, holds_weights, monkeypatch):
    def make():
        graph = adam(depth=depth, clip=None)
        graph.model.register_buffer("seen", flow.zeros(WIDTH))
        graph.model.register_forward_pre_hook(lambda model, inputs: inputs[0] + model.seen.add_(0.25))
        return graph

    expected, disk = steps(make(), size=8), Disk(monkeypatch)
    with budgeted(None):
        graph, inputs = make(), batch(size=8)
        set_budget(floor_of(graph, *inputs) + spare)
        losses = bits([graph(*inputs)])
        before = state_of(graph)
        for failures in itertools.count():
            disk.left = failures
            try:
                loss = graph(*inputs)
                break
            except OSError as error:
                assert "the disk has failed" in str(error)
            finally:
                disk.left = float("inf")
            assert state_of(graph) == before
        assert failures > 10 and (losses + bits([loss]), state_of(graph)) == expected
        assert any(x.nbytes == WEIGHT for x in layout_of(graph).outside) == holds_weights


def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch):
    expected, wait = steps(adam(), 1)[1], traffic.Traffic._wait
    monkeypatch.setattr(traffic.Traffic, "_wait", lambda *given: (signal.raise_signal(signal.SIGINT), wait(*given)))
    with budgeted(8 * WEIGHT):
        graph = adam()
        with pytest.raises(KeyboardInterrupt):
            graph(*batch())
        assert state_of(graph) == expected


def test_a_bad_index_leaves_a_streamed_model_as_it_was():
    with budgeted(8 * WEIGHT):
        graph, (x, y) = adam(), batch()
        before = weights(graph.model)
        with pytest.raises(IndexError):
            graph(x, y + WIDTH)
        assert weights(graph.model) == before
