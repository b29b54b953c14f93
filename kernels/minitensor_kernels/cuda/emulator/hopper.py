"""The instructions that came with Hopper: mbarriers, bulk copies, clusters and wgmma."""

import struct

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.control import PRODUCTS, ballot, post, suspend, words
from minitensor_kernels.cuda.emulator.parser import elements
from minitensor_kernels.cuda.emulator.writer import Rules, UnknownInstructionError, Value, Writer

rules = Rules()

_SHARED = "shared shared::cluster"
_ORDERINGS = "release acquire relaxed cta cluster"
_RANKS = {f"{rank}d": rank for rank in range(1, 6)}
_SHAPES = {f"m64n{columns}k16": columns for columns in range(8, 257, 8)}


def _unsigned(w: Writer, operand: str) -> Value:
    return w.resize(w.get(operand, "u32"), 32, 64)


def _pending_groups(operand: str) -> int:
    if not 0 <= int(operand, 0) < abi.MAX_PENDING_GROUPS:
        raise UnknownInstructionError
    return int(operand, 0)


@rules("griddepcontrol", "wait launch_dependents")
def _follow(w: Writer) -> None:
    """Kernels never overlap here, but one that may start early has to wait before it touches global memory."""
    if w.has("wait"):
        w.runtime("await_kernel_ahead", "%state")


@rules("elect", "sync")
def _elect(w: Writer, d: str, mask: str) -> None:
    leader = w.call("llvm.cttz.i32", "i32", f"i32 {ballot(w, 1, mask)}", "i1 0")
    lane, is_leader = d.split("|")
    w.put(lane, leader, "u32")
    w.put(is_leader, w.op("icmp eq", 32, leader, w.get("%laneid", "u32")), "pred")


@rules("setmaxnreg", "inc dec sync aligned")
def _set_registers(w: Writer, count: str) -> None:
    suspend(w, abi.GAIN_REGISTERS if w.has("inc") else abi.SHED_REGISTERS, [int(count, 0)])


@rules("fence.proxy.async", _SHARED)
def _fence_proxy(w: Writer) -> None:
    w.runtime("fence_proxy", "%state")


@rules("barrier.cluster", f"arrive wait aligned {_ORDERINGS}")
def _cluster_barrier(w: Writer) -> None:
    if w.has("arrive"):
        w.runtime("arrive_in_cluster", "%state")
    else:
        suspend(w, abi.AWAIT_CLUSTER)


@rules("mapa", "shared::cluster")
def _map_address(w: Writer, d: str, a: str, rank: str) -> None:
    offset = w.op("and", 64, _unsigned(w, a), (1 << abi.RANK_SHIFT) - 1)
    w.put(d, w.op("or", 64, offset, w.op("shl", 64, _unsigned(w, rank), abi.RANK_SHIFT)), "u64")


@rules("mbarrier", f"init inval arrive expect_tx try_wait parity {_SHARED} {_ORDERINGS}")
def _mbarrier(w: Writer, *operands: str) -> None:
    """A wait does not return until it succeeds, so a loop with a bound on its tries ends in a deadlock too."""
    if w.has("init") or w.has("inval"):
        target, arrivals = operands if w.has("init") else (*operands, "0")
        w.checked("init_mbarrier", w.address(target), _unsigned(w, arrivals))
    elif w.has("try_wait") and w.has("parity"):
        d, target, parity, *_ = operands
        suspend(w, abi.AWAIT_PHASE, [w.resize(w.address(target), 64, 32), w.get(parity, "u32")])
        w.put(d, 1, "pred")
    elif w.has("arrive"):  # the state that it returns is of use only to a wait without a parity
        _, target, *given = operands
        count = _unsigned(w, given[0]) if given else 1
        w.checked("arrive", w.address(target), *((1, count) if w.has("expect_tx") else (count, 0)))
    elif w.has("expect_tx"):
        w.checked("arrive", w.address(operands[0]), 0, _unsigned(w, operands[1]))
    else:
        raise UnknownInstructionError


@rules("cp.async.mbarrier", "arrive noinc shared")
def _arrive_after_copies(w: Writer, target: str) -> None:
    w.runtime("await_copies", "%state", 1, 0)
    w.checked("arrive", w.address(target), int(w.has("noinc")), 0)


def _receivers(w: Writer, shared: Value, mask: str | None = None) -> Value:
    """A bit for each block that a copy goes to."""
    if mask is not None:
        blocks = w.resize(w.get(mask, "u16"), 16, 64)
        w.checked("require", blocks, abi.BOUNDS)
        return blocks
    return w.op("shl", 64, 1, w.op("and", 64, w.op("lshr", 64, shared, abi.RANK_SHIFT), 31))


def _copy_tensor(
    w: Writer, mode: int, shared: Value, box: str, tap: list[str], mbarrier: Value, receivers: Value
) -> None:
    tensor_map, _, corner = box.strip("[]").partition(",")
    rank, coordinates = _RANKS[next(filter(w.has, _RANKS))], [w.get(each, "u32") for each in elements(corner)]
    if len(coordinates) != rank or (mode == abi.IM2COL_LOAD and (rank, len(tap)) != (4, 2)):
        raise UnknownInstructionError
    post(w, [*coordinates, *[0] * (5 - rank), *(w.resize(w.get(each, "u16"), 16, 32) for each in tap)])
    w.checked("copy_tensor", shared, w.address(tensor_map, "global"), rank, mode, mbarrier, receivers)


@rules(
    "cp.async.bulk",
    f"tensor tile im2col {' '.join(_RANKS)} {_SHARED} global mbarrier::complete_tx::bytes multicast::cluster "
    "L2::cache_hint prefetch L2 bulk_group commit_group wait_group read",
)
def _copy_bulk(w: Writer, *operands: str) -> None:
    if w.has("prefetch"):
        return
    operands = operands[:-1] if w.has("L2::cache_hint") else operands
    if not w.has("global"):
        w.runtime("await_stores", "%state", -1 if w.has("commit_group") else _pending_groups(*operands))
    elif w.has("bulk_group"):
        box, source = operands
        shared = w.address(source, "shared")
        _copy_tensor(w, abi.TILED_STORE, shared, box, [], 0, _receivers(w, shared))
    elif w.has("tensor"):
        target, box, mbarrier, *rest = operands
        shared, tap = w.address(target, "shared"), elements(rest.pop(0)) if w.has("im2col") else []
        mode = abi.IM2COL_LOAD if tap else abi.TILED_LOAD
        _copy_tensor(w, mode, shared, box, tap, w.address(mbarrier, "shared"), _receivers(w, shared, *rest))
    else:
        target, source, size, mbarrier, *rest = operands
        shared = w.address(target, "shared")
        counted_at, receivers = w.address(mbarrier, "shared"), _receivers(w, shared, *rest)
        w.checked("copy_bulk", shared, w.address(source, "global"), _unsigned(w, size), counted_at, receivers)


def _start_product(w: Writer, d: str, a: str, b: str, accumulates: str, *options: str) -> None:
    """The runtime reaches the registers through a table of their offsets, which keeps the code short."""
    sums, left = elements(d), elements(a) if a.startswith("{") else []
    scales, transposed = options[:2], ["0"] * bool(left) + list(options[2:])
    columns = _SHAPES[w.instruction.modifiers[-1]]
    if scales != ("1", "1") or len(transposed) != 2 or 2 * len(sums) != columns or len(left) not in (0, 4):
        raise UnknownInstructionError
    kind = PRODUCTS[" ".join(["m16n8k16", *w.instruction.types, "f32"])]
    constants = [columns, kind, *map(int, transposed), bool(left), *(w.slot(w.register(x)) for x in sums + left)]
    start = w.module.add_constants(struct.pack(f"{len(constants)}I", *constants))
    descriptors = *((0, 0) if left else words(w, w.get(a, "b64"))), *words(w, w.get(b, "b64"))
    suspend(w, abi.WGMMA, [*descriptors, w.resize(w.get(accumulates, "pred"), 1, 32), start])


@rules("wgmma", f"mma_async fence commit_group wait_group sync aligned {' '.join(_SHAPES)}")
def _warpgroup_instruction(w: Writer, *operands: str) -> None:
    if w.has("mma_async"):
        _start_product(w, *operands)
    elif w.has("wait_group"):
        suspend(w, abi.WGMMA_WAIT, [_pending_groups(*operands)])
    else:
        suspend(w, abi.WGMMA_FENCE if w.has("fence") else abi.WGMMA_COMMIT)
