"""Volumes, sliding windows, sampling between pixels, products of groups, and alignments."""

import itertools
import math

import numpy as np

from tests.ops.table.layers import also_int64, composed, functional, refusal
from tests.ops.table.row import FLOATS, NUMBERS, Input, N, Row, ones, tensor, with_indices


def small(*shapes):
    return tuple(Input(shape, -1, 1) for shape in shapes)


def windows(x, taps, strides, paddings):
    """[N, C, *counts, *taps]"""
    padded = np.pad(x, [(0, 0), (0, 0), *((side, side) for side in paddings)])
    every = np.lib.stride_tricks.sliding_window_view(padded, taps, range(2, x.ndim))
    return every[:, :, *(slice(None, None, step) for step in strides)]


def conv3d(name, shapes, stride, padding):
    def reference(x, weight, bias):
        y = np.einsum("ncdhwijk,fcijk->nfdhw", windows(x, weight.shape[2:], stride, padding), weight)
        return y + bias[:, None, None, None]

    return also_int64(composed(name, reference, small(*shapes), stride, padding))


def spread(x, weight):
    y = np.zeros((len(x), 2, 7, 3, 3))
    for i, j, k in np.ndindex(weight.shape[2:]):
        y[:, :, i : i + 5 : 2, j : j + 2, k : k + 3] += np.einsum("ncdhw,cf->nfdhw", x, weight[..., i, j, k])
    return y[:, :, 1:6]


def columns(x):
    return windows(x, (3, 2), (1, 2), (1, 0)).transpose(0, 1, 4, 5, 2, 3).reshape(len(x), 18, 8)


def maxima(x):
    places = np.arange(60).reshape(1, 1, 3, 4, 5)
    values, places = (
        windows(y, (2, 2, 2), (1, 2, 2), (0, 0, 0)).reshape(*y.shape[:2], 2, 2, 2, 8) for y in (x, places)
    )
    return values.max(-1), np.take_along_axis(places, values.argmax(-1, keepdims=True), -1)[..., 0]


def unpooled(x):
    y = np.zeros((len(x), 3, 4))
    y[..., [1, 2]] = x
    return y


def sampled(x, grid):
    """Each pixel is a tent, which is as wide as two of them."""
    along, down = (
        np.maximum(1 - abs(((grid[..., axis, None] + 1) * size - 1) / 2 - np.arange(size)), 0)
        for axis, size in enumerate(x.shape[:1:-1])
    )
    return np.einsum("nchw,nijh,nijw->ncij", x, down, along)


def affine(theta):
    points = np.array([[(x, y, 1) for x in (-2 / 3, 0, 2 / 3)] for y in (-0.5, 0.5)])
    return np.einsum("hwk,nik->nhwi", points, theta)


def by_experts(x, weight):
    return np.concatenate([x[:2] @ weight[0], x[2:] @ weight[2]])


LABELS = [[1, 1], [2, 0]]


def aligned(f, scores):
    """With the gradient as a result, since that cannot be differentiated again."""
    labels, steps, lengths = (scores.new_tensor(given, dtype=f.int64) for given in (LABELS, [4, 3], [2, 1]))
    with f.enable_grad():
        x = scores.detach().requires_grad_(scores.is_floating_point())
        losses = f.nn.functional.ctc_loss(x, labels, steps, lengths, reduction="none")
        return losses.detach(), f.autograd.grad(losses.sum(), x)[0]


def over_every_path(scores):
    losses, slopes = np.zeros(2), np.zeros(scores.shape)
    for sample, (steps, labels) in enumerate([(4, LABELS[0]), (3, LABELS[1][:1])]):
        shares = np.zeros((steps, 3))
        for path in itertools.product(range(3), repeat=steps):
            if [label for label, _ in itertools.groupby(path) if label] == labels:
                shares[range(steps), path] += math.exp(scores[range(steps), sample, path].sum())
        losses[sample] = -np.log(shares[0].sum())
        slopes[:steps, sample] = np.exp(scores[:steps, sample]) - shares / shares[0].sum()
    return losses, slopes


VOLUMES = Input((N, 2, 3, 4, 5))

ROWS = [
    conv3d("conv3d", [(N, 2, 3, 4, 5), (3, 2, 3, 2, 2), (3,)], (2, 1, 2), (1, 0, 1)),
    conv3d("conv3d patches", [(N, 2, 2, 4, 5), (3, 2, 2, 2, 2), (3,)], (2, 2, 2), (0, 0, 0)),
    also_int64(
        composed("conv_transpose3d", spread, small((N, 3, 3, 2, 3), (3, 2, 3, 2, 1)), None, (2, 1, 1), (1, 0, 0))
    ),
    also_int64(
        composed(
            "avg_pool3d",
            lambda x: windows(x, (3, 2, 2), (2, 2, 2), (1, 0, 1)).mean((5, 6, 7)),
            (VOLUMES,),
            (3, 2, 2),
            2,
            (1, 0, 1),
        )
    ),
    Row(
        "max_pool3d",
        functional("max_pool3d", 2, (1, 2, 2), return_indices=True),
        maxima,
        (VOLUMES,),
        NUMBERS,
        with_indices,
    ),
    Row(
        "max_unpool1d",
        lambda f, x: f.nn.functional.max_unpool1d(x, f.arange(1, 3, device=x.device).expand(x.shape), 2),
        unpooled,
        (Input((N, 3, 2)),),
        FLOATS,
    ),
    Row(
        "unfold columns", functional("unfold", (3, 2), 1, (1, 0), (1, 2)), columns, peer=False
    ),  # PyTorch takes no integers
    composed("grid_sample", sampled, (Input(), Input((N, 2, 3, 2), -1.3, 1.3)), align_corners=False),
    Row(
        "affine_grid",
        lambda f, theta: f.nn.functional.affine_grid(theta, (len(theta), 1, 2, 3), False),
        affine,
        (Input((2, 2, 3)),),
        FLOATS,
    ),
    # PyTorch takes no float64, and only rows of whole 16 bytes.
    Row(
        "grouped_mm",
        lambda f, x, weight: f.nn.functional.grouped_mm(x, weight, offs=x.new_tensor([2, 2, 7], dtype=f.int32)),
        by_experts,
        small((7, 5), (3, 5, 4)),
        FLOATS,
        peer=False,
    ),
    Row(
        "ctc_loss", aligned, over_every_path, (Input((4, 2, 3), -2, 0),), FLOATS, lambda t: [t, t], differentiable=False
    ),
]


def volumes():
    return ones(1, 2, 3, 3, 3)


def grouped(*offs, weight=(2, 3, 4)):
    return lambda: (ones(5, 3), ones(*weight), tensor(offs) if offs else None)


def scores(labels, steps, lengths, *others):
    return lambda: (ones(4, 1, 3), tensor(labels), steps, lengths, *others)


REFUSALS = [
    refusal("conv3d", RuntimeError, r"kD.*\[1, 2, 1, 1\]", lambda: (volumes(), ones(1, 2, 1, 1))),
    refusal("conv3d", RuntimeError, r"\[N, C, D, H, W\].*\[3, 3\]", lambda: (ones(3, 3), ones(1, 2, 1, 1, 1))),
    refusal("conv3d", RuntimeError, "needs 3 input channels", lambda: (volumes(), ones(1, 3, 1, 1, 1))),
    refusal("conv3d", RuntimeError, r"too small.*\[4, 1, 1\]", lambda: (volumes(), ones(1, 2, 4, 1, 1))),
    refusal("conv3d", RuntimeError, r"stride.*\(1, 2\)", lambda: (volumes(), ones(1, 2, 1, 1, 1), None, (1, 2))),
    refusal("conv_transpose3d", RuntimeError, r"channels of \[2, 3, 3, 3\]", lambda: (volumes(), ones(3, 1, 1, 1, 1))),
    refusal("max_pool3d", RuntimeError, "too small", lambda: (volumes(), (4, 1, 1))),
    refusal("lp_pool2d", ValueError, "norm_type", lambda: (ones(1, 2, 2), 0, 2)),
    refusal("max_unpool1d", ValueError, r"\[7\].*\[4\]", lambda: (ones(1, 2), tensor([[0, 1]]), 2, 2, 0, [7])),
    refusal("max_unpool1d", RuntimeError, "index 4 .*4 places", lambda: (ones(1, 2), tensor([[0, 4]]), 2)),
    refusal("unfold", RuntimeError, r"too small.*\[3, 3\]", lambda: (ones(1, 2, 2), 3)),
    refusal("fold", RuntimeError, r"\[N, C \* 4, 4\].*\[1, 4, 5\]", lambda: (ones(1, 4, 5), 3, 2)),
    refusal("grid_sample", RuntimeError, r"\[1, 2, 2, 3\]", lambda: (ones(1, 1, 2, 2), ones(1, 2, 2, 3))),
    refusal("grid_sample", ValueError, "'wrap'", lambda: (ones(1, 1, 2, 2), ones(1, 2, 2, 2), "nearest", "wrap")),
    refusal("grid_sample", RuntimeError, "'bicubic'", lambda: (volumes(), ones(1, 1, 1, 1, 3), "bicubic")),
    refusal("affine_grid", ValueError, r"\[1, 3, 4\] and \[1, 1, 2, 2\]", lambda: (ones(1, 3, 4), (1, 1, 2, 2))),
    refusal("interpolate", ValueError, "'lanczos' needs antialias", lambda: (ones(1, 1, 2, 2), 3, None, "lanczos")),
    refusal("grouped_mm", RuntimeError, "need offs", grouped()),
    refusal("grouped_mm", RuntimeError, r"an end for each group, got \[3\]", grouped(1, 2, 3)),
    refusal("grouped_mm", RuntimeError, r"\[5, 3\] and \[2, 4, 3\]", grouped(1, 2, weight=(2, 4, 3))),
    refusal("grouped_mm", RuntimeError, "at most 5, but one is 6", grouped(1, 6)),
    refusal("grouped_mm", RuntimeError, "they fall", grouped(3, 2)),
    refusal("ctc_loss", IndexError, "label 3 .*3 classes", scores([[1, 3]], [4], [2])),
    refusal("ctc_loss", RuntimeError, "the 4 .*not 5", scores([[1, 2]], [5], [2])),
    refusal("ctc_loss", RuntimeError, "the 2 .*not 3", scores([[1, 2]], [4], [3])),
    refusal("ctc_loss", RuntimeError, r"\[1\] do not add up to the 2", scores([1, 2], [4], [1])),
    refusal("ctc_loss", RuntimeError, "input_lengths must be 1 integers", scores([[1, 2]], [4, 4], [2])),
    refusal("ctc_loss", RuntimeError, "blank 3", scores([[1, 2]], [4], [2], 3)),
]
