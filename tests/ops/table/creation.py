"""Factories and random ops. Their input lends its shape, dtype and device."""

import functools
from functools import partial

import numpy as np

from tests.ops.references import random_words
from tests.ops.table.row import ALL, FLOATS, NUMBERS, OURS, Input, Refusal, Row, X, function, ones, tensor

SEED = 0xFEDCBA9876543210
factory = partial(Row, differentiable=False)


def like(x):
    return {"dtype": x.dtype, "device": x.device}


def seeded(call):
    @functools.wraps(call)
    def run(library, *tensors):
        library.manual_seed(SEED)
        return call(library, *tensors)

    return run


def drawn(name, call, reference, dtypes=FLOATS, x=X, **fields):
    return factory(name, seeded(call), reference, (x,), dtypes, zero_dim=True, peer=False, **fields)


def words(x):
    return random_words(SEED, 0, x.shape)[0]


def uniform(x):
    return words(x) / 2**64


def normal(x):
    first, second = (word / 2**64 for word in random_words(SEED, 0, x.shape))
    return np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second)


def drop_in_place(x):
    return seeded(function("dropout", 0.25, inplace=True))(OURS, x)


ROWS = [
    factory("empty", lambda f, x: f.empty(size=x.shape, **like(x)).fill_(1), np.ones_like, zero_dim=True),
    factory("zeros", lambda f, x: f.zeros(x.shape, **like(x)), np.zeros_like, zero_dim=True, strides=True),
    factory("ones", lambda f, x: f.ones(size=x.shape, **like(x)), np.ones_like, zero_dim=True),
    factory("full", lambda f, x: f.full(x.shape, 3, **like(x)), lambda x: np.full(x.shape, 3), zero_dim=True),
    factory("zeros_like", function("zeros_like"), np.zeros_like, zero_dim=True),
    factory("ones_like", function("ones_like"), np.ones_like, zero_dim=True),
    factory("full_like", function("full_like", 2.5), lambda x: np.full(x.shape, 2.5), zero_dim=True),
    factory("new_ones", lambda _, x: x.new_ones(size=(len(x), 2)), lambda x: np.ones((len(x), 2))),
    factory("new_full", lambda _, x: x.new_full((2,), 7), lambda x: np.full(2, 7)),
    factory("new_tensor", lambda _, x: x.new_tensor([[0, 1], [2, 3]]), lambda x: np.arange(4).reshape(2, 2)),
    factory("arange", lambda f, x: f.arange(end=x.numel(), **like(x)), lambda x: np.arange(x.size), dtypes=NUMBERS),
    factory("arange down", lambda f, x: f.arange(9, 0, -4, **like(x)), lambda x: np.array([9, 5, 1]), dtypes=NUMBERS),
    factory(
        "linspace",
        lambda f, x: f.linspace(1, 9, 2 * len(x) + 1, **like(x)),
        lambda x: np.linspace(1, 9, 2 * len(x) + 1),
        dtypes=NUMBERS,
    ),
    factory("eye", lambda f, x: f.eye(len(x), 70, **like(x)), lambda x: np.eye(len(x), 70)),
    drawn("rand", lambda f, x: f.rand(size=x.shape, **like(x)), uniform),
    drawn("rand_like", function("rand_like"), uniform),
    drawn("uniform_", lambda _, x: x.clone().uniform_(-2, 3), lambda x: 5 * uniform(x) - 2),
    drawn("randn", lambda f, x: f.randn(x.shape, **like(x)), normal),
    drawn("randn_like", function("randn_like"), normal),
    drawn("normal_", lambda _, x: x.clone().normal_(1, 0.5), lambda x: 1 + normal(x) / 2),
    drawn("randint", lambda f, x: f.randint(2, x.shape, **like(x)), lambda x: words(x) % 2, ALL),
    drawn("bernoulli", function("bernoulli"), lambda x: uniform(x) < x, ALL, Input(low=0, high=1)),
    drawn(
        "dropout",
        function("dropout", 0.25),
        lambda x: x * (uniform(x) >= 0.25) / 0.75,
        in_place=drop_in_place,
        differentiable=True,
    ),
]

REFUSALS = [
    Refusal(lambda f: f.zeros(2, -1), RuntimeError, r"zeros: .*\[2, -1\]"),
    Refusal(lambda f: f.zeros(2.5), TypeError, "zeros: .*2.5"),
    Refusal(lambda f: f.zeros(2, size=(2,)), TypeError, "zeros: .*twice"),
    Refusal(lambda f: f.ones(2**40, 2**40), RuntimeError, f"ones: .*{2**40}.*too large"),
    Refusal(lambda f: f.ones([1] * 65), RuntimeError, "ones: .*64 .*65"),
    Refusal(lambda f: f.ones(2, dtype=str), TypeError, "ones: .*str"),
    Refusal(lambda f: f.ones(2, shape=3), TypeError, "ones.*'shape'"),
    Refusal(lambda f: f.ones(2, dtype=f.int64, requires_grad=True), RuntimeError, "int64"),
    Refusal(lambda f: f.empty_strided((2, 3), (1,)), RuntimeError, r"empty_strided: .*\[2, 3\].*\[1\]"),
    Refusal(lambda f: f.full((2,), "1"), TypeError, "full: .*str"),
    Refusal(lambda f: f.full((2,), 128, dtype=f.int8), RuntimeError, "full: .*128.*int8"),
    Refusal(lambda f: f.full((2,), 10**400), RuntimeError, "full: .*1000.*int64"),
    Refusal(lambda f: f.arange(), TypeError, "arange: .*end"),
    Refusal(lambda f: f.arange(0, 5, 0), RuntimeError, "arange: steps of 0 .*0 to 5"),
    Refusal(lambda f: f.arange(5, 0), RuntimeError, "arange: .*5 to 0"),
    Refusal(lambda f: f.arange(np.inf), RuntimeError, "arange: .*inf"),
    Refusal(lambda f: f.arange(0, 1e300, 1e-300), RuntimeError, "arange: .*1e-300"),
    Refusal(lambda f: f.linspace(0, 1, -1), RuntimeError, r"linspace: .*-1"),
    Refusal(lambda f: f.linspace(0, 1, (2, 2)), TypeError, r"linspace: .*\(2, 2\)"),
    Refusal(lambda f: f.eye(-1), RuntimeError, "eye: .*-1"),
    Refusal(lambda f: f.rand(2, generator=5), TypeError, "rand: .*int"),
    Refusal(lambda f: f.randint(3, 3, (2,)), RuntimeError, r"randint: \[3, 3\)"),
    Refusal(lambda f: f.randint(300, (2,), dtype=f.uint8), RuntimeError, r"randint: \[0, 300\).*uint8"),
    Refusal(lambda f: f.randint(2**25, (2,), dtype=f.float32), RuntimeError, f"randint: .*{2**25}.*float32"),
    Refusal(lambda f: f.randperm(-1), RuntimeError, "randperm: .*-1"),
    Refusal(lambda f: f.randperm(300, dtype=f.uint8), RuntimeError, "randperm: 299 .*uint8"),
    Refusal(lambda f: ones(2).uniform_(2, 1), RuntimeError, "uniform_: 2 to 1"),
    Refusal(lambda f: ones(2).uniform_(-3e38, 3e38), RuntimeError, r"uniform_: -3e\+38 to 3e\+38"),
    Refusal(lambda f: ones(2).normal_(0, -1), RuntimeError, "normal_: .*-1"),
    Refusal(lambda f: f.bernoulli(tensor([0.5, 1.5])), ValueError, "bernoulli: .*1.5"),
    Refusal(lambda f: ones(2).bernoulli_(ones(3)), RuntimeError, r"bernoulli_: .*\[3\].*\[2\]"),
    Refusal(lambda f: f.dropout(ones(2), 1.5), ValueError, "dropout: .*1.5"),
    Refusal(lambda f: f.dropout(ones(2), np.nan), ValueError, "dropout: .*nan"),
]
