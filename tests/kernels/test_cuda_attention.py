"""The fused kernels of attention, against the CPU's tiled attention in float64."""

import math

import pytest

import minitensor as flow
from minitensor.base.dtypes import finfo
from minitensor.cuda import build
from minitensor.nn.functional import scaled_dot_product_attention
from minitensor.vm import executor
from minitensor_kernels.cuda import inspection, toolchain
from minitensor_kernels.cuda.attention import tiling
from tests.kernels.attention_cases import Case, assert_agree
from tests.support import assert_same, bits

slow = pytest.mark.slow
DTYPES = {"wgmma": flow.bfloat16, "mma": flow.float16, "fma": flow.float32}
each_engine = pytest.mark.parametrize("engine", DTYPES, indirect=True)


@pytest.fixture
def engine(request, cuda, monkeypatch):
    """Makes attention take this engine, and gives a dtype that it serves."""
    if request.param == "wgmma" and flow.cuda.get_device_capability(cuda) != (9, 0):
        pytest.skip("only Hopper has wgmma")
    monkeypatch.setattr(tiling, "_choose_engine", lambda *_: request.param)
    executor.prepared.clear()
    yield DTYPES[request.param]
    executor.prepared.clear()


def check(case, dtype, mask=None, batch=1):
    inputs = case.inputs(dtype, batch)
    masks = [] if mask is None else [mask]
    actual = case.step(*(x.cuda() for x in inputs + masks))
    assert_agree(actual, case.step(*(x.double() if x.is_floating_point() else x for x in inputs + masks)), dtype)
    return actual


@each_engine
@pytest.mark.parametrize(
    "case",
    [
        Case(1, 1),
        Case(129, 129, is_causal=True),
        Case(63, 65, heads=2),
        Case(1, 127, width=24, value_width=40),
        Case(130, 1, width=3, value_width=5),
        Case(33, 200, is_causal=True),
        Case(200, 33, is_causal=True),
        Case(20, 70, is_causal=True, scale=-0.3),
        Case(20, 70, scale=0.0),
        pytest.param(Case(577, 577, is_causal=True), marks=slow),
        pytest.param(Case(129, 191, is_causal=True, width=128), marks=slow),
        pytest.param(Case(65, 63, width=8, value_width=72), marks=slow),
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def test_sizes(case, engine):
    check(case, engine)


@slow
@pytest.mark.parametrize(
    ("engine", "dtype"), [("wgmma", flow.float16), ("mma", flow.bfloat16), ("fma", flow.float16)], indirect=["engine"]
)
def test_other_dtypes(engine, dtype):
    check(Case(70, 130, is_causal=True, width=40), dtype)


@each_engine
def test_heads_that_are_views_of_one_tensor(engine):
    case, packed = Case(70, 70, is_causal=True, width=16, heads=3), flow.randn(2, 70, 4, 3, 16).to(engine)
    actual, expected = (case.step(*x.permute(2, 0, 3, 1, 4)) for x in (packed.cuda(), packed.double()))
    assert_agree(actual, expected, engine)


@slow
@each_engine
def test_operands_that_must_be_copied(engine):
    def step(x):
        transposed, misaligned, broadcast = x[:, :8, :24].mT, x[:, :9, 1:9], x[:1, :9, :8].expand(2, 9, 8)
        return Case(24, 9).step(transposed, misaligned, broadcast, x[0, 0, 0].expand(2, 24, 8))

    x = flow.randn(2, 9, 32).to(engine)
    assert_agree(step(x.cuda()), step(x.double()), engine)


@slow
@each_engine
@pytest.mark.parametrize("key_heads", [1, 2])
def test_grouped_heads(key_heads, engine):
    check(Case(70, 67, is_causal=True, width=16, heads=6, key_heads=key_heads), engine, batch=2)


@slow
@each_engine
@pytest.mark.parametrize("shape", [(2, 3, 70, 67), (2, 1, 1, 67), (3, 70, 1)], ids=str)
def test_bool_masks(shape, engine):
    check(Case(70, 67, is_causal=len(shape) == 4, width=16, heads=3), engine, flow.rand(shape) < 0.7, batch=2)


@slow
@each_engine
@pytest.mark.parametrize("is_wide", [False, True])
def test_additive_masks(is_wide, engine):
    mask = flow.randn(130, 70).T
    mask[3], mask[4, :100] = -math.inf, -math.inf
    out, dq, *_ = check(Case(70, 130, heads=2), engine, mask if is_wide else mask.to(engine))
    assert not out[:, :, 3].any()
    assert not dq[:, :, 3].any()


@slow
@each_engine
@pytest.mark.parametrize("huge", [-1e9, finfo(flow.float32).min])
def test_a_huge_mask_over_a_whole_row_leaves_weights_that_sum_to_one(huge, engine):
    q, k, v, dout = (x.cuda() for x in Case(1, 70).inputs(engine))
    out, _, _, dv = Case(1, 70, scale=0.01).step(q, k, v, dout, flow.full((1, 70), huge, device="cuda"))
    expected = v.cpu().double().mean(2, keepdim=True), dout.cpu().double().expand(v.shape) / 70
    assert_agree((out, dv), expected, engine)


@slow
@each_engine
@pytest.mark.parametrize(
    "case", [Case(70, 131, dropout_p=0.3, heads=2), Case(9, 9, dropout_p=1.0)], ids=["some", "all"]
)
def test_dropout_draws_what_the_cpu_does(case, engine):
    check(case, engine)


@slow
@each_engine
def test_all_options_at_once(engine):
    case = Case(67, 70, is_causal=True, width=72, heads=4, key_heads=2, dropout_p=0.2)
    check(case, engine, flow.rand(4, 1, 70) < 0.8)


@slow
@each_engine
def test_the_tiled_gradient_of_a_mask_reads_the_fused_log_sums(engine):
    def mask_grad(q, k, v, dout, mask):
        return flow.autograd.grad(scaled_dot_product_attention(q, k, v, mask.requires_grad_()), mask, dout)

    inputs, mask = Case(9, 70).inputs(engine), flow.randn(9, 70)
    assert_agree(
        mask_grad(*(x.cuda() for x in [*inputs, mask])), mask_grad(*(x.double() for x in [*inputs, mask])), engine
    )


@slow
@pytest.mark.parametrize("shape", [(2, 5, 136), (2, 2, 2, 2, 5, 8)], ids=["wide", "many batches"])
def test_what_they_do_not_serve_is_tiled(shape, cuda):
    inputs = [flow.randn(shape).half() for _ in range(4)]
    actual, expected = (Case(5, 5).step(*map(move, inputs)) for move in (flow.Tensor.cuda, flow.Tensor.double))
    assert_agree(actual, expected, flow.float16)


@each_engine
def test_huge_scores_share_their_weight_among_the_greatest(engine):
    q, k, v, dout = Case(16, 70).inputs(engine)
    q, k = q.sign() * 30000, k.sign() * 30000
    k[:, :, :16] = k[:, :, 54:] = q
    out, dq, dk, dv = Case(16, 70).step(*(x.cuda() for x in (q, k, v, dout)))
    halves = dout.double() / 2
    expected = (v[:, :, :16].double() + v[:, :, 54:]) / 2, flow.cat([halves, flow.zeros(1, 1, 38, 64), halves], 2)
    assert_agree((out, dv), expected, engine)
    assert not dq.isnan().any() and not dk.isnan().any()


@each_engine
def test_nan_reaches_only_its_own_row(engine):
    q, k, v, _ = Case(2, 70).inputs(engine)
    q[0, 0, 0, 0] = math.nan
    out = scaled_dot_product_attention(q.cuda(), k.cuda(), v.cuda()).cpu()
    assert_same(out[0, 0].isnan(), [[True] * 64, [False] * 64])


@each_engine
def test_the_order_of_blocks_and_warps_changes_no_bit(engine, emulate):
    case, results = Case(130, 130, is_causal=True), []
    inputs = case.inputs(engine)
    for reverse in (False, True):
        emulate(reverse=reverse)
        results.append(bits([x.cpu() for x in case.step(*(x.cuda() for x in inputs))]))
    assert results[0] == results[1]


@slow
@each_engine
def test_a_budget_changes_no_bit(engine, no_budget):
    def step(device):
        flow.manual_seed(1)
        x = leaf = start.to(device).requires_grad_()
        for _ in range(6):
            x = scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)
        return bits([y.cpu() for y in flow.autograd.grad(x, leaf, leaf.detach())])

    start = flow.randn(2, 40, 64).to(engine)
    flow.remat.set_budget(11 * start.nbytes)
    assert step("cuda+remat") == step("cuda")
    assert flow.remat.stats().replays


CAPABILITIES = [((9, 0), "wgmma"), ((9, 0), "fma"), ((8, 6), "mma"), ((8, 6), "fma"), ((7, 5), "fma")]


def empty_inputs(case, dtype, batch):
    return [flow.empty(batch, *x.shape[1:], dtype=dtype, device="cuda") for x in case.inputs(dtype, 0)]


def attention_kernels():
    return [kernel for kernel in build.loaded_kernels() if kernel.family == "cuda.attention.passes"]


@pytest.mark.parametrize(
    ("capability", "name"), [x if x[0] == (9, 0) else pytest.param(*x, marks=slow) for x in CAPABILITIES], ids=str
)
def test_one_launch_forward_and_two_back_whatever_the_shape(capability, name, emulate):
    gpu = emulate(capability=capability, run_kernels=False).gpu(0)
    for case, batch in (Case(1, 1), 1), (Case(1024, 1024, True, heads=12), 16), (Case(5000, 333, width=40), 7):
        inputs, before = empty_inputs(case, DTYPES[name], batch), gpu.launches
        case.step(*inputs)
        assert gpu.launches - before == 3
    assert {kernel.variant[2] for kernel in attention_kernels()} == {name}


@slow
@pytest.mark.parametrize(("capability", "name"), CAPABILITIES, ids=str)
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("has_options", [False, True])
def test_kernels_fit_and_have_no_flaws(capability, name, width, has_options, emulate):
    gpu = emulate(capability=capability).gpu(0)
    gpu.profile, dtype = [], flow.float16 if capability == (7, 5) and width == 128 else DTYPES[name]
    case = Case(70, 70, True, width, heads=2, key_heads=2 - has_options, dropout_p=0.1 * has_options)
    check(case, dtype, flow.randn(70, 70) if has_options else None)
    binaries = [toolchain.binary_of(kernel, 10 * capability[0] + capability[1]) for kernel in attention_kernels()]
    assert [inspection.flaws(binary) for binary in binaries] == [[]] * 3
    for kernel, binary in zip(attention_kernels(), binaries, strict=True):
        (run,) = (run for run in gpu.profile if run.name == binary.name)
        assert not any(run.bank_conflicts.values())
        room, (_, planned, *_) = gpu.properties.shared_memory_per_block_optin, kernel.variant[1]
        blocks = inspection.resident_blocks(binary, run.block, run.shared_bytes, room)
        assert blocks >= (1 if capability == (7, 5) else planned)


# Few queries

each_gpu = pytest.mark.parametrize("capability", [(9, 0), pytest.param((8, 6), marks=slow)], ids=str)


@each_gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case(1, 301, heads=6, key_heads=2), flow.bfloat16),
        pytest.param(Case(1, 5, width=100, value_width=7, scale=-0.2), flow.float32, marks=slow),
        pytest.param(Case(3, 270, heads=6, key_heads=2, width=72), flow.float16, marks=slow),
        pytest.param(Case(2, 16_500, width=8), flow.float32, marks=slow),
    ],
    ids=["grouped", "ragged", "several blocks of rows", "two launches"],
)
def test_few_queries(case, dtype, capability, emulate):
    emulate(capability=capability)
    check(case, dtype)


@slow
@each_gpu
def test_few_queries_read_no_key_that_is_masked_and_repeat_their_bits(capability, emulate):
    case, results = Case(1, 700, heads=6, key_heads=2), []
    (q, k, v, _), mask = case.inputs(flow.bfloat16, 2), flow.rand(2, 6, 1, 700) < 0.5
    mask[..., 237:] = mask[1, 4] = False
    expected = scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, enable_gqa=True)
    k[:, :, 237:] = v[:, :, 237:] = math.nan  # which a weight of zero would not cancel
    for reverse in (False, True):
        emulate(capability=capability, reverse=reverse)
        results.append(scaled_dot_product_attention(*(x.cuda() for x in (q, k, v, mask)), enable_gqa=True).cpu())
    assert_agree(results[:1], [expected], flow.bfloat16)
    assert bits(results[:1]) == bits(results[1:])


@slow
@pytest.mark.parametrize("capability", [(9, 0), (8, 6), (7, 5)], ids=str)
def test_one_query_takes_one_launch_of_a_kernel_without_flaws(capability, emulate):
    gpu = emulate(capability=capability, run_kernels=False).gpu(0)
    for keys in (1, 300, 4096):
        (q, k, v, _), before = (
            empty_inputs(Case(1, keys, width=128, heads=32, key_heads=8), flow.float16, 1),
            gpu.launches,
        )
        scaled_dot_product_attention(q, k, v, flow.empty(keys, dtype=flow.bool, device="cuda"), enable_gqa=True)
        assert gpu.launches - before == 1
    assert {kernel.family for kernel in build.loaded_kernels()} == {"cuda.attention.few_queries"}
    binaries = [toolchain.binary_of(kernel, 10 * capability[0] + capability[1]) for kernel in build.loaded_kernels()]
    assert not any(map(inspection.flaws, binaries))
