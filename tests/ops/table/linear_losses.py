from dataclasses import replace

import numpy as np

from tests.ops.table.row import FLOATS, Input, N, Refusal, Row, ones, tensor

NAME = "linear_cross_entropy"


def reference(x, matrix, target, bias=0, weight=None, reduction="mean", ignore_index=-100, label_smoothing=0):
    logits = np.tensordot(x, matrix, (-1, -1)) + bias
    surprise, classes = np.moveaxis(np.log(np.exp(logits).sum(1, keepdims=True)) - logits, 1, -1), len(matrix)
    weight = np.ones(classes) if weight is None else weight
    if target.dtype.kind == "f":
        shares, counted, count = np.moveaxis(target, 1, -1), True, surprise[..., 0].size
    else:
        shares, counted = np.eye(classes)[target], target != ignore_index
        count = (weight[target] * counted).sum()
    losses = ((shares * (1 - label_smoothing) + label_smoothing / classes) * weight * surprise).sum(-1) * counted
    return losses if reduction == "none" else losses.sum() / (count if reduction == "mean" else 1)


def row(label, *inputs, **options):
    def call(library, x, matrix, target, bias=None, weight=None):
        return library.linear_cross_entropy(x, matrix, target, linear_bias=bias, weight=weight, **options)

    return Row(f"{NAME} {label}", call, lambda *arrays: reference(*arrays, **options), inputs, FLOATS)


def floats(*shape):
    return Input(shape, -1, 1)


X, MATRIX, BIAS, WEIGHT = floats(N, 4), floats(5, 4), floats(5), Input((5,), 0.5, 2, constant=True)
LABELS = Input((N,), 0, 4, "int64")

ROWS = [
    row("sum", X, MATRIX, LABELS, BIAS, reduction="sum"),
    replace(row("options", X, MATRIX, LABELS, BIAS, WEIGHT, ignore_index=1, label_smoothing=0.2), slow=True),
    replace(row("none", X, floats(5, 3, 4), Input((N, 3), 0, 4, "int64"), floats(5, 3), reduction="none"), slow=True),
    replace(row("probabilities", X, MATRIX, Input((N, 5), 0, 1, constant=True), label_smoothing=0.2), slow=True),
]


def refusal(pattern, error=RuntimeError, x=(2, 4), matrix=(5, 4), target=lambda: tensor([0, 1]), **options):
    def call(library):
        given = {name: value() if callable(value) else value for name, value in options.items()}
        return library.linear_cross_entropy(ones(*x), ones(*matrix), target(), **given)

    return Refusal(call, error, f"cross_entropy.*{pattern}")


REFUSALS = [
    refusal(r"\[2, 3\] and \[5, 4\]", x=(2, 3)),
    refusal(r"\[1, 2, 4\] and \[5, 4\]", x=(1, 2, 4)),
    refusal(r"\[4\] and \[5, 3, 4\]", x=(4,), matrix=(5, 3, 4)),
    refusal(r"linear_bias.*\[5\].*\[4\]", linear_bias=lambda: ones(4)),
    refusal("float32.*float64", linear_bias=lambda: ones(5, dtype="float64")),
    refusal(r"weight.*\[5\].*\[2\]", weight=lambda: ones(2)),
    refusal(r"labels of shape \[2\].*\[2, 5\].*\[3\]", target=lambda: tensor([0, 1, 2])),
    refusal("target 5 .*5 classes", IndexError, target=lambda: tensor([0, 5])),
    refusal("target -1 ", IndexError, target=lambda: tensor([-1, 0]), weight=lambda: ones(5)),
    refusal("ignore_index=0", target=lambda: ones(2, 5), ignore_index=0),
    refusal("label_smoothing.*2", label_smoothing=2),
    refusal("reduction.*'all'", ValueError, reduction="all"),
    refusal("options.*dict", TypeError, options={}),
]
