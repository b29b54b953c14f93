"""`interpolate` and `grid_sample`, at sizes that take their kernels down each path."""

import numpy as np
import pytest

import minitensor as flow
from minitensor.nn import functional as F
from tests.ops.checks import tagged
from tests.ops.table.volumes import sampled
from tests.ops.test_moves import repeatable, slow, values  # noqa: F401
from tests.support import assert_close, assert_same, bits


def matrix(old, new, mode, antialias):
    """The weight of each input for each output."""
    step, inputs, outputs = old / new, np.arange(old), np.arange(new)[:, None]
    if mode == "nearest":
        weights = inputs == np.floor(outputs.astype("float32") * np.float32(step))
    elif mode == "area":
        weights = (inputs >= outputs * old // new) & (inputs < -(-(outputs + 1) * old // new))
    else:
        weights = np.maximum(1 - abs(inputs - ((outputs + 0.5) * step - 0.5)) / (max(step, 1) if antialias else 1), 0)
    return weights / weights.sum(1, keepdims=True)


def through(x, matrices):
    for dim, weights in enumerate(matrices, 2):
        x = np.moveaxis(np.tensordot(x, weights, (dim, 1)), -1, dim)
    return x


@pytest.mark.parametrize(
    ("shape", "size", "mode", "antialias"),
    [
        ((2, 19, 23, 37), (50, 67), "bilinear", False),
        slow((1, 3, 70, 1500), (9, 700), "bilinear", True),
        slow((1, 70, 9, 200), (31, 3), "bilinear", True),
        slow((2, 5, 40, 33), (40, 70), "bilinear", False),
        slow((2, 5, 40, 33), (7, 33), "bilinear", False),
        slow((2, 19, 23, 37), (50, 17), "nearest", False),
        slow((2, 19, 23, 37), (9, 90), "nearest", False),
        slow((2, 19, 23, 37), (5, 50), "area", False),
        slow((1, 1, 3000), (700,), "linear", False),
        slow((1, 9, 2, 1), (2, 900), "bilinear", False),
        slow((2, 3, 9, 10, 11), (20, 10, 5), "trilinear", False),
    ],
    ids=str,
)
def test_interpolate(shape, size, mode, antialias, repeatable):  # noqa: F811
    matrices = [matrix(*sides, mode, antialias) for sides in zip(shape[2:], size, strict=True)]
    x, g = values(*shape), values(*shape[:2], *size)

    def both(x, g):
        y = F.interpolate(x := x.detach().requires_grad_(), size, mode=mode, antialias=antialias)
        return flow.cat([y.detach().flatten(), flow.autograd.grad(y, x, g)[0].flatten()])

    expected = through(x.numpy(), matrices), through(g.numpy(), [each.T for each in matrices])
    found = repeatable(lambda: both(x, g))
    # A place of up to 3,000 is known to float32's digits, and the values differ by about 100.
    assert_close(found, np.concatenate([each.ravel() for each in expected]), atol=2e-4 * max(*shape, *size) / 2)
    if len(shape) == 4:
        assert bits([both(tagged(x), tagged(g))]) == bits([found])
        assert bits([both(F.pad(x, (1, 2, 3, 4))[..., 3:-4, 1:-2], g)]) == bits([found])


@pytest.mark.slow
def test_a_weight_of_zero_leaves_an_infinity_out():
    x = flow.tensor([[[1.0, np.inf, 3.0]]])
    assert F.interpolate(x, 5, mode="linear", align_corners=True).tolist() == [[[1, np.inf, np.inf, np.inf, 3]]]


@pytest.mark.slow
def test_the_nearest_pixel_keeps_its_bits():
    x = flow.tensor([[[[-0.0, np.nan]]]]).bfloat16()
    assert bits([F.interpolate(x, scale_factor=2)]) == bits([x.repeat_interleave(2, 2).repeat_interleave(2, 3)])


@pytest.mark.parametrize(("channels", "counts"), [slow(3, (37, 41)), slow(21, (37, 41)), slow(21, (2, 3))], ids=str)
def test_grid_sample(channels, counts, repeatable):  # noqa: F811
    x, grid, g = values(3, channels, 19, 23), values(3, *counts, 2) / 70, values(3, channels, *counts)

    def results(x, grid, g):
        leaves = [each.detach().requires_grad_() for each in (x, grid)]
        y = F.grid_sample(*leaves, align_corners=False)
        return y.detach(), *flow.autograd.grad(y, leaves, g)

    y, dx, dgrid = (repeatable(lambda: results(x, grid, g)[which]) for which in range(3))  # noqa: B023
    assert bits(results(tagged(x), grid, tagged(g))) == bits([y, dx, dgrid])
    images, points, seeds = (each.double().numpy() for each in (x, grid, g))
    assert_close(y, sampled(images, points), atol=1e-3)
    other = values(1, *x.shape)[0].double().numpy()
    assert_close((dx.numpy() * other).sum(), (sampled(other, points) * seeds).sum(), rtol=1e-4)
    for axis, nudge in enumerate(1e-9 * np.eye(2)):
        slopes = ((sampled(images, points + nudge) - sampled(images, points)) * seeds).sum(1) / 1e-9
        assert_close(dgrid[..., axis], slopes, rtol=1e-3, atol=1e-5 * abs(slopes).max())


@pytest.mark.slow
def test_a_point_that_is_not_a_number_reads_no_memory_outside_the_image():
    grid = flow.tensor([[[[np.nan, 0.0], [np.inf, -np.inf], [1e30, 0.0]]]])
    assert_same(F.grid_sample(flow.ones(1, 1, 2, 2), grid, "bilinear", "border", False), np.ones((1, 1, 1, 3)))
