"""The persistent GEMM kernel on TMA and wgmma."""

import itertools

import pytest
from hypothesis import given, settings

import minitensor as flow
from minitensor.core.apply import apply
from minitensor.ops.fusion.products import CONV2D_STATISTICS
from minitensor.vm import executor, runtime
from minitensor_kernels.cuda.hopper_gemm import products, tiling
from minitensor_kernels.cuda.hopper_gemm.tiles import Tile
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.window import Axis
from tests.kernels.exact_products import (
    assert_finishes_as_the_cpu_does,
    assert_same_on_both,
    convolutions,
    small_integers,
)
from tests.support import assert_close, assert_same

slow = pytest.mark.slow
SMALL = Tile(128, 64)


@pytest.fixture(autouse=True)
def launched(cuda, monkeypatch):
    """The families of the kernels that are planned. Even the smallest product takes this one."""
    if flow.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    families, finish = [], GridPlan.finish

    def noting(plan):
        families.extend(grid.kernel.family for grid in plan.grids)
        return finish(plan)

    monkeypatch.setattr(GridPlan, "finish", noting)
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    executor.prepared.clear()
    yield families
    executor.prepared.clear()


@pytest.fixture
def force(monkeypatch):
    """Sets the tile, and the most parts to split the depth into. With one cluster of blocks, each takes many tiles."""

    def choose(tile, splits=1, blocks=2):
        def forced(problem):
            fitting = tile._replace(cluster=1) if ceil_div(problem.rows, tile.rows) % tile.cluster else tile
            return tiling.Tiling(fitting, ceil_div(problem.turns, ceil_div(problem.turns, splits)))

        gpu = runtime.cuda.executor(flow.device("cuda", 0)).gpu
        monkeypatch.setattr(gpu, "properties", gpu.properties._replace(multi_processor_count=blocks))
        monkeypatch.setattr(tiling, "choose", forced)
        executor.prepared.clear()

    return choose


def tiles(*quick):
    labels = {tile: "x".join(map(str, tile)) for tile in tiling.TILES}
    return [pytest.param(tile, id=label, marks=[] if tile in quick else slow) for tile, label in labels.items()]


@pytest.mark.parametrize("tile", tiles(Tile(128, 256, 2)))
def test_every_tile_multiplies_in_every_layout(force, launched, tile):
    """Past one tile each way, with ragged edges, and deep enough to go twice round the stages."""
    force(tile)
    rows, columns, depth = tile.rows + 8, tile.columns + 24, 264
    inputs = small_integers(rows, depth), small_integers(columns, depth), small_integers(columns)
    assert_same_on_both(flow.nn.functional.linear, inputs, flow.bfloat16)
    assert launched.count("cuda.hopper_gemm.kernel") == 3


@pytest.mark.parametrize("splits", [1, pytest.param(3, marks=slow)])
@pytest.mark.parametrize("tile", tiles(Tile(64, 128)))
def test_every_tile_convolves(force, launched, tile, splits):
    force(tile, splits)
    inputs = small_integers(3, 72, 9, 7), small_integers(136, 72, 3, 2), small_integers(136)
    assert_same_on_both(lambda *xs: flow.conv2d(*xs, padding=1), inputs, flow.float16)
    assert launched.count("cuda.hopper_gemm.kernel") == 3


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    "shapes",
    [[(1, 1), (1, 1)], [(5, 3), (3, 7)], [(9,), (9, 2)], [(2, 1, 5, 11), (3, 11, 6)], [(5, 16), (3, 16, 200)]],
    ids=str,
)
def test_any_size_of_product(force, shapes, splits):
    force(SMALL, splits)
    assert_same_on_both(flow.matmul, [small_integers(*shape) for shape in shapes], flow.float16)


def test_operands_that_are_not_aligned_or_repeat_their_rows(force):
    force(SMALL)
    inputs = small_integers(1, 33), small_integers(33, 17)
    assert_same_on_both(lambda a, b: a.expand(16, 33)[:, 1:] @ b[1:, 1:], inputs, flow.float16)


def test_a_split_product_adds_its_bias_once(force):
    force(SMALL, 4)
    inputs = small_integers(3, 600), small_integers(10, 600), small_integers(10)
    assert_same_on_both(flow.nn.functional.linear, inputs, flow.float16)


@pytest.mark.parametrize("examples", [10, pytest.param(200, marks=slow)])
def test_any_convolution(force, examples):
    force(SMALL)

    @settings(max_examples=examples)
    @given(convolutions(group_counts=[1], widths=[3, 8, 40, 72]))
    def check(case):
        shapes, options = case
        inputs = [*itertools.starmap(small_integers, shapes)]
        assert_same_on_both(lambda *xs: flow.conv2d(*xs, *options), inputs, flow.float16)

    check()


def test_an_infinity_stays_within_the_windows_that_hold_it(force):
    force(SMALL)
    x, weight = small_integers(1, 3, 16, 16), flow.ones(8, 3, 7, 7)
    x[0, 1, 8, 8] = float("inf")
    y = flow.conv2d(x.cuda().half(), weight.cuda().half(), stride=2, padding=3)
    assert_same(y.cpu().float(), flow.conv2d(x, weight, stride=2, padding=3))


@pytest.mark.parametrize("options", [{"padding": 130}, {"stride": 9}, {"groups": 2}], ids=str)
def test_what_no_tensor_map_describes_takes_the_other_kernel(launched, options):
    x, weight = small_integers(1, 8, 10, 3), small_integers(8, 8 // options.get("groups", 1), 1, 3)
    options = {"padding": (options["padding"], 0)} if "padding" in options else options
    assert_same(
        flow.conv2d(x.cuda().half(), weight.cuda().half(), **options).cpu().float(), flow.conv2d(x, weight, **options)
    )
    assert "cuda.hopper_gemm.kernel" not in launched


@pytest.mark.parametrize("tile", tiles(SMALL))
def test_statistics_keep_their_digits_beside_a_large_mean(force, tile):
    force(tile)
    x, weight, bias = small_integers(5, 64, 9, 7), small_integers(72, 64, 1, 1), flow.full((72,), 1000.0)
    inputs = tuple(each.cuda().half() for each in (x, weight, bias))
    y, mean, variance = (each.cpu() for each in apply(CONV2D_STATISTICS, inputs, ((Axis(1), Axis(1)), 1)))
    assert_same(y.float(), flow.conv2d(x, weight, bias))
    assert_close(mean, y.double().mean((0, 2, 3)), rtol=1e-6, atol=0)
    assert_close(variance, y.double().var((0, 2, 3), correction=0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("columns", [136, pytest.param(75, marks=slow)])
@pytest.mark.parametrize("tile", tiles(Tile(128, 256)))
def test_an_epilogue_takes_any_expression_and_sums_its_columns(force, launched, tile, columns):
    force(tile)
    assert_finishes_as_the_cpu_does(columns)
    assert launched[launched.index("cuda.hopper_gemm.kernel") + 1 :] == ["cuda.reduction"]


def test_the_bits_depend_on_neither_the_tile_nor_the_number_of_multiprocessors(force):
    a, b, results = flow.randn(260, 200, device="cuda").half(), flow.randn(200, 136, device="cuda").half(), []
    for tile, blocks in (SMALL, 2), (SMALL, 5), (Tile(64, 128), 3):
        force(tile, 2, blocks)
        results.append((a @ b).cpu())
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_every_tiling_in_the_table_suits_its_product():
    for name, (*tile, splits) in tiling._table().items():
        role, sizes = name.split()
        *shape, depth = map(int, sizes.split("x"))
        assert tiling.Tiling(Tile(*tile), splits) in tiling.candidates(tiling.Problem(role, *shape, depth // 64))
