"""Lookups, joins and resampling on a GPU: their values, their launches, and the bytes that they read."""

import pytest

import minitensor as flow
from minitensor.nn import functional as F
from tests.ops.checks import tagged
from tests.support import assert_close

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.slow]


def resized(**options):
    return lambda x: F.interpolate(x, (19, 26), **options)


def grad_of(function, which=0):
    def gradient(g, *inputs):
        inputs[which].requires_grad_()
        return flow.autograd.grad(function(*inputs), inputs[which], g)[0]

    return gradient


def sampled(x, grid):
    return F.grid_sample(x, grid, "bilinear", "zeros", False)


def floats(*shape, dtype=flow.float32):
    return lambda device: flow.randn(shape, generator=flow.Generator().manual_seed(1)).to(device, dtype)


def integers(low, high, *shape, dtype=flow.int64):
    return lambda device: flow.randint(low, high, shape, generator=flow.Generator().manual_seed(2)).to(device, dtype)


IMAGES, GRID, SAMPLES = floats(2, 8, 30, 13), floats(2, 19, 26, 2), floats(2, 8, 19, 26)
# The function, its inputs, its launches, and at most how many times over all those read the inputs' bytes.
CASES = {
    "rows": (lambda x, index: x[index], [floats(90, 64), integers(-90, 90, 90)], 1, 1.1),
    "bags": (F.embedding_bag, [integers(0, 90, 15, 6), floats(90, 64)], 2, 1.1),
    "cat": (lambda *parts: flow.cat(parts, 1), [floats(50, 24), floats(50, 24)], 1, 1),
    "roll": (lambda x: x.roll((3, 5), (2, 3)), [IMAGES], 1, 1),
    "reflect": (lambda x: F.pad(x, (2, 2, 2, 2), "reflect"), [IMAGES], 1, 1.5),
    "nearest": (resized(), [IMAGES], 3, 1.5),
    "bilinear": (resized(mode="bilinear"), [IMAGES], 3, 2),
    "channels last": (resized(mode="bicubic", antialias=True), [lambda device: tagged(IMAGES(device))], 3, 3),
    "bytes": (resized(mode="lanczos", antialias=True), [integers(0, 256, 2, 8, 30, 13, dtype=flow.uint8)], 8, 30),
    "bilinear's gradient": (grad_of(resized(mode="bilinear")), [SAMPLES, IMAGES], 3 + 5, 2),
    "grid_sample": (sampled, [IMAGES, GRID], 1, 3),
    "the grid's gradient": (grad_of(sampled, 1), [SAMPLES, IMAGES, GRID], 1 + 1, 3),
}


@pytest.mark.parametrize("name", CASES)
def test_values_launches_and_bytes(name, emulate):
    (function, makers, launches, reads), gpu = CASES[name], emulate().gpu(0)
    inputs = [make("cuda") for make in makers]
    flow.cuda.synchronize()
    gpu.profile = []
    result = function(*inputs)
    flow.cuda.synchronize()
    profile, gpu.profile = gpu.profile, None
    assert_close(result.cpu(), function(*(make("cpu") for make in makers)), atol=1e-4)
    assert len(profile) == launches
    assert sum(launch.bytes_read for launch in profile) <= reads * sum(x.nbytes for x in inputs)


def test_the_gradient_of_sampled_images():
    found, expected = (grad_of(sampled)(*(make(x) for make in (SAMPLES, IMAGES, GRID))) for x in ("cuda", "cpu"))
    assert_close(found.cpu(), expected, atol=1e-5)


@pytest.mark.parametrize("count", [20, 300])
def test_half_precision_rows_are_rounded_once(count):
    makers = floats(9, 64, dtype=flow.bfloat16), integers(-9, 9, count), floats(count, 64, dtype=flow.bfloat16)
    results = []
    for x, index, rows in ([make(device) for make in makers] for device in ("cuda", "cpu")):
        results.append(x.index_put((index,), rows, accumulate=True).float().cpu())
    assert_close(*results, rtol=0, atol=0)
