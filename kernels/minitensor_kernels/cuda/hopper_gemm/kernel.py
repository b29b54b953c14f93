"""One block stays on each multiprocessor and takes tiles in a fixed order. Its warps have three roles.

The *producer*, one thread, fills a ring of stages by TMA. Two *consumer* warpgroups multiply them, one group of wgmma
ahead, and leave each rounded tile in shared memory. The warps of the *epilogue* take it from there, while the consumers
are already on the next. So an epilogue costs no time unless it outlasts the multiplying.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from minitensor_kernels import emit
from minitensor_kernels.cuda import hopper
from minitensor_kernels.cuda.hopper import LINE_BYTES, STRIP, WARPGROUP, Ring
from minitensor_kernels.cuda.hopper_gemm.operands import Loader
from minitensor_kernels.cuda.hopper_gemm.tiles import CONSUMERS, GROUP_ROWS, Block, Tile
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP, Thread
from minitensor_kernels.cuda.tile_epilogue import Recipe, TileEpilogue
from minitensor_kernels.emit import Value, Variable

_STEP = 16  # the depth of one wgmma
_CONSUMER_WARPS = CONSUMERS * WARPGROUP // WARP


class _Task(NamedTuple):
    split: Value
    batch: Value
    tile_row: Value
    top: Value
    left: Value
    first_turn: Value
    last_turn: Value


class _Kernel:
    def __init__(self, thread: Thread, a: Any, block: Block, dtype: str, transposed: tuple[bool, bool]) -> None:
        self._thread, self._a, self._block, self._tile = thread, a, block, block.tile
        self._dtype, self._transposed, self._shared = dtype, transposed, thread.shared_memory()

    def _stages(self) -> Ring:
        return Ring(self._thread, self._shared + self._block.barriers_start, self._block.stages, self._a.fault_record)

    def _results(self) -> Ring:
        address = self._shared + self._block.barriers_start + Ring.size(self._block.stages)
        return Ring(self._thread, address, 1, self._a.fault_record)

    def _start_of(self, stage: Value) -> Value:
        return self._shared + self._block.stages_start + stage * self._tile.stage_bytes

    def set_up(self) -> None:
        thread, cluster = self._thread, self._tile.cluster
        with thread.when(thread.index == 0):
            self._stages().initialise(1, _CONSUMER_WARPS * cluster)
            if self._block.has_epilogue:
                self._results().initialise(_CONSUMER_WARPS, self._block.epilogue_warps)
            hopper.publish_mbarriers(thread)
            for side in (self._a.left, self._a.right):
                hopper.prefetch_tensor_map(thread, side.map)
        if cluster > 1:
            hopper.cluster_barrier(thread)
        else:
            thread.barrier()
        thread.wait_for_kernel_ahead()

    @contextmanager
    def _each_task(self) -> Iterator[_Task]:
        """Down a band of rows and then across, so that the blocks at work read much the same from the cache."""
        thread, a, tile = self._thread, self._a, self._tile
        with thread.loop(thread.block, a.tasks.to("int32"), a.blocks.to("int32")) as index:
            rest, row_in_band = a.band.split(index)
            rest, tile_column = a.columns.split(rest)
            rest, band = a.bands.split(rest)
            split, batch = a.batches.split(rest)
            tile_row, first_turn = band * a.band.size + row_in_band, split * a.split_turns.to("int32")
            last_turn = emit.least(first_turn + a.split_turns.to("int32"), a.turns.to("int32"))
            yield _Task(split, batch, tile_row, tile_row * tile.rows, tile_column * tile.columns, first_turn, last_turn)

    def _arrive_for_warp(self, barrier: hopper.Mbarrier) -> None:
        hopper.converge(self._thread)
        with self._thread.when(self._thread.lane == 0):
            barrier.arrive()

    def produce(self) -> None:
        thread, tile, stages = self._thread, self._tile, self._stages()
        left = Loader(thread, self._a.left, self._transposed[0], tile.rows)
        right = Loader(thread, self._a.right, self._transposed[1], tile.columns, tile.cluster)
        with self._each_task() as task, thread.loop(task.first_turn, task.last_turn) as turn:
            stages.wait_until_empty()
            full, stage = stages.full(stages.stage), self._start_of(stages.stage)
            full.arrive_expecting(tile.stage_bytes)
            left.load(stage, task.batch, task.top, turn, full)
            right.load(stage + tile.rows * LINE_BYTES, task.batch, task.left, turn, full)
            stages.advance()
        if tile.cluster > 1:  # the block must outlast the other's arrivals at its barriers
            with thread.loop(0, self._block.stages):
                stages.wait_until_empty()
                stages.advance()

    def consume(self, group: Value) -> None:
        thread, tile, (height, width) = self._thread, self._tile, self._tile.share
        top, left = (group * 0, group * width) if width < tile.columns else (group * height, group * 0)
        stages, results = self._stages(), self._results()
        sums = [[thread.variable(0, "float32") for _ in range(width // 2)] for _ in range(0, height, GROUP_ROWS)]
        row = top + (thread.warp & 3) * 16
        with self._each_task() as task:
            bias = self._load_bias(task.left + left, width) if hasattr(self._a, "bias") else []
            self._multiply(task, stages, sums, top, left)
            values = [[total.value for total in totals] for totals in sums]
            if self._block.has_epilogue:
                results.wait_until_empty()
                self._hand_over(values, bias, row, left)
                self._arrive_for_warp(results.full(0))
                results.advance()
            else:
                self._store_partial_sums(values, task, row, left)

    def _multiply(self, task: _Task, stages: Ring, sums: Sequence[Sequence[Variable]], top: Value, left: Value) -> None:
        thread, tile = self._thread, self._tile

        def descriptors(start: Value, transposed: bool) -> list[Value]:
            first = hopper.describe_matrix(start, STRIP * LINE_BYTES * transposed)
            return [first + at * (LINE_BYTES if transposed else 2) // ACCESS_BYTES for at in range(0, STRIP, _STEP)]

        def update(totals: Sequence[Variable], values: Sequence[Value]) -> None:
            for total, value in zip(totals, values, strict=True):
                total.value = value

        def release(stage: Value) -> None:
            with thread.when(thread.lane < tile.cluster):
                stages.empty(stage).arrive(thread.lane if tile.cluster > 1 else None)

        previous = thread.variable(stages.stage)
        with thread.loop(task.first_turn, task.last_turn) as turn:
            stages.wait_until_full(multiplying=True)
            stage, is_later = self._start_of(stages.stage), turn > task.first_turn
            # Whichever way an operand lies, some rows or columns take as many bytes as that many lines.
            columns = descriptors(stage + (left + tile.rows) * LINE_BYTES, self._transposed[1])
            for place, totals in enumerate(sums):
                rows = descriptors(stage + (top + place * GROUP_ROWS) * LINE_BYTES, self._transposed[0])
                steps, before = [*zip(rows, columns, strict=True)], [total.value for total in totals]
                update(totals, hopper.start_products(thread, self._dtype, steps, self._transposed, before, is_later))
            hopper.commit_products(thread)
            hopper.wait_for_products(thread, 1)
            with thread.when(is_later):
                release(previous.value)
            previous.value = stages.stage
            stages.advance()
        everything = [total for totals in sums for total in totals]
        update(everything, hopper.wait_for_products(thread, 0, [total.value for total in everything]))
        release(previous.value)

    def _load_bias(self, first: Value, width: int) -> list[list[Value]]:
        """Two columns of each strip for each lane. They are loaded early, and shuffled to where they are needed."""
        thread, (address, columns) = self._thread, self._a.bias

        def load(offset: int) -> Value:
            column = emit.least(first + thread.lane * 2 + offset, columns.to("int32") - 1)
            return thread.load(address + column.to("int64") * 2, self._dtype)

        return [[load(strip), load(strip + 1)] for strip in range(0, width, STRIP)]

    def _hand_over(self, sums: list[list[Value]], bias: Sequence[Sequence[Value]], row: Value, left: Value) -> None:
        thread, dtype, lane = self._thread, self._dtype, self._thread.lane
        words = [low.bits("uint16").to("uint32") | (high.bits("uint16").to("uint32") << 16) for low, high in bias]
        strips = self._shared + self._block.staging.start + left * (self._tile.rows * 2)
        for column in range(0, 2 * len(sums[0]), 16):
            strip, chunk = divmod(column // 8, 8)
            parts = [values[column // 2 : column // 2 + 8] for values in sums]
            for half in range(2 * bool(bias)):
                word = thread.from_lane(words[strip], (lane & 3) + 4 * (chunk + half))
                pair = [part.to("uint16").bits(dtype).to("float32") for part in (word, word >> 16)]
                for values in parts:
                    for at in range(4 * half, 4 * half + 4):
                        values[at] += pair[at % 2]
            for place, values in enumerate(parts):
                start = strips + (strip * self._tile.rows + place * GROUP_ROWS) * LINE_BYTES
                packed = [thread.pack(values[at], values[at + 1], dtype) for at in range(0, 8, 2)]
                hopper.store_matrices(thread, hopper.swizzled(start, row + (lane & 15), (lane >> 4) + chunk), packed)

    def _store_partial_sums(self, sums: Sequence[Sequence[Value]], task: _Task, row: Value, left: Value) -> None:
        """Their buffer is padded to whole tiles."""
        thread, (address, steps) = self._thread, self._a.partials
        indices = task.split, task.batch, task.top + row + (thread.lane >> 2), task.left + left + (thread.lane & 3) * 2
        start = sum((index.to("int64") * step for index, step in zip(indices, steps, strict=True)), address)
        for place, values in enumerate(sums):
            for lower in range(2):
                line = start + steps[2] * (place * GROUP_ROWS + 8 * lower)
                for at in range(2 * lower, len(values), 4):
                    thread.store(line + at // 4 * 32, thread.vector(values[at : at + 2]))

    def finish(self, recipe: Recipe) -> None:
        results = self._results()
        epilogue = TileEpilogue(self._thread, self._a.epilogue, self._block.staging, self._dtype, recipe)
        with self._each_task() as task:
            results.wait_until_full()
            epilogue.sweep(task.batch, task.top, task.left)
            self._arrive_for_warp(results.empty(0))
            results.advance()
            if self._block.terms:
                epilogue.store_sums(task.tile_row, task.left)


def build(
    thread: Thread, a: Any, tile: Sequence[int], dtype: str, transposed: tuple[bool, bool], steps: Sequence[Any] | None
) -> None:
    """`steps` is the epilogue's `Recipe`, if it has one."""
    recipe = Recipe(*steps) if steps else None
    block = Block(Tile(*tile), recipe is not None, recipe.table_rows if recipe else 0)
    kernel, registers = _Kernel(thread, a, block, dtype, transposed), block.registers
    warp = thread.from_lane(thread.warp, thread.value(0, "int32"))  # from which ptxas can tell that all lanes agree
    group, producers_warp = warp >> 2, _CONSUMER_WARPS + block.epilogue_warps
    kernel.set_up()
    with thread.either(group < CONSUMERS) as (consumer, other):
        with consumer:
            hopper.set_registers(thread, registers.consumer, registers.at_launch)
            kernel.consume(group)
        with other, thread.either(warp >= producers_warp) as (producer, epilogue):
            with producer:
                hopper.set_registers(thread, registers.producer, registers.at_launch)
                with thread.when(warp == producers_warp), thread.when(hopper.is_elected(thread)):
                    kernel.produce()
            with epilogue:
                if recipe:
                    hopper.set_registers(thread, registers.epilogue, registers.at_launch)
                    kernel.finish(recipe)
