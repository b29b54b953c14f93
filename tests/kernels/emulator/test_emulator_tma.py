"""What TMA copies, against NumPy. Triton 3.6 has no im2col or multicast, so these tests also run on a real GPU."""

import numpy as np
import pytest

from minitensor.vm import runtime
from minitensor_kernels.cuda import toolchain
from minitensor_kernels.cuda.driver import CudaError, Im2col, TensorMap
from tests.kernels.emulator.rig import Rig, kernel

LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global{}.mbarrier::complete_tx::bytes"
MBARRIER = 32768  # its offset, past the largest box


@pytest.fixture
def rig(cuda):
    gpu = runtime.cuda.executor(cuda).queue.gpu
    if gpu.properties.major < 9:
        pytest.skip("this GPU has no TMA")
    return Rig(gpu)


def layout_of(x, box, **options):
    return TensorMap(x.itemsize, x.shape[::-1], x.strides[-2::-1], box, **options)


def numbered(shape, dtype=np.uint16):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def braced(numbers):
    return "{" + ", ".join(map(str, numbers)) + "}"


def swizzled(x):
    """A line's number, modulo 8, flips the bits of the number of each of its chunks. Doing so again undoes it."""
    chunks = x.reshape(-1, 8, 16 // x.itemsize)
    line, chunk = np.indices(chunks.shape[:2])
    return chunks[line, chunk ^ line % 8].reshape(x.shape)


def run(rig, body, x, layout, out, blocks=1):
    """With one thread in each block. %r0 is the start of shared memory, and %r1 an mbarrier for one arrival."""
    meet = "barrier.cluster.arrive; barrier.cluster.wait;"
    binary = kernel(
        f"""
        mov.u32 %r0, tile; add.u32 %r1, %r0, {MBARRIER}; mbarrier.init.shared.b64 [%r1], 1;
        fence.mbarrier_init.release.cluster; {meet} {body} {meet}""",
        "out x",
        attributes=f".explicitcluster .reqnctapercluster {blocks}, 1, 1",
        target="sm_90",
        maps="map",
    )
    binary = binary._replace(cubin=toolchain._assemble(binary.ptx, f"sm_{rig.gpu.properties.major}0")[0])
    source, target = rig.upload(x), rig.upload(out)
    tensor_map = rig.gpu.encode_tensor_map(layout, source)
    rig.run(binary, target, source, tensor_map, grid=blocks, block=1, shared=MBARRIER + 8)
    return rig.download(target, out.shape, out.dtype), rig.download(source, x.shape, x.dtype)


def loaded(rig, copy, x, layout, like, blocks=1):
    """The start of each block's shared memory, once as many bytes have come as `like` has."""
    body = f"""
        mbarrier.arrive.expect_tx.shared.b64 _, [%r1], {like.nbytes}; {copy}
        mov.u32 %r2, 0;
        wait: mbarrier.try_wait.parity.shared.b64 %p0, [%r1], 0;
        add.u32 %r2, %r2, 1; setp.lt.and.u32 %p0, %r2, 10000, !%p0; @%p0 bra wait;
        mad.wide.u32 %out, %block, {like.nbytes}, %out; add.u32 %r2, %r0, {like.nbytes};
        next: ld.shared.u32 %r3, [%r0]; st.global.u32 [%out], %r3;
        add.u32 %r0, %r0, 4; add.u64 %out, %out, 4; setp.lt.u32 %p0, %r0, %r2; @%p0 bra next;"""
    return run(rig, body, x, layout, np.zeros((blocks, *like.shape), like.dtype), blocks)[0]


def gathered(x, indices):
    """Zero where an index is out of bounds."""
    indices = np.broadcast_arrays(*indices)
    is_inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, x.shape, strict=True)], axis=0)
    return np.where(is_inside, x[tuple(index * is_inside for index in indices)], 0).astype(x.dtype)


def box_at(x, corner, box):
    return gathered(x, np.ix_(*(start + np.arange(size) for start, size in zip(corner[::-1], box[::-1], strict=True))))


@pytest.mark.parametrize(
    ("shape", "dtype", "box", "corner", "is_swizzled"),
    [
        ((20, 72), np.uint16, (64, 16), (16, 9), True),
        ((20, 72), np.uint16, (64, 16), (-8, -3), True),
        ((3, 9, 40), np.uint32, (32, 5, 2), (12, 6, 2), True),
        ((2, 3, 4, 5, 12), np.uint32, (12, 3, 2, 2, 2), (4, -1, 3, 0, 1), False),
    ],
    ids=str,
)
def test_a_box_is_filled_up_with_zeros(rig, shape, dtype, box, corner, is_swizzled):
    x = numbered(shape, dtype)
    copy, expected = f"{LOAD.format(x.ndim, '')} [%r0], [%map, {braced(corner)}], [%r1];", box_at(x, corner, box)
    (found,) = loaded(rig, copy, x, layout_of(x, box, swizzled=is_swizzled), expected)
    np.testing.assert_array_equal(swizzled(found) if is_swizzled else found, expected)


def test_rows_may_overlap_and_end_inside_a_chunk(rig):
    x = numbered(200)
    expected = box_at(np.lib.stride_tricks.sliding_window_view(x, 61)[::8][:12], (0, 0), (64, 16))
    copy = f"{LOAD.format(2, '')} [%r0], [%map, {{0, 0}}], [%r1];"
    (found,) = loaded(rig, copy, x, TensorMap(2, (61, 12), (16,), (64, 16)), expected)
    np.testing.assert_array_equal(swizzled(found), expected)


@pytest.mark.parametrize(
    ("window", "padding", "strides", "first", "tap"),
    [
        ((3, 3), (1, 1), (1, 1), 0, (0, 0)),
        ((3, 3), (1, 1), (1, 1), 150, (2, 1)),
        ((3, 3), (1, 1), (2, 2), 7, (1, 2)),
        ((1, 1), (0, 0), (2, 2), 3, (0, 0)),
        ((5, 2), (2, 0), (3, 1), 5, (4, 1)),
        ((2, 3), (3, 0), (1, 2), 40, (1, 0)),
    ],
    ids=str,
)
def test_im2col_takes_one_tap_of_consecutive_output_pixels(rig, window, padding, strides, first, tap):
    """Pairs are along the width and down the height. Pixels past the last image read as zeros."""
    x, (window, padding, strides) = numbered((3, 7, 10, 72)), map(np.array, (window, padding, strides))
    width, height = (x.shape[2:0:-1] + 2 * padding - window) // strides + 1
    image, row, column = np.unravel_index(first + np.arange(96)[:, None], (99, height, width))
    left, top = column * strides[0] - padding[0], row * strides[1] - padding[1]
    expected = gathered(x, (image, top + tap[1], left + tap[0], 16 + np.arange(64)))
    walk = Im2col(*(tuple(pair.tolist()) for pair in (-padding, padding - window + 1, strides)))
    corner = braced([16, left[0, 0], top[0, 0], image[0, 0]])
    copy = f"mov.b16 %h0, {tap[0]}; mov.b16 %h1, {tap[1]};"
    copy += f"{LOAD.format(4, '.im2col')} [%r0], [%map, {corner}], [%r1], {{%h0, %h1}};"
    (found,) = loaded(rig, copy, x, layout_of(x, (64, 96), im2col=walk), expected)
    np.testing.assert_array_equal(swizzled(found), expected)


def test_each_block_of_a_cluster_multicasts_its_half(rig):
    x = numbered((16, 64))
    copy = "mov.u32 %r4, %cluster_ctarank; mad.lo.u32 %r5, %r4, 1024, %r0; shl.b32 %r4, %r4, 3; mov.b16 %h0, 3;"
    copy += f"{LOAD.format(2, '')}.multicast::cluster [%r5], [%map, {{0, %r4}}], [%r1], %h0;"
    np.testing.assert_array_equal(loaded(rig, copy, x, layout_of(x, (64, 8)), x, blocks=2), [swizzled(x)] * 2)


def test_the_swizzle_follows_the_address_and_not_the_box(rig):
    x = numbered((8, 64))
    copy = "".join(f"{LOAD.format(2, '')} [%r0+{128 * row}], [%map, {{0, {row}}}], [%r1];" for row in range(0, 8, 2))
    np.testing.assert_array_equal(loaded(rig, copy, x, layout_of(x, (64, 2)), x), [swizzled(x)])


def test_a_plain_bulk_copy(rig):
    x, copy = numbered((2, 64)), "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    found = loaded(rig, f"{copy} [%r0], [%x+16], 48, [%r1];", x, layout_of(x, (64, 2)), x[0, 8:32])
    np.testing.assert_array_equal(found, x[:1, 8:32])


def test_a_store_is_cut_at_the_tensors_edges(rig):
    x, box = numbered((12, 72)), numbered((8, 64)) + 1000
    body = """
        mov.u32 %r2, %r0; add.u32 %r4, %r0, 1024;
        next: ld.global.u32 %r3, [%out]; st.shared.u32 [%r2], %r3;
        add.u32 %r2, %r2, 4; add.u64 %out, %out, 4; setp.lt.u32 %p0, %r2, %r4; @%p0 bra next;
        fence.proxy.async; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {16, 7}], [%r0];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    _, found = run(rig, body, x, TensorMap(2, (67, 11), (144,), (64, 8)), swizzled(box))
    x[7:11, 16:67] = box[:4, :51]
    np.testing.assert_array_equal(found, x)


MATRIX = TensorMap(2, (64, 8), (128,), (64, 8))
IMAGES = TensorMap(2, (64, 4, 4, 2), (128, 512, 2048), (64, 32), im2col=Im2col((0, 0), (0, 0), (1, 1)))


def walking(**changes):
    return IMAGES._replace(im2col=IMAGES.im2col._replace(**changes))


@pytest.mark.parametrize(
    ("allowed", "refused"),
    [
        (MATRIX._replace(byte_strides=(144,)), MATRIX._replace(byte_strides=(136,))),
        (MATRIX._replace(byte_strides=(0,)), MATRIX._replace(byte_strides=(1 << 40,))),
        (MATRIX._replace(sizes=(1, 1)), MATRIX._replace(sizes=(64, 0))),
        (MATRIX._replace(sizes=(64, 1 << 32)), MATRIX._replace(sizes=(64, (1 << 32) + 1))),
        (MATRIX._replace(box=(64, 256)), MATRIX._replace(box=(64, 257))),
        (MATRIX._replace(box=(128, 8), swizzled=False), MATRIX._replace(box=(128, 8))),
        (MATRIX._replace(box=(8, 8), swizzled=False), MATRIX._replace(box=(4, 8), swizzled=False)),
        (IMAGES._replace(box=(64, 1024)), IMAGES._replace(box=(64, 1025))),
        (walking(lower=(-128, 0)), walking(lower=(-129, 0))),
        (walking(upper=(0, 127)), walking(upper=(0, 128))),
        (walking(upper=(-3, 0)), walking(upper=(-4, 0))),
        (walking(strides=(8, 1)), walking(strides=(9, 1))),
    ],
)
def test_the_limits_of_a_tensor_map(rig, allowed, refused):
    x = rig.gpu.allocate(4096)
    rig.gpu.encode_tensor_map(allowed, x + 16)
    for layout, address in (refused, x), (allowed, x + 8):
        with pytest.raises(CudaError):
            rig.gpu.encode_tensor_map(layout, address)
