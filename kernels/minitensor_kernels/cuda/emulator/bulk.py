"""Copies by the tensor memory accelerator. Each is made at once, and `ordering` keeps it from being used too soon."""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.checks import SHARED_START, locate
from minitensor_kernels.cuda.emulator.mbarriers import agent_of, count_at, find_mbarrier
from minitensor_kernels.cuda.emulator.native import State, address_of, bytes_at, longs_at, native
from minitensor_kernels.cuda.emulator.ordering import AGENT, STORES, fail, note_use
from minitensor_kernels.cuda.emulator.shared import check_async_read, check_write, place_of

_MAP_START, _MAP_BYTES = abi.STATE.fields["map"][1], abi.TENSOR_MAP.itemsize  # type: ignore[index]
_OFFSET = (1 << abi.RANK_SHIFT) - 1
_SIGN = 1 << 31
_TAP = abi.OPERANDS + 5  # in the mailbox, after the corner


@native
def swizzled(offset: int, span: int) -> int:
    """Where a chunk lies, when those of each `span` bytes are permuted by the number of their line of 128."""
    return offset ^ (offset >> 3 & span - 16)


@native
def _move_chunk(s: State, line: int, place: int, address: int, valid: int, stores: bool) -> int:
    """Between 16 bytes of shared memory and the `valid` ones of global memory. A load fills up with zeros."""
    near = address_of(s) + SHARED_START + place
    fault = check_async_read(s, place, 4 * (s.thread >> 5) + STORES, 1) if stores else 0
    if fault:
        return fail(s, fault, line, 0)
    far = locate(s, line, address, valid, 16, abi.STORE if stores else abi.LOAD) if valid else near
    if not far:
        return 0
    target, source = (far, near) if stores else (near, far)
    if valid == 16:
        longs_at(target)[0], longs_at(target)[1] = longs_at(source)[0], longs_at(source)[1]
    else:
        for i in range(valid if stores else 16):
            bytes_at(target)[i] = bytes_at(source)[i] if i < valid else 0
    return 1


@native
def _deliver(s: State, line: int, target: int, size: int, mbarrier: int, blocks: int, first: int) -> int:
    """Account for the bytes that a load put at the place `first`, and repeat them in the other blocks of a mask."""
    if blocks >> s.cluster:
        return fail(s, abi.BOUNDS, line, target)
    for rank in range(s.cluster):
        if blocks >> rank & 1:
            there = abi.SHARED << abi.REGION_BITS | rank << abi.RANK_SHIFT
            number = find_mbarrier(s, line, there | mbarrier & _OFFSET)
            if number < 0:
                return 0
            place = rank << abi.BLOCK_BITS | target & _OFFSET
            fault = check_write(s, place, size, abi.BULK_STORE, AGENT + agent_of(s, number))
            if fault:
                return fail(s, fault, line, there | target & _OFFSET)
            if not count_at(s, line, number, 0, -size):
                return 0
            for i in range(size if place != first else 0):
                s.shared[place + i] = s.shared[first + i]
    return 1


@native
def _next_pixel(s: State) -> None:
    """im2col walks along the width, down the height and through the images, within the map's corners."""
    for side in range(2):
        s.corner[1 + side] += s.map.steps[side]
        if s.corner[1 + side] <= s.map.last[1 + side] + s.map.upper[side]:
            return
        s.corner[1 + side] = s.map.lower[side]
    s.corner[3] += 1


@native
def _move_box(s: State, line: int, place: int, rows: int, mode: int) -> int:
    item = s.map.strides[0]
    width, start, end = s.map.box[0] * item, s.corner[0] * item, (s.map.last[0] + 1) * item
    for row in range(rows):
        address, is_inside, rest = s.map.address, True, row
        for axis in range(1, s.map.rank):
            if mode == abi.IM2COL_LOAD:
                index = s.corner[axis] + (s.mail[s.thread, _TAP + axis - 1] if axis < 3 else 0)
            else:
                index, rest = s.corner[axis] + rest % s.map.box[axis], rest // s.map.box[axis]
            address += index * s.map.strides[axis]
            is_inside &= 0 <= index <= s.map.last[axis]
        for chunk in range(width >> 4):
            at, near = start + 16 * chunk, swizzled(place + row * width + 16 * chunk, s.map.swizzle)
            valid = max(0, min(16, end - at)) if is_inside and at >= 0 else 0
            if not _move_chunk(s, line, near, address + at, valid, mode == abi.TILED_STORE):
                return 0
        if mode == abi.IM2COL_LOAD:
            _next_pixel(s)
    return 1


@native
def _fits_map(s: State, rank: int, mode: int) -> bool:
    fits = s.map.signature == abi.MAP_SIGNATURE and s.map.rank == rank and s.map.is_im2col == (mode == abi.IM2COL_LOAD)
    for axis in range(rank if mode == abi.TILED_STORE else 0):
        fits &= s.corner[axis] >= 0
    for side in range(2 if mode == abi.IM2COL_LOAD else 0):
        fits &= s.map.lower[side] <= s.corner[1 + side] <= s.map.last[1 + side] + s.map.upper[side]
        fits &= s.mail[s.thread, _TAP + side] < 256
    return fits


@native
def _first_target(s: State, line: int, shared: int, size: int, alignment: int, blocks: int) -> int:
    """The place of a copy in the first block of the mask, or -1 after a fault."""
    rank = 0
    while not blocks >> rank & 1:
        rank += 1
    place = place_of(s, abi.SHARED << abi.REGION_BITS | rank << abi.RANK_SHIFT | shared & _OFFSET, size)
    if place < 0 or place & alignment - 1 or size & 15:
        return fail(s, abi.BOUNDS if place < 0 else abi.MISALIGNED, line, shared) - 1
    return place


@native
def copy_tensor(s: State, line: int, shared: int, tensor_map: int, rank: int, mode: int, mbarrier: int, to: int) -> int:
    """The corner and the tap are in the thread's mailbox. `to` is a mask of blocks."""
    host = locate(s, line, tensor_map, _MAP_BYTES, 64, abi.LOAD)
    if not host:
        return 0
    for i in range(_MAP_BYTES >> 3):
        longs_at(address_of(s) + _MAP_START)[i] = longs_at(host)[i]
    for axis in range(rank):
        s.corner[axis] = (s.mail[s.thread, abi.OPERANDS + axis] ^ _SIGN) - _SIGN
    if not _fits_map(s, rank, mode):
        return fail(s, abi.WRONG_MAP, line, 0)
    if s.corner[0] * s.map.strides[0] & 15:
        return fail(s, abi.MISALIGNED, line, 0)
    rows = s.map.box[1] * s.map.box[2] * s.map.box[3] * s.map.box[4]
    size = rows * s.map.box[0] * s.map.strides[0]
    place = _first_target(s, line, shared, size, 128, to)
    if place < 0 or not _move_box(s, line, place, rows, mode):
        return 0
    if mode != abi.TILED_STORE:
        return _deliver(s, line, shared, size, mbarrier, to, place)
    note_use(s, line, place >> abi.BLOCK_BITS, 4 * (s.thread >> 5) + STORES)
    return 1


@native
def copy_bulk(s: State, line: int, shared: int, source: int, size: int, mbarrier: int, to: int) -> int:
    place = _first_target(s, line, shared, size, 16, to)
    if place < 0:
        return 0
    for chunk in range(size >> 4):
        if not _move_chunk(s, line, place + 16 * chunk, source + 16 * chunk, 16, False):
            return 0
    return _deliver(s, line, shared, size, mbarrier, to, place)


@native
def await_stores(s: State, pending: int) -> int:
    """Finish all but that many of the thread's latest groups of bulk stores. A negative number closes a group."""
    thread, warp = s.thread, s.thread >> 5
    if pending < 0:
        s.clock += 1
        s.store_groups[thread] += 1
        s.store_group_times[thread, s.store_groups[thread] & abi.MAX_PENDING_GROUPS - 1] = s.clock
    else:
        time = s.store_group_times[thread, s.store_groups[thread] - pending & abi.MAX_PENDING_GROUPS - 1]
        s.seen[warp, 4 * warp + STORES] = max(s.seen[warp, 4 * warp + STORES], time)
    return 1
