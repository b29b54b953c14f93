"""The one kernel under every matrix product and convolution: an implicit GEMM through a pipeline of shared memory.

Each turn of the main loop starts loading one stage of the pipeline (`panels`) and multiplies another (`engines`).
Then the sums leave through the same shared memory (`results`).
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from minitensor_kernels import emit
from minitensor_kernels.cuda.engines import ENGINES
from minitensor_kernels.cuda.panels import Panel
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, AMPERE, Thread
from minitensor_kernels.cuda.results import Band, Results
from minitensor_kernels.cuda.tiles import Tile
from minitensor_kernels.emit import Value


def _stages(tile: Tile, architecture: int) -> int:
    """Without cp.async, a turn is loaded through registers, so only one can be under way."""
    return tile.stages if architecture >= AMPERE else 2


def shared_bytes(tile: Tile, band: Band, architecture: int) -> int:
    return max(_stages(tile, architecture) * tile.stage_bytes, band.size)


def build(
    thread: Thread,
    a: Any,
    tile_fields: Sequence[Any],
    dtype: str,
    deep_chunks: tuple[bool, bool],
    out_dtype: str,
    lanes: int,
    relu: bool,
) -> None:
    """`deep_chunks` says of each operand whether the depth runs along its chunks. A store takes `lanes` results."""
    tile, is_async = Tile(*tile_fields), thread.architecture >= AMPERE
    rest, tile_column = a.tiles[1].split(thread.block)
    rest, tile_row = a.tiles[0].split(rest)
    split, batch = a.batches.split(rest)
    corner = tile_row * tile.rows, tile_column * tile.columns
    first_turn = split * a.split_turns.to("int32")
    last_turn = emit.least(first_turn + a.split_turns.to("int32"), a.turns.to("int32"))

    left = Panel(thread, tile, dtype, deep_chunks[0], tile.rows, 0)
    right = Panel(thread, tile, dtype, deep_chunks[1], tile.columns, tile.rows * tile.turn_chunks * ACCESS_BYTES)
    left.aim(a.left, batch, corner[0], last_turn)
    right.aim(a.right, batch, corner[1], last_turn)
    engine = ENGINES[tile.engine](thread, tile, dtype, left, right)

    def fetch(stage: Value, turn: Value) -> list[tuple[Value, Value]]:
        # A turn past the last is zeros. A branch round it would keep mma's instructions from mingling with these.
        with thread.when(turn < last_turn) if tile.engine == "wgmma" else nullcontext():
            stores = left.fetch(stage, turn) + right.fetch(stage, turn)
        if is_async:
            thread.commit_copies()
        return stores

    shared, ahead = thread.shared_memory(), _stages(tile, thread.architecture) - 1
    for stage in range(ahead):
        for slot, chunk in fetch(shared + stage * tile.stage_bytes, first_turn + stage):
            thread.store(slot, chunk)
    last_stage = shared + ahead * tile.stage_bytes
    reading, writing = thread.variable(shared), thread.variable(last_stage)
    with thread.loop(first_turn, last_turn) as turn:
        if is_async:
            thread.wait_for_copies(ahead - 1)
        if tile.engine == "wgmma":
            thread.publish_to_tensor_cores()
        thread.barrier()  # this turn's stage is whole, and everyone has finished with the one before
        with engine.multiplying(reading.value):
            stores = fetch(writing.value, turn + ahead)
        for slot, chunk in stores:
            thread.store(slot, chunk)
        writing.value = reading.value
        reading.value = emit.select(reading.value == last_stage, shared, reading.value + tile.stage_bytes)
    if is_async:
        thread.wait_for_copies(0)

    band = Band.of(tile, dtype, deep_chunks, out_dtype, lanes, hasattr(a, "moments"))
    Results(thread, a, tile, band, (split, batch), corner, relu).write(engine, dtype)
