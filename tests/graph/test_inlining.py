"""Norms, softmax and rotary embeddings that are written from small ops."""

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn import functional as F
from tests.graph.support import layout_of, ops_of
from tests.support import assert_close


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * flow.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rms_norm_by_length(x, gain):
    return x / (x.norm(dim=-1, keepdim=True) * x.shape[-1] ** -0.5 + 1e-6) * (1 + gain)


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdim=True)
    return centred / flow.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-6) * gain + 1


def layer_norm_by_variance(x, gain):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, unbiased=False, keepdim=True) + 1e-6).rsqrt() * gain


def group_norm(x, gain):
    groups = x.view(len(x), 2, -1)
    groups = (groups - groups.mean(2, keepdim=True)) / (groups.var(2, keepdim=True) + 1e-6).sqrt()
    return F.silu(groups.view(x.shape) * gain[: x.shape[1], None, None])


def softmax(x, gain):
    weights = (x * gain - (x * gain).amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True)


def softmax_by_max(x, gain):
    weights = (x + gain - (x + gain).max(-1, keepdim=True).values.detach()).exp()
    return weights / weights.sum(-1).unsqueeze(-1)


def masked_softmax(x, gain):
    return F.dropout((x * 0.125 + gain).softmax(-1), 0.25)


def rotary(x, angles):
    x, half = x.transpose(1, 2), x.shape[-1] // 2
    return x * angles.detach() + flow.cat((-x[..., half:], x[..., :half]), -1) * angles.detach()


def interleaved_rotary(x, angles):
    return x * angles.detach() + flow.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * angles.detach()


def rotary_by_halves(x, angles):
    (first, second), (cos, sin) = x.chunk(2, -1), angles.detach().chunk(2)
    return flow.cat((first * cos - second * sin, second * cos + first * sin), -1)


NORMS = [rms_norm, rms_norm_by_length, layer_norm, layer_norm_by_variance, group_norm]
SOFTMAXES = [softmax, softmax_by_max, masked_softmax]
ROTARIES = [rotary, interleaved_rotary, rotary_by_halves]


def inputs(device, shape=(2, 4, 5, 40), dtype=flow.float32):
    flow.manual_seed(0)
    return [flow.randn(size).to(device, dtype).requires_grad_() for size in (shape, shape[-1])]


def with_gradients(function):
    def run(x, other):
        y = function(x, other)
        return y, *filter(lambda x: x is not None, flow.autograd.grad(y, (x, other), y.detach(), allow_unused=True))

    return run


def seeded(function, *given):
    flow.manual_seed(1)
    return function(*given)


def assert_one_pass(function, device):
    given = [x.detach() for x in inputs(device)]
    graph = nn.Graph.trace(function)
    assert_close(seeded(graph, *given), seeded(function, *given), 1e-5, 1e-6)
    (call,) = (call for call in layout_of(graph).main.calls if call.outputs[0].numel > given[1].numel())
    assert call.workspace_size == 0


@pytest.mark.parametrize("function", [rms_norm, group_norm, softmax, rotary])
def test_small_ops_become_one_pass(function):
    assert_one_pass(function, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("function", NORMS + SOFTMAXES + ROTARIES)
def test_any_spelling_becomes_one_pass_on_both_devices(function, cuda):
    for device in "cpu", cuda:
        assert_one_pass(function, device)


@pytest.mark.slow
@pytest.mark.parametrize("function", NORMS + SOFTMAXES + ROTARIES)
def test_gradients_on_both_devices(function, cuda):
    for device in "cpu", cuda:
        step, given = with_gradients(function), inputs(device)
        results, expected = seeded(graph := nn.Graph.trace(step), *given), seeded(step, *given)
        print(function.__name__, device, ops_of(graph))
        for ours, theirs in zip(results, expected, strict=True):
            assert_close(ours, theirs, 1e-4, 1e-4)
        if function in ROTARIES:
            assert all(map(flow.equal, results, expected))
