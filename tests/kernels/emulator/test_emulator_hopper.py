"""wgmma against the PTX ISA's layouts, and each of Hopper's ordering rules broken beside a kernel that keeps it."""

import numpy as np
import pytest

from minitensor_kernels.cuda.driver import CudaError, Im2col, TensorMap
from tests.kernels.emulator.rig import Rig, kernel

SWIZZLED = 1 << 62 | 1024 >> 4 << 32  # by 128 bytes, with 1,024 from one group of 8 lines to the next
PANEL = 8192  # the bytes of 64 lines
SHARED = 2 * PANEL + 16  # two panels, and then a full and an empty mbarrier


def listed(first, count):
    return "{" + ", ".join(f"%r{i}" for i in range(first, first + count)) + "}"


def wait(mbarrier, parity=0):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %p0, [{mbarrier}], {parity}; @!%p0 bra again; }}"


def only(who, text):
    return f"{{ @!%{who} bra past; {text} past: }}"


def expect(nbytes=PANEL):
    return f"mbarrier.arrive.expect_tx.shared.b64 _, [%full], {nbytes};"


def load(target="%tile", corner="0, 0", blocks=None):
    name = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[{target}], [%map, {{{corner}}}], [%full]"
    return f"{name}.multicast::cluster {operands}, {blocks};" if blocks else f"{name} {operands};"


def multiply(left="%d0", columns=8, options="1, 1, 1, 0, 0"):
    return (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {listed(0, columns // 2)}, {left}, %d1, {options};"
    )


BARRIER, CLUSTER = "bar.sync 0;", "barrier.cluster.arrive; barrier.cluster.wait;"
FENCE, COMMIT, FINISH = (f"wgmma.{x};" for x in ("fence.sync.aligned", "commit_group.sync.aligned", "wait_group 0"))
PRODUCT, PROXY = FENCE + multiply() + COMMIT, "fence.proxy.async.shared::cta;"
FROM_REGISTERS = FENCE + multiply(listed(8, 4), options="1, 1, 1, 0") + COMMIT
FILL, FULL, EMPTY = only("producer", expect() + load()), wait("%full"), wait("%empty")
FILLED, RELEASE = FILL + FULL, only("first", "mbarrier.arrive.shared.b64 _, [%empty];")
REFILL = only("producer", EMPTY + expect() + load() + wait("%full", 1))
READ, WRITE, USE = "ld.shared.u32 %r12, [%own];", "st.shared.u32 [%own], 0;", "add.f32 %r12, %r0, %r0;"
STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 0}], [%tile]; cp.async.bulk.commit_group;"
STORED = "cp.async.bulk.wait_group.read 0;"
MEET, ARRIVE = "bar.sync 1, 128;", "bar.arrive 1, 160;"
TO_PARTNER = "xor.b32 %r12, %cluster_ctarank, 1; mapa.shared::cluster.u32 %r12, %empty, %r12;"
TO_PARTNER = only("first", TO_PARTNER + "mbarrier.arrive.shared::cluster.b64 _, [%r12];")


def run(body, x=None, blocks=1, start=BARRIER, layout=None, reverse=False, **options):
    """A warpgroup, whose threads each have a word of the first panel, and a producer in a fifth warp."""
    binary = kernel(
        f"""
        .reg .pred %first, %producer, %consumer; .reg .b32 %tile, %own, %full, %empty;
        setp.eq.u32 %first, %t, 0; setp.eq.u32 %producer, %t, 128; setp.lt.u32 %consumer, %t, 128;
        mov.u32 %tile, tile; mad.lo.u32 %own, %t, 4, %tile; add.u32 %full, %tile, {2 * PANEL}; add.u32 %empty, %full, 8;
        mov.b64 %d0, {SWIZZLED}; mov.b64 %d1, {SWIZZLED}; {" ".join(f"mov.b32 %r{i}, 0;" for i in range(12))}
        @%first mbarrier.init.shared.b64 [%full], 1; @%first mbarrier.init.shared.b64 [%empty], 1; {start} {body}""",
        "out",
        attributes=f".reqnctapercluster {blocks}, 1, 1 .maxnreg 64",
        target="sm_90a",
        maps="map",
    )
    rig = Rig(reverse=reverse)
    x, out = rig.upload(np.zeros((128, 64), np.float16) if x is None else x), rig.gpu.allocate(160 * 32)
    tensor_map = rig.gpu.encode_tensor_map(layout or TensorMap(2, (64, 128), (128,), (64, 64)), x)
    rig.run(binary, out, tensor_map, grid=2 * blocks, block=160, shared=SHARED, **options)
    return rig.download(out, (128, 8), np.float32)


def consumers(text):
    return only("consumer", text)


@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
def test_wgmma(transposed):
    """The second 16 of the depth, twice over sums that the first product overwrites."""
    a, b = sides = np.random.default_rng(0).integers(-9, 10, (2, 64, 64))
    panels = np.stack([x.T if flag else x for x, flag in zip(sides, transposed, strict=True)]).astype(np.float16)
    starts = [at * PANEL + (16 * 128 if flag else 32) for at, flag in enumerate(transposed)]
    options = "1, 1, {}, {}".format(*transposed)
    body = only("producer", expect(2 * PANEL) + load() + load(f"%tile+{PANEL}", "0, 64")) + consumers(
        f"""
        add.u64 %d0, %d0, {starts[0] >> 4}; add.u64 %d1, %d1, {starts[1] >> 4}; mov.b32 %r3, 0f7FC00000; {FULL} {FENCE}
        {multiply("%d0", 16, f"!%consumer, {options}")} {multiply("%d0", 16, f"%consumer, {options}")} {COMMIT} {FINISH}
        mad.wide.u32 %out, %t, 32, %out;
        st.global.v4.b32 [%out], {listed(0, 4)}; st.global.v4.b32 [%out+16], {listed(4, 4)};"""
    )
    thread, i = np.indices((128, 8))
    rows, columns = thread // 32 * 16 + thread % 32 // 4 + i % 4 // 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2
    np.testing.assert_array_equal(run(body, panels), 2 * (a[:, 16:32] @ b[:, 16:32].T)[rows, columns])


RULES = {
    "a fence before wgmma": ("missing wgmma.fence", FILLED + consumers("?" + multiply() + COMMIT + FINISH), FENCE, ""),
    "a fence after its sums change": (
        "missing wgmma.fence",
        FILLED + consumers(PRODUCT + FINISH + "?" + multiply() + COMMIT + FINISH),
        "",
        "add.f32 %r1, %r1, %r1;",
    ),
    "a commit": ("still holds", FILLED + consumers(FENCE + multiply() + "?" + FINISH + USE), COMMIT, ""),
    "a wait for the right group": (
        "still holds",
        FILLED + consumers(PRODUCT + COMMIT + MEET + "wgmma.wait_group ?;" + USE),
        "1",
        "2",
    ),
    "a wait before a copy of the sums is read": (
        "still holds",
        FILLED + consumers(PRODUCT + "mov.b32 %r13, %r0; ? add.f32 %r12, %r13, %r13;" + FINISH),
        FINISH,
        "",
    ),
    "a wait before the left operand changes": (
        "still holds",
        FILLED + consumers(FROM_REGISTERS + "? mov.b32 %r9, 0;" + FINISH),
        FINISH,
        "",
    ),
    "a wait before the end": ("still in use", FILLED + consumers(PRODUCT + "?"), FINISH, ""),
    "a wait before an operand changes": ("still be reading", FILLED + consumers(PRODUCT + "?" + WRITE), FINISH, MEET),
    "a proxy fence": ("fence.proxy", FILLED + consumers(WRITE + "?" + MEET + PRODUCT + FINISH), PROXY, ""),
    "a proxy fence after the barrier": (
        "fence.proxy",
        FILLED + consumers(WRITE + "?" + PRODUCT + FINISH),
        MEET + PROXY,
        MEET,
    ),
    "a proxy fence before a load": ("fence.proxy", consumers(WRITE + "?") + BARRIER + FILLED, PROXY, ""),
    "a barrier before wgmma": ("race", FILLED + consumers(WRITE + PROXY + "?" + PRODUCT + FINISH), MEET, ""),
    "one descriptor": ("descriptor", FILLED + consumers("@%first add.u64 %d0, %d0, ?;" + PRODUCT + FINISH), "0", "2"),
    "a whole warpgroup": ("deadlock", FILLED + "setp.lt.u32 %p1, %t, ?;" + only("p1", FENCE), "128", "96"),
    "a wait before a read": ("bulk copy still in flight", FILL + BARRIER + "?" + READ + FULL, FULL, ""),
    "a wait for the right phase": ("deadlock", FILL + BARRIER + consumers(wait("%full", "?")), "0", "1"),
    "a wait for every phase": (
        "skips a phase",
        only("first", 2 * "mbarrier.arrive.shared.b64 _, [%empty]; ?") + BARRIER + wait("%empty", 1),
        "mbarrier.try_wait.parity.shared.b64 %p0, [%empty], %r0; add.u32 %r0, %r0, 1;",
        "",
    ),
    "a wait for a copy before the end": ("still in use", FILL + "?", FULL, ""),
    "a refill after the products": (
        "still be reading",
        FILL + consumers(FULL + PRODUCT + "?") + REFILL,
        FINISH + RELEASE,
        RELEASE + FINISH,
    ),
    "a refill after all warps have read": (
        "race|bulk copy still in flight",
        FILL + consumers(FULL + "ld.shared.u32 %r12, [%tile]; ?" + RELEASE) + REFILL,
        MEET,
        "",
    ),
    "enough bytes": (
        "deadlock.*warps .0, 1, 2, 3, 4. wait at",
        only("producer", expect("?") + load()) + FULL,
        "8192",
        "8208",
    ),
    "no more bytes": ("more arrivals or bytes", only("producer", expect("?") + load()) + FULL, "8192", "4096"),
    "no more copies": (
        "more arrivals or bytes",
        only("producer", expect("?") + load() + load(f"%tile+{PANEL}")) + FULL,
        "16384",
        "8192",
    ),
    "an arrival": ("deadlock.*byte 16392, parity 0", "?" + only("producer", EMPTY), RELEASE, ""),
    "an intact mbarrier": ("not initialised", "@%first st.shared.u32 [?], 0;" + BARRIER + FILLED, "%empty", "%full"),
    "an aligned box": ("misaligned", only("producer", expect() + load("%tile+?")) + FULL, "128", "64"),
    "an aligned corner": ("misaligned", only("producer", expect() + load(corner="?, 0")) + FULL, "8", "4"),
    "a box inside shared memory": (
        "out of bounds",
        only("producer", expect() + load("%tile+?")) + FULL,
        "8192",
        "8320",
    ),
    "a wait before a stored box changes": (
        "still be reading",
        FILLED + only("producer", STORE + "?") + BARRIER + WRITE,
        STORED,
        "",
    ),
    "a wait for a store before the end": ("still in use", FILLED + only("producer", STORE + "?"), STORED, ""),
    "an arrival after the write": (
        "race|uninitialised",
        consumers("?") + "@!%consumer bar.sync 1, 160; @%producer ld.shared.u32 %r12, [%tile];",
        WRITE + ARRIVE,
        ARRIVE + WRITE,
    ),
    "a named barrier's count": ("deadlock", consumers("bar.sync 1, ?;"), "128", "160"),
    "registers to gain": (
        "deadlock.*setmaxnreg",
        "@!%consumer setmaxnreg.dec.sync.aligned.u32 32; @%consumer setmaxnreg.inc.sync.aligned.u32 ?;",
        "72",
        "80",
    ),
    "fewer registers": ("wrong direction", "setmaxnreg.dec.sync.aligned.u32 ?;", "56", "72"),
}
CLUSTER_RULES = {
    "a partner that stays": ("still in use", TO_PARTNER + "?", CLUSTER, BARRIER),
    "a partner that waits": ("still in use", TO_PARTNER + "?", EMPTY, ""),
    "a partner that has read": (
        "race|bulk copy still in flight",
        FILLED
        + READ
        + "? setp.eq.u32 %p1, %cluster_ctarank, 1;"
        + only("producer", expect() + only("p1", "mov.b16 %h0, 3;" + load(blocks="%h0")) + wait("%full", 1)),
        CLUSTER,
        FILLED.replace(FILL, CLUSTER) + READ + BARRIER,
    ),
}


def check(fault, template, right, wrong, **options):
    run(template.replace("?", right), **options)
    with pytest.raises(CudaError, match=fault):
        run(template.replace("?", wrong), **options)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_a_block_needs(rule, reverse):
    check(*RULES[rule], reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rule", CLUSTER_RULES)
def test_a_cluster_needs(rule, reverse):
    check(*CLUSTER_RULES[rule], blocks=2, start=CLUSTER, reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_partners_mbarrier_must_be_known_to_be_initialised(reverse):
    check("not initialised", "?" + TO_PARTNER + CLUSTER, CLUSTER, BARRIER, blocks=2, start="", reverse=reverse)


def test_an_arrival_may_stand_for_a_threads_cp_async():
    copy = "st.global.u32 [%out], 1; cp.async.ca.shared.global [%tile], [%out], 4;"
    body = only("producer", copy + "?") + FULL + "ld.shared.u32 %r12, [%tile];"
    arrivals = "cp.async.mbarrier.arrive.noinc.shared.b64 [%full];", "mbarrier.arrive.shared.b64 _, [%full];"
    check("cp.async still in flight", body, *arrivals)


def test_a_kernel_that_starts_early_must_wait_before_it_touches_global_memory():
    check(
        "kernel ahead",
        "@%producer ?;" + FILLED + "st.global.u32 [%out], 0;",
        "griddepcontrol.wait",
        "fence.sc.cta",
        early=True,
    )


def test_a_copy_must_be_of_its_maps_kind():
    with pytest.raises(CudaError, match="does not fit its tensor map"):
        run(
            FILLED,
            layout=TensorMap(2, (64, 8, 8, 2), (128, 1024, 8192), (64, 64), True, Im2col((0, 0), (0, 0), (1, 1))),
        )


def test_one_lane_of_each_warp_is_elected():
    store = "mad.wide.u32 %out, %t, 32, %out; st.global.v2.b32 [%out], {%r0, %r1};"
    found = run("elect.sync %r0|%p1, -1; selp.b32 %r1, 1, 0, %p1;" + store)
    leaders, is_leader = found.view(np.int32)[:, :2].T
    np.testing.assert_array_equal(is_leader, np.arange(128) % 32 == leaders)
    assert is_leader.sum() == 4


def test_a_grid_is_whole_clusters():
    with pytest.raises(CudaError, match="clusters have 2 blocks"):
        Rig().launch(kernel("", attributes=".reqnctapercluster 2, 1, 1", target="sm_90"), 0, grid=3)


def test_only_hopper_has_wgmma_and_earlier_gpus_have_no_tensor_maps():
    with pytest.raises(CudaError, match="compiled for sm_90a"):
        Rig(capability=(10, 0)).launch(kernel(FENCE, target="sm_90a"), 0)
    with pytest.raises(CudaError, match="sm_86 has no tensor maps"):
        Rig(capability=(8, 6)).gpu.encode_tensor_map(TensorMap(2, (64, 8), (128,), (64, 8)), 256)
