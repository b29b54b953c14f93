"""Sums of the rows of a table that runs of indices name, on any device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, greatest, least
from minitensor_kernels.expression import Buffer, Late

Variant = tuple[str, str, bool, bool]


class Bags(NamedTuple):
    """Row b of `out` sums `table[indices[k]] * shares[k]` for k from `bounds[b]` up to `bounds[b + 1]`, in order.

    The table's rows are consecutive, and the other buffers have no gaps. An index out of range is a fault.
    """

    out: Buffer
    table: Buffer
    indices: Buffer
    bounds: Buffer
    shares: Buffer | None
    averages: bool
    padding: int | None  # an index that counts as absent

    @property
    def variant(self) -> Variant:
        return self.table.dtype, self.indices.dtype, self.shares is not None, self.averages

    @property
    def words(self) -> list[int | Late]:
        table, shares = self.table, self.shares.address if self.shares else 0
        padding = -1 if self.padding is None else self.padding
        return [
            table.address,
            table.byte_strides[0],
            table.shape[0],
            self.indices.address,
            self.indices.numel,
            shares,
            padding,
        ]


def bag_totals(
    words: Sequence[Value],
    bounds: Value,
    variant: Variant,
    zeros: Sequence[Value],
    read: Callable[[Value, Value], list[Value]],
    report: Callable[[Value], None],
) -> list[Value]:
    """Some columns of one bag, which `read(row's address, k)` loads. `bounds` is the address of its own two."""
    (table, pitch, limit, indices, length, shares, padding), code = words, bounds.code
    dtype, index_dtype, has_shares, averages = variant
    totals, count, wide = [*map(code.variable, zeros)], code.variable(0), zeros[0].dtype
    first, stop = code.words(bounds, 2)
    with code.loop(greatest(first, 0), least(stop, length)) as turn:
        index = code.load(indices + turn * ITEMSIZE[index_dtype], index_dtype).to("int64")
        with code.either((index >= 0) & (index < limit)) as (valid, invalid):
            with valid, code.when(index != padding):
                count.value += 1
                share = code.load(shares + turn * ITEMSIZE[wide], wide) if has_shares else None
                for total, term in zip(totals, read(table + index * pitch, turn), strict=True):
                    total.value += term.to(wide) if share is None else term.to(wide) * share
            with invalid:
                report(index)
    return [(x.value / greatest(count.value, 1).to(wide) if averages else x.value).to(dtype) for x in totals]
