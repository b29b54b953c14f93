"""The products of groups whose bounds are data, as batches of ordinary products, so that the host reads no bound.

Each group is cut into blocks of one height, the last of which is filled up. However the bounds fall, there is then at
most one more block for each group than the rows alone would fill. Gathers lay out the blocks and their matrices.
"""

from collections.abc import Iterator

from minitensor_kernels.dtypes import is_half, widened
from minitensor_kernels.expression import Buffer, Expr, call, position, where
from minitensor_kernels.layout import ceil_div, memory_order
from minitensor_kernels.plan import Plan

_TALLEST_BLOCK = 512


def _gathered(plan: Plan, x: Buffer, index: Buffer) -> Buffer:
    """The slices of x that a vector names, each lying as it does in x."""
    order = [0, *(dim for dim in memory_order(x.strides) if dim)]
    out = plan.temporary(x.dtype, [index.numel, *x.shape[1:]], order)
    plan.gather(out, x, _for_slices(index, out), 0)
    return out


def _for_slices(index: Buffer, slices: Buffer) -> Buffer:
    return index.reshape(index.numel, *[1] * (len(slices.shape) - 1)).expand(slices.shape)


def _blocks(plan: Plan, bounds: Buffer, total: int) -> tuple[Buffer, Buffer]:
    """The group of each block, and its rows. A row that only fills it up is numbered `total`."""
    groups = bounds.numel - 1
    height = min(ceil_div(total, groups), _TALLEST_BLOCK)
    count = min(total, (total + groups * (height - 1)) // height)
    starts, ends = bounds.slice(0, 0, groups), bounds.slice(0, 1, groups)

    def row_sums(terms: Expr, rows: int) -> Buffer:
        return plan.dense(plan.reduce("add", [terms.to("int64")], [1])[0]).reshape(rows)

    sizes, square = call("trunc_divide", ends - starts + (height - 1), height), (groups, groups)
    firsts = row_sums(where(position(square, 1) < position(square, 0), sizes, 0), groups)
    owners = plan.compute(row_sums(firsts <= position((count, groups), 0), count) - 1, [count])
    origins = _gathered(plan, plan.compute(starts - firsts * height, [groups]), owners).unsqueeze(1)
    rows = origins + position((count, height))
    return owners, plan.compute(where(rows < _gathered(plan, ends, owners).unsqueeze(1), rows, total), (count, height))


def _batches(plan: Plan, bounds: Buffer, total: int, matrix: int) -> Iterator[tuple[Buffer, Buffer]]:
    """`_blocks`, a few at a time, so that their matrices of so many elements take little room."""
    owners, rows = _blocks(plan, bounds, total)
    at_once = max(plan.tile_elements // max(matrix, 1), 1)
    for first in range(0, owners.numel, at_once):
        count = min(at_once, owners.numel - first)
        with plan.scope():
            yield owners.slice(0, first, count), rows.slice(0, first, count)


def _with_spare_row(plan: Plan, dtype: str, rows: int, columns: int) -> Buffer:
    zeros = plan.temporary(dtype, [rows + 1, columns])
    plan.map({zeros: 0})
    return zeros


def _in_blocks(plan: Plan, x: Buffer, rows: Buffer) -> Buffer:
    return _gathered(plan, x, rows).reshape(*rows.shape, x.shape[1])


def _padded(plan: Plan, x: Buffer) -> Buffer:
    copy = _with_spare_row(plan, x.dtype, *x.shape)
    plan.map({copy.slice(0, 0, x.shape[0]): x})
    return copy


def _by_rows(plan: Plan, out: Buffer, a: Buffer, b: Buffer, bounds: Buffer) -> None:
    total, columns = out.shape
    a, results = _padded(plan, a), _with_spare_row(plan, out.dtype, total, columns)
    for owners, rows in _batches(plan, bounds, total, b.shape[1] * columns):
        products = plan.temporary(out.dtype, [rows.numel, columns])
        plan.matmul(products.reshape(*rows.shape, columns), _in_blocks(plan, a, rows), _gathered(plan, b, owners))
        plan.scatter(results, products, _for_slices(rows, products), 0, "set_unordered")
    plan.map({out: results.slice(0, 0, total)})


def _by_depth(plan: Plan, out: Buffer, a: Buffer, b: Buffer, bounds: Buffer) -> None:
    total, multiply = b.shape[0], plan.matmul_of_widened if is_half(out.dtype) else plan.matmul
    a, b = (_padded(plan, plan.widened(x)) for x in (a.permute(1, 0), b))
    with plan.narrowing(out) as sums:
        plan.map({sums: 0})
        for owners, rows in _batches(plan, bounds, total, out.shape[1] * out.shape[2]):
            products = plan.temporary(widened(out.dtype), [owners.numel, *out.shape[1:]])
            multiply(products, _in_blocks(plan, a, rows).permute(0, 2, 1), _in_blocks(plan, b, rows))
            plan.scatter(sums, products, _for_slices(owners, products), 0, "add")


def add_grouped_matmul(plan: Plan, out: Buffer, a: Buffer, b: Buffer, bounds: Buffer) -> None:
    (_by_rows if len(b.shape) == 3 else _by_depth)(plan, out, a, b, bounds)
