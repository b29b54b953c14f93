import numpy as np

from tests.ops.table.creation import seeded, uniform
from tests.ops.table.row import FLOATS, Input, N, Refusal, Row, function, ones

NAME = "scaled_dot_product_attention"


def attend(q, k, v, mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights = weights / np.maximum(weights.sum(-1, keepdims=True), 1)
    return (weights * (uniform(weights) >= dropout_p) / (1 - dropout_p)) @ v


def row(label, *shapes, mask=None, **options):
    inputs = tuple(Input(shape, -1, 1) for shape in shapes) + ((mask,) if mask else ())
    call, is_random = function(NAME, **options), "dropout_p" in options
    return Row(
        f"{NAME} {label}",
        seeded(call) if is_random else call,
        lambda *arrays: attend(*arrays, **options),
        inputs,
        FLOATS,
        peer=not is_random,
    )


QKV = (N, 2, 3, 4), (N, 2, 5, 4), (N, 2, 5, 4)

ROWS = [
    row("causal-dropout", *QKV, is_causal=True, dropout_p=0.25),
    row("additive", *QKV, mask=Input((2, 1, 5), -1, 1), scale=0.7),
    row("grouped", (N, 4, 3, 4), *QKV[1:], mask=Input((4, 3, 5), dtype="bool"), enable_gqa=True),
]


def refusal(pattern, *shapes, error=RuntimeError, **options):
    def call(library):
        given = {name: value() if callable(value) else value for name, value in options.items()}
        return getattr(library, NAME)(*(ones(*shape) for shape in shapes or [(2, 3, 4)] * 3), **given)

    return Refusal(call, error, f"{NAME}: .*{pattern}")


REFUSALS = [
    refusal(r"2 dimensions.*\[4\]", (4,), (3, 4), (3, 4)),
    refusal(r"\[3, 4\], \[3, 5\] and \[3, 4\]", (3, 4), (3, 5), (3, 4)),
    refusal(r"\[3, 4\], \[3, 4\] and \[2, 4\]", (3, 4), (3, 4), (2, 4)),
    refusal(r"\[4, 3, 4\], \[2, 3, 4\].*broadcast", (4, 3, 4), (2, 3, 4), (2, 3, 4)),
    refusal(r"divide.*\[4, 3, 4\], \[3, 3, 4\]", (4, 3, 4), (3, 3, 4), (3, 3, 4), enable_gqa=True),
    refusal(r"\[2, 3, 3\].*\[4, 3", (4, 3, 4), (2, 3, 4), (2, 3, 4), enable_gqa=True, attn_mask=lambda: ones(2, 3, 3)),
    refusal(r"attn_mask.*3, 2\].*\[2, 3, 3\]", attn_mask=lambda: ones(3, 2)),
    refusal(r"attn_mask.*\[2, 2, 3, 3\]", attn_mask=lambda: ones(2, 2, 3, 3)),
    refusal("attn_mask.*int64", attn_mask=lambda: ones(3, 3, dtype="int64")),
    refusal("dropout_p.*1.5", dropout_p=1.5, error=ValueError),
]
