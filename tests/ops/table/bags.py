"""Layers that are composed of lookups and products."""

import numpy as np

from tests.ops.table.row import FLOATS, NUMBERS, Input, N, Refusal, Row, function, ones, tensor

INDEX, TABLE = Input((N, 3), 0, 4, "int64"), Input((5, 4))


def bag(mode):
    def reference(index, table):
        return np.array([getattr(table[row], mode)(0) for row in index]).reshape(-1, 4)

    return Row(f"embedding_bag {mode}", function("embedding_bag", mode=mode), reference, (INDEX, TABLE), FLOATS)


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
        "bilinear",
        function("bilinear"),
        lambda x, y, weight, bias: np.einsum("na,kab,nb->nk", x, weight, y) + bias,
        (Input((N, 2), -1, 1), Input((N, 3), -1, 1), Input((4, 2, 3), -1, 1), Input((4,))),
        NUMBERS,
    ),
]

REFUSALS = [
    refusal(r".*vector.*\[2\]", ValueError),
    refusal(r"offsets.*\[1, 2\]", RuntimeError, [1, 2]),
    refusal(r"offsets.*\[0, 3\]", RuntimeError, [0, 3]),
    refusal("mode.*'min'", ValueError, [0], mode="min"),
    Refusal(lambda f: f.bilinear(ones(2), ones(3), ones(4, 3, 2)), RuntimeError, r"bilinear: .*\[4, 3, 2\]"),
]
