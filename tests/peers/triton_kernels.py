"""Kernels for Triton to compile. Each multiplies a[M, K] by b[K, N] in its own way, but for `attend`."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper


@triton.jit
def by_pointers(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr, TA: tl.constexpr,
                TB: tl.constexpr):  # fmt: skip
    m, n = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, K, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + (m + k[None, :] * M if TA else m * K + k[None, :]))
        right = tl.load(b + (k[:, None] + n * K if TB else k[:, None] * N + n))
        total = tl.dot(left, right, total)
    tl.store(c + m * N + n, total)


@triton.jit
def by_tensor_maps(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, K, 64):
        total = tl.dot(a.load([0, k]), b.load([k, 0]), total)
    c.store([0, 0], total.to(c.dtype))


@triton.jit
def attend(q, k, v, out, M: tl.constexpr, KEYS: tl.constexpr):
    """With a ReLU in the softmax's place, so that the result is exact. The weights stay in registers."""
    queries, total = q.load([0, 0]), tl.zeros((M, 64), tl.float32)
    for start in range(0, KEYS, 64):
        scores = tl.dot(queries, k.load([start, 0]).T)
        total = tl.dot(tl.maximum(scores, 0).to(q.dtype), v.load([start, 0]), total)
    out.store([0, 0], total)


@gluon.jit
def _produce(a, b, lefts, rights, full, empty, STEPS: gl.constexpr):
    for step in range(STEPS):
        stage = step % 2
        hopper.mbarrier.wait(empty.index(stage), step // 2 & 1 ^ 1)
        hopper.mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        hopper.tma.async_copy_global_to_shared(a, [0, 64 * step], full.index(stage), lefts.index(stage))
        hopper.tma.async_copy_global_to_shared(b, [64 * step, 0], full.index(stage), rights.index(stage))


@gluon.jit
def _consume(c, lefts, rights, full, empty, STEPS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, 64, 16])
    total = gl.zeros([64, 64], gl.float32, layout)
    for step in range(STEPS):
        stage = step % 2
        hopper.mbarrier.wait(full.index(stage), step // 2 & 1)
        total = hopper.warpgroup_mma(lefts.index(stage), rights.index(stage), total)
        hopper.mbarrier.arrive(empty.index(stage))
    result = gl.allocate_shared_memory(gl.float32, [64, 64], c.layout, total)
    hopper.fence_async_shared()
    hopper.tma.async_copy_shared_to_global(c, [0, 0], result)
    hopper.tma.store_wait(0)


@gluon.jit
def by_roles(a, b, c, STEPS: gl.constexpr):
    """A warp of its own fills two stages, each of which has a full and an empty mbarrier."""
    lefts = gl.allocate_shared_memory(a.dtype, [2, 64, 64], a.layout)
    rights = gl.allocate_shared_memory(b.dtype, [2, 64, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], hopper.mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        hopper.mbarrier.init(full.index(stage), 1)
        hopper.mbarrier.init(empty.index(stage), 1)
    gl.warp_specialize(
        [(_consume, (c, lefts, rights, full, empty, STEPS)), (_produce, (a, b, lefts, rights, full, empty, STEPS))],
        [1],
        [24],
    )
