"""`remat.dry_run` against the real run, and what it must leave alone."""

import copy
import math
import random
import threading

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn import functional as F
from minitensor.remat import dry_run
from minitensor.utils.data import DataLoader, TensorDataset
from minitensor.vm import runtime
from minitensor.vm.executor import prepared, prepared_apart
from tests.support import bits, budgeted, run_python


def convolutions():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8)), (4, 3, 12, 12)


def transformer():
    blocks = (nn.TransformerEncoderLayer(32, 2, 256, batch_first=True) for _ in range(2))
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(8 * 32, 8)), (4, 8, 32)


def perceptron():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh()))), (4, 64)


class Training(nn.Graph):
    def build(self, x, labels):
        (loss := F.cross_entropy(self.model(x), labels)).backward()
        return loss


def training(build, where, in_graph=False):
    def step():
        with flow.device(where):
            model, shape = build()
        # So small a norm always clips, as a dry run takes it to.
        optimizer = flow.optim.AdamW([{"params": model.parameters(), "clip_grad_max_norm": 1e-3}])
        (graph := Training()).model = model
        graph.add_optimizer(optimizer)
        for _ in range(3):
            x, labels = flow.tensor(np.ones(shape, np.float32), device=where), flow.arange(4, device=where)
            if in_graph:
                loss = graph(x, labels)
            else:
                (loss := F.cross_entropy(model(x), labels)).backward()
                optimizer.clip_grad()
                optimizer.step()
                optimizer.zero_grad()
            assert math.isfinite(loss.item())

    return step


@pytest.fixture
def for_real(monkeypatch):
    """Runs a function on executors that have no past, as in a process of its own, and gives the stats."""

    def run(step, budget, where):
        wanted = runtime.budgets.changed(budget, None if where.rematable else [where])
        with prepared_apart(), monkeypatch.context() as patch:
            patch.setattr(runtime, "budgets", wanted)
            patch.setattr(runtime, "_remat_executors", {})
            patch.setattr(runtime.cuda, "remat_executors", {})
            step()
            return flow.remat.stats(where)

    return run


def figures(result):
    return result.peak, result.floor, result.bytes_read, result.bytes_written, result.extra_seconds, result.extra_time


def check_against_real(step, where, for_real):
    free = dry_run(step, device=where)
    assert figures(free) == figures(for_real(step, None, where))
    assert free.fits and free.floor < free.peak and not free.uncounted
    tight = dry_run(step, free.floor, where)
    assert figures(tight) == figures(for_real(step, free.floor, where))
    assert tight.fits and tight.bytes_read and tight.bytes_written
    short = dry_run(step, free.floor - 1, where)
    assert (short.fits, short.budget, short.floor, short.peak) == (False, free.floor - 1, free.floor, free.peak)
    with pytest.raises(flow.OutOfMemoryError):
        for_real(step, free.floor - 1, where)


@pytest.mark.parametrize(
    ("build", "name", "in_graph"),
    [
        (convolutions, "cpu", False),
        (transformer, "cpu", False),
        (perceptron, "cpu+remat", False),
        (transformer, "cpu", True),
        (perceptron, "cuda", False),
        pytest.param(convolutions, "cpu", True, marks=pytest.mark.slow),
        pytest.param(perceptron, "cuda", True, marks=pytest.mark.slow),
        pytest.param(convolutions, "cuda+remat", False, marks=pytest.mark.slow),
        pytest.param(transformer, "cuda", False, marks=pytest.mark.slow),
    ],
)
def test_its_figures_are_those_of_the_real_run(build, name, in_graph, for_real, request):
    if "cuda" in name:
        request.getfixturevalue("cuda")
    where = flow.empty(0, device=name).device
    check_against_real(training(build, where, in_graph), where, for_real)


def test_data_comes_from_arrays_files_and_loaders(tmp_path, for_real):
    flow.save(perceptron()[0].state_dict(), path := tmp_path / "weights")
    older = flow.randn(12, 64)

    def step():
        with flow.device("meta"):
            model = perceptron()[0]
        model.load_state_dict(flow.load(path, mmap=True), assign=True)
        model.load_state_dict(flow.load(path))
        nn.init.trunc_normal_(model[0].bias, a=-100, b=100)
        scale = nn.Parameter(flow.from_numpy(np.ones(64, np.float32)).mul_(2))
        optimizer, scaler = flow.optim.SGD([scale, *model.parameters()], 0.1, 0.9), flow.amp.GradScaler(2.0)
        for (x,) in DataLoader(TensorDataset(older), 4, shuffle=True):
            scaler.scale((y := model(x) * scale).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert y.detach().numpy().shape == (4, 64)
        model.offload().load()

    report = dry_run(step, "100KiB")
    assert figures(report)[:2] == figures(for_real(step, 100 << 10, flow.device("cpu")))[:2]
    assert report.uncounted == older.nbytes and str(report).endswith("; 3.00 KiB of older tensors is not counted")


def test_values_read_as_zeros(plain):
    def step():
        flow.tensor(np.full(5000, 7), device=plain)
        x = flow.ones(3, device=plain)
        seen.extend([x.sum().item(), x.long().tolist(), bool(x.all()), f"{x[0]:.1f}", str(x.cpu())])
        seen.append(x.to("cpu", non_blocking=True).numpy().tolist())

    seen = []
    dry_run(step, device=plain)
    assert seen == [0, [0, 0, 0], False, "0.0", "tensor([0., 0., 0.])", [0, 0, 0]]


@pytest.mark.parametrize(
    "work",
    [flow.nonzero, flow.unique, flow.bincount, F.one_hot, flow.repeat_interleave, lambda x: x[x > 1]],
)
def test_a_shape_that_depends_on_values_is_an_error(work):
    with pytest.raises(NotImplementedError, match=r"dry_run: the shape that .* depends on values"):
        dry_run(lambda: work(flow.arange(3)))


def test_no_file_is_saved_over(tmp_path):
    (path := tmp_path / "checkpoint").write_text("precious")
    with pytest.raises(NotImplementedError, match="a file that is saved"):
        dry_run(lambda: flow.save(flow.ones(3), path))
    assert path.read_text() == "precious"


def test_billions_of_parameters_take_no_memory_and_no_kernel():
    code = """
import minitensor as flow
from minitensor import nn
from minitensor_kernels.cpu.plan import CpuPlan
CpuPlan.finish = None

def step():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8192, 64, 32768) for _ in range(4)))
    optimizer = flow.optim.AdamW(model.parameters())
    model(flow.randn(512, 2, 8192)).mean().backward()
    optimizer.step()

report = flow.remat.dry_run(step, "6GB")
assert report.fits and 4 << 30 < report.floor < 5 << 30 and report.bytes_written > 30 << 30, report
assert int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) < 500_000
"""
    run_python(code)


def test_the_process_is_left_as_it_was(no_budget):
    def state():
        generators = flow.get_rng_state().tolist(), own.get_state().tolist(), random.getstate()
        return *generators, np.random.get_state()[2], runtime.budgets, flow.remat.stats(), dict(prepared)

    def step():
        flow.manual_seed(1)
        flow.remat.set_budget("1GB", devices=["cpu"])
        kept.append(flow.rand(2000, generator=own) + random.random() + np.random.rand())

    own, kept = flow.Generator(), []
    flow.remat.set_budget("1MB")
    before = state() and state()
    assert dry_run(step).budget == 1 << 30
    assert str(dry_run(step, 4096)).startswith("does not fit in 4.00 KiB: floor ")
    assert state() == before
    with budgeted(None), pytest.raises(RuntimeError, match=r"made in remat\.dry_run"):
        kept[0] + 1


def test_a_generator_that_is_seeded_or_that_a_graph_draws_from_is_rewound():
    def step():
        seeded.manual_seed(5)
        nn.Graph.trace(lambda x: x + flow.rand(3, generator=drawn))(flow.ones(3))

    seeded, drawn = flow.Generator(), flow.Generator()
    dry_run(step)
    assert seeded.get_state().tolist() == drawn.get_state().tolist() == flow.Generator().get_state().tolist()


def test_an_older_scaler_goes_on_as_if_nothing_had_happened():
    def step():
        weight = nn.Parameter(flow.ones(1))
        scaler.scale(weight.sum()).backward()
        scaler.step(flow.optim.SGD([weight], 0.25))
        scaler.update()
        return weight.item(), scaler.get_scale()

    scaler = flow.amp.GradScaler(2.0, growth_interval=1)
    dry_run(step)
    assert step() == (0.75, 4)
    with pytest.raises(RuntimeError, match="would change something from before"):
        dry_run(step)
    assert step() == (0.75, 8)


def doubled(samples):
    return flow.tensor(samples) * 2


def test_an_older_loader_keeps_neither_the_workers_nor_the_place_of_a_dry_run():
    def epoch():
        return [(x + 0).tolist() for x in loader]

    loader = DataLoader(range(4), 2, collate_fn=doubled, num_workers=1, persistent_workers=True)
    dry_run(epoch)
    assert next(iter(loader)).tolist() == [0, 2]
    saved = loader.state_dict()
    dry_run(lambda: (loader.load_state_dict(saved), epoch()))
    loader.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="a loader's saved epoch would change"):
        dry_run(epoch)
    assert epoch() == [[4, 6]]


def test_calls_that_a_new_setting_has_outdated_do_not_come_back(threads):
    flow.ones(3).exp()
    dry_run(lambda: (threads(flow.get_num_threads() + 1), flow.ones(3)))
    assert not prepared


CHANGES = {
    "backward": lambda model, optimizer, x: model[0](x).sum().backward(),
    "statistics": lambda model, optimizer, x: model(x),
    "zero_grad": lambda model, optimizer, x: optimizer.zero_grad(),
    "grad": lambda model, optimizer, x: setattr(model[0].bias, "grad", None),
    "step": lambda model, optimizer, x: optimizer.step(),
    "state": lambda model, optimizer, x: optimizer.load_state_dict(optimizer.state_dict()),
    "cast": lambda model, optimizer, x: model.double(),
    "init": lambda model, optimizer, x: model[0].reset_parameters(),
    "assign": lambda model, optimizer, x: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
}


@pytest.mark.parametrize("where", ["cpu", "cpu+remat"])
@pytest.mark.parametrize("change", CHANGES)
def test_an_older_model_is_never_changed(change, where):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(where), flow.randn(3, 4, device=where)
    model(x).square().sum().backward()
    (optimizer := flow.optim.Adam(model.parameters())).step()

    def everything():
        state = [value for entries in optimizer.state.values() for value in entries.values()]
        tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters()), *state]
        return bits(tensors), [tensor._version for tensor in tensors]

    before = everything()
    with pytest.raises(RuntimeError, match="would change something from before the dry run"):
        dry_run(lambda: CHANGES[change](model, optimizer, x), device=where)
    assert everything() == before


@pytest.mark.parametrize("is_under_budget", [False, True])
def test_older_tensors_may_be_read_and_copied(is_under_budget, no_budget):
    def step():
        copy.deepcopy(model)(flow.randn(2, 3, 9, 9)).sum().backward()
        flow.remat.evict(twin := (flow.ones(5000, requires_grad=True) + 1).exp())
        twin.sum()  # a replay like the older one's, which must not get the call that is prepared here
        seen.append(activation[0].item())
        nn.Graph.trace(lambda y: y.flatten() + features.flatten())(features)
        model.offload()

    with budgeted(None, ["cpu"] * is_under_budget):
        model, seen = nn.Conv2d(3, 4, 3), []
        features, activation = model(flow.randn(2, 3, 5, 5)).detach(), (flow.ones(5000, requires_grad=True) + 1).exp()
        before = bits([features + 0, activation + 0, *model.parameters()])
        if is_under_budget:
            flow.remat.evict(activation)
            [flow.zeros(5000) for _ in range(4)]  # over the bytes that it had
        assert dry_run(step).uncounted
        assert bits([features, activation, *model.parameters()]) == before
        assert seen == [activation[0].item()]


def test_an_older_graph_is_refused_and_so_is_training_an_older_model_in_a_new_one():
    def trained(model):
        (graph := Training()).model = model
        graph.add_optimizer(optimizer)
        return graph

    model, x, labels = nn.Linear(4, 4), flow.ones(4, 4), flow.arange(4)
    optimizer, older = flow.optim.Adam(model.parameters()), nn.Graph.trace(lambda x: x + flow.tensor([1.0]))
    with pytest.raises(RuntimeError, match="calling a Graph would change"):
        dry_run(lambda: older(x))
    with pytest.raises(RuntimeError, match="a Graph's optimizer would change"):
        dry_run(lambda: trained(model)(x, labels))
    assert older(x).sum().item() == 32 and not optimizer.state


def test_a_thread_that_was_running_gets_an_error_and_not_zeros():
    def bystander():
        may_go.wait()
        with pytest.raises(RuntimeError, match="another thread") as caught:
            flow.ones(3)
        errors.append(caught.value)

    may_go, errors = threading.Event(), []
    (thread := threading.Thread(target=bystander)).start()
    dry_run(lambda: (flow.ones(3), may_go.set(), thread.join()))
    assert errors


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dry_run(3), TypeError, "dry_run: expected a function.*not int"),
        (lambda: dry_run(list, "much"), ValueError, "dry_run: .*much"),
        (lambda: dry_run(list, device="meta"), ValueError, "not meta"),
        (lambda: dry_run(lambda: flow.ones(3), device="cpu+remat"), ValueError, r"no tensor on cpu\+remat"),
        (lambda: dry_run(lambda: 1 / 0), ZeroDivisionError, "division"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert flow.ones(2).sum().item() == 2


def test_an_assertion_on_values_passes_though_they_read_as_zero():
    assert dry_run(lambda: flow._assert_async(flow.ones(1)), "1MB").fits
    with pytest.raises(RuntimeError, match="not zero"):
        flow._assert_async(flow.zeros(1))
