"""The CPU's maps, folds and row kernel, at shapes and strides that take each of their paths."""

import numpy as np
import pytest

import minitensor as flow
from minitensor_kernels.cpu.plan import CpuPlan
from minitensor_kernels.expression import call, number
from tests.ops.checks import assert_same_bits, contiguous, expanded, gapped, tagged, transposed
from tests.support import assert_close, assert_same

F = flow.nn.functional


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def turned(array):
    """The last two dimensions exchanged in memory, with gaps between the lines."""
    x = flow.tensor(array)
    return x.new_empty(*x.shape[:-2], x.shape[-1], x.shape[-2] + 3)[..., :-3].mT.copy_(x)


def whole_numbers(shape, dtype="float32"):
    """Their sums are exact in any order."""
    return np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)


@pytest.fixture(params=[2, slow(1), slow(5)])
def threads(request):
    before = flow.get_num_threads()
    flow.set_num_threads(request.param)
    yield
    flow.set_num_threads(before)


layouts = pytest.mark.parametrize("layout", [contiguous, turned, slow(transposed), slow(gapped), slow(expanded)])
SHAPES = [(1201, 3, 4, 5), (3, 301, 203), slow((2, 7, 9, 2100)), slow((40_001, 2)), slow((70, 33, 1, 17))]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=str)


@layouts
@shapes
@pytest.mark.parametrize("dtype", ["float32", slow("int16"), slow("uint8"), slow("float64")])
def test_maps(shape, layout, dtype, threads):
    x = layout(whole_numbers(shape, dtype))
    a, b = x.numpy(), whole_numbers(shape, dtype)[::-1].copy()
    for other in b, b[0, ..., :1].copy(), b[(0,) * (len(shape) - 1)]:
        assert_same(flow.tensor(other) - x, other - a)
    assert_same(x.flip(-1), a[..., ::-1])
    assert_same(x.exp(), flow.tensor(a.copy()).exp())
    if layout is not expanded:
        expected = a * b
        assert_same(x.mul_(flow.tensor(b)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(9_000_001,), (3000, 3004), (3000, 3001)], ids=str)
def test_an_output_that_passes_by_the_cache(shape, threads):
    a = whole_numbers(shape)
    assert_same(flow.tensor(a) + flow.tensor(a[0]), a + a[0])


@layouts
@shapes
def test_folds(shape, layout, threads):
    x = layout(whole_numbers(shape))
    a = x.numpy()
    for dims in (0,), (1,), (-1,), (0, -1), (-2, -1), tuple(range(len(shape))):
        assert_same(x.sum(dims), a.sum(dims))
        assert_same(x.amax(dims), a.max(dims))
    assert_same(x.argmax(-1), a.argmax(-1))
    assert_same((x > 7).any(1), (a > 7).any(1))


@pytest.mark.parametrize("shape", [(3, 40), (40, 3), (2, 40_000), (600, 40)], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_nan_wins_wherever_it_is(shape, dim):
    a = whole_numbers(shape)
    a[0, 1] = a[-1, -1] = np.nan
    assert_same(flow.tensor(a).amax(dim), a.max(dim))


@layouts
@shapes
def test_softmax_along_each_dimension(shape, layout, threads):
    x = layout(whole_numbers(shape))
    powers = np.exp(x.numpy().astype("float64"))
    for dim in range(len(shape)):
        assert_close(x.softmax(dim).double(), powers / powers.sum(dim, keepdims=True), 1e-6, 0)


@pytest.mark.parametrize(
    "shape",
    [(2, 20, 23, 19), (3, 70, 7, 7), slow((2, 34, 15, 17)), slow((1, 4, 130, 128)), slow((5, 2, 1, 3))],
    ids=str,
)
def test_images_give_the_same_bits_in_either_order(shape, threads):
    def results(x, seed, *affine):
        leaves = [each.requires_grad_() for each in (x, *affine)]
        y = F.group_norm(x, 2, *affine)
        return [x.mean((2, 3)), y, *flow.autograd.grad(y, leaves, seed)]

    x, seed = flow.randn(shape, dtype=flow.float64) + 100, flow.randn(shape, dtype=flow.float64)
    affine = flow.randn(2, shape[1], dtype=flow.float64).unbind()
    found = results(tagged(x), tagged(seed), *affine)
    assert_same_bits([y.detach() for y in found], [y.detach() for y in results(x, seed, *affine)])
    as_lines = F.group_norm(x.flatten(2), 2, *affine).view(shape)
    expected = x.flatten(2).mean(2), as_lines, *flow.autograd.grad(as_lines, [x, *affine], seed)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual.detach(), wanted.detach(), 1e-10, 1e-10)


def stages_of(describe, *tensors):
    """Runs what `describe(plan, *buffers)` plans, and gives the stages."""
    plan = CpuPlan()
    describe(plan, *(plan.input(x.dtype.name, x.shape, x.stride()) for x in tensors))
    workspace = flow.empty(max(plan.workspace_size, 1), dtype=flow.uint8)
    operands = [word for x in tensors for word in (x._storage.vm, 0)]
    plan.finish()(operands + [workspace._storage.vm] * bool(plan.workspace_size))
    return plan.stages


def test_one_number_fills_outputs_that_lie_differently():
    one, outputs = number(1.0), [flow.zeros(64, 64, dtype=flow.float64), flow.zeros(64, 64, dtype=flow.float64).t()]
    stages_of(lambda plan, *buffers: plan.map(dict.fromkeys(buffers, one)), *outputs)
    assert all((out == 1).all() for out in outputs)


def test_a_row_job_among_independent_maps_displaces_none():
    def describe(plan, x, peak, centred, large):
        (total,) = plan.reduce_rows("maximum", [x], x, [1])
        plan.map_each([{peak: total}, {large: 1}, {centred: x - total}])

    x, results = flow.tensor(whole_numbers((3, 75))), [flow.zeros(s) for s in ((3, 1), (3, 75), 100_000)]
    stages_of(describe, x, *results)
    for actual, expected in zip(results, [x.amax(1, True), x - x.amax(1, True), flow.ones(100_000)], strict=True):
        assert_same(actual, expected)


def test_maps_and_column_sums_join_the_pass_that_they_follow(threads):
    def describe(plan, x, peak, out, columns):
        plan.map({peak: plan.reduce_rows("maximum", [x], x, [2])[0]})
        plan.map({out: x.reshape(*out.shape) - peak.reshape(1500, 1)})
        plan.reduce_and_map("add", [x * peak], [0, 1], lambda total: {columns: total})

    x, results = (
        flow.tensor(whole_numbers((3, 500, 75))),
        [flow.empty(s) for s in ((3, 500, 1), (1500, 75), (1, 1, 75))],
    )
    assert len(stages_of(describe, x, *results)) == 2
    peak = x.amax(2, True)
    for actual, expected in zip(results, [peak, (x - peak).flatten(0, 1), (x * peak).sum((0, 1), True)], strict=True):
        assert_same(actual, expected)


def test_what_reads_other_rows_waits_for_the_pass_to_end():
    def describe(plan, x, peak, out):
        plan.map({peak: plan.reduce_rows("maximum", [x], x, [1])[0]})
        plan.map({out: x - peak.permute(1, 0)})

    x, peak, out = flow.randn(24, 24), flow.empty(24, 1), flow.empty(24, 24)
    assert len(stages_of(describe, x, peak, out)) == 2
    assert_same(out, x - x.amax(1))


def test_an_exponential_that_two_passes_want_is_computed_once():
    def describe(plan, x, out):
        weight = call("exp", x)
        plan.map({out: weight / plan.reduce_rows("add", [weight], x, [1])[0]})

    x, out = flow.randn(5, 100), flow.empty(5, 100)
    (stage,) = stages_of(describe, x, out)
    assert str(stage.kernel.build()).count("0x3ff7154760000000") == 2  # log2(e), for whole vectors and for the rest
    assert_close(out, x.softmax(1), 1e-6, 0)
