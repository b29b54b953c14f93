import math

import numpy as np
import pytest

import minitensor as flow
from minitensor.core.apply import apply
from minitensor.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from minitensor.ops.optim.grad_scaling import PARTIAL_SUMS
from tests.support import assert_close, assert_same


def owners(*gradients):
    parameters = [flow.zeros_like(gradient) for gradient in gradients]
    for x, gradient in zip(parameters, gradients, strict=True):
        x.grad = gradient
    return parameters


@pytest.mark.parametrize("order", [1, 2, math.inf, -math.inf])
def test_a_norm_counts_every_element_of_many_tensors_once(order):
    tensors = [flow.randn(size, dtype=flow.float64 if size % 7 else flow.float32) for size in (*range(140), 5000)]
    expected = np.linalg.norm(np.concatenate([x.numpy() for x in tensors]), order)
    assert_close(get_total_norm(tensors, order), expected, rtol=1e-12, atol=0)


def test_large_tensors_among_small_ones_count_once_and_give_the_same_bits_in_any_company():
    tensors = [flow.randn(size) for size in (5, 300_001, 270_000, 4100, 9, 262_145)]
    tensors[2] = tensors[2].view(900, 300).t()
    assert_close(get_total_norm(tensors), np.linalg.norm(np.concatenate([x.double().flatten() for x in tensors])))
    together, *apart = (apply(PARTIAL_SUMS, (*some, 2.0), ("square",)) for some in [tensors, *zip(tensors)])
    assert_same(together, flow.cat(apart))


def test_a_norm_takes_as_few_launches_for_many_tensors_as_for_two(emulate):
    gpu, counts = emulate().gpu(0), []
    for count in (2, 20):
        tensors = [flow.ones(100).cuda() for _ in range(count)]
        flow.cuda.synchronize()
        before = gpu.launches
        assert get_total_norm(tensors).item() == pytest.approx(math.sqrt(100 * count))
        counts.append(gpu.launches - before)
    assert counts[0] == counts[1]


def test_gradients_on_two_devices_are_clipped_together(cuda):
    parameters = owners(flow.tensor([3.0], device=cuda), flow.tensor([4.0]))
    norm = clip_grad_norm_([*parameters, flow.ones(1)], 1)
    assert (norm.item(), norm.device) == (5, cuda)
    assert_close([x.grad.item() for x in parameters], [0.6, 0.8])


def test_small_gradients_are_left_alone():
    (x,) = owners(flow.tensor([0.3, -0.4]))
    clip_grad_norm_(x, 1)
    assert_same(x.grad, flow.tensor([0.3, -0.4]))
    clip_grads_with_norm_(x, 1, flow.tensor([2.0]))
    assert_close(x.grad, [0.15, -0.2])


def test_a_norm_beyond_float16_still_clips():
    (x,) = owners(flow.full((4,), 60000, dtype=flow.float16))
    assert clip_grad_norm_(x, 2).dtype is flow.float16
    assert x.grad.tolist() == [1] * 4


@pytest.mark.parametrize("order", [2, math.inf])
def test_a_norm_that_is_not_finite_can_be_an_error(order):
    parameters = owners(flow.ones(1), flow.tensor([1, math.nan, 2]))
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(parameters, 0.5, order, error_if_nonfinite=True)
    assert parameters[0].grad.item() == 1
    assert clip_grad_norm_(parameters, 0.5, order).isnan() and parameters[0].grad.isnan()


def test_clipping_values_keeps_nan():
    (x,) = owners(flow.tensor([-math.inf, 0.5, math.nan, 3]))
    clip_grad_value_(x, 1)
    assert_same(x.grad, [-1, 0.5, math.nan, 1])


def test_a_generator_that_is_used_up_warns():
    with pytest.warns(UserWarning, match="empty generator"):
        assert clip_grad_norm_(iter([]), 1).item() == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: clip_grad_norm_(flow.nn.ReLU(), 1), TypeError, "not ReLU"),
        (lambda: clip_grad_norm_([1.0], 1), TypeError, "item 0"),
        (lambda: clip_grad_norm_([], -1), ValueError, "max_norm.*-1"),
        (lambda: clip_grad_norm_([], 1, math.nan), ValueError, "norm_type"),
        (lambda: clip_grad_value_([], None), TypeError, "clip_value"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
