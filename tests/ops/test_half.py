"""Half precision where it is easy to get wrong: long sums, wide ranges, and mixed dtypes."""

import numpy as np
import pytest

import minitensor as flow
import minitensor.nn.functional as F
from minitensor.base.dtypes import bfloat16, finfo, float16, float32
from tests.ops import references
from tests.ops.table.row import tensor
from tests.support import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("device")
halves = pytest.mark.parametrize("dtype", [float16, pytest.param(bfloat16, marks=pytest.mark.slow)], ids=str)

MANY = 2**17  # more than the largest float16


def half(values):
    return tensor(values, dtype=float32).to(float16)


def assert_rounded(actual, expected, dtype=float16):
    assert actual.dtype is dtype
    assert_close(actual.float().cpu(), expected, finfo(dtype).eps, finfo(dtype).eps * finfo(dtype).tiny)


def test_long_reductions_do_not_overflow():
    x = half(np.tile([1.0, 5.0], MANY // 2))
    assert_rounded(x.mean(), 3)
    assert_rounded(x.var(correction=0), 4)
    assert_rounded(half([-1000, 1000]).std(correction=0), 1000)


@pytest.mark.parametrize("reduce", [flow.mean, flow.amax])
def test_gradients_of_long_reductions(reduce):
    x = half(np.ones(MANY)).requires_grad_()
    reduce(x).backward(half(1024))
    assert_rounded(x.grad, np.full(MANY, 1024 / MANY))


def test_losses_do_not_overflow():
    scores, labels = half(np.zeros((MANY, 2))), tensor(np.zeros(MANY, "int64"))
    assert_rounded(F.cross_entropy(scores, labels), np.log(2))
    assert_rounded(F.nll_loss(scores - 3, labels, half([2, 1])), 3)
    assert_rounded(F.mse_loss(half([300, 0, 0, 0]), half([0, 0, 0, 0])), 22500)


def test_numbers_are_rounded_to_compare_but_not_to_compute():
    assert (half([0.1]) == 0.1).item()
    assert_rounded(half([2**-10]) * 2**20, [1024])


@halves
def test_rand_stays_below_one(dtype, device):
    x = flow.rand(MANY, dtype=dtype, device=device).float()
    assert x.max().item() == 1 - finfo(dtype).eps / 2
    assert x.mean().item() == pytest.approx(0.5, abs=0.01)


@halves
def test_batch_norm_with_float32_parameters(dtype):
    rng = np.random.default_rng(0)
    x, g = (tensor(rng.normal(3, scale, (4, 8, 5, 5))).to(dtype) for scale in (300, 1))
    outcomes = []
    for kind in (dtype, float32):
        mean, variance, weight, bias = (tensor(np.linspace(1, 2, 8), dtype=float32) for _ in range(4))
        leaves = [leaf.requires_grad_() for leaf in (x.to(kind).detach(), weight, bias)]
        y = F.batch_norm(leaves[0], mean, variance, weight, bias, training=True)
        outcomes.append([y, *flow.autograd.grad(y, leaves, g.to(kind)), mean, variance])
    for actual, expected, kind in zip(*outcomes, [dtype] * 2 + [float32] * 4, strict=True):
        assert actual.dtype is kind
        assert_close(actual.float().cpu(), expected.cpu(), max(finfo(kind).eps, 1e-5), 1e-6)


def test_batch_norm_refuses_vectors_of_two_dtypes():
    with pytest.raises(RuntimeError, match=r"batch_norm: .*running_mean is float32.*weight is float16"):
        F.batch_norm(half(np.ones((2, 1))), tensor([0.0]), tensor([1.0]), half([1]))


def test_batch_statistics_with_a_large_mean_and_an_odd_corner():
    x = np.random.default_rng(0).normal(1e4, 1, (8, 4, 32, 32)).astype("float32")
    x[0, :, 0, 0] += 100
    mean, variance = (tensor(np.zeros(4, "float32")) for _ in range(2))
    y = F.batch_norm(tensor(x), mean, variance, training=True, momentum=1.0)
    x = x.astype("float64")
    assert_same(mean.cpu(), x.mean((0, 2, 3)).astype("float32"))
    assert_close(variance.cpu(), x.var((0, 2, 3), ddof=1), 1e-5, 0)
    assert_close(y.cpu(), references.batch_norm(x), 1e-5, 1e4 * finfo(float32).eps)


def test_an_operand_of_another_dtype_is_not_rounded_first():
    x = half([35_000.0])
    assert_rounded(x / tensor(70_000), [35_008 / 70_000])
    assert_rounded(x / tensor([70_000]), [35_008 / 70_000])
    assert_rounded(x.mul_(tensor(1e-8, dtype=float32)), [35_008e-8])
    assert_same((half([0.1]) == tensor(0.1, dtype=float32)).cpu(), [True])


def test_the_gradient_of_a_wider_scalar_is_not_summed_in_half_precision():
    scale, divisor = (tensor(value, dtype=float32).requires_grad_() for value in (1.0, 1e5))
    x = half(np.full(100, 1000.0))
    (x * scale).backward(x)
    (x / divisor).backward(half(np.ones(100)))
    assert_close([scale.grad.item(), divisor.grad.item()], [1e8, -1e-5], atol=0)


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (flow.addmm, (1, 1), (1, 1)),
        (flow.baddbmm, (1, 1, 1), (1, 1, 1)),
        (flow.addbmm, (1, 1, 1), (1, 1, 1)),
        (flow.addmv, (1, 1), (1,)),
        (flow.addr, (1,), (1,)),
    ],
)
def test_a_product_is_scaled_before_it_is_rounded(function, left, right):
    a, b = (half(np.full(shape, 512.0)).requires_grad_() for shape in (left, right))
    (result := function(half([1.0]), a, b, alpha=2**-9).flatten()).backward()
    assert_rounded(flow.cat([result, a.grad.flatten(), b.grad.flatten()]).detach(), [513, 1, 1])


def test_the_gradients_of_a_reused_tensor_are_rounded_once():
    x = half([1.0]).requires_grad_()
    sum(x * factor for factor in [2**-12] * 8 + [1]).backward()  # which come in the reverse order
    assert_same(x.grad.cpu(), [1 + 2**-9])


def test_a_channel_that_overflows_leaves_its_running_statistics_alone():
    running = [tensor(np.ones(3), dtype=float32) for _ in range(2)]
    F.batch_norm(half([[np.inf, np.nan, 1.0], [0.0, 0.0, 5.0]]), *running, training=True, momentum=0.5)
    assert_same(flow.stack(running).cpu(), [[1, 1, 2], [1, 1, 4.5]])
