"""Quantiles, histograms, integrals, masked summaries, and writes that combine or replace."""

import itertools
from dataclasses import replace

import numpy as np

from tests.ops.table.row import (
    FLOATS,
    NUMBERS,
    TIED,
    Input,
    N,
    Refusal,
    Row,
    always,
    floating,
    function,
    method,
    ones,
    tensor,
    with_indices,
)

LINES, WHOLE, PLACES = Input((N, 7)), Input((N, 7), -2, 2, whole=True), Input((N, 7), 0, 6, "int64")
MATRIX, VECTOR, KEPT = Input((3, 5)), Input((5,)), np.array([1, 0, 1, 1, 0, 1, 1], bool)


def mode(x):
    counts = (x[:, :, None] == x[:, None]).sum(-1)
    values = np.where(counts == counts.max(-1, keepdims=True), x, 99).min(-1)
    return values, 6 - (x == values[:, None])[:, ::-1].argmax(-1)


def combined(how, combine, x=LINES):
    def reference(x, index, source):
        result = x.copy()
        combine.at(result, (np.arange(len(x))[:, None], index), source)
        return result

    def call(f, x, index, source):
        return f.scatter_reduce(x, 1, index, source, how)

    return Row(f"scatter_reduce {how}", call, reference, (x, PLACES, x))


def replaced(index):
    def reference(x, source):
        result = x.copy()
        result[index] = source
        return result

    return reference


def masked(name):
    def call(f, x):
        return getattr(f.masked, name)(x, 1, mask=x.new_tensor(KEPT).bool())

    return call


def blocks(a, b):
    return np.block([[a, np.zeros((3, 5), a.dtype)], [np.zeros((1, 5), a.dtype), b[None]]])


def bounded(x):
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    return x * np.where(lengths > 3, 3 / (lengths + 1e-7), 1)


ROWS = [
    Row("logcumsumexp", function("logcumsumexp", 1), lambda x: np.logaddexp.accumulate(x, 1), (LINES,), FLOATS),
    Row("mode", function("mode"), mode, (WHOLE,), result=with_indices, differentiable=False),
    Row("nanmedian", lambda f, x: f.nanmedian(x, 1).values, lambda x: np.median(x, 1), (LINES,)),
    Row("quantile", function("quantile", 0.25, 1), lambda x: np.quantile(x, 0.25, 1), (LINES,), FLOATS),
    Row(
        "nanquantile",
        lambda f, x: f.nanquantile(x, x.new_tensor([0.25, 0.5]), 1, interpolation="higher"),
        lambda x: np.quantile(x, [0.25, 0.5], 1, method="higher"),
        (LINES,),
        FLOATS,
    ),
    Row(
        "cov",
        lambda f, x: f.cov(x, fweights=x.new_tensor([1, 2, 1, 3, 1], dtype=f.int64)),
        lambda x: np.cov(x, fweights=[1, 2, 1, 3, 1]),
        (MATRIX,),
        NUMBERS,
        floating,
    ),
    Row("renorm", function("renorm", 2, 0, 3), bounded, (LINES,), FLOATS, in_place=method("renorm_", 2, 0, 3)),
    Row("trapezoid", function("trapezoid", dx=0.5), lambda x: np.trapezoid(x, dx=0.5), (LINES,), NUMBERS, floating),
    Row(
        "gradient",
        function("gradient", dim=1, edge_order=2),
        lambda x: np.gradient(x, axis=1, edge_order=2),
        (LINES,),
        NUMBERS,
        floating,
    ),
    Row(
        "histc",
        function("histc", 4, -2, 2),
        lambda x: np.histogram(x, 4, (-2, 2))[0],
        (WHOLE,),
        NUMBERS,
        differentiable=False,
    ),
    Row(
        "histc own-range",
        function("histc", 2),
        lambda x: np.histogram(x, 2)[0],
        (WHOLE,),
        NUMBERS,
        differentiable=False,
    ),
    Row(
        "histogram",
        function("histogram", 4, range=(-2, 2)),
        lambda x: np.histogram(x, 4, (-2, 2)),
        (WHOLE,),
        FLOATS,
        lambda dtype: (dtype, dtype),
        differentiable=False,
    ),
    *(
        Row(
            f"isin among-{size}",
            function("isin"),
            np.isin,
            (TIED, Input((size,), 0, 9, whole=True)),
            result=always("bool"),
        )
        for size in (3, 12)
    ),
    combined("amax", np.maximum),
    combined("amin", np.minimum),
    combined("prod", np.multiply, Input((N, 7), 0.5, 1.5)),
    Row("mean masked", masked("mean"), lambda x: x[:, KEPT].mean(1), (LINES,), FLOATS),
    Row("var masked", masked("var"), lambda x: x[:, KEPT].var(1, ddof=1), (LINES,), result=floating),
    Row("leaky_relu_", lambda f, x: f.leaky_relu_(x.clone(), 0.5), lambda x: np.maximum(x, x / 2), (LINES,), FLOATS),
    Row("kron", function("kron"), np.kron, (MATRIX, VECTOR)),
    Row("block_diag", function("block_diag"), blocks, (MATRIX, VECTOR)),
    Row("slice_scatter", function("slice_scatter", 1, 1, None, 2), replaced(np.s_[:, 1::2]), (LINES, Input((N, 3)))),
    Row("fill_diagonal_", lambda _, x: x.clone().fill_diagonal_(1), lambda x: np.where(np.eye(3, 5), 1, x), (MATRIX,)),
    Row("combinations", function("combinations", 3), lambda x: np.array([*itertools.combinations(x, 3)]), (VECTOR,)),
    Row(
        "triu_indices",
        lambda f, x: f.triu_indices(*x.shape, -1, device=x.device),
        lambda x: np.array(np.triu_indices(3, -1, 5)),
        (MATRIX,),
        result=always("int64"),
    ),
    Row(
        "nonzero_static",
        function("nonzero_static", size=15),
        lambda x: np.pad(np.argwhere(x), [(0, (x == 0).sum()), (0, 0)], constant_values=-1),
        (Input((3, 5), 0, 1, whole=True),),
        result=always("int64"),
    ),
    Row("transpose_", lambda _, x: x.clone().transpose_(0, 1).unsqueeze_(1), lambda x: x.T[:, None], (LINES,)),
]
# PyTorch takes fewer dtypes for most of these, so only its own samples hold them to it.
ROWS = [replace(row, peer=False, slow=True) for row in ROWS]

REFUSALS = [
    Refusal(lambda f: f.quantile(ones(3), 1.5), RuntimeError, "quantile: .*1.5"),
    Refusal(lambda f: f.quantile(ones(3), 0.5, interpolation="cubic"), RuntimeError, "quantile: .*'cubic'"),
    Refusal(lambda f: f.cov(ones(2, 3), fweights=ones(3)), RuntimeError, "cov: fweights.*float32"),
    Refusal(lambda f: f.histc(ones(3), 0), RuntimeError, "histc: .*0 bins"),
    Refusal(lambda f: f.hsplit(ones(2, 5), 2), RuntimeError, r"hsplit: .*\[2, 5\]"),
    Refusal(lambda f: f.select_scatter(ones(2, 3), ones(2), 0, 0), RuntimeError, r"select_scatter: .*\[2\].*\[3\]"),
    Refusal(lambda f: f.scatter_reduce(ones(2), 0, tensor([0]), ones(1), "or"), RuntimeError, "scatter_reduce: .*'or'"),
    Refusal(lambda f: ones(2, 3).sum_to_size(2), RuntimeError, r"sum_to_size: .*\[2\].*\[2, 3\]"),
]
