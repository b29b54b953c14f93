"""Checks a program: after each pass, and when one is loaded. No node of one that passes reads outside its values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from minitensor.base.spec import Spec
from minitensor.graph.ir import Node, Program, Value
from minitensor.vm.executor import Call
from minitensor.vm.fusion import Read, key_of
from minitensor.vm.preparing import infer
from minitensor.vm.transfer import TRANSFER


class InvalidProgram(RuntimeError):
    pass


def _require(holds: object, what: str) -> None:
    if not holds:
        raise InvalidProgram(what)


def _check_read(read: Read, alive: set[Value]) -> None:
    value, spec = read.memory, read.spec
    _require(value in alive, "reads a value that has not been made, or has been overwritten")
    _require(
        spec.device is value.device and read.tag is value.tag, "reads a value on another device or in another order"
    )
    _require(read.offset >= 0 and read.offset % spec.dtype.itemsize == 0, "reads at a misaligned offset")
    _require(not spec.numel or read.offset + spec.extent <= value.nbytes, "reads past the end of a value")
    _require(value.tag is None or (spec is value.tag.like() and not read.offset), "views a channels-last value")


class Verifier:
    """It remembers the nodes that it has passed, so that a pass pays only for what it changed."""

    def __init__(self) -> None:
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._passed: dict[Node, tuple[list[Value], list[Value]]] = {}

    def __call__(self, program: Program, after: str) -> Program:
        try:
            fixed = {*program.variables, *program.numbers}
            made = self._walk(program.prologue, set(program.variables))
            _require(made.issuperset([*program.folded, *program.variables]), "the prologue does not make its results")
            alive = fixed | {*program.folded, *(read.memory for read in program.inputs)}
            for read in program.inputs:
                _check_read(read, alive)
            alive = self._walk(program.nodes, alive)
            _require(alive.issuperset([*program.folded, *program.numbers]), "it writes to what it may only read")
            for read in program.results:
                _check_read(read, alive)
        except InvalidProgram as error:
            raise InvalidProgram(f"the graph is invalid after {after}: {error}") from None
        return program

    def _walk(self, nodes: Iterable[Node], alive: set[Value]) -> set[Value]:
        seen = set(alive)
        for place, node in enumerate(nodes):
            try:
                if node not in self._passed:
                    self._check(node, alive)
                    self._passed[node] = node.sources, node.targets
                sources, targets = self._passed[node]
                _require(alive.issuperset(sources), "reads a value that has not been made, or has been overwritten")
                _require(seen.isdisjoint(node.outputs), "makes a value for the second time")
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                raise InvalidProgram(f"node {place}, {node.op.name}: {error}") from None
            alive.difference_update(targets)
            alive.update(node.outputs)
            seen.update(node.outputs)
        return alive

    def _check(self, node: Node, alive: set[Value]) -> None:
        _require(node.op.kernel, "is a view")
        for read in node.reads:
            _check_read(read, alive)
        key = key_of(node.op, node.attrs, node.inputs)
        call = self._calls.get(key) or self._calls.setdefault(key, infer(key))
        _require(call.outputs == node.specs, "has outputs of other shapes or dtypes than its op gives")
        home = node.specs[0].device
        _require(node.op is TRANSFER or all(read.spec.device is home for read in node.reads), "mixes devices")
        layouts: list[tuple[int, Spec | None]] = [(x.nbytes, x.tag) for x in node.targets] or list(call.allocations)
        _require([(x.nbytes, x.tag) for x in node.outputs] == layouts, "has outputs of another size or order")
        _require(all(x.device is home for x in node.outputs), "has outputs on another device")
