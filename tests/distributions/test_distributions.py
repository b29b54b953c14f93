"""Draws against their own moments and densities, and what works with them. The peers' tests hold the formulas."""

import copy
import pickle

import pytest

import minitensor as flow
from minitensor import distributions as D
from minitensor import nn
from tests.distributions.cases import CASES, or_none
from tests.support import assert_close, bits

COUNT = 20_000
QUICK = "Normal", "Categorical"


def cases(names=CASES):
    return pytest.mark.parametrize(
        "case", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in names]
    )


def assert_mean_is(draws, expected):
    """To five standard errors."""
    assert ((draws.mean(0) - expected).abs() <= 5 * draws.std(0) / len(draws) ** 0.5 + 1e-9).all()


def in_float64(case, factor=1.0):
    return CASES[case](D, lambda values: flow.tensor(values, dtype=flow.float64) * factor)


@cases()
def test_draws_follow_the_density_and_the_moments(case):
    family, nearby = in_float64(case), in_float64(case, 1.1)
    draws = family.sample([COUNT])
    log_probs = family.log_prob(draws)
    # Under the true density, and no other, the mean ratio of a nearby one to it is 1.
    if case != "Uniform":  # whose support would move
        assert_mean_is((nearby.log_prob(draws) - log_probs).exp(), 1)
    if (divergence := or_none(lambda: D.kl_divergence(family, nearby))) is not None and case != "Uniform":
        assert_mean_is(log_probs - nearby.log_prob(draws), divergence)
    if (entropy := or_none(family.entropy)) is not None:
        assert_mean_is(-log_probs, entropy)
    if (variance := or_none(lambda: family.variance)) is not None and variance.isfinite().all():
        assert_mean_is(draws, family.mean)
        assert_mean_is((draws - family.mean) ** 2, variance)
    if (
        not (family.support and family.support.is_discrete)
        and (levels := or_none(lambda: family.cdf(draws))) is not None
    ):
        assert_mean_is((levels < 0.3).double(), 0.3)


@cases(["Normal", "Gumbel", "Uniform", "Exponential", "Gamma", "Beta", "StudentT", "Dirichlet", "Wishart", "LogNormal"])
def test_the_gradient_of_a_draw_is_on_average_that_of_the_mean(case):
    factor = flow.ones((), dtype=flow.float64, requires_grad=True)

    def slope(measure):
        return flow.autograd.grad(measure(in_float64(case, factor)), factor)[0]

    def second_moment(family):
        return (family.variance + family.mean**2).sum()

    slopes = flow.stack([slope(lambda family: (family.rsample([1000]) ** 2).sum() / 1000) for _ in range(20)])
    assert_mean_is(slopes, slope(second_moment))
    assert not in_float64(case, factor).sample().requires_grad


@cases()
def test_on_meta_under_a_budget_and_in_a_graph(case, no_budget):
    def step(factor):
        family = CASES[case](D, lambda values: factor.new_tensor(values) * factor)
        return (draws := family.sample([3])), family.log_prob(draws)

    def seeded(function, device="cpu"):
        flow.manual_seed(1)
        return [x if x.is_meta else x.to("cpu") for x in function(flow.ones((), device=device))]

    expected = seeded(step)
    assert [x.shape for x in seeded(step, "meta")] == [x.shape for x in expected]
    assert bits(seeded(step, "cpu+remat")) == bits(expected)
    for ours, theirs in zip(seeded(nn.Graph.trace(step)), expected, strict=True):
        assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", QUICK)
def test_a_gpu_draws_the_same(case, cuda):
    results = []
    for device in ("cpu", cuda):
        flow.manual_seed(1)
        family = CASES[case](D, lambda values, device=device: flow.tensor(values, device=device))
        results.append(family.log_prob(family.sample([3])).cpu())
    assert_close(*results)


def test_checks_pass_in_a_dry_run_and_hold_in_vmap():
    assert flow.remat.dry_run(lambda: D.Normal(flow.zeros(3), 1.0).log_prob(flow.ones(3))).fits
    entropy = flow.vmap(lambda scale: D.Normal(0.0, scale).entropy())
    assert_close(entropy(flow.ones(2)), D.Normal(flow.zeros(2), 1.0).entropy())
    with pytest.raises(ValueError, match="parameter scale"):
        entropy(flow.tensor([1.0, -1.0]))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: D.Normal(0.0, 0.0), r"parameter scale of distribution Normal .* greater_than\(lower_bound=0.0\)"),
        (lambda: D.Normal(flow.nan, 1.0), "parameter loc .* constraint real"),
        (lambda: D.Normal([0.0], 1.0), "tensors or numbers, not list"),
        (lambda: D.Uniform(1.0, 0.0), "parameter low"),
        (lambda: D.Bernoulli(0.5, 0.0), "either probs or logits"),
        (lambda: D.Categorical(flow.tensor([-1.0, 2.0])), "constraint simplex"),
        (lambda: D.Categorical(flow.ones(2)).log_prob(flow.tensor(2)), "value argument"),
        (lambda: D.Normal(flow.zeros(2), 1.0).log_prob(flow.zeros(3)), r"shape \[3\] does not fit batch_shape \[2\]"),
        (lambda: D.Normal(0.0, 1.0).log_prob(0.0), "must be a tensor"),
        (lambda: D.Independent(D.Normal(0.0, 1.0), 1), "has no 1 dimensions"),
        (lambda: D.MultivariateNormal(flow.zeros(2)), "just one of"),
        (lambda: D.TransformedDistribution(D.Normal(0.0, 1.0), flow.exp), "expected a Transform"),
    ],
)
def test_bad_arguments_are_refused(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call()


def test_checks_can_be_turned_off(monkeypatch):
    assert D.Normal(0.0, -1.0, validate_args=False).entropy().isnan()
    monkeypatch.setattr(D.Distribution, "_validate_args", True)  # to put it back
    D.Distribution.set_default_validate_args(False)
    assert D.Exponential(1.0).log_prob(flow.tensor(-1.0)) == 1


def test_a_users_family_has_shapes_checks_and_divergences():
    class Shifted(D.Normal):
        def __init__(self, loc):
            super().__init__(loc + 1, 1.0)

    p, q = Shifted(flow.zeros(2)).expand([3, 2]), D.Normal(1.0, 1.0)
    assert (type(p), p.sample().shape, D.kl_divergence(p, q).tolist()) == (Shifted, (3, 2), [[0, 0]] * 3)
    with pytest.raises(NotImplementedError, match="from Shifted to Poisson"):
        D.kl_divergence(p, D.Poisson(1.0))
    D.register_kl(Shifted, D.Distribution)(lambda p, q: p.loc)
    assert D.kl_divergence(p, q) is p.loc


def test_a_cache_gives_back_what_rounding_would_lose():
    x, tanh = flow.tensor([20.0]), D.TanhTransform()
    assert tanh.inv(tanh(x)).isinf()
    assert (cached := tanh.with_cache()).inv(cached(x)) is x


def test_printing_and_copying():
    family = D.LogNormal(0.0, 1.0)
    assert repr(D.Independent(D.Normal(flow.zeros(2), 1.0), 1)).startswith("Independent(Normal(loc: ")
    for other in (copy.deepcopy(family), pickle.loads(pickle.dumps(family))):
        assert repr(other) == "LogNormal(loc: 0.0, scale: 1.0)"
    assert pickle.loads(pickle.dumps(D.constraints.real_vector)).base_constraint is D.constraints.real
