import math
from functools import partial

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.optim import SGD, Adagrad
from minitensor.optim.lr_scheduler import (
    ChainedScheduler,
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    CosineDecayLR,
    CyclicLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    OneCycleLR,
    PolynomialLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
    WarmUpLR,
)


def optimizer(groups=1):
    return SGD([{"params": nn.Parameter(flow.ones(1))} for _ in range(groups)], lr=1.0)


def warm_cosine(o, warm_up=2, **options):
    return SequentialLR(o, [LinearLR(o, 0.5, total_iters=warm_up), CosineAnnealingLR(o, 2)], [warm_up], **options)


def chain(o):
    return ChainedScheduler([ConstantLR(o, 0.5, 2), ExponentialLR(o, 0.1)])


class Halving:
    def __init__(self):
        self.factor = 2

    def __call__(self, epoch):
        self.factor /= 2
        return self.factor


def rates(schedulers, epochs):
    seen = []
    for _ in range(epochs):
        seen.append(schedulers[0].optimizer.param_groups[0]["lr"])
        for scheduler in schedulers:
            scheduler.step()
    return seen


SCHEDULES = {
    "step": (lambda o: [StepLR(o, 2, 0.1)], [1, 1, 0.1, 0.1, 0.01]),
    "multistep": (lambda o: [MultiStepLR(o, [3, 1, 3], 0.1)], [1, 0.1, 0.1, 0.001, 0.001]),
    "exponential": (lambda o: [ExponentialLR(o, 0.1)], [1, 0.1, 0.01, 0.001, 0.0001]),
    "constant": (lambda o: [ConstantLR(o, 0.3, 3)], [0.3, 0.3, 0.3, 1, 1]),
    "linear": (lambda o: [LinearLR(o, 0.1, total_iters=3)], [0.1, 0.4, 0.7, 1, 1]),
    "linear to zero": (lambda o: [LinearLR(o, 1, 0, 2)], [1, 0.5, 0, 0, 0]),
    "cosine": (lambda o: [CosineAnnealingLR(o, 2, 0.2)], [1, 0.6, 0.2, 0.6, 1]),
    "lambda": (lambda o: [LambdaLR(o, lambda epoch: epoch / 7)], [0, 1 / 7, 2 / 7, 3 / 7, 4 / 7]),
    "callable with state": (lambda o: [LambdaLR(o, Halving())], [1, 0.5, 0.25, 0.125, 0.0625]),
    "warm-up, then cosine": (lambda o: [warm_cosine(o)], [0.5, 0.75, 1, 0.5, 0]),
    "a warm-up of no length": (lambda o: [warm_cosine(o, 0)], [1, 0.5, 0, 0.5, 1]),
    "nested": (lambda o: [SequentialLR(o, [ConstantLR(o, 0.1), warm_cosine(o)], [1])], [0.1, 0.5, 0.75, 1, 0.5]),
    "chained": (lambda o: [ConstantLR(o, 0.5, 3), ExponentialLR(o, 0.1)], [0.5, 0.05, 0.005, 0.001, 0.0001]),
    "a chain": (lambda o: [chain(o)], [0.5, 0.05, 0.01, 0.001, 0.0001]),
    "a chain in a sequence": (lambda o: [SequentialLR(o, [StepLR(o, 9), chain(o)], [2])], [1, 1, 0.5, 0.05, 0.01]),
    "multiplicative": (lambda o: [MultiplicativeLR(o, Halving())], [1, 1, 0.5, 0.125, 0.015625]),
    "polynomial": (lambda o: [PolynomialLR(o, 2, 2)], [1, 0.25, 0, 0, 0]),
    "polynomial to a floor": (lambda o: [PolynomialLR(o, decay_batch=2, power=2)], [1, 0.250075, 1e-4, 1e-4, 1e-4]),
    "polynomial in cycles": (
        lambda o: [PolynomialLR(o, decay_batch=2, end_learning_rate=0.2, cycle=True)],
        [0.6, 0.6, 0.2, 0.4, 0.2],
    ),
    "restarts": (lambda o: [CosineAnnealingWarmRestarts(o, 1, 2, 0.2)], [1, 1, 0.6, 1, 0.6 + 0.4 * 0.5**0.5]),
    "restarts that fade and end": (
        lambda o: [CosineAnnealingWarmRestarts(o, 1, 2, 0.2, decay_rate=0.5, restart_limit=2)],
        [1, 0.5, 0.35, 0.2, 0.2],
    ),
    "even restarts that fade": (
        lambda o: [CosineAnnealingWarmRestarts(o, 2, decay_rate=0.1)],
        [1, 0.5, 0.1, 0.05, 0.01],
    ),
    "polynomial in OneFlow's order": (lambda o: [PolynomialLR(o, 2, 0.2, 1, True)], [0.6, 0.6, 0.2, 0.4, 0.2]),
    "cosine decay": (lambda o: [CosineDecayLR(o, 2, 0.2)], [1, 0.6, 0.2, 0.2, 0.2]),
    "cyclic": (lambda o: [CyclicLR(o, 1, 3, 1, mode="triangular2")], [1, 3, 1, 2, 1]),
    "cyclic with state": (lambda o: [CyclicLR(o, 1, 3, 1, scale_fn=Halving())], [1, 2, 1, 1.25, 1]),
    "one cycle": (
        lambda o: [OneCycleLR(o, 5, 10, anneal_strategy="linear", div_factor=5, final_div_factor=1)],
        [1, 3, 5, 5 - 4 / 7, 5 - 8 / 7],
    ),
    "warm-up": (lambda o: [WarmUpLR(o, 0.4, 3)], [0.4, 0.6, 0.8, 1, 1]),
    "constant warm-up": (lambda o: [WarmUpLR(StepLR(o, 2, 0.5), 0.1, 3, "constant")], [0.1, 0.1, 0.1, 0.5, 0.25]),
    "warm-up that meets a decay": (lambda o: [WarmUpLR(CosineDecayLR(o, 4), 0, 2)], [0, 0.25, 0.5, 0.5 - 8**-0.5, 0]),
    "warm-up as a prefix": (
        lambda o: [WarmUpLR(ExponentialLR(o, 0.1), 0.5, 2, warmup_prefix=True)],
        [0.5, 0.75, 1, 0.1, 0.01],
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates(name):
    make, expected = SCHEDULES[name]
    assert rates(make(optimizer()), 5) == pytest.approx(expected, rel=1e-12, abs=1e-15)


@pytest.mark.parametrize("order", ["make optimizer schedules", "make schedules optimizer", "optimizer make schedules"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_resuming_gives_the_same_bits_in_any_order(name, order, tmp_path):
    make = SCHEDULES[name][0]
    for stop in range(4):
        unbroken = make(optimizer())
        rates(unbroken, stop)
        flow.save([part.state_dict() for part in (unbroken[0].optimizer, *unbroken)], tmp_path / "state")
        optimizer_state, *states = flow.load(tmp_path / "state")
        fresh = optimizer()
        for action in order.split():
            if action == "make":
                resumed = make(fresh)
            elif action == "optimizer":
                fresh.load_state_dict(optimizer_state)
            else:
                for scheduler, state in reversed(list(zip(resumed, states, strict=True))):
                    scheduler.load_state_dict(state)
        assert resumed[-1].get_last_lr() == unbroken[-1].get_last_lr()
        assert fresh.param_groups[0]["momentum"] == unbroken[0].optimizer.param_groups[0]["momentum"]
        assert rates(resumed, 5) == rates(unbroken, 5)


BY_LAST_EPOCH = [
    partial(StepLR, step_size=2, gamma=0.3),
    partial(MultiStepLR, milestones=[0, 3, 3, 4], gamma=0.3),
    partial(ExponentialLR, gamma=0.9),
    partial(ConstantLR, total_iters=3),
    partial(LinearLR, end_factor=0.9, total_iters=4),
    partial(PolynomialLR, total_iters=4, power=1.5),
    partial(PolynomialLR, decay_batch=4, cycle=True),
    partial(MultiplicativeLR, lr_lambda=lambda epoch: epoch / (epoch + 1)),
    partial(LambdaLR, lr_lambda=lambda epoch: 1 / (epoch + 1)),
    partial(CosineAnnealingLR, T_max=3, eta_min=0.1),
    partial(CosineAnnealingWarmRestarts, T_0=2, T_mult=2, decay_rate=0.5),
    warm_cosine,
]


@pytest.mark.parametrize("saved", ["after the step", "before the step", "not at all"])
@pytest.mark.parametrize("make", BY_LAST_EPOCH)
def test_last_epoch_resumes_whenever_the_optimizer_was_saved(make, saved):
    unbroken = rates([make(optimizer())], 12)
    for epoch in range(1, 8):
        (resumed := optimizer()).param_groups[0]["initial_lr"] = 1.0
        if saved != "not at all":
            resumed.param_groups[0]["lr"] = unbroken[epoch - (saved == "before the step")]
        found = rates([make(resumed, last_epoch=epoch - 1)], 4)
        assert found == pytest.approx(unbroken[epoch:][:4], rel=1e-12 if saved == "not at all" else 0, abs=0)


def test_last_epoch_keeps_what_other_schedules_have_done():
    def both(o, **options):
        return [StepLR(o, 2, 0.3, **options), ExponentialLR(o, 0.9, **options)]

    rates(both(stopped := optimizer()), 4)
    resumed = both(stopped, last_step=3)
    assert resumed[0].last_step == 4 and rates(resumed, 3) == rates(both(optimizer()), 7)[4:]


@pytest.mark.parametrize(
    "name", [name for name in SCHEDULES if name not in ("chained", "multiplicative") and "state" not in name]
)
def test_a_step_to_an_epoch_gives_its_rate(name):
    (make, expected), found = SCHEDULES[name], []
    (scheduler,) = make(optimizer())
    for epoch in (3, 3, 0, None, 4, 2):
        scheduler.step(epoch)
        found += scheduler.get_last_lr()
    assert found == pytest.approx([expected[epoch] for epoch in (3, 3, 0, 1, 4, 2)], rel=1e-12, abs=1e-15)


def test_stepping_to_each_epoch_in_turn_asks_for_each_factor_once():
    asked = []
    scheduler = MultiplicativeLR(optimizer(), lambda epoch: asked.append(epoch) or 0.5)
    for epoch in (0, 1, 2, 4):
        scheduler.step(epoch)
    assert (asked, scheduler.get_last_lr()) == ([1, 2, 3, 4], [1 / 16])


@pytest.mark.parametrize("stop", range(6))
def test_a_plateau_resumes(stop, tmp_path):
    scheduler, seen = ReduceLROnPlateau(optimizer(), factor=0.5, patience=1, cooldown=1), []
    for epoch, loss in enumerate([3, 2, 2, math.nan, 2, 2, 2]):
        if epoch == stop:
            flow.save(scheduler.state_dict(), tmp_path / "state")
            scheduler = ReduceLROnPlateau(optimizer())
            scheduler.load_state_dict(flow.load(tmp_path / "state"))
        scheduler.step(flow.tensor(loss))
        seen += scheduler.get_last_lr()
    assert seen == [1, 1, 1, 0.5, 0.5, 0.5, 0.25]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_negative_metric_that_stays_flat_is_a_plateau(mode):
    scheduler = ReduceLROnPlateau(optimizer(), mode, factor=0.5, patience=1)
    assert [scheduler.step(-3) or scheduler.get_last_lr() for _ in range(3)] == [[1], [1], [0.5]]


def test_a_plateau_takes_on_a_new_group():
    scheduler = ReduceLROnPlateau(optimizer(), patience=0, min_lr=0.5)
    scheduler.optimizer.add_param_group({"params": nn.Parameter(flow.ones(1)), "lr": 20})
    scheduler.step(math.inf)
    assert scheduler.get_last_lr() == [0.5, 2]


def test_a_sequence_can_start_part_way():
    assert rates([warm_cosine(optimizer(), last_epoch=0)], 3) == rates([warm_cosine(optimizer())], 4)[1:]


def test_a_rate_set_by_hand_carries_on():
    scheduler = ExponentialLR(optimizer(), 0.5)
    scheduler.optimizer.param_groups[0]["lr"] = 8
    assert rates([scheduler], 2) == [8, 4]


def test_the_wrong_state_changes_nothing():
    scheduler = warm_cosine(optimizer())
    before, other = scheduler.state_dict(), optimizer()
    for source, message in [
        (StepLR(other, 1), "lacks _milestones"),
        (SequentialLR(other, [LinearLR(other), StepLR(other, 1)], [1]), "lacks T_max"),
        (warm_cosine(optimizer(groups=2)), "2 parameter groups"),
    ]:
        source.step()
        with pytest.raises(ValueError, match=message):
            scheduler.load_state_dict(source.state_dict())
        assert scheduler.state_dict() == before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda o: StepLR(None, 1), TypeError, "expected an Optimizer"),
        (lambda o: StepLR(o, 0), ValueError, "step_size.*0"),
        (lambda o: StepLR(o, 1, last_epoch=3), KeyError, "initial_lr"),
        (lambda o: ExponentialLR(o, math.nan), ValueError, "gamma.*nan"),
        (lambda o: MultiStepLR(o, [1.5]), ValueError, "1.5"),
        (lambda o: LinearLR(o, 0), ValueError, "start_factor"),
        (lambda o: ConstantLR(o, 2), ValueError, "factor.*2"),
        (lambda o: CosineAnnealingLR(o, 0).step(), ValueError, "T_max"),
        (lambda o: LambdaLR(o, [abs, abs]), ValueError, "expected 1 functions, got 2"),
        (lambda o: SequentialLR(o, [LinearLR(o)], [1]), ValueError, "1 schedulers and 1 milestones"),
        (lambda o: SequentialLR(o, [LinearLR(optimizer())], []), ValueError, "this optimizer's"),
        (lambda o: SequentialLR(o, [ReduceLROnPlateau(o)], []), ValueError, "metric"),
        (lambda o: ChainedScheduler([]), ValueError, "at least one"),
        (lambda o: ChainedScheduler([o]), TypeError, "expected a scheduler"),
        (lambda o: MultiplicativeLR(o, 0.9), TypeError, "function"),
        (lambda o: PolynomialLR(o, 3, decay_batch=3), TypeError, "not both"),
        (lambda o: PolynomialLR(o, 3, cycle=True), TypeError, "decay_batch"),
        (lambda o: CosineAnnealingWarmRestarts(o, 1.5), ValueError, "T_0.*1.5"),
        (lambda o: CosineAnnealingWarmRestarts(o, 2).step(-1), ValueError, "epoch.*-1"),
        (lambda o: CosineAnnealingWarmRestarts(o, 2, 1, 0, 0.5), ValueError, "decay_rate by keyword"),
        (lambda o: StepLR(o, 2).step(flow.ones(())), ValueError, "epoch must be a number, got Tensor"),
        (lambda o: chain(o).step(1.5), ValueError, "whole number, got 1.5"),
        (lambda o: CosineDecayLR(o, 0), ValueError, "decay_steps"),
        (lambda o: CyclicLR(o, [1, 2], 3), ValueError, "1 values for base_lr"),
        (lambda o: CyclicLR(o, 1, 3, mode="square"), ValueError, "'square'"),
        (lambda o: CyclicLR(Adagrad([flow.ones(1)]), 1, 3), ValueError, "cycle_momentum.*Adagrad"),
        (lambda o: OneCycleLR(o, 1, epochs=3), ValueError, "steps_per_epoch"),
        (lambda o: rates([OneCycleLR(o, 1, 2)], 3), ValueError, "past its 2 steps"),
        (lambda o: ReduceLROnPlateau(o, factor=1), ValueError, "factor"),
        (lambda o: WarmUpLR(None), TypeError, "expected an Optimizer"),
        (lambda o: WarmUpLR(o, warmup_method="cubic"), ValueError, "'cubic'"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(optimizer())
