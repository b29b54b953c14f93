"""Warp-wide instructions against the PTX ISA's formulas for fragments, and the counters against worked cases."""

import numpy as np
import pytest

from minitensor_kernels.cuda.driver import CudaError
from tests.kernels.emulator.rig import Rig, kernel

LANE = np.arange(32)[:, None]
GROUP, IN_GROUP = LANE >> 2, LANE % 4
STORE = "mad.wide.u32 %out, %t, 16, %out; st.global.v4.b32 [%out], {%r0, %r1, %r2, %r3};"


def fragments(kind):
    """The row and column of element i in each lane, for A and for B."""
    if kind == "tf32":
        i, j = np.arange(4), np.arange(2)
        a = np.where(np.isin(i, (0, 2)), GROUP, GROUP + 8), np.where(i < 2, IN_GROUP, IN_GROUP + 4)
        return a, (np.where(j == 0, IN_GROUP, IN_GROUP + 4), GROUP)
    i, j = np.arange(8), np.arange(4)
    a = np.where((i < 2) | ((i >= 4) & (i < 6)), GROUP, GROUP + 8), IN_GROUP * 2 + (i & 1) + np.where(i < 4, 0, 8)
    return a, (IN_GROUP * 2 + (j & 1) + np.where(j < 2, 0, 8), GROUP)


@pytest.mark.parametrize("kind", ["f16", "bf16", "tf32"])
def test_mma(kind):
    rig, rng, k = Rig(), np.random.default_rng(0), 8 if kind == "tf32" else 16
    a, b, c = (rng.integers(-99, 100, shape).astype(np.float32) for shape in [(16, k), (k, 8), (16, 8)])
    encode = {
        "f16": lambda x: x.astype(np.float16),
        "bf16": lambda x: (x.view(np.uint32) >> 16).astype(np.uint16),
        "tf32": lambda x: x.view(np.uint32) | 0x1FFF * (x != 0).astype(np.uint32),  # bits that must be ignored
    }[kind]
    i = np.arange(4)
    (of_a, of_b), of_c = fragments(kind), (np.where(i < 2, GROUP, GROUP + 8), IN_GROUP * 2 + (i & 1))
    product = kernel(
        f"""
        mad.wide.u32 %a, %t, 16, %a; ld.global.nc.v4.b32 {{%r4, %r5, %r6, %r7}}, [%a];
        mad.wide.u32 %b, %t, 8, %b; ld.global.v2.b32 {{%r8, %r9}}, [%b];
        mad.wide.u32 %c, %t, 16, %c; ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%c];
        mma.sync.aligned.m16n8k{k}.row.col.f32.{kind}.{kind}.f32
            {{%r0, %r1, %r2, %r3}}, {{%r4, %r5, %r6, %r7}}, {{%r8, %r9}}, {{%r0, %r1, %r2, %r3}};
        {STORE}""",
        "out a b c",
    )
    out = rig.gpu.allocate(512)
    rig.run(product, out, *map(rig.upload, (encode(a)[of_a], encode(b)[of_b], c[of_c])))
    np.testing.assert_array_equal(rig.download(out, (32, 4), np.float32), (a @ b + c)[of_c])


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(count, transposed):
    rig, rows = Rig(), np.arange(256, dtype=np.uint16).reshape(32, 8)
    load = kernel(
        f"""
        mad.wide.u32 %x, %t, 16, %x; shl.b32 %r8, %t, 4; cp.async.cg.shared.global [%r8], [%x], 16;
        cp.async.wait_all; bar.sync 0; sub.u32 %r8, 496, %r8;
        ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16
            {{{", ".join(f"%r{i}" for i in range(count))}}}, [%r8];
        {STORE}""",
        "out x",
    )
    rig.run(load, out := rig.gpu.allocate(512), rig.upload(rows), shared=512)
    loaded = rig.download(out, (32, 4, 2), np.uint16)
    for i, matrix in enumerate(rows[::-1].reshape(4, 8, 8)[:count]):
        np.testing.assert_array_equal(loaded[:, i], (matrix.T if transposed else matrix).reshape(32, 2))


@pytest.mark.parametrize("transposed", [False, True])
def test_stmatrix(transposed):
    rig, words = Rig(), np.arange(256, dtype=np.uint16).reshape(32, 4, 2)
    store = kernel(
        f"""
        mad.wide.u32 %x, %t, 16, %x; ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%x];
        shl.b32 %r8, %t, 4; sub.u32 %r9, 496, %r8;
        stmatrix.sync.aligned.m8n8.x4{".trans" * transposed}.shared.b16 [%r9], {{%r0, %r1, %r2, %r3}};
        bar.warp.sync -1; ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%r8]; {STORE}""",
        "out x",
    )
    rig.run(store, out := rig.gpu.allocate(512), rig.upload(words), shared=512)
    for i, matrix in enumerate(rig.download(out, (32, 8), np.uint16)[::-1].reshape(4, 8, 8)):
        np.testing.assert_array_equal(words[:, i], (matrix.T if transposed else matrix).reshape(32, 2))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1", lambda t: t ^ 5),
        ("shfl.sync.down.b32 %r0, %t, 3, 31, -1", lambda t: t + 3 if t < 29 else t),
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1", lambda t: t - 3 if t >= 3 else t),
        ("shfl.sync.idx.b32 %r0, %t, 2, 0x181f, -1", lambda t: t // 8 * 8 + 2),
        ("shfl.sync.down.b32 %r1|%p0, %t, 3, 0x181f, -1; selp.b32 %r0, 1, 0, %p0", lambda t: t % 8 < 5),
        ("setp.lt.u32 %p0, %t, 5; vote.sync.ballot.b32 %r0, %p0, -1", lambda t: 31),
        ("setp.lt.u32 %p0, %t, 5; vote.sync.all.pred %p0, %p0, -1; selp.b32 %r0, 1, 0, %p0", lambda t: 0),
        ("setp.lt.u32 %p0, %t, 5; vote.sync.any.pred %p0, %p0, -1; selp.b32 %r0, 1, 0, %p0", lambda t: 1),
    ],
)
def test_exchanges(text, expected):
    rig = Rig()
    rig.run(kernel(f"{text}; {STORE}", "out"), out := rig.gpu.allocate(512))
    assert rig.download(out, (32, 4), np.int32)[:, 0].tolist() == [expected(t) for t in range(32)]


def profile(body, **shape):
    """Of a kernel that may read whatever it likes."""
    rig = Rig()
    rig.gpu.profile, rig.gpu.sample_blocks = [], 100
    rig.run(kernel(body), rig.gpu.allocate(1 << 16), **shape)
    (only,) = rig.gpu.profile
    return only


@pytest.mark.parametrize(
    ("kind", "text", "conflicts_by_stride"),
    [
        ("ld.shared", "ld.shared.u32 %r1, [%r0]", {0: 0, 4: 0, 8: 1, 128: 31, 132: 0}),
        ("ld.shared", "ld.shared.u8 %r1, [%r0]", {1: 0, 64: 15}),
        ("ld.shared", "ld.shared.v2.u32 {%r1, %r2}, [%r0]", {0: 0, 8: 0, 16: 2}),
        ("st.shared", "st.shared.v4.u32 [%r0], {0, 0, 0, 0}", {16: 0, 32: 4, 144: 0}),
        ("cp.async", "cp.async.cg.shared.global [%r0], [%x], 16, 0", {16: 0, 128: 28}),
        ("ldmatrix", "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}, [%r0]", {16: 0, 64: 6, 144: 0}),
        ("stmatrix", "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r0], {%t, %t, %t, %t}", {16: 0, 64: 12, 144: 0}),
    ],
)
def test_bank_conflicts(kind, text, conflicts_by_stride):
    for stride, conflicts in conflicts_by_stride.items():
        counted = profile(f"mul.lo.u32 %r0, %t, {stride}; {text};", grid=3, block=64, shared=16384)
        assert counted[:4] == ("probe", 3, 64, 16384)
        assert counted.shared_instructions[kind] == sum(counted.shared_instructions.values()) == 6
        assert counted.bank_conflicts[kind] == sum(counted.bank_conflicts.values()) == 6 * conflicts


def test_each_turn_of_a_loop_is_an_instruction_of_its_own():
    loop = "mov.u32 %r2, 4; again: mul.lo.u32 %r0, %t, %r2; ld.shared.u32 %r1, [%r0];"
    counted = profile(f"{loop} shl.b32 %r2, %r2, 1; setp.le.u32 %p0, %r2, 16; @%p0 bra again;", shared=512)
    assert (counted.shared_instructions["ld.shared"], counted.bank_conflicts["ld.shared"]) == (3, 0 + 1 + 3)


@pytest.mark.parametrize(("stride", "read", "fetched"), [(4, 128, 128), (8, 128, 256), (64, 128, 1024), (0, 4, 32)])
def test_load_efficiency(stride, read, fetched):
    counted = profile(f"mad.wide.u32 %x, %t, {stride}, %x;" + 2 * "ld.global.u32 %r0, [%x];", grid=2)
    assert (counted.bytes_read, counted.bytes_fetched) == (2 * read, 2 * fetched)
    assert counted.load_efficiency == read / fetched


def test_sampling_runs_evenly_spaced_blocks_on_unwritten_memory():
    rig, mark = Rig(), kernel("mad.wide.u32 %x, %block, 1, %x; ld.global.u8 %r0, [%x]; st.global.u8 [%x], 1;")
    rig.gpu.sample_blocks = 4
    rig.launch(mark, x := rig.gpu.allocate(100), grid=100)
    rig.gpu.sample_blocks = None
    assert np.flatnonzero(rig.download(x, 100, np.uint8) == 1).tolist() == [0, 25, 50, 75]
    with pytest.raises(CudaError, match="uninitialised"):
        rig.run(mark, x, grid=100)
