"""Checks a family of kernels against the proven ones: `python -m minitensor.cuda.self_check wgmma_products 0`.

The number is the GPU's. Sizes are ragged, and deep enough to wrap a pipeline twice. That finds a wrong layout or a
hang, but not a rare race. `vm/verdicts.py` runs this command, and reads its last line and its status.
"""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from minitensor.autograd import grad
from minitensor.base import dtypes
from minitensor.base.errors import OutOfMemoryError
from minitensor.core.apply import apply
from minitensor.core.generator import default_generator
from minitensor.core.tensor import Tensor
from minitensor.cuda import gpus
from minitensor.ops.fusion.bundle import BUNDLE, Part, View
from minitensor.ops.fusion.products import CONV2D_FUSED, CONV2D_STATISTICS
from minitensor.ops.math import matmul
from minitensor.ops.math.arithmetic import MUL
from minitensor.ops.math.reduction import SUM
from minitensor.ops.math.unary import sigmoid, tanh
from minitensor.ops.nn.activation import gelu
from minitensor.ops.nn.attention import scaled_dot_product_attention
from minitensor.ops.nn.convolution import conv2d
from minitensor.ops.nn.layer_norm import layer_norm
from minitensor.ops.nn.loss import cross_entropy
from minitensor.ops.nn.quantized import quantize, quantized_linear
from minitensor.ops.random import randint, randn
from minitensor.vm import verdicts
from minitensor.vm.device import DeviceExecutor
from minitensor_kernels.cuda.driver import CudaUnavailableError
from minitensor_kernels.window import Axis

__all__ = ["main"]

_MOST_SECONDS = 30  # for a check's kernels, which take milliseconds
_TOLERANCES = {dtypes.float32: 1e-4, dtypes.float16: 4e-3, dtypes.bfloat16: 3e-2}
_STATISTICS_TOLERANCE = 1e-4


class Check(NamedTuple):
    title: str
    work: Callable[[], Sequence[Tensor]]
    tolerance: float = 0  # as a share of a result's largest magnitude


class MismatchError(RuntimeError):
    """A family's results are not those of the proven kernels."""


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


def checks_of(family: str) -> list[Check]:
    half, brain = dtypes.float16, dtypes.bfloat16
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


def trying(family: str) -> contextlib.AbstractContextManager[None]:
    """With early starts, where the GPU has them, as each kernel has its own place to wait for the one ahead."""
    return verdicts.forcing(f"-all,+early_starts,+{family}")


def _prepare(work: Callable[[], object]) -> None:
    """Compile and load its kernels, and launch none."""
    DeviceExecutor.timer = lambda *_, **__: None
    try:
        work()
    finally:
        DeviceExecutor.timer = None


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """The signal ends the process, wherever it is stuck."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(_MOST_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def _run_and_replay(work: Callable[[], Sequence[Tensor]]) -> list[Sequence[Tensor]]:
    """In a CUDA graph, kernels follow each other most closely."""
    executor, results = gpus.executor_of("self_check", None), [work()]
    graph = executor.gpu.capture(executor.streams.compute, lambda: results.append(work()))
    executor.gpu.launch_graph(graph, executor.streams.compute)
    executor.gpu.destroy_graph(graph)
    executor.synchronize()
    return results


def difference(actual: Tensor, expected: Tensor) -> float:
    """The largest, as a share of the largest expected magnitude."""
    actual, expected = actual.float(), expected.float()
    return (actual - expected).abs().max().item() / max(expected.abs().max().item(), 1e-30)


def verify(family: str, check: Check) -> None:
    """The family goes first, so that a result that it leaves unwritten cannot find the right values in old memory."""
    with trying(family):
        _prepare(check.work)
        with _time_limit():
            runs = _run_and_replay(check.work)
    with verdicts.forcing("-all"):
        for place, (expected, *actual) in enumerate(zip(check.work(), *runs, strict=True)):
            for x in actual:
                if not (error := difference(x.cpu(), expected.cpu())) <= check.tolerance:
                    raise MismatchError(f"{check.title}: result {place} is off by {error:.2g} of its largest value")


def prebuild(family: str, check: Check) -> None:
    """Compile what `verify` needs."""
    for kernels in (trying(family), verdicts.forcing("-all")):
        with kernels:
            _prepare(lambda: [x.cpu() for x in check.work()])


def main(family: str, index: str) -> None:
    """What ends in a traceback is no verdict: a missing compiler, or a GPU with no room for another context."""
    with verdicts.forcing("-all"):
        default_generator.manual_seed(0)
        gpus.set_device(int(index))
        checks = checks_of(family)
        gpus.synchronize()
        try:
            for check in checks:
                verify(family, check)
        except RuntimeError as error:
            if isinstance(error, OutOfMemoryError | CudaUnavailableError) or "OUT_OF_MEMORY" in str(error):
                raise
            print(" ".join(str(error).split()))
            sys.exit(verdicts.FAILED)
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
