"""Special functions against PyTorch's, in float64, far into their tails and at their poles."""

import itertools
import math

import numpy as np
import pytest

import minitensor as flow

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow

SIZES = np.concatenate([np.logspace(-30, 3, 300), np.arange(0, 30, 0.37), [1, 2, 12, 20, 712, 1e10]])
LINE = np.concatenate([SIZES, -SIZES, [math.nan]])
SHARES = np.concatenate([np.logspace(-300, 0, 300), np.linspace(0, 1, 101), [-1, 2, 1 - 1e-15]])


def assert_agree(name, *arrays, rtol=1e-12):
    ours, theirs = (getattr(f.special, name)(*map(f.tensor, arrays)).numpy() for f in (flow, torch))
    np.testing.assert_allclose(ours, theirs, rtol, 1e-300)


@pytest.mark.parametrize("name", ["gammaln", "digamma", "i0e", "i1e", "entr", "erfcx", "log_ndtr"])
def test_on_the_whole_line(name):
    assert_agree(name, LINE)


@pytest.mark.parametrize("name", ["i0", "i1"])
def test_up_to_overflow(name):
    assert_agree(name, LINE[~(abs(LINE) > 700)])


def test_ndtri():
    assert_agree("ndtri", SHARES)


@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
def test_incomplete_gamma(name):
    """PyTorch's own error comes to 1e-9."""
    points = [-1, 0, 1e-3, 0.1, 0.9, 1, 2.5, 10, 19, 30, 100, 110, 1000, 1030, math.inf]
    assert_agree(name, *np.array([*itertools.product(points, points)]).T, rtol=1e-8)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_neighbours_and_exponents_are_exact(name):
    def results(f):
        limits = f.finfo(kind := getattr(f, name))
        x = f.tensor([0, limits.tiny * limits.eps, limits.tiny, 1, 3, limits.max, math.inf, math.nan], dtype=kind)
        x = f.cat([x, -x])
        return [y.double().numpy() for y in (f.nextafter(x[:, None], x), *f.frexp(x))]

    for ours, theirs in zip(results(flow), results(torch), strict=True):
        np.testing.assert_array_equal(ours, theirs)
