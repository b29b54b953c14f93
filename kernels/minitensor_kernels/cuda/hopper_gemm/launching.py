"""From a product's operands to launches of the kernel."""

from typing import Any

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import Divisor
from minitensor_kernels.cuda.finishing import Product
from minitensor_kernels.cuda.hopper_gemm import tiling
from minitensor_kernels.cuda.hopper_gemm.operands import Operand
from minitensor_kernels.cuda.hopper_gemm.tiles import Block
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.cuda.tile_epilogue import Recipe
from minitensor_kernels.epilogue import Epilogue, Moments
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import ceil_div, round_up

_BAND = 16  # tiles, one below the other


class HopperProduct(Product):
    def __init__(
        self, plan: GridPlan, role: str, out: Buffer, sides: tuple[Operand, Operand], turns: int, bias: Buffer | None
    ) -> None:
        super().__init__(plan, out, bias and bias.expand([1, out.shape[-1]]))
        self._sides, self._problem = sides, tiling.Problem(role, self._batches, self._rows, self._columns, turns)
        self._tile, self._splits = tiling.choose(self._problem)
        self._tile_rows = self._tile.rows

    def _add_parts(self) -> Buffer:
        padded = round_up(self._rows, self._tile.rows), round_up(self._columns, self._tile.columns)
        parts = self._plan.temporary("float32", [self._splits, self._batches, *padded])
        self._add_grid(Block(self._tile, False), {"partials": (parts.address, parts.byte_strides)}, None)
        return parts

    def _add_whole(self, ending: Epilogue) -> Moments | None:
        stores = {self._out: ending.applied_to(self._value, self._out.dtype)}
        table = self._add_tiles(self._out.shape, stores, (), ending.measures and not (ending.residual or ending.relu))
        return Moments(table, self._tile.rows, self._rows) if table else None

    def _add_with_epilogue(self, recipe: Recipe, arguments: dict[str, Any]) -> None:
        named: dict[str, Any] = {"bias": (self._bias.address, self._columns)} if self._bias else {}
        self._add_grid(Block(self._tile, True, recipe.table_rows), named | {"epilogue": arguments}, tuple(recipe))

    def _add_grid(self, block: Block, named: dict[str, Any], recipe: tuple[Any, ...] | None) -> None:
        plan, problem, tile, (left, right) = self._plan, self._problem, self._tile, self._sides
        down, tasks = ceil_div(problem.rows, tile.rows), problem.tile_count(tile) * self._splits
        band = next(size for size in range(_BAND, 0, -tile.cluster) if down % size == 0)
        blocks = min(tasks, plan.queue.gpu.properties.multi_processor_count // tile.cluster * tile.cluster)
        common = {
            "fault_record": plan.queue.fault_record,
            "tasks": tasks,
            "blocks": blocks,
            "band": Divisor(band),
            "columns": Divisor(ceil_div(problem.columns, tile.columns)),
            "bands": Divisor(down // band),
            "batches": Divisor(problem.batches),
            "turns": problem.turns,
            "split_turns": ceil_div(problem.turns, self._splits),
            "left": left.arguments(tile.rows),
            "right": right.arguments(tile.columns, tile.cluster),
        }
        variant = tuple(tile), self._out.dtype, (left.transposed, right.transposed), recipe
        kernel = Kernel("cuda.hopper_gemm.kernel", "build", variant)
        plan.add_grid(kernel, blocks, common | named, block.threads, block.shared_bytes, 1, tile.cluster)
