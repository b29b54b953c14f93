"""Sums of rows that are looked up, and bilinear forms."""

import numpy as np

from tests.ops.table.row import FLOATS, NUMBERS, Input, N, Refusal, Row, function, ones, tensor

INDEX, TABLE = Input((N, 3), 0, 4, "int64"), Input((5, 4))


def bag(mode):
    def reference(index, table):
        return np.array([getattr(table[row], mode)(0) for row in index]).reshape(-1, 4)

    return Row(f"embedding_bag {mode}", function("embedding_bag", mode=mode), reference, (INDEX, TABLE), FLOATS)


def weighted_bags(index, table, shares):
    rows = table[index] * (shares * (index != 1))[:, None]
    return np.stack([rows[:2].sum(0), rows[:0].sum(0), rows[2:].sum(0)])


def refusal(pattern, error, *offsets, **options):
    return Refusal(
        lambda f: f.embedding_bag(tensor([0, 1]), ones(2, 3), *map(tensor, offsets), **options),
        error,
        f"embedding_bag: {pattern}",
    )


ROWS = [
    bag("mean"),
    bag("max"),
    Row(
        "embedding_bag weighted",
        lambda f, index, table, shares: f.embedding_bag(
            index, table, index.new_tensor([0, 2, 2]), mode="sum", per_sample_weights=shares, padding_idx=1
        ),
        weighted_bags,
        (Input((6,), 0, 4, "int64"), TABLE, Input((6,))),
        FLOATS,
    ),
    Row(
        "bilinear",
        function("bilinear"),
        lambda x, y, weight, bias: np.einsum("na,kab,nb->nk", x, weight, y) + bias,
        (Input((N, 2), -1, 1), Input((N, 3), -1, 1), Input((4, 2, 3), -1, 1), Input((4,))),
        NUMBERS,
    ),
]

REFUSALS = [
    refusal(r".*vector.*\[2\]", ValueError),
    refusal("offsets.*one is 1", RuntimeError, [1, 2]),
    refusal("offsets.*at most 2, but one is 3", RuntimeError, [0, 3]),
    refusal("offsets.*some fall", RuntimeError, [0, 2, 1]),
    refusal("mode.*'min'", ValueError, [0], mode="min"),
    Refusal(lambda f: f.bilinear(ones(2), ones(3), ones(4, 3, 2)), RuntimeError, r"bilinear: .*\[4, 3, 2\]"),
]
