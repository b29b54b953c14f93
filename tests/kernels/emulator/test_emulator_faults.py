"""Each bug is planted beside the kernel that lacks it, and is caught in both orders of threads."""

import numpy as np
import pytest

from minitensor_kernels.cuda.driver import CudaError
from minitensor_kernels.cuda.emulator import EmulatedDriver
from tests.kernels.emulator.rig import Rig, kernel

# %r0 is the thread's own word of shared memory, and %r1 that of its twin in the other warp.
WORDS = "shl.b32 %r0, %t, 2; xor.b32 %r1, %r0, 128;"
WRITE_OWN, READ_TWIN, BARRIER = "st.shared.u32 [%r0], %t;", "ld.shared.u32 %r2, [%r1];", "bar.sync 0;"
COPY, COMMIT = "cp.async.ca.shared.global [%r0], [%x], 4;", "cp.async.commit_group;"
READ_OWN = "ld.shared.u32 %r2, [%r0];"


@pytest.fixture(params=[False, True], ids=["forward", "reverse"])
def rig(request):
    return Rig(reverse=request.param)


@pytest.mark.parametrize(
    ("fault", "template", "right", "wrong"),
    [
        ("out of bounds.*byte 19 of an allocation of 19", "ld.global.u8 %r2, [%x+?];", "18", "19"),
        ("out of bounds.*byte -1 of an allocation", "st.global.u8 [%x+?], 0;", "0", "-1"),
        ("out of bounds", "ld.global.? %r2, [%x+16];", "u16", "u32"),
        ("out of bounds.*no device allocation", "mov.u64 %d0, ?; ld.global.u8 %r2, [%d0];", "%x", "0"),
        ("out of bounds.*byte 256 of shared", "st.shared.u8 [%r0+?], 0;", "3", "4"),
        ("out of bounds", "st.shared.u8 [%r0+?], 0;", "0", "-1"),
        ("out of bounds.*local", ".local .b8 stack[8]; st.local.u8 [stack+?], 0;", "7", "8"),
        ("out of bounds", "cp.async.ca.shared.global [%r0], [%x+16], 4, ?;", "3", "4"),
        ("out of bounds", "cp.async.ca.shared.global [%r0], [%x+400], 4, ?;", "0", "1"),
        ("misaligned", "ld.global.v2.u32 {%r2, %r3}, [%x+?];", "8", "4"),
        ("misaligned", "st.shared.u16 [%r0+?], 0;", "2", "1"),
        ("misaligned", "cp.async.ca.shared.global [%r0], [%x+?], 4;", "4", "2"),
        ("uninitialised", "st.shared.? [%r0], 0;" + READ_OWN, "u32", "u16"),
        ("uninitialised", "setp.le.u32 %p0, %block, ?; @%p0 " + WRITE_OWN + READ_OWN, "1", "0"),
        ("race", WRITE_OWN + BARRIER + WRITE_OWN + "?" + READ_TWIN, BARRIER, ""),
        ("race", WRITE_OWN + BARRIER + READ_TWIN + "?" + WRITE_OWN, BARRIER, ""),
        ("race", WRITE_OWN + "? st.shared.u32 [%r1], 0;", BARRIER, "bar.warp.sync -1;"),
        ("race", WRITE_OWN + "? xor.b32 %r1, %r0, 4; st.shared.u32 [%r1], 0;", "bar.warp.sync -1;", ""),
        ("race", WRITE_OWN + BARRIER + "red.shared.add.u32 [tile], 1; ?" + READ_OWN, BARRIER, ""),
        ("in flight", COPY + COMMIT + "?" + READ_OWN, "cp.async.wait_group 0;", BARRIER),
        ("in flight", COPY + COMMIT + COMMIT + "cp.async.wait_group ?;" + READ_OWN, "1", "2"),
        ("in flight", COPY + "cp.async.?;" + READ_OWN, "wait_all", "wait_group 0"),
        ("race", COPY + "cp.async.wait_all; ? st.shared.u32 [%r1], 0;", BARRIER, ""),
        ("in flight", COPY + BARRIER + "cp.async.wait_all; ?" + READ_TWIN, BARRIER, ""),
        ("divergent", "setp.lt.u32 %p0, %t, ?; @%p0 bar.sync 0; @!%p0 bar.sync 0;", "64", "32"),
        ("divergent", "setp.lt.u32 %p0, %t, ?; @%p0 shfl.sync.bfly.b32 %r2, %t, 1, 31, -1;" + BARRIER, "32", "16"),
        ("division by zero", "div.s32 %r2, %t, ?;", "-1", "0"),
        ("trap", "setp.eq.u32 %p0, %t, ?; @%p0 trap;", "64", "63"),
    ],
)
def test_planted_bug(rig, fault, template, right, wrong):
    x, shape = rig.upload(np.ones(19, np.uint8)), {"grid": 2, "block": 64, "shared": 256}
    with pytest.raises(CudaError, match=fault):
        rig.run(kernel(WORDS + template.replace("?", wrong)), x, **shape)
    rig.run(kernel(WORDS + template.replace("?", right)), x, **shape)


@pytest.mark.parametrize("lazy", [False, True])
def test_the_first_fault_is_named_once_at_the_next_synchronisation(lazy):
    rig = Rig(lazy=lazy)
    x = rig.gpu.allocate(4 * 69)
    fill = kernel("mad.wide.u32 %x, %i, 4, %x; st.global.u32 [%x], %i;")
    rig.launch(fill, x, grid=3)
    rig.launch(kernel("trap;"), x)
    with pytest.raises(CudaError, match=r"bounds in kernel probe, block 2, thread 5, at `st.global.u32 \[%x\], %i`"):
        rig.synchronize()
    assert rig.download(x, 69, np.int32).tolist() == list(range(69))


def test_unwritten_global_bytes_may_be_copied_but_not_computed_with(rig):
    x, y, read = rig.gpu.allocate(8), rig.gpu.allocate(8), kernel("ld.global.u64 %d0, [%x];")
    rig.gpu.clear(x, 7, rig.stream)
    rig.gpu.copy(y, x, 8, "within", rig.stream)
    assert rig.download(y, 8, np.uint8).tolist() == [0] * 7 + [255]
    with pytest.raises(CudaError, match="uninitialised"):
        rig.run(read, y)
    rig.run(kernel("st.global.u8 [%x+7], 1;"), y)
    rig.run(read, y)


def test_use_after_free(rig):
    x = rig.gpu.allocate(8)
    rig.gpu.free(x)
    rig.gpu.allocate(8)
    with pytest.raises(CudaError, match="use after free"):
        rig.run(kernel("st.global.u8 [%x], 1;"), x)


def test_memory_of_another_gpu():
    driver = EmulatedDriver(devices=2)
    with pytest.raises(CudaError, match="another GPU"):
        Rig(driver.gpu(0)).run(kernel("st.global.u8 [%x], 1;"), driver.gpu(1).allocate(8))


def test_tables_are_read_only(rig):
    with pytest.raises(CudaError, match="write to constant"):
        rig.run(kernel("st.global.u8 [table], 1;", before=".global .align 1 .b8 table[2] = {1, 2};"), 0)


def test_reverse_changes_who_wins_a_race_in_global_memory():
    winners = []
    for rig in Rig(), Rig(reverse=True):
        rig.run(kernel("st.global.u32 [%x], %i;"), x := rig.gpu.allocate(4), grid=2, block=40)
        winners += rig.download(x, 1, np.int32).tolist()
    assert winners == [79, 0]


@pytest.mark.parametrize(
    "text",
    [
        "tcgen05.fence::before_thread_sync",
        "add.sat.s32 %r0, %t, %t",
        "add.f16x2 %r0, %t, %t",
        "mov.u32 %r0, %clock",
        "red.global.add.f32 [%x], %r0",
        "add.s32 %r0, %t",
        "ld.param.u64 %d0, [p_x+8]",
    ],
)
def test_unknown_instructions_are_refused(text):
    with pytest.raises(CudaError, match="does not know") as refusal:
        Rig().gpu.load(kernel(f"{text};"), 0)
    assert text in str(refusal.value)
