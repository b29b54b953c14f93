"""Makes one op of a linear layer, the cross-entropy of its logits, and their gradients, so that no logits are held.

Between the two, the logits may be viewed, copied and widened, and some of their rows left out. Nothing else may read
them or their gradient. Logits that would make a single chunk stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import may_overlap_itself
from minitensor.graph.ir import Node, Program, Uses, Value, uses_in
from minitensor.graph.regions import moved
from minitensor.ops.math.matmul import LINEAR, MATMUL, MM
from minitensor.ops.math.reduction import SUM
from minitensor.ops.nn.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRAD
from minitensor.ops.nn.linear_cross_entropy import LINEAR_CROSS_ENTROPY, NO_GRADS, chunking
from minitensor.ops.nn.quantized import QUANTIZED_LINEAR
from minitensor.ops.tensor.creation import FULL
from minitensor.ops.tensor.views import view_strides
from minitensor.vm.copies import CLONE, CONTIGUOUS, COPY_
from minitensor.vm.fusion import Read
from minitensor_kernels import layout

_COPIES, _PRODUCTS = (CLONE, CONTIGUOUS), (MATMUL, MM)


class _Mismatch(Exception):
    """The loss is to stay as it is."""


def _require(holds: object) -> None:
    if not holds:
        raise _Mismatch


def _viewed(read: Read, shape: Sequence[int], strides: Sequence[int]) -> Read:
    return read._replace(spec=read.spec.viewed(shape, strides))


def _with_shape(read: Read, shape: Sequence[int]) -> Read | None:
    strides = view_strides(read.spec, tuple(shape))
    return None if strides is None else _viewed(read, shape, strides)


def _moved_last(read: Read, dim: int) -> Read:
    """For a matrix and its dimension 0, that is the transpose."""
    return _viewed(read, *((*x[:dim], *x[dim + 1 :], x[dim]) for x in (read.spec.shape, read.spec.strides)))


def _elements(read: Read) -> tuple[Any, ...]:
    """The same for any two views that go through the same elements in the same order."""
    spec = read.spec
    return read.memory, read.offset, spec.dtype, layout.coalesce(spec.shape, [spec.strides], range(spec.ndim))


def _followed(read: Read, whole: Read, other: Read) -> Read:
    """A part of `whole`, as the same part of another tensor of its shape."""
    _require(not (whole.offset or whole.tag or other.tag) and whole.spec.extent == whole.memory.nbytes)
    _require(whole.spec.shape == other.spec.shape)
    found = other if _elements(read) == _elements(whole) else moved(read, whole.spec, other)
    _require(found)
    return found or read


class _Head:
    """A loss with all that makes its logits and uses their gradient. Raises `_Mismatch` for any other."""

    def __init__(self, loss: Node, uses: Uses) -> None:
        self._loss, self._uses = loss, uses
        self._dropped = {loss}
        self._made: dict[int, Node] = {}  # the node that makes each factor's gradient
        logits, (dim,) = loss.inputs[0], loss.attrs
        self._classes, self._gradient = logits.spec.shape[dim], self._find_gradient()
        self._product, self._rows = self._find_product(_moved_last(logits, dim))
        x, weight, *bias = self._product.inputs
        self._factors = x, weight if bias else _moved_last(weight, 0), *(bias or [None])
        self._count = math.prod(x.spec.shape[:-1])
        size, sums_wide = chunking(x.spec, self._classes)
        _require(size < self._count)
        self._attrs = self._classes, size, sums_wide
        if self._gradient:
            held = _moved_last(self._gradient.result(), dim)
            self._follow_gradient(_with_shape(held, self._rows.spec.shape) or held)
        _require(uses.last_until(self._product.sources) > uses.maker[(self._gradient or loss).outputs[0]])

    def _readers(self, value: Value) -> list[Node]:
        """Those of a value that is to vanish."""
        _require(value not in self._uses.overwriter and self._uses.last(value) < len(self._uses.nodes))
        return [self._uses.nodes[place] for place in self._uses.readers[value]]

    def _find_gradient(self) -> Node | None:
        logits, *target = self._loss.inputs
        readers = {node for value in self._loss.outputs[1:] for node in self._readers(value)}
        _require(len(readers) <= 1 and set(self._readers(logits.memory)) == {self._loss, *readers})
        for node in readers:
            _require(node.op is CROSS_ENTROPY_GRAD and node.inputs[1:] == (logits, *self._loss.results[1:], *target))
        self._dropped |= readers
        return readers.pop() if readers else None

    def _find_product(self, logits: Read) -> tuple[Node, Read]:
        """With the rows of its result that the loss reads, in order."""
        while (maker := self._uses.node_of(logits.memory)) and maker.op in _COPIES:
            source = maker.inputs[0]
            _require(maker.specs[0].dtype in (source.spec.dtype, dtypes.widened(source.spec.dtype)))
            _require(self._readers(source.memory) == [maker])
            logits = _followed(logits, maker.result(), source)
            self._dropped.add(maker)
        if maker is None or maker.op not in (LINEAR, QUANTIZED_LINEAR, *_PRODUCTS):
            raise _Mismatch
        (x, weight, *_), (*sizes, classes), (*steps, step) = maker.inputs, logits.spec.shape, logits.spec.strides
        _require(not maker.attrs[1] if maker.op is QUANTIZED_LINEAR else weight.spec.ndim == 2)
        _require(x.spec.ndim >= 2 and not (x.tag or may_overlap_itself(logits.spec)))
        _require(classes == self._classes == maker.specs[0].shape[-1] and step == 1 and logits.spec.numel)
        _require(not any(stride % classes for size, stride in zip(sizes, steps, strict=True) if size > 1))
        _require(logits.offset % (classes * logits.spec.dtype.itemsize) == 0)
        self._dropped.add(maker)
        return maker, logits

    def _follow_gradient(self, held: Read) -> None:
        """`held` are the gradients of the rows that the loss read. Any others in its value are zeros."""
        _require(held.spec.dtype in (kind := self._rows.spec.dtype, dtypes.widened(kind)))
        for node in self._readers(held.memory):
            self._dropped.add(node)
            if node.op in _COPIES:
                self._follow_gradient(_followed(held, node.inputs[0], node.result()))
            elif node.op is COPY_:
                target, source = node.inputs
                zeros = self._uses.node_of(target.memory)
                _require(zeros and zeros.op is FULL and zeros.inputs == (0,))
                _require(self._uses.readers[target.memory] == [self._uses.maker[node.outputs[0]]])
                self._follow_gradient(_followed(held, source, target._replace(memory=node.outputs[0])))
            else:
                factor, whole = self._use_of(node, held.memory)
                _require(whole.spec.dtype is kind and whole.spec.numel == self._count * self._classes)
                _require(whole.spec.shape[-1] == self._classes and self._made.setdefault(factor, node) is node)
                found = _followed(
                    held, whole, _viewed(self._product.result(), whole.spec.shape, whole.spec.like().strides)
                )
                _require(_elements(found) == _elements(self._rows))

    def _use_of(self, node: Node, gradient: Value) -> tuple[int, Read]:
        """The place of the factor whose gradient it makes, and that of the logits as it reads it, by rows."""
        (x, weight, bias), first = self._factors, node.inputs[0]
        if node.op is SUM:
            _require(
                bias and node.attrs[0] == tuple(range(first.spec.ndim - 1)) and node.specs[0].dtype is x.spec.dtype
            )
            return 2, first
        if node.op is QUANTIZED_LINEAR:
            _require(node.inputs[1:] == (weight, None) and node.attrs[1])
            return 0, first
        _require(node.op in _PRODUCTS and node.inputs[1].spec.ndim == 2)
        second = node.inputs[1]
        if first.memory is gradient and second == weight:
            return 0, first
        _require(first.spec.ndim == 2)
        whole, rows = (_moved_last(first, 0), second) if first.memory is gradient else (second, _moved_last(first, 0))
        if rows.memory is not x.memory and (copy := self._uses.node_of(rows.memory)) and copy.op is CONTIGUOUS:
            rows = _followed(rows, copy.result(), copy.inputs[0])
        _require(_elements(rows) == _elements(x))
        return 1, whole

    # Rewriting

    def _add(self, op: Op, inputs: Sequence[Any], attrs: tuple[Any, ...] = ()) -> Node:
        self._nodes.append(self._model.beside(op, inputs, attrs))
        return self._nodes[-1]

    def _reshaped(self, read: Read, shape: Sequence[int]) -> Read:
        return _with_shape(read, shape) or self._reshaped(self._add(CONTIGUOUS, [read]).result(), shape)

    def _chosen(self, column: Read) -> Read:
        """Of a number for each row of the product, those of the rows that the loss reads."""
        spec, first = self._rows.spec, self._rows.offset // self._rows.spec.dtype.itemsize // self._classes
        chosen = _viewed(column, spec.shape[:-1], [stride // self._classes for stride in spec.strides[:-1]])
        return chosen._replace(offset=first * column.spec.dtype.itemsize)

    def _reads_all_rows(self) -> bool:
        return _elements(self._rows) == _elements(self._product.result())

    def _spread(self, read: Read) -> Read:
        """The reverse. Rows that the loss leaves out get zeros."""
        if self._reads_all_rows():
            return self._reshaped(read, (self._count, 1))
        source, spec = self._reshaped(read, self._rows.spec.shape[:-1]), read.spec.like((self._count, 1))
        column = self._add(FULL, [0], (spec,)).result()
        target, filled = self._chosen(column), column.memory.twin()
        copy = replace(
            self._model, op=COPY_, attrs=(), inputs=(target, source), outputs=(filled,), specs=(target.spec,)
        )
        self._nodes.append(copy)
        return filled.read(spec)

    def rewritten(self, program: Program) -> Program:
        """The loss and its gradient each become a call of the fused op."""
        (x, weight, bias), (_, labels, class_weight, smoothing) = self._factors, self._loss.inputs
        self._model, self._nodes = self._loss, list[Node]()
        placed, same = {self._loss: self._nodes}, {}
        class_weight = class_weight and self._reshaped(class_weight, (self._classes,))
        inputs = [self._reshaped(x, (self._count, x.spec.shape[-1])), weight, bias, self._spread(labels)]
        inputs += class_weight, smoothing
        losses = self._add(LINEAR_CROSS_ENTROPY, [*inputs, None], (*self._attrs, NO_GRADS)).result()
        losses = losses if self._reads_all_rows() else self._add(CONTIGUOUS, [self._chosen(losses)]).result()
        same[self._loss.outputs[0]] = losses.memory
        if self._gradient:
            self._model, self._nodes = self._gradient, []
            placed[self._gradient], wanted = self._nodes, tuple(factor in self._made for factor in range(3))
            dlosses = self._spread(self._gradient.inputs[0])
            grads = self._add(LINEAR_CROSS_ENTROPY, [*inputs, dlosses], (*self._attrs, wanted)).results[1:]
            for factor, node in self._made.items():
                grad = grads[factor]
                if factor == 1 and self._uses.node_of(node.inputs[1].memory) in self._dropped:  # as for `x @ weight`
                    grad = self._add(CONTIGUOUS, [_moved_last(grad, 0)]).result()
                same[node.outputs[0]] = grad.memory
        nodes = (new for node in program.nodes for new in placed.get(node, () if node in self._dropped else [node]))
        return program.with_nodes(nodes, same)


def _joined(program: Program, loss: Node) -> Program:
    """A call for the gradients gives the losses too. So they wait for it, with all that reads them, if they can."""
    nodes, start = program.nodes, program.nodes.index(loss)
    early, late, made, read = list[Node](), list[Node](), set(loss.outputs), set[Value]()
    for place, node in enumerate(nodes[start + 1 :], start + 1):
        waits = not made.isdisjoint(node.sources)
        if node.op is LINEAR_CROSS_ENTROPY and node.inputs[:-1] == loss.inputs[:-1] and not waits:
            nodes = (*nodes[:start], *early, node, *late, *nodes[place + 1 :])
            return program.with_nodes(nodes, {loss.outputs[0]: node.outputs[0]})
        if (waits and node.targets) or not read.isdisjoint(node.targets):
            break
        (late if waits else early).append(node)
        if waits:
            made.update(node.outputs)
            read.update(node.sources)
    return program


def fuse_linear_losses(program: Program) -> Program:
    def maker_of(output: Value) -> Node:
        return next(node for node in program.nodes if node.outputs[0] is output)

    for output in [node.outputs[0] for node in program.nodes if node.op is CROSS_ENTROPY]:
        try:
            head = _Head(maker_of(output), uses_in(program))
        except _Mismatch:
            continue
        program = head.rewritten(program)
    for output in [x.outputs[0] for x in program.nodes if x.op is LINEAR_CROSS_ENTROPY and x.attrs[-1] == NO_GRADS]:
        program = _joined(program, maker_of(output))
    return program
