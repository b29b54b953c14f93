"""Plans the products that need no panels of their own: those with a small factor or result, and a multiplier's.

Nothing is packed, listed or called between two of their tiles, which at a short depth is most of what the general loop
nest does. Over one block of the depth, the two give the same bits.
"""

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import pairs, target, tile
from minitensor_kernels.cpu.blocking import Matrices, even_block
from minitensor_kernels.cpu.pair_product import PAIR
from minitensor_kernels.cpu.small_product_kernel import BATCHES, PANELS, Job, Variant
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.epilogue import PLAIN, Epilogue
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.plan import Multiplier

_SMALL_BYTES = 1 << 15  # of a matrix that stays in the first-level cache
_FAR_BYTES = 1 << 20  # of a packed one that is fetched from beyond the second level
_LEAST_RESULTS = 1 << 10  # for fewer, another kernel is not worth compiling
_DEPTH_BLOCK, _SHORT_DEPTH_BLOCK = 512, 64  # the second for operands that stream in, and must then stay near
_TURN_DEPTH_BLOCK = 128
_LEAST_SPLIT_DEPTH, _MOST_SPLITS = 256, 32
_HEIGHTS, _TILES_PER_BLOCK = (1, 4, 6, 8), 16
_MULTIPLIES_PER_WORK = 16


def _height(rows: int, vectors: int) -> int:
    """Of the tile that takes the least time. Fewer than 8 sums would wait on each other."""
    fitting = [height for height in _HEIGHTS if height * vectors <= target.host().vector_registers * 3 // 4]
    return min(fitting, key=lambda height: ceil_div(rows, height) * (max(height * vectors, 8) + height / 8 + 1))


def add_product(
    plan: StagedPlan,
    out: Buffer,
    factors: str,
    a: Matrices,
    b: Matrices,
    depth: int,
    bias: Buffer | None = None,
    epilogue: Epilogue = PLAIN,
    *,
    panel_step: int = 0,
    depth_block: int = _DEPTH_BLOCK,
    is_odd: bool = False,
    is_backwards: bool = False,
) -> None:
    """Fill `out`, which is dense and has the shape [batches, rows, columns]. `panel_step` is for a packed b."""
    batches, rows, columns = out.shape
    (lanes, widest), width, item = tile.tile_shape(factors), tile.panel_width(factors), ITEMSIZE[factors]
    height = _height(rows, min(ceil_div(columns, lanes), widest))
    # Rows go through a large right operand together, and through a small one a tile at a time, to write in order.
    row_block = height * (1 if depth * columns * item <= _SMALL_BYTES else _TILES_PER_BLOCK)
    prefetches = panel_step > 0 and (depth * columns * item > _FAR_BYTES or rows > _TILES_PER_BLOCK * height)
    counts = [batches, ceil_div(columns, width), ceil_div(rows, row_block)]
    shared_loop = BATCHES if batches >= 4 * plan.threads else counts.index(max(counts))
    extras = (x.address if x else 0 for x in (bias and plan.dense(bias), epilogue.residual))
    packing = panel_step or width * item, 0 if b.column_step == item else Kernel("cpu.tile", "build_pack", (factors,))
    blocks = row_block, even_block(depth, depth_block, 1), shared_loop, int(is_backwards)
    job = Job._make([out.address, *extras, *a, *b, *packing, batches, rows, columns, depth, *blocks])
    across = columns >= width, ceil_div(columns % width, lanes), columns % lanes > 0
    ending = bool(epilogue.residual), epilogue.relu, bool(bias and len(bias.shape) == 2)
    variant = Variant(factors, out.dtype, height, *across, prefetches, *ending, is_odd)
    work = out.numel + batches * max(rows, 8) * max(columns, lanes) * depth // _MULTIPLIES_PER_WORK
    # With one part for each thread, a thread mostly meets the same panels at each use, and finds them in its cache.
    most_parts = min(counts[PANELS], plan.threads) if shared_loop == PANELS else counts[shared_loop]
    plan.add_stage(Kernel("cpu.small_product_kernel", "build", (variant,)), job, work, most_parts)


def suit(out: Buffer, factors: str, depth: int) -> bool:
    """Whether the right operand is small enough for `add_product`."""
    item, (lanes, _) = ITEMSIZE[factors], tile.tile_shape(factors)
    is_small = 0 < depth <= _DEPTH_BLOCK and depth * max(out.shape[-1], lanes) * item <= _SMALL_BYTES
    return is_small and out.numel >= _LEAST_RESULTS and item == 4


def suit_deep(out: Buffer, depth: int) -> bool:
    """Whether the result is small enough for `add_deep_product`."""
    is_small = out.shape[0] == 1 and out.dtype == "float32" and out.numel * out.itemsize <= _SMALL_BYTES
    return is_small and depth >= 8 * _LEAST_SPLIT_DEPTH


def add_deep_product(plan: StagedPlan, out: Buffer, factors: str, a: Matrices, b: Matrices, depth: int) -> None:
    """The depth is split into a batch of products, and what is left over is one more. The rows of b are consecutive."""
    splits = min(1 << (depth // _LEAST_SPLIT_DEPTH).bit_length() - 1, _MOST_SPLITS)
    length, rest = divmod(depth, splits)
    partial = plan.temporary(out.dtype, [splits + bool(rest), *out.shape[1:]])
    a, b = a._replace(batch_step=length * a.column_step), b._replace(batch_step=length * b.row_step)
    add_product(plan, partial.slice(0, 0, splits), factors, a, b, length, depth_block=_SHORT_DEPTH_BLOCK)
    if rest:
        a, b = (x._replace(address=x.address + splits * x.batch_step) for x in (a, b))
        add_product(plan, partial.slice(0, splits, 1), factors, a, b, rest)
    plan.map({out: plan.reduce("add", [partial], [0])[0]})


def multiplier(plan: StagedPlan, b: Buffer) -> Multiplier:
    wide = widened(b.dtype)
    is_paired, width = pairs.suit(b, b.shape[0]), tile.panel_width(wide)
    (whole, ragged), depth = divmod(b.shape[1], width), b.shape[0] >> is_paired
    panels = plan.temporary(PAIR if is_paired else wide, [whole + bool(ragged), depth, width])
    with plan.scope():
        x = pairs.factor(plan, b, 0, is_paired)
        plan.map({panels.slice(0, 0, whole): x.restride([whole, depth, width], [width * x.strides[1], *x.strides])})
        plan.map({panels.slice(0, whole, 1).slice(2, 0, ragged): x.slice(1, whole * width, ragged)})
    return Multiplier(b, panels)


def multiply(
    plan: StagedPlan, a: Buffer, panels: Buffer, columns: int, addend: Buffer | None, turn: int | None
) -> Buffer:
    """`panels` is [panels, depth, panel width]. Each turn starts with those that the one before left in the cache."""
    out = plan.temporary(widened(a.dtype), [a.shape[0], columns])
    with plan.scope():
        a, (panel_step, *steps) = pairs.factor(plan, a, 1, panels.dtype == PAIR), panels.byte_strides
        left, right = Matrices(a.address, 0, *a.byte_strides), Matrices(panels.address, 0, *steps)
        # A turn has few rows, whose tiles should all find a block of a panel in the first-level cache.
        block = _DEPTH_BLOCK if turn is None else _TURN_DEPTH_BLOCK
        block = _SHORT_DEPTH_BLOCK if panels.numel * panels.itemsize > _FAR_BYTES else block
        product = out.unsqueeze(0), a.dtype, left, right, a.shape[1], addend
        add_product(plan, *product, panel_step=panel_step, depth_block=block, is_backwards=bool(turn and turn % 2))
    return out
