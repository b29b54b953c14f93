"""The work by which each family of kernels is checked.

Sizes are ragged, and deep enough to wrap a pipeline twice. That finds a wrong layout or a hang, but not a rare race.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from minitensor.autograd import grad
from minitensor.base import dtypes
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.draws import randint, randn
from minitensor.ops.fusion.bundle import BUNDLE, Part, View
from minitensor.ops.fusion.products import CONV2D_FUSED, CONV2D_STATISTICS
from minitensor.ops.linalg.cholesky import cholesky_ex
from minitensor.ops.linalg.lu import lu_factor_ex
from minitensor.ops.linalg.qr import qr
from minitensor.ops.linalg.spectra import eigh
from minitensor.ops.linalg.triangular import solve_triangular
from minitensor.ops.math import matmul
from minitensor.ops.math.arithmetic import MUL
from minitensor.ops.math.reduction import SUM
from minitensor.ops.math.unary import sigmoid, tanh
from minitensor.ops.nn.activation import gelu
from minitensor.ops.nn.attention import scaled_dot_product_attention
from minitensor.ops.nn.convolution import conv2d
from minitensor.ops.nn.embedding import embedding_bag
from minitensor.ops.nn.interpolation import interpolate
from minitensor.ops.nn.layer_norm import layer_norm
from minitensor.ops.nn.loss import cross_entropy
from minitensor.ops.nn.quantized import quantize, quantized_linear
from minitensor.ops.nn.sampling import grid_sample
from minitensor.ops.selection.places import nonzero_static
from minitensor.ops.selection.unique import searchsorted
from minitensor_kernels.window import Axis

_TOLERANCES = {dtypes.float32: 1e-4, dtypes.float16: 4e-3, dtypes.bfloat16: 3e-2}
_STATISTICS_TOLERANCE = 1e-4


class Check(NamedTuple):
    title: str
    work: Callable[[], Sequence[Tensor]]
    tolerance: float = 0  # as a share of a result's largest magnitude
    on_cpu: Callable[[], Sequence[Tensor]] | None = None  # the same work, where the GPU has no proven way to do it


def _small_integers(dtype: dtypes.dtype, *shape: int) -> Tensor:
    """Their sums are exact in any order."""
    return randint(-1, 2, shape).to(dtype).to("cuda")


def _both_ways(function: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor) -> Callable[[], list[Tensor]]:
    leaves = [x.requires_grad_() for x in inputs]

    def work() -> list[Tensor]:
        y = function(*leaves)
        return [y.detach(), *grad(y, leaves, dy)]

    return work


def linear(dtype: dtypes.dtype, rows: int, inputs: int, outputs: int) -> Check:
    *operands, dy = (_small_integers(dtype, *x) for x in [(rows, inputs), (outputs, inputs), (rows, outputs)])
    return Check(f"linear, {dtype.name}, {rows} rows, {inputs} to {outputs}", _both_ways(matmul.linear, operands, dy))


def quantized(dtype: dtypes.dtype, rows: int, inputs: int, outputs: int, bits: int) -> Check:
    """A quantised weight, with a bias."""
    x, bias = (randn(shape).to(dtype).to("cuda") for shape in [(rows, inputs), (outputs,)])
    weight, features = quantize(randn(outputs, inputs), bits).to("cuda"), (outputs, inputs)
    title = f"{bits} bits, {dtype.name}, {rows} rows, {inputs} to {outputs}"
    return Check(title, lambda: [quantized_linear(x, weight, bias, features)], _TOLERANCES[dtype])


def convolution(
    dtype: dtypes.dtype, batch: int, side: int, channels: int, filters: int, size: int, stride: int
) -> Check:
    out = (side - 1) // stride + 1
    shapes = (batch, channels, side, side), (filters, channels, size, size), (batch, filters, out, out)
    *operands, dy = (_small_integers(dtype, *shape) for shape in shapes)
    work = _both_ways(lambda x, weight: conv2d(x, weight, None, stride, size // 2), operands, dy)
    return Check(f"conv2d, {dtype.name}, {list(shapes[0])} by {list(shapes[1])}, stride {stride}", work)


def epilogues(dtype: dtypes.dtype, batch: int, side: int, channels: int, filters: int) -> Check:
    """Batch norm's statistics, and then a bias, a residual and ReLU."""
    shapes = (batch, channels, side, side), (filters, channels, 1, 1), (filters,)
    (x, weight, bias), window = (_small_integers(dtype, *shape) for shape in shapes), (Axis(1), Axis(1))

    def work() -> list[Tensor]:
        y, *statistics = apply(CONV2D_STATISTICS, (x, weight, None), (window, 1))
        return [y, *statistics, apply(CONV2D_FUSED, (x, weight, bias, y), (window, 1, True))]

    return Check(f"epilogues, {dtype.name}, {list(shapes[0])} by {list(shapes[1])}", work, _STATISTICS_TOLERANCE)


def finished_product(dtype: dtypes.dtype, rows: int, depth: int, columns: int) -> Check:
    """`(a @ b) * c` and the sums of its columns, in one kernel as a Graph has them."""
    operands = [_small_integers(dtype, *shape) for shape in [(rows, depth), (depth, columns), (rows, columns)]]
    whole, row = operands[2]._spec, operands[2]._spec.like((columns,))
    specs = *(x._spec for x in operands), whole, row, whole
    a, b, c, result, sums, product = (View(slot, 0, spec) for slot, spec in enumerate(specs))
    parts = (
        Part(matmul.MM, (), (a, b), (product,)),
        Part(MUL, (), (product, c), (result,)),
        Part(SUM, ((0,), False), (result,), (sums,)),
    )
    attrs = parts, ((whole, None), (row, None)), (whole,), 0
    return Check(f"a finished product, {dtype.name}, {[rows, depth, columns]}", lambda: apply(BUNDLE, operands, attrs))


def attention(dtype: dtypes.dtype, batch: int, heads: int, queries: int, keys: int, width: int, causal: bool) -> Check:
    """Large queries give each row to a few keys. An average over them all would be too small for an error to show."""
    lengths_and_sizes = (queries, 3), (keys, 1), (keys, 1), (queries, 1)
    *qkv, dy = ((randn(batch, heads, length, width) * size).to(dtype).to("cuda") for length, size in lengths_and_sizes)
    work = _both_ways(lambda q, k, v: scaled_dot_product_attention(q, k, v, is_causal=causal), qkv, dy)
    title = f"attention, {dtype.name}, {list(dy.shape)}, {keys} keys{', causal' * causal}"
    return Check(title, work, _TOLERANCES[dtype])


def masked_attention(dtype: dtypes.dtype, heads: int, queries: int, keys: int, width: int) -> Check:
    """A mask takes other tiles, which are also dropout's. All heads share their keys and values."""
    shapes_and_sizes = ((heads, queries), 3), ((1, keys), 1), ((1, keys), 1), ((heads, queries), 1)
    *qkv, dy = ((randn(1, *shape, width) * size).to(dtype).to("cuda") for shape, size in shapes_and_sizes)
    mask = (randn(queries, keys) < 0.5).to("cuda")
    work = _both_ways(lambda q, k, v: scaled_dot_product_attention(q, k, v, mask, enable_gqa=True), qkv, dy)
    return Check(f"masked attention, {dtype.name}, {list(dy.shape)}, {keys} keys", work, _TOLERANCES[dtype])


def functions(dtype: dtypes.dtype, count: int) -> Check:
    """Each that has a form of its own on a GPU, and its gradient."""
    x, dy = ((randn(count) * 3).to(dtype).to("cuda") for _ in range(2))
    forms: list[Callable[[Tensor], Tensor]] = [gelu, lambda x: gelu(x, approximate="tanh"), sigmoid, tanh]
    forms += [lambda x: x.erf(), lambda x: x.clamp(max=2).exp(), lambda x: (x * x + 1).log()]
    works = [_both_ways(form, [x], dy) for form in forms]
    return Check(f"functions, {dtype.name}", lambda: [y for work in works for y in work()], _TOLERANCES[dtype])


def row_ops(dtype: dtypes.dtype, rows: int, length: int) -> Check:
    x, dy, weight = (randn(shape).to(dtype).to("cuda") for shape in [(rows, length), (rows, length), (length,)])
    labels = randint(0, length, (rows,)).to("cuda")
    works = (
        _both_ways(lambda x, weight: layer_norm(x, length, weight), [x, weight], dy),
        _both_ways(lambda x: x.softmax(1), [x], dy),
        _both_ways(lambda x: cross_entropy(x, labels, reduction="none"), [x], dy[:, 0]),
    )
    title = f"norms and softmax, {dtype.name}, {[rows, length]}"
    return Check(title, lambda: [y for work in works for y in work()], _TOLERANCES[dtype])


def chain(side: int, links: int) -> Check:
    """Each kernel reads what many blocks of the one ahead wrote, and writes where that one read."""
    start = _small_integers(dtypes.float32, side, side)

    def work() -> list[Tensor]:
        x = start
        for _ in range(links):
            x = x.t() + x.amax(0)
        return [x]

    return Check(f"a chain of {links} links, side {side}", work)


def _beside_cpu(title: str, function: Callable[..., Sequence[Tensor]], *inputs: Tensor, tolerance: float = 0) -> Check:
    work = partial(function, *(x.to("cuda") for x in inputs))
    return Check(f"{title}, {list(inputs[0].shape)}", work, tolerance, partial(function, *inputs))


def sorts(rows: int, length: int) -> Check:
    """With ties, whose order is fixed."""
    return _beside_cpu("sorts", lambda x: [*x.sort(), *x.topk(9)], (randn(rows, length) * 300).round())


def scans(rows: int, length: int) -> Check:
    def totals_and_places(x: Tensor) -> list[Tensor]:
        along, counts = x.cumsum(1), x.abs().cumsum(1)
        places = searchsorted(counts, along), nonzero_static(x, size=x.numel())
        return [along, x.cumsum(0), *along.cummax(1), *places]

    return _beside_cpu("scans and searches", totals_and_places, randint(-1, 2, (rows, length)).float())


def resampling(channels: int) -> Check:
    def resampled(image: Tensor, grid: Tensor, picks: Tensor) -> list[Tensor]:
        image = image.detach().requires_grad_()
        results = [interpolate(image, (45, 13), mode="bicubic"), grid_sample(image, grid, align_corners=False)]
        results.append(embedding_bag(picks, image.view(channels, -1).t(), mode="sum"))
        return [x for y in results for x in (y.detach(), *grad(y, image, y.detach()))]

    inputs = randn(1, channels, 19, 23), randn(1, 17, 21, 2), randint(0, 19 * 23, (37, 5))
    return _beside_cpu("resampling and bags", resampled, *inputs, tolerance=_TOLERANCES[dtypes.float32])


def decompositions(side: int) -> Check:
    def factors(x: Tensor) -> list[Tensor]:
        symmetric = x @ x.mT
        lower, (values, vectors) = cholesky_ex(symmetric).L, eigh(symmetric)
        return [lower, solve_triangular(lower, x, upper=False), lu_factor_ex(x).LU, *qr(x), values, vectors.abs()]

    return _beside_cpu("decompositions", factors, randn(2, side, side, dtype=dtypes.float64), tolerance=1e-6)


def checks_of(family: str) -> list[Check]:
    half, brain = dtypes.float16, dtypes.bfloat16
    if family == "sorts":  # rows that share a tile, and rows that take rounds or a radix sort
        return [sorts(37, 45), sorts(2, 5003)]
    if family == "scans":  # of several chunks, by warps and by threads
        return [scans(37, 1203)]
    if family == "resampling":  # in elements and in vectors
        return [resampling(3), resampling(8)]
    if family == "decompositions":  # by one warp and by a block
        return [decompositions(7), decompositions(67)]
    if family == "early_starts":
        return [chain(515, 6)]
    if family == "fast_maths":
        return [functions(dtypes.float32, 4096)]
    if family == "few_rows":  # in vectors and in elements. A layer's input gradient reads the weight the other way
        products = linear(brain, 3, 2312, 328), linear(dtypes.float32, 1, 203, 45)
        return [*products, quantized(half, 7, 2208, 45, 4), quantized(dtypes.float32, 1, 203, 45, 8)]
    if family == "row_kernels":  # rows that stay in registers, and long ones that are not aligned
        return [row_ops(dtypes.float32, 67, 776), row_ops(half, 5, 50257)]
    if family == "mma_epilogues":
        return [finished_product(half, 300, 200, 136), finished_product(brain, 2296, 72, 2051)]
    if family == "wgmma_products":
        large = linear(brain, 2296, 584, 2056)  # enough for clusters, and for a block to take a second tile
        tall = linear(half, 12280, 200, 1208)  # for the widest tile and the tallest
        convolutions = (convolution(half, 5, 23, 128, 192, 3, stride) for stride in (1, 2))
        stem = convolution(half, 3, 37, 3, 72, 7, 2)  # whose tensor map has rows that overlap
        endings = epilogues(half, 9, 23, 584, 200), finished_product(half, 2296, 200, 1160)
        return [large, tall, *convolutions, stem, *endings]
    checks = [attention(brain, 1, 2, 1031, 1031, 64, True), attention(half, 2, 1, 203, 777, 128, False)]
    checks.append(masked_attention(half, 2, 203, 521, 40))
    if family == "fused_attention":  # one query's keys are split within a launch, if that can be, and then across two
        checks += [attention(dtypes.float32, 1, 2, 203, 333, 64, True), masked_attention(half, 3, 1, 1031, 40)]
        checks.append(attention(brain, 1, 1, 1, 16_411, 64, False))
    return checks
