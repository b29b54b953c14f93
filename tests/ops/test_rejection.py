"""The draws that are made by rejection follow their distributions."""

import math

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_close, to_array

pytestmark = pytest.mark.slow

COUNT = 200_000
GAP = 2 / COUNT**0.5  # by Kolmogorov's test, a true sample strays further from its distribution once in 1,500 times


@pytest.fixture(autouse=True)
def _seed():
    flow.manual_seed(0)


def filled(value):
    return flow.full((COUNT,), value, dtype=flow.float64)


def assert_counts_follow(draws, log_mass):
    seen = np.bincount(to_array(draws).astype(int)) / COUNT
    assert abs(np.cumsum(seen - np.exp([log_mass(k) for k in range(len(seen))]))).max() < GAP


@pytest.mark.parametrize("rate", [0.1, 9.9, 10, 37, 5000])
def test_poisson(rate):
    assert_counts_follow(flow.poisson(filled(rate)), lambda k: k * math.log(rate) - rate - math.lgamma(k + 1))


@pytest.mark.parametrize(("n", "p"), [(1, 0.3), (19, 0.5), (20, 0.5), (1000, 0.009), (1000, 0.011), (500, 0.8)])
def test_binomial(n, p):
    draws = flow.binomial(filled(n), filled(p))
    assert_counts_follow(draws, lambda k: math.log(math.comb(n, k)) + k * math.log(p) + (n - k) * math.log1p(-p))


@pytest.mark.parametrize("shape", [0.05, 0.9, 1, 7, 1e4])
def test_gamma_and_its_gradient(shape):
    draws = flow._standard_gamma(shapes := filled(shape).requires_grad_())
    shares = to_array(flow.igamma(shapes, draws).detach())
    assert abs(np.sort(shares) - np.linspace(0, 1, COUNT)).max() < GAP
    draws.sum().backward()
    step = 1e-6 * min(shape, 1)
    assert_close(flow.igamma(shapes + step, draws + step * shapes.grad).detach(), shares, 0, 1e-9)


def test_certain_outcomes():
    assert flow.poisson(flow.zeros(3)).tolist() == [0, 0, 0]
    assert flow.binomial(flow.tensor([50.0, 50, 0]), flow.tensor([0, 1, 0.5])).tolist() == [0, 50, 0]


def test_bad_parameters_are_refused():
    with pytest.raises(RuntimeError, match=r"poisson: .*-1"):
        flow.poisson(flow.tensor([1.0, -1]))
    with pytest.raises(ValueError, match=r"binomial: .*1\.5"):
        flow.binomial(flow.ones(1), flow.tensor([1.5]))
