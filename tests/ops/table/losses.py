from dataclasses import replace

import numpy as np

from tests.ops.references import log_softmax
from tests.ops.table.row import ALL, FLOATS, POSITIVE, Input, N, Refusal, Row, X, floating, function, ones, tensor

SCORES, LABELS = Input((N, 3)), Input((N,), 0, 2, "int64")
PIXEL_LABELS, WEIGHT = Input((N, 4, 5), 0, 2, "int64"), Input((3,), low=0.5, constant=True)


def nll(scores, labels, weight=(1, 1, 1), ignore_index=-100, reduction="mean", label_smoothing=0.0):
    counted, chosen = labels != ignore_index, labels[..., None] == np.arange(3)
    wanted = (chosen * (1 - label_smoothing) + label_smoothing / 3) * weight
    losses = -(np.moveaxis(scores, 1, -1) * wanted).sum(-1) * counted
    count = ((chosen * weight).sum(-1) * counted).sum()
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def labelled(name, inputs, **options):
    op = name.split()[0]

    def reference(scores, *rest):
        return nll(log_softmax(scores, 1) if op == "cross_entropy" else scores, *rest, **options)

    return Row(name, function(op, **options), reference, inputs, FLOATS)


def soft(scores, probabilities, weight):
    return -(log_softmax(scores, 1) * (0.8 * probabilities + 0.2 / 3) * weight[:, None, None]).sum(1).mean()


def several_margins(scores, labels):
    """A row's labels end at its first -1."""
    losses = []
    for x, row in zip(scores, labels, strict=True):
        listed = row[np.cumsum(row == -1) == 0]
        losses.append(np.maximum(1 - x[listed, None] + np.delete(x, listed), 0).sum() / len(x))
    return np.sum(losses)


def by_element(name, term, *inputs, dtypes=FLOATS, **options):
    def call(f, *tensors):
        return getattr(f.nn.functional, name.split()[0])(*tensors, reduction="sum", **options)

    return Row(name, call, lambda *arrays: term(*arrays).sum(), inputs, dtypes, floating, slow=True)


ROWS = [
    Row(
        "multilabel_margin_loss",
        function("multilabel_margin_loss", reduction="sum"),
        several_margins,
        (SCORES, Input((N, 3), -1, 2, "int64")),
        FLOATS,
    ),
    labelled("cross_entropy", (SCORES, LABELS)),
    labelled("cross_entropy options", (X, PIXEL_LABELS, WEIGHT), ignore_index=1, label_smoothing=0.2),
    labelled("cross_entropy none", (X, PIXEL_LABELS), ignore_index=0, reduction="none"),
    labelled("nll_loss", (SCORES, LABELS, WEIGHT), reduction="sum"),
    labelled("nll_loss pixels", (X, PIXEL_LABELS, WEIGHT), ignore_index=1),
    # PyTorch has no gradient for the weights.
    replace(labelled("nll_loss learned-weights", (X, PIXEL_LABELS, Input((3,), low=0.5))), peer=False, slow=True),
    Row(
        "cross_entropy unbatched",
        function("cross_entropy"),
        lambda x, label: -log_softmax(x, 0)[label],
        (Input((3,)), Input((), 0, 2, "int64")),
        FLOATS,
    ),
    Row(
        "cross_entropy probabilities",
        function("cross_entropy", label_smoothing=0.2),
        soft,
        (X, Input(low=0, high=1), WEIGHT),
        FLOATS,
    ),
    Row("mse_loss", function("mse_loss"), lambda x, y: np.mean((x - y) ** 2), (X, X), FLOATS, zero_dim=True),
    by_element("l1_loss", lambda x, y: abs(x - y), X, X),
    by_element(
        "huber_loss", lambda x, y: np.where(abs(x - y) < 2, (x - y) ** 2 / 2, 2 * abs(x - y) - 2), X, X, delta=2
    ),
    # PyTorch has no gradient for this target, nor for the `pos_weight` below.
    replace(by_element("soft_margin_loss", lambda x, y: np.logaddexp(0, -x * y), X, X), peer=False),
    by_element("kl_div", lambda x, y: y * (np.log(y) - x), X, POSITIVE),
    by_element("kl_div logs", lambda x, y: np.exp(y) * (y - x), X, Input(high=0), log_target=True),
    by_element("poisson_nll_loss", lambda x, y: np.exp(x) - y * x, Input(high=1), POSITIVE, dtypes=ALL),
    replace(
        by_element(
            "margin_ranking_loss",
            lambda x, y, side: np.maximum(0.5 - side * (x - y), 0),
            X,
            X,
            X,
            dtypes=ALL,
            margin=0.5,
        ),
        peer=False,  # PyTorch's differences of bytes wrap round
    ),
    Row(
        "binary_cross_entropy_with_logits boosted",
        lambda f, x, y, boost: f.nn.functional.binary_cross_entropy_with_logits(
            x, y, pos_weight=boost, reduction="none"
        ),
        lambda x, y, boost: (1 - y) * np.logaddexp(0, x) + boost * y * np.logaddexp(0, -x),
        (X, Input(low=0, high=1), Input((5,), low=0.5)),
        FLOATS,
        peer=False,
        slow=True,
    ),
]

REFUSALS = [
    Refusal(lambda f: f.gaussian_nll_loss(ones(2), ones(2), -ones(2)), ValueError, "gaussian_nll_loss: .*-1"),
    Refusal(lambda f: f.gaussian_nll_loss(ones(2), ones(2), ones(3)), ValueError, r"gaussian_nll_loss: .*\[3\]"),
    Refusal(lambda f: f.multi_margin_loss(ones(2, 3), tensor([0])), RuntimeError, r"multi_margin_loss: .*\[1\]"),
    Refusal(lambda f: f.cross_entropy(ones(2, 3), tensor([0, 3])), IndexError, "cross_entropy.*target 3 .*3 classes"),
    Refusal(lambda f: f.cross_entropy(ones(2, 3), tensor([-1, 0])), IndexError, "cross_entropy.*target -1 "),
    Refusal(lambda f: f.nll_loss(ones(2, 3), tensor([0, 7]), ones(3)), IndexError, "nll_loss.*target 7 "),
    Refusal(lambda f: f.cross_entropy(ones(2, 3), tensor([0, 1, 2])), ValueError, r"cross_entropy: .*\[2, 3\].*\[3\]"),
    Refusal(lambda f: f.cross_entropy(ones(2, 3), ones(2)), RuntimeError, "cross_entropy: .*float32"),
    Refusal(lambda f: f.cross_entropy(ones(2, 3), tensor([0, 1]), ones(2)), RuntimeError, r"cross_entropy: .*\[2\]"),
    Refusal(lambda f: f.cross_entropy(ones(2, 3), ones(2, 3), ignore_index=0), RuntimeError, "cross_entropy: ignore"),
    Refusal(lambda f: f.cross_entropy(ones(2, 3), ones(2, 3), label_smoothing=2), RuntimeError, "cross_entropy: .*2"),
    Refusal(lambda f: f.nll_loss(ones(1, 3), tensor([0]), ignore_index=None), TypeError, "nll_loss: .*None"),
    Refusal(lambda f: f.mse_loss(ones(2), ones(2), reduction="max"), ValueError, "mse_loss: .*'max'"),
    Refusal(lambda f: f.mse_loss(ones(2), ones(3)), RuntimeError, r"mse_loss: .*\[2\] and \[3\]"),
]
