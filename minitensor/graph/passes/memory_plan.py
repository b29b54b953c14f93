"""Gives every temporary and every workspace a place in one arena on each device."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from minitensor.base.devices import device
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.graph.ir import Node, Uses, Value
from minitensor.memory.allocator import ALIGNMENT
from minitensor.ops.fusion.bundle import BUNDLE
from minitensor.ops.fusion.products import CONV2D_FUSED, CONV2D_INPUT_GRAD_FUSED, CONV2D_PACKED
from minitensor.vm.fusion import Read, reads_in
from minitensor_kernels.cpu.plan import CpuPlan
from minitensor_kernels.layout import round_up
from minitensor_kernels.window import Axis

_MOST_GAPS = 1 / 16  # of the live bytes


@dataclass(eq=False, slots=True)
class Block:
    """Bytes that are in use from one node to another. Values that take each other's place share one."""

    device: device
    size: int
    first: int
    last: int
    offset: int = 0


def _layout(read: Read) -> tuple[object, ...]:
    return read.offset, read.spec.shape, (read.tag or read.spec).strides, read.spec.dtype.itemsize


def _is_alike(read: Read, node: Node) -> bool:
    return read.memory.nbytes == node.outputs[0].nbytes and _layout(read) == _layout(node.result())


def _residual_place(op: Op, attrs: tuple[Any, ...], x: Spec) -> int | None:
    """Among the inputs of a CPU convolution that reads each element of it just before storing that of its result."""
    if op not in (CONV2D_FUSED, CONV2D_PACKED, CONV2D_INPUT_GRAD_FUSED) or x.device.type != "cpu":
        return None
    is_pointwise = attrs[op.attrs.split().index("window")] == (Axis(1), Axis(1))
    return op.inputs.split().index("residual") if is_pointwise and x.shape[1] <= CpuPlan.in_place_depth else None


def _spent_residual(node: Node) -> Read | None:
    """Such a residual, if nothing else in the node reads it. A bundle's convolution must fill its first result."""
    if node.op is not BUNDLE:
        place = _residual_place(node.op, node.attrs, node.reads[0].spec) if node.reads else None
    else:
        first, slots = node.attrs[0][0], [view.slot for part in node.attrs[0] for view in part.inputs]
        fills = not node.targets and first.inputs and first.outputs[0].slot == len(node.inputs)
        place = _residual_place(first.op, first.attrs, first.inputs[0].spec) if fills else None
        place = first.inputs[place].slot if place and slots.count(first.inputs[place].slot) == 1 else None
    residual = None if place is None else node.inputs[place]
    return residual if residual and sum(x.memory is residual.memory for x in node.reads) == 1 else None


def overwritable(node: Node) -> list[Value]:
    """The inputs over which a node could write its first result."""
    if residual := _spent_residual(node):
        return [residual.memory] if _is_alike(residual, node) else []
    if node.op.is_variadic and node.term.op is node.op:
        return []
    fits: dict[Value, bool] = {}
    for read, is_elementwise in reads_in(node.term):
        fits[read.memory] = fits.get(read.memory, True) and is_elementwise and _is_alike(read, node)
    return [value for value, does_fit in fits.items() if does_fit]


class MemoryPlan:
    """`given` are filled from outside, each from some place on. `outside` have storages of their own.

    `lent` are read from outside too, each until some place.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        workspaces: Sequence[int],
        given: Mapping[Value, int],
        outside: Collection[Value],
        results: Sequence[Read],
        lent: Mapping[Value, int],
    ) -> None:
        self.uses = uses = Uses.of(nodes, results)
        self._steps = len(nodes) + 2
        self.blocks = {x: _block(x.device, x.nbytes, first, uses.last(x)) for x, first in given.items()}
        self.workspaces: dict[int, Block] = {}
        for place, (node, workspace) in enumerate(zip(nodes, workspaces, strict=True)):
            heirs = dict(zip(node.outputs, node.targets, strict=False))
            if not heirs and node.outputs[0] not in outside:
                spent = (x for x in overwritable(node) if x in self.blocks and uses.last(x) == place and x not in lent)
                heirs = dict(zip(node.outputs[:1], spent, strict=False))
            for value in node.outputs:
                if heirs.get(value) in self.blocks:
                    self.blocks[value] = self.blocks[heirs[value]]
                    self.blocks[value].last = uses.last(value)
                elif value not in heirs and value not in outside:
                    self.blocks[value] = _block(value.device, value.nbytes, place, uses.last(value))
            if workspace:
                self.workspaces[place] = _block(node.specs[0].device, workspace, place, place)
        for value, last in lent.items():
            self.blocks[value].last = max(self.blocks[value].last, last)

    def _by_device(self) -> dict[device, list[Block]]:
        blocks = defaultdict(list)
        for block in dict.fromkeys([*self.blocks.values(), *self.workspaces.values()]):
            blocks[block.device].append(block)
        return blocks

    def live_peaks(self) -> dict[device, int]:
        """What the arenas would need with no gaps."""
        peaks = {}
        for where, blocks in self._by_device().items():
            changes = [0] * (self._steps + 1)
            for block in blocks:
                changes[block.first + 1] += block.size
                changes[block.last + 2] -= block.size
            peaks[where] = max(accumulate(changes))
        return peaks

    def pack(self, tries: int = 1) -> dict[device, int]:
        """Place each block as low as it can go, in order of its area in bytes and time. Returns the arenas' sizes.

        If that leaves wide gaps, each further try first places the blocks that stuck out.
        """
        sizes: dict[device, int] = {}
        peaks = self.live_peaks()
        for where, blocks in self._by_device().items():
            blocks.sort(key=lambda x: -x.size * math.sqrt(x.last - x.first + 1))
            for _ in range(tries):
                occupancy = _Occupancy(self._steps)
                ends = {x: occupancy.claim(x.first + 1, x.last + 2, x.size) + x.size for x in blocks}
                if (size := max(ends.values())) < sizes.get(where, math.inf):
                    sizes[where] = size
                    for block, end in ends.items():
                        block.offset = end - block.size
                if size <= peaks[where] * (1 + _MOST_GAPS):
                    break
                blocks.sort(key=lambda x: ends[x] <= peaks[where])
        return sizes


def _block(where: device, nbytes: int, first: int, last: int) -> Block:
    return Block(where, round_up(nbytes, ALIGNMENT), first, last)


class _Occupancy:
    """A segment tree over time, so that a claim looks at few lists of ranges, however many blocks are alive.

    A list holds the starts and the ends of disjoint ranges of bytes, in order.
    """

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()
        self._throughout: defaultdict[int, list[int]] = defaultdict(list)  # by node: what is taken for all of its time
        self._at_some_time: defaultdict[int, list[int]] = defaultdict(list)

    def claim(self, start: int, stop: int, size: int) -> int:
        within, low, high = [], start + self._leaves, stop + self._leaves
        while low < high:
            within += [low] * (low & 1) + [high - 1] * (high & 1)
            low, high = (low + 1) >> 1, high >> 1
        above = {node >> shift for node in within for shift in range(1, node.bit_length())}
        taken = [self._at_some_time[node] for node in within] + [self._throughout[node] for node in above]
        offset = 0
        for begin, end in sorted(span for edges in taken for span in zip(edges[::2], edges[1::2], strict=True)):
            if begin - offset >= size:
                break
            offset = max(offset, end)
        if size:
            for edges in [self._throughout[node] for node in within] + [
                self._at_some_time[x] for x in (*within, *above)
            ]:
                first, last = bisect_left(edges, offset), bisect_right(edges, offset + size)
                edges[first:last] = [offset] * (not first & 1) + [offset + size] * (not last & 1)
        return offset
