import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minitensor as flow
from minitensor.core.apply import apply
from minitensor.ops.fusion.products import CONV2D_FUSED, CONV2D_INPUT_GRAD_FUSED
from minitensor.vm.executor import prepared
from minitensor_kernels.cpu import target, winograd
from minitensor_kernels.cpu.winograd_transforms import FIVE, FOUR
from minitensor_kernels.window import Axis
from tests.ops import references
from tests.ops.checks import contiguous, gapped, gradients, transposed
from tests.support import to_array

ONE = 1, 1
MOST_ERROR = 1e-5  # of any element, as a share of the largest


@pytest.fixture(params=[FOUR, pytest.param(FIVE, marks=pytest.mark.slow)], ids=["4 x 4", "5 x 5"])
def always(request, monkeypatch):
    """Winograd at any size, in so many parts that small images have several. Gives the side of a tile."""
    monkeypatch.setattr(winograd, "_scheme_for", lambda *shapes: request.param)
    monkeypatch.setattr(winograd, "_is_less_work", lambda *shapes: True)
    monkeypatch.setattr(winograd, "_TILES_AT_ONCE", 12)
    monkeypatch.setattr(winograd, "_DEPTH_BLOCK", 32)
    monkeypatch.setattr(winograd, "_WEIGHTS_AT_ONCE", 1024)
    prepared.clear()
    yield request.param.outputs
    prepared.clear()


def errors(images, channels, filters, sides, padding, layout=contiguous, dilation=ONE):
    """Of the result and of each gradient, against float64."""
    random = np.random.default_rng(0)
    shapes = (images, channels, *sides), (filters, channels, 3, 3), (filters,)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    arrays[0] = arrays[0].clip(0)  # as after a ReLU, whose mean the transforms must cancel
    inputs = [layout(array).detach().requires_grad_() for array in arrays]
    y = flow.conv2d(*inputs, padding=padding, dilation=dilation)
    dy = random.standard_normal(y.shape, np.float32)
    x, weight, bias = (array.astype(np.float64) for array in arrays)
    exact = references.conv2d(x, weight, bias, ONE, padding, dilation)
    exact = exact, *references.conv2d_grads(dy.astype(np.float64), x, weight, ONE, padding, dilation, 1)
    found = y, *gradients([y], inputs, [layout(dy)])
    return [abs(to_array(ours) - truth).max() / abs(truth).max() for ours, truth in zip(found, exact, strict=True)]


def test_any_image_padding_and_layout(always):
    widths, sides, paddings = st.sampled_from([16, 48, 80, 144]), st.integers(3, 14), st.integers(0, 3)

    @settings(max_examples=30)
    @given(
        *(st.integers(1, 3), widths, widths, st.tuples(sides, sides), st.tuples(paddings, paddings)),
        st.sampled_from([contiguous, transposed, gapped]),
    )
    def check(images, channels, filters, size, padding, layout):
        assert max(errors(images, channels, filters, size, padding, layout)) < MOST_ERROR

    check()


@pytest.mark.parametrize(
    ("sides", "padding", "dilation"),
    [((13, 18), (2, 2), (2, 2)), ((11, 14), (0, 5), (1, 3)), ((2, 9), (4, 1), (4, 2))],
)
def test_a_dilated_window(sides, padding, dilation, always):
    assert max(errors(2, 16, 48, sides, padding, dilation=dilation)) < MOST_ERROR


@pytest.mark.parametrize(
    ("side", "channels"), [(56, 64), (28, 128), (14, 256), pytest.param(7, 512, marks=pytest.mark.slow)]
)
def test_the_error_on_resnet_layers(side, channels, monkeypatch):
    chosen, pays = [], winograd.pays
    monkeypatch.setattr(winograd, "pays", lambda *shapes: chosen.append(pays(*shapes)) or chosen[-1])
    prepared.clear()
    found = errors(max(112 // side // 2, 1) * (1 + (side == 7)), channels, channels, (side, side), ONE)
    print(f"Winograd at {side} px: forward, input and weight gradient", *(f"{error:.1e}" for error in found[:3]))
    assert chosen == [True] * 3 and max(found) < MOST_ERROR


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16], ids=str)
def test_half_precision_is_float32_rounded_once(dtype, always):
    x, weight, bias, dy = (flow.randn(s).to(dtype) for s in [(2, 48, 9, 10), (80, 48, 3, 3), (80,), (2, 80, 9, 10)])
    results = []
    for kind in (dtype, flow.float32):
        inputs = [tensor.to(kind).detach().requires_grad_() for tensor in (x, weight)]
        y = flow.conv2d(*inputs, bias.to(kind), padding=1)
        results.append([y, *flow.autograd.grad(y, inputs, dy.to(kind))])
    assert [flow.equal(narrow, wide.to(dtype)) for narrow, wide in zip(*results, strict=True)] == [True] * 3


@pytest.mark.parametrize("order", [(1, 2, 3, 0), (0, 2, 3, 1), (1, 0, 2, 3), (2, 3, 1, 0), (0, 1, 3, 2)])
def test_the_order_of_the_weights_in_memory_changes_no_bit(order, always):
    x, weight = flow.randn(2, 48, 9, 10, requires_grad=True), flow.randn(80, 48, 3, 3)
    results = []
    for filters in (weight, weight.permute(order).contiguous().permute(*np.argsort(order).tolist())):
        y = flow.conv2d(x, filters, padding=1)
        results.append([y, *flow.autograd.grad(y, x, y.detach())])
    assert all(map(flow.equal, *results))


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
def test_an_epilogue_has_the_bits_of_the_separate_ops(dtype, always):
    shapes = (2, 80, 9, 10), (2, 80, 9, 10), (80, 80, 3, 3), (80,)
    x, residual, weight, bias = (flow.randn(shape).to(dtype) for shape in shapes)
    window = (Axis(3, 1, 1),) * 2
    y = flow.conv2d(x.requires_grad_(), weight, bias, padding=1)
    (dx,) = flow.autograd.grad(y, x, dy := y.detach())
    with flow.no_grad():
        assert flow.equal(apply(CONV2D_FUSED, (x, weight, bias, residual), (window, 1, True)), (y + residual).relu())
        assert flow.equal(apply(CONV2D_INPUT_GRAD_FUSED, (dy, weight, residual), (x.shape, window, 1)), dx + residual)


def test_the_number_of_threads_changes_no_bit(threads):
    x, weight = flow.randn(3, 64, 30, 30, requires_grad=True), flow.randn(96, 64, 3, 3, requires_grad=True)
    results = []
    for count in (1, 5):
        threads(count)
        y = flow.conv2d(x, weight)
        results.append([y, *flow.autograd.grad(y, (x, weight), y.detach())])
    assert all(map(flow.equal, *results))


@pytest.mark.parametrize(("count", "cache_bytes"), [(2, 1 << 20), (3, 1 << 12), (7, 1 << 18), (16, 1 << 25)])
def test_the_cut_into_tasks_changes_no_bit(count, cache_bytes, threads, monkeypatch):
    """The last block of the tiles, of the filters and of the channels is shorter than the others."""
    shapes = (5, 304, 13, 18), (208, 304, 3, 3), (208,), (5, 208, 13, 18)
    x, weight, bias, residual = map(flow.randn, shapes)

    monkeypatch.setattr(winograd, "_is_less_work", lambda *shapes: True)

    def forward():
        prepared.clear()
        return apply(CONV2D_FUSED, (x, weight, bias, residual), ((Axis(3, 1, 1),) * 2, 1, True))

    threads(1)
    expected = forward()
    threads(count)
    monkeypatch.setattr(target, "level2_cache_bytes", lambda: cache_bytes)
    assert flow.equal(forward(), expected)


@pytest.mark.parametrize("dilation", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_thread_that_keeps_all_the_filters_changes_no_bit(dilation, threads, monkeypatch):
    shapes = (3, 112, 31, 35), (80, 112, 3, 3), (80,), (3, 80, 31, 35)
    given, results = [*map(flow.randn, shapes)], []
    for count, is_kept in (1, False), (1, True), (5, True):
        threads(count)
        monkeypatch.setattr(winograd, "_keeps_filters", lambda *sizes, answer=is_kept: answer)
        prepared.clear()
        results.append(apply(CONV2D_FUSED, given, ((Axis(3, 1, dilation, dilation),) * 2, 1, True)))
    prepared.clear()
    assert flow.equal(*results[:2]) and flow.equal(*results[1:])


def test_an_infinity_spoils_only_its_own_tiles(always):
    x = flow.ones(2, 16, 12, 12)
    x[0, 3, always + 1, always + 1] = float("inf")
    is_spoilt = ~flow.conv2d(x, flow.ones(16, 16, 3, 3), padding=1).isfinite()
    tile = is_spoilt[0, :, always : 2 * always, always : 2 * always]
    assert tile[:, :3, :3].all() and is_spoilt.sum() == tile.sum()
