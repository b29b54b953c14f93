"""The gradients of large slices: what they come to, and how few passes over the whole they take."""

import itertools

import numpy as np
import pytest

import minitensor as flow
from minitensor.base import mode


def kernels_in_backward(loss):
    seen = []
    with mode.using(observer=lambda op, inputs, attrs, result: op.kernel and seen.append((op.name, result.numel()))):
        loss.backward()
    return seen


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_overlapping_slices_add_up_and_leave_the_seeds_alone(dtype):
    x, seed = flow.zeros(4, 6, dtype=dtype, requires_grad=True), flow.ones(4, 6, dtype=dtype)
    (found,) = flow.autograd.grad([x[:, :4], x[:, 2:], x[::2], x], x, [seed[:, :4], 2 * seed[:, 2:], seed[::2], seed])
    expected = np.tile([2.0, 2, 4, 4, 3, 3], (4, 1))
    expected[::2] += 1
    assert found.tolist() == expected.tolist()
    assert (seed == 1).all()


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_the_pieces_of_a_split_share_one_tensor_of_zeros(dtype):
    x = flow.ones(4, 6, dtype=dtype, requires_grad=True)
    q, k, v = x.chunk(3, 1)
    seen = kernels_in_backward((q * k + v).sum())
    assert [name for name, size in seen if size == x.numel()] == ["full"]
    assert (x.grad == 1).all()


def test_any_two_slices_of_half_precision_add_up_whether_or_not_they_meet():
    s = np.s_
    indices = s[0], s[-4], s[1:], s[:1, None], s[..., ::2], s[..., 1::2], s[None, :, 1::3], s[2, ..., 3:], s[..., -1]
    x = flow.zeros(4, 6, dtype=flow.bfloat16, requires_grad=True)
    for pair in itertools.product(indices, repeat=2):
        parts, expected = [x[index] for index in pair], np.zeros(x.shape)
        for weight, index in enumerate(pair, 1):
            expected[index] += weight
        seeds = [flow.full_like(part, weight) for weight, part in enumerate(parts, 1)]
        assert flow.autograd.grad(parts, x, seeds)[0].tolist() == expected.tolist(), pair


def test_a_slice_of_everything_copies_nothing():
    x, seed = flow.ones(4, 6, requires_grad=True), flow.arange(24.0).view(4, 1, 6)
    (found,) = flow.autograd.grad(x[:, None], x, seed)
    assert found.data_ptr() == seed.data_ptr()
    x[:, None].backward(seed)
    assert x.grad.data_ptr() != seed.data_ptr()
    assert x.grad.tolist() == seed[:, 0].tolist()
