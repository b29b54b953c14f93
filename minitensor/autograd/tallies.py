"""Adding the gradient of a part into that of the whole, at the cost of the part. So a loop over parts is linear."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.node import Node
from minitensor.core.op_node import OpNode
from minitensor.core.tensor import Tensor
from minitensor.core.views import SHORTCUT
from minitensor.ops.nn.embedding import EMBEDDING
from minitensor.ops.tensor.indexing import GATHER, SLICE
from minitensor.ops.tensor.lookup import INDEX_PUT_, INDEX_SELECT, TAKE, TAKE_ELEMENTS
from minitensor.ops.tensor.scatter import SCATTER_

PARTS = {SLICE, GATHER, INDEX_SELECT, TAKE, TAKE_ELEMENTS, EMBEDDING}
_SMALL_PART = 16  # the whole is at least this many times as large


def is_slice(node: Node) -> bool:
    return type(node) is OpNode and node.op is SLICE


def takes_a_part(node: OpNode) -> bool:
    """Whether `add_part` serves this one of `PARTS`. An embedding that scales by frequency counts over all rows."""
    return node.saved is not None and not (node.op is EMBEDDING and node.attrs[1])


def is_small(part: Spec, whole: Spec) -> bool:
    return part.numel * _SMALL_PART <= whole.numel


def takes_large_slices(whole: Spec) -> bool:
    """A tally of half precision is a wider copy, and a GPU's Graph joins such pieces itself."""
    return whole.dtype is dtypes.widened(whole.dtype) and whole.device.type != "cuda"


def places_of(node: OpNode) -> list[range]:
    """What a slice takes along each dimension of its input."""
    whole: Any = node.input_specs[0]
    items = [item for item in node.attrs[0] if item is not None]
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [(None,)] * (whole.ndim - len(items) + (... in items))
    return [
        range(size)[slice(*item)] if isinstance(item, tuple) else range(item % size, item % size + 1)
        for item, size in zip(items, whole.shape, strict=True)
    ]


def are_apart(ours: Sequence[range], theirs: Sequence[range]) -> bool:
    """Whether two slices surely have no element in common."""
    return any(
        a.stop <= b.start or b.stop <= a.start or (a.start - b.start) % math.gcd(a.step, b.step)
        for a, b in zip(ours, theirs, strict=True)
    )


def add_part(whole: Tensor, node: OpNode, gradient: Tensor) -> None:
    """`whole` is a gradient of the input of a slice or a lookup, and `gradient` is that of its result."""
    if node.op is SLICE:
        apply(SLICE, (whole,), node.attrs).add_(gradient)
        return
    assert node.saved
    index = node.saved["index"].unpack(node, "index")
    if node.op in (TAKE, TAKE_ELEMENTS):
        _add_at(whole, index, gradient, TAKE, INDEX_PUT_, node.attrs, index.numel() > 1)
    elif node.op is INDEX_SELECT:
        _add_at(whole, index, gradient, TAKE, INDEX_PUT_, (*node.attrs, 1), index.numel() > 1)
    elif node.op is EMBEDDING:
        if (padding := node.attrs[0]) is not None:
            gradient = gradient.masked_fill((index == padding)[..., None], 0)
        _add_at(whole, index, gradient, TAKE, INDEX_PUT_, (0, 1), index.numel() > 1)
    else:
        _add_at(whole, index, gradient, GATHER, SCATTER_, node.attrs, index.shape[node.attrs[0]] > 1)


def _add_at(
    whole: Tensor, index: Tensor, terms: Tensor, reading: Op, writing: Op, attrs: tuple[int, ...], may_repeat: bool
) -> None:
    def write(source: Tensor | int, how: str) -> None:
        apply(writing, (whole, index, source), (*attrs, how))

    if not may_repeat:
        write(terms.to(whole.dtype), "add")
        return
    # The terms for one place are first added among themselves, so that they round as in a gradient of their own.
    before = apply(reading, (whole, index), attrs)
    write(0, "set")
    write(terms.to(whole.dtype), "add")
    write(before + apply(reading, (whole, index), attrs).to(terms.dtype), "set")


class Nesting(NamedTuple):
    """Where a slice of a slice lies in the outermost of them, were that one row-major."""

    outermost: Node
    depth: int
    spec: Spec
    offset: int

    def within(self, whole: Tensor) -> Tensor:
        region: Tensor = apply(SHORTCUT, (whole,), (self.spec.shape, self.spec.strides, self.offset))
        return region


class Nestings:
    """Follows runs of slices, as `rest = rest[1:]` makes. One whose gradient is watched begins a run of its own."""

    def __init__(self) -> None:
        self._known: dict[Node, Nesting] = {}

    def of(self, node: Any, is_watched: Callable[[Node, int], bool]) -> Nesting:
        inner = []
        while node not in self._known and not is_watched(node, 0):
            outer = node.edges[0][0]
            if not is_slice(outer) or node.input_specs[0] is not outer.specs[0]:
                break
            inner.append(node)
            node = outer
        nesting = self._known.get(node) or Nesting(node, 0, node.specs[0].like(), 0)
        for node in reversed(inner):
            spec, offset = SLICE.infer(nesting.spec, *node.attrs)
            nesting = self._known[node] = Nesting(nesting.outermost, nesting.depth + 1, spec, nesting.offset + offset)
        return nesting
