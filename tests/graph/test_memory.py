"""A Graph's budget covers its folded results, and all that the plans that share its memory hold."""

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.graph.passes import recomputation
from minitensor.memory.allocator import ALIGNMENT
from tests.graph.support import Inference, Training, least_budget, program_of
from tests.support import bits, memory_of


def wide_net(device, depth=6):
    flow.manual_seed(0)
    blocks = (nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32)) for _ in range(depth))
    return nn.Sequential(*blocks, nn.Flatten()).to(device)


def batch(device, size=2):
    return flow.linspace(-1, 1, size * 32).view(size, 32, 1, 1).to(device), flow.zeros(size, device=device).long()


def peak_and_results(device, work):
    memory = memory_of(flow.device(device))
    before = memory.memory_allocated()
    memory.reset_peak_memory_stats()
    results = work()
    return memory.max_memory_allocated() - before, results


def test_folded_results_are_given_up_as_the_budget_needs_with_no_change_of_bits(plain, without_gc):
    def run(budget):
        graph, x = Inference(wide_net(plain).eval()), batch(plain)[0]
        graph.config.set_memory_budget(budget)
        results = [graph(x).sum().item()]
        graph.model[0][1].running_mean.add_(1)
        return [*results, graph(x).sum().item()], len(program_of(graph).folded)

    least = least_budget(Inference(wide_net(plain).eval()), batch(plain)[0])
    most, (expected, count) = peak_and_results(plain, lambda: run(None))
    counts = []
    for budget in (least, (least + most) // 2):
        peak, (results, folded) = peak_and_results(plain, lambda budget=budget: run(budget))
        assert peak - 8 * 512 <= budget and results == expected  # less the unused counts of batches, and the sums
        counts.append(folded)
    assert counts[0] < counts[1] < count


def test_a_plan_that_gave_up_folded_results_is_saved_and_loaded():
    saving, loading, x = Inference(wide_net("cpu").eval()), Inference(wide_net("cpu").eval()), batch("cpu")[0]
    saving.config.set_memory_budget(least_budget(saving, x) + 9000)
    expected = bits([saving(x)])
    loading.load_runtime_state_dict(saving.runtime_state_dict())
    assert bits([loading(x)]) == expected


@pytest.mark.parametrize("order", ["tetet", "etete"])
def test_training_and_evaluation_that_share_stay_within_the_budget(order, without_gc):
    def run(budget):
        model, (x, y), results = wide_net("cpu"), batch("cpu"), []
        train, evaluate = Training(model), Inference(model)
        evaluate.share_from(train)
        train.config.set_memory_budget(budget), evaluate.config.set_memory_budget(budget)
        for turn in order:
            model.train(turn == "t")
            results.append((train(x, y) if turn == "t" else evaluate(x)).tolist())
        return results

    budget = least_budget(Training(wide_net("cpu")), *batch("cpu")) + 12_000
    (most, expected), (peak, results) = (peak_and_results("cpu", lambda x=x: run(x)) for x in (None, budget))
    assert peak <= budget < most and results == expected


def test_a_graph_that_switches_modes_stays_within_its_budget(without_gc):
    def run(budget):
        before, peaks, results = flow.cpu.memory_allocated(), [], []
        graph, x = Inference(wide_net("cpu")), batch("cpu", 64)[0]
        graph.config.set_memory_budget(budget)
        for turn in (False, True, False, True):
            flow.cpu.reset_peak_memory_stats()
            graph.model.train(turn)
            results.append(graph(x).tolist())
            peaks.append(flow.cpu.max_memory_allocated() - before)
        peaks[0] -= 6 * ALIGNMENT  # each `num_batches_tracked`, which no plan uses until the first that trains
        return max(peaks), results

    budget = max(least_budget(Inference(wide_net("cpu").train(x)), batch("cpu", 64)[0]) for x in (False, True)) + 4096
    (most, expected), (peak, results) = run(None), run(budget)
    assert peak <= budget < most and results == expected


def test_plans_that_share_folded_results_follow_tf32(cuda, monkeypatch):
    a, b, x = flow.randn(3, 16, 16).to(cuda)
    exact, rounded = (nn.Graph.trace(lambda x: x + a @ b) for _ in range(2))
    rounded.share_from(exact)
    for graph in (exact, rounded, exact, exact, rounded):
        monkeypatch.setattr(flow.backends.cuda.matmul, "allow_tf32", graph is rounded)
        assert bits([graph(x)]) == bits([x + a @ b])


@pytest.mark.parametrize(("weight", "variance", "x"), [(1, 0, 2**-14), (2**-10, 2**32, 2**15)], ids=["over", "under"])
def test_a_norm_beyond_float16s_range_gives_eager_modes_answer(weight, variance, x, plain):
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1, eps=1e-10)).eval().to(plain)
    model[0].weight.data.fill_(weight), model[1].running_var.fill_(variance)
    graph, x = Inference(model), flow.full([1, 1, 1, 2], float(x), device=plain)
    with flow.autocast(plain.type, flow.float16):
        assert bits([graph(x)]) == bits([model(x)]) and 0 < model(x).min() < 7


def test_the_work_of_planning_grows_about_as_the_step_does(monkeypatch):
    counts, offer = [], recomputation._Walk._offer

    def counted(*arguments):
        counts[-1] += 1
        offer(*arguments)

    monkeypatch.setattr(recomputation._Walk, "_offer", counted)
    for depth in (10, 50):
        counts.append(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(depth)))
        least_budget(Training(model), flow.empty(4096, 8), flow.zeros(4096).long())
    assert counts[1] < 15 * counts[0]
