"""Reading and writing by indices and masks, counting, and embeddings."""

from functools import partial

import numpy as np

from tests.ops.table.row import MASK, TIED, Input, N, Refusal, Row, X, always, function, ones, tensor
from tests.ops.table.shapes import brackets, indices

counted = partial(Row, traces=False)
LONGS = always("int64")
GRID_MASK, TABLE, SLICES = Input((4, 5), dtype="bool"), Input((6, 3)), Input((N, 3, 2, 5))
LONG_LINE = Input((150, 2))  # which CUDA sorts by index


def listing(x, values):
    """Indices on the device of x, for either library."""
    return x.new_zeros(()).long().new_tensor(values)


def assigned(x, index, value):
    x[index] = value
    return x


def assignment(name, index, *inputs, kind=Row, **fields):
    """`index` takes the inputs after the first, of which the last is the value."""
    return kind(
        f"index {name}",
        lambda _, x, *rest: assigned(x.clone(), index(*rest), rest[-1]),
        lambda x, *rest: assigned(x.copy(), index(*rest), rest[-1]),
        (X, *inputs),
        **fields,
    )


def both_forms(name, arguments, reference, inputs, **fields):
    """The row of a method and of its in-place form. `arguments` takes all the inputs."""
    op, keywords = name.split()[0], fields.pop("keywords", {})

    def call(suffix, x, *rest):
        return getattr(x, op + suffix)(*arguments(x, *rest), **keywords)

    return Row(name, lambda _, *xs: call("", *xs), reference, inputs, in_place=partial(call, "_"), **fields)


def folded(x, index, values, combine=np.add):
    x = x.copy()
    combine.at(x, index, values)
    return x


def along(index, dim):
    """The NumPy index that a gather or scatter along a dimension stands for."""
    return tuple(index if other == dim else grid for other, grid in enumerate(np.indices(index.shape)))


def runs(x):
    starts = np.flatnonzero(np.r_[True, x[1:] != x[:-1]][: len(x)])
    counts = np.diff(np.r_[starts, len(x)])
    return x[starts], np.repeat(np.arange(len(starts)), counts), counts


def searched(sequences, values, side):
    found = [np.searchsorted(np.sort(line), wanted, side) for line, wanted in zip(sequences, values, strict=True)]
    return np.reshape(found, values.shape)


def with_inverse_and_counts(dtype):
    return dtype, "int64", "int64"


PLACES, SPREAD = [[2, 0, 1], [1, 3, 0]], indices((N, 2, 6, 5), 3)

ROWS = [
    brackets("lists", np.s_[:, [[2], [0]], [3, -1, 0]], Row),
    brackets("lists-apart", np.s_[:, [2, 0, 2], 1:, [4, -1, 4]], Row),
    counted("index mask", lambda _, x, m: x[..., m], lambda x, m: x[..., m], (X, GRID_MASK)),
    assignment("put", lambda y: np.s_[:, [2, 0], :, [1, -1]], Input((2, 1, 4))),
    assignment("put-mask", lambda m, y: np.s_[..., m], GRID_MASK, Input((N, 3, 1)), kind=counted),
    Row(
        "index fill-mask",
        lambda _, x, m: assigned(x.clone(), m, 1),
        lambda x, m: np.where(m, 1, x).astype(x.dtype),
        (X, MASK),
        zero_dim=True,
    ),
    both_forms(
        "index_put accumulate",
        lambda x, i, j, y: ((i, j), y, True),
        lambda x, i, j, y: folded(x, (i, j), y),
        (TABLE, indices((4, 1), 5, low=-6), indices((5,), 2), Input((4, 5))),
    ),
    both_forms(
        "index_add",
        lambda x, i, y: (0, i, y),
        folded,
        (Input((5, 2)), indices((150,), 4, "int32"), LONG_LINE),
    ),
    both_forms(
        "index_add alpha",
        lambda x, i, y: (2, i, y),
        lambda x, i, y: folded(x, np.s_[:, :, i], y + y),
        (X, indices((2,), 3), SLICES),
        keywords={"alpha": 2},
    ),
    both_forms(
        "index_copy",
        lambda x, y: (2, listing(x, [3, 1]), y),
        lambda x, y: assigned(x.copy(), np.s_[:, :, [3, 1]], y),
        (X, SLICES),
    ),
    both_forms(
        "index_copy repeats",
        lambda x, i, y: (0, i, y),
        lambda x, i, y: assigned(x.copy(), i, y),
        (Input((5, 2)), indices((150,), 3), LONG_LINE),
        differentiable=False,
        peer=False,
    ),
    both_forms(
        "index_fill",
        lambda x, i: (-1, i, 1),
        lambda x, i: assigned(x.copy(), np.s_[..., i], 1),
        (X, indices((3,), 4, low=-5)),
    ),
    both_forms(
        "scatter",
        lambda x, y: (1, listing(x, PLACES), y),
        lambda x, y: assigned(x.copy(), along(np.array(PLACES), 1), y[:2, :3]),
        (Input((3, 4)), Input((2, 3))),
    ),
    both_forms("scatter value", lambda x, i: (2, i, 1), lambda x, i: assigned(x.copy(), along(i, 2), 1), (X, SPREAD)),
    both_forms(
        "scatter multiply",
        lambda x, i, y: (0, i, y),
        lambda x, i, y: folded(x, along(i, 0), y[:4], np.multiply),
        (TABLE, indices((4, 3), 5), TABLE),
        keywords={"reduce": "multiply"},
        differentiable=False,
        peer=False,  # PyTorch warns that it is deprecated
    ),
    both_forms(
        "scatter_add",
        lambda x, i, y: (2, i, y),
        lambda x, i, y: folded(x, along(i, 2), y),
        (X, SPREAD, Input((N, 2, 6, 5))),
    ),
    Row("take", function("take"), np.take, (Input((3, 4, 5)), indices((N, 7), 59, low=-60))),
    Row(
        "take_along_dim",
        function("take_along_dim", 2),
        lambda x, i: np.take_along_axis(x, i, 2),
        (X, indices((1, 3, 6, 1), 3)),
    ),
    counted("masked_select", function("masked_select"), lambda x, m: x[..., m].ravel(), (X, GRID_MASK)),
    both_forms(
        "masked_scatter",
        lambda x, m, y: (m, y),
        lambda x, m, y: assigned(x.copy(), m, y.ravel()[: m.sum()]),
        (X, MASK, X),
    ),
    both_forms(
        "masked_scatter rows",
        lambda x, m, y: (m, y),
        lambda x, m, y: assigned(x.copy(), whole := np.broadcast_to(m, x.shape), y.ravel()[: whole.sum()]),
        (X, Input((N, 3, 4, 1), dtype="bool"), Input((N, 3, 4, 7))),
    ),
    counted("nonzero", function("nonzero"), np.argwhere, (TIED,), result=LONGS, zero_dim=True),
    counted("argwhere", function("argwhere"), np.argwhere, (Input((N,), whole=True),), result=LONGS),
    counted("where alone", function("where"), np.where, (TIED,), result=always(["int64"] * 4)),
    counted(
        "unique",
        function("unique", return_inverse=True, return_counts=True),
        partial(np.unique, return_inverse=True, return_counts=True),
        (TIED,),
        result=with_inverse_and_counts,
        differentiable=False,
    ),
    counted(
        "unique dim",
        function("unique", dim=1),
        partial(np.unique, axis=1),
        (Input((2, 30), -1, 1, whole=True),),
        differentiable=False,
    ),
    counted(
        "unique_consecutive",
        function("unique_consecutive", True, True),
        runs,
        (Input((40,), -1, 1, whole=True),),
        result=with_inverse_and_counts,
        differentiable=False,
    ),
    counted(
        "bincount",
        function("bincount", minlength=3),
        partial(np.bincount, minlength=3),
        (indices((N,), 9),),
        result=LONGS,
    ),
    Row(
        "searchsorted",
        lambda f, s, x: f.searchsorted(s, x.contiguous(), side="right", sorter=s.argsort()),
        partial(searched, side="right"),
        (Input((N, 7), whole=True), Input((N, 9), whole=True)),
        result=LONGS,
    ),
    Row(
        "bucketize",
        lambda f, x, s: f.bucketize(x, s.sort().values, out_int32=True),
        lambda x, s: np.searchsorted(np.sort(s), x),
        (TIED, Input((4,), whole=True)),
        result=always("int32"),
    ),
    Row("embedding", lambda f, w, i: f.embedding(i, w), lambda w, i: w[i], (TABLE, indices((N, 40), 5))),
    Row("one_hot", function("one_hot", 5), lambda i: np.eye(5)[i], (indices((N, 3), 4),), result=LONGS),
]

REFUSALS = [
    Refusal(lambda f: ones(2, 3)[ones(3) > 0], IndexError, r"index: .*mask.*\[3\].*\[2\]"),
    Refusal(lambda f: ones(2, 3)[[0, 1], [0, 1, 2]], IndexError, r"index: .*\[2\] and \[3\]"),
    Refusal(lambda f: ones(2, 3)[[0], [3]], IndexError, "index: index 3 .*dimension 1 with size 3"),
    Refusal(lambda f: ones(2)[[0], [0]], IndexError, r"index: too many .*\[2\]"),
    Refusal(lambda f: ones(2)[ones(2)], IndexError, "index: .*float32"),
    Refusal(lambda f: assigned(ones(4), [0, 1], ones(3)), RuntimeError, r"index_put_: .*\[3\].*\[2\]"),
    Refusal(lambda f: assigned(ones(4), [0], ones(1, dtype="int64")), RuntimeError, "index_put_: .*float32.*int64"),
    Refusal(lambda f: assigned(ones(4, dtype="int8"), [0], 300), RuntimeError, "index_put_: .*300"),
    Refusal(lambda f: ones(2).index_add(0, tensor([-1]), ones(1)), IndexError, "index_add: index -1 .*size 2"),
    Refusal(lambda f: ones(2).index_copy(0, tensor([1]), ones(2)), RuntimeError, r"index_copy: .*\[2\].*1 indices"),
    Refusal(lambda f: ones(2).index_fill(0, tensor([-3]), 0), IndexError, "index_fill: index -3 .*size 2"),
    Refusal(lambda f: ones(2).scatter(0, tensor([2**62]), 0), IndexError, f"scatter: index {2**62} .*size 2"),
    Refusal(lambda f: ones(2).scatter(0, tensor([0, 1]), ones(1)), RuntimeError, r"scatter: .*\[2\].*\[1\]"),
    Refusal(lambda f: ones(2, 2).scatter(1, tensor([[0]] * 3), 0), RuntimeError, r"scatter: .*\[3, 1\].*\[2, 2\]"),
    Refusal(lambda f: ones(2).scatter(0, tensor([0]), 0, reduce="max"), RuntimeError, "scatter: .*'max'"),
    Refusal(lambda f: ones(2, 3).take(tensor([6])), IndexError, "take: index 6 .*size 6"),
    Refusal(lambda f: ones(2).masked_select(ones(2)), RuntimeError, "masked_select: .*float32"),
    Refusal(lambda f: ones(3).masked_scatter(ones(3) > 0, ones(2)), RuntimeError, "masked_scatter: .*the 2 of"),
    Refusal(lambda f: ones(2, 3).masked_scatter(ones(2, 1) > 0, ones(5)), RuntimeError, "masked_scatter: .*the 5 of"),
    Refusal(lambda f: f.bincount(tensor([1, -2])), RuntimeError, "bincount: .*-2"),
    Refusal(lambda f: f.searchsorted(ones(2, 3), ones(3, 3)), RuntimeError, r"searchsorted: .*\[3, 3\].*\[2, 3\]"),
    Refusal(lambda f: f.embedding(tensor([-1]), ones(2, 3)), IndexError, "embedding: index -1 .*2 embeddings"),
    Refusal(lambda f: f.embedding(tensor([0]), ones(2, 3), 2), ValueError, "embedding: padding_idx 2"),
    Refusal(lambda f: f.embedding(tensor([0]), ones(2, 3), sparse=True), NotImplementedError, "embedding: sparse"),
]
