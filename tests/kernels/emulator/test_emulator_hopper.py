"""wgmma against the PTX ISA's canonical layouts, and the rules that come with Hopper's instructions."""

import numpy as np
import pytest

from minitensor_kernels.cuda.driver import CudaError
from tests.kernels.emulator.rig import Rig, kernel

SWIZZLED = 1 << 62 | 1024 >> 4 << 32  # by 128 bytes, with 1,024 from one group of 8 lines to the next
PANEL_BYTES = 8192
WAIT = "wgmma.wait_group.sync.aligned 0;"


def swizzled(lines):
    """64 lines of 64 elements. A line's number, modulo 8, flips the bits of the number of each of its chunks."""
    line, chunk = np.indices((64, 8))
    return lines.reshape(64, 8, 8)[line, chunk ^ line % 8].astype(np.float16)


def product(transposed=(False, False), descriptor=SWIZZLED, wait=WAIT):
    """Copies two panels to shared memory, and multiplies the second 16 of their depth."""
    starts = [at * PANEL_BYTES + (16 * 128 if is_transposed else 32) for at, is_transposed in enumerate(transposed)]
    copies = (f"cp.async.cg.shared.global [%r8+{at}], [%x+{at}], 16;" for at in range(0, 2 * PANEL_BYTES, 128 * 16))
    return kernel(
        f"""
        mad.wide.u32 %x, %t, 16, %x; shl.b32 %r8, %t, 4; {" ".join(copies)}
        cp.async.wait_all; fence.proxy.async.shared::cta; bar.sync 0;
        mov.b64 %d0, {descriptor | starts[0] >> 4}; mov.b64 %d1, {descriptor | starts[1] >> 4};
        {" ".join(f"mov.b32 %r{i}, 0;" for i in range(8))}
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {{%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}}, %d0, %d1,
            1, 1, 1, {transposed[0]:d}, {transposed[1]:d};
        wgmma.commit_group.sync.aligned; {wait}
        mad.wide.u32 %out, %t, 32, %out;
        st.global.v4.b32 [%out], {{%r0, %r1, %r2, %r3}}; st.global.v4.b32 [%out+16], {{%r4, %r5, %r6, %r7}};""",
        "out x",
        target="sm_90a",
    )


def multiply(binary, panels=None, **options):
    rig = Rig(**options)
    x = rig.upload(np.zeros(PANEL_BYTES, np.float16) if panels is None else panels)
    rig.run(binary, out := rig.card.allocate(128 * 32), x, block=128, shared=2 * PANEL_BYTES)
    return rig.download(out, (128, 8), np.float32)


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)], ids=str)
def test_wgmma(transposed):
    a, b = sides = np.random.default_rng(0).integers(-9, 10, (2, 64, 64))
    panels = np.stack([swizzled(x.T if flag else x) for x, flag in zip(sides, transposed, strict=True)])
    thread, i = np.indices((128, 8))
    rows, columns = thread // 32 * 16 + thread % 32 // 4 + i % 4 // 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2
    np.testing.assert_array_equal(multiply(product(transposed), panels), (a[:, 16:32] @ b[:, 16:32].T)[rows, columns])


def test_a_product_must_be_waited_for():
    with pytest.raises(CudaError, match="a missing wait"):
        multiply(product(wait=""))


def test_other_layouts_are_refused():
    with pytest.raises(CudaError, match="without the 128-byte swizzle"):
        multiply(product(descriptor=SWIZZLED ^ 1 << 62))


def test_later_cards_lack_wgmma():
    with pytest.raises(CudaError, match="compiled for sm_90a"):
        multiply(product(), capability=(10, 0))


def test_a_kernel_that_starts_early_must_wait_before_it_touches_memory():
    rig, wait, store = Rig(), "griddepcontrol.wait;", "st.global.u32 [%x], 7;"
    rig.run(kernel(wait + store, target="sm_90"), x := rig.card.allocate(4), block=1, early=True)
    assert rig.download(x, 1, np.int32) == 7
    with pytest.raises(CudaError, match="does not wait for the kernel ahead"):
        rig.run(kernel(store + wait, target="sm_90"), x, block=1, early=True)
