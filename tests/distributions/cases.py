"""A batch of two of each family, for any library. `D` is its `distributions`, and `t` makes a tensor."""

LOC, SCALE, SHAPE, CHANCES = [-1.0, 0.5], [0.5, 2.0], [0.7, 3.0], [0.2, 0.7]
WEIGHTS = [[1.0, 2.0, 5.0], [3.0, 0.5, 0.5]]
FACTOR = [[[1.0, 0, 0], [0.5, 2, 0], [-0.3, 0.4, 0.7]], [[2.0, 0, 0], [0, 1, 0], [1, -1, 1]]]


def definite(t):
    factor = t(FACTOR)
    return factor @ factor.mT


def transformed(make):
    return lambda D, t: D.TransformedDistribution(D.Normal(t(LOC), t(SCALE) / 4), make(D, t))


CASES = {
    "Normal": lambda D, t: D.Normal(t(LOC), t(SCALE)),
    "Normal-number": lambda D, t: D.Normal(t(LOC), 2),
    "Laplace": lambda D, t: D.Laplace(t(LOC), t(SCALE)),
    "Cauchy": lambda D, t: D.Cauchy(t(LOC), t(SCALE)),
    "Gumbel": lambda D, t: D.Gumbel(t(LOC), t(SCALE)),
    "StudentT": lambda D, t: D.StudentT(t([9.0, 20.0]), t(LOC), t(SCALE)),
    "StudentT-heavy": lambda D, t: D.StudentT(t([0.8, 1.5])),
    "Uniform": lambda D, t: D.Uniform(t(LOC), t(SCALE)),
    "Exponential": lambda D, t: D.Exponential(t(SCALE)),
    "Gamma": lambda D, t: D.Gamma(t(SHAPE), t(SCALE)),
    "Chi2": lambda D, t: D.Chi2(t(SHAPE) * 2),
    "Beta": lambda D, t: D.Beta(t(SHAPE), t(SCALE)),
    "LogNormal": lambda D, t: D.LogNormal(t(LOC), t(SCALE) / 4),
    "HalfNormal": lambda D, t: D.HalfNormal(t(SCALE)),
    "HalfCauchy": lambda D, t: D.HalfCauchy(t(SCALE)),
    "Bernoulli": lambda D, t: D.Bernoulli(t(CHANCES)),
    "Bernoulli-logits": lambda D, t: D.Bernoulli(logits=t(LOC)),
    "Geometric": lambda D, t: D.Geometric(t(CHANCES)),
    "Binomial": lambda D, t: D.Binomial(7, t(CHANCES)),
    "NegativeBinomial": lambda D, t: D.NegativeBinomial(t(SHAPE), logits=t(LOC)),
    "Poisson": lambda D, t: D.Poisson(t(SHAPE)),
    "Categorical": lambda D, t: D.Categorical(t(WEIGHTS)),
    "Categorical-logits": lambda D, t: D.Categorical(logits=t(WEIGHTS)),
    "OneHotCategorical": lambda D, t: D.OneHotCategorical(t(WEIGHTS)),
    "OneHotCategoricalStraightThrough": lambda D, t: D.OneHotCategoricalStraightThrough(t(WEIGHTS)),
    "Multinomial": lambda D, t: D.Multinomial(5, t(WEIGHTS)),
    "Dirichlet": lambda D, t: D.Dirichlet(t(WEIGHTS)),
    "MultivariateNormal": lambda D, t: D.MultivariateNormal(t(WEIGHTS), definite(t)),
    "MultivariateNormal-precision": lambda D, t: D.MultivariateNormal(t(WEIGHTS[0]), precision_matrix=definite(t)),
    "MultivariateNormal-shared": lambda D, t: D.MultivariateNormal(t(WEIGHTS), scale_tril=t(FACTOR[0]).tril()),
    "Wishart": lambda D, t: D.Wishart(t([6.0, 9.5]), definite(t)),
    "Independent": lambda D, t: D.Independent(D.Normal(t(WEIGHTS), t(WEIGHTS[0])), 1),
    "MixtureSameFamily": lambda D, t: D.MixtureSameFamily(D.Categorical(t(WEIGHTS)), D.Normal(t(WEIGHTS), t(0.5))),
    "RelaxedBernoulli": lambda D, t: D.RelaxedBernoulli(t(0.8), t(CHANCES)),
    "RelaxedOneHotCategorical": lambda D, t: D.RelaxedOneHotCategorical(t(0.8), logits=t(WEIGHTS) / 4),
    "falling": transformed(lambda D, t: [D.AffineTransform(t(1.0), -t(SCALE)), D.ExpTransform()]),
    "squashed": transformed(lambda D, t: [D.TanhTransform(cache_size=1), D.AffineTransform(1, 2)]),
    "powered": transformed(lambda D, t: [D.SoftplusTransform(), D.PowerTransform(t(SCALE))]),
    "undone": transformed(lambda D, t: D.ComposeTransform([D.SigmoidTransform(), D.ExpTransform().inv])),
    "broadcast": transformed(lambda D, t: D.AffineTransform(t(WEIGHTS).mT, t(SCALE), event_dim=1)),
    "broken-stick": transformed(lambda D, t: [D.IndependentTransform(D.ExpTransform(), 1), D.StickBreakingTransform()]),
}


def or_none(function):
    """None for what a family does not define."""
    try:
        return function()
    except NotImplementedError:
        return None
