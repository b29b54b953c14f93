"""Splits, repeats, flips, diagonals and windows."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import minitensor as flow
from tests.ops.table.row import Input, N, Refusal, Row, X, always, function, method, ones, tensor, widened
from tests.ops.table.shapes import view

MATRIX, VECTOR, SCALAR = Input((4, 5)), Input((3,)), Input(())


def several(count):
    return lambda dtype: [dtype] * count


def joined(name, *inputs):
    return Row(name, lambda f, *xs: getattr(f, name)(xs), lambda *xs: getattr(np, name)(xs), inputs)


def as_strided(x):
    return np.array([[x.ravel()[1 + 2 * i + j] for j in range(4)] for i in range(3)])


def padded(mode, numpy_mode, value=None):
    margins, options = ((0, 0), (0, 0), (2, 0), (1, 3)), {"constant_values": value} if value else {}
    return Row(
        f"pad {mode}", function("pad", (1, 3, 2, 0), mode, value), lambda x: np.pad(x, margins, numpy_mode, **options)
    )


ROWS = [
    padded("constant", "constant", value=1),
    padded("reflect", "reflect"),
    replace(padded("replicate", "edge"), slow=True),
    replace(padded("circular", "wrap"), slow=True),
    view("split", function("split", 2, -1), lambda x: np.split(x, [2, 4], -1), result=several(3)),
    view("split sizes", function("split", [1, 0, 3], 2), lambda x: np.split(x, [1, 1], 2), result=several(3)),
    view("chunk", function("chunk", 3, 2), lambda x: np.split(x, 2, 2), result=several(2)),
    view("tensor_split", function("tensor_split", 3, 2), lambda x: np.array_split(x, 3, 2), result=several(3)),
    view("movedim", function("movedim", (0, -1), (2, 0)), lambda x: np.moveaxis(x, (0, -1), (2, 0))),
    view("swapaxes", function("swapaxes", 0, 2), lambda x: x.swapaxes(0, 2)),
    view("unflatten", function("unflatten", 2, (-1, 2)), lambda x: x.reshape(len(x), 3, 2, 2, 5)),
    view("unfold", lambda _, x: x.unfold(2, 3, 1), lambda x: sliding_window_view(x, 3, 2)),
    view("diagonal", function("diagonal", -1, 3, 1), lambda x: x.diagonal(-1, 3, 1)),
    Row("as_strided", lambda _, x: x.contiguous().clone().as_strided((3, 4), (2, 1), 1), as_strided, (MATRIX,)),
    Row(
        "view dtype",
        lambda f, i: (i + 0).contiguous().view(f.int16) + 0,
        lambda i: i.copy().view("int16"),
        (Input((N, 3), -(2**20), 2**20, "int32"),),
        result=always("int16"),
    ),
    Row("ravel", function("ravel"), np.ravel, zero_dim=True),
    Row("broadcast_tensors", function("broadcast_tensors"), np.broadcast_arrays, (X, Input((4, 1))), result=several(2)),
    Row("meshgrid", function("meshgrid", indexing="xy"), np.meshgrid, (VECTOR, Input((N,))), result=several(2)),
    *(
        Row(name, function(name), getattr(np, name), (SCALAR, VECTOR, MATRIX), result=several(3))
        for name in ("atleast_1d", "atleast_2d", "atleast_3d")
    ),
    joined("hstack", MATRIX, MATRIX),
    joined("vstack", MATRIX, Input((5,))),
    joined("dstack", MATRIX, MATRIX),
    joined("column_stack", MATRIX, Input((4,))),
    Row("flip", function("flip", (0, -1)), lambda x: np.flip(x, (0, -1))),
    Row("fliplr", function("fliplr"), np.fliplr),
    Row("flipud", function("flipud"), np.flipud, (MATRIX,)),
    Row("rot90", function("rot90", -1, (3, 1)), lambda x: np.rot90(x, -1, (3, 1))),
    Row("roll", function("roll", (7, -1), (3, 0)), lambda x: np.roll(x, (7, -1), (3, 0))),
    Row("repeat", lambda _, x: x.repeat(2, 1, 3), lambda x: np.tile(x, (2, 1, 3)), (Input((N, 5)),)),
    Row("tile", function("tile", (2,)), lambda x: np.tile(x, 2), zero_dim=True),
    Row("repeat_interleave", function("repeat_interleave", 2, 1), lambda x: x.repeat(2, 1)),
    Row(
        "repeat_interleave counts",
        function("repeat_interleave", -1),
        lambda x, counts: x.repeat(counts, -1),
        (X, Input((5,), 0, 3, "int64")),
        traces=False,
    ),
    Row("diff", lambda f, x, y: f.diff(x, 1, 2, y), lambda x, y: np.diff(x, 1, 2, y), (X, X)),
    Row("tril", function("tril", -1), lambda x: np.tril(x, -1), in_place=method("tril_", -1)),
    Row("triu", function("triu", 2), lambda x: np.triu(x, 2), in_place=method("triu_", 2)),
    Row("diag", function("diag", 1), lambda x: np.diag(x, 1), (MATRIX,)),
    Row("diag_embed", function("diag_embed", 2, 1, 0), lambda x: np.diag(x, -2), (VECTOR,)),
    Row("trace", function("trace"), np.trace, (MATRIX,), result=widened),
]

REFUSALS = [
    Refusal(lambda f: f.pad(ones(2, 3), (3, 0), "reflect"), RuntimeError, "pad: margins 3 and 0 .* 3 elements"),
    Refusal(lambda f: f.pad(ones(2, 3), (-2, -2)), RuntimeError, "pad: margins -2 and -2 crop more"),
    Refusal(lambda f: ones(5).split([2, 2]), RuntimeError, r"split: .*\[2, 2\].*5"),
    Refusal(lambda f: ones(5).split(0), RuntimeError, "split: .*5.*0"),
    Refusal(lambda f: ones(5).chunk(0), RuntimeError, "chunk: .*0"),
    Refusal(lambda f: ones(6).unflatten(0, (4, -1)), RuntimeError, r"unflatten: .*\[4, -1\].*6"),
    Refusal(lambda f: ones(3).unfold(0, 4, 1), RuntimeError, "unfold.*: .*4.*size 3"),
    Refusal(lambda f: ones(6).as_strided((2, 3), (4, 1)), RuntimeError, r"as_strided: .*\[4, 1\].*6 elements"),
    Refusal(lambda f: ones(6)[2:].as_strided((2,), (1,), -1), RuntimeError, "as_strided: .*-1 elements"),
    Refusal(lambda f: ones(6).as_strided((2,), (-1,), 3), RuntimeError, r"as_strided: .*\[-1\]"),
    Refusal(lambda f: ones(3).view(flow.int64), RuntimeError, r"view.*float32\[3\].*int64"),
    Refusal(lambda f: ones(3)[1:].view(flow.int64), RuntimeError, "view: .*4 bytes.*int64"),
    Refusal(lambda f: ones(2, 3).repeat(2), RuntimeError, r"repeat: .*\[2, 3\] \[2\]"),
    Refusal(lambda f: ones(2).repeat_interleave(tensor([2, -1])), RuntimeError, "repeat_interleave: .*-1"),
    Refusal(lambda f: ones(2).repeat_interleave(2, output_size=3), RuntimeError, "repeat_interleave: .*3.*4"),
    Refusal(lambda f: ones(2, 3).roll((1, 1), 0), RuntimeError, r"roll: .*\(1, 1\)"),
    Refusal(lambda f: ones(3).tril(), RuntimeError, r"tril: .*\[3\]"),
    Refusal(lambda f: ones(3, 3).diagonal(0, 1, 1), RuntimeError, "diagonal: .*twice"),
]
