"""Distributions against PyTorch's: shapes, densities, moments, divergences, and their gradients."""

import itertools
import operator

import pytest

import minitensor as flow
from tests.distributions.cases import CASES, or_none
from tests.support import assert_close

torch = pytest.importorskip("torch")

each_case = pytest.mark.parametrize("case", CASES)


def built(library, case, factor=1.0):
    """The distribution, and its leaves."""
    leaves = []

    def t(values):
        leaves.append(library.tensor(values, dtype=library.float64, requires_grad=True))
        return leaves[-1] * factor

    return CASES[case](library.distributions, t), leaves


def assert_agree(ours, theirs):
    """Each is a result, or None, with the leaves that it may depend on."""
    (y, leaves), (expected, their_leaves) = ours, theirs
    if expected is None:
        return
    assert y.dtype.name == str(expected.dtype).removeprefix("torch.")
    assert_close(y, expected.detach().numpy(), rtol=1e-8, atol=1e-9)
    if expected.requires_grad and expected.isfinite().all():
        wanted = or_none(lambda: torch.autograd.grad(expected.sum(), their_leaves, None, True, materialize_grads=True))
        if wanted is not None and any(x.any() for x in wanted):
            grads = flow.autograd.grad(y.sum(), leaves, None, True, materialize_grads=True)
            for grad, other in zip(grads, wanted, strict=True):
                assert_close(grad, other.numpy(), rtol=1e-6, atol=1e-8)


@each_case
@pytest.mark.parametrize("expands", [False, True])
def test_shapes_densities_and_moments(case, expands):
    (ours, leaves), (theirs, their_leaves) = built(flow, case), built(torch, case)
    if expands:
        ours, theirs = (x.expand((4, *x.batch_shape)) for x in (ours, theirs))
    facts = operator.attrgetter("batch_shape", "event_shape", "has_rsample", "has_enumerate_support")
    assert facts(ours) == facts(theirs)
    value, like = ours.sample([5]), theirs.sample([5])
    assert (value.shape, f"torch.{value.dtype.name}") == (like.shape, str(like.dtype))
    value, level = value.clone().numpy(), flow.rand(value.shape, dtype=flow.float64).numpy()
    for question in (
        *(lambda library, x, name=name: getattr(x, name) for name in ("mean", "mode", "variance", "stddev")),
        lambda library, x: None if case == "Multinomial" else x.entropy(),  # PyTorch's has a term in float32
        lambda library, x: x.enumerate_support(),
        lambda library, x: x.log_prob(library.tensor(value)),
        lambda library, x: x.log_prob(library.tensor(value[0])),
        lambda library, x: x.cdf(library.tensor(value)),
        lambda library, x: x.icdf(library.tensor(level)),
    ):
        if (expected := or_none(lambda question=question: question(torch, theirs))) is not None:
            assert_agree((question(flow, ours), leaves), (expected, their_leaves))


def test_divergences():
    compared = 0
    for first, second in itertools.product(CASES.keys() - {"Wishart"}, repeat=2):  # PyTorch's can be negative there
        results = []
        for library in (flow, torch):
            (p, some), (q, others) = built(library, first), built(library, second, 1.25)
            if type(p).__name__ != type(q).__name__ and second not in ("Normal", "Exponential"):
                break
            results.append((or_none(lambda p=p, q=q, D=library.distributions: D.kl_divergence(p, q)), some + others))
        if results and results[1][0] is not None and (results[0][0] is not None or first == second):
            assert_agree(*results)
            compared += 1
    assert compared > 45


@pytest.mark.parametrize(
    "edge",
    [
        lambda D, t: D.Categorical(logits=t([0, -flow.inf, 1])).entropy(),
        lambda D, t: D.Categorical(t([0.0, 1])).log_prob(t([0, 1])),
        lambda D, t: D.Multinomial(3, logits=t([0, -flow.inf])).log_prob(t([[3, 0], [2, 1]])),
        lambda D, t: D.Bernoulli(t([0.0, 1])).log_prob(t([[0.0], [1]])),
        lambda D, t: D.Binomial(4, t([0.0, 1])).log_prob(t([[0.0], [4]])),
        lambda D, t: D.Geometric(t([1.0])).log_prob(t([0.0, 1])),
        lambda D, t: D.NegativeBinomial(t([0.0, 2]), t([0.5])).log_prob(t([[0.0], [2]])),
        lambda D, t: D.Poisson(t([0.0])).log_prob(t([0.0, 1])),
        lambda D, t: D.Beta(t([1.0, 0.5, 2]), t([1.0, 0.5, 0.5])).log_prob(t([[0.0], [1]])),
        lambda D, t: D.Beta(t([1.0, 0.5, 0.2, 2]), t([1.0, 0.2, 0.5, 0.5])).mode,
        lambda D, t: D.Uniform(t(0.0), t(1.0), validate_args=False).log_prob(t([-1.0, 0, 1])),
        lambda D, t: D.kl_divergence(D.Bernoulli(t([0.0, 0.5, 1])), D.Bernoulli(t([0.0, 1, 0]))),
        lambda D, t: D.kl_divergence(D.Categorical(t([[0.0, 1], [1, 1]])), D.Categorical(t([0.0, 1]))),
        lambda D, t: D.constraints.positive_definite.check(t([[[2.0, 1], [1, 2]], [[1, 2], [2, 1]]])),
    ],
)
def test_edges(edge):
    assert_close(edge(flow.distributions, flow.tensor), edge(torch.distributions, torch.tensor).numpy())
