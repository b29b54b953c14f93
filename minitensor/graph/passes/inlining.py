"""Makes one pass of a fold along rows, or of a join, and the pointwise ops around it.

Norms and softmax are the first kind however they are spelled, and so are their gradients, with the sums down the
columns for their weights. A rotary embedding is the second kind, and its gradient too, whose joins are slices laid into
zeros. Joins change no bit. A fold may add its terms in another order, which depends on shapes alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from minitensor.graph.bundling import Schedule, bundled, can_bundle
from minitensor.graph.ir import Node, Program, Value
from minitensor.ops.fusion.bundle import INLINED, ops_in
from minitensor.ops.math.reduction import SUM, element_count
from minitensor.ops.nn.layer_norm import LAYER_NORM, LAYER_NORM_GRAD, LAYER_NORM_GRADS, LAYER_STATISTICS
from minitensor.ops.tensor.creation import FULL
from minitensor.ops.tensor.joining import CAT, STACK
from minitensor.vm.copies import CLONE, CONTIGUOUS, COPY_
from minitensor.vm.fusion import Read, can_give

# The ops whose kernels only map, and fold the rows along their `dims`.
_FOLDS = {
    "sum", "mean", "amax", "amin", "extreme_grad", "max", "min", "var", "var_grad", "std", "std_grad", "norm", "p_norm",
    "norm_grad", "logsumexp", "logsumexp_grad", "softmax", "softmax_grad", "log_softmax", "log_softmax_grad",
}  # fmt: skip
_LAYER_FOLDS = {LAYER_STATISTICS, LAYER_NORM_GRAD, LAYER_NORM_GRADS}  # on a GPU, merging gives these their neighbours

_REACH = 32  # nodes. A result that was made any earlier than it is needed would be kept for too long
_MOST_OPS, _MOST_PARTS = 32, 4
_LONGEST_ROW = 1 << 18


def _is_map(node: Node) -> bool:
    ops = ops_in(node.op, node.attrs)
    is_pointwise = can_give(node.term.op) and all(op.takes_expressions or op is LAYER_NORM for op in ops)
    return (is_pointwise or node.op is CONTIGUOUS) and not node.targets


def _can_inline(node: Node) -> bool:
    specs = *node.specs, *(read.spec for read in node.reads)
    return can_bundle(node) and all(spec.dtype.has_kernels for spec in specs)


class _Group(ABC):
    """It grows from a first node, by all that suit it and can run at one place."""

    def __init__(self, schedule: Schedule, first: int) -> None:
        self._schedule, self._nodes, self._uses, self._first = schedule, schedule.nodes, schedule.uses, first
        self.members: set[int] = set()

    @abstractmethod
    def _neighbours(self, node: Node) -> Iterator[int]: ...

    @abstractmethod
    def _suits(self, place: int) -> bool: ...

    def _unit(self, place: int) -> set[int]:
        """The nodes that join only together with this one."""
        return {place}

    def _is_inside(self, value: Value) -> bool:
        return self._uses.maker.get(value) in self.members

    def _try(self, place: int) -> bool:
        schedule = self._schedule
        if abs(place - self._first) > _REACH or not (schedule.is_free(place) and self._suits(place)):
            return False
        unit, phase = self._unit(place), self._nodes[self._first].phase
        if not all(schedule.is_free(x) and self._nodes[x].phase == phase and _can_inline(self._nodes[x]) for x in unit):
            return False
        count = sum(len(ops_in(self._nodes[x].op, self._nodes[x].attrs)) for x in self.members | unit)
        if count > _MOST_OPS or schedule.meeting_place(self.members | unit) is None:
            return False
        self.members |= unit
        return True

    def grow(self) -> bool:
        """Says whether it has more than it began with."""
        has_grown = self._try(self._first)
        size = len(self.members)
        while has_grown:
            around = {x for place in self.members for x in self._neighbours(self._nodes[place])}
            has_grown = sum(self._try(place) for place in sorted(around) if place not in self.members) > 0
        return len(self.members) > size


def _rows_of(node: Node) -> tuple[int, int, int] | None:
    """A fold's input as [before, folded, after], if it lies so and has rows that a kernel could keep at hand."""
    if not (node.op.name in _FOLDS or (node.op in _LAYER_FOLDS and not node.is_on_gpu)):
        return None
    x, dims = max(node.reads, key=lambda read: (read.spec.ndim, read.spec.numel)), node.attrs[0]
    spec, dims = x.spec, dims if isinstance(dims, tuple) else (dims,)
    if not dims or not dims[0] or dims[-1] - dims[0] >= len(dims) or not spec.is_contiguous or x.tag or not spec.numel:
        return None
    length, before = element_count(spec, dims), element_count(spec, tuple(range(dims[0])))
    return (before, length, spec.numel // (before * length)) if 1 < length <= _LONGEST_ROW else None


class _Rows(_Group):
    def __init__(self, schedule: Schedule, first: int, rows: tuple[int, int, int]) -> None:
        super().__init__(schedule, first)
        self._rows, self._number, self._count = rows, rows[0] * rows[2], rows[0] * rows[1] * rows[2]

    def _neighbours(self, node: Node) -> Iterator[int]:
        whole = [read.memory for read in node.reads if read.spec.numel == self._count and 0 not in read.spec.strides]
        yield from (self._uses.maker[value] for value in whole if value in self._uses.maker)
        yield from (place for value in (*whole, *node.outputs) for place in self._uses.readers[value])

    def _sums_columns(self, node: Node) -> bool:
        if node.op is not SUM or not (spec := node.inputs[0].spec).is_contiguous or spec.numel != self._count:
            return False
        dims = node.attrs[0]
        return dims == tuple(range(len(dims) or 1)) and (element_count(spec, dims), 1) == self._rows[::2]

    def _holds_column_sums(self, value: Value) -> bool:
        maker = self._nodes[self._uses.maker[value]]
        return self._sums_columns(maker) or (maker.op is LAYER_NORM_GRADS and value is not maker.outputs[0])

    def _follows_rows(self, read: Read) -> bool:
        spec = read.spec
        if self._is_inside(read.memory):
            is_whole = spec.is_contiguous and spec.extent == read.memory.nbytes
            is_of_rows = spec.extent == self._number * spec.dtype.itemsize == read.memory.nbytes
            return (is_whole or is_of_rows) and not self._holds_column_sums(read.memory)
        return not read.tag and (spec.numel < 2 or spec.shape[-1] == 1 or spec.strides[-1] < 2)

    def _suits(self, place: int) -> bool:
        node = self._nodes[place]
        if not all(map(self._follows_rows, node.reads)):
            return False
        readers = [self._nodes[at] for x in node.outputs for at in self._uses.readers[x] if at in self.members]
        if _rows_of(node) == self._rows or self._sums_columns(node):
            return not readers
        spec = node.specs[0]
        if not _is_map(node) or not spec.is_contiguous or node.outputs[0].tag:
            return False
        if spec.numel == self._count:
            reads = (read for reader in readers for read in reader.reads if read.memory is node.outputs[0])
            return all(read.spec.is_contiguous and read.spec.numel == spec.numel for read in reads)
        return spec.numel == self._number and any(map(self._is_inside, node.sources))


def fuse_rows(program: Program) -> Program:
    schedule = Schedule(program)
    for place, node in enumerate(program.nodes):
        if (rows := _rows_of(node)) and (group := _Rows(schedule, place, rows)).grow():
            members = sorted(group.members)
            if results := schedule.results_of(members):
                schedule.gather(members, replace(bundled([program.nodes[x] for x in members], results), op=INLINED))
    return program.with_nodes(schedule.finished())


class _Joins(_Group):
    def __init__(self, schedule: Schedule, first: int) -> None:
        super().__init__(schedule, first)
        self._count = self._size_of(self._nodes[first])

    @staticmethod
    def _size_of(node: Node) -> int:
        return node.outputs[0].nbytes // node.specs[0].dtype.itemsize

    def _neighbours(self, node: Node) -> Iterator[int]:
        yield from (self._uses.maker[value] for value in node.sources if value in self._uses.maker)
        yield from self._uses.readers[node.outputs[0]]

    def _is_join(self, place: int) -> bool:
        node = self._nodes[place]
        if node.op is not COPY_:
            return node.op in (CAT, STACK) and len(node.inputs) <= _MOST_PARTS
        (target, source), filling = node.inputs, self._uses.node_of(node.inputs[0].memory)
        if not filling or filling.op is not FULL or self._uses.readers[target.memory] != [place] or target.tag:
            return False
        return type(source) is Read and source.spec.shape == target.spec.shape and source.memory is not target.memory

    def _unit(self, place: int) -> set[int]:
        return {place, *(self._uses.maker[value] for value in self._nodes[place].targets)}

    def _reads_once(self, node: Node, value: Value) -> bool:
        """Broadcasting a value would compute each element many times."""
        specs = [read.spec for read in node.reads if read.memory is value]
        repeats = any(size > 1 and not step for x in specs for size, step in zip(x.shape, x.strides, strict=True))
        return not repeats and not (_is_map(node) and any(spec.numel != node.specs[0].numel for spec in specs))

    def _suits(self, place: int) -> bool:
        node, readers = self._nodes[place], self._uses.readers[self._nodes[place].outputs[0]]
        if not (_is_map(node) or self._is_join(place)) or node.outputs[0] in self._uses.overwriter:
            return False
        if place == self._first:
            return True
        if self.members.issuperset(readers):
            return all(self._reads_once(self._nodes[reader], node.outputs[0]) for reader in readers)
        inside = [value for value in node.sources if self._is_inside(value)]
        is_alike = _is_map(node) and node.specs[0].numel == self._count
        return bool(is_alike and inside) and all(self._reads_once(node, value) for value in inside)

    def pays(self) -> bool:
        """Slices in zeros must stay inside, and meet other tensors. Those that only add up are left to `join_views`."""
        slices = [self._nodes[place] for place in self.members if self._nodes[place].op is COPY_]
        if not all(self.members.issuperset(self._uses.readers[node.outputs[0]]) for node in slices):
            return False
        maps = [self._nodes[place] for place in self.members if _is_map(self._nodes[place])]
        whole = (node for node in maps if node.specs[0].numel == self._count)
        meets_others = any(not self._is_inside(value) for node in whole for value in node.sources)
        return meets_others or self._nodes[self._first].op is not COPY_

    def node(self) -> Node:
        """A slice that is laid into a filling becomes a copy whose home is there."""
        members, nodes, homes = sorted(self.members), list[Node](), dict[Value, Read]()
        for node in (self._nodes[place] for place in members):
            if node.op is FULL:
                nodes.append(replace(node, outputs=self._nodes[self._uses.overwriter[node.outputs[0]]].outputs))
            elif node.op is COPY_:
                target, source = node.inputs
                nodes.append(node.beside(CLONE, [source], (target.spec.dtype,)))
                homes[nodes[-1].outputs[0]] = target._replace(memory=node.outputs[0])
            else:
                nodes.append(node)
        return replace(bundled(nodes, self._schedule.results_of(members), homes), op=INLINED)


def fuse_joins(program: Program) -> Program:
    schedule = Schedule(program)
    for place, node in enumerate(program.nodes):
        if node.op in (CAT, STACK, COPY_) and (group := _Joins(schedule, place)).grow() and group.pays():
            schedule.gather(group.members, group.node())
    return program.with_nodes(schedule.finished())
