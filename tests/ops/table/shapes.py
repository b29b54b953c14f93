"""Views, indexing and joining."""

from functools import partial

import numpy as np

from tests.ops.table.row import Input, N, Refusal, Row, X, function, ones, tensor

view = partial(Row, view=True, strides=True)
THIN = Input((N, 1, 4, 1))


def brackets(name, index, kind=view, **fields):
    return kind(f"index {name}", lambda _, x: x[index], lambda x: x[index], **fields)


def indices(shape, high, dtype="int64", low=0):
    return Input(shape, low, high, dtype)


def assign(x, y):
    x[:, 1:, ::2] = y
    x[..., 0] = 1
    return x


def shift(x):
    x[..., 1:] = x[..., :-1]
    return x


ROWS = [
    view("view", lambda _, x: x.view(len(x), 3, 2, 2, 5), lambda x: x.reshape(len(x), 3, 2, 2, 5)),
    Row("reshape", function("reshape", shape=(-1, 10)), lambda x: x.reshape(-1, 10), strides=True),
    Row("flatten", function("flatten"), np.ravel, zero_dim=True, strides=True),
    Row("flatten middle", function("flatten", 1, 2), lambda x: x.reshape(len(x), 12, 5), strides=True),
    view("squeeze", function("squeeze"), np.squeeze, (THIN,), zero_dim=True),
    view("squeeze dims", function("squeeze", (1, 2)), lambda x: x[:, 0], (THIN,)),
    view("squeeze spread", lambda f, x: x.squeeze(1, 2), lambda x: x[:, 0], (THIN,)),
    view("unsqueeze", function("unsqueeze", -1), lambda x: x[..., None], zero_dim=True),
    view("permute", function("permute", dims=(2, 0, -1, 1)), lambda x: x.transpose(2, 0, 3, 1)),
    view("transpose", function("transpose", 1, -1), lambda x: x.swapaxes(1, 3)),
    view("t", function("t"), np.transpose, (Input((N, 3)),), zero_dim=True),
    view("expand", lambda _, x: x.expand(2, -1, 3, 4, 5), lambda x: np.broadcast_to(x, (2, len(x), 3, 4, 5)), (THIN,)),
    view("broadcast_to", function("broadcast_to", (2, 3)), lambda x: np.broadcast_to(x, (2, 3)), (Input(()),)),
    view("select", function("select", 2, -1), lambda x: x[:, :, -1]),
    view("narrow", function("narrow", 3, -4, 2), lambda x: x[..., 1:3]),
    view("unbind", function("unbind", 1), lambda x: tuple(x.swapaxes(0, 1)), result=lambda dtype: [dtype] * 3),
    brackets("slices", np.s_[:, 1, None, 1:, ::2]),
    brackets("ellipsis", np.s_[..., None], zero_dim=True),
    brackets("nothing", np.s_[:, 7:]),
    brackets("list", np.s_[:, [2, -3, 2], 1:], Row),
    brackets("list-after-ellipsis", np.s_[None, ..., [1, 1], :], Row),
    Row("index tensor", lambda _, x, i: x[:, :, i], lambda x, i: x[:, :, i], (X, indices((2, 3), 3, low=-4))),
    Row("index assignment", lambda _, x, y: assign(x.clone(), y), lambda x, y: assign(x.copy(), y), (X, Input((2, 5)))),
    Row("index overlap", lambda _, x: shift(x.clone()), lambda x: shift(x.copy()), peer=False),
    Row(
        "gather",
        lambda f, x, i: f.gather(x, 2, i),
        lambda x, i: np.take_along_axis(x[:, :2], i, 2),
        (X, indices((N, 2, 6, 5), 3)),
    ),
    Row("gather 0-dim", lambda f, x, i: f.gather(x, 0, i), lambda x, i: x, (Input(()), indices((), 0))),
    Row(
        "index_select", lambda f, x, i: f.index_select(x, -1, i), lambda x, i: x[..., i], (X, indices((7,), 4, "int32"))
    ),
    Row("cat", lambda f, *xs: f.cat(xs, 1), lambda *xs: np.concatenate(xs, 1), (X, Input((N, 2, 4, 5)), X)),
    Row("cat many", lambda f, x: f.cat([x] * 300, axis=-1), lambda x: np.tile(x, 300), (Input((2, 2)),)),
    Row("stack", lambda f, *xs: f.stack(xs, -1), lambda *xs: np.stack(xs, -1), (X, X), zero_dim=True),
]

REFUSALS = [
    Refusal(lambda f: ones(2, 3).view(4), RuntimeError, r"view: .*\[4\].*\[2, 3\]"),
    Refusal(lambda f: ones(2, 3).t().view(6), RuntimeError, r"view: .*\[3, 2\].*\[6\].*reshape"),
    Refusal(lambda f: ones(2, 3).view(2.0, 3), TypeError, "view: .*2.0"),
    Refusal(lambda f: ones(2, 3).view_as([6]), TypeError, "view_as: .*list"),
    Refusal(lambda f: ones(2, 3).reshape(-1, -1), RuntimeError, r"reshape: .*\[-1, -1\]"),
    Refusal(lambda f: ones(2, 3).reshape(-2, -3), RuntimeError, r"reshape: .*\[-2, -3\]"),
    Refusal(lambda f: ones(0).reshape(0, -1), RuntimeError, r"reshape: .*\[0, -1\]"),
    Refusal(lambda f: ones(2, 3).reshape(6, shape=(6,)), TypeError, "reshape: .*twice"),
    Refusal(lambda f: ones(2, 3).flatten(1, 0), RuntimeError, "flatten: .*1.*0"),
    Refusal(lambda f: ones(2, 3).permute(0), RuntimeError, r"permute: \[0\].*\[2, 3\]"),
    Refusal(lambda f: ones(2, 3).permute(0, 0), RuntimeError, r"permute: .*\(0, 0\)"),
    Refusal(lambda f: ones(2, 3).transpose(0, 2), IndexError, "transpose: dimension 2"),
    Refusal(lambda f: ones(2, 3, 4).t(), RuntimeError, r"t: .*\[2, 3, 4\]"),
    Refusal(lambda f: ones(2, 3).unsqueeze(3), IndexError, "unsqueeze: dimension 3"),
    Refusal(lambda f: ones(2, 3).squeeze(2), IndexError, "squeeze: dimension 2"),
    Refusal(lambda f: ones(2, 3).expand(4, 3), RuntimeError, r"expand: .*\[2, 3\].*\[4, 3\]"),
    Refusal(lambda f: ones(2, 3).expand(-1, 2, 3), RuntimeError, r"expand: .*\[-1, 2, 3\]"),
    Refusal(lambda f: ones(1).expand(2**62), RuntimeError, f"expand: .*{2**62}"),
    Refusal(lambda f: ones(2, 3).narrow(1, 2, 2), IndexError, "narrow: 2 indices from 2 .*size 3"),
    Refusal(lambda f: ones(2, 3).select(1, 3), IndexError, "select: index 3 .*size 3"),
    Refusal(lambda f: ones(2, 3)[:, -4], IndexError, "index: index -4 .*size 3"),
    Refusal(lambda f: ones(2, 3)[0, 0, 0], IndexError, r"index: too many .*\[2, 3\]"),
    Refusal(lambda f: ones(2, 3)[::-1], ValueError, "index: .*-1"),
    Refusal(lambda f: ones(2, 3)[1.5], IndexError, "index: 1.5"),
    Refusal(lambda f: ones(2, 3)[[0, 2]], IndexError, "index.* 2 .*size 2"),
    Refusal(lambda f: ones(2, 3)[[-3]], IndexError, "index.* -3 .*size 2"),
    Refusal(lambda f: ones(0, 3)[[0]], IndexError, "index.* 0 .*size 0"),
    Refusal(lambda f: ones(2, 3).__setitem__(0, ones(2)), RuntimeError, r"\[2\] and \[3\]|\[3\] and \[2\]"),
    Refusal(lambda f: f.gather(ones(2, 3), 1, tensor([[3]])), IndexError, "gather: index 3 .*size 3"),
    Refusal(lambda f: f.gather(ones(2, 3), 1, tensor([[-1]])), IndexError, "gather: index -1"),
    Refusal(lambda f: f.gather(ones(2, 3), 1, tensor([[2**62]])), IndexError, f"gather: index {2**62}"),
    Refusal(lambda f: f.gather(ones(2, 3), 1, ones(2, 3)), RuntimeError, "gather: .*float32"),
    Refusal(lambda f: f.gather(ones(2, 3), 1, tensor([[0]] * 3)), RuntimeError, r"gather: .*\[3, 1\].*\[2, 3\]"),
    Refusal(lambda f: f.index_select(ones(2, 3), 0, tensor([2])), IndexError, "index_select: index 2 .*size 2"),
    Refusal(lambda f: f.index_select(ones(2, 3), 0, tensor([[0]])), IndexError, r"index_select: .*\[1, 1\]"),
    Refusal(lambda f: f.cat([]), ValueError, "cat: .*at least one"),
    Refusal(lambda f: f.cat(ones(2, 3)), TypeError, "cat: .*Tensor"),
    Refusal(lambda f: f.cat([ones(2), 1]), TypeError, "cat: item 1"),
    Refusal(lambda f: f.cat([ones(), ones()]), RuntimeError, "cat: tensor 0 has no dimensions"),
    Refusal(lambda f: f.cat([ones(2, 3), ones(2, 4)]), RuntimeError, r"cat: .*\[2, 4\].*\[2, 3\]"),
    Refusal(lambda f: f.stack([ones(2), ones(3)]), RuntimeError, r"stack: .*\[2\].*\[3\]"),
]
