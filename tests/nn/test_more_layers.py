"""What the op table does not show of the fused ops, channel dropout, recurrent networks and containers."""

import numpy as np
import pytest

import minitensor as flow
import minitensor.nn.functional as F
from minitensor import nn
from minitensor.base import mode
from tests.support import assert_close, assert_same, to_array


def ops_of(function):
    seen = []
    with mode.using(observer=lambda op, inputs, attrs, result: seen.append((op, result))):
        function()
    return seen


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_cross_entropy_makes_nothing_as_large_as_the_logits_but_their_gradient(dtype):
    logits, labels = flow.randn(64, 5000).to(dtype).requires_grad_(), flow.randint(5000, (64,))
    weight, before = flow.rand(5000), flow.cpu.memory_allocated()
    flow.cpu.reset_peak_memory_stats()
    with flow.autocast("cpu"):
        loss = F.cross_entropy(logits, labels, weight, label_smoothing=0.1)
    assert flow.cpu.max_memory_allocated() - before < 0.1 * logits.nbytes
    loss.backward()
    assert flow.cpu.max_memory_allocated() - before < 1.1 * logits.nbytes


def test_cross_entropy_keeps_its_digits_beside_large_logits():
    logits = flow.full((1, 3), 1e7, requires_grad=True)
    (loss := F.cross_entropy(logits, flow.tensor([0]))).backward()
    assert_close(loss, np.log(3))
    assert_close(logits.grad, [[-2 / 3, 1 / 3, 1 / 3]])


def test_cross_entropy_has_a_gradient_for_its_weight():
    logits, weight = flow.randn(4, 3).double().requires_grad_(), (flow.rand(3).double() + 1).requires_grad_()
    labels = flow.tensor([0, 2, -100, 2])
    assert flow.autograd.gradcheck(lambda x, w: F.cross_entropy(x, labels, w, label_smoothing=0.2), (logits, weight))


def test_layer_norm_keeps_its_digits_beside_a_large_mean():
    assert_close(F.layer_norm(flow.tensor([-1.0, 1.0]) + 1e6, (2,), eps=0), [-1, 1])


def test_layer_norm_computes_only_the_gradients_that_are_wanted():
    loss = nn.LayerNorm(3).requires_grad_(False)(flow.randn(2, 3, requires_grad=True)).sum()
    assert [op.name for op, _ in ops_of(loss.backward) if "norm" in op.name] == ["layer_norm_grad"]


def test_autocast_on_cuda_keeps_sensitive_results_wide(cuda):
    x = flow.ones(1, 2, 2, device=cuda).half()
    with flow.autocast("cuda"):
        results = [nn.LayerNorm(2, device=cuda)(x), F.normalize(x), F.gelu(x)]
    assert [y.dtype for y in results] == [flow.float32, flow.float32, flow.float16]


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Dropout1d, (40, 5)), (nn.Dropout1d, (4, 10, 5)), (nn.Dropout2d, (4, 10, 5, 1))]
)
@pytest.mark.parametrize("inplace", [False, True])
def test_channel_dropout_drops_whole_channels(layer, shape, inplace):
    flow.manual_seed(0)
    x = flow.ones(shape, requires_grad=True)
    y = layer(0.75, inplace)(copy := x.clone())
    y.sum().backward()
    assert (y is copy) == inplace
    assert {tuple(channel) for channel in to_array(y).reshape(40, 5)} == {(0,) * 5, (4,) * 5}
    assert_same(x.grad, y)
    assert layer(0.75).eval()(x) is x


def test_instance_norm_moves_its_statistics_once_under_a_checkpoint():
    plain, checked = (nn.InstanceNorm1d(2, track_running_stats=True) for _ in range(2))
    x = flow.randn(3, 2, 4, requires_grad=True)
    plain(x)
    flow.utils.checkpoint.checkpoint(checked, x).square().sum().backward()
    assert_same(checked.running_var, plain.running_var)


@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU])
def test_a_recurrent_network_gives_the_same_bits_in_a_graph(make):
    network, x = make(3, 4, 2, bidirectional=True), flow.randn(6, 2, 3)
    assert_same(nn.Graph.trace(lambda x: network(x)[0])(x), network(x)[0])


def test_the_work_of_a_recurrent_backward_is_not_quadratic():
    def elements_written(length):
        loss = nn.RNN(4, 4)(flow.randn(length, 2, 4))[0].sum()
        results = (y if isinstance(y, tuple) else (y,) for op, y in ops_of(loss.backward) if op.kernel)
        return sum(y.numel() for each in results for y in each)

    assert elements_written(256) < 8 * 8 / 5 * elements_written(32)  # as length * log2(length) grows


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: nn.LSTM(3, 4)(flow.ones(5, 2, 2)), RuntimeError, r"LSTM: expected 3 features.*\[5, 2, 2\]"),
        (lambda: nn.LSTM(3, 4)(flow.ones(5, 2, 3), flow.ones(1, 2, 4)), RuntimeError, r"LSTM: .*not \[\[1, 2, 4\]\]"),
        (lambda: nn.GRU(3, 4)(flow.ones(5, 2, 3), flow.ones(1, 1, 4)), RuntimeError, r"GRU: .*\[1, 2, 4\]"),
        (lambda: nn.GRU(3, 4)(flow.ones(0, 2, 3)), RuntimeError, "GRU: .*no steps"),
        (lambda: nn.GRUCell(3, 4)(flow.ones(1, 2, 3)), ValueError, r"GRUCell: .*\[1, 2, 3\]"),
        (lambda: nn.GRU(3, 4, proj_size=2), ValueError, "GRU: proj_size=2"),
        (lambda: nn.RNN(3, 4, nonlinearity="gelu"), ValueError, "RNN: .*'gelu'"),
        (lambda: nn.GroupNorm(3, 4), ValueError, "GroupNorm: 4 channels"),
        (lambda: nn.BatchNorm1d(3)(flow.ones(2, 3, 4, 5)), ValueError, r"BatchNorm1d: .*\[2, 3, 4, 5\]"),
        (lambda: nn.ConvTranspose1d(1, 1, 2, 2)(flow.ones(1, 3), [8]), ValueError, r"ConvTranspose1d: .*\[8\].*\[6\]"),
        (lambda: nn.ParameterList(flow.ones(2)), TypeError, "ParameterList: .*one tensor"),
        (lambda: nn.ParameterDict({"training": 1}), KeyError, "'training' already exists"),
    ],
)
def test_refusals(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()


@pytest.mark.parametrize(
    ("make", "value"), [(nn.ModuleDict, nn.PReLU), (nn.ParameterDict, lambda: nn.Parameter(flow.ones(1)))]
)
def test_dict_containers_behave_as_dicts(make, value):
    a, b, c = value(), value(), value()
    container = make([("b", b), ("a", a)])
    container.update(make({"c": c}))
    assert list(container) == ["b", "a", "c"] and "a" in container and container.a is a
    assert container.pop("a") is a and len(container) == len(list(container.parameters())) == 2
    assert [x is y for x, y in zip(container.values(), (b, c), strict=True)] == [True, True]
    with pytest.raises(KeyError):
        container["a"]
    container.clear()
    assert not container.state_dict()


def test_a_parameter_list_makes_parameters_of_tensors():
    values = nn.ParameterList([flow.ones(2), "note"])
    values += [flow.zeros(3)]
    values[-3] = flow.ones(1)
    assert [(name, len(x)) for name, x in values.named_parameters()] == [("0", 1), ("2", 3)]
    assert values[1] == "note" and values[1:][1] is values[2]
    assert "(2): Parameter containing: [minitensor.float32 of size 3]" in repr(values)
    with pytest.raises(IndexError, match="index 3"):
        values[3]
