"""Passes over all parameters on a device that can spill: small calls, the same bits, and going on after an error."""

import itertools
import math

import pytest

import minitensor as flow
from minitensor import nn, optim
from minitensor.amp import GradScaler, StaticGradScaler
from minitensor.base import mode
from minitensor.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from minitensor.vm.remat.executor import RematExecutor
from tests.ops.checks import assert_same_bits
from tests.support import budgeted

LARGE = 20_000
SIZES = LARGE, 5, 0, 70, LARGE + 3, LARGE, 1


class Training:
    def __init__(self, device, sizes=SIZES, scaler=None):
        self.parameters = [nn.Parameter((flow.arange(size) + size).sin().to(device)) for size in sizes]
        groups = [{"params": part, "clip_grad_max_norm": 0.5} for part in (self.parameters[:4], self.parameters[4:])]
        self.optimizer, self.scaler = optim.AdamW(groups, 0.1), scaler or GradScaler(3.0)
        self.scaler.scale(self.parameters[0])
        self.new_gradients()

    def new_gradients(self):
        for x in self.parameters:
            x.grad = x.detach() * 3

    def actions(self):
        return [
            lambda: self.scaler.unscale_(self.optimizer),
            lambda: clip_grad_value_(self.parameters, 0.9),
            lambda: clip_grad_norm_(self.parameters, 20),
            lambda: clip_grads_with_norm_(self.parameters, 1, flow.tensor(3.0)),
            self.optimizer.clip_grad,
            lambda: self.scaler.step(self.optimizer),
            self.scaler.update,
        ]

    def snapshot(self):
        state = [value for entries in self.optimizer.state.values() for value in entries.values()]
        return [x.detach().to("cpu") for x in (*self.parameters, *(x.grad for x in self.parameters), *state)]


def calls_of(work):
    calls = []
    with mode.using(observer=lambda op, inputs, attrs, result: calls.append((op.name, inputs))):
        work()
    return calls


def refuse(monkeypatch, doomed, error=OSError):
    """Have each call whose number `doomed` accepts fail before it runs."""
    enter, count = RematExecutor.__enter__, itertools.count()

    def failing(executor):
        if doomed(next(count)):
            raise error("refused by the test")
        return enter(executor)

    monkeypatch.setattr(RematExecutor, "__enter__", failing)


def test_no_call_takes_two_large_parameters_and_the_bits_are_the_same():
    plain, spilling = Training("cpu"), Training("cpu+remat")
    for action, same in zip(spilling.actions(), plain.actions(), strict=True):
        for name, inputs in calls_of(action):
            large = [x for x in inputs if isinstance(x, flow.Tensor) and x.numel() >= LARGE]
            assert len(large) <= (4 if name == "adam" else 1)
        same()
    assert_same_bits(spilling.snapshot(), plain.snapshot())


@pytest.mark.parametrize(("device", "size", "calls"), [("cpu", LARGE, 2), ("cpu+remat", 3, 2), ("cpu+remat", 1000, 13)])
def test_parameters_share_calls_with_no_budget_or_if_small(device, size, calls):
    names = [name for name, _ in calls_of(Training(device, [size] * 52).optimizer.step)]
    assert names.count("adam") == calls


def test_state_is_made_just_before_its_update():
    names = [name for name, _ in calls_of(Training("cpu+remat", [LARGE] * 5).optimizer.step)]
    assert [name for name in names if name in ("full", "adam")] == ["full", "full", "full", "adam"] * 5


@pytest.mark.parametrize("order", [2, 1, 3, math.inf])
def test_a_norm_does_not_depend_on_the_cut(plain, order):
    values = [flow.randn(size) * 10.0 ** (size % 5) for size in (LARGE, 0, LARGE + 7, 3, 600, 0, LARGE + 4099, 64)]
    norms = [get_total_norm([x.to(where) for x in values], order) for where in (plain, f"{plain}+remat")]
    doubles = [get_total_norm([x.double().to(where) for x in values], order) for where in ("cpu", "cpu+remat")]
    assert norms[0].item() == norms[1].item() and doubles[0].item() == doubles[1].item()


def test_gradients_that_need_no_clipping_are_not_written():
    training = Training("cpu+remat")
    for limit, is_written in ((1e9, False), (1, True)):
        names = [name for name, _ in calls_of(lambda limit=limit: clip_grad_norm_(training.parameters, limit))]
        assert ("scale_each_" in names) == is_written


@pytest.mark.parametrize(("scaler", "error"), [(GradScaler, OSError), (StaticGradScaler, flow.OutOfMemoryError)])
def test_repeating_whatever_was_refused_loses_nothing(monkeypatch, scaler, error):
    unbroken = Training("cpu", scaler=scaler(3.0))
    for action in unbroken.actions():
        action()
    for doomed in itertools.count():
        training, failures = Training("cpu+remat", scaler=scaler(3.0)), 0
        with monkeypatch.context() as patch:
            refuse(patch, {doomed, doomed + 3}.__contains__, error)
            for action in training.actions():
                while True:
                    try:
                        action()
                        break
                    except error:
                        failures += 1
        assert_same_bits(training.snapshot(), unbroken.snapshot())
        if not failures:
            break
    assert doomed > 50


@pytest.mark.parametrize("change", ["replaced", "written", "finished"])
def test_only_the_same_gradients_are_skipped_and_only_once(monkeypatch, change):
    training = Training("cpu+remat", [LARGE] * 5)
    (optimizer := training.optimizer).step()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="refused"):
        refuse(patch, lambda count: count == 4)
        optimizer.step()
    before = [state["step"].item() for state in optimizer.state.values()]
    assert set(before) == {1, 2}
    if change == "replaced":
        training.new_gradients()
    elif change == "written":
        optimizer.zero_grad(set_to_none=False)
    else:
        optimizer.step()
        before = [2] * 5
    optimizer.step()
    assert [state["step"].item() for state in optimizer.state.values()] == [count + 1 for count in before]


def cut_short(optimizer):
    """A step that fails as it comes to its third parameter."""

    def failing(group, parameters, *rest):
        if parameters[0] is group["params"][2]:
            raise OSError("refused by the test")
        return optim.SGD._prepared(optimizer, group, parameters, *rest)

    optimizer._prepared = failing
    with pytest.raises(OSError, match="refused"):
        optimizer.step()
    del optimizer._prepared


@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [
        ("nothing", -1),
        ("an old array writes", -3),
        ("a new array writes", -3),
        ("another optimizer", -2),
    ],
)
def test_a_later_step_skips_nothing_unless_it_is_the_same_one(meanwhile, expected):
    with budgeted(None):
        parameters = [nn.Parameter(flow.zeros(LARGE)) for _ in range(3)]
        for x in parameters:
            x.grad = flow.ones(LARGE)
        array = None if meanwhile == "a new array writes" else parameters[0].grad.numpy()
        optimizer = optim.SGD(parameters, 1.0)
        saved = optimizer.state_dict(), set(optimizer.__getstate__())
        cut_short(optimizer)
        assert (optimizer.state_dict(), set(optimizer.__getstate__())) == saved
        if meanwhile.endswith("writes"):
            (parameters[0].grad.numpy() if array is None else array)[:] = 2
        elif meanwhile == "another optimizer":
            del optimizer  # whose address the next is likely to get
            optimizer = optim.SGD(parameters, 1.0)
        optimizer.step()
        assert parameters[0][-1].item() == expected


def test_a_new_limit_clips_again_after_an_error():
    first, second = nn.Parameter(flow.zeros(1)), nn.Parameter(flow.zeros(1))
    first.grad, second.grad = flow.tensor([8.0]), flow.tensor([math.inf])
    optimizer = optim.SGD([{"params": [x], "clip_grad_max_norm": 4} for x in (first, second)], 1.0)
    with pytest.raises(RuntimeError, match="non-finite"):
        optimizer.clip_grad(error_if_nonfinite=True)
    optimizer.param_groups[0]["clip_grad_max_norm"] = 1
    optimizer.clip_grad()
    assert first.grad.item() == pytest.approx(1)
