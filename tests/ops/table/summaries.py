"""Scans, norms, statistics, composed products, and further random ops."""

from dataclasses import replace

import numpy as np

from tests.ops.table.creation import drawn, like, normal, uniform, words
from tests.ops.table.reductions import INDEX, NEAR_ONE, ranked
from tests.ops.table.row import (
    ALL,
    FLOATS,
    NONZERO,
    NUMBERS,
    TIED,
    Input,
    N,
    Refusal,
    Row,
    floating,
    function,
    method,
    ones,
    tensor,
    widened,
    with_indices,
)

WEIGHTS = Input((N, 7), low=0.25)


def sized(*shapes):
    """Positive inputs: in half precision, a product is rounded before a term is added that might cancel it."""
    return tuple(Input(shape, low=0, high=2) for shape in shapes)


def twice(dtype):
    return dtype, dtype


def leaders(pick):
    def reference(x):
        values = pick.accumulate(x, -1)
        return values, np.maximum.accumulate((x == values) * np.arange(x.shape[-1]), -1)

    return reference


def of_rank(rank, axis):
    return lambda x: [part.take(rank, axis) for part in ranked(x, axis)]


def norm(order, axis):
    return lambda x: np.linalg.vector_norm(x, ord=order, axis=axis)


def added(name, product, *shapes):
    weights = {"beta": 2, "alpha": 3}
    call, write = function(name, **weights), method(f"{name}_", **weights)
    return Row(name, call, lambda x, a, b: 2 * x + 3 * product(a, b), sized(*shapes), NUMBERS, in_place=write)


def einsum(equation, *shapes):
    return Row(
        f"einsum {equation}", lambda f, *x: f.einsum(equation, *x), lambda *x: np.einsum(equation, *x), sized(*shapes)
    )


def waits(x):
    return -np.log1p(-uniform(x))


def shuffled(x):
    return np.argsort(words(x) % (2**63 - 1))


def by_totals(x):
    edges = x.cumsum(-1)
    return (edges[:, None] <= (uniform(np.ones((len(x), 9))) * edges[:, -1:])[..., None]).sum(-1)


ROWS = [
    Row("cumsum", function("cumsum", 1), lambda x: x.cumsum(1), result=widened, in_place=method("cumsum_", 1)),
    Row("cumsum long", function("cumsum", -1), lambda x: x.cumsum(-1), (Input((N, 23)),), result=widened),
    Row("cumprod", function("cumprod", 1), lambda x: x.cumprod(1), (NEAR_ONE,), result=widened),
    Row("cumprod zeros", function("cumprod", -1), lambda x: x.cumprod(-1), (TIED,), result=widened),
    Row("cummax", function("cummax", -1), leaders(np.maximum), result=with_indices),
    Row("cummin", function("cummin", -1), leaders(np.minimum), result=with_indices),
    Row("norm", function("norm"), norm(2, None), dtypes=FLOATS, zero_dim=True),
    Row("norm 3", function("norm", 3, (1, 2)), norm(3, (1, 2)), dtypes=FLOATS),
    Row("vector_norm", lambda f, x: f.linalg.vector_norm(x, np.inf, -1), norm(np.inf, -1), dtypes=FLOATS),
    Row("matrix_norm", lambda f, x: f.linalg.matrix_norm(x, 1), lambda x: abs(x).sum(2).max(2), (NONZERO,), FLOATS),
    Row("logsumexp", function("logsumexp", (1, 3)), lambda x: np.log(np.exp(x).sum((1, 3))), result=floating),
    Row("std_mean", function("std_mean", 2), lambda x: (x.std(2, ddof=1), x.mean(2)), dtypes=FLOATS, result=twice),
    Row("aminmax", function("aminmax", dim=1), lambda x: (x.min(1), x.max(1)), result=twice),
    Row("count_nonzero", function("count_nonzero", 1), lambda x: np.count_nonzero(x, 1), (TIED,), result=INDEX),
    Row("nansum", function("nansum", 1), lambda x: x.sum(1), result=widened),
    Row("nanmean", function("nanmean", 1), lambda x: x.mean(1), dtypes=FLOATS),
    Row("median", function("median"), lambda x: np.sort(x, None)[(x.size - 1) // 2], zero_dim=True, empty=False),
    Row("median dim", lambda f, x: f.median(x, 2).values, lambda x: of_rank(1, 2)(x)[0]),
    Row("kthvalue", lambda f, x: f.kthvalue(x, 4).values, lambda x: of_rank(3, -1)(x)[0]),
    added("addmm", np.matmul, (N, 5), (N, 4), (4, 5)),
    Row("addmm bias", function("addmm"), lambda x, a, b: x + a @ b, sized((5,), (N, 4), (4, 5)), NUMBERS),
    added("baddbmm", np.matmul, (N, 3, 5), (N, 3, 4), (N, 4, 5)),
    added("addbmm", lambda a, b: (a @ b).sum(0), (3, 5), (2, 3, 4), (2, 4, 5)),
    added("addmv", np.matmul, (N,), (N, 4), (4,)),
    Row("mv", function("mv"), np.matmul, sized((N, 4), (4,)), NUMBERS),
    Row("outer", function("outer"), np.outer, sized((N,), (4,))),
    Row("tensordot", function("tensordot"), np.tensordot, sized((N, 3, 4), (3, 4, 5)), NUMBERS),
    Row("cross", function("cross", dim=1), np.cross, (Input((N, 3)), Input((N, 3))), NUMBERS),
    einsum("...ij,...kj->...ki", (N, 3, 4), (1, 5, 4)),
    einsum("bii,j->bij", (N, 3, 3), (4,)),
    drawn("bernoulli_", lambda _, x: x.clone().bernoulli_(0.25), lambda x: uniform(x) < 0.25, ALL),
    replace(
        drawn("randperm", lambda f, x: f.randperm(len(x), **like(x)), shuffled, NUMBERS, Input((23,))), zero_dim=False
    ),
    drawn("exponential_", lambda _, x: x.clone().exponential_(2), lambda x: waits(x) / 2),
    drawn("geometric_", lambda _, x: x.clone().geometric_(0.5), lambda x: np.ceil(waits(x) / np.log(2)), ALL),
    drawn("log_normal_", lambda _, x: x.clone().log_normal_(0, 0.25), lambda x: np.exp(normal(x) / 4)),
    drawn("random_", lambda _, x: x.clone().random_(2), lambda x: words(x) % 2, ALL),
    drawn("randint_like", function("randint_like", 1, 2), np.ones_like, ALL),
    drawn("normal", lambda f, x: f.normal(x, x), lambda x: x + x * normal(x), x=Input(low=0, high=1)),
    *(
        replace(drawn(name, function("multinomial", *how), reference, x=WEIGHTS, result=INDEX), zero_dim=False)
        for name, how, reference in (
            ("multinomial", (3,), lambda x: np.argsort(waits(x) / x)[:, :3]),
            ("multinomial replacement", (9, True), by_totals),
        )
    ),
]

REFUSALS = [
    Refusal(lambda f: f.cumsum(ones(2, 3), 2), IndexError, "cumsum: dimension 2"),
    Refusal(lambda f: f.norm(ones(2), "nuc"), RuntimeError, "norm: .*'nuc'"),
    Refusal(lambda f: f.linalg.norm(ones(2, 2), 3), RuntimeError, "matrix_norm: .*not 3"),
    Refusal(lambda f: f.norm(ones(2), dtype=f.float16), RuntimeError, "norm: float32 .*float16"),
    Refusal(lambda f: f.median(ones(2, 0), 1), IndexError, r"median: .*\[2, 0\]"),
    Refusal(lambda f: f.kthvalue(ones(3), 4), RuntimeError, "kthvalue: k is 4.*3"),
    Refusal(lambda f: f.addmm(ones(3), ones(2, 4), ones(4, 2)), RuntimeError, r"addmm: .*\[3\].*\[2, 2\]"),
    Refusal(lambda f: f.mv(ones(2, 3), ones(3, 1)), RuntimeError, r"mv: .*\[3, 1\]"),
    Refusal(lambda f: f.tensordot(ones(2, 3), ones(4, 2), 1), RuntimeError, r"tensordot: .*\[2, 3\].*\[4, 2\]"),
    Refusal(lambda f: f.einsum("ij,j", ones(2, 3)), RuntimeError, "einsum: .*2 operands.*1"),
    Refusal(lambda f: f.einsum("ij,j", ones(2, 3), ones(2)), RuntimeError, "einsum: 'j' .*3 and 2"),
    Refusal(lambda f: f.einsum("ii", ones(2, 3)), RuntimeError, r"einsum: 'i' .*\[2, 3\]"),
    Refusal(lambda f: f.einsum("i->j", ones(2)), RuntimeError, "einsum: .*'j'"),
    Refusal(lambda f: f.einsum("i", ones(2, 3)), RuntimeError, r"einsum: .*'i'.*\[2, 3\]"),
    Refusal(lambda f: f.multinomial(tensor([1.0, -0.5]), 1), RuntimeError, "multinomial: .*-0.5"),
    Refusal(lambda f: f.multinomial(tensor([1.0, np.nan]), 2, True), RuntimeError, "multinomial: .*nan"),
    Refusal(lambda f: f.multinomial(tensor([[1.0], [-0.0]]), 1), RuntimeError, "multinomial: .*add up.*got 0"),
    Refusal(lambda f: f.multinomial(ones(3), 4), RuntimeError, r"multinomial: .*4 .*\[3\]"),
    Refusal(lambda f: f.normal(0.0, -ones(2)), RuntimeError, "normal: .*-1"),
    Refusal(lambda f: ones(2).exponential_(0), RuntimeError, "exponential_: .*0"),
]
