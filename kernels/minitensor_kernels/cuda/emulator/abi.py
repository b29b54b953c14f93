"""The numbers and layouts that the host side, the runtime and translated kernels agree on."""

import numpy as np

# An address is `region << REGION_BITS | offset`, and each allocation is a region, so no overrun reaches another.
REGION_BITS = 39  # enough to reserve the whole of any card
OFFSET_MASK = (1 << REGION_BITS) - 1
SHARED, LOCAL, CONSTANT = 1, 2, 3
# A region sits in row `region % REGION_ROWS` of a table. Rows are reused long before numbers are.
REGION_ROWS = 1 << 20
REGIONS = range(REGION_ROWS, 1 << 63 - REGION_BITS)  # above every host address

# Why a thread stopped. Those after BARRIER wait for the other lanes of the warp.
EXIT, FAULT, BARRIER, SYNCWARP, SHUFFLE, VOTE, LDMATRIX, LDMATRIX_TRANSPOSED, MMA_F16, MMA_BF16, MMA_TF32 = range(11)
# A stopped thread's mailbox, in 32-bit words.
MASK, LINE, OPERANDS, RESULTS, MAILBOX_WORDS = 0, 1, 2, 12, 16
UP, DOWN, BUTTERFLY, INDEX = range(4)

# Kinds of access. Those from STORE on write.
LOAD, MATRIX_LOAD, STORE, ASYNC_STORE, ATOMIC = range(5)
ACCESS_NAMES = ("ld.shared", "ldmatrix", "st.shared", "cp.async")

TO_ZERO, TO_NEAREST_EVEN, UPWARD, DOWNWARD, TO_NEAREST_AWAY = range(5)  # as `llvm.set.rounding` numbers them

# A thread's frame holds these registers in 8 bytes each, then its local memory, and then its other registers.
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%dynamic_smem_size"),
)
TID, NTID, CTAID, NCTAID, LANE_ID, WARP_ID, DYNAMIC_SHARED = 0, 3, 6, 9, 12, 13, 14
LOCAL_START = 8 * len(SPECIAL_REGISTERS)

MAX_THREADS, MAX_SHARED, MAX_COPIES = 1024, 227 << 10, 512
MAX_LINES, MAX_TRACED, SECTOR_ROWS = 1 << 20, 1 << 17, 1 << 22

FAULTS = (
    "",
    "out of bounds",
    "use after free",
    "access to another card's memory",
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
)
BOUNDS, FREED, FOREIGN, READ_ONLY, MISALIGNED, UNINITIALISED, RACE, EARLY, DIVERGED = range(1, 10)
ZERO_DIVISOR, TRAP, TOO_MANY_COPIES, TOO_MUCH_TO_PROFILE = range(10, 14)

# The runtime's functions, which take and return 64-bit integers. A kernel calls all but the first two.
EXPORTS = ("run_grid", "gather", "access", "copy_async", "await_copies", "require", "narrow", "integer_to_float")


def _integers(names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in names.split()]


LAUNCH = np.dtype(
    _integers(
        "step frame_bytes local_bytes constants constant_bytes static_shared dynamic_shared "
        "grid_x grid_y grid_z block_x block_y block_z card reverse profiling sample_blocks frames"
    )
)
STATE = np.dtype(
    [
        *LAUNCH.descr,
        *_integers("fault line address block thread"),
        # Time moves at each barrier. The others are when the block began, and when all its threads last met.
        *_integers("clock started synced"),
        ("warp_synced", "i8", 32),
        ("status", "i8", MAX_THREADS),  # resume point << 8 | why it stopped
        ("mail", "u4", (MAX_THREADS, MAILBOX_WORDS)),
        ("regions", "i8", (REGION_ROWS, 5)),  # number (negated once freed), host address, size, card, marks' address
        ("shared", "u1", MAX_SHARED),
        ("last_write", "i8", MAX_SHARED),
        ("last_read", "i8", MAX_SHARED),
        # Each thread's ring of cp.async in flight: offset, size, group.
        ("copies", "i4", (MAX_THREADS, MAX_COPIES, 3)),
        *[(name, "i8", MAX_THREADS) for name in ("copies_begun", "copies_done", "groups")],
        # Scratch for warp-wide instructions.
        ("a", "f4", (16, 16)),
        ("b", "f4", (16, 8)),
        ("d", "f4", (16, 8)),
        ("rows", "u2", (32, 8)),
        # Profiling: see `counters`.
        *_integers("bytes_read sectors_read block_sectors traced round"),
        ("instructions", "i8", len(ACCESS_NAMES)),
        ("conflicts", "i8", len(ACCESS_NAMES)),
        ("sectors", "i8", (SECTOR_ROWS, 3)),  # sector, when its block began, a bit for each byte read
        ("visits", "i8", (MAX_LINES, 4)),  # round, first trace, thread, that thread's latest trace
        ("traces", "i8", (MAX_TRACED, 4)),  # kind, size, lanes, the trace of the line's next execution
        ("trace_offsets", "i4", (MAX_TRACED, 32)),
        ("bank_depths", "i8", 32),
    ]
)
