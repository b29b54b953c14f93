"""The other CUDA kernels against the CPU, at sizes that take them down each of their paths."""

import pytest

import minitensor as flow
from minitensor.vm import executor
from minitensor_kernels.cuda import indexing, nests, pointwise, pooling
from tests.kernels.plans import run
from tests.support import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("cuda")
F = flow.nn.functional


def assert_same_on_both(function, *inputs):
    assert_same(function(*(x.cuda() for x in inputs)).cpu().double(), function(*inputs).double())


POINTWISE = {
    "whole vectors": lambda x, y: x * y + 0.3,
    "a ragged end": lambda x, y: x.flatten()[:-3] * y.flatten()[:-3],
    "not aligned": lambda x, y: x.flatten()[1:] * y.flatten()[:-1],
    "a row and a column": lambda x, y: x * y[0] * y[:, :1],
    "rows with gaps": lambda x, y: x[:, 8:40] * y[:, :32],
    "one transposed": lambda x, y: x[:, :48] * y[:, :48].t(),
    "a transposition": lambda x, y: x[:45, :70].t().contiguous(),
    "five loops": lambda x, y: x.view(4, 4, 3, 8, 9).permute(3, 0, 4, 2, 1) * y.view(8, 4, 9, 3, 4),
    "a mask": lambda x, y: flow.where(x > y, x, 0.5),
    "a root and a quotient": lambda x, y: x / y.abs().sqrt(),
}


@pytest.mark.parametrize(
    "dtype", [flow.float32, flow.float16, pytest.param(flow.bfloat16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("case", POINTWISE)
def test_pointwise_results_have_the_cpus_bits(case, dtype):
    assert_same_on_both(POINTWISE[case], flow.randn(48, 72).to(dtype), flow.randn(48, 72).to(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "units"), [("expm1", 2), ("log1p", 2), ("erfc", 5)])
def test_polynomials_are_within_a_few_units_in_the_last_place(name, units):
    x = flow.rand(4000) * 5 - 0.9
    exact = getattr(x.double(), name)()
    assert ((getattr(x.cuda(), name)().cpu().double() - exact).abs() <= units * 2.0**-23 * exact.abs()).all()


@pytest.mark.parametrize("shape", [(2, 3, 700), (2, 700, 3), (1, 9, 300), (3, 2, 1025), (1, 33, 65)], ids=str)
def test_transpositions_of_every_proportion(shape):
    assert_same_on_both(lambda x: x.transpose(1, 2).contiguous(), flow.randn(shape))


@pytest.mark.parametrize(
    ("source", "result"),
    [
        (flow.float32, flow.float16),
        *(pytest.param(dtype, dtype, marks=pytest.mark.slow) for dtype in (flow.bfloat16, flow.float64, flow.bool)),
    ],
    ids=str,
)
def test_transpositions_in_whole_vectors(source, result):
    def transposed(x):
        return x.new_empty(len(x), x.size(2), x.size(1), dtype=result).copy_(x.transpose(1, 2))

    for shape in ((3, 48, 40), (2, 128, 512)):
        assert_same_on_both(transposed, flow.randn(shape).relu().to(source))


@pytest.mark.parametrize("shape", [(3, 45, 24), (1, 50, 64), (2, 4, 520)], ids=str)
def test_threads_that_take_several_rows(shape, monkeypatch):
    monkeypatch.setattr(pointwise, "_LARGE", 1)
    x, shared, of_each_matrix = flow.randn(shape), flow.randn(shape[2]), flow.randn(shape[0], 1, shape[2])
    assert_same_on_both(lambda x, scale, shift: (x * scale + shift).add_(x), x, shared, of_each_matrix)


@pytest.mark.parametrize(
    "format", [pytest.param(flow.contiguous_format, marks=pytest.mark.slow), flow.channels_last], ids=str
)
@pytest.mark.parametrize("shape", [(2, 3, 2, 2), (4, 16, 8, 8), (2, 10, 16, 8), (8, 8, 32, 64)], ids=str)
def test_folds_that_end_in_a_map(shape, format):
    """Batch norm's, in one pass and in several, with vectors and without."""

    def statistics_and_gradients(x, dy, weight):
        running = [flow.zeros_like(weight), flow.ones_like(weight)]
        leaves = x.clone(memory_format=format).requires_grad_(), weight.clone().requires_grad_()
        y = F.batch_norm(leaves[0], *running, leaves[1], None, True, 1.0)
        return *running, *flow.autograd.grad(y, leaves, dy.contiguous(memory_format=format))

    inputs = flow.randn(shape) + 3, flow.randn(shape), flow.randn(shape[1])
    results = statistics_and_gradients(*(x.cuda() for x in inputs))
    for actual, expected in zip(results, statistics_and_gradients(*(x.double() for x in inputs)), strict=True):
        assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "dtype", [flow.float32, flow.float16, pytest.param(flow.int64, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((70_001,), 0), ((3, 20_000), 1), ((300, 49), 1), ((100, 64), 1), ((5000, 64), 0), ((2100, 3), 0),
        ((3, 2048), 0), ((600, 40), 0), ((6, 50, 24), (0, 2)), ((6, 50, 24), 1), ((2, 3), 1),
    ],
    ids=str,
)  # fmt: skip
def test_sums_of_small_integers_are_exact(shape, dims, dtype):
    assert_same_on_both(lambda x: x.sum(dims), flow.randint(-2, 3, shape).to(dtype))


def test_other_folds():
    x = flow.randn(40, 1100)
    x[3, 1099] = float("nan")
    for fold in (lambda x: x.amax(1), lambda x: x.argmin(0), lambda x: (x > 3).any(1), lambda x: x[:, 1:].amin()):
        assert_same_on_both(fold, x)


def test_a_long_float32_sum_keeps_its_digits():
    assert_close(flow.full((2_000_000,), 0.1, device="cuda").sum().cpu(), 2e6 * flow.tensor(0.1).item(), rtol=1e-6)


@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable_across_runs_of_every_length(descending):
    x = flow.randint(20, (3, 301)).float()
    x[:, ::50] = float("nan")
    assert_same_on_both(lambda x: x.argsort(1, descending), x)
    assert_same_on_both(lambda x: x.topk(2, 0, descending).indices, x)


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize(
    "pool",
    [lambda x: F.max_pool2d(x, 3, 2, 1), lambda x: F.avg_pool2d(x, 2, 1), lambda x: F.adaptive_max_pool2d(x, (4, 3))],
)
def test_pooling_and_its_gradient(pool, channels):
    def gradient(x):
        out = pool(x.requires_grad_())
        return flow.autograd.grad(out, x, out.detach())[0]

    assert_same_on_both(lambda x: gradient(x.clone()), flow.randint(-50, 50, (2, channels, 9, 7)).float())


@pytest.mark.parametrize(
    "window",
    [(3, 2, 1), (2, 3, 1, 1, True), pytest.param(((3, 2), 1, 1), marks=pytest.mark.slow)],
    ids=str,
)
def test_unrolled_max_pooling_settles_ties_and_nans_as_the_cpu_does(window):
    def everything(x):
        out, places = F.max_pool2d(x.requires_grad_(), *window, return_indices=True)
        return flow.cat([y.flatten() for y in (out, places, *flow.autograd.grad(out, x, places.to(x.dtype)))])

    values = flow.tensor([float("nan"), *[-float("inf")] * 8, 1, 1, 2]).half()
    assert_same_on_both(lambda x: everything(x.clone()), values[flow.randint(len(values), (2, 8, 9, 8))])


@pytest.mark.parametrize("count", [60, 300], ids=["line by line", "sorted"])
def test_whole_rows_are_looked_up_and_their_gradients_added_in_order(count):
    def rows_and_gradient(weight, index, dy):
        rows = F.embedding(index, weight.requires_grad_())
        return flow.cat([rows, *flow.autograd.grad(rows, weight, dy)])

    index = (flow.rand(count) ** 4 * 40).long()  # runs of many lengths
    assert_same_on_both(
        lambda weight, *rest: rows_and_gradient(weight.clone(), *rest), flow.randn(50, 24), index, flow.randn(count, 24)
    )


def test_strided_maps_share_a_launch():
    sources = [flow.randn(size, 5, 7).cuda().permute(0, 2, 1) for size in (2, 3, 40, 9)]
    results = [flow.empty(x.shape, device="cuda") for x in sources]

    def describe(plan, *buffers):
        plan.map_each([{out: -x} for out, x in zip(buffers[:4], buffers[4:], strict=True)])

    assert run(describe, *results, *sources) == ["pointwise"]
    for out, x in zip(results, sources, strict=True):
        assert_same(out, -x.cpu())


def test_a_sum_ends_in_a_map_that_reorders_it():
    parts, out = flow.randint(9, (5, 6, 9, 16)).float(), flow.empty(1, 6, 16, 9, dtype=flow.float16, device="cuda")

    def describe(plan, out, parts):
        plan.reduce_and_map("add", [parts], [0], lambda total: {out: total})

    assert run(describe, out.transpose(2, 3), parts.cuda()) == ["reduction"]
    assert_same(out.float(), parts.sum(0, True).transpose(2, 3))


def test_one_launch_updates_many_parameters(emulate):
    def train(device):
        flow.manual_seed(0)
        parameters = [flow.randn(size).to(device).requires_grad_() for size in (1, 7, 64, 8200, 20_003) * 4]
        optimizer = flow.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)
        for parameter in parameters:
            parameter.grad = flow.randn(parameter.shape).to(device)
        optimizer.step()
        return parameters, optimizer

    driver = emulate()
    (expected, reference), (actual, optimizer) = train("cpu"), train("cuda")
    reference.step()
    flow.cuda.synchronize()
    before = driver.gpu(0).launches
    optimizer.step()
    flow.cuda.synchronize()
    assert driver.gpu(0).launches == before + 1
    assert_same(flow.cat(actual).cpu(), flow.cat(expected))


def test_jobs_past_the_limit_of_32_bit_counting_are_cut_up(monkeypatch):
    for module in (pointwise, nests, pooling, indexing):
        monkeypatch.setattr(module, "INDEX_LIMIT", 1000)
    monkeypatch.setattr(executor, "CACHE_SIZE", 0)
    executor.prepared.clear()
    x, index = flow.randn(6, 8, 10, 11), flow.randint(10, (6, 8, 10, 11))
    assert_same_on_both(lambda x: x * x[0, 0], x)
    assert_same_on_both(lambda x: F.max_pool2d(x, 2, 1), x)
    assert_same_on_both(lambda x, index: x.gather(2, index), x, index)
    assert_same(flow.arange(5000, device="cuda").cpu(), flow.arange(5000))
    executor.prepared.clear()


def test_offsets_past_32_bits():
    """Only the rows that are used are ever touched, so this commits little memory."""
    rows = flow.empty(3, 2**30 + 64, dtype=flow.float16, device="cuda")[:, :64]
    values = flow.randint(-3, 4, (3, 64)).half()
    rows.copy_(values.cuda())
    assert_same((rows @ rows.t()).cpu().float(), values.float() @ values.float().t())
    assert_same((rows + rows).sum(0).cpu().float(), 2 * values.float().sum(0))


@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements():
    x = flow.zeros(2**31 + 4099, dtype=flow.uint8, device="cuda")
    x[-1], x[2**31], x[5] = 7, 2, 1
    assert x.sum().item() == 10
