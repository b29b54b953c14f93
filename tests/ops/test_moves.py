"""Gathers, scatters, joins and transposing copies, at sizes that take their kernels down each path."""

from functools import partial

import numpy as np
import pytest

import minitensor as flow
from minitensor.nn import functional as F
from tests.support import assert_close, assert_same, bits


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def values(*shape, dtype=flow.float32):
    return flow.tensor(np.random.default_rng(shape).standard_normal(shape) * 50).to(dtype)


def indices(limit, *shape, low=0):
    return np.random.default_rng((limit, *shape)).integers(low, limit, shape)


@pytest.fixture
def repeatable(threads):
    """Runs a function with 1, 2 and 5 threads, and gives the result on which they agree."""

    def run(function):
        results = []
        for count in (1, 2, 5):
            threads(count)
            results.append(function())
        assert bits(results[1:]) == bits(results[:1]) * 2
        return results[0]

    return run


WIDTHS = [slow(1), 3, slow(16), slow(37), 100, slow(2500)]


@pytest.mark.parametrize("dtype", [flow.float32, slow(flow.uint8), slow(flow.bfloat16), slow(flow.int64)], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_rows_are_gathered(width, dtype, repeatable):
    x, index = values(70, width, dtype=dtype), indices(70, 200_000 // width + 1, low=-70)
    for table in (x, x.t().contiguous().t()):
        assert_same(repeatable(lambda: table[flow.tensor(index)]).double(), x.double().numpy()[index])  # noqa: B023


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_rows_are_added_in_order_and_rounded_once(width, dtype, repeatable):
    index = indices(50, 100_000 // width + 1)
    x, terms = values(2, 50, width, dtype=dtype), values(2, len(index), width, dtype=dtype)
    expected = x.float().numpy().copy()
    np.add.at(expected, (slice(None), index), terms.float().numpy())
    for part in (slice(None), 0):
        sums = repeatable(lambda: x[part].index_add(-2, flow.tensor(index), terms[part]))  # noqa: B023
        assert bits([sums]) == bits([flow.tensor(expected[part]).to(dtype)])


@pytest.mark.parametrize("device", ["cpu", slow("cuda")], indirect=True)
def test_halves_are_added_at_indices_that_lie_apart(device):
    x, expected = flow.zeros(3, 4, 5, dtype=flow.bfloat16, device=device), np.zeros((3, 4, 5))
    rows, columns = [0, 0, 1], [1, 1, 4]
    x.index_put_((flow.tensor(rows), None, flow.tensor(columns)), x.new_ones(3, 4), accumulate=True)
    np.add.at(expected, (rows, slice(None), columns), 1)
    assert_same(x.double().cpu(), expected)


@pytest.mark.parametrize("width", [slow(9), 100, slow(70_000)])
def test_one_value_fills_whole_rows(width, repeatable):
    x, index = values(5, width), indices(4, 5000 // width + 2)
    expected = x.numpy().copy()
    expected[index] = 3
    assert_same(repeatable(lambda: x.index_fill(0, flow.tensor(index), 3)), expected)


@pytest.mark.parametrize("dtype", [flow.float32, slow(flow.bool), slow(flow.bfloat16), slow(flow.int64)], ids=str)
@pytest.mark.parametrize("shape", [(1, 300_001), (7, 9001)], ids=str)
def test_long_copies_and_fills_keep_to_their_rows(shape, dtype, repeatable):
    x = values(shape[0], shape[1] + 5).to(dtype)

    def written(source):
        copy = x.clone()
        copy[:, 2:-3] = source
        return copy

    for source in (x[:, 5:], 0, -0.0, 1):
        middle = source if isinstance(source, flow.Tensor) else flow.tensor(source).to(dtype).expand(shape)
        assert bits([repeatable(partial(written, source))]) == bits([flow.cat([x[:, :2], middle, x[:, -3:]], 1)])


@pytest.mark.parametrize("width", WIDTHS)
def test_the_last_write_to_a_row_stays(width, repeatable):
    index = indices(50, 100_000 // width + 1, low=-50)
    x, rows = values(50, width), values(len(index), width)
    expected = x.numpy().copy()
    expected[index] = rows.numpy()
    assert_same(repeatable(lambda: x.index_put((flow.tensor(index),), rows)), expected)


@pytest.mark.parametrize("shape", [(9001, 4, 5), (3, 2001, 4, 1), (4001, 2, 4, 3)], ids=str)
def test_a_few_short_rows_are_gathered_from_each_of_many(shape, repeatable):
    x, index = values(*shape), indices(4, 3)
    for table in (x, x.transpose(0, -3).contiguous().transpose(0, -3)):
        assert_same(repeatable(lambda: table.index_select(-2, flow.tensor(index))), x.numpy()[..., index, :])  # noqa: B023


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_elements_are_gathered_and_combined(dim, repeatable):
    x, terms = values(7, 45, 301), values(9, 43, 299)[:7]
    index = indices(x.shape[dim], *terms.shape)
    places = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    assert_same(repeatable(lambda: x.gather(dim, flow.tensor(index))), x.numpy()[tuple(places)])
    for name, combine in (("sum", np.add), ("amax", np.maximum)):
        expected = x.numpy().copy()
        combine.at(expected, tuple(places), terms.numpy())
        assert_same(repeatable(lambda: x.scatter_reduce(dim, flow.tensor(index), terms, name)), expected)  # noqa: B023


@pytest.mark.slow
@pytest.mark.parametrize("bad", [-6, 5])
@pytest.mark.parametrize("width", [1, 64])
def test_a_bad_index_among_many_is_reported(width, bad):
    x, index = flow.zeros(5, width, dtype=flow.bfloat16), flow.tensor([1] * 5001 + [bad] + [2] * 5000)
    with pytest.raises(IndexError, match=f"index: index {bad} .*size 5"):
        x[index]
    with pytest.raises(IndexError, match=f"index_add: index {bad} .*size 5"):
        x.index_add(0, index, x[:1].repeat(len(index), 1))
    with pytest.raises(IndexError, match=f"embedding.* index {bad} "):
        F.embedding_bag(index.view(2, -1), x)


WRITES = {
    "setitem": lambda x, index, rows: x.__setitem__(index, rows),
    "index_put_": lambda x, index, rows: x.index_put_((index,), rows, accumulate=True),
    "index_add_": lambda x, index, rows: x.index_add_(0, index, rows),
    "index_copy_": lambda x, index, rows: x.index_copy_(0, index, rows),
    "index_fill_": lambda x, index, rows: x.index_fill_(0, index.int(), 1),
    "scatter_": lambda x, index, rows: x.scatter_(0, index[:, None].repeat(1, 2), rows),
    "scatter_add_": lambda x, index, rows: x.scatter_add_(0, index[:, None].expand(-1, 2), rows),
    "scatter_reduce_": lambda x, index, rows: x.scatter_reduce_(0, index[:, None], rows, "sum"),
    "index_reduce_": lambda x, index, rows: x.index_reduce_(0, index, rows, "amax"),
    "put_": lambda x, index, rows: x[:, 0].put_(index, rows[:, 0]),
}


@pytest.mark.parametrize("count", [2, slow(100_003)])
@pytest.mark.parametrize("bad", [-6, 5])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_with_a_bad_index_changes_nothing(write, bad, count):
    x = flow.zeros(5, 2)
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        WRITES[write](x, flow.tensor([1] * (count - 1) + [bad]), flow.ones(count, 2))
    assert not x.any()


def test_padding_keeps_the_sign_of_zero():
    assert F.pad(flow.ones(1), (1, 0), value=-0.0).signbit().tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("width", [3, 100])
def test_bags(width, repeatable):
    table, index, offsets = values(90, width), indices(90, 5000), np.sort([0, *indices(5000, 300)])
    means = repeatable(lambda: F.embedding_bag(flow.tensor(index), table, flow.tensor(offsets), padding_idx=7))
    bags = [table.numpy()[bag[bag != 7]] for bag in np.split(index, offsets[1:])]
    assert_close(means, np.stack([rows.sum(0) / max(len(rows), 1) for rows in bags]), atol=1e-4)


@pytest.mark.parametrize("dtype", [flow.float32, slow(flow.uint8), slow(flow.bfloat16), slow(flow.int64)], ids=str)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_joins(dim, dtype, repeatable):
    parts = [values(*np.roll([size, 211, 67], dim), dtype=dtype) for size in (1, 3, 0, 17, 2)]
    parts[3] = parts[3].mT.contiguous().mT
    arrays = [part.double().numpy() for part in parts]
    assert_same(repeatable(lambda: flow.cat(parts, dim)).double(), np.concatenate(arrays, dim))
    assert_same(repeatable(lambda: flow.stack(parts[3:4] * 3, dim + 1)).double(), np.stack(arrays[3:4] * 3, dim + 1))
    assert_same(repeatable(lambda: flow.stack(parts[1:2] * 2, -1)).double(), np.stack(arrays[1:2] * 2, -1))


def test_more_parts_than_one_call_takes():
    parts = [*flow.arange(600.0).view(300, 2)]
    assert_same(flow.stack(parts, 1), flow.arange(600.0).view(300, 2).t())
    assert_same(flow.cat(parts), flow.arange(600.0))
    with pytest.raises(RuntimeError, match=r"stack: .*tensor 300 is \[3\]"):
        flow.stack([*parts, flow.ones(3)])


@pytest.mark.parametrize("mode", ["constant", slow("reflect"), slow("replicate"), slow("circular")])
def test_padding(mode, repeatable):
    x, margins = values(3, 19, 41, 70).requires_grad_(), (2, 33, 1, 0, 5, 3)
    places = np.arange(1, x.numel() + 1).reshape(x.shape)
    places = np.pad(
        places, [(0, 0), (5, 3), (1, 0), (2, 33)], {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    )
    assert_same(repeatable(lambda: F.pad(x, margins, mode).detach()), np.append(0, x.detach().numpy())[places])
    g = values(*places.shape)
    dx = repeatable(lambda: flow.autograd.grad(F.pad(x, margins, mode), x, g)[0])
    assert_close(dx.flatten(), np.bincount(places.ravel(), g.numpy().ravel())[1:], atol=1e-3)


def test_rolls(repeatable):
    x = values(9, 100, 131)
    assert_same(repeatable(lambda: x.roll((1, -130, 7, 3), (0, 2, 1, 0))), np.roll(x.numpy(), (4, 7, -130), (0, 1, 2)))


@pytest.mark.parametrize("dtype", [flow.float32, slow(flow.uint8), slow(flow.bfloat16), slow(flow.int64)], ids=str)
@pytest.mark.parametrize(
    "sides", [(3, 1001), (531, 70), slow((2, 9)), slow((4, 20_001)), slow((5, 77)), slow((13, 300))]
)
def test_transposing_copies(sides, dtype, repeatable):
    for x in (values(61, *sides, dtype=dtype)[: 200_000 // np.prod(sides)], values(3, *sides[::-1], dtype=dtype)):
        assert_same(repeatable(x.mT.contiguous).double(), x.double().numpy().swapaxes(1, 2))
    assert_same(x.repeat_interleave(3, 2).double(), x.double().numpy().repeat(3, 2))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [flow.float8_e4m3fn, flow.complex64], ids=str)
def test_a_slice_is_replaced_in_dtypes_that_have_no_kernels(dtype):
    x, part = (flow.tensor(indices(50, *shape, 2 * dtype.itemsize), dtype=flow.uint8) for shape in ((3, 4), (3, 1)))
    found = flow.slice_scatter(x.view(dtype), part.view(dtype), 1, 2, 3)
    assert_same(found.view(flow.uint8), flow.cat([x[:, :2], part, x[:, 3:]], 1))
