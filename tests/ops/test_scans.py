"""Running totals at sizes that take each path of their kernels, against NumPy."""

import numpy as np
import pytest

import minitensor as flow
from minitensor.base.op import REGISTRY
from minitensor.core.apply import apply
from minitensor.vm import fusion
from tests.support import assert_close, assert_same, to_array

rng = np.random.default_rng(0)

LINES = [((5, 1), 1), ((9, 13), 1), ((2, 1100), 1), ((70, 19), 1), ((19, 21), 0), ((2, 300, 3), 1), ((3, 1100), 0)]


@pytest.mark.parametrize(("shape", "dim"), LINES, ids=str)
def test_sums_and_their_gradients(shape, dim, place):
    array = rng.integers(-9, 10, shape).astype("float32")
    x = flow.tensor(array, device=place, requires_grad=True)
    totals = x.cumsum(dim)
    totals.backward(x.detach())
    assert_same(totals, array.cumsum(dim))
    assert_same(x.grad, np.flip(np.flip(array, dim).cumsum(dim), dim))
    assert_same(x.detach().transpose(0, -1).cumsum(0), array.swapaxes(0, -1).cumsum(0))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dim"), LINES, ids=str)
def test_other_totals(shape, dim, place):
    array = rng.normal(size=shape).round(1)
    x, peaks = flow.tensor(array, device=place), np.maximum.accumulate(array, dim)
    assert_close(x.logcumsumexp(dim), np.logaddexp.accumulate(array, dim), 1e-13, 1e-14)
    assert_close((1 + x / 9).cumprod(dim), (1 + array / 9).cumprod(dim), 1e-12, 0)
    assert_same(x.cummax(dim).indices, np.maximum.accumulate((array == peaks) * np.indices(shape)[dim], dim))


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_a_stretch_may_overflow_where_no_running_sum_does(dtype, place):
    large, tiny = 2.0 ** (np.finfo(dtype).maxexp - 1), np.finfo(dtype).smallest_subnormal
    for start in (*range(9), 30, 510):
        terms = np.zeros(1100, dtype)
        terms[[start, start + 2, start + 3, start + 500]] = -large, large, large, -large
        assert_same(flow.tensor(terms, device=place).cumsum(0), terms.cumsum())
    assert_same(flow.tensor(np.full(20, tiny), device=place).cumsum(0), np.full(20, tiny).cumsum())


@pytest.mark.slow
def test_a_product_comes_back_from_beyond_its_range(place):
    factors = np.array([2.0**1000] * 5 + [2.0**-1074] * 9 + [2.0**1023] * 5)
    with np.errstate(over="ignore"):
        expected = np.exp2(np.log2(factors).cumsum())
    assert_same(flow.tensor(factors, device=place).cumprod(0), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dim"), [((7, 30_001), 1), ((101, 2_003), 0), ((30_001, 7), 1)], ids=str)
def test_no_bit_depends_on_the_threads(shape, dim, threads):
    x, results = flow.randn(shape, dtype=flow.float64), []
    for count in (1, 2, 5):
        threads(count)
        results.append(to_array(x.cumsum(dim)).tobytes())
    assert len(set(results)) == 1
    assert_close(x.cumsum(dim), to_array(x).cumsum(dim), 0, 1e-9)


def test_a_scan_that_an_old_graph_fused_with_the_next_op():
    x = flow.arange(6.0)
    read = fusion.Read(x._storage.vm, 0, x._spec, None)
    totals = fusion.Term(REGISTRY["cumsum"], (0, False), (read,), x._spec)
    attrs, _ = fusion.fuse(fusion.Term(REGISTRY["neg"], (), (totals,), x._spec), [(x._spec, None)])
    assert apply(fusion.FUSED, (x,), attrs).tolist() == [0, -1, -3, -6, -10, -15]


def test_the_leaders_indices_alone_as_an_old_graph_asks_for_them():
    assert apply(REGISTRY["cummax"], (flow.tensor([1.0, 0, 2]),), (0,)).tolist() == [0, 0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("odd", [[1.0], [0.0, *[1e38] * 40], [1e30] * 40 + [1e-30] * 40, [1e-30] * 11 + [1e30] * 11])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_large_product_is_what_its_lines_give_alone(odd, dim):
    """It is first taken with no scaling, and again only if that left the range."""
    lines = 1 + flow.randn(150, 200) / 9
    lines[77, 3 : 3 + len(odd)] = flow.tensor(odd)
    expected = flow.stack([line.cumprod(0) for line in lines])
    assert expected[:, -1].isfinite().all()
    assert_close(lines.movedim(1, dim).contiguous().cumprod(dim), expected.movedim(1, dim), 1e-6, 0)
