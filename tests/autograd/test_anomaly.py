"""Finding a NaN, in eager mode and in a Graph."""

import threading
import warnings

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.autograd import detect_anomaly, set_detect_anomaly
from minitensor.utils.checkpoint import checkpoint
from tests.support import bits, budgeted


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.layers = nn.Parameter(flow.ones(2)), nn.Sequential(nn.Identity(), Root())

    def forward(self, x):
        return (self.layers(x * self.scale) * x).sum()


class Step(nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, x):
        (loss := self.model(x)).backward()
        return loss


@pytest.fixture(params=["eager", "graph"])
def training(request):
    """Makes a model on a device, and a function that takes a step."""

    def make(device="cpu"):
        model = Net().to(device)
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            (loss := model(x)).backward()
            optimizer.step()
            return loss

        run = step if request.param == "eager" else Step(model, optimizer)
        return model, lambda *values: run(flow.tensor(values, device=device))

    return make


SITE = r', in module Net.layers.1 \(Root\)\n  File ".*test_anomaly.py", line \d+, in forward: return x.sqrt\(\)$'


@pytest.mark.parametrize(
    ("bad", "pattern"),
    [(-1.0, r"sqrt\(float32\[2\]\) made a NaN"), (0.0, "the backward of sqrt made a NaN for its input x")],
)
def test_the_first_op_is_named_with_its_module_and_line_and_no_weight_is_harmed(training, plain, bad, pattern):
    model, step = training(plain)
    step(1.0, 1.0)  # a Graph has a plan with no checks by now
    with detect_anomaly():
        step(1.0, 1.0)
        before = bits(model.parameters())
        with pytest.raises(RuntimeError, match=f"^detect_anomaly: {pattern}{SITE}"):
            step(1.0, bad)
        assert bits(model.parameters()) == before
    step(1.0, bad)
    assert model.scale.isnan().any()


def test_the_checks_change_no_bit_and_work_under_a_budget(training, no_budget):
    def trained():
        model, step = training()
        return bits([step(1.0, 2.0), step(3.0, 1.0), model.scale])

    expected = trained()
    with detect_anomaly():
        assert trained() == expected
        with budgeted("1MB"):
            assert trained() == expected


def test_meta_has_nothing_to_check(training):
    with detect_anomaly():
        assert training("meta")[1](1.0, -1.0).is_meta


@pytest.mark.parametrize("wrap", [lambda function: function, nn.Graph.trace])
def test_a_nan_from_outside_gives_one_warning(wrap):
    function = wrap(lambda x: (x * 2 + 1).nan_to_num())
    with detect_anomaly(), pytest.warns(RuntimeWarning, match=r"mul\(float32\[1\], 2\) was given a NaN") as caught:
        assert function(flow.tensor([flow.nan])).tolist() == [0]
    assert len(caught) == 1


def test_a_graph_may_check_only_a_part_of_its_step():
    def function(x, y):
        with detect_anomaly():
            checked = x.log()
        return checked, y.log()

    graph, one = nn.Graph.trace(function), flow.ones(1)
    assert graph(one, -one)[1].isnan()
    with pytest.raises(RuntimeError, match=r"checked = x.log\(\)"):
        graph(-one, one)
    assert not flow.is_anomaly_enabled()


def test_nans_that_are_asked_for_or_never_read_are_no_anomaly():
    x = flow.zeros(3, requires_grad=True)
    with detect_anomaly(), warnings.catch_warnings(action="error"):
        flow.full([2], flow.nan)
        flow.empty(3).index_fill_(0, flow.tensor([0]), 1)  # the tests' fresh memory reads as NaN
        (x.norm() + x.prod() + x.pow(0).sum()).backward()


class Broken(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * 0 / 0


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda x: (x - 1).sqrt_(), r"sqrt_\(float32\[2\]\) made a NaN"),
        (lambda x: x.bfloat16() / x.bfloat16(), r"div\(bfloat16\[2\], bfloat16\[2\]\) made a NaN"),
        (flow.vmap(lambda x: x / x), r"div\(float32\[\], float32\[\]\) made a NaN"),
        (lambda x: Broken.apply(x), r"the backward of Broken made a NaN for its input 0\n.*Broken.apply\(x\)"),
        (lambda x: checkpoint(lambda x: x.sqrt() * 0, x), "the backward of sqrt made a NaN"),
        (lambda x: x.sqrt() - x.sqrt(), r"the gradient of a float32\[2\] leaf has a NaN: adding up"),
    ],
)
def test_each_kind_of_call_is_checked(function, pattern):
    x = flow.zeros(2, requires_grad=True)
    with detect_anomaly(), pytest.raises(RuntimeError, match=pattern):
        function(x).sum().backward()
    assert x.grad is None


def test_without_check_nan_an_error_in_backward_still_names_its_forward():
    with detect_anomaly(check_nan=False):
        assert not flow.is_anomaly_check_nan_enabled()
        y = (-flow.ones(2, requires_grad=True)).sqrt()
        y.add_(1)
        with pytest.raises(RuntimeError, match=r"(?s)modified by an inplace.*SqrtBackward.*y = \(-flow.ones"):
            y.sum().backward()


def test_the_setting_holds_for_every_thread_until_it_is_undone():
    errors = []

    def work():
        with pytest.raises(RuntimeError, match="made a NaN") as error:
            flow.log(-flow.ones(1))
        errors.append(error)

    set_detect_anomaly(True)
    try:
        with set_detect_anomaly(False):
            assert not flow.is_anomaly_enabled()
        (thread := threading.Thread(target=work)).start()
        thread.join()
    finally:
        set_detect_anomaly(False)
    detect_anomaly()(work)()
    assert len(errors) == 2
    assert not flow.is_anomaly_enabled()


def test_a_graph_names_the_line_of_a_bad_index(plain):
    class Lookups(nn.Graph):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 2).to(plain)

        def build(self, first, second):
            one = self.table(first)
            other = self.table(second)
            return one + other

    graph, good, bad = Lookups(), flow.tensor([0], device=plain), flow.tensor([5], device=plain)
    for inputs, line in (((bad, good), "one"), ((good, bad), "other")):
        with pytest.raises(IndexError, match=rf"index 5 is out of .*, in module table\n  File .* in build: {line} = "):
            graph(*inputs).tolist()
