"""Direct convolution on the CPU, with each feed of its lanes. Values are small integers, whose sums are exact."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import minitensor as flow
from minitensor.vm.executor import prepared_apart
from minitensor_kernels.cpu import direct
from tests.ops import references
from tests.ops.checks import assert_same_bits, gradients
from tests.ops.test_geometries import pairs, whole
from tests.support import assert_same

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(direct, "LEAST_PRODUCTS", 0)
    with prepared_apart():
        yield


def passes(x, weight, bias, dy, how, dtype, is_tagged):
    inputs = [flow.tensor(a).to(dtype).requires_grad_() for a in (x, weight, bias)]
    y = flow.conv2d(flow.nn.functional.max_pool2d(inputs[0], 1) if is_tagged else inputs[0], *inputs[1:], *how)
    return [y.detach(), *gradients([y], inputs, [flow.tensor(dy).to(dtype)])]


def check(groups, channels, filters, image, taps, stride, padding, dilation, dtype, is_tagged):
    shapes = (2, groups * channels, *image), (groups * filters, channels, *taps), (groups * filters,)
    x, weight, bias = (whole(shape, "float64") for shape in shapes)
    y = references.conv2d(x, weight, bias, *(how := (stride, padding, dilation, groups)))
    dy = whole(y.shape, "float64")
    expected = y, *references.conv2d_grads(dy, x, weight, *how)
    for ours, theirs in zip(passes(x, weight, bias, dy, how, dtype, is_tagged), expected, strict=True):
        assert_same(ours.double(), flow.tensor(theirs).to(dtype).double())


@pytest.mark.parametrize("dtype", [flow.float32, *(pytest.param(x, marks=slow) for x in (flow.bfloat16, flow.float64))])
@pytest.mark.parametrize(
    ("groups", "channels", "filters", "taps", "stride"),
    [
        (35, 1, 1, 3, 1),
        (9, 4, 4, 3, 1),
        (1, 3, 20, 3, 1),  # and its input gradient is summed
        pytest.param(32, 1, 1, 7, 2, marks=slow),
        pytest.param(7, 1, 3, 5, 2, marks=slow),
        pytest.param(4, 8, 8, 3, 2, marks=slow),
        pytest.param(3, 24, 24, 9, 1, marks=slow),
        pytest.param(2, 38, 2, 4, 3, marks=slow),
        pytest.param(1, 1, 16, 2, 1, marks=slow),
    ],
)
def test_all_three_passes(groups, channels, filters, taps, stride, dtype):
    check(groups, channels, filters, (9, 29), (2, taps), (1, stride), (1, taps // 2), (1, 1), dtype, groups > 1)


def test_blocks_interleave_for_a_dilated_window():
    check(1, 3, 20, (1, 203), (1, 3), (1, 1), (0, 2), (1, 3), flow.float32, False)


@slow
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([(1, 2, 5), (1, 17, 2), (19, 1, 1), (5, 1, 2), (6, 3, 2), (2, 16, 16)]),
    pairs(0, 20),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 4),
    pairs(1, 2),
    st.sampled_from([flow.float32, flow.bfloat16, flow.float16]),
    st.booleans(),
)
def test_any_geometry(sizes, room, taps, stride, padding, dilation, dtype, is_tagged):
    axes = zip(room, taps, dilation, padding, strict=True)
    image = [max((size - 1) * gap + 1 - 2 * side, 1) + extra for extra, size, gap, side in axes]
    check(*sizes, image, taps, stride, padding, dilation, dtype, is_tagged)


@slow
@pytest.mark.parametrize(("groups", "channels", "filters"), [(35, 1, 1), (9, 4, 4), (1, 3, 20)])
def test_neither_threads_nor_the_order_of_memory_change_the_bits(groups, channels, filters, threads):
    shapes = (6, groups * channels, 41, 29), (groups * filters, channels, 2, 3), (groups * filters,)
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in (*shapes, (6, groups * filters, 42, 29))]
    results = []
    for count, is_tagged in (1, False), (2, True), (5, False):
        threads(count)
        results.append(passes(*arrays, (1, 1, 1, groups), flow.float32, is_tagged))
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])
