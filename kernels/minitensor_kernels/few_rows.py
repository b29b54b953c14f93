"""Products of so few rows that the time goes into reading the other operand: what every device's kernels share.

They read each of its elements once, from where it lies, and hold a sum for each row beside it.
"""

import math
from typing import Any, NamedTuple

from minitensor_kernels import layout
from minitensor_kernels.dtypes import ITEMSIZE, is_float
from minitensor_kernels.emit import Value
from minitensor_kernels.epilogue import PLAIN, Epilogue
from minitensor_kernels.expression import Buffer
from minitensor_kernels.finishing import finished
from minitensor_kernels.plan import Plan

MOST_ROWS = 8


class FewRows(NamedTuple):
    """out[batch, row, column] = a[batch, row, depth] @ b[batch, depth, column] + bias[column].

    `out` is dense, and a's rows have no gaps. Nor have b's columns if it lies `along_depth`, or else its rows.
    """

    out: Buffer
    a: Buffer
    b: Buffer
    bias: Buffer | None

    @property
    def along_depth(self) -> bool:
        return self.b.strides[1] == 1


def height_for(rows: int) -> int:
    """The rows of the kernel that serves so many. It reads the last one again for those that are missing."""
    return 1 << (rows - 1).bit_length()


def distinct(x: Buffer) -> Buffer:
    """A batch of matrices, or only the first if they are all the same."""
    return x if x.strides[0] else x.slice(0, 0, 1)


def describe_few_rows(plan: Plan, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None) -> FewRows | None:
    """`Plan.matmul`'s operands as a product of few rows, if they make one. So does one column, once transposed.

    A large b with gaps along both dimensions is left to the kernels that pack it a block at a time.
    """
    if not (is_float(out.dtype) and out.numel and a.shape[-1] > 1):
        return None
    *batch, rows, columns = out.shape
    a, b = (x.expand([*batch, *x.shape[-2:]]) for x in (a, b))
    (count, steps), *others = layout.coalesce(batch, [a.strides, b.strides], range(len(batch))) or [(1, (0, 0))]
    a, b = (x.restride([count, *x.shape[-2:]], [step, *x.strides[-2:]]) for x, step in zip((a, b), steps, strict=True))
    if columns == 1 < rows:
        a, b = b.permute(0, 2, 1), a.permute(0, 2, 1)
    is_vector = b.shape[2] == 1
    has_gaps = b.strides[1] != 1 and (is_vector or b.strides[2] != 1)
    if others or a.shape[1] > MOST_ROWS or (has_gaps and not is_vector and b.numel > plan.tile_elements):
        return None
    if has_gaps:
        order = (0, 2, 1) if is_vector or b.strides[1] < b.strides[2] else (0, 1, 2)
        b = plan.dense(distinct(b), order).expand(b.shape)
    if a.strides[2] != 1:
        a = plan.dense(distinct(a)).expand(a.shape)
    out = out.reshape(math.prod(batch), a.shape[1], b.shape[2])
    return FewRows(out, a, b, bias and plan.dense(bias.expand(b.shape[2:])))


class Ending(NamedTuple):
    """The arguments that turn sums into results. An address is 0 where there is no such operand."""

    out: Any
    bias: Any
    residual: Any
    relu: Any

    @classmethod
    def of(cls, out: Buffer, bias: Buffer | None = None, epilogue: Epilogue = PLAIN) -> "Ending":
        bias_address, residual_address = (x.address if x else 0 for x in (bias, epilogue.residual))
        return cls(out.address, bias_address, residual_address, int(epilogue.relu))

    def store(self, sums: Value, place: Value, column: Value, dtype: str, mask: Value | None = None) -> None:
        """In a kernel. `place` counts the result's elements up to the first of these."""
        code, item, value = sums.code, ITEMSIZE[dtype], sums.code.variable(sums)
        with code.when(self.bias != 0):
            value.value += code.load(self.bias + column * item, dtype, sums.lanes, mask).to(sums.dtype)
        with code.when(self.residual != 0):
            residual = code.load(self.residual + place * item, dtype, sums.lanes, mask)
            value.value = finished(value.value, residual, False, dtype).to(sums.dtype)
        with code.when(self.relu != 0):
            value.value = finished(value.value, None, True, dtype).to(sums.dtype)
        code.store(self.out + place * item, value.value.to(dtype), mask)
