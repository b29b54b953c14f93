import numpy as np

from tests.ops.references import log_softmax
from tests.ops.table.row import (
    ALL,
    FLOATS,
    TIED,
    Input,
    N,
    Refusal,
    Row,
    X,
    always,
    function,
    ones,
    same,
    widened,
    with_indices,
)

NEAR_ONE, INDEX = Input(low=0.75, high=1.25), always("int64")


def folds(name, reference, x=X, dtypes=ALL, result=same, empty=True):
    """Rows over everything, over the innermost dimension, and over outer ones."""
    kinds = (x,), dtypes, result
    return [
        Row(name, function(name), reference, *kinds, zero_dim=True, empty=empty),
        Row(
            f"{name} last",
            function(name, -1),
            lambda x: reference(x, axis=-1 if x.ndim else None),
            *kinds,
            zero_dim=True,
        ),
        Row(
            f"{name} outer",
            function(name, (2, 0), keepdim=True),
            lambda x: reference(x, axis=(0, 2), keepdims=True),
            *kinds,
            empty=empty,
        ),
    ]


def logical(dtype):
    return "uint8" if dtype == "uint8" else "bool"


def ranked(x, axis, descending=False, k=None):
    indices = np.argsort(-1.0 * x if descending else x, axis, kind="stable").take(range(k or x.shape[axis]), axis)
    return np.take_along_axis(x, indices, axis), indices


def extremes(name):
    pick, place = getattr(np, name), getattr(np, f"arg{name}")
    return [
        Row(name, function(name), pick, zero_dim=True, empty=False),
        Row(f"{name} dim", function(name, 1), lambda x: (pick(x, 1), place(x, 1)), result=with_indices),
        Row(f"{name} 0-dim", function(name, 0, True), lambda x: (x, 0), (Input(()),), result=with_indices),
        Row(f"{name} other", function(name), getattr(np, f"{name}imum"), (X, X)),
        Row(f"arg{name}", function(f"arg{name}"), place, (TIED,), result=INDEX, zero_dim=True, empty=False),
        Row(
            f"arg{name} dim", function(f"arg{name}", 2, True), lambda x: place(x, 2, keepdims=True), (TIED,), ALL, INDEX
        ),
    ]


ROWS = [
    *folds("sum", np.sum, result=widened),
    Row("sum dtype", lambda f, x: f.sum(x, 1, dtype=f.float64), lambda x: x.sum(1), result=always("float64")),
    Row("sum numpy-spelling", function("sum", axis=1, keepdims=True), lambda x: x.sum(1)[:, None], result=widened),
    *folds("mean", np.mean, dtypes=FLOATS),
    Row("sum pixels", function("sum", (2, 3)), lambda x: x.sum((2, 3)), result=widened),
    Row("mean pixels", function("mean", (2, 3), True), lambda x: x.mean((2, 3), keepdims=True), dtypes=FLOATS),
    Row("prod", function("prod"), np.prod, (NEAR_ONE,), result=widened, zero_dim=True),
    Row("prod zeros", function("prod", 1), lambda x: x.prod(1), (TIED,), result=widened),
    *folds("amax", np.max, empty=False),
    *folds("amin", np.min, empty=False),
    *folds("any", np.any, Input(low=0, high=1, whole=True), result=logical),
    Row("any no-dims", function("any", ()), lambda x: x != 0, (TIED,), result=logical),
    *folds("all", np.all, TIED, result=logical),
    *folds("var", lambda x, **how: np.var(x, ddof=1, **how) if x.ndim else np.nan, dtypes=FLOATS),
    Row("var biased", function("var", 1, False), lambda x: x.var(1), dtypes=FLOATS),
    Row("std", function("std", (1, 3), correction=2), lambda x: x.std((1, 3), ddof=2), dtypes=FLOATS),
    *extremes("max"),
    *extremes("min"),
    Row("sort", function("sort", dim=2, stable=True), lambda x: ranked(x, 2), result=with_indices),
    Row("sort 0-dim", function("sort"), lambda x: (x, 0), (Input(()),), result=with_indices),
    Row(
        "argsort",
        function("argsort", dim=-1, descending=True, stable=True),
        lambda x: ranked(x, -1, True)[1],
        (Input((N, 70), whole=True),),
        result=INDEX,
    ),
    Row("topk", lambda f, x: f.topk(x, 3).values, lambda x: ranked(x, -1, True, 3)[0]),
    Row("topk smallest", lambda f, x: f.topk(x, 2, 1, largest=False).values, lambda x: ranked(x, 1, k=2)[0]),
    Row("softmax", function("softmax", -1), lambda x: np.exp(log_softmax(x, -1)), dtypes=FLOATS, zero_dim=True),
    Row("softmax batch", function("softmax", 0), lambda x: np.exp(log_softmax(x, 0)), dtypes=FLOATS),
    Row("log_softmax", function("log_softmax", 1), lambda x: log_softmax(x, 1), dtypes=FLOATS),
]

REFUSALS = [
    Refusal(lambda f: f.sum(ones(2, 3), 2), IndexError, "sum: dimension 2 .*-2 to 1"),
    Refusal(lambda f: f.mean(ones(2, 3), (1, -1)), RuntimeError, r"mean: .*twice in \(1, -1\)"),
    Refusal(lambda f: f.sum(ones(2, 3), 1.0), TypeError, "sum: .*1.0"),
    Refusal(lambda f: f.sum(ones(2, 3), dtype="float"), TypeError, "sum: .*'float'"),
    Refusal(lambda f: f.sum(ones(2, 3), dim=0, axis=1), TypeError, "sum: .*dim.*axis"),
    Refusal(lambda f: f.amax(ones(2, 0), 1), IndexError, r"amax: .*\[2, 0\]"),
    Refusal(lambda f: f.max(ones(0)), IndexError, r"max: .*\[0\]"),
    Refusal(lambda f: f.min(ones(2, 0), 1), IndexError, r"min: .*\[2, 0\]"),
    Refusal(lambda f: f.max(ones(2, 3), -3), IndexError, "max: dimension -3"),
    Refusal(lambda f: f.argmax(ones(2, 3), (0, 1)), TypeError, r"argmax: .*\(0, 1\)"),
    Refusal(lambda f: f.var(ones(3), unbiased=True, correction=0), TypeError, "var: .*unbiased.*correction"),
    Refusal(lambda f: f.topk(ones(2, 3), 4), RuntimeError, r"topk: k is 4.*\[2, 3\]"),
    Refusal(lambda f: f.topk(ones(2, 3), -1), RuntimeError, "topk: k is -1"),
    Refusal(lambda f: f.sort(ones(2, 3), 5), IndexError, "sort: dimension 5"),
    Refusal(lambda f: f.softmax(ones(2, 3), 2), IndexError, "softmax: dimension 2"),
]
