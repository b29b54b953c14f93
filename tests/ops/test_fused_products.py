"""Each fused product against the separate ops that it stands for."""

import math

import llvmlite.binding as llvm
import numpy as np
import pytest

import minitensor as flow
from minitensor.base import dtypes
from minitensor.core.apply import apply
from minitensor.ops.math.matmul import linear
from minitensor.ops.nn.convolution import CONV2D_INPUT_GRAD
from minitensor.vm import executor
from minitensor_kernels.cuda import products
from tests.ops.checks import TOLERANCE, assert_same_bits, contiguous, gapped, transposed
from tests.ops.table.fused_products import (
    attributes,
    conv2d_fused,
    conv2d_input_grad_fused,
    conv2d_statistics,
    linear_fused,
)
from tests.ops.table.row import FLOATS, HALVES, tensor
from tests.support import ROOT, assert_close, assert_same, run_python, to_array

# name: (the input's shape, the weight's, the options)
CONVOLUTIONS = {
    "ragged": ((3, 24, 9, 7), (86, 24, 3, 3), {"padding": (1, 1)}),
    "odd": ((2, 5, 4, 5), (7, 5, 1, 1), {}),
    "thin": ((2, 3, 13, 12), (16, 3, 7, 7), {"stride": (2, 2), "padding": (3, 3)}),
    "skipping": ((2, 16, 7, 6), (32, 16, 1, 1), {"stride": (2, 2)}),  # most phases of its gradient meet no tap
    "groups": ((2, 24, 9, 8), (30, 8, 2, 3), {"stride": (1, 3), "dilation": (2, 1), "groups": 3}),
    "depthwise": ((2, 12, 7, 6), (12, 1, 3, 1), {"stride": (2, 2), "padding": (1, 0), "groups": 12}),
    "deep": ((1, 136, 4, 3), (136, 136, 3, 3), {"padding": (1, 1)}),  # blocks of the depth, or splits on CUDA
    "one-pixel": ((1, 8, 3, 3), (8, 8, 3, 3), {}),
    "no-channels": ((2, 0, 3, 3), (6, 0, 1, 1), {}),
    "no-images": ((0, 8, 3, 3), (8, 8, 1, 1), {}),
}
# name: (the input's shape, output features)
LINEARS = {
    "ragged": ((3, 23, 40), 86),
    "odd": ((5,), 7),
    "blocks": ((7, 500), 70),
    "split": ((3, 2100), 10),
    "no-depth": ((4, 0), 6),
    "no-rows": ((0, 8), 8),
}


def cases(names):
    """A GEMM variant takes seconds to compile, so CUDA has few quick cases."""
    quick_on_cuda = {("ragged", "float16"), ("deep", "float16"), ("split", "float16"), ("skipping", "float16")}
    return pytest.mark.parametrize(
        ("device", "name", "dtype"),
        [
            pytest.param(
                device, name, dtype, marks=[] if device == "cpu" or (name, dtype) in quick_on_cuda else pytest.mark.slow
            )
            for device in ("cpu", "cuda")
            for name in names
            for dtype in (*FLOATS, *HALVES)
        ],
        indirect=["device"],
    )


def channels_last(array, make):
    return make(array.transpose(0, 2, 3, 1).copy()).permute(0, 3, 1, 2)


def noise(shape, dtype, layout=contiguous):
    values = to_array(flow.randn(tuple(shape), dtype=flow.float64))
    return layout(values, lambda array: tensor(array).to(dtypes.named(dtype)))


def exact(x):
    return x.cpu().double()


def assert_identical(actual, expected):
    assert actual.dtype is expected.dtype
    assert_same_bits([exact(actual)], [exact(expected)])


def check_epilogues(fused, separate, dtype, layouts):
    """`fused` takes the residual and relu, and `separate` is the product alone."""
    assert_identical(fused(None, True), separate.relu())
    for layout, relu in zip(layouts, (False, True, True), strict=True):
        residual = noise(separate.shape, dtype, layout)
        assert_identical(fused(residual, relu), (separate + residual).relu() if relu else separate + residual)


def check_forward(name, dtype, layout=contiguous):
    x_shape, weight_shape, how = CONVOLUTIONS[name]
    inputs = [noise(shape, dtype, layout) for shape in (x_shape, weight_shape, weight_shape[:1])]
    y, layouts = flow.conv2d(*inputs, **how), (channels_last, contiguous, gapped)
    check_epilogues(lambda *epilogue: conv2d_fused(*inputs, *epilogue, **how), y, dtype, layouts)


def check_input_grad(name, dtype):
    x_shape, weight_shape, how = CONVOLUTIONS[name]
    weight = noise(weight_shape, dtype)
    dy = noise(flow.conv2d(flow.empty(x_shape), flow.empty(weight_shape), **how).shape, dtype)
    dx = apply(CONV2D_INPUT_GRAD, (dy, weight), (x_shape, *attributes(weight, **how)))
    for layout in (channels_last, gapped):
        residual = noise(x_shape, dtype, layout)
        assert_identical(conv2d_input_grad_fused(dy, weight, residual, **how), dx + residual)


def check_linear(name, dtype):
    shape, features = LINEARS[name]
    inputs = noise(shape, dtype), noise((features, shape[-1]), dtype), noise((features,), dtype)
    layouts = contiguous, transposed, gapped
    check_epilogues(lambda *epilogue: linear_fused(*inputs, *epilogue), linear(*inputs), dtype, layouts)


def check_statistics(x, weight, bias, **how):
    y, mean, variance = conv2d_statistics(x, weight, bias, **how)
    assert_identical(y, flow.conv2d(x, weight, bias, **how))
    assert mean.dtype is variance.dtype is dtypes.widened(y.dtype)
    stored, tolerance = to_array(exact(y)), TOLERANCE[mean.dtype.name]
    if stored.size:
        assert_close(exact(mean), stored.mean((0, 2, 3)), tolerance, tolerance)
        assert_close(exact(variance), stored.var((0, 2, 3)), tolerance, 0)
    else:
        assert_same(exact(flow.stack([mean, variance])), np.full((2, len(weight)), math.nan))


def check_named_statistics(name, dtype):
    x_shape, weight_shape, how = CONVOLUTIONS[name]
    check_statistics(noise(x_shape, dtype), noise(weight_shape, dtype), noise(weight_shape[:1], dtype), **how)


@cases(CONVOLUTIONS)
@pytest.mark.slow
def test_conv2d(device, name, dtype):
    check_forward(name, dtype)


@cases(CONVOLUTIONS)
def test_input_grad(device, name, dtype):
    check_input_grad(name, dtype)


@cases(LINEARS)
def test_linear(device, name, dtype):
    check_linear(name, dtype)


@cases(CONVOLUTIONS)
def test_statistics(device, name, dtype):
    check_named_statistics(name, dtype)


@pytest.mark.parametrize("layout", [transposed, gapped])
def test_strided_operands(layout):
    check_forward("ragged", "float32", layout)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_signed_zeros_infinities_and_nan(device, dtype):
    """In float16, the product of the two tiny numbers rounds to -0.0 before ReLU sees it."""
    special, kind = [-0.0, 0.0, -1e-6, 1.0, -1.0, math.inf, -math.inf, math.nan], dtypes.named(dtype)
    x, weight = tensor(special).to(kind).view(8, 1), tensor([1e-6] * 8).to(kind).view(8, 1)
    residual, product = tensor([special] * 8).to(kind), linear(x, weight)
    for addend, expected in [(None, product.relu()), (residual, (product + residual).relu())]:
        actual, expected = (to_array(exact(y)) for y in (linear_fused(x, weight, None, addend, True), expected))
        assert_same(actual, expected)
        assert_same(*(np.signbit(y[~np.isnan(y)]) for y in (actual, expected)))


def test_a_pixel_that_meets_no_tap_still_adds_its_zero(device):
    residual = tensor(np.full((1, 8, 2, 2), -0.0, "float16"))
    dx = conv2d_input_grad_fused(
        noise((1, 8, 1, 1), "float16"), noise((8, 8, 1, 1), "float16"), residual, stride=(2, 2)
    )
    assert not np.signbit(to_array(exact(dx))[..., 1]).any()


def test_a_residual_that_is_not_aligned(device):
    x, weight, residual = noise((5, 8), "float16"), noise((8, 8), "float16"), noise((41,), "float16")[1:].view(5, 8)
    assert_identical(linear_fused(x, weight, None, residual), linear(x, weight) + residual)


def test_a_large_mean_does_not_swamp_the_variance(device):
    bias = tensor([1000.0, -1000.0, 30000.0, 0.0] * 2)
    check_statistics(noise((3, 4, 50, 47), "float32"), noise((8, 4, 1, 1), "float32") / 2, bias)


def test_the_statistics_do_not_depend_on_the_threads(threads):
    inputs, outcomes = (noise((5, 80, 21, 19), "float32"), noise((150, 80, 3, 3), "float32")), []
    for count in (1, 2, 7):
        threads(count)
        outcomes.append(conv2d_statistics(*inputs))
    for outcome in outcomes[1:]:
        assert_same_bits(outcome, outcomes[0])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        *(("float16", tile) for tile in products._TENSOR_CORE_TILES),
        *(("float32", tile) for tile in products._FMA_TILES),
    ],
    ids=str,
)
def test_every_cuda_tile(device, dtype, tile, monkeypatch):
    monkeypatch.setattr(products, "_choose_tile", lambda *_: tile)
    executor.prepared.clear()
    try:
        for check in (check_forward, check_input_grad, check_named_statistics):
            check("ragged", dtype)
    finally:
        executor.prepared.clear()


def test_avx2():
    if not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("needs an x86 processor with AVX2")
    code = """
        from minitensor_kernels.cpu import target
        from tests.ops import test_fused_products as checks
        for name in ("ragged", "odd", "groups", "deep"):
            for check in (checks.check_forward, checks.check_input_grad, checks.check_named_statistics):
                check(name, "float32")
        checks.check_linear("blocks", "float32")
        print(target.host().vector_bytes)
    """
    assert run_python(code, cwd=ROOT, env={"MINITENSOR_CPU": "avx2"}) == "32\n"
