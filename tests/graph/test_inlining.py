"""Norms, softmax and rotary embeddings that are written from small ops."""

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn import functional as F
from minitensor_kernels.cpu import launcher
from tests.graph.support import Inference, layout_of, least_budget, ops_of
from tests.support import assert_close, bits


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
    assert device != "cpu" or len(launcher.disassemble(call.launch)) == 1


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
        results, expected = seeded(nn.Graph.trace(step), *given), seeded(step, *given)
        for ours, theirs in zip(results, expected, strict=True):
            assert_close(ours, theirs, 1e-4, 1e-4)
        if function in ROTARIES:
            assert all(map(flow.equal, results, expected))


@pytest.mark.slow
@pytest.mark.parametrize(("function", "count"), [(rms_norm, 3), (layer_norm, 3), (masked_softmax, 3), (rotary, 2)])
def test_launches_of_a_step_on_a_gpu(function, count, emulate):
    """One each way, and one that ends the sums for a weight."""
    gpu = emulate(run_kernels=False).gpu(0)
    graph, given = nn.Graph.trace(with_gradients(function)), inputs("cuda", (8, 16, 16, 128))
    results, before = graph(*given), gpu.launches
    graph(*given)
    assert gpu.launches - before == count + len(given) + len(results)  # which are copied in and out


@pytest.mark.slow
@pytest.mark.parametrize("function", [rms_norm, group_norm, rotary])
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_neither_threads_nor_a_budget_change_a_bit_under_compile(function, dtype, request):
    def step(function, device):
        return with_gradients(function)(*inputs(device, (4, 6, 37, 130), dtype))

    threads = flow.get_num_threads()
    request.addfinalizer(lambda: flow.set_num_threads(threads))
    compiled = flow.compile(function, fullgraph=True)
    first = step(compiled, "cpu")
    for ours, theirs in zip(first, step(function, "cpu"), strict=True):
        assert_close(ours.float(), theirs.float(), 0, 16 * flow.finfo(dtype).eps * theirs.abs().max().item())
    for count in 1, 2, 5:
        flow.set_num_threads(count)
        assert bits(step(compiled, "cpu")) == bits(first)
    assert bits(step(flow.compile(function, fullgraph=True), "cpu+remat")) == bits(first)


def test_what_strides_cannot_follow_is_stored():
    def function(x, other):
        joined = flow.cat([x[..., :3].sin(), x[..., 3:] * other[3:]], -1)
        return joined.view(2, 4, 40, 5) * x.view(2, 4, 40, 5)

    graph, given = nn.Graph.trace(function), [x.detach() for x in inputs("cpu")]
    assert bits([graph(*given)]) == bits([function(*given)])
    (call,) = layout_of(graph).main.calls
    assert call.workspace_size == given[0].nbytes


def heads(x, gain):
    q, k, v = (x * gain).view(2, 5, 4, 40).permute(2, 0, 1, 3)[:3].unbind()
    return q @ k.mT @ v


def overlapping(x, gain):
    y = x * gain
    return y[:, :2].sin() @ y[:, 1:3].mT @ y[:, 2:].cos()


@pytest.mark.parametrize("function", [heads, pytest.param(overlapping, marks=pytest.mark.slow)])
def test_the_gradients_of_large_slices_are_written_into_one_buffer(function):
    graph, given = nn.Graph.trace(step := with_gradients(function)), inputs("cpu")
    assert all(map(flow.equal, graph(*given), step(*given)))
    assert ("add_" in ops_of(graph)) == (function is overlapping)


@pytest.mark.slow
def test_without_fusion_the_gradient_of_a_split_has_eager_modes_zeros():
    def step(x, seed):
        x = x.detach().requires_grad_()
        return flow.autograd.grad(x.chunk(2), x, seed.chunk(2))

    graph, x = nn.Graph.trace(step), flow.full((4, 6), -0.0, dtype=flow.bfloat16)
    graph.config.enable_fusion(False)
    assert bits(graph(x, x.clone())) == bits(step(x, x))


def across_rows(x):
    return (x * x.sum(-1)).amin(-1)


def in_rows_that_are_cut_otherwise(x):
    y = x.view(2, 3, 6) * x[:2, None]
    z = (y - y.sum(-1, keepdim=True)).view(3, 2, 6) * x[:3, None]
    return z.sum(-1)


@pytest.mark.parametrize(
    "function", [across_rows, pytest.param(in_rows_that_are_cut_otherwise, marks=pytest.mark.slow)]
)
def test_a_fold_reads_totals_that_do_not_follow_its_rows(function):
    x = flow.randn(6, 6)
    assert_close(nn.Graph.trace(function)(x), function(x), 1e-5, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("function", [across_rows, in_rows_that_are_cut_otherwise])
def test_so_does_one_on_a_gpu(function, cuda):
    x = flow.randn(6, 6)
    assert_close(nn.Graph.trace(function)(x.to(cuda)).cpu(), function(x), 1e-5, 1e-5)


def test_a_norm_of_no_rows_has_gradients():
    step = with_gradients(lambda x, gain: F.layer_norm(x, 40, gain) * 2)
    given = inputs("cpu", (0, 3, 40))
    assert bits(nn.Graph.trace(step)(*given)) == bits(step(*given))


def test_a_broadcast_value_is_not_computed_for_each_of_its_readers():
    graph = nn.Graph.trace(lambda x, angles: x * flow.cat([angles[:20], angles[:20]]).cos())
    graph._compile(*(x.detach() for x in inputs("cpu")))
    assert ops_of(graph) == ["cat+cos", "mul"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(200, 64), nn.Parameter(flow.ones(64))

    def forward(self, x):
        return rms_norm(self.linear(x), self.gain)


def test_inlined_ops_and_packed_weights_are_saved_and_loaded():
    graph, x = Inference(model := Block()), flow.randn(20, 200)
    expected = bits([graph(x)])
    (loaded := nn.Graph()).load_runtime_state_dict(graph.runtime_state_dict(with_eager=True))
    assert bits([loaded(x)]) == expected and ops_of(loaded) == ["linear_packed", "pow_two+mean+add+rsqrt+mul+mul"]
    (tight := Inference(model)).config.set_memory_budget(least_budget(Inference(model), x))
    assert bits([tight(x)]) == expected


def test_a_smooth_activation_after_batch_norm_keeps_its_bits_and_takes_no_room():
    norm, convolution, x = nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1), flow.randn(4, 8, 32, 32)

    def step(x):
        y = F.silu(norm((made := convolution(x)) * 1))
        return flow.autograd.grad(y * y.mean((2, 3), keepdim=True), (made, norm.weight), y.detach())

    graph = nn.Graph.trace(step)
    assert bits(graph(x)) == bits(step(x))
    (call,) = (x for x, name in zip(layout_of(graph).main.calls, ops_of(graph), strict=True) if "norm_grad" in name)
    assert call.workspace_size < x.nbytes // 8


@pytest.mark.parametrize("dim", [0, 1])
def test_a_fold_reads_a_position_that_is_the_same_along_its_row(dim):
    def masked_totals(x):
        return (x.exp().tril() * x).sum(dim), (x * 2).triu(1).softmax(dim)

    x = flow.randn(20, 24)
    for actual, expected in zip(nn.Graph.trace(masked_totals)(x), masked_totals(x), strict=True):
        assert_close(actual, expected)
