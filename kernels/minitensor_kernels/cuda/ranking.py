"""Sorts and selections.

Rows that fit in a tile of shared memory take a sorting network there. For the leading few of longer rows, each tile
sends its best to the next round. All others take a radix sort, a byte at a time from the least significant.
"""

from typing import Any

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import Divisor
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, select
from minitensor_kernels.expression import Buffer
from minitensor_kernels.ordering import Ranking, key_dtype, sort_key

_TILE = 2048
_NOWHERE = 2**31 - 1  # the index of padding, which ranks after everything
_BUCKETS = 256
_LEAST_CHUNK, _MOST_CHUNK, _BUSY_WARPS = 512, 4096, 4096  # a warp deals a chunk, and has a counter for each bucket


def add_rank(plan: GridPlan, job: Ranking) -> None:
    length, last = job.x.shape[1], job.first + job.indices.shape[1]
    if length > _NOWHERE:
        raise RuntimeError(f"on CUDA, this op cannot take a dimension of {length} elements; the limit is 2**31 - 1")
    named = {"x": job.x.address, "rows": job.x.shape[0], "length": length, "largest": int(job.largest)}
    named |= {"first": job.first, "last": last, "indices": job.indices.address, "values": _address(job.values)}
    if length <= _TILE or 4 * last <= _TILE:
        _add_rounds(plan, job.x, last, named)
    else:
        _add_passes(plan, job.x, named)


def _address(buffer: Buffer | None) -> Any:
    return buffer.address if buffer else 0


def _key_of(thread: Thread, a: Any, dtype: str, row: Value, index: Value) -> Value:
    return sort_key(thread.load(a.x + (row * a.length + index.to("int64")) * ITEMSIZE[dtype], dtype), a.largest)


def _write_result(thread: Thread, a: Any, dtype: str, row: Value, rank: Value, index: Value) -> None:
    with thread.when((rank >= a.first) & (rank < a.last)):
        place, size = row * (a.last - a.first) + rank - a.first, ITEMSIZE[dtype]
        thread.store(a.indices + place * 8, index.to("int64"))
        with thread.when(a.values != 0):
            thread.store(a.values + place * size, thread.load(a.x + (row * a.length + index.to("int64")) * size, dtype))


def _add_rounds(plan: GridPlan, x: Buffer, last: int, named: dict[str, Any]) -> None:
    (rows, count), entrants = x.shape, None
    while True:
        pieces, size_bits = layout.ceil_div(count, _TILE), (min(count, _TILE) - 1).bit_length()
        together = min(_TILE >> size_bits, rows)  # short rows share a tile
        winners = plan.temporary("int32", [rows, pieces * last]) if pieces > 1 else None
        own = {"count": count, "pieces": Divisor(pieces), "size_bits": size_bits, "together": together}
        own |= {"entrants": _address(entrants), "winners": _address(winners)}
        plan.add_grid(
            Kernel("cuda.ranking", "build_network", (x.dtype,)),
            layout.ceil_div(rows, together) * pieces,
            named | own,
            shared_bytes=_TILE * (4 + ITEMSIZE[key_dtype(x.dtype)]),
        )
        if not winners:
            return
        count, entrants = pieces * last, winners


def build_network(thread: Thread, a: Any, dtype: str) -> None:
    """Batcher's bitonic sort of each piece of `entrants`, which are indices, or of x itself if there are none."""
    kind, size_bits = key_dtype(dtype), a.size_bits.to("int32")
    indices, size = thread.shared_memory(), thread.value(1, "int32") << size_bits
    keys, slots = indices + 4 * _TILE, a.together.to("int32") << size_bits
    tile, piece = (part.to("int64") for part in a.pieces.split(thread.block))

    def row_and_place(slot: Value) -> tuple[Value, Value]:
        return tile * a.together + (slot >> size_bits).to("int64"), (slot & size - 1).to("int64")

    def read(slot: Value) -> tuple[Value, Value]:
        return thread.load(keys + slot * ITEMSIZE[kind], kind), thread.load(indices + slot * 4, "int32")

    def write(slot: Value, key: Value, index: Value) -> None:
        thread.store(keys + slot * ITEMSIZE[kind], key)
        thread.store(indices + slot * 4, index)

    with thread.loop(thread.index, slots, THREADS) as slot:
        row, place = row_and_place(slot)
        place, key, index = piece * _TILE + place, thread.variable(-1, kind), thread.variable(_NOWHERE, "int32")
        with thread.when((row < a.rows) & (place < a.count)):
            index.value = place.to("int32")
            with thread.when(a.entrants != 0):
                index.value = thread.load(a.entrants + (row * a.count + place) * 4, "int32")
        with thread.when(index.value != _NOWHERE):
            key.value = _key_of(thread, a, dtype, row, index.value)
        write(slot, key.value, index.value)
    thread.barrier()

    with thread.loop(0, size_bits) as level, thread.loop(0, level + 1) as turn:
        # Each element first meets its mirror image in a run of twice the length, and then ever nearer neighbours.
        gap = thread.value(1, "int32") << level - turn
        with thread.loop(thread.index, slots >> 1, THREADS) as pair:
            low = pair + (pair & -gap)
            high = low ^ select(turn == 0, 2 * gap - 1, gap)
            (low_key, low_index), (high_key, high_index) = read(low), read(high)
            with thread.when((low_key > high_key) | ((low_key == high_key) & (low_index > high_index))):
                write(low, high_key, high_index)
                write(high, low_key, low_index)
        thread.barrier()

    with thread.loop(thread.index, slots, THREADS) as slot:
        (row, rank), origin = row_and_place(slot), read(slot)[1]
        with thread.when((row < a.rows) & (rank < a.last)), thread.either(a.winners != 0) as (goes_on, ends):
            with goes_on:
                thread.store(a.winners + ((row * a.pieces.size.to("int64") + piece) * a.last + rank) * 4, origin)
            with ends:
                _write_result(thread, a, dtype, row, rank, origin)


def _add_passes(plan: GridPlan, x: Buffer, named: dict[str, Any]) -> None:
    rows, length = x.shape
    chunk = layout.round_up(min(max(x.numel // _BUSY_WARPS, _LEAST_CHUNK), _MOST_CHUNK), WARP)
    chunks, passes = layout.ceil_div(length, chunk), x.itemsize
    counts = plan.temporary("int32", [rows, _BUCKETS * chunks])
    copies = [
        [plan.temporary(kind, x.shape).address for kind in (key_dtype(x.dtype), "int32")]
        for _ in range(min(passes - 1, 2))
    ]
    for number in range(passes):
        own = {"chunk": chunk, "chunks": Divisor(chunks), "shift": 8 * number, "counts": counts.address}
        own["source"] = copies[(number - 1) % 2] if number else [0, 0]
        own["target"] = copies[number % 2] if number < passes - 1 else [0, 0]
        for deals in (False, True):
            kernel = Kernel("cuda.ranking", "build_pass", (x.dtype, deals))
            blocks = layout.ceil_div(rows * chunks * WARP, THREADS)
            plan.add_grid(kernel, blocks, named | own, shared_bytes=THREADS // WARP * _BUCKETS * 4)
            if not deals:
                plan.running_sums(counts, counts, 1)


def build_pass(thread: Thread, a: Any, dtype: str, deals: bool) -> None:
    """Count a chunk's digits, or with the running sums of those counts, move its keys and indices to their places."""
    kind, chunks, lane = key_dtype(dtype), a.chunks.size.to("int64"), thread.lane.to("int64")
    row, chunk = (part.to("int64") for part in a.chunks.split(thread.block * (THREADS // WARP) + thread.warp))
    counters = thread.shared_memory() + thread.warp * (_BUCKETS * 4)
    with thread.when(row < a.rows):
        counts, buckets = a.counts + row * chunks * (_BUCKETS * 4), [lane + at for at in range(0, _BUCKETS, WARP)]
        for bucket in buckets:
            entry, start = bucket * chunks + chunk, thread.value(0, "int32")
            if deals:
                start = select(entry > 0, thread.load(counts + emit.greatest(entry - 1, 0) * 4, "int32"), 0)
            thread.store(counters + bucket.to("int32") * 4, start)
        thread.warp_barrier()
        with thread.loop(chunk * a.chunk, emit.least((chunk + 1) * a.chunk, a.length), WARP) as done:
            is_inside, place = done + lane < a.length, emit.least(done + lane, a.length - 1)
            key, index = thread.variable(0, kind), thread.variable(place.to("int32"))
            with thread.either(a.source[0] == 0) as (at_first, later):
                with at_first:
                    key.value = _key_of(thread, a, dtype, row, place)
                with later:
                    key.value = thread.load(a.source[0] + (row * a.length + place) * ITEMSIZE[kind], kind)
                    index.value = thread.load(a.source[1] + (row * a.length + place) * 4, "int32")
            digit, alike = (key.value >> a.shift.to(kind)).to("int32") & _BUCKETS - 1, thread.ballot(is_inside)
            for bit in range(8):
                is_set = (digit & 1 << bit) != 0
                alike &= thread.ballot(is_set) ^ select(is_set, thread.value(0, "int32"), -1)
            ahead, start = thread.count_before(alike), thread.load(counters + digit * 4, "int32")
            thread.warp_barrier()
            with thread.when(is_inside & (ahead == 0)):
                thread.store(counters + digit * 4, start + thread.count_ones(alike))
            thread.warp_barrier()
            if deals:
                rank = (start + ahead).to("int64")
                with thread.when(is_inside), thread.either(a.target[0] == 0) as (at_last, sooner):
                    with at_last:
                        _write_result(thread, a, dtype, row, rank, index.value)
                    with sooner:
                        thread.store(a.target[0] + (row * a.length + rank) * ITEMSIZE[kind], key.value)
                        thread.store(a.target[1] + (row * a.length + rank) * 4, index.value)
        for bucket in buckets if not deals else ():
            thread.store(
                counts + (bucket * chunks + chunk) * 4, thread.load(counters + bucket.to("int32") * 4, "int32")
            )
