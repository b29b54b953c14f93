import inspect
import itertools

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_close

torch = pytest.importorskip("torch")

MOMENTA = [{}, {"momentum": 0.9}, {"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}]


def optimizer(library, kind="SGD", **options):
    first, second = (library.nn.Parameter(library.tensor(np.linspace(-1, 2, size))) for size in (5, 37))
    return getattr(library.optim, kind)([{"params": [first]}, {"params": [second], "lr": 0.03}], lr=0.1, **options)


def descend(library, sgd, steps):
    parameters = [group["params"][0] for group in sgd.param_groups]
    for step in range(steps):
        sgd.zero_grad()
        sum(x.sin().sum() for x in parameters[: step + 1]).backward()  # the second joins a step late
        sgd.step()
    return library.cat(parameters).detach().numpy()


@pytest.mark.parametrize(("momentum", "decay", "maximize"), list(itertools.product(MOMENTA, [0, 0.1], [False, True])))
def test_sgd_matches(momentum, decay, maximize):
    ours, theirs = (optimizer(library, **momentum, weight_decay=decay, maximize=maximize) for library in (flow, torch))
    assert_close(descend(flow, ours, 4), descend(torch, theirs, 4), rtol=1e-12, atol=1e-14)
    state, peer_state = ours.state_dict(), theirs.state_dict()
    assert state["param_groups"] == peer_state["param_groups"] and repr(ours) == repr(theirs)
    assert state["state"].keys() == peer_state["state"].keys()
    for number, entry in peer_state["state"].items():
        assert_close(state["state"][number]["momentum_buffer"], entry["momentum_buffer"].numpy(), 1e-12, 1e-14)


ADAPTIVE = [
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"betas": (0.0, 0.0), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"eps": 0.01}),
    ("Adamax", {}),
    ("Adamax", {"betas": (0.5, 0.6), "weight_decay": 0.1, "maximize": True}),
    ("NAdam", {"weight_decay": 0.1}),
    ("NAdam", {"momentum_decay": 2.0, "weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("RAdam", {"weight_decay": 0.1}),
    ("RAdam", {"betas": (0.5, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.8, "centered": True, "momentum": 0.5, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "weight_decay": 0.1, "maximize": True}),
]


@pytest.mark.parametrize(("kind", "options"), ADAPTIVE, ids=str)
def test_an_adaptive_optimizer_matches_and_goes_on_from_pytorchs_state(kind, options):
    ours, theirs = (optimizer(library, kind, **options) for library in (flow, torch))
    assert_close(descend(flow, ours, 6), descend(torch, theirs, 6), rtol=1e-12, atol=1e-14)
    state, peer_state = ours.state_dict(), theirs.state_dict()
    assert state["param_groups"] == peer_state["param_groups"]
    for number, entry in peer_state["state"].items():
        assert state["state"][number].keys() == entry.keys()
        for name, value in entry.items():
            assert_close(state["state"][number][name], value.numpy(), 1e-12, 1e-14)
        peer_state["state"][number] = {name: flow.tensor(value.numpy()) for name, value in entry.items()}
    ours.state.clear()
    ours.load_state_dict(peer_state)
    assert_close(descend(flow, ours, 2), descend(torch, theirs, 2), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta"])
def test_signatures_match(kind):
    ours, theirs = (inspect.signature(getattr(library.optim, kind)).parameters.values() for library in (flow, torch))
    ours = [x for x in ours if x.name not in ("do_bias_correction", "contiguous_params")]  # OneFlow's
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


SCHEDULES = {
    "step": lambda s, o, **k: [s.StepLR(o, 3, 0.5, **k)],
    "multistep": lambda s, o, **k: [s.MultiStepLR(o, [0, 4, 4, 9], 0.5, **k)],
    "exponential": lambda s, o, **k: [s.ExponentialLR(o, 0.9, **k)],
    "constant": lambda s, o, **k: [s.ConstantLR(o, total_iters=7, **k)],
    "linear": lambda s, o, **k: [s.LinearLR(o, 0.1, 0.8, 7, **k)],
    "cosine": lambda s, o, **k: [s.CosineAnnealingLR(o, 7, 0.001, **k)],
    "lambda": lambda s, o, **k: [s.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: 0.9**n], **k)],
    "multiplicative": lambda s, o, **k: [s.MultiplicativeLR(o, lambda n: n / (n + 1), **k)],
    "polynomial": lambda s, o, **k: [s.PolynomialLR(o, 7, 1.5, **k)],
    "restarts": lambda s, o, **k: [s.CosineAnnealingWarmRestarts(o, 8, 2, 0.001, **k)],
    "cyclic": lambda s, o, **k: [s.CyclicLR(o, [0.1, 0.2], 0.5, 3, 5, "triangular2", **k)],
    "cyclic by steps": lambda s, o, **k: [s.CyclicLR(o, 0.1, 0.5, 4, mode="exp_range", gamma=0.9, **k)],
    "cyclic by function": lambda s, o, **k: [s.CyclicLR(o, 0.1, 0.5, 4, scale_fn=lambda n: 1 / n, **k)],
    "one cycle": lambda s, o, **k: [s.OneCycleLR(o, [1, 2], 31, **k)],
    "three phases": lambda s, o, **k: [s.OneCycleLR(o, 1, None, 5, 7, 0.2, "linear", three_phase=True, **k)],
}
COMBINED = {
    "a chain": lambda s, o: [s.ChainedScheduler([s.ConstantLR(o), s.PolynomialLR(o, 20), s.StepLR(o, 3)])],
    "warm-up, then cosine": lambda s, o: [s.SequentialLR(o, [s.LinearLR(o, 0.01), s.CosineAnnealingLR(o, 20)], [5])],
    "three in turn": lambda s, o: [
        s.SequentialLR(o, [s.ConstantLR(o), s.ExponentialLR(o, 0.9), s.LinearLR(o, 0.5)], [3, 8])
    ],
    "cosine with warm-up": lambda s, o: [s.CosineAnnealingLR(o, 10, 0.001), s.LinearLR(o)],
    "exponential with steps": lambda s, o: [s.ExponentialLR(o, 0.9), s.MultiStepLR(o, [3, 8])],
}


def rates(sgd, schedulers, epochs):
    seen = []
    for _ in range(epochs):
        seen += [[group["lr"] for group in sgd.param_groups], schedulers[0].get_last_lr()]
        seen += [group.get("betas") or [group["momentum"]] * 2 for group in sgd.param_groups]
        sgd.step()
        for scheduler in schedulers:
            scheduler.step()
    return seen


@pytest.mark.parametrize("name", SCHEDULES | COMBINED)
def test_a_schedule_matches(name):
    def run(library):
        sgd = optimizer(library)
        return rates(sgd, (SCHEDULES | COMBINED)[name](library.optim.lr_scheduler, sgd), 30)

    assert_close(run(flow), run(torch), rtol=1e-12, atol=1e-16)


@pytest.mark.parametrize("stop", [3, 4, 7])
@pytest.mark.parametrize("name", SCHEDULES)
def test_resuming_by_last_epoch_matches_an_unbroken_run(name, stop):
    """Resumed on a milestone, PyTorch's own schedules apply its factor again."""

    def run(library, breaks):
        sgd, module = optimizer(library), library.optim.lr_scheduler
        rates(sgd, schedulers := SCHEDULES[name](module, sgd), stop)
        return rates(sgd, SCHEDULES[name](module, sgd, last_epoch=stop - 1) if breaks else schedulers, 10)

    assert_close(run(flow, breaks=True), run(torch, breaks=False), rtol=1e-12, atol=1e-16)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "multiplicative"])
def test_a_step_to_an_epoch_matches(name):
    def run(library):
        (scheduler,) = SCHEDULES[name](library.optim.lr_scheduler, sgd := optimizer(library))
        sgd.step()
        return [scheduler.step(epoch) or scheduler.get_last_lr() for epoch in (5, None, 2, 4.5, 11, None)]

    assert_close(run(flow), run(torch), rtol=1e-12, atol=1e-16)


def test_a_cycle_moves_adams_first_beta():
    def run(library):
        adam = optimizer(library, "Adam")
        return rates(adam, SCHEDULES["one cycle"](library.optim.lr_scheduler, adam), 30)

    assert_close(run(flow), run(torch), rtol=1e-12, atol=1e-16)


@pytest.mark.parametrize("multiple", [1, 2])
def test_restarts_take_fractions_of_an_epoch(multiple):
    def run(library):
        sgd = optimizer(library)
        scheduler = library.optim.lr_scheduler.CosineAnnealingWarmRestarts(sgd, 3, multiple)
        sgd.step()
        return [scheduler.step(epoch) or scheduler.get_last_lr() for epoch in (0.5, None, 3, 10.25, None, None, 1)]

    assert_close(run(flow), run(torch), rtol=1e-12, atol=1e-16)


@pytest.mark.parametrize(("mode", "threshold_mode"), list(itertools.product(["min", "max"], ["rel", "abs"])))
def test_a_plateau_matches(mode, threshold_mode):
    def run(library):
        options = mode, 0.5, 1, 0.1, threshold_mode, 2, [0.01, 0], 0.001
        scheduler = library.optim.lr_scheduler.ReduceLROnPlateau(optimizer(library), *options)
        metrics = np.random.default_rng(0).normal(-0.2 if mode == "min" else 0.2, 0.3, 40).cumsum() + 10
        return [scheduler.step(metric) or scheduler.get_last_lr() for metric in metrics]

    assert run(flow) == run(torch)


def with_gradients(library):
    parameters = [library.tensor(np.linspace(0.5, 3, size)).requires_grad_() for size in (1, 5, 700)]
    sum((x * x).cos().sum() for x in parameters).backward()
    return parameters


@pytest.mark.parametrize("order", [2, 1, "inf", -np.inf, 0, 3.5, -1])
@pytest.mark.parametrize("limit", [0.001, 1e4])
def test_clipping_matches(order, limit):
    def run(library):
        parameters = with_gradients(library)
        norm = library.nn.utils.clip_grad_norm_(parameters, limit, order)
        library.nn.utils.clip_grad_value_(parameters, 2)
        return library.cat([norm[None], *(x.grad for x in parameters)]).numpy()

    assert_close(run(flow), run(torch), rtol=1e-12, atol=0)


def test_loss_scaling_matches():
    def run(library):
        x, seen = library.nn.Parameter(library.ones(3)), []
        adam, scaler = library.optim.Adam([x], 0.1), library.GradScaler("cpu", 1000.0, 3.0, 0.25, 2)
        for weight in (np.inf, 1, 2, 3, np.nan, 1, 1e38, 1):
            adam.zero_grad()
            scaler.scale((x * x * weight).sum()).backward()
            scaler.step(adam)
            scaler.update()
            seen.append(scaler.state_dict())
        return x.detach().numpy(), seen

    (ours, states), (theirs, peer_states) = run(flow), run(torch)
    assert_close(ours, theirs)
    assert states == peer_states


def foreach_arguments(library, name):
    x, y, z = ([library.linspace(start, 3, size).double() for size in (2, 3)] for start in (0.5, 1, 2))
    if name.startswith("addc"):
        return [(x, y, z), (x, y, z, 0.5), (x, y, z, [2, 3]), (x, y, z, library.tensor([2.0, 3.0]))]
    if name.startswith(("lerp", "copy")):
        return [(x, y)] if name == "copy_" else [(x, y, 0.3), (x, y, z)]
    if name.strip("_") in ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "clamp_min", "clamp_max"):
        return [(x, y), (x, 1.5), (x, [0.7, 2.0]), *[(0.9, x)] * (name == "pow")]
    return [(x,), *[(x, 1)] * (name == "norm")]


@pytest.mark.parametrize("name", [name for name in dir(flow) if name.startswith("_foreach_")])
def test_a_foreach_function_matches(name):
    cases = (foreach_arguments(library, name.removeprefix("_foreach_")) for library in (flow, torch))
    for ours, theirs in zip(*cases, strict=True):
        for x, y in zip(getattr(flow, name)(*ours), getattr(torch, name)(*theirs), strict=True):
            assert_close(x, y.numpy(), 1e-12, 1e-14)


@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        ("LBFGS", {"lr": 0.3, "max_iter": 4, "history_size": 3}, 1e-9),
        ("LBFGS", {"max_iter": 4, "line_search_fn": "strong_wolfe"}, 1e-9),
        ("LBFGS", {"lr": 30, "max_iter": 3, "max_eval": 30, "line_search_fn": "strong_wolfe"}, 1e-9),
        ("LBFGS", {"lr": 1e-3, "max_iter": 3, "max_eval": 30, "line_search_fn": "strong_wolfe"}, 1e-9),
        ("Adafactor", {}, 1e-12),
        ("Adafactor", {"lr": 0.8, "d": 1.2, "eps": (0.1, 2), "weight_decay": 0.1, "maximize": True}, 1e-12),
        ("Muon", {"lr": 0.01}, 2e-3),  # of moves of about 0.01, each rounded to bfloat16 at every product
        ("Muon", {"lr": 0.01, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}, 2e-3),
    ],
)
def test_the_composed_optimizers_match(kind, options, tolerance):
    def result(library):
        shapes = [(5, 3), (2, 4)] if kind == "Muon" else [(2, 5, 3), (4,)]
        random = np.random.default_rng(0)
        weights = [library.nn.Parameter(library.tensor(random.standard_normal(shape))) for shape in shapes]
        optimizer = getattr(library.optim, kind)(weights, **options)

        def closure():
            optimizer.zero_grad()
            (loss := sum((x.sin() + x**4 / 9).sum() for x in weights)).backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return library.cat([x.flatten() for x in weights]).detach().numpy(), optimizer.state_dict()["param_groups"]

    (ours, groups), (theirs, peer_groups) = result(flow), result(torch)
    assert_close(ours, theirs, rtol=0, atol=tolerance)
    assert groups == peer_groups
