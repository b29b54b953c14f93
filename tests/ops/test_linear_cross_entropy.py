"""The fused loss across many chunks, through autograd's other paths, and on the allocator's counters."""

import contextlib
import math

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.base import mode
from minitensor.base.dtypes import finfo
from minitensor.nn import functional
from minitensor.utils.checkpoint import checkpoint
from minitensor.vm.executor import prepared
from minitensor_kernels.cpu.plan import CpuPlan
from minitensor_kernels.cuda.plan import CudaPlan
from tests.support import assert_close, bits, budgeted, to_array

slow = pytest.mark.slow
on_each_device = pytest.mark.parametrize("plain", ["cpu", pytest.param("cuda", marks=slow)], indirect=True)
SMALL_CHUNKS = nn.LinearCrossEntropyOptions(batch_chunk_size=7)


@pytest.fixture
def small_slabs(monkeypatch):
    for plan in (CpuPlan, CudaPlan):
        monkeypatch.setattr(plan, "tile_elements", 16)
    prepared.clear()
    yield
    prepared.clear()


def problem(rows=20, width=12, classes=151, dtype=flow.float32, device="cpu"):
    """The three factors, and labels."""
    factors = flow.randn(rows, width), flow.randn(classes, width) / 3, flow.randn(classes)
    labels = flow.randint(classes, (rows,))
    labels[::5] = -100
    return [x.to(device, dtype).requires_grad_() for x in factors], labels.to(device)


def fused(factors, target, options=SMALL_CHUNKS, **settings):
    x, weight, bias = factors
    return functional.linear_cross_entropy(x, weight, target, linear_bias=bias, options=options, **settings)


def unfused(factors, target, **settings):
    return functional.cross_entropy(functional.linear(*factors), target, **settings)


def results(loss, factors, **options):
    seed = flow.linspace(2, 3, loss.numel()).view(loss.shape).to(loss)
    return [loss, *flow.autograd.grad(loss, [x for x in factors if x.requires_grad], seed, **options)]


def assert_agree(actual, expected, dtype=flow.float32):
    """Within a few roundings of each result's largest element."""
    for x, y in zip(actual, expected, strict=True):
        assert_close(x.cpu().double(), to_array(y.cpu().double()), 0, 8 * finfo(dtype).eps * y.abs().max().item())


def products_in(function):
    counts = []

    def count(op, inputs, attrs, result):
        counts.append(1 + sum(attrs[-1][:2]) if op.name == "linear_cross_entropy" else op.name in ("linear", "matmul"))

    with mode.using(observer=count):
        function()
    return sum(counts)


@on_each_device
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("kind", ["plain", "weighted and smoothed", pytest.param("probabilities", marks=slow)])
def test_many_chunks(kind, reduction, plain, small_slabs):
    factors, target = problem(device=plain)
    settings = {"reduction": reduction}
    if kind != "plain":
        settings |= {"weight": flow.rand(151, device=plain), "label_smoothing": 0.1}
    if kind == "probabilities":
        target = flow.randn(20, 151, device=plain).softmax(1)
    assert_agree(*(results(loss(factors, target, **settings), factors) for loss in (fused, unfused)))


@pytest.mark.parametrize("more", [0, 1])
def test_chunks_at_the_depth_up_to_which_a_product_adds_in_place(more):
    size = CpuPlan.in_place_depth + more
    factors, labels = problem(2 * size, 300, 1500)
    actual = results(fused(factors, labels, nn.LinearCrossEntropyOptions(batch_chunk_size=size)), factors)
    assert_agree(actual, results(unfused(factors, labels), factors))


@slow
@on_each_device
@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16], ids=str)
@pytest.mark.parametrize("size", [1, 7, 20])
def test_half_precision(size, dtype, plain, small_slabs):
    factors, labels = problem(dtype=dtype, device=plain)
    actual = results(fused(factors, labels, nn.LinearCrossEntropyOptions(batch_chunk_size=size)), factors)
    wide = [x.detach().cpu().double().requires_grad_() for x in factors]
    assert {x.dtype for x in actual} == {dtype}
    assert_agree(actual, results(unfused(wide, labels.cpu()), wide), dtype)


@slow
@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16], ids=str)
def test_a_loss_scale_keeps_small_gradients_under_autocast(dtype):
    (factors, labels), found = problem(), []
    for loss in (fused, unfused):
        with flow.autocast("cpu", dtype):
            value = loss(factors, labels, weight=flow.full((151,), 1e-8), reduction="sum")
        assert value.dtype is flow.float32
        found.append(results(value * 1e9, factors))
    assert_agree(*found, dtype)


@pytest.mark.parametrize(
    ("reduction", "frozen", "products"),
    [("mean", (), 3), ("sum", (1, 2), 2), ("mean", (0,), 2), ("none", (1, 2), 2), ("none", (), 4)],
)
def test_products_are_repeated_only_where_they_must_be(reduction, frozen, products):
    factors, labels = problem()
    for place in frozen:
        factors[place].requires_grad_(False)
    assert_agree(*(results(loss(factors, labels, reduction=reduction), factors) for loss in (fused, unfused)))
    assert products_in(lambda: results(fused(factors, labels, reduction=reduction), factors)) == products
    with flow.no_grad():
        assert products_in(lambda: fused(factors, labels, reduction=reduction)) == 1


def test_backward_can_be_repeated_only_if_the_graph_is_retained():
    factors, labels = problem()
    loss = fused(factors, labels)
    assert bits(results(loss, factors, retain_graph=True)) == bits(results(loss, factors))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_checkpoint_holds_no_gradient_and_changes_no_bit():
    factors, labels = problem()
    before = flow.cpu.memory_allocated()
    loss = checkpoint(lambda *given: fused(given, labels), *factors, use_reentrant=False)
    assert flow.cpu.memory_allocated() - before < factors[1].nbytes
    assert bits(results(loss, factors)) == bits(results(fused(factors, labels), factors))


def test_with_every_row_ignored_the_gradients_are_zeros():
    factors, labels = problem()
    loss, *grads = results(fused(factors, flow.full_like(labels, -100)), factors)
    assert math.isnan(loss.item())
    assert not any(grad.any() for grad in grads)


@slow
def test_a_target_and_class_weights_get_their_gradients():
    (factors, _), target, weight = problem(), flow.rand(20, 151, requires_grad=True), flow.rand(151, requires_grad=True)
    assert_agree(
        *(results(loss(factors, target, weight=weight), [*factors, target, weight]) for loss in (fused, unfused))
    )


def test_one_sample_without_a_batch():
    (x, *layer), label = problem()[0], flow.tensor(3)
    assert_agree(*(results(loss([x[0], *layer], label, reduction="none"), [x, *layer]) for loss in (fused, unfused)))


@pytest.mark.parametrize("is_quantized", [False, pytest.param(True, marks=slow)])
def test_the_module_owns_a_linear_layer(is_quantized):
    loss, x = nn.LinearCrossEntropyLoss(4, 5, out_features=(3,), bias=True, ignore_index=2), flow.randn(6, 4)
    labels = flow.randint(5, (6, 3))
    assert list(loss.state_dict()) == ["linear.weight", "linear.bias"]
    if is_quantized:
        nn.utils.quantize_(loss)
    assert_agree([loss(x, labels)], [functional.cross_entropy(loss.linear(x).view(6, 5, 3), labels, ignore_index=2)])


@pytest.mark.parametrize(
    "bad",
    [{"batch_chunk_size": 0}, {"chunking_method": "aspect_ratio:0"}, {"acc_policy": "fast"}, {"acc_dtype": flow.int32}],
    ids=str,
)
def test_bad_options(bad):
    with pytest.raises(ValueError, match=f"LinearCrossEntropyOptions: {next(iter(bad))} must"):
        nn.LinearCrossEntropyOptions(**bad)


def test_it_holds_under_a_fifth_of_the_logits(threads, without_gc):
    """The weight is larger than that, so this also finds a second copy of its gradient."""
    threads(1)
    factors, labels = problem(1200, 256, 20000)
    flow.cpu.reset_peak_memory_stats()
    before = flow.cpu.memory_allocated()
    (2 * fused([*factors[:2], None], labels, None)).backward()
    assert flow.cpu.max_memory_allocated() - before - sum(x.nbytes for x in factors) < 1200 * 20000 * 4 / 5


@slow
def test_a_budget_and_threads_change_no_bit(threads):
    def step(budget):
        with budgeted(budget) if budget else contextlib.nullcontext():
            flow.manual_seed(0)
            (x, *layer), labels = problem(600, 64, 2000)
            features = x
            for _ in range(12):
                features = features.tanh()
            return bits(results(fused([features, *layer], labels, None), [x, *layer]))

    threads(1)
    expected = step(None)
    threads(5)
    assert step(None) == expected
    assert step("4.5MiB") == expected
    assert flow.remat.stats().replays


@slow
def test_an_infinite_gradient_for_an_ignored_row_is_ignored():
    x, weight = flow.randn(2, 4, requires_grad=True), flow.randn(5, 4)
    losses = functional.linear_cross_entropy(x, weight, flow.tensor([1, -100]), reduction="none")
    losses.backward(flow.tensor([1, math.inf]))
    assert x.grad[0].isfinite().all() and not x.grad[1].any()


@slow
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
@pytest.mark.parametrize("out_features", [(), (3,)], ids=str)
def test_a_quantised_layer_gives_the_unfused_loss_and_derivatives(device, out_features, dtype):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=10)
    head = nn.LinearCrossEntropyLoss(70, 21, out_features=out_features, bias=True, options=options, dtype=dtype)
    head = nn.utils.quantize_(head, 4).to(device)
    x, labels = flow.randn(23, 70).to(device, dtype).requires_grad_(), flow.randint(21, (23, *out_features)).to(device)

    def derivatives(loss):
        leaves = x, head.linear.bias
        first = flow.autograd.grad(loss, leaves, retain_graph=True)
        (again,) = flow.autograd.grad(loss, x, create_graph=True)
        return loss, *first, *flow.autograd.grad(again.square().sum(), leaves)

    unfused = functional.cross_entropy(head.linear(x).unflatten(1, (21, *out_features)), labels)
    for actual, expected in zip(derivatives(head(x, labels)), derivatives(unfused), strict=True):
        tolerance = (1e-4 if dtype is flow.float32 else 2**-5) * expected.abs().max().item()
        assert_close(actual.cpu().float(), to_array(expected.cpu().float()), 0, tolerance)


def test_a_quantised_layer_holds_no_logits():
    head = nn.utils.quantize_(nn.LinearCrossEntropyLoss(64, 4000), 8)
    x, labels = flow.randn(1200, 64, requires_grad=True), flow.randint(4000, (1200,))
    before = flow.cpu.memory_allocated()
    flow.cpu.reset_peak_memory_stats()
    head(x, labels).backward()
    assert flow.cpu.max_memory_allocated() - before < 1200 * 4000 * 4 / 3


def test_a_layer_whose_weight_has_another_shape_is_refused():
    head = nn.LinearCrossEntropyLoss(4, 9)
    head.linear.weight = nn.Parameter(flow.randn(5, 4))
    with pytest.raises(RuntimeError, match=r"\[9, 4\], not \[5, 4\]"):
        head(flow.randn(2, 4), flow.tensor([0, 8]))
