"""A traced step, as flat data.

A `Value` is the contents of a storage at one time. A node reads values through `Read`s, each a spec and an offset, so
views need no nodes. A node that writes in place ends its targets' values and starts new ones on the same bytes, and
nothing may read the old ones afterwards. Order in the list is order in time.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from minitensor.base.devices import device
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.memory.allocator import ALIGNMENT
from minitensor.ops.fusion.bundle import ops_in
from minitensor.vm import fusion
from minitensor.vm.fusion import Read
from minitensor.vm.preparing import infer
from minitensor_kernels.layout import round_up

Phase = Literal["forward", "backward", "update"]


@dataclass(eq=False, slots=True)
class Value:
    nbytes: int
    device: device
    tag: Spec | None = None  # as on a vm-side storage

    @property
    def size(self) -> int:
        """The bytes that it takes of a budget."""
        return round_up(self.nbytes, ALIGNMENT)

    def twin(self) -> Value:
        return Value(self.nbytes, self.device, self.tag)

    def read(self, spec: Spec, offset: int = 0) -> Read:
        return Read(self, offset, spec, self.tag)


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    attrs: tuple[Any, ...]
    inputs: tuple[Any, ...]  # Reads, numbers and Nones
    outputs: tuple[Value, ...]  # for a write in place, one for each of `targets`
    specs: tuple[Spec, ...]
    phase: Phase = "forward"
    scope: str = ""  # the module that it was traced in
    is_recomputed: bool = False  # so that it is never merged with its original
    origin: str = ""  # for the error of an op that can fault: its module, and the user's line
    separately: tuple[Node, ...] = ()  # of a bundle: nodes that give its bits one at a time, in less room

    @property
    def reads(self) -> list[Read]:
        return [x for x in self.inputs if type(x) is Read]

    @property
    def sources(self) -> list[Value]:
        return list({x.memory: None for x in self.inputs if type(x) is Read})

    @property
    def targets(self) -> list[Value]:
        """The values that it overwrites."""
        count = self.op.mutates(*self.attrs) if callable(self.op.mutates) else self.op.mutates
        return list({x.memory: None for x in self.inputs[:count]}) if count else []

    @property
    def is_host_call(self) -> bool:
        """Whether Python does its work, in place and with effects outside the program, as a sum across ranks has."""
        return bool(self.op.host and self.op.mutates)

    @property
    def is_on_gpu(self) -> bool:
        """A launch costs microseconds there, and a product's kernel can take on any pointwise work."""
        return self.specs[0].device.type == "cuda"

    def result(self, place: int = 0) -> Read:
        return self.outputs[place].read(self.specs[place])

    @property
    def results(self) -> list[Read]:
        """Those on new bytes, so a write in place has none."""
        return [] if self.targets else list(map(Value.read, self.outputs, self.specs))

    @property
    def term(self) -> fusion.Term:
        return fusion.term_of(self.op, self.attrs, self.inputs, self.specs[0])

    def computing(self, term: fusion.Term) -> Node:
        """A fused node with the same outputs."""
        results = [(spec, value.tag) for spec, value in zip(self.specs, self.outputs, strict=True)]
        attrs, inputs = fusion.fuse(term, results)
        return replace(self, op=fusion.FUSED, attrs=attrs, inputs=tuple(inputs))

    def with_term(self, term: fusion.Term) -> Node:
        """The same outputs from a term, fused only if it has several steps or would lay them out otherwise."""
        if not any(type(x) is fusion.Term for x in term.inputs):
            call = infer(fusion.key_of(term.op, term.attrs, term.inputs))
            if (call.outputs, [*call.allocations]) == (self.specs, [(x.nbytes, x.tag) for x in self.outputs]):
                return replace(self, op=term.op, attrs=term.attrs, inputs=term.inputs)
        return self.computing(term)

    def beside(self, op: Op, inputs: Sequence[Any], attrs: tuple[Any, ...] = ()) -> Node:
        """A new node with new results, in the same phase and scope."""
        call = infer(fusion.key_of(op, attrs, inputs))
        outputs = tuple(Value(nbytes, call.outputs[0].device, tag) for nbytes, tag in call.allocations)
        return replace(self, op=op, attrs=attrs, inputs=tuple(inputs), outputs=outputs, specs=call.outputs)

    def viewing(self, others: Mapping[Read, Read]) -> Node:
        """The same node, with other reads in place of some."""
        if not any(read in others for read in self.reads):
            return self
        return replace(self, inputs=tuple(others.get(x, x) if type(x) is Read else x for x in self.inputs))

    def reading(self, others: Mapping[Value, Value]) -> Node:
        """The same node, with other values of the same layout in place of some."""
        if not any(type(x) is Read and x.memory in others for x in self.inputs):
            return self
        return replace(self, inputs=substituted(self.inputs, others))

    def repeated(self, others: Mapping[Value, Value]) -> Node:
        """A node that makes the same results again."""
        outputs = tuple(value.twin() for value in self.outputs)
        return replace(self, inputs=substituted(self.inputs, others), outputs=outputs, is_recomputed=True)


def sizes_of(values: Iterable[Value]) -> Counter[device]:
    sizes = Counter[device]()
    for value in dict.fromkeys(values):
        sizes[value.device] += value.size
    return sizes


def size_of_copy(read: Read) -> int:
    """The bytes that a row-major tensor of its own would take of a budget."""
    return round_up(read.spec.like().extent, ALIGNMENT)


def identity_of(operand: Any) -> Any:
    """Tells apart numbers that compare equal, such as 0.0 and -0.0, or 1 and True."""
    return operand if isinstance(operand, tuple) else (type(operand), repr(operand))


def substituted(inputs: Iterable[Any], others: Mapping[Value, Value]) -> tuple[Any, ...]:
    return tuple(x._replace(memory=others[x.memory]) if type(x) is Read and x.memory in others else x for x in inputs)


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Read, ...]
    variables: tuple[Value, ...]  # the storages of real tensors: parameters, state, captured tensors and constants
    numbers: tuple[Value, ...]  # on each device, a table that the host fills at each call with rates and random draws
    nodes: tuple[Node, ...]
    results: tuple[Read, ...]
    # What depends only on variables that the program does not write. It is run again whenever one of them has changed.
    prologue: tuple[Node, ...] = ()
    folded: tuple[Value, ...] = ()  # the prologue's results

    def devices(self) -> list[device]:
        made = (node.outputs[0] for node in (*self.prologue, *self.nodes))
        return list({x.device: None for x in (*self.variables, *(read.memory for read in self.inputs), *made)})

    def with_nodes(self, nodes: Iterable[Node], others: Mapping[Value, Value] | None = None) -> Program:
        """`others` stand in for values that are no longer made."""
        if not others:
            return replace(self, nodes=tuple(nodes))
        return replace(self, nodes=tuple(x.reading(others) for x in nodes), results=substituted(self.results, others))

    def replacing(self, new: Mapping[Node, Node | None], others: Mapping[Value, Value] | None = None) -> Program:
        """A node that maps to None is dropped."""
        return self.with_nodes(filter(None, (new.get(node, node) for node in self.nodes)), others)

    def lines(self, names: Mapping[Value, str] | None = None) -> Iterator[str]:
        known = {read.memory: f"input{place}" for place, read in enumerate(self.inputs)}
        known |= dict.fromkeys(self.numbers, "numbers") | {x: f"v{place}" for place, x in enumerate(self.variables)}
        known |= names or {}
        made: dict[Value, Spec] = {read.memory: read.spec for read in self.inputs}
        numbers = itertools.count()

        def show(x: Any) -> str:
            if type(x) is not Read:
                return repr(x)
            is_plain = made.get(x.memory, x.spec.like()) is x.spec and x.spec.extent == x.memory.nbytes
            return known[x.memory] + ("" if is_plain else f"<{x.spec}{f' at {x.offset}' * bool(x.offset)}>")

        for order, node in enumerate((*self.prologue, *self.nodes)):
            arguments, targets = ", ".join(map(show, node.inputs)), node.targets
            for place, value in enumerate(node.outputs):
                known[value] = known[targets[place]] if targets else f"%{next(numbers)}"
                if not targets:
                    made[value] = node.specs[place]
            name = name_of(node)
            made_here = "" if targets else ", ".join(f"{known[x]}: {made[x]}" for x in node.outputs) + " = "
            notes = ["folded"] * (order < len(self.prologue)) + ["recomputed"] * node.is_recomputed
            notes += filter(None, [node.scope, node.phase * (node.phase != "forward")])
            yield f"{made_here}{name}({arguments})" + (f"  # {', '.join(notes)}" if notes else "")
        yield f"return {', '.join(map(show, self.results))}"


def name_of(node: Node) -> str:
    if (ops := ops_in(node.op, node.attrs)) == [node.op]:
        return node.op.name
    runs = ((op.name, len(list(alike))) for op, alike in itertools.groupby(ops))
    return f"{node.op.name}[{' '.join(name + f'*{count}' * (count > 1) for name, count in runs)}]"


@dataclass
class Uses:
    """Where in the list each value is made, read and overwritten. The results are read after the last node."""

    nodes: Sequence[Node]
    maker: dict[Value, int] = field(default_factory=dict)
    readers: defaultdict[Value, list[int]] = field(default_factory=lambda: defaultdict(list))
    overwriter: dict[Value, int] = field(default_factory=dict)
    root: dict[Value, Value] = field(default_factory=dict)  # of a value written in place: the first on its bytes

    @classmethod
    def of(cls, nodes: Sequence[Node], results: Iterable[Read] = ()) -> Uses:
        uses = cls(nodes)
        for place, node in enumerate(nodes):
            for value in node.sources:
                uses.readers[value].append(place)
            for old, new in zip(node.targets, node.outputs, strict=False):
                uses.overwriter[old], uses.root[new] = place, uses.root.get(old, old)
            for value in node.outputs:
                uses.maker[value] = place
        for value in {read.memory: None for read in results}:
            uses.readers[value].append(len(nodes))
        return uses

    def node_of(self, value: Value) -> Node | None:
        return self.nodes[self.maker[value]] if value in self.maker else None

    def last(self, value: Value) -> int:
        readers = self.readers.get(value)
        return readers[-1] if readers else self.maker.get(value, -1)

    def last_until(self, values: Iterable[Value]) -> float:
        """The first place at which one of these is overwritten."""
        return min((self.overwriter.get(value, math.inf) for value in values), default=math.inf)

    def plain_readers(self, value: Value) -> list[Node]:
        """Those of a value that could be laid out anew. There are none for a result, or where a write is in place."""
        is_fixed = value in self.root or value in self.overwriter or self.last(value) == len(self.nodes)
        return [] if is_fixed else [self.nodes[place] for place in self.readers[value]]

    def made_whole(self, read: Any) -> Node | None:
        """The node whose first result this is, if it is read just as it was made."""
        node = self.node_of(read.memory) if type(read) is Read and read.memory not in self.root else None
        return node if node and read == node.result() else None

    def made_only_for(self, read: Any, place: int) -> Node | None:
        """The same, if only the node at `place` reads it, and it could as well be made there."""
        node = self.made_whole(read)
        is_private = node and self.readers[read.memory] == [place] and read.memory not in self.overwriter
        return node if node and is_private and self.last_until(node.sources) > place else None


def uses_in(program: Program) -> Uses:
    return Uses.of(program.nodes, program.results)
