"""The CPU's fused attention, against the tiled attention that float64 takes."""

import math

import pytest

import minitensor as flow
from minitensor.base.dtypes import finfo
from minitensor.nn.functional import scaled_dot_product_attention
from minitensor.vm import executor
from minitensor_kernels.cpu import pairs
from tests.kernels.attention_cases import Case, assert_agree
from tests.support import assert_same, bits, calls_of

slow = pytest.mark.slow


def each_case(*cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: "-".join(map(str, case)))


@pytest.fixture(params=["float32", pytest.param("bfloat16", marks=slow), pytest.param("float16", marks=slow)])
def dtype(request, monkeypatch):
    """bfloat16 is multiplied in pairs, even where that has to be spelled out."""
    monkeypatch.setattr(pairs, "are_faster", lambda: True)
    executor.prepared.clear()
    yield getattr(flow, request.param)
    executor.prepared.clear()


def check(case, dtype, mask=None, batch=1):
    inputs = case.inputs(dtype, batch) + ([] if mask is None else [mask])
    actual = case.step(*inputs)
    assert_agree(actual, case.step(*(x.double() if x.is_floating_point() else x for x in inputs)), dtype)
    return actual


@each_case(
    Case(1, 1),
    Case(9, 1, width=3, value_width=5),
    Case(63, 65, heads=2),
    Case(129, 129, is_causal=True),
    Case(3, 200, is_causal=True),
    Case(200, 33, is_causal=True, width=17, value_width=70),
    Case(20, 70, is_causal=True, scale=-0.3),
    Case(20, 70, scale=0.0),
    Case(577, 577, is_causal=True),
    Case(150, 131, width=300, value_width=257),
    Case(300, 67, is_causal=True, width=16, heads=6, key_heads=2),
    Case(70, 67, width=16, heads=3, key_heads=1),
    Case(1, 127, width=24, value_width=41),
    Case(1, 1001, heads=9, key_heads=3),
    Case(7, 300, heads=10, key_heads=1, width=32),
    Case(2, 129, heads=17, width=128),
)
def test_sizes(case, dtype):
    check(case, dtype, batch=1 + (case.queries < 100))


@each_case(Case(70, 70, is_causal=True, width=16, heads=3), Case(1, 70, width=16, heads=3))
def test_heads_that_are_views_of_one_tensor(case, dtype):
    def step(packed):
        q, k, v, dout = packed.permute(2, 0, 3, 1, 4)
        return case.step(q[:, :, : case.queries], k, v, dout[:, :, : case.queries])

    packed = flow.randn(2, 70, 4, 3, 16).to(dtype)
    assert_agree(step(packed), step(packed.double()), dtype)


@slow
@pytest.mark.parametrize("queries", [1, 24])
def test_any_strides(queries, dtype):
    def step(x):
        transposed, stepped, broadcast = x[:, :8, :queries].mT, x[:, :9, 1:17:2], x[:1, :9, :1].expand(2, 9, 8)
        return Case(queries, 9).step(transposed, stepped, broadcast, x[0, 0, 0].expand(2, queries, 8))

    x = flow.randn(2, 9, 32).to(dtype)
    assert_agree(step(x), step(x.double()), dtype)


@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("shape", [(2, 4, "L", 167), (2, 1, 1, 167), (4, "L", 1)], ids=str)
def test_bool_masks(shape, queries, dtype):
    mask = flow.rand([queries if size == "L" else size for size in shape]) < 0.7
    mask[..., 100:] = False
    mask[0, ..., :64] = False
    check(Case(queries, 167, is_causal=queries > 3, width=16, heads=4, key_heads=2), dtype, mask, batch=2)


@pytest.mark.parametrize("queries", [5, 70])
def test_additive_masks(queries, dtype):
    mask = flow.randn(300, queries).T
    mask[3], mask[4, :200] = -math.inf, -math.inf
    out, dq, *_ = check(Case(queries, 300, heads=2), dtype, mask.to(dtype))
    assert not out[:, :, 3].any()
    assert not dq[:, :, 3].any()


@slow
@pytest.mark.parametrize("shape", [(11, 4, 70, 67), (1, 4, 70, 67), (11, 1, 1, 67), (70, 1), ()], ids=str)
@pytest.mark.parametrize("key_heads", [2, 4])
def test_the_gradient_of_a_mask(shape, key_heads, dtype):
    case, mask = Case(70, 67, key_heads == 2, width=8, heads=4, key_heads=key_heads), flow.randn(shape)
    inputs = [*case.inputs(dtype, 11), mask.requires_grad_()]
    (*actual, dmask), (*expected, exact) = case.step(*inputs), case.step(*(x.double() for x in inputs))
    assert_agree(actual, expected, dtype)
    terms = 11 * 4 * 70 * 67 / mask.numel()  # they cancel, so their errors are not relative to their sum
    assert (dmask - exact).abs().max() < 16 * finfo(dtype).eps * math.sqrt(terms)


@each_case(
    Case(70, 131, dropout_p=0.3, heads=4, key_heads=2, is_causal=True),
    Case(1, 9, dropout_p=0.5),
    Case(1, 70, dropout_p=0.5, heads=6, key_heads=2),
    Case(9, 9, dropout_p=1.0),
)
def test_dropout_draws_what_the_tiled_attention_does(case, dtype):
    check(case, dtype, batch=2)


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("huge", [-1e9, finfo(flow.float32).min])
def test_a_huge_mask_over_a_whole_row_leaves_weights_that_sum_to_one(huge, queries):
    q, k, v, dout = Case(queries, 300).inputs(flow.float32)
    out, _, _, dv = Case(queries, 300, scale=0.01).step(q, k, v, dout, flow.full((1, 300), huge))
    expected = v.double().mean(2, keepdim=True).expand(out.shape), dout.double().sum(2, True).expand(v.shape) / 300
    assert_agree((out, dv), expected, flow.float32)


@pytest.mark.parametrize(("queries", "hidden"), [(1, -math.inf), (1, finfo(flow.float32).min), (70, -math.inf)])
def test_the_masked_tail_of_a_cache_is_never_read(queries, hidden):
    q, k, v, _ = Case(queries, 1000, heads=2).inputs(flow.float32)
    k[:, :, 37:] = v[:, :, 37:] = math.nan  # which a weight of zero would not cancel
    out = scaled_dot_product_attention(q, k, v, flow.where(flow.arange(1000) < 37, 0.0, hidden))
    assert_agree(
        [out], [scaled_dot_product_attention(q.double(), k[:, :, :37].double(), v[:, :, :37].double())], q.dtype
    )


def test_causal_attention_never_reads_the_masked_tiles():
    q, k, v, _ = Case(200, 200).inputs(flow.float32)
    v[:, :, 96:] = math.nan
    assert not scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, :96].isnan().any()


@pytest.mark.parametrize("queries", [2, 9])
def test_nan_reaches_only_its_own_row(queries, dtype):
    q, k, v, _ = Case(queries, 300).inputs(dtype)
    q[0, 0, 0, 0] = math.nan
    assert_same(scaled_dot_product_attention(q, k, v)[0, 0].isnan(), [[True] * 64] + [[False] * 64] * (queries - 1))


@each_case(Case(700, 700, is_causal=True, width=32), Case(70, 70, heads=6, key_heads=3), Case(1, 2000, heads=3))
@pytest.mark.parametrize("has_bias", [False, pytest.param(True, marks=slow)])
def test_threads_change_no_bit(case, has_bias, threads):
    inputs, results = case.inputs(flow.float32, 3), []
    bias = flow.randn(case.queries, case.keys, requires_grad=True) if has_bias else None
    for count in (1, 2, 5):
        threads(count)
        results.append(bits(case.step(*inputs, bias)))
    assert results[0] == results[1] == results[2]


def test_grouped_heads_take_one_op():
    q, k, v, _ = Case(1, 5, heads=6, key_heads=2).inputs(flow.float32)
    assert calls_of(lambda: scaled_dot_product_attention(q, k, v, enable_gqa=True)) == ["scaled_dot_product_attention"]


def test_a_query_that_sees_one_key_has_no_gradient(dtype):
    case = Case(9, 9, is_causal=True, width=41)
    assert not case.step(*(9 * x for x in case.inputs(dtype)))[1][:, :, 0].any()
