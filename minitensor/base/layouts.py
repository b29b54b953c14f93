"""PyTorch's `layout` values. Every tensor is strided, and the others are only there to compare with."""

import enum

from minitensor.base import naming


class layout(enum.Enum):
    """How a tensor's elements are indexed. Every tensor is `strided`."""

    strided = enum.auto()
    sparse_coo = enum.auto()
    sparse_csr = enum.auto()
    sparse_csc = enum.auto()
    sparse_bsr = enum.auto()
    sparse_bsc = enum.auto()
    jagged = enum.auto()

    def __repr__(self) -> str:
        return naming.qualified(self.name)

    __str__ = __repr__


strided, sparse_coo, sparse_csr, sparse_csc, sparse_bsr, sparse_bsc, jagged = layout


def require_strided(op: str, given: layout | None) -> None:
    if given is not None and not isinstance(given, layout):
        raise TypeError(f"{op}: layout must be minitensor.strided, not {given!r}")
    if given not in (None, strided):
        raise NotImplementedError(f"{op}: every tensor is strided; there are none of layout {given}")
