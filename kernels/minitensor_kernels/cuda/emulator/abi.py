"""The numbers and layouts that the host side, the runtime and translated kernels agree on."""

import numpy as np

# An address is `region << REGION_BITS | offset`, and each allocation is a region, so no overrun reaches another.
REGION_BITS = 39  # enough to reserve the whole of any GPU
OFFSET_MASK = (1 << REGION_BITS) - 1
SHARED, LOCAL, CONSTANT, ARGUMENT = 1, 2, 3, 4
# A region sits in row `region % REGION_ROWS` of a table. Rows are reused long before numbers are.
REGION_ROWS = 1 << 20
REGIONS = range(REGION_ROWS, 1 << 63 - REGION_BITS)  # above every host address
# As on the hardware, a shared address has its block's rank in the cluster from this bit on.
RANK_SHIFT = 24
BLOCK_BITS = 18  # the state holds a cluster's shared memory at `rank << BLOCK_BITS | offset`

# Why a thread stopped. It has ended,
EXIT, FAULT = 0, 1
# or waits for a condition,
AWAIT_PHASE, AWAIT_CLUSTER, GAIN_REGISTERS, SHED_REGISTERS = range(2, 6)
# or for those lanes of its warp that have not exited,
BARRIER, BARRIER_ARRIVAL, SYNCWARP, SHUFFLE, VOTE = range(6, 11)
# or for the whole warp,
LDMATRIX, STMATRIX, MMA_F16, MMA_BF16, MMA_TF32 = range(11, 16)
# or for the whole warpgroup.
WGMMA, WGMMA_FENCE, WGMMA_COMMIT, WGMMA_WAIT = range(16, 20)
# A stopped thread's mailbox, in 32-bit words.
MASK, LINE, OPERANDS, RESULTS, MAILBOX_WORDS = 0, 1, 2, 12, 16
UP, DOWN, BUTTERFLY, INDEX = range(4)

# Kinds of access. Those from STORE on write.
LOAD, MATRIX_LOAD, STORE, MATRIX_STORE, ASYNC_STORE, ATOMIC, BULK_STORE = range(7)
ACCESS_NAMES = ("ld.shared", "ldmatrix", "st.shared", "stmatrix", "cp.async")
TILED_LOAD, IM2COL_LOAD, TILED_STORE = range(3)  # copies through a tensor map

TO_ZERO, TO_NEAREST_EVEN, UPWARD, DOWNWARD, TO_NEAREST_AWAY = range(5)  # as `llvm.set.rounding` numbers them

# A thread's frame holds these registers in 8 bytes each, then its local memory, and then its other registers.
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%dynamic_smem_size", "%cluster_ctarank", "%clusterid.x"),
    "the first unfinished group of wgmma",
)
TID, NTID, CTAID, NCTAID = 0, 3, 6, 9
LANE_ID, WARP_ID, DYNAMIC_SHARED, RANK, CLUSTER_ID, UNFINISHED = range(12, 18)
LOCAL_START = 8 * len(SPECIAL_REGISTERS)

MAX_THREADS, MAX_COPIES, MAX_PENDING_GROUPS = 1024, 512, 16
MAX_CLUSTER, MAX_CLUSTER_WARPS, MAX_MBARRIERS, NAMED_BARRIERS = 4, 64, 128, 16
MAX_LINES, MAX_TRACED, SECTOR_ROWS = 1 << 20, 1 << 17, 1 << 22

# The rows of the table of vector clocks: see `ordering`. Those of warps come first.
BARRIER_CLOCKS = MAX_CLUSTER_WARPS
CLUSTER_CLOCKS = BARRIER_CLOCKS + MAX_CLUSTER * NAMED_BARRIERS
MBARRIER_CLOCKS = CLUSTER_CLOCKS + 2

FAULTS = (
    "",
    "out of bounds",
    "use after free",
    "access to another GPU's memory",
    "write to constant memory",
    "misaligned access",
    "uninitialised read",
    "shared-memory race (a missing barrier)",
    "cp.async still in flight (a missing wait)",
    "divergent barrier or warp instruction",
    "integer division by zero",
    "trap",
    f"more than {MAX_COPIES} cp.async in flight, which is the emulator's limit",
    "more accesses than the emulator can profile",
    "deadlock",
    "access to global memory before the kernel ahead has ended (a missing griddepcontrol.wait)",
    "bulk copy still in flight (a missing wait at its mbarrier)",
    "write to shared memory that wgmma or a bulk store may still be reading",
    "wgmma or bulk copy after an ordinary write to its shared memory (a missing fence.proxy.async)",
    "use of a register that wgmma still holds (a missing commit or wait)",
    "wgmma on registers that other instructions have used (a missing wgmma.fence)",
    "matrix descriptor that differs between threads, has a base offset or has no swizzle",
    "use of an mbarrier that is not initialised",
    "more arrivals or bytes than the mbarrier's phase expects",
    f"more than {MAX_MBARRIERS} mbarriers in a cluster, which is the emulator's limit",
    "end of a block whose shared memory is still in use (a missing wait or cluster barrier)",
    "copy that does not fit its tensor map",
    "setmaxnreg in the wrong direction",
    "wait that skips a phase of its mbarrier, and so may pass at the end of an earlier one",
)
BOUNDS, FREED, FOREIGN, READ_ONLY, MISALIGNED, UNINITIALISED, RACE, EARLY, DIVERGED = range(1, 10)
ZERO_DIVISOR, TRAP, TOO_MANY_COPIES, TOO_MUCH_TO_PROFILE, DEADLOCK, BEFORE_KERNEL_AHEAD = range(10, 16)
STILL_COPYING, STILL_READING, NO_PROXY_FENCE, STILL_MULTIPLYING, NO_WGMMA_FENCE, BAD_DESCRIPTOR = range(16, 22)
NO_MBARRIER, OVERFULL_PHASE, TOO_MANY_MBARRIERS, LEFT_EARLY, WRONG_MAP, WRONG_DIRECTION, SKIPPED_PHASE = range(22, 29)

# The runtime's functions, which take and return 64-bit integers. A kernel calls all but the first two.
EXPORTS = (
    *("run_grid", "gather", "access", "copy_async", "await_copies", "require", "narrow", "integer_to_float"),
    *("await_kernel_ahead", "fence_proxy", "arrive_in_cluster", "init_mbarrier", "arrive"),
    *("copy_bulk", "copy_tensor", "await_stores"),
)


def _integers(names: str, *shape: int) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(name, "i8", shape) for name in names.split()]


# Dimensions count from the innermost. In im2col mode, the box is channels by pixels.
TENSOR_MAP = np.dtype(
    [
        ("address", "i8"),
        ("strides", "i8", 5),
        ("last", "u4", 5),  # index, as a size may be 2**32
        *[(name, "i4", 2) for name in ("lower", "upper", "steps")],
        ("box", "i4", 5),
        *[(name, "i4") for name in ("rank", "swizzle", "is_im2col", "signature")],
    ]
)
MAP_SIGNATURE = 0x70616D74
LAUNCH = np.dtype(
    _integers(
        "step frame_bytes local_bytes constants constant_bytes arguments argument_bytes static_shared dynamic_shared "
        "grid_x grid_y grid_z block_x block_y block_z cluster block_warps registers starts_early "
        "gpu reverse profiling sample_blocks frames"
    )
)
_THREADS, _SHARED = 32 * MAX_CLUSTER_WARPS, MAX_CLUSTER << BLOCK_BITS
_AGENTS = 4 * MAX_CLUSTER_WARPS + 1 + MAX_MBARRIERS
STATE = np.dtype(
    [
        *LAUNCH.descr,
        # Threads and warps are numbered through the cluster, and `block` is its first.
        *_integers("fault line address block thread warps"),
        ("status", "i8", _THREADS),  # resume point << 8 | why it stopped
        ("mail", "u4", (_THREADS, MAILBOX_WORDS)),
        *_integers("alive ready meeting polling", MAX_CLUSTER_WARPS),  # a bit for each lane
        ("regions", "i8", (REGION_ROWS, 5)),  # number (negated once freed), host address, size, GPU, marks' address
        ("shared", "u1", _SHARED),
        # See `ordering`. The times after the clock are when the cluster began, and when all its threads last met.
        *_integers("clock started synced agents"),
        ("seen", "i8", (MBARRIER_CLOCKS + 2 * MAX_MBARRIERS, _AGENTS)),
        *_integers("last_use last_use_line", MAX_CLUSTER, _AGENTS),
        # See `shared`.
        *_integers("last_write last_read", _SHARED),
        ("read_times", "i8", (32, _SHARED // 4)),
        ("async_readers", "i8", _SHARED // 16),
        ("async_read_times", "i8", (64, _SHARED // 16)),
        # Each thread's ring of cp.async in flight: offset, size, group.
        ("copies", "i4", (_THREADS, MAX_COPIES, 3)),
        *_integers("copies_begun copies_done groups", _THREADS),
        # How many groups of bulk stores and of wgmma have been closed, and when the latest were.
        ("store_groups", "i8", _THREADS),
        ("store_group_times", "i8", (_THREADS, MAX_PENDING_GROUPS)),
        *_integers("product_groups is_fenced warps_met", MAX_CLUSTER_WARPS),  # at a warpgroup's first warp
        ("product_group_times", "i8", (MAX_CLUSTER_WARPS, MAX_PENDING_GROUPS)),
        # See `barriers` and `mbarriers`.
        *_integers("barrier_arrivals barrier_waiters barrier_status", MAX_CLUSTER * NAMED_BARRIERS),
        *_integers("cluster_arrivals held_registers", _THREADS),
        ("free_registers", "i8", MAX_CLUSTER),
        *_integers("cluster_phase mbarriers"),
        *_integers("mbarrier_place mbarrier_stamp phase arrivals missing_arrivals missing_bytes", MAX_MBARRIERS),
        *_integers("ended ended_before copied copied_before", MAX_MBARRIERS),
        # Scratch for the instructions of warps and warpgroups, and for copies.
        ("a", "f4", (16, 16)),
        ("b", "f4", (16, 8)),
        ("d", "f4", (16, 8)),
        ("rows", "u2", (32, 8)),
        ("sides", "f4", (2, 16, 256)),
        ("sums", "f4", (64, 256)),
        ("map", TENSOR_MAP),
        ("corner", "i8", 5),
        # Profiling: see `counters`.
        *_integers("bytes_read sectors_read block_sectors traced round"),
        *_integers("instructions conflicts", len(ACCESS_NAMES)),
        ("sectors", "i8", (SECTOR_ROWS, 3)),  # sector, when its block began, a bit for each byte read
        ("visits", "i8", (MAX_LINES, 4)),  # round, first trace, thread, that thread's latest trace
        ("traces", "i8", (MAX_TRACED, 4)),  # kind, size, lanes, the trace of the line's next execution
        ("trace_offsets", "i4", (MAX_TRACED, 32)),
        ("bank_depths", "i8", 32),
    ]
)
