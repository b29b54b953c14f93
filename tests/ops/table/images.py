"""Convolution, pooling and batch norm."""

from functools import partial

import numpy as np

from tests.ops import references
from tests.ops.references import adaptive, sliding
from tests.ops.table.layers import also_int64, functional
from tests.ops.table.row import FLOATS, NUMBERS, Input, N, Refusal, Row, function, ones, with_indices

PICTURES, PICTURE = Input((N, 3, 7, 8)), Input((3, 7, 8))
CHANNEL, MEAN, VARIANCE = Input((3,)), Input((3,), constant=True), Input((3,), low=0.5, constant=True)


def convolution(name, *shapes, reference=None, **options):
    inputs = tuple(Input(shape, -1, 1) for shape in shapes)
    reference = reference or partial(references.conv2d, **options)
    return also_int64(Row(name, function("conv2d", **options), reference, inputs))


def pool(name, reference, *arguments, x=PICTURES, **options):
    op = name.split()[0]
    result = {"result": with_indices} if options.get("return_indices") else {}
    dtypes = {"max_pool2d": NUMBERS, "avg_pool2d": (*FLOATS, "int64")}.get(op, FLOATS)
    return Row(name, function(op, *arguments, **options), reference, (x,), dtypes, **result)


def train(library, x, mean, variance, weight, bias):
    mean, variance = mean.clone(), variance.clone()
    return (
        library.nn.functional.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.25),
        mean,
        variance,
    )


def trained(x, mean, variance, weight, bias):
    if len(x):
        mean, variance = 0.75 * mean + 0.25 * x.mean((0, 2, 3)), 0.75 * variance + 0.25 * x.var((0, 2, 3), ddof=1)
    return references.batch_norm(x, None, None, weight, bias), mean, variance


def bare_batch_norm(name, shape):
    return Row(
        name, functional("batch_norm", None, None, training=True), references.batch_norm, (Input(shape),), FLOATS
    )


ROWS = [
    convolution("conv2d thin", (N, 3, 7, 8), (4, 3, 3, 3), (4,), stride=(2, 2), padding=(1, 1)),
    convolution("conv2d wide", (N, 17, 5, 4), (5, 17, 3, 2), padding=(2, 0)),
    convolution("conv2d 1x1", (N, 6, 4, 5), (7, 6, 1, 1), (7,)),
    convolution("conv2d groups", (N, 4, 7, 8), (6, 2, 2, 3), (6,), stride=(1, 3), dilation=(3, 2), groups=2),
    convolution("conv2d depthwise", (N, 4, 6, 5), (4, 1, 3, 2), (4,), stride=(2, 1), padding=(1, 1), groups=4),
    convolution(
        "conv2d same",
        (N, 2, 5, 6),
        (3, 2, 2, 3),
        padding="same",
        reference=lambda x, weight: references.conv2d(x, weight, padding=(1, 1))[..., 1:, :],
    ),
    convolution("conv2d unbatched", (2, 5, 6), (3, 2, 2, 2), reference=lambda x, w: references.conv2d(x[None], w)[0]),
    pool("max_pool2d", lambda x: references.max_pool(x, sliding(7, 3, 2, 1), sliding(8, 3, 2, 1))[0], 3, 2, 1),
    pool(
        "max_pool2d indices",
        lambda x: references.max_pool(x, sliding(7, 2, 2, 0, 2, True), sliding(8, 3, 3, 0, 2, True)),
        (2, 3),
        x=PICTURE,
        dilation=2,
        ceil_mode=True,
        return_indices=True,
    ),
    pool(
        "adaptive_max_pool2d",
        lambda x: references.max_pool(x, adaptive(7, 3), adaptive(8, 5)),
        (3, 5),
        return_indices=True,
    ),
    pool("avg_pool2d", lambda x: references.average_pool(x, sliding(7, 3, 2, 1), sliding(8, 3, 2, 1)), 3, 2, 1),
    pool(
        "avg_pool2d ceil",
        lambda x: references.average_pool(x, sliding(7, 3, 2, 1, 1, True), sliding(8, 3, 2, 1, 1, True), False),
        3,
        2,
        1,
        ceil_mode=True,
        count_include_pad=False,
    ),
    pool(
        "avg_pool2d divisor",
        lambda x: references.average_pool(x, sliding(7, 2, 2), sliding(8, 2, 2), divisor=3),
        2,
        x=PICTURE,
        divisor_override=3,
    ),
    pool("adaptive_avg_pool2d", lambda x: references.average_pool(x, adaptive(7, 7), adaptive(8, 3)), (None, 3)),
    pool("adaptive_avg_pool2d global", lambda x: np.mean(x, (2, 3), keepdims=True), 1),
    Row("batch_norm training", train, trained, (PICTURES, MEAN, VARIANCE, CHANNEL, CHANNEL), FLOATS, lambda t: [t] * 3),
    Row(
        "batch_norm",
        functional("batch_norm"),
        references.batch_norm,
        (PICTURES, MEAN, VARIANCE, CHANNEL, CHANNEL),
        FLOATS,
    ),
    bare_batch_norm("batch_norm vectors", (9, N)),
    bare_batch_norm("batch_norm sequences", (N, 3, 6)),
]


def images(*shape):
    return ones(*(shape or (1, 4, 5, 5)))


REFUSALS = [
    Refusal(lambda f: f.conv2d(images(), ones(2, 3, 3, 3)), RuntimeError, r"conv2d: .*\[2, 3, 3, 3\].*\[1, 4, 5, 5\]"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 6, 3)), RuntimeError, r"conv2d: .*\[1, 4, 5, 5\].*\[6, 3\]"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 3)), RuntimeError, r"conv2d: .*\[2, 4, 3\]"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 0, 1)), RuntimeError, r"conv2d: .*\[2, 4, 0, 1\]"),
    Refusal(lambda f: f.conv2d(ones(5, 5), ones(2, 4, 1, 1)), RuntimeError, r"conv2d: .*\[5, 5\]"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 1, 1), ones(3)), RuntimeError, r"conv2d: .*bias.*\[3\]"),
    Refusal(lambda f: f.conv2d(images(), ones(3, 2, 1, 1), groups=2), RuntimeError, "conv2d: .*3 filters.*2 groups"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 1, 1), groups=0), RuntimeError, "conv2d: .*0 groups"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 1, 1), stride=0), RuntimeError, "conv2d: stride .*not 0"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 1, 1), padding=-1), RuntimeError, "conv2d: padding .*not -1"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 1, 1), dilation=2**40), RuntimeError, f"conv2d: .*not {2**40}"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 1, 1), padding="full"), RuntimeError, "conv2d: .*'full'"),
    Refusal(lambda f: f.conv2d(images(), ones(2, 4, 1, 1), None, 2, "same"), RuntimeError, r"conv2d: .*\[2, 2\]"),
    Refusal(lambda f: f.conv2d(images().double(), ones(2, 4, 1, 1)), RuntimeError, "conv2d: .*float64.*float32"),
    Refusal(lambda f: f.max_pool2d(images(), 6), RuntimeError, r"max_pool2d: .*\[1, 4, 5, 5\].*\[6, 6\]"),
    Refusal(lambda f: f.max_pool2d(images(), 2, padding=2), RuntimeError, "max_pool2d: padding 2 .*size 2"),
    Refusal(lambda f: f.max_pool2d(images(), (1, 2, 3)), RuntimeError, r"max_pool2d: .*\(1, 2, 3\)"),
    Refusal(
        lambda f: f.max_pool2d(images(1, 1, 2, 2), 2, 1, 1, 3), RuntimeError, "max_pool2d: .*dilation 3.*only padding"
    ),
    Refusal(lambda f: f.avg_pool2d(images(), 2, divisor_override=0), RuntimeError, "avg_pool2d: divisor_override"),
    Refusal(lambda f: f.adaptive_avg_pool2d(images(), -1), RuntimeError, "adaptive_avg_pool2d: .*not -1"),
    Refusal(
        lambda f: f.adaptive_avg_pool2d(images(1, 1, 0, 2), 1), RuntimeError, r"adaptive_avg_pool2d: .*\[1, 1, 0, 2\]"
    ),
    Refusal(
        lambda f: f.nn.functional.batch_norm(images(), ones(3), ones(4)),
        RuntimeError,
        r"batch_norm: .*running_mean.*\[3\]",
    ),
    Refusal(
        lambda f: f.nn.functional.batch_norm(images(), ones(4), ones(4).double()), RuntimeError, "batch_norm: .*float64"
    ),
    Refusal(lambda f: f.nn.functional.batch_norm(ones(4), ones(4), ones(4)), RuntimeError, r"batch_norm: .*got \[4\]"),
    Refusal(lambda f: f.nn.functional.batch_norm(images(), None, None), ValueError, "batch_norm: .*running_mean"),
    Refusal(
        lambda f: f.nn.functional.batch_norm(ones(1, 4), None, None, training=True),
        ValueError,
        r"batch_norm: .*\[1, 4\]",
    ),
    Refusal(lambda f: f.nn.functional.batch_norm(images(), ones(4), ones(4), eps=-1), ValueError, "batch_norm: .*-1"),
]
