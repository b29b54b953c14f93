"""Large calls at the shapes that models use, for ops whose rows cannot just be stretched, or that have more to show."""

import functools

import numpy as np

from tests.ops.table.row import FLOATS, Input, Row


def call(name, function, *inputs, differentiable=True):
    inputs = tuple(x if isinstance(x, Input) else Input(x, -1, 1) for x in inputs)
    return Row(name, function, None, inputs, FLOATS, differentiable=differentiable)


def named(name, *inputs, then=(), **keywords):
    """The function that the name starts with, on the inputs and `then` on other arguments."""
    return call(name, lambda f, *tensors: getattr(f, name.split()[0])(*tensors, *then, **keywords), *inputs)


def below(limit, *shape):
    return Input(shape, 0, limit - 1, "int64")


class Definite(Input):
    def draw(self, rng, dtype, shape):
        a = super().draw(rng, dtype, shape)
        return a + a.mT + shape[-1] * np.eye(shape[-1], dtype=dtype)


def solver(name, function, *narrowings):
    """On one positive definite matrix, and on a stack of small ones. Other inputs have a share of its columns."""
    for label, stack, side in ("large", (), 384), ("many", (1000,), 12):
        others = [(*stack, side, side // narrowing) for narrowing in narrowings]
        yield call(f"{name} {label}", function, Definite((*stack, side, side), -1, 1), *others)


def of_linalg(name, *narrowings, **keywords):
    return solver(name, lambda f, *xs: getattr(f.linalg, name)(*xs, **keywords), *narrowings)


def recurrent(kind, gates, steps=50, batch=32, width=256):
    layer = functools.cache(lambda nn: getattr(nn, kind)(width, width))
    names = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
    weights = [Input((gates * width, width)[: 2 if "weight" in name else 1], -0.06, 0.06) for name in names]

    def run(f, x, *weights):
        return f.func.functional_call(layer(f.nn), dict(zip(names, weights, strict=True)), x)[0]

    return call(f"recurrence {kind.lower()}", run, (steps, batch, width), *weights)


MAPS, SMALL_MAPS, PHOTOS = (8, 64, 56, 56), (8, 240, 28, 28), (4, 3, 300, 400)
VOLUMES, SOUNDS = (2, 32, 16, 28, 28), (4, 80, 3000)
TOKENS, ROWS, LINE, SHORT_ROWS = (8, 250, 768), (2000, 1000), (1_000_000,), (200_000, 6)
HEADS = [(4, 12, 300, 64)] * 3

PRODUCTS = [
    named("conv2d stem", (8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    named("conv2d patches", (8, 3, 224, 224), (384, 3, 16, 16), (384,), stride=16),
    named("conv2d 3x3", MAPS, (64, 64, 3, 3), (64,), padding=1),
    named("conv2d strided", MAPS, (120, 64, 3, 3), stride=2, padding=1),
    named("conv2d 1x1", SMALL_MAPS, (40, 240, 1, 1)),
    named("conv2d dilated", MAPS, (64, 64, 3, 3), padding=2, dilation=2),
    named("conv2d groups", (8, 128, 56, 56), (128, 4, 3, 3), padding=1, groups=32),
    named("conv2d depthwise", SMALL_MAPS, (240, 1, 5, 5), padding=2, groups=240),
    named("conv2d multiplier", MAPS, (128, 1, 3, 3), padding=1, groups=64),
    named("conv2d to-3", MAPS, (3, 64, 3, 3), (3,), padding=1),
    named("conv1d", SOUNDS, (128, 80, 3), (128,), padding=1),
    named("conv3d", VOLUMES, (32, 32, 3, 3, 3), padding=1),
    named("conv_transpose2d 2x2", (8, 128, 28, 28), (128, 64, 2, 2), (64,), stride=2),
    named("conv_transpose2d 4x4", (8, 128, 28, 28), (128, 64, 4, 4), stride=2, padding=1),
    named("conv_transpose3d", (2, 64, 8, 14, 14), (64, 32, 2, 2, 2), stride=2),
    named("bilinear", (500, 64), (500, 48), (32, 64, 48), (32,)),
    named("matmul broadcast", (8, 1, 100, 64), (12, 64, 100)),
    named("cov", (300, 5000)),
    named("bmm small", (20_000, 8, 8), (20_000, 8, 8)),
    named("bmm heads", (96, 200, 64), (96, 64, 200)),
    named("linear one-row", (1, 2048), (5632, 2048)),
    named("linear tokens", TOKENS, (768, 768), (768,)),
    named("scaled_dot_product_attention", *HEADS),
    named("scaled_dot_product_attention causal", *HEADS, is_causal=True),
    named("scaled_dot_product_attention masked", *HEADS, Input((4, 1, 1, 300), dtype="bool")),
    named("scaled_dot_product_attention one-query", (1, 12, 1, 64), *[(1, 4, 1000, 64)] * 2, enable_gqa=True),
    call(
        "grouped_mm",
        lambda f, a, b: f.grouped_mm(a, b, offs=f.tensor([100, 700, 700, 1024], dtype=f.int32)),
        (1024, 256),
        (4, 256, 512),
    ),
    *map(recurrent, ("LSTM", "GRU", "RNN"), (4, 3, 1)),
]

IMAGES = [
    named("max_pool2d stem", MAPS, then=(3, 2, 1)),
    named("avg_pool2d 2x2", MAPS, then=(2,)),
    named("interpolate nearest", SMALL_MAPS, scale_factor=2),
    named("interpolate bilinear", SMALL_MAPS, scale_factor=2, mode="bilinear"),
    named("interpolate bicubic", PHOTOS, size=(224, 224), mode="bicubic"),
    named("interpolate antialiased", PHOTOS, size=(224, 224), mode="bilinear", antialias=True),
    named("interpolate trilinear", (2, 16, 16, 28, 28), scale_factor=2, mode="trilinear"),
    named("grid_sample", PHOTOS, (4, 224, 224, 2), align_corners=False),
    # PyTorch's process dies of this one in bfloat16.
    call("affine_grid", lambda f, theta: f.affine_grid(theta.float(), (16, 3, 224, 224), False), (16, 2, 3)),
    *(named(f"pad {mode}-maps", MAPS, then=((2, 2, 2, 2), mode)) for mode in ("constant", "reflect", "replicate")),
    named("pixel_shuffle", MAPS, then=(2,)),
    call("max_unpool1d", lambda f, x: f.max_unpool1d(*f.max_pool1d(x, 2, return_indices=True), 2), SOUNDS),
]

NORMS = [
    call("layer_norm", lambda f, x, *affine: f.nn.functional.layer_norm(x, (768,), *affine), TOKENS, (768,), (768,)),
    call("rms_norm", lambda f, x, weight: f.nn.functional.rms_norm(x, (768,), weight), TOKENS, (768,)),
    call("group_norm", lambda f, x, *affine: f.nn.functional.group_norm(x, 32, *affine), MAPS, (64,), (64,)),
    *(named(f"{name} rows", ROWS, then=(-1,)) for name in ("softmax", "log_softmax", "logsumexp", "sum", "var")),
    *(named(f"{name} short-rows", SHORT_ROWS, then=(-1,)) for name in ("softmax", "sum", "argmax", "sort", "cumsum")),
    named("cross_entropy words", (64, 32_000), below(32_000, 64)),
    call(
        "ctc_loss",
        lambda f, x, y: f.nn.functional.ctc_loss(x.log_softmax(2), y + 1, [200] * 16, [40] * 16),
        (200, 16, 32),
        below(31, 16, 40),
    ),
]

LOOKUPS = [
    call("embedding", lambda f, i, table: f.nn.functional.embedding(i, table), below(8000, 8, 512), (8000, 512)),
    *(
        call(
            f"embedding_bag {mode}",
            lambda f, i, table, mode=mode: f.nn.functional.embedding_bag(i, table, mode=mode),
            below(20_000, 1000, 30),
            (20_000, 64),
        )
        for mode in ("mean", "max")
    ),
    call("index rows", lambda f, x, i: x[i], ROWS, below(2000, 1500)),
    call("index pairs", lambda f, x, i, j: x[i, j], ROWS, below(2000, 500_000), below(1000, 500_000)),
    call("index_select rows", lambda f, x, i: x.index_select(0, i), ROWS, below(2000, 1500)),
    call("index_select columns", lambda f, x, i: x.index_select(1, i), ROWS, below(1000, 700)),
    call("index_add", lambda f, x, i, y: x.index_add(0, i, y), (5000, 128), below(5000, 15_000), (15_000, 128)),
    call("index_copy", lambda f, x, y: x.index_copy(0, f.arange(0, 2000, 2), y), ROWS, (1000, 1000)),
    call("index_put", lambda f, x, i, y: x.index_put((i,), y, True), ROWS, below(2000, 1000), (1000, 1000)),
    call("gather rows", lambda f, x, i: x.gather(1, i), ROWS, below(1000, 2000, 500)),
    call("scatter", lambda f, x, i, y: x.scatter(1, i, y), ROWS, below(1000, 2000, 500), (2000, 500)),
    call("scatter_add rows", lambda f, x, i, y: x.scatter_add(1, i, y), ROWS, below(1000, 2000, 500), (2000, 500)),
    named("take", LINE, below(1_000_000, 500_000)),
    named("one_hot", below(1000, 2000), then=(1000,)),
]

REARRANGEMENTS = [
    call("cat many", lambda f, x: f.cat([x] * 300, 1), (100, 70)),
    call("new_tensor", lambda f, x: x.new_tensor([[0.5] * 300] * 300), (1,), differentiable=False),
    call("diag_embed", lambda f, x: f.diag_embed(x), (50, 200)),
    call("repeat", lambda f, x: x.repeat(2, 1, 3), (500, 700)),
    call("slice_scatter", lambda f, x, y: x.slice_scatter(y, 1, 100, 600), ROWS, (2000, 500)),
    call("mul broadcast", lambda f, x, y: x * y, (8, 1, 56, 56), (64, 56, 1)),
    call("mul channels", lambda f, x, y: x * y, MAPS, (8, 64, 1, 1)),
    call("cross", lambda f, x, y: f.linalg.cross(x, y), (500_000, 3), (500_000, 3)),
]

ORDERS = [
    *(named(f"{name} line", LINE, then=(0,)) for name in ("sort", "cumsum", "median")),
    *(named(f"{name} rows", ROWS, then=(-1,)) for name in ("sort", "cumsum", "median")),
    named("topk words", (16, 50_000), then=(50,)),
    named("unique labels", below(50_000, *LINE), return_inverse=True, return_counts=True),
    named("bincount labels", below(1000, *LINE)),
    call("randperm line", lambda f, x: f.randperm(len(x)), below(2, *LINE)),
    call("combinations", lambda f, x: f.combinations(x), (1000,)),
    call("triu_indices", lambda f, x: f.triu_indices(*x.shape), below(2, *ROWS)),
    call("linspace", lambda f, x: f.linspace(0, 1, len(x)), below(2, *LINE)),
    call("new_full", lambda f, x: x.new_full(x.shape, 2.5), ROWS, differentiable=False),
    named("kron", (40, 30), (30, 50)),
]

SOLVERS = [
    *(case for name in ("cholesky", "inv", "det", "slogdet", "qr", "eigh", "svdvals") for case in of_linalg(name)),
    *(case for name in ("lu", "lu_factor", "pinv") for case in of_linalg(name)),
    *of_linalg("svd", full_matrices=False),
    *of_linalg("solve", 3),
    *of_linalg("solve_triangular", 3, upper=False),
    *solver("cholesky_solve", lambda f, a, b: f.cholesky_solve(b, a.tril()), 3),
    *solver("cholesky_inverse", lambda f, a: f.cholesky_inverse(a.tril())),
    *solver("matrix_exp", lambda f, a: f.linalg.matrix_exp(a / a.shape[-1])),
    *solver("matrix_power", lambda f, a: f.linalg.matrix_power(a / a.shape[-1], 5)),
    call("matrix_norm", lambda f, x: f.linalg.matrix_norm(x), (100, 150, 130)),
    call("householder_product", lambda f, a, tau: f.linalg.householder_product(a / 20, tau), (384, 256), (256,)),
    named("cdist", (1000, 64), (900, 64)),
    named("cdist order-1", (300, 64), (400, 64), p=1),
]

SPECTRA = [
    call("fft rows", lambda f, x: f.view_as_real(f.fft.rfft(x)), (2000, 512)),
    call("fft ragged", lambda f, x: f.view_as_real(f.fft.rfft(x)), (1000, 1000)),
    call("fft images", lambda f, x: f.view_as_real(f.fft.fft2(x)), (12, 256, 256)),
    call(
        "stft",
        lambda f, x, window: f.view_as_real(f.stft(x, 400, 160, window=window, return_complex=True)),
        (4, 160_000),
        Input((400,), 0.5, 1, constant=True),
    ),
    call(
        "istft",
        lambda f, x, y, window: f.istft(f.complex(x, y), 512, 128, window=window),
        (4, 257, 500),
        (4, 257, 500),
        Input((512,), 0.5, 1, constant=True),
    ),
]

USUAL = [*PRODUCTS, *IMAGES, *NORMS, *LOOKUPS, *REARRANGEMENTS, *ORDERS, *SOLVERS, *SPECTRA]

# Ops and single rows. They have sizes, windows or indices written into them, so only the calls above are large.
NOT_STRETCHED = {
    *(case.name.split()[0] for case in (*SOLVERS, *SPECTRA)),
    *["conv1d", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "bilinear", "grouped_mm"],
    "scaled_dot_product_attention",
    *["interpolate", "grid_sample", "affine_grid", "max_unpool1d", "layer_norm", "rms_norm", "group_norm", "ctc_loss"],
    *["embedding", "embedding_bag", "index_add", "index_copy", "index_put", "scatter", "take", "one_hot"],
    *["randperm", "combinations", "triu_indices", "kron", "diag_embed", "repeat", "slice_scatter", "cross", "cov"],
    *("new_full", "new_tensor", "linspace"),
    *("index put", "index tensor", "cat many", "mul broadcast", "matmul broadcast", "mean masked", "var masked"),
}
