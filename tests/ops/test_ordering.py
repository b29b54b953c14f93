"""Sorts, selections, searches and masks at sizes that take each path of their kernels, against NumPy."""

import itertools

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_close, assert_same, to_array

rng = np.random.default_rng(0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def samples(dtype, shape):
    """Spread, tied and special values, and ones that differ only in their last bits."""
    yield rng.integers(0, 3, shape).astype(dtype)
    yield np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    if "float" in dtype:
        spread, odd = rng.normal(size=shape).astype(dtype), [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
        yield spread
        yield np.where(rng.random(shape) < 0.2, rng.choice(odd, shape), spread).astype(dtype)
        yield (rng.choice([-1, 1, 1000], shape) * (1 + rng.integers(0, 99, shape) * np.finfo(dtype).eps)).astype(dtype)
    elif dtype != "bool":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        yield rng.integers(least, most, shape, dtype, endpoint=True)
        yield (rng.choice([least, 0, most - 99], shape) + rng.integers(0, 100, shape)).astype(dtype)


def stable_order(array, dim, descending):
    if not descending:
        return np.argsort(array, dim, kind="stable")
    return array.shape[dim] - 1 - np.flip(np.argsort(np.flip(array, dim), dim, kind="stable"), dim)


def check_ranks(array, dim, place):
    x, length = flow.tensor(array, device=place), array.shape[dim]
    for descending in (False, True):
        order = stable_order(array, dim, descending)
        values, indices = x.sort(dim, descending)
        assert_same(indices, order)
        assert to_array(values).tobytes() == np.take_along_axis(array, order, dim).tobytes()
        for k in {1, min(50, length), length // 3 + 1}:
            assert_same(x.topk(k, dim, descending).indices, order.take(range(k), dim))
    k = length * 2 // 3
    assert_same(x.kthvalue(k + 1, dim).indices, stable_order(array, dim, False).take(k, dim))


DTYPES = ["float32", *map(slow, ["int64", "float64", "float16", "int32", "int16", "int8", "uint8", "bool"])]


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_of_every_kind_of_length(dtype, place):
    for shape, dim in [
        ((3, 1), 1),
        ((70, 7), 1),
        ((33, 3), 0),
        ((2, 64), 1),
        ((2, 65, 2), 1),
        ((2, 301), 1),
        ((2, 2311), 1),
    ]:
        for array in samples(dtype, shape):
            check_ranks(array, dim, place)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_long_rows_with_any_threads(dtype, count, threads):
    threads(count)
    for array in [*samples(dtype, (2, 90_001)), np.ones((1, 40_000), dtype)]:
        check_ranks(array, 1, "cpu")


@pytest.mark.parametrize("right", [False, True])
def test_searches_at_every_small_length(right, place):
    values = rng.integers(-1, 12, (3, 21)).astype("float32")
    values[0, 0] = np.nan
    for length in [*range(10), 100]:
        rows = np.sort(rng.integers(0, 11, (3, length))).astype("float32")
        rows[1, -1:] = np.inf
        expected = [np.searchsorted(*pair, "right" if right else "left") for pair in zip(rows, values, strict=True)]
        assert_same(flow.searchsorted(*(flow.tensor(x, device=place) for x in (rows, values)), right=right), expected)


@pytest.mark.parametrize("count", [slow(1), slow(2), 5])
def test_masks_of_every_density(count, place, threads):
    threads(count)
    for shape in [(1025,), (3, 7, 49), (37, 4099) if place == "cpu" else (5, 1031)]:
        for share in (0, 0.001, 0.5, 1):
            mask = rng.random(shape) < share
            assert_same(flow.tensor(mask, device=place).nonzero(), np.argwhere(mask))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 2, 6, 101])
def test_medians_and_modes(length, place):
    array = rng.integers(0, 4, (20, length)).astype("float32")
    counts = (array[:, :, None] == np.arange(4)).sum(1)
    values, indices = flow.tensor(array, device=place).mode(1)
    assert_same(values, counts.argmax(1))
    assert_same(indices, length - 1 - (array == counts.argmax(1)[:, None])[:, ::-1].argmax(1))
    array[rng.random(array.shape) < 1 / length] = np.nan
    x, order, numbers = flow.tensor(array.T, device=place), stable_order(array, 1, False), (array == array).sum(1)
    middle = np.maximum(numbers - 1, 0) // 2
    assert_same(x.nanmedian(0).indices, order[range(20), middle])
    assert_same(x.median(0).indices, order[range(20), np.where(numbers < length, numbers, middle)])


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, 1, 3000])
def test_unique_elements_and_rows(length, place):
    array = rng.integers(-9, 9, (length, 2))
    for dim in (None, 0):
        found = flow.tensor(array, device=place).unique(return_inverse=True, return_counts=True, dim=dim)
        for actual, expected in zip(found, np.unique(array, False, True, True, dim), strict=True):
            assert_same(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1, 8, 9, 200])
def test_isin_among_few_and_many(count, place):
    values, known = (rng.choice([*range(30), np.nan, np.inf], size).astype("float32") for size in (99, count))
    assert_same(flow.isin(*(flow.tensor(x, device=place) for x in (values, known))), np.isin(values, known))


def test_indices_of_triangles_of_every_proportion():
    for rows, columns, offset in [*itertools.product((0, 1, 3, 6), (0, 1, 4), range(-7, 6)), (700, 900, 5)]:
        assert_same(flow.tril_indices(rows, columns, offset), np.array(np.tril_indices(rows, offset, columns)))
        assert_same(flow.triu_indices(rows, columns, offset), np.array(np.triu_indices(rows, offset, columns)))


@pytest.mark.slow
def test_histograms_with_weights_and_densities(place):
    array, weights = rng.normal(size=(2, 40, 50))
    x, w = (flow.tensor(each, device=place).t() for each in (array, weights))
    for bins, options in ((1, {}), (7, {"density": True}), (5, {"range": (-1, 2)})):
        for found, expected in (
            (x.histogram(bins, **options), np.histogram(array, bins, **options)),
            (x.histogram(bins, weight=w, **options), np.histogram(array, bins, weights=weights, **options)),
        ):
            assert_close(found.hist, expected[0], 1e-9, 1e-9)
            assert_close(found.bin_edges, expected[1], 1e-14, 1e-14)
    with pytest.raises(RuntimeError, match="histogram: the range must be finite, got inf"):
        (x / 0).abs().histogram(3).hist.tolist()


@pytest.mark.slow
def test_bincount_of_many_strided_values(place):
    values = rng.integers(0, 50, 140_006)
    assert_same(flow.tensor(values, device=place)[::2].bincount(), np.bincount(values[::2]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [flow.float32, flow.float64])
def test_histograms_of_huge_numbers(dtype, place):
    largest = flow.finfo(dtype).max
    x = flow.tensor([-1, -0.6, 0.1, 1], dtype=flow.float64, device=place).mul(largest).to(dtype)
    assert x.histc(4).tolist() == x.histogram(4).hist.tolist() == [2, 0, 1, 1]
    assert x[2:].histc(100).nonzero().tolist() == [[0], [99]]
    assert x[3:].histc(5).tolist() == [0, 0, 1, 0, 0]


@pytest.mark.slow
def test_a_range_that_rounds_to_a_point_is_not_widened():
    assert flow.tensor([1.0, 2.0]).histc(4, 1, 1 + 1e-9).tolist() == [1, 0, 0, 0]


@pytest.mark.slow
def test_searching_for_a_numpy_integer_is_exact():
    sequence, value = flow.arange(3) + 2**24, np.int64(2**24 + 1)
    assert flow.searchsorted(sequence, value).item() == flow.bucketize(value, sequence).item() == 1


@pytest.mark.slow
def test_only_equals_share_the_gradient_of_an_infinite_median():
    x = flow.tensor([-np.inf, -np.inf, 2.0], requires_grad=True)
    x.median().backward()
    assert x.grad.tolist() == [0.5, 0.5, 0]


@pytest.mark.slow
def test_the_least_weight_is_drawn_before_none():
    assert flow.tensor([0, 1e-320, 1e300], dtype=flow.float64).multinomial(2).tolist() == [2, 1]


@pytest.mark.slow
def test_whole_edges_of_a_histogram_are_exact():
    counts, edges = flow.arange(101.0).histogram(10)
    assert (counts.tolist(), edges.tolist()) == ([10] * 9 + [11], [*range(0, 101, 10)])
