"""bfloat16 on the processors that multiply it: two neighbours along a product's depth pose as one 32-bit element.

The loop nests and the packer then see half the depth and nothing else new. Only the micro-kernel looks inside a pair.
"""

from collections.abc import Sequence
from dataclasses import replace

from minitensor_kernels.cpu import target
from minitensor_kernels.cpu.pair_product import PAIR
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import CHANNELS_LAST, memory_order
from minitensor_kernels.plan import Plan


def are_faster() -> bool:
    return target.host().multiplies_bfloat16


def suit(x: Buffer, depth: int) -> bool:
    return x.dtype == "bfloat16" and depth % 2 == 0 and are_faster()


def paired(plan: Plan, x: Buffer, dim: int, order: Sequence[int]) -> Buffer:
    """A view if the neighbours along `dim` lie side by side, and otherwise a copy that lies in `order`.

    An odd one out is paired with zero.
    """
    halves, (count, odd) = replace(x, dtype="uint16"), divmod(x.shape[dim], 2)
    low, high = (halves.slice(dim, start, count, 2) for start in (0, 1))
    is_even = all(size == 1 or step % 2 == 0 for size, step in zip(low.shape, low.strides, strict=True))
    if x.strides[dim] == 1 and is_even and not odd:
        return Buffer(PAIR, low.shape, tuple(step // 2 for step in low.strides), x.address)
    pairs = plan.temporary(PAIR, halves.slice(dim, 0, count + odd).shape, order)
    if pairs.strides[dim] == 1 and x.strides[dim] == 1 and count > 1:  # the lines only have to start afresh
        steps = [1 if at == dim % len(x.shape) else 2 * step for at, step in enumerate(pairs.strides)]
        plan.map({Buffer("uint16", x.shape, tuple(steps), pairs.address): halves})
    else:
        plan.map({pairs.slice(dim, 0, count): low.to(PAIR) | high.to(PAIR) * (1 << 16)})
    plan.map({pairs.slice(dim, count, odd): halves.slice(dim, 2 * count, odd)})
    return pairs


def can_weave(x: Buffer, dim: int) -> bool:
    """Whether the packer can make the pairs of a stack of matrices as it reads them, so that no copy is needed."""
    across = -1 if dim == -2 else -2
    return x.shape[dim] % 2 == 0 and x.shape[across] > 1 and x.strides[across] == 1 < x.strides[dim]


def factor(plan: Plan, x: Buffer, dim: int, is_paired: bool, order: Sequence[int] | None = None) -> Buffer:
    """An operand as the micro-kernel takes it. A copy keeps x's order of memory, unless one is given."""
    order = order or memory_order(x.strides)
    return paired(plan, x, dim, order) if is_paired else plan.widened(x, order)


def factors(
    plan: Plan, a: Buffer, a_dim: int, b: Buffer, b_dim: int, images: int = 0, groups: int = 1
) -> tuple[Buffer, Buffer]:
    """Both operands, given the dimensions that meet. The first `images` of them are such."""
    a_order, b_order = (CHANNELS_LAST if at < images else None for at in range(2))
    is_paired = suit(b, b.shape[b_dim] // groups)
    return factor(plan, a, a_dim, is_paired, a_order), factor(plan, b, b_dim, is_paired, b_order)
