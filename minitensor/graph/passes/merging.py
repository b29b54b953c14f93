"""Gives a kernel the work of later ops on the same elements, however many results that makes.

A product takes the pointwise ops after it, and a convolution's input gradient takes batch norm's sums, whose order that
changes. The rest is for a GPU. There a large pointwise op takes others that read what it writes or reads, and so do
layer norm's statistics. Any product, and layer norm's gradient, take sums over their columns. A sum takes the pointwise
ops on its results.
"""

import heapq
from dataclasses import replace

from minitensor.graph.bundling import Schedule, bundled, can_bundle
from minitensor.graph.ir import Node, Program, Value
from minitensor.graph.passes.memory_plan import overwritable
from minitensor.ops.fusion.bundle import ops_in
from minitensor.ops.fusion.products import (
    CONV2D_FUSED,
    CONV2D_INPUT_GRAD_FUSED,
    CONV2D_STATISTICS,
    LINEAR_FUSED,
    LINEAR_PACKED,
)
from minitensor.ops.math.matmul import LINEAR, MATMUL, MM
from minitensor.ops.math.reduction import SUM
from minitensor.ops.nn.batch_norm import BATCH_NORM_GRAD_SUMS, BATCH_STATISTICS, CHANNEL_SUM
from minitensor.ops.nn.convolution import CONV2D, CONV2D_INPUT_GRAD
from minitensor.ops.nn.layer_norm import LAYER_NORM, LAYER_NORM_AFFINE_GRAD, LAYER_NORM_GRAD, LAYER_STATISTICS
from minitensor.vm.fusion import Read, can_give
from minitensor_kernels.dtypes import is_half
from minitensor_kernels.window import Axis

_MATRIX_PRODUCTS = {LINEAR, LINEAR_FUSED, LINEAR_PACKED, MATMUL, MM}
_PRODUCTS = {*_MATRIX_PRODUCTS, CONV2D, CONV2D_FUSED, CONV2D_INPUT_GRAD, CONV2D_INPUT_GRAD_FUSED}
_CHANNEL_SUMS = {CHANNEL_SUM, BATCH_NORM_GRAD_SUMS}
_END_IN_SUMS = {SUM, BATCH_STATISTICS, CONV2D_STATISTICS, *_CHANNEL_SUMS}

_LARGE = 1 << 20  # bytes. Smaller pointwise ops are left to be batched
_LEAST_PRODUCT = 256 << 10  # bytes. On the CPU, a smaller result is still in the cache for the next op
_REACH = 32  # nodes. A result that was made any earlier than it is needed would be kept for too long
_MOST = 3  # maps, sums, or maps of sums in one kernel, whose operands then still fit in registers


def ends_in_sums(node: Node) -> bool:
    """Whether it is a convolution that can take sums on the CPU: the input gradient of a large pointwise one."""
    is_large = node.outputs[0].nbytes >= _LARGE
    return node.op in (CONV2D_INPUT_GRAD, CONV2D_INPUT_GRAD_FUSED) and is_large and node.attrs[1] == (Axis(1), Axis(1))


def _is_product(node: Node) -> bool:
    """Whether its kernel can take on a map."""
    if node.is_on_gpu:
        return node.op in _PRODUCTS and is_half(node.specs[0].dtype.name)
    if ends_in_sums(node):
        return True
    return node.op in _MATRIX_PRODUCTS and node.inputs[1].spec.ndim == 2 and node.outputs[0].nbytes >= _LEAST_PRODUCT


def _is_map_of(node: Node, count: int) -> bool:
    """Whether it is one pass over so many elements."""
    if not can_give(node.term.op) or node.specs[0].numel != count:
        return False
    return all(op.takes_expressions or op is LAYER_NORM for op in ops_in(node.op, node.attrs))


def _sums_columns(node: Node, head: Node) -> bool:
    spec = head.specs[0]
    if head.outputs[0].tag:
        return node.term.op in _CHANNEL_SUMS
    if node.op is LAYER_NORM_AFFINE_GRAD:
        return head.op not in _PRODUCTS and node.inputs[0].spec.like(dtype=spec.dtype) is spec
    if node.op is not SUM or (summed := node.inputs[0].spec).numel != spec.numel or not summed.is_contiguous:
        return False
    return summed.shape[-1:] == spec.shape[-1:] and node.attrs[0] == tuple(range(summed.ndim - 1))


class _Kernel:
    """A node with the maps over its elements, then the sums, and then the maps of those."""

    def __init__(self, schedule: Schedule, head: int) -> None:
        self._schedule, self._first, self._head = schedule, head, schedule.nodes[head]
        self.maps, self.sums, self.endings = list[int](), list[int](), list[int]()
        self._totals: dict[Value, int] = {}  # with their sizes
        self._candidates: list[int] = []
        self._takes_sums = _is_product(self._head) or LAYER_NORM_GRAD in ops_in(self._head.op, self._head.attrs)
        self._count = (self._head.inputs[0].spec if self._head.op is LAYER_STATISTICS else self._head.specs[0]).numel
        self._note(head, self._head.term.op in _END_IN_SUMS)
        while self._candidates:
            if (place := heapq.heappop(self._candidates)) not in self.members:
                self._try(place)

    @property
    def members(self) -> list[int]:
        return [self._first, *sorted(self.maps), *sorted(self.sums), *sorted(self.endings)]

    def _note(self, place: int, makes_totals: bool) -> None:
        """Makes candidates of the nodes that read a member's results, or what it goes through whole."""
        node = self._schedule.nodes[place]
        if makes_totals:
            first = 1 if node.op is CONV2D_STATISTICS else 0
            sizes = (spec.numel for spec in node.specs[first:])
            self._totals.update(zip(values := [*node.outputs[first:]], sizes, strict=True))
        else:
            whole = (read.memory for read in node.reads if read.spec.numel == self._count)
            values = [node.outputs[0], *(() if _is_product(node) else whole)]
        for reader in (reader for value in values for reader in self._schedule.uses.readers[value]):
            if abs(reader - place) <= _REACH:
                heapq.heappush(self._candidates, reader)

    def _stage_for(self, node: Node) -> list[int] | None:
        if sizes := [self._totals[value] for value in node.sources if value in self._totals]:
            return self.endings if _is_map_of(node, sizes[0]) else None
        if _is_map_of(node, self._count):
            return self.maps
        can_take = self._takes_sums and (node.is_on_gpu or node.op is BATCH_NORM_GRAD_SUMS)
        return self.sums if can_take and _sums_columns(node, self._head) else None

    def _try(self, place: int) -> None:
        schedule, members = self._schedule, self.members
        if not schedule.is_free(place) or (node := schedule.nodes[place]).targets or not can_bundle(node):
            return
        stage, is_needed_by_member = self._stage_for(node), not schedule.neighbours(place)[1].isdisjoint(members)
        if stage is None or len(stage) == _MOST or is_needed_by_member or node.phase != self._head.phase:
            return
        if schedule.meeting_place([*members, place]) is not None:
            stage.append(place)
            self._note(place, stage is not self.maps)

    def bundle(self) -> Node:
        """A product that only one map reads lies where that map writes, for devices that have to store it."""
        schedule, members, homes = self._schedule, self.members, dict[Value, Read]()
        results, product = schedule.results_of(members), self._head.outputs[0]
        if len(readers := schedule.uses.readers[product]) == 1 and readers[0] in self.maps:
            reader = schedule.nodes[readers[0]]
            if product in overwritable(reader) and reader.result() in results:
                homes[product] = self._head.result()._replace(memory=reader.outputs[0])
        nodes = tuple(schedule.nodes[place] for place in members)
        return replace(bundled(nodes, results, homes), separately=() if self._head.is_on_gpu or self.sums else nodes)


def _can_lead(node: Node) -> bool:
    is_large_map = can_give(node.term.op) and node.outputs[0].nbytes >= _LARGE
    return node.is_on_gpu and (is_large_map or node.term.op in (*_END_IN_SUMS, LAYER_STATISTICS))


def merge_into_kernels(program: Program) -> Program:
    schedule = Schedule(program)
    # On the CPU a map goes to the last product that it reads, so that no earlier one has to wait for it.
    order = sorted(enumerate(program.nodes), key=lambda each: each[0] if each[1].is_on_gpu else -each[0])
    for leads in (_is_product, _can_lead):
        for place, node in order:
            if schedule.is_free(place) and can_bundle(node) and not node.targets and leads(node):
                kernel = _Kernel(schedule, place)
                if len(kernel.members) > 1 and (kernel.sums or node.is_on_gpu or not ends_in_sums(node)):
                    schedule.gather(kernel.members, kernel.bundle())
    return program.with_nodes(schedule.finished())
