"""Plans matrix products."""

import math

from minitensor_kernels import layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import blocking, pairs, small_products
from minitensor_kernels.cpu.blocking import Matrices, Problem, Product, Sweep
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.epilogue import PLAIN, Epilogue
from minitensor_kernels.expression import Buffer

_DEPTH_BLOCK = 384
# A deep product with a small result has too few blocks to share, so its depth is split and the parts are added.
_SPLIT_RESULT_ELEMENTS = 1 << 19
_LEAST_SPLIT_DEPTH, _MOST_SPLITS = 2 * _DEPTH_BLOCK, 32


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
) -> None:
    """Fill `out`, which is dense and has the shape [batches, rows, columns]. `factors` is the dtype of a and b."""
    batches, rows, columns = out.shape
    wanted = min(depth // _LEAST_SPLIT_DEPTH, _SPLIT_RESULT_ELEMENTS // out.numel, _MOST_SPLITS)
    split_depth = max(layout.ceil_div(depth, 1 << max(wanted.bit_length() - 1, 0)), 1)
    splits = max(layout.ceil_div(depth, split_depth), 1)
    partial = out if splits == 1 else plan.temporary(out.dtype, [splits, *out.shape])
    depth_block = blocking.even_block(split_depth, _DEPTH_BLOCK, 16)
    sizes = splits * batches, rows, columns, split_depth, depth_block
    blocks = blocking.make_blocks(plan, Problem(factors, *sizes, packs_strips=a.column_step != ITEMSIZE[factors]))
    bias_address = plan.dense(bias).address if bias else 0
    finish = blocking.make_finish(blocks, factors, out.dtype, epilogue if splits == 1 else PLAIN)
    product = Product(
        blocks._replace(depth=depth), finish, batches, split_depth, partial.address, bias_address, a, b, *windows or ()
    )
    blocking.add_blocked_stage(plan, Kernel("cpu.loops.matmul", "build", (windows is not None,)), product)
    if splits > 1:
        (total,) = plan.reduce("add", [partial], [0])
        plan.map({out.unsqueeze(0): epilogue.for_view(out).applied_to(total, out.dtype)})


def add_matmul(plan: StagedPlan, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None, epilogue: Epilogue) -> None:
    if out.numel == 0:
        return
    *batch, rows, columns = out.shape
    (a, b), bias = pairs.factors(plan, a, -1, b, -2), bias and plan.widened(bias)

    def matrices(x: Buffer) -> Matrices:
        x = x.expand([*batch, *x.shape[-2:]])
        loops = layout.coalesce(batch, [x.byte_strides], range(len(batch)))
        if len(loops) > 1:
            return matrices(plan.compute(x, x.shape))
        steps = (
            x.itemsize if size == 1 else step for size, step in zip(x.shape[-2:], x.byte_strides[-2:], strict=True)
        )
        return Matrices(x.address, loops[0][1][0] if loops else 0, *steps)

    flat = out.reshape(math.prod(batch), rows, columns)
    operands, epilogue = (a.dtype, matrices(a), matrices(b), a.shape[-1], bias), epilogue.for_view(flat)
    if small_products.suit(flat, b):
        small_products.add_product(plan, flat, *operands)
        if epilogue.residual or epilogue.relu:
            plan.map({flat: epilogue.applied_to(flat, flat.dtype)})
        return
    with plan.narrowing(flat, epilogue) as wide:
        add_product(plan, wide, *operands, epilogue=epilogue if wide is flat else PLAIN)
