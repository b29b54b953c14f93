"""Plans matrix products."""

import math
from collections.abc import Sequence

from minitensor_kernels import layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import blocking, pairs, small_products, tile
from minitensor_kernels.cpu.blocking import Matrices, Problem, Product, Sweep
from minitensor_kernels.cpu.pair_product import PAIR
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, is_half, widened
from minitensor_kernels.epilogue import PLAIN, Epilogue
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.few_rows import MOST_ROWS
from minitensor_kernels.packing import Packed

_DEPTH_BLOCK, _HALF_DEPTH_BLOCK = 384, 512
# A deep product with a small result has too few blocks to share, so its depth is split and the parts are added.
_SPLIT_RESULT_ELEMENTS = 1 << 19
_LEAST_SPLIT_DEPTH, _MOST_SPLITS = 2 * _DEPTH_BLOCK, 32
_MANY, _SHORT_DEPTH = 16, 16

NEST = Kernel("cpu.loops.matmul", "build", (False,))


def _depth_cuts(dtype: str, results: int, depth: int) -> tuple[int, int]:
    """The depth of a split, and that of the blocks within it."""
    wanted = min(depth // _LEAST_SPLIT_DEPTH, _SPLIT_RESULT_ELEMENTS // results, _MOST_SPLITS)
    split_depth = max(layout.ceil_div(depth, 1 << max(wanted.bit_length() - 1, 0)), 1)
    return split_depth, blocking.even_block(split_depth, _HALF_DEPTH_BLOCK if is_half(dtype) else _DEPTH_BLOCK, 16)


def packing_for(rows: int, columns: int, depth: int) -> tuple[int, tuple[int, ...]] | None:
    """The `width` and the `starts` of a float32 product's `Packed` operand, if it would pack one in whole panels."""
    width, out = tile.panel_width("float32"), Buffer("float32", (rows, columns), (columns, 1), Late(()))
    if rows <= MOST_ROWS or columns % width or not columns * depth or small_products.suit(out, "float32", depth):
        return None
    split, block = _depth_cuts("float32", out.numel, depth)
    return width, tuple(at for first in range(0, depth, split) for at in range(first, min(first + split, depth), block))


def add_product(
    plan: StagedPlan,
    out: Buffer,
    factors: str,
    a: Matrices,
    b: Matrices,
    depth: int,
    bias: Buffer | None = None,
    windows: tuple[Sweep, Sweep] | None = None,
    epilogue: Epilogue = PLAIN,
    is_packed: bool = False,
) -> None:
    """Fill `out`, which is dense and has the shape [batches, rows, columns]. `factors` is the dtype of a and b."""
    batches, rows, columns = out.shape
    if not windows and small_products.suit(out, factors, depth):
        small_products.add_product(plan, out, factors, a, b, depth, bias, epilogue)
        return
    split_depth, depth_block = _depth_cuts(out.dtype, out.numel, depth)
    splits = max(layout.ceil_div(depth, split_depth), 1)
    # Half precision would be rounded between the blocks of the depth.
    is_final = splits == 1 and not (is_half(out.dtype) and depth > _HALF_DEPTH_BLOCK)
    partial = out if is_final else plan.temporary(widened(out.dtype), [splits * batches, rows, columns])
    sizes = splits * batches, rows, columns, split_depth, depth_block
    blocks = blocking.make_blocks(plan, Problem(factors, *sizes, packs_strips=a.column_step != ITEMSIZE[factors]))
    bias_address = plan.dense(bias).address if bias else 0
    finish = blocking.make_finish(blocks, factors, partial.dtype, epilogue if is_final else PLAIN)
    product = Product(
        blocks._replace(depth=depth), finish, batches, split_depth, partial.address, bias_address, a, b, *windows or ()
    )
    nest = Kernel("cpu.loops.matmul", "build", (True,)) if windows else NEST
    blocking.add_blocked_stage(plan, nest, product._replace(is_packed=int(is_packed)))
    if splits > 1:
        (total,) = plan.reduce("add", [partial.reshape(splits, *out.shape)], [0])
        plan.map({out.unsqueeze(0): epilogue.for_view(out).applied_to(total, out.dtype)})
    elif not is_final:
        plan.map({out: epilogue.applied_to(partial, out.dtype)})


def has_many_small(out: Buffer, b: Buffer) -> bool:
    """Whether a batch's matrices have so short a depth that even a few rows of each are best taken as a tile."""
    is_batch = math.prod(out.shape[:-2]) >= _MANY and b.shape[-2] <= _SHORT_DEPTH and out.shape[-2] > 1
    return is_batch and widened(out.dtype) == "float32" and small_products.suit(out, "float32", b.shape[-2])


def matrices(plan: StagedPlan, x: Buffer, batch: Sequence[int]) -> Matrices:
    x = x.expand([*batch, *x.shape[-2:]])
    loops = layout.coalesce(batch, [x.byte_strides], range(len(batch)))
    if len(loops) > 1:
        return matrices(plan, plan.compute(x, x.shape), batch)
    steps = (x.itemsize if size == 1 else step for size, step in zip(x.shape[-2:], x.byte_strides[-2:], strict=True))
    return Matrices(x.address, loops[0][1][0] if loops else 0, *steps)


def paired_matrices(plan: StagedPlan, x: Buffer, dim: int, batch: Sequence[int]) -> Matrices:
    """Of bfloat16, whose depth is `dim`, for the packer to read. If it can, it is left to make the pairs."""
    if not pairs.can_weave(x, dim):
        return matrices(plan, pairs.factor(plan, x, dim, True), batch)
    address, batch_step, *steps = matrices(plan, x, batch)
    steps[dim] *= 2
    return Matrices(address, batch_step, *steps)


def add_matmul(plan: StagedPlan, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None, epilogue: Epilogue) -> None:
    """`out` may be float32 for factors in half precision."""
    if out.numel == 0:
        return
    *batch, rows, columns = out.shape
    out, bias = out.reshape(math.prod(batch), rows, columns), bias and plan.widened(bias)
    epilogue = epilogue.for_view(out)
    if a.dtype != "bfloat16" or not pairs.are_faster():
        left, right = (matrices(plan, pairs.factor(plan, x, dim, False), batch) for x, dim in ((a, -1), (b, -2)))
        add_product(plan, out, widened(a.dtype), left, right, a.shape[-1], bias, epilogue=epilogue)
        return
    right, depth = paired_matrices(plan, b, -2, batch), layout.ceil_div(a.shape[-1], 2)
    if not small_products.suit(out, PAIR, depth):
        add_product(plan, out, PAIR, paired_matrices(plan, a, -1, batch), right, depth, bias, epilogue=epilogue)
        return
    is_in_place = a.strides[-1] == 1  # that kernel takes rows that start anywhere, and that end with half a pair
    left = matrices(plan, a if is_in_place else pairs.factor(plan, a, -1, True), batch)
    left = left._replace(column_step=ITEMSIZE[PAIR]) if is_in_place else left
    is_odd = is_in_place and a.shape[-1] % 2 == 1
    small_products.add_product(plan, out, PAIR, left, right, depth, bias, epilogue, is_odd=is_odd)


def try_packed(plan: StagedPlan, out: Buffer, a: Buffer, b: Packed, bias: Buffer | None, epilogue: Epilogue) -> bool:
    """Not if it was packed for another processor, or for other shapes."""
    if out.dtype != "float32" or packing_for(a.shape[0], out.shape[1], a.shape[1]) != (b.width, b.starts):
        return False
    a, flat = plan.dense(a), out.unsqueeze(0)
    left, right = Matrices(a.address, 0, *a.byte_strides), Matrices(b.panels.address, 0, 0, 0)
    add_product(plan, flat, a.dtype, left, right, a.shape[1], bias, epilogue=epilogue.for_view(flat), is_packed=True)
    return True
