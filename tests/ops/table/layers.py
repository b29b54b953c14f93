"""Rows for the functions of `nn.functional`."""

import math
from dataclasses import replace

import numpy as np

import minitensor.nn.functional as F
from tests.ops.references import conv2d, conv2d_grads
from tests.ops.table.row import FLOATS, NUMBERS, Input, N, Refusal, Row, X, floating, ones

LINES, SHARES = Input((N, 3, 5)), Input(low=0, high=1)


def functional(name, *arguments, **keywords):
    """The call of a function of `nn.functional`, on the inputs and then on these arguments."""
    return lambda f, *tensors: getattr(f.nn.functional, name)(*tensors, *arguments, **keywords)


def standardised(x, dims, eps=1e-5):
    return (x - x.mean(dims, keepdims=True)) / np.sqrt(x.var(dims, keepdims=True) + eps)


def grouped(x, weight, bias):
    return standardised(x.reshape(len(x), 2, 2 * x.shape[2]), 2).reshape(x.shape) * weight[:, None] + bias[:, None]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


def activation(name, reference, *numbers, in_place=False, dtypes=FLOATS):
    written = (lambda x: getattr(F, name)(x, *numbers, inplace=True)) if in_place else None
    return Row(name, functional(name, *numbers), reference, dtypes=dtypes, in_place=written, zero_dim=True)


def composed(name, reference, inputs, *arguments, **keywords):
    return Row(name, functional(name.split()[0], *arguments, **keywords), reference, inputs, FLOATS)


def also_int64(row):
    return replace(row, dtypes=(*FLOATS, "int64"))


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def spread(x, weight, bias):
    image = np.zeros((len(x), 2, 6, 10))
    return conv2d_grads(x, image, weight, (2, 2), (1, 0), (1, 1), 1)[0] + bias[:, None, None]


def stretched(x, size=8):
    places = (np.arange(size) + 0.5) * 5 / size - 0.5
    return x @ np.array([np.interp(places, range(5), row) for row in np.eye(5)])


def doubled_images(f, x):
    """Every weight is a whole number of sixteenths, so even bytes are exact."""
    return f.nn.functional.interpolate((x * 16).to(x.dtype), 10, mode="bilinear")


ROWS = [
    Row(
        "layer_norm",
        lambda f, x, *affine: f.nn.functional.layer_norm(x, (5,), *affine),
        lambda x, weight, bias: standardised(x, -1) * weight + bias,
        (X, Input((5,)), Input((5,))),
        FLOATS,
    ),
    Row(
        "layer_norm of-data",
        lambda f, x, weight: f.nn.functional.layer_norm(x, (5,), weight),
        lambda x, weight: standardised(x, -1) * weight,
        (Input(constant=True), Input((5,))),
        FLOATS,
        slow=True,
    ),
    Row(
        "layer_norm bare",
        functional("layer_norm", (3, 5), eps=0.5),
        lambda x: standardised(x, (1, 2), 0.5),
        (LINES,),
        FLOATS,
    ),
    Row(
        "rms_norm",
        lambda f, x, weight: f.nn.functional.rms_norm(x, (5,), weight, 0.1),
        lambda x, weight: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * weight,
        (LINES, Input((5,))),
        FLOATS,
    ),
    Row(
        "group_norm",
        lambda f, x, *affine: f.nn.functional.group_norm(x, 2, *affine),
        grouped,
        (Input((N, 4, 5)), Input((4,)), Input((4,))),
        FLOATS,
    ),
    Row(
        "group_norm images",
        lambda f, x, *affine: f.nn.functional.group_norm(x, 2, *affine),
        lambda x, *affine: grouped(x.reshape(-1, 4, 15), *affine).reshape(x.shape),
        (Input((N, 4, 3, 5)), Input((4,)), Input((4,))),
        FLOATS,
    ),
    Row("softsign", functional("softsign"), lambda x: x / (1 + abs(x)), result=floating, slow=True),
    Row("tanhshrink", functional("tanhshrink"), lambda x: x - np.tanh(x), result=floating, slow=True),
    Row(
        "gelu",
        functional("gelu"),
        lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
        dtypes=FLOATS,
        zero_dim=True,
    ),
    Row(
        "gelu tanh",
        functional("gelu", approximate="tanh"),
        lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        dtypes=FLOATS,
    ),
    activation("silu", lambda x: x * sigmoid(x), in_place=True),
    activation("mish", lambda x: x * np.tanh(np.logaddexp(0, x)), in_place=True),
    activation("logsigmoid", lambda x: -np.logaddexp(0, -x)),
    activation("softplus", lambda x: np.where(2 * x > 5, x, np.logaddexp(0, 2 * x) / 2), 2, 5),
    activation("elu", lambda x: elu(x, 0.5), 0.5, in_place=True),
    activation("leaky_relu", lambda x: np.maximum(x, 0.2 * x), 0.2, in_place=True),
    activation("hardtanh", lambda x: np.clip(x, 1, 3), 1, 3, in_place=True, dtypes=NUMBERS),
    activation("threshold", lambda x: np.where(x > 1, x, 7), 1, 7, in_place=True, dtypes=NUMBERS),
    # PyTorch's slope has only float32's digits, even in float64.
    replace(activation("hardsigmoid", lambda x: np.clip(x / 6 + 0.5, 0, 1), in_place=True), peer=False),
    activation("hardswish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), in_place=True),
    activation("hardshrink", lambda x: x * (abs(x) > 1.5), 1.5),
    activation("softshrink", lambda x: np.sign(x) * np.maximum(abs(x) - 1.5, 0), 1.5),
    composed("prelu", lambda x, slope: np.where(x > 0, x, x * slope[:, None]), (LINES, Input((3,)))),
    composed("glu", lambda x: x[:, :, :2] * sigmoid(x[:, :, 2:]), (X,), 2),
    composed("cosine_similarity", lambda x, y: (unit(x) * unit(y)).sum(1), (X, X)),
    composed(
        "smooth_l1_loss",
        lambda x, y: np.mean(np.where(abs(x - y) < 2, (x - y) ** 2 / 4, abs(x - y) - 1)),
        (X, X),
        beta=2,
    ),
    composed("binary_cross_entropy", lambda p, y: -np.mean(y * np.log(p) + (1 - y) * np.log1p(-p)), (SHARES, SHARES)),
    composed("binary_cross_entropy_with_logits", lambda x, y: np.mean(np.logaddexp(0, x) - x * y), (X, SHARES)),
    composed("instance_norm", lambda x: standardised(x, 2), (LINES,)),
    also_int64(
        composed(
            "conv1d",
            lambda x, w: conv2d(x[:, :, None], w[:, :, None], None, (1, 2), (0, 1))[:, :, 0],
            (LINES, Input((2, 3, 3))),
            None,
            2,
            1,
        )
    ),
    also_int64(
        composed(
            "conv_transpose2d",
            spread,
            (Input((N, 3, 3, 5), -1, 1), Input((3, 2, 3, 2), -1, 1), Input((2,), -1, 1)),
            2,
            (1, 0),
            (1, 0),
        )
    ),
    composed("interpolate linear", stretched, (LINES,), 8, mode="linear"),
    Row(
        "interpolate bilinear",
        doubled_images,
        lambda x: stretched(stretched(x * 16, 10).mT, 10).mT,
        (Input((N, 3, 5, 5)),),
        (*FLOATS, "uint8"),
        slow=True,
    ),
    Row("interpolate nearest", functional("interpolate", None, 2), lambda x: x.repeat(2, 2).repeat(2, 3), slow=True),
]


def refusal(name, error, pattern, arguments):
    return Refusal(lambda f: getattr(f.nn.functional, name)(*arguments()), error, f"{name}: .*{pattern}")


REFUSALS = [
    refusal("layer_norm", RuntimeError, r"\[2\].*\[2, 3\]", lambda: (ones(2, 3), [2])),
    refusal("layer_norm", RuntimeError, r"\[\]", lambda: (ones(2, 3), [])),
    refusal("layer_norm", RuntimeError, r"bias of shape \[3\], not \[1\]", lambda: (ones(2, 3), [3], None, ones(1))),
    refusal("rms_norm", RuntimeError, "weight is float64", lambda: (ones(2, 3), [3], ones(3, dtype="float64"))),
    refusal("group_norm", RuntimeError, r"2 equal groups.*\[2, 3\]", lambda: (ones(2, 3), 2)),
    refusal("gelu", RuntimeError, "'fast'", lambda: (ones(2), "fast")),
    refusal("celu", RuntimeError, "alpha must not be 0", lambda: (ones(2), 0)),
    refusal("selu", RuntimeError, "int64", lambda: (ones(2, dtype="int64"),)),
    refusal("glu", RuntimeError, r"dimension 1 of shape \[2, 3\]", lambda: (ones(2, 3),)),
    refusal("hardtanh", ValueError, "min_val=2 .*max_val=1", lambda: (ones(2), 2, 1)),
    refusal("hardtanh", RuntimeError, "-1.0 .*uint8", lambda: (ones(2, dtype="uint8"),)),
    refusal("softshrink", RuntimeError, "-1", lambda: (ones(2), -1)),
    refusal("leaky_relu", TypeError, "str", lambda: (ones(2), "steep")),
    refusal("prelu", RuntimeError, r"\[2\].*\[2, 3\]", lambda: (ones(2, 3), ones(2))),
    refusal("dropout1d", RuntimeError, r"\[2\]", lambda: (ones(2),)),
    refusal("dropout2d", ValueError, "1.5", lambda: (ones(2, 2), 1.5)),
    refusal("binary_cross_entropy", RuntimeError, "input and target must be between", lambda: (ones(2) * 2, ones(2))),
    refusal("binary_cross_entropy", RuntimeError, "between 0 and 1", lambda: (ones(2), -ones(2))),
    refusal("binary_cross_entropy", ValueError, r"\[2, 1\].*\[2\]", lambda: (ones(2), ones(2, 1))),
    refusal("binary_cross_entropy_with_logits", RuntimeError, r"\[2, 1\]", lambda: (ones(2), ones(2), ones(2, 1))),
    refusal("huber_loss", RuntimeError, "delta.* 0", lambda: (ones(2), ones(2), "sum", 0)),
    refusal("margin_ranking_loss", RuntimeError, r"\[2, 1\]", lambda: (ones(2), ones(2), ones(2, 1))),
    refusal("cosine_embedding_loss", RuntimeError, r"\[2\], \[2\], \[2\]", lambda: (ones(2), ones(2), ones(2))),
    refusal("instance_norm", ValueError, r"\[2, 3, 1\]", lambda: (ones(2, 3, 1),)),
    refusal("conv1d", RuntimeError, "needs 2 input channels", lambda: (ones(1, 3, 4), ones(1, 2, 2))),
    refusal("conv1d", RuntimeError, r"stride.*\(1, 2\)", lambda: (ones(1, 2, 4), ones(1, 2, 2), None, (1, 2))),
    refusal("conv_transpose2d", RuntimeError, r"channels of \[3, 4, 4\]", lambda: (ones(3, 4, 4), ones(2, 1, 2, 2))),
    refusal(
        "conv_transpose2d", RuntimeError, r"size \[-2, -2\]", lambda: (ones(1, 1, 1), ones(1, 1, 2, 2), None, 1, 2)
    ),
    refusal("conv_transpose1d", RuntimeError, "output_padding", lambda: (ones(1, 4), ones(1, 1, 2), None, 2, 0, 2)),
    refusal("interpolate", ValueError, "size=2, scale_factor=2", lambda: (ones(1, 1, 2), 2, 2)),
    refusal("interpolate", NotImplementedError, "'bilinear'", lambda: (ones(1, 1, 2), 2, None, "bilinear")),
    refusal("interpolate", RuntimeError, r"\[2\] to \[0\]", lambda: (ones(1, 1, 2), None, 0.1)),
    refusal("pixel_shuffle", RuntimeError, "3 channels", lambda: (ones(3, 2, 2), 2)),
    refusal("pixel_unshuffle", RuntimeError, "2 x 3", lambda: (ones(1, 2, 3), 2)),
]
