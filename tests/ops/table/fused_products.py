"""The products that a Graph fuses. They have no public functions, so these stand in."""

import numpy as np

from minitensor.core.apply import apply
from minitensor.ops.fusion.products import (
    CONV2D_FUSED,
    CONV2D_INPUT_GRAD_FUSED,
    CONV2D_PACKED,
    CONV2D_STATISTICS,
    LINEAR_FUSED,
)
from minitensor_kernels.window import Axis
from tests.ops import references
from tests.ops.table.row import FLOATS, NUMBERS, Input, N, Refusal, Row, ones


def attributes(weight, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    return tuple(map(Axis, weight.shape[2:], stride, padding, dilation)), groups


def conv2d_fused(x, weight, bias=None, residual=None, relu=False, **how):
    return apply(CONV2D_FUSED, (x, weight, bias, residual), (*attributes(weight, **how), relu))


def conv2d_packed(x, panels, bias=None, residual=None, relu=False, stride=(1, 1), padding=(0, 0), dilation=(1, 1)):
    window = tuple(map(Axis, panels.shape[2:4], stride, padding, dilation))
    return apply(CONV2D_PACKED, (x, panels, bias, residual), (window, relu))


def conv2d_input_grad_fused(dy, weight, residual, **how):
    return apply(CONV2D_INPUT_GRAD_FUSED, (dy, weight, residual), (tuple(residual.shape), *attributes(weight, **how)))


def linear_fused(x, weight, bias=None, residual=None, relu=False):
    return apply(LINEAR_FUSED, (x, weight, bias, residual), (relu,))


def conv2d_statistics(x, weight, bias=None, **how):
    return apply(CONV2D_STATISTICS, (x, weight, bias), attributes(weight, **how))


def fused(name, call, reference, *shapes, dtypes=FLOATS, **options):
    inputs = tuple(Input(shape, -1, 1) for shape in shapes)
    return Row(name, lambda _, *xs: call(*xs), reference, inputs, dtypes, differentiable=False, peer=False, **options)


def with_statistics(y):
    return y, y.mean((0, 2, 3)), y.var((0, 2, 3))


STRIDED = {"stride": (2, 2), "padding": (1, 1), "dilation": (1, 1), "groups": 1}

ROWS = [
    fused(
        "conv2d_fused",
        lambda *xs: conv2d_fused(*xs, relu=True, **STRIDED),
        lambda x, weight, bias, residual: np.maximum(references.conv2d(x, weight, bias, **STRIDED) + residual, 0),
        *[(N, 3, 7, 8), (4, 3, 3, 3), (4,), (N, 4, 4, 4)],
    ),
    fused(
        "conv2d_packed",
        lambda *xs: conv2d_packed(*xs, relu=True, stride=(2, 2), padding=(1, 1)),
        lambda x, panels, bias, residual: np.maximum(
            references.conv2d(x, np.einsum("bphwcf->pfbchw", panels).reshape(4, 6, 3, 3), bias, **STRIDED) + residual, 0
        ),
        *[(N, 6, 7, 8), (2, 2, 3, 3, 3, 2), (4,), (N, 4, 4, 4)],
    ),
    fused(
        "conv2d_input_grad_fused",
        lambda *xs: conv2d_input_grad_fused(*xs, **STRIDED),
        lambda dy, weight, residual: references.conv2d_grads(dy, residual, weight, **STRIDED)[0] + residual,
        *[(N, 4, 4, 4), (4, 3, 3, 3), (N, 3, 7, 8)],
    ),
    fused(
        "linear_fused",
        lambda *xs: linear_fused(*xs, relu=True),
        lambda x, weight, bias, residual: np.maximum(x @ weight.T + bias + residual, 0),
        *[(N, 3, 4, 5), (6, 5), (6,), (N, 3, 4, 6)],
        dtypes=NUMBERS,
    ),
    fused(
        "conv2d_statistics",
        lambda x, *others: [y.to(x.dtype) for y in conv2d_statistics(x, *others, **STRIDED)],  # half gives float32
        lambda *xs: with_statistics(references.conv2d(*xs, **STRIDED)),
        *[(N, 3, 7, 8), (4, 3, 3, 3), (4,)],
        result=lambda dtype: [dtype] * 3,
    ),
]

REFUSALS = [
    Refusal(
        lambda f: conv2d_packed(ones(1, 2, 3, 3), ones(4, 2, 1, 1)),
        RuntimeError,
        r"conv2d_packed: panels of shape \[4, 2, 1, 1\]",
    ),
    Refusal(
        lambda f: conv2d_fused(ones(1, 2, 3, 3), ones(4, 2, 1, 1), None, ones(1, 4, 3, 1)),
        RuntimeError,
        r"conv2d_fused: .*residual.*\[1, 4, 3, 1\].*\[1, 4, 3, 3\]",
    ),
    Refusal(
        lambda f: conv2d_input_grad_fused(ones(1, 4, 3, 3), ones(4, 2, 1, 1), ones(1, 2, 3, 3, dtype="float64")),
        RuntimeError,
        "conv2d_input_grad_fused: .*float32.*float64",
    ),
    Refusal(
        lambda f: linear_fused(ones(2, 3), ones(4, 3), None, ones(4)),
        RuntimeError,
        r"linear_fused: .*residual.*\[4\].*\[2, 4\]",
    ),
]
