"""What holds for every optimizer: the step, its state, and the form of it that a Graph traces."""

import itertools
import math

import pytest

import minitensor as flow
from minitensor import nn, optim
from minitensor.base import mode
from tests.ops.checks import assert_same_bits
from tests.optim.support import runs_out_of_memory
from tests.support import assert_close

KINDS = {
    "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.3, weight_decay=0.01),
    "adam": lambda p: optim.AdamW(p, 0.1, amsgrad=True),
    "nadam": lambda p: optim.NAdam(p, 0.1),
    "rmsprop": lambda p: optim.RMSprop(p, 0.1, momentum=0.9, centered=True, weight_decay=0.01),
    "adagrad": lambda p: optim.Adagrad(p, 0.1, lr_decay=0.3, initial_accumulator_value=0.2),
    "adadelta": lambda p: optim.Adadelta(p, 0.1, maximize=True),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def made(kind, sizes=(3, 37), **place):
    return KINDS[kind]([nn.Parameter(flow.arange(size).sin().to(**place)) for size in sizes])


def with_gradients(optimizer):
    for x in optimizer._parameters():
        x.grad = x.detach() + 0.3
    return optimizer


def snapshot(optimizer):
    parameters = optimizer._parameters()
    state = [value for x in parameters for _, value in sorted(optimizer.state.get(x, {}).items())]
    return [x.detach().cpu().double().clone() for x in (*parameters, *state)]


def traced_step(optimizer, skip):
    """A step as a Graph takes it. A skipped one has gradients of NaN."""
    (group,), parameters = optimizer.param_groups, optimizer._parameters()
    rates, device = optimizer._rates(group), parameters[0].device
    table = flow.tensor([rate or 0 for rate in rates], dtype=flow.float64, device=device)
    views = [None if rate is None else table[place] for place, rate in enumerate(rates)]
    gradients = [x.detach() + (math.nan if skip else 0.3) for x in parameters]
    optimizer._update(group, parameters, gradients, views, flow.tensor(skip, device=device))


def check_traced_against_eager(kind, **place):
    eager, traced = made(kind, **place), made(kind, **place)
    for x in traced._parameters():
        traced.state[x] = traced._new_state(traced.param_groups[0], x)
        assert traced.state[x].keys() == traced._GRAPH_KEYS.keys()
    for rate in (0.1, 0.07, 1 / 3):
        eager.param_groups[0]["lr"] = traced.param_groups[0]["lr"] = rate
        before = snapshot(traced)
        traced_step(traced, skip=True)
        assert_same_bits(snapshot(traced), before)
        traced_step(traced, skip=False)
        with_gradients(eager).step()
        assert_same_bits(snapshot(traced), snapshot(eager))
    assert [state["step"].item() for state in traced.state.values()] == [3, 3]


DTYPES = [flow.float32, flow.float64, flow.float16, flow.bfloat16]


@every_kind
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rates_in_memory_and_skipped_steps_change_no_bit(kind, dtype):
    check_traced_against_eager(kind, dtype=dtype)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param(kind, dtype, marks=() if (kind, dtype) == ("adam", flow.float32) else pytest.mark.slow)
        for kind, dtype in itertools.product(KINDS, DTYPES)
    ],
    ids=str,
)
def test_rates_in_memory_and_skipped_steps_change_no_bit_on_cuda(kind, dtype, cuda):
    check_traced_against_eager(kind, dtype=dtype, device=cuda)


def test_new_rates_select_no_new_code():
    optimizer = made("adam", dtype=flow.float32)
    (group,), seen = optimizer.param_groups, []
    with_gradients(optimizer).step()
    for options in ({}, {"lr": 0.5, "betas": (0.1, 0.2)}, {"maximize": True}):
        group.update(options)
        calls = []
        with mode.using(observer=lambda op, inputs, attrs, result, calls=calls: calls.append((op.name, attrs))):
            optimizer.step()
        seen.append((optimizer._variant(group), calls))
    assert seen[0] == seen[1] and seen[1][0] != seen[2][0]
    assert [name for name, _ in seen[0][1]] == ["adam_corrections", "adam"]


@every_kind
def test_parameters_in_one_call_keep_their_own_counts(kind):
    sizes = range(50)
    together, alone = made(kind, sizes, dtype=flow.float32), [made(kind, [n], dtype=flow.float32) for n in sizes]
    for late in (2, 1, 0):
        for optimizer in (together, *alone):
            with_gradients(optimizer)
        for x in together._parameters()[3 : 3 + late]:
            x.grad = None
        for optimizer in (together, *alone[:3], *alone[3 + late :]):
            optimizer.step()
    assert_same_bits(together._parameters(), [optimizer._parameters()[0] for optimizer in alone])


@every_kind
def test_a_saved_optimizer_goes_on_with_the_same_bits(kind, tmp_path):
    unbroken = made(kind, dtype=flow.bfloat16)
    with_gradients(unbroken).step()
    flow.save(unbroken.state_dict(), tmp_path / "state")
    resumed = type(unbroken)([x.detach().clone() for x in unbroken._parameters()])
    resumed.load_state_dict(flow.load(tmp_path / "state"))
    for optimizer in (unbroken, resumed):
        with_gradients(optimizer).step()
    assert_same_bits(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize(("saver", "loader"), list(itertools.permutations(KINDS, 2)))
def test_the_state_of_another_kind_is_refused(saver, loader):
    source = with_gradients(made(saver, dtype=flow.float32))
    source.step()
    with pytest.raises(ValueError, match="another kind"):
        made(loader, dtype=flow.float32).load_state_dict(source.state_dict())


def test_adamw_takes_the_state_of_an_old_adam():
    x = flow.ones(1)
    state = optim.Adam([x]).state_dict() | {"state": {0: {"step": 7, "exp_avg": x, "exp_avg_sq": x}}}
    optimizer = optim.AdamW([x])
    optimizer.load_state_dict(state)
    with_gradients(optimizer).step()
    assert optimizer.state[x]["step"].item() == 8 and optimizer.param_groups[0]["decoupled_weight_decay"]


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_no_failed_allocation_changes_anything(monkeypatch, earlier_steps):
    optimizer = with_gradients(optim.Adam([flow.ones(2), flow.ones(2, dtype=flow.float64)]))
    for _ in range(earlier_steps):
        optimizer.step()
    before, doomed = snapshot(optimizer), 0
    while runs_out_of_memory(monkeypatch, doomed, optimizer.step):
        assert_same_bits(snapshot(optimizer), before)
        doomed += 1
    assert doomed >= 4


def test_a_gradient_that_no_longer_fits_changes_nothing():
    good, bad = flow.ones(2), flow.ones(2)
    optimizer = with_gradients(optim.Adam([{"params": good}, {"params": bad}]))
    bad.data = flow.ones(3)
    with pytest.raises(RuntimeError, match=r"Adam: .*gradient is float32\[2\].*float32\[3\]"):
        optimizer.step()
    assert good.tolist() == [1, 1] and not optimizer.state


def test_state_follows_a_model_to_a_gpu(cuda):
    models = [flow.manual_seed(0) and nn.Linear(2, 1) for _ in range(2)]
    stayed, moved = (KINDS["adam"](model.double().parameters()) for model in models)
    for _ in range(2):
        with_gradients(stayed).step()
        with_gradients(moved).step()
        models[1].to(cuda, flow.float32)
    assert {(x.device, x.dtype) for state in moved.state.values() for x in state.values()} == {(cuda, flow.float32)}
    for actual, expected in zip(snapshot(moved), snapshot(stayed), strict=True):
        assert_close(actual, expected)


def test_a_subclass_may_define_only_its_step():
    class Sign(optim.Optimizer):
        def step(self, closure=None):
            for x in self.param_groups[0]["params"]:
                x.data -= self.param_groups[0]["size"] * x.grad.sign()
                self.state[x]["calls"] = 1

    optimizer = with_gradients(Sign([x := flow.ones(1)], {"size": 0.25}))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert x.item() == 0.75 and optimizer.state[x] == {"calls": 1}
    with pytest.raises(NotImplementedError, match="does not define step"):
        optim.Optimizer([x], {}).step()


def test_groups_clip_their_own_gradients():
    parameters = [flow.ones(4) for _ in range(3)]
    options = {"clip_grad_max_norm": 1}, {"clip_grad_max_norm": 1, "clip_grad_norm_type": "inf"}, {}
    optimizer = with_gradients(optim.SGD([{"params": x} | own for x, own in zip(parameters, options, strict=True)]))
    optimizer.clip_grad()
    assert_close([x.grad[0].item() for x in parameters], [0.5, 1, 1.3])
    with pytest.warns(UserWarning, match="clip_grad_max_norm"):
        optim.SGD(parameters).clip_grad()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: optim.Adam(p, betas=(0.9, 1)), ValueError, r"Adam: betas.*\(0.9, 1\)"),
        (lambda p: optim.AdamW(p, betas=0.9), ValueError, "AdamW: betas"),
        (lambda p: optim.RMSprop(p, alpha=-1), ValueError, "alpha.*-1"),
        (lambda p: optim.Adagrad(p, lr_decay=math.nan), ValueError, "lr_decay.*nan"),
        (lambda p: optim.Adadelta(p, rho=2), ValueError, "rho.*2"),
        (lambda p: optim.Adam(p, differentiable=True), NotImplementedError, "differentiable"),
        (lambda p: optim.SGD([{"params": p, "clip_grad_max_norm": -1}]), ValueError, "clip_grad_max_norm.*-1"),
        (lambda p: optim.SGD([{"params": p, "clip_grad_max_norm": "big"}]), TypeError, "clip_grad_max_norm.*big"),
        (lambda p: optim.SGD([{"params": p, "clip_grad_norm_type": 2}]), ValueError, "needs clip_grad_max_norm"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make([flow.ones(1)])


@every_kind
@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16], ids=str)
def test_a_half_precision_parameter_has_the_state_of_a_float32_one(kind, dtype):
    """In float16 these squares underflow, and in bfloat16 the means would stall."""
    narrow, wide = (KINDS[kind]([flow.zeros(3, dtype=each)]) for each in (dtype, flow.float32))
    for gradient in [2.0**-13] * 5 + [0.0]:
        for optimizer in (narrow, wide):
            (x,) = optimizer._parameters()
            x.zero_().grad = flow.full_like(x, gradient)
            optimizer.step()
    assert_same_bits(snapshot(narrow)[1:], snapshot(wide)[1:])
    assert narrow._parameters()[0].tolist() == wide._parameters()[0].to(dtype).tolist()


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_adam_can_go_without_bias_correction(kind):
    x, y = flow.zeros(1), flow.zeros(1)
    groups = [{"params": x}, {"params": y, "do_bias_correction": True}]
    with_gradients(kind(groups, lr=1.0, do_bias_correction=False, contiguous_params=True)).step()
    assert_close([x.item(), y.item()], [-0.1 / math.sqrt(0.001), -1])


def test_a_count_of_steps_may_be_saved_as_a_vector():
    (optimizer := with_gradients(optim.Adam([x := flow.ones(2)]))).step()
    (state := optimizer.state_dict())["state"][0]["step"] = flow.tensor([41])
    optimizer.load_state_dict(state)
    optimizer.step()
    assert optimizer.state[x]["step"].tolist() == 42


def test_all_the_state_of_a_subclass_comes_back_as_it_was(cuda):
    first, second = (optim.Optimizer([flow.ones(2, device=where).half() for _ in "ab"], {}) for where in ("cpu", cuda))
    precise, (a, b) = flow.tensor([1.0001, 1e-9]), first._parameters()
    first.state.update({a: {"master": precise, "history": [precise]}, b: precise, "calls": 0, "total": precise})
    second.load_state_dict(first.state_dict())
    a, b = (second.state[x] for x in second._parameters())
    found = [a["master"], *a["history"], b, second.state["total"]]
    assert [x.device.type for x in found] == ["cuda"] * 3 + ["cpu"] and second.state["calls"] == 0
    assert [x.tolist() for x in found] == [precise.tolist()] * 4 and found[-1] is not precise


def test_loading_ends_in_a_subclasss_setstate():
    class Newer(optim.Optimizer):
        def __setstate__(self, state):
            super().__setstate__(state)
            for entry in self.state.values():
                entry["new"] = entry.pop("old")

    optimizer = Newer([x := flow.ones(1)], {})
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"old": 3}}})
    assert optimizer.state[x] == {"new": 3}


class Wrapper(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})
        self.inner = optim.SGD(self.param_groups)

    def step(self):
        self.inner.step()


def test_a_wrapper_shares_its_groups_through_a_schedule_and_a_load():
    optimizer = Wrapper([x := flow.zeros(1)])
    optimizer.load_state_dict(optimizer.state_dict())
    optim.lr_scheduler.ExponentialLR(optimizer, 0.5).step()
    with_gradients(optimizer).step()
    assert x.item() == pytest.approx(-0.15)


def test_a_scaler_takes_any_wrapper_that_has_groups():
    inner, scaler = optim.SGD([x := flow.ones(1, requires_grad=True)], lr=0.25), flow.GradScaler()
    scaler.scale(x.sum()).backward()
    scaler.step(type("Wrapper", (), {"param_groups": inner.param_groups, "step": inner.step})())
    assert x.item() == 0.75


def test_step_hooks_run_once_around_the_outermost_step():
    class Logged(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    class Mixin:
        def step(self, closure=None):
            return super().step(closure)

    for kind in (optim.SGD, Logged, type("Mixed", (Mixin, optim.SGD), {})):
        optimizer, seen = with_gradients(kind([x := flow.zeros(1)], lr=1.0)), []
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: "loss"}))
        with optimizer.register_step_post_hook(lambda *_, x=x, seen=seen: seen.append(x.item())):
            assert optimizer.step() == "loss"
        optimizer.step()
        assert seen == pytest.approx([-0.3])


def test_hooks_edit_the_state_that_is_saved_and_loaded():
    optimizer, seen = made("sgd"), []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"inner": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state.pop("inner"))
    optimizer.register_load_state_dict_post_hook(lambda x: seen.append(x.param_groups[0]["lr"]))
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("first"), prepend=True)
    saved = optimizer.state_dict()
    optimizer.param_groups[0]["lr"] = 5
    optimizer.load_state_dict(saved)
    assert seen == ["saving", "first", 0.1] and list(saved) == ["inner"]


def test_a_required_option_must_be_given():
    with pytest.raises(ValueError, match="required option lr"):
        optim.Optimizer([nn.Parameter(flow.ones(1))], {"lr": optim.optimizer.required})


@pytest.mark.parametrize("count", [1, 2, 5])
def test_parameters_that_threads_update_side_by_side_move_as_they_would_alone(count, threads):
    threads(count)
    together = [flow.randn(size, requires_grad=True) for size in (*range(3001, 3041), 200_000, 0, 1)]
    alone = [x.detach().clone().requires_grad_() for x in together]
    for x, twin in zip(together, alone, strict=True):
        x.grad = twin.grad = flow.randn_like(x)
    for parameters in (together, *([x] for x in alone)):
        flow.optim.SGD(parameters, lr=0.1).step()
    assert all(map(flow.equal, together, alone))


@pytest.mark.slow
def test_zero_grad_fills_gradients_of_every_kind(threads):
    threads(3)
    kinds = [(flow.float32, (70, 200))] * 50 + [(flow.bfloat16, ()), (flow.complex64, (3,)), (flow.float32, (0,))]
    parameters = [flow.ones(shape, dtype=kind, requires_grad=True) for kind, shape in kinds]
    for x in parameters[1:]:
        x.grad = x * 2
    grads = [x.grad for x in parameters]
    flow.optim.SGD(parameters).zero_grad(set_to_none=False)
    assert all(x.grad is grad for x, grad in zip(parameters, grads, strict=True))
    assert not any(grad.requires_grad or (grad != 0).any() for grad in grads[1:])
