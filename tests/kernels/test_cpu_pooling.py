"""The CPU's pooling at sizes that the op table and the geometries do not reach."""

import numpy as np
import pytest

import minitensor as flow
from minitensor.nn import functional
from tests.ops.checks import assert_same_bits, gradients, tagged
from tests.support import assert_close

slow = pytest.mark.slow
POOLS = {
    "max": lambda x: functional.max_pool2d(x, (2, 3), (1, 2), 1, (1, 2)),
    "average": lambda x: functional.avg_pool2d(x, 3, (2, 3), 1, ceil_mode=True, count_include_pad=False),
    "adaptive-max": lambda x: functional.adaptive_max_pool2d(x, (2, 19)),
    "adaptive-average": lambda x: functional.adaptive_avg_pool2d(x, (7, 19)),
    "global": lambda x: functional.adaptive_avg_pool2d(x, 1),
}


NAMES = [name if name in ("max", "average") else pytest.param(name, marks=slow) for name in POOLS]


def outcome(pool, x):
    y = pool(x.requires_grad_())
    dy = (flow.arange(y.numel()) % 7).to(y.dtype).view(y.shape)
    return [y.detach(), *gradients([y], [x], [dy])]


def drawn(*shape):
    return flow.tensor(np.random.default_rng(0).normal(size=shape), dtype=flow.float32)


@pytest.mark.parametrize("dtype", [flow.float32, pytest.param(flow.bfloat16, marks=slow)])
@pytest.mark.parametrize("width", [53, pytest.param(4500, marks=slow)])
@pytest.mark.parametrize("name", NAMES)
def test_planes_agree_with_channels(name, width, dtype):
    x = drawn(1, 64, 5, width).to(dtype)
    pairs = zip(outcome(POOLS[name], x.view(64, 1, 5, width).clone()), outcome(POOLS[name], x), strict=True)
    for of_planes, of_channels in pairs:
        assert_close(of_planes.float().flatten(), of_channels.float().flatten())


@slow
@pytest.mark.parametrize("name", POOLS)
def test_neither_threads_nor_the_order_of_memory_change_the_bits(name, threads):
    x, results = drawn(3, 35, 23, 53), []
    for count, layout in (1, flow.clone), (2, tagged), (5, flow.clone):
        threads(count)
        results.append(outcome(POOLS[name], layout(x).detach()))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@slow
def test_the_mean_of_an_image_of_several_runs():
    x = drawn(2, 19, 23, 53)
    assert_close(POOLS["global"](tagged(x)), x.double().mean((2, 3), keepdim=True).float())
