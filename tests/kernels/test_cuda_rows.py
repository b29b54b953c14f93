"""The kernel that reads each row once, at lengths and alignments that take it down each of its paths."""

import pytest

import minitensor as flow
from minitensor_kernels.cuda import row_job
from minitensor_kernels.expression import call
from tests.kernels.plans import run
from tests.support import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("cuda")
F = flow.nn.functional


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def with_gradients(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    seed = flow.arange(y.numel()).remainder(7).sub(2).view(y.shape).to(y.device, y.dtype)
    return y.detach(), *flow.autograd.grad(y, leaves, seed)


def assert_like_float64(function, *inputs):
    tolerance = max(2 * flow.finfo(inputs[0].dtype).eps, 2e-6)
    found = with_gradients(function, *(x.cuda() for x in inputs))
    for actual, expected in zip(found, with_gradients(function, *(x.double() for x in inputs)), strict=True):
        assert_close(actual.cpu().double(), expected, tolerance, tolerance * expected.abs().max().item())


# Teams of part of a warp, of a warp and of several; rows in single elements; long rows, whole and ragged.
SHAPES = [(37, 24), slow((9, 768)), slow((5, 2056)), slow((7, 197)), slow((2, 8200)), (9, 2053), slow((33, 50257))]


@pytest.mark.parametrize("dtype", [flow.float32, slow(flow.bfloat16), slow(flow.float64)], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_layer_norm(shape, dtype):
    inputs = (x.to(dtype) for x in (flow.randn(shape) + 3, flow.randn(shape[1]), flow.randn(shape[1])))
    assert_like_float64(lambda x, weight, bias: F.layer_norm(x, shape[1:], weight, bias), *inputs)


ROW_FUNCTIONS = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:], eps=1e-5),
    "smoothed loss": lambda x: F.cross_entropy(x, flow.arange(len(x), device=x.device) % 5, label_smoothing=0.1),
}


@pytest.mark.parametrize(("shape", "dtype"), [((37, 24), flow.float32), slow((9, 2053), flow.float16)], ids=str)
@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_other_functions_of_rows(name, shape, dtype):
    assert_like_float64(ROW_FUNCTIONS[name], flow.randn(shape).to(dtype))


def test_group_norm_whose_weights_change_along_a_row():
    inputs = flow.randn(3, 6, 10, 10), flow.randn(6), flow.randn(6)
    assert_like_float64(lambda x, weight, bias: F.group_norm(x, 2, weight, bias), *inputs)


@pytest.mark.parametrize("length", [2053, slow(768)])
def test_bits_do_not_depend_on_where_rows_start(length):
    x, labels = flow.randn(17, length).bfloat16().cuda(), flow.randint(length, (17,)).cuda()

    def results(pitch, start):
        logits = x.new_full((len(x), pitch), float("nan"))[:, start : start + length].copy_(x)
        return with_gradients(lambda x: F.cross_entropy(x, labels, reduction="none"), logits)

    expected = results(length, 0)
    for pitch, start in ((length + -length % 8 + 8, 0), (length + 6, 0), (length + 6, 3)):
        for actual, wanted in zip(results(pitch, start), expected, strict=True):
            assert_same(actual.float(), wanted.float())


def test_a_map_over_ragged_rows_takes_one_launch_and_stays_inside_them(emulate, monkeypatch):
    monkeypatch.setattr(row_job, "_BUSY_THREADS", 1)
    gpu = emulate().gpu(0)
    x, scale = flow.randn(9, 2061).half(), flow.randn(9, 1).half()
    on_gpu, scale_on_gpu = x.cuda(), scale.cuda()
    flow.cuda.synchronize()
    before = gpu.launches
    on_gpu[:, :2053].mul_(scale_on_gpu)
    flow.cuda.synchronize()
    assert gpu.launches == before + 1
    x[:, :2053].mul_(scale)
    assert_same(on_gpu, x)


@pytest.mark.parametrize(("length", "dtype"), [(24, flow.float32), slow(2056, flow.float16)], ids=str)
def test_maps_and_column_sums_join_the_pass_that_they_follow(length, dtype, monkeypatch):
    monkeypatch.setattr(row_job, "_SUMMING_BLOCKS", 2)

    def describe(plan, x, peak, out, columns, more_columns):
        plan.map({peak: plan.reduce_rows("maximum", [x], x, [2])[0]})
        plan.map({out: x.reshape(*out.shape) - peak.reshape(150, 1)})
        plan.reduce_and_map("add", [x * peak], [0, 1], lambda total: {columns: total})
        plan.reduce_and_map("add", [out], [0], lambda total: {more_columns: total})

    x = flow.randint(-9, 9, (3, 50, length)).float()
    results = [flow.empty(shape, device="cuda") for shape in ((3, 50, 1), (150, length), (1, 1, length), (1, length))]
    assert run(describe, x.to("cuda", dtype), *results) == ["row_kernel", "reduction", "reduction"]
    peak = x.amax(2, True)
    out = (x - peak).flatten(0, 1)
    for actual, expected in zip(results, [peak, out, (x * peak).sum((0, 1), True), out.sum(0, True)], strict=True):
        assert_same(actual, expected)


def test_what_reads_other_rows_waits_for_the_pass_to_end():
    def describe(plan, x, peak, out, highest):
        (put_off,) = plan.reduce_rows("maximum", [x], x, [1])
        plan.map({peak: put_off})
        plan.map({out: x - peak.permute(1, 0)})
        plan.reduce_and_map("maximum", [call("abs", put_off)], [0], lambda top: {highest: top})

    x = flow.randn(24, 24)
    results = [flow.empty(shape, device="cuda") for shape in ((24, 1), (24, 24), (1, 1))]
    assert run(describe, x.cuda(), *results) == ["row_kernel", "pointwise", "row_kernel", "reduction"]
    assert_same(results[1], x - x.amax(1))
    assert results[2].item() == x.amax(1).abs().max().item()
