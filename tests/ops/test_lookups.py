"""What the op table cannot say about indexing: aliasing, the order of sums, and faults on CUDA."""

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_close, assert_same


def test_a_tensor_may_be_its_own_source_or_index():
    x = flow.tensor([2, 0, 1])
    x[[1, 2, 0]] = x
    assert x.tolist() == [1, 2, 0]
    assert x.scatter_(0, x, flow.tensor([7, 8, 9])).tolist() == [9, 7, 8]


def test_nonzero_at_every_small_length():
    for length in range(35):
        mask = np.random.default_rng(length).random(length) < 0.7
        assert_same(flow.tensor(mask).nonzero(), np.argwhere(mask))


@pytest.mark.parametrize("count", [20, 300])
def test_repeated_indices_are_added_in_order(device, count):
    rng = np.random.default_rng(0)
    index, terms = rng.integers(0, 4, (count, 3)), rng.standard_normal((count, 3), np.float32)
    expected = np.zeros((4, 3), np.float32)
    np.add.at(expected, (index, np.arange(3)), terms)
    sums = flow.zeros(4, 3, device=device).scatter_add_(0, *(flow.tensor(x, device=device) for x in (index, terms)))
    assert_same(sums.cpu(), expected)


@pytest.mark.parametrize("bad", [-1, 4])
def test_a_bad_index_in_a_long_scatter_is_reported(device, bad):
    index = flow.tensor([1] * 99 + [bad], device=device)
    with pytest.raises(IndexError, match=f"scatter: index {bad} .*size 4"):
        flow.zeros(4, device=device).scatter_(0, index, 1).cpu()


def test_a_write_through_a_view_as_another_dtype_is_seen_in_a_graph():
    def clear_signs(x):
        y = x * 2
        bits = y.view(flow.int32)
        bits &= 2**31 - 1
        return y + 1, (x * 2).view(flow.int32) + 1

    cleared, bits = flow.nn.Graph.trace(clear_signs)(flow.tensor([-1.0, 2.0]))
    assert (cleared.tolist(), bits.tolist()) == ([3, 5], [1 - 2**30, 0x40800001])


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_flip_of_sizes_that_fill_whole_vectors(device, dims, is_transposed):
    values = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    x = flow.tensor(values, device=device)
    assert_same((x.T if is_transposed else x).flip(dims).cpu(), np.flip(values.T if is_transposed else values, dims))


def test_out_of_place_writes_take_the_wider_dtype_under_autocast():
    x, index, half = flow.zeros(2), flow.tensor([1]), flow.ones(1, dtype=flow.bfloat16)
    with flow.autocast("cpu"):
        results = x.index_copy(0, index, half), x.index_put((index,), half), x.scatter_add(0, index, half)
    assert [(y.dtype, y.tolist()) for y in results] == [(flow.float32, [0, 1])] * 3


def test_a_short_list_of_indices_is_read_as_a_tuple():
    x = flow.arange(12).view(3, 4)
    for kind in (list, tuple, np.array, flow.tensor):
        assert x[[kind([0, 1]), kind([1, 2])]].tolist() == [1, 6]
    assert x[[slice(None), 1]].tolist() == x[[..., 1]].tolist() == [1, 5, 9]
    assert x[[None, 1]].tolist() == [[4, 5, 6, 7]]
    assert x[[[0]] * 32].shape == (32, 1, 4) and x[[np.int64(0), 1]].shape == (2, 4)
    x[[[0, 1], [1, 2]]] = -1
    assert (x < 0).nonzero().tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index, values: x.scatter(0, index[:, None].expand(3, 2), values),
        lambda x, index, values: x.index_copy(0, index, values),
        lambda x, index, values: x.index_put((index,), values),
        lambda x, index, values: x.index_put((index[:, None], index[1:]), values),
        lambda x, index, values: x.t().index_copy(1, index, values.t()),
    ],
)
def test_a_value_that_is_overwritten_gets_no_gradient(plain, write):
    values = flow.ones(3, 2, device=plain, requires_grad=True)
    write(flow.zeros(2, 2, device=plain), flow.tensor([0, 0, 1], device=plain), values).sum().backward()
    assert values.grad.tolist() == [[0, 0], [1, 1], [1, 1]]


def test_nonzero_of_a_large_mask_takes_less_memory_than_the_mask():
    mask, places = flow.zeros(1 << 21, dtype=flow.bool), [0, 65535, 65536, 1 << 20, (1 << 21) - 1]
    mask[places] = True
    flow.cpu.reset_peak_memory_stats()
    assert mask.nonzero().flatten().tolist() == places
    assert flow.cpu.max_memory_allocated() - flow.cpu.memory_allocated() < len(mask)


@pytest.mark.slow
def test_of_more_writes_than_a_short_can_count_the_last_gets_the_gradient():
    index, source = flow.arange(40_000).expand(2, -1) % 50, flow.ones(2, 40_000, requires_grad=True)
    flow.zeros(3, 60).scatter(1, index, source).sum().backward()
    assert_same(source.grad, (flow.arange(40_000) >= 39_950).float().expand(2, -1))


@pytest.mark.slow
def test_margins_of_many_labels_are_those_of_all_the_pairs():
    x, target = flow.randn(70, 301, dtype=flow.float64, requires_grad=True), flow.randint(301, (70, 301))
    target[:, 200], target[::3, 5], target[4, 0] = -1, -1, -1
    times = (flow.nn.functional.one_hot(target.clamp(min=0), 301) * ((target < 0).cumsum(1) == 0)[..., None]).sum(1)
    pairs = (1 - x[:, :, None] + x[:, None]).relu() * times[:, :, None] * (times == 0)[:, None]
    losses = flow.nn.functional.multilabel_margin_loss(x, target, reduction="none"), pairs.sum((1, 2)) / 301
    assert_close(*losses)
    assert_close(*(flow.autograd.grad(loss.square().sum(), x)[0] for loss in losses))
