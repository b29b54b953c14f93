"""The GEMM kernel on mma.sync and FMA."""

import itertools

import pytest
from hypothesis import given, settings

import minitensor as flow
from minitensor.vm import executor, verdicts
from minitensor_kernels.cuda import products
from tests.kernels.exact_products import (
    assert_finishes_as_the_cpu_does,
    assert_same_on_both,
    convolutions,
    small_integers,
)
from tests.support import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("cuda")
slow = pytest.mark.slow

# name: (dtype, whether TF32 is allowed, the tiles that it may use)
ENGINES = {
    "float16": (flow.float16, False, products._TENSOR_CORE_TILES),
    "bfloat16": (flow.bfloat16, False, products._TENSOR_CORE_TILES),
    "tf32": (flow.float32, True, products._TENSOR_CORE_TILES),
    "float32": (flow.float32, False, products._FMA_TILES),
    "float64": (flow.float64, False, products._FMA_TILES[-1:]),
}


@pytest.fixture
def engine(monkeypatch):
    def choose(name, tile=None):
        dtype, tf32, _ = ENGINES[name]
        monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", tf32)
        monkeypatch.setattr(flow.backends.cuda.matmul, "allow_tf32", tf32)
        if tile:
            monkeypatch.setattr(products, "_choose_tile", lambda *_: tile)
        executor.prepared.clear()
        return dtype

    with verdicts.forcing("-wgmma_products"):
        yield choose


def tile_cases(quick):
    cases = ((name, tile) for name, (_, _, tiles) in ENGINES.items() for tile in tiles)
    return [
        pytest.param(name, tile, id=label, marks=[] if label in quick else slow)
        for name, tile in cases
        for label in [f"{name}-{tile.rows}x{tile.columns}"]
    ]


@pytest.mark.parametrize(("name", "tile"), tile_cases({"float16-128x256", "tf32-64x64", "float32-128x128"}))
def test_every_tile_multiplies_in_every_layout(engine, name, tile):
    """Past one tile each way, with ragged edges. With the gradients, each operand is read both along and across."""
    rows, columns, depth = tile.rows + 8, tile.columns + 24, 104
    dtype = engine(name, tile)
    assert_same_on_both(flow.matmul, [small_integers(rows, depth), small_integers(depth, columns)], dtype)
    assert_same_on_both(
        lambda a, b: a.t() @ b.t(), [small_integers(depth, rows), small_integers(columns, depth)], dtype
    )


@pytest.mark.parametrize(("name", "tile"), tile_cases({"float16-128x256", "bfloat16-64x64", "tf32-128x64"}))
def test_every_tile_convolves(engine, name, tile):
    inputs = small_integers(3, 24, 9, 7), small_integers(40, 24, 3, 3), small_integers(40)
    assert_same_on_both(lambda *xs: flow.conv2d(*xs, padding=1), inputs, engine(name, tile))


@pytest.mark.parametrize("name", ["float16", "float32"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 1), (1, 1)],
        [(5, 3), (3, 7)],
        [(9,), (9, 2)],
        [(2, 1, 5, 11), (3, 11, 6)],
        [(4, 0), (0, 3)],
        [(5, 4200), (4200, 6)],
    ],
    ids=str,
)
def test_any_size_of_product(engine, name, shapes):
    assert_same_on_both(flow.matmul, [small_integers(*shape) for shape in shapes], engine(name))


def test_operands_that_are_not_aligned(engine):
    inputs = small_integers(16, 33), small_integers(33, 17)
    assert_same_on_both(lambda a, b: a[:, 1:] @ b[1:, 1:], inputs, engine("float16"))


def test_a_split_product_adds_its_bias_once(engine):
    inputs = small_integers(3, 2100), small_integers(10, 2100), small_integers(10)
    assert_same_on_both(flow.nn.functional.linear, inputs, engine("float16"))


@pytest.mark.parametrize("columns", [136, pytest.param(75, marks=slow)])
@pytest.mark.parametrize(
    "tile", [pytest.param(x, marks=[slow] * (x.columns > 64)) for x in products._TENSOR_CORE_TILES]
)
def test_an_epilogue_takes_any_expression_and_sums_its_columns(emulate, engine, tile, columns):
    gpu = emulate(capability=(8, 6)).gpu(0)
    engine("float16", tile)
    gpu.profile = []
    assert_finishes_as_the_cpu_does(columns)
    assert [launch.name.split("_")[1] for launch in gpu.profile][-2:] == ["gemm", "reduction"]
    assert not any(any(launch.bank_conflicts.values()) for launch in gpu.profile)


def test_half_precision_accumulates_in_float32():
    ones = flow.ones(8, 4096, dtype=flow.bfloat16, device="cuda")
    assert (ones @ ones.t()).float().amin().item() == 4096


def test_integers_multiply_exactly():
    a, b = flow.randint(-(2**30), 2**30, (9, 5)), flow.randint(-(2**30), 2**30, (5, 70))
    assert_same((a.cuda() @ b.cuda()).cpu(), a @ b)


def test_tf32_rounds_its_inputs_and_exact_float32_does_not(engine):
    x, identity = flow.full((8, 8), 1 + 2**-11 + 2**-20, device="cuda"), flow.eye(8, device="cuda")
    engine("tf32")
    assert (x @ identity)[0, 0].item() == 1 + 2**-10
    engine("float32")
    assert (x @ identity)[0, 0].item() == 1 + 2**-11 + 2**-20


def test_real_numbers_agree_with_float64(engine):
    a, b = flow.randn(70, 300), flow.randn(300, 50)
    engine("float32")
    assert_close((a.cuda() @ b.cuda()).cpu(), a.double() @ b.double(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("image", "size", "stride", "padding"),
    [((1, 1), 3, 1, 1), ((1, 1), 5, 1, 2), ((5, 5), 5, 1, 0), ((2, 2), 3, 2, 1), ((1, 4), 3, 1, 1), ((4, 1), 3, 1, 1)],
)
def test_images_of_a_single_row_column_or_pixel(engine, image, size, stride, padding):
    inputs = small_integers(3, 8, *image), small_integers(16, 8, size, size)
    assert_same_on_both(lambda x, weight: flow.conv2d(x[1:], weight, None, stride, padding), inputs, engine("float16"))


@pytest.mark.parametrize("name", ["float16", pytest.param("tf32", marks=slow), pytest.param("float32", marks=slow)])
def test_any_convolution(engine, name):
    dtype = engine(name)

    @settings(max_examples=25)
    @given(convolutions())
    def check(case):
        shapes, options = case
        assert_same_on_both(lambda *xs: flow.conv2d(*xs, *options), [*itertools.starmap(small_integers, shapes)], dtype)

    check()


@pytest.mark.parametrize("name", ["float16", pytest.param("tf32", marks=slow), pytest.param("bfloat16", marks=slow)])
def test_a_gpu_without_tensor_core_instructions(emulate, engine, name):
    emulate(capability=(7, 5))
    inputs = small_integers(2, 16, 7, 7), small_integers(24, 16, 3, 3)
    assert_same_on_both(lambda *xs: flow.conv2d(*xs, stride=2, padding=1), inputs, engine(name))
