"""Quantised weights. Their ops have no public functions, and the weights here are fixed."""

import numpy as np

import minitensor as flow
from minitensor.core.apply import apply
from minitensor.ops.nn.quantized import QUANTIZED_LINEAR_FUSED, quantize, quantized_embedding, quantized_linear
from tests.ops.table.row import FLOATS, Input, N, Refusal, Row, ones, tensor

FEATURES = 18, 70
# Each group spans 0 to 15, so its scale is 1 and its codes are these.
WEIGHT = np.random.default_rng(0).integers(0, 16, FEATURES).astype("float64")
WEIGHT[:, ::32], WEIGHT[:, 1::32] = 0, 15


def codes(like):
    return quantize(like.new_tensor(WEIGHT.tolist(), dtype=flow.float32), 4)


def linear(x, bias=None):
    return quantized_linear(x, codes(x), bias, FEATURES)


def fused(x, bias, residual):
    return apply(QUANTIZED_LINEAR_FUSED, (x, codes(x), bias, residual), (FEATURES, False, True))


def round_trip(weight, index):
    """From zeros and ones, a weight that a scale of 1 fits exactly."""
    return quantized_embedding(index, quantize(weight * weight.new_tensor(15), 4), (18, 96), weight.dtype)


X, BIAS = Input((N, 3, 70), -4, 4, whole=True), Input((18,))
OPTIONS = {"dtypes": FLOATS, "peer": False, "slow": True}

ROWS = [
    Row("quantized_linear", lambda _, *xs: linear(*xs), lambda x, bias: x @ WEIGHT.T + bias, (X, BIAS), **OPTIONS),
    Row(
        "quantized_linear_fused",
        lambda _, *xs: fused(*xs),
        lambda x, bias, residual: np.maximum(x @ WEIGHT.T + bias + residual, 0),
        (X, Input((18,), whole=True), Input((N, 3, 18), whole=True)),
        differentiable=False,
        **OPTIONS,
    ),
    Row(
        "quantize and-look-up",
        lambda _, *xs: round_trip(*xs),
        lambda weight, index: 15 * weight[index],
        (Input((18, 96), 0, 1, whole=True), Input((N, 3), 0, 17, "int64")),
        differentiable=False,
        **OPTIONS,
    ),
]

REFUSALS = [
    Refusal(lambda f: quantize(ones(3), 4), RuntimeError, r"quantize: expected a matrix.*\[3\]"),
    Refusal(lambda f: linear(ones(2, 69)), RuntimeError, r"quantized_linear: .*\[2, 69\].*\[18, 70\]"),
    Refusal(lambda f: linear(ones(2, 70), ones(17)), RuntimeError, r"quantized_linear: a bias.*\[17\]"),
    Refusal(
        lambda f: quantized_linear(ones(2, 70), codes(ones(1)), None, (40, 70)),
        RuntimeError,
        r"quantized_linear: .*not a quantised matrix of shape \[40, 70\]",
    ),
    Refusal(
        lambda f: fused(ones(2, 70), None, ones(18)),
        RuntimeError,
        r"quantized_linear_fused: .*residual.*\[18\].*\[2, 18\]",
    ),
    Refusal(
        lambda f: quantized_embedding(tensor([18]), codes(ones(1)), FEATURES, ones(1).dtype).tolist(),
        IndexError,
        "embedding: index 18 is out of bounds for 18",
    ),
]
