"""Attention across many tiles, at its edges, and on the allocator's counters."""

import numpy as np
import pytest

import minitensor as flow
from minitensor.base.dtypes import finfo
from minitensor.nn.functional import scaled_dot_product_attention
from minitensor.vm.executor import prepared
from minitensor_kernels import attention
from minitensor_kernels.cpu.plan import CpuPlan
from minitensor_kernels.cuda.plan import CudaPlan
from tests.ops.table.attention import attend
from tests.ops.table.creation import SEED
from tests.support import assert_close, assert_same, memory_of, to_array

on_each_device = pytest.mark.parametrize("plain", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True)


@pytest.fixture
def small_tiles(monkeypatch):
    for name in ("_LEAST_ROWS", "_MOST_ROWS"):
        monkeypatch.setattr(attention, name, 4)
    for plan in (CpuPlan, CudaPlan):
        monkeypatch.setattr(plan, "tile_elements", 100)
    prepared.clear()
    yield
    prepared.clear()


def leaves(*shapes, device="cpu", dtype=flow.float64):
    rng = np.random.default_rng(0)
    return [flow.tensor(rng.normal(size=shape), dtype=dtype, device=device, requires_grad=True) for shape in shapes]


@on_each_device
@pytest.mark.parametrize("mask", [None, (), (2, 3, "L", "S"), (3, 1, "S"), (2, 1, "L", 1)], ids=str)
@pytest.mark.parametrize(("queries", "keys", "is_causal"), [(10, 11, False), (10, 11, True), (13, 6, True)])
def test_many_tiles(queries, keys, is_causal, mask, plain, small_tiles):
    masks = [] if mask is None else [[{"L": queries, "S": keys}.get(size, size) for size in mask]]
    inputs = leaves((2, 3, queries, 4), (2, 3, keys, 4), (1, 3, keys, 5), *masks, device=plain)
    options = {"is_causal": is_causal, "dropout_p": 0.3}
    flow.manual_seed(SEED)
    out = scaled_dot_product_attention(*inputs, **options)
    assert_close(out.cpu(), attend(*(to_array(x.cpu()) for x in inputs), **options), 1e-10, 1e-12)
    seed = flow.randn_like(out)
    composite = flow.autograd.grad(out, inputs, seed, create_graph=True)
    for actual, expected in zip(flow.autograd.grad(out, inputs, seed), composite, strict=True):
        assert_close(actual.cpu(), to_array(expected.cpu()), 1e-10, 1e-12)


@on_each_device
@pytest.mark.parametrize("shared", [(2, 1, 7, 4), (7, 4)], ids=str)
def test_heads_that_share_keys_sum_their_gradients(shared, plain, small_tiles):
    q, k, v = inputs = leaves((2, 3, 6, 4), shared, shared, device=plain)
    seed, copies = flow.randn_like(q), (x.expand(2, 3, 7, 4).clone() for x in (k, v))
    results = scaled_dot_product_attention(q, k, v), scaled_dot_product_attention(q, *copies)
    for actual, expected in zip(*(flow.autograd.grad(out, inputs, seed) for out in results), strict=True):
        assert_close(actual.cpu(), to_array(expected.cpu()), 1e-10, 1e-12)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("mask", [[[True] * 3, [False] * 3], [[0.0] * 3, [-np.inf] * 3]])
def test_a_query_that_sees_no_key_gives_zeros(mask, create_graph):
    q, k, v = leaves((2, 4), (3, 4), (3, 4))
    out, first = scaled_dot_product_attention(q, k, v, flow.tensor(mask)), scaled_dot_product_attention(q[:1], k, v)
    assert_same(out[1], np.zeros(4))
    grads = flow.autograd.grad(out.sum(), (q, k, v), create_graph=create_graph)
    for actual, expected in zip(grads, flow.autograd.grad(first.sum(), (q, k, v)), strict=True):
        assert_close(actual, to_array(expected))


def test_a_huge_mask_over_a_whole_row_leaves_weights_that_sum_to_one():
    q, k, v = leaves((1, 4), (5, 4), (5, 4), dtype=flow.float32)
    scaled_dot_product_attention(q, k, v, flow.full((1, 5), -1e30)).sum().backward()
    assert_close(v.grad, np.full((5, 4), 0.2))


def test_nan_reaches_only_its_own_row():
    q, k, v = (x.detach() for x in leaves((2, 4), (3, 4), (3, 4)))
    q[0, 0] = np.nan
    assert_same(scaled_dot_product_attention(q, k, v).isnan(), [[True] * 4, [False] * 4])


@pytest.mark.parametrize("sizes", [(0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 0, 4), (2, 3, 4, 0)], ids=str)
def test_empty_sizes(sizes):
    queries, keys, width, value_width = sizes
    inputs = leaves((queries, width), (keys, width), (keys, value_width))
    out = scaled_dot_product_attention(*inputs)
    assert_close(out, attend(*map(to_array, inputs), scale=1))
    assert not any(x.isnan().any() for x in flow.autograd.grad(out.sum(), inputs))


def test_causal_attention_never_reads_the_masked_tiles(small_tiles):
    q, k, v = (x.detach() for x in leaves(*[(8, 4)] * 3))
    v[4:] = np.nan  # which a weight of zero would not cancel
    assert not scaled_dot_product_attention(q, k, v, is_causal=True)[:4].isnan().any()


def test_backward_needs_only_the_inputs_the_output_and_two_numbers_a_row():
    saved = []
    with flow.autograd.graph.saved_tensors_hooks(lambda x: saved.append(tuple(x.shape)), lambda x: x):
        scaled_dot_product_attention(*leaves((6, 4), (7, 4), (7, 3)), dropout_p=0.5)
    assert sorted(saved) == [(6, 2), (6, 3), (6, 4), (7, 3), (7, 4)]


@on_each_device
@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16], ids=str)
def test_half_precision_holds_scores_that_it_could_not_store(plain, dtype):
    q, k, v = (x.detach() for x in leaves((70, 8), (70, 8), (70, 8), device=plain, dtype=dtype))
    q[:, 0], k[:, 0] = 300, 300
    out, eps = scaled_dot_product_attention(q, k, v, is_causal=True), finfo(dtype).eps
    expected = attend(*(to_array(x.cpu().double()) for x in (q, k, v)), is_causal=True)
    assert_close(out.cpu().double(), expected, eps, 0.02)  # float32 holds a score of 90000 to within 0.004


def test_heads_that_were_split_join_again_as_a_view():
    q = flow.randn(2, 5, 3, 4).transpose(1, 2)
    assert scaled_dot_product_attention(q, q, q).transpose(1, 2).is_contiguous()


def peak_of_a_step(length, device):
    memory, inputs = memory_of(device), leaves(*[(1, length, 4)] * 3, device=device, dtype=flow.float32)
    mask = flow.ones(length, dtype=flow.bool, device=device)
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    scaled_dot_product_attention(*inputs, mask, is_causal=True).sum().backward()
    return memory.max_memory_allocated() - before


def test_memory_grows_linearly(without_gc, threads):
    threads(1)  # a longer sequence finds work for more of them, and each has scratch of its own
    short, long = (peak_of_a_step(length, flow.device("cpu")) for length in (2048, 4096))
    assert long < 2.1 * short
    assert long < 4096**2  # a quarter of the matrix of weights


@pytest.mark.slow
def test_memory_grows_linearly_on_cuda(cuda, small_tiles, without_gc):
    short, long = (peak_of_a_step(length, cuda) for length in (64, 128))
    assert long < 2.1 * short
