"""Records the calls that pass through `apply`, in place of running them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from minitensor.autograd.anomaly_mode import Detector
from minitensor.autograd.checkpoint import checkpoint
from minitensor.base import dtypes, mode
from minitensor.base.callers import users_line
from minitensor.base.devices import device
from minitensor.base.op import Op
from minitensor.base.spec import Drawn, make_spec
from minitensor.core import node as autograd
from minitensor.core.apply import apply
from minitensor.core.batching import level_of
from minitensor.core.generator import Generator
from minitensor.core.op_node import OpNode
from minitensor.core.saved import Saved
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import CopySlices, link_of
from minitensor.graph.anomalies import TracedChecks
from minitensor.graph.ir import Node, Phase, Value
from minitensor.graph.symbols import Symbol, TracedStorage, is_traced
from minitensor.module.module import Module
from minitensor.vm import offloading
from minitensor.vm.backing import Backing
from minitensor.vm.copies import CONTIGUOUS
from minitensor.vm.executor import Call, Executor, Usage
from minitensor.vm.fusion import Read, key_of, reads_of
from minitensor.vm.preparing import infer
from minitensor.vm.storage import VmStorage
from minitensor.vm.transfer import TRANSFER

NUMBER_BYTES = 16  # from one number in a table to the next, which keeps them all aligned alike
_RATE, _DRAW = (struct.Struct(f"<{code}{NUMBER_BYTES - 8}x") for code in "dq")


def table_of(rates: Iterable[float], draws: Iterable[int]) -> bytes:
    """The numbers that the host supplies at a call."""
    return b"".join([*map(_RATE.pack, rates), *map(_DRAW.pack, draws)])


class TraceError(RuntimeError):
    """A Graph's `build`, or a function under `compile(fullgraph=True)`, did something that a plan cannot repeat."""


class Tracer(Executor, mode.Interceptor):
    """While it is installed, it is every device's executor."""

    has_values = False
    joins_slices = True

    def __init__(self, first_draw: int = 0) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.variables: dict[Storage, Value] = {}  # their values at the start
        self.captured: dict[Storage, Tensor] = {}  # a tensor on each, unless the trace made it from data
        self.tables: dict[device, Value] = {}
        self.generators: list[Generator] = []  # one for each draw
        self.borrowed: dict[Tensor, Tensor | None] = {}  # the `grad` that each leaf had
        self.grad_holders: dict[Tensor, None] = {}  # those, and the trace's own tensors that are given one
        # For leaves whose `grad` may turn out, at a call, to stand for none: a 0-dim flag that says whether it does.
        self.maybe_absent: dict[Tensor, Tensor] = {}
        self.is_accumulating = False  # whether more parts of the batch will follow this one
        self.phase: Phase | None = None  # if it is not to be told from the mode
        self.names: dict[Module, str] = {}
        self.on_use: Callable[[Module | Tensor], None] = lambda used: None  # of a tensor, only if it is from outside
        # Where autograd's numbering of nodes stood as this trace began, and as one that stands for the call before did.
        self.beginning = self.previous_call = autograd.Node((), ()).sequence
        self.on_loss: Callable[[Tensor, bool], Tensor] = lambda loss, has_gradient: loss
        self.on_grad_use: Callable[[], None] = lambda: None
        self.checks = TracedChecks()
        self.detect_with(mode.EAGER.detector)
        self._is_in_backward = False
        self._latest: dict[Storage, Value] = {}  # of variables
        self._owners: dict[VmStorage, Storage] = {}  # of the variables, which a call knows by their vm-side storages
        self._first_draw, self._scope, self._token = first_draw, "", object()
        self._scopes_of_nodes, self._scope_in_backward = dict[int, str](), ""

    @contextmanager
    def installed(self, **changes: Any) -> Iterator[None]:
        try:
            self.executor, self.on_call, self.on_node = self, self._on_call, self._note_node
            with mode.using(interceptor=self, **changes):
                yield
        finally:  # these refer back to it, and would keep the tensors that it has seen until a collection
            self.executor = self.on_call = self.on_node = None
            self.calls.clear()

    def side_effect(self, what: str = mode.READING) -> NoReturn:
        raise TraceError(f"In a Graph, {what}: build() runs only once, on tensors with no values.\n  {users_line()}")

    refuse = side_effect

    def detect_with(self, detector: Any) -> Any:
        before = self.detector and Detector(self.checks.checks_nan)
        self.detector = detector and self.checks
        self.checks.checks_nan = bool(detector and detector.checks_nan)
        return before

    # Tensors and values

    def storage_for(self, value: Value) -> TracedStorage:
        return TracedStorage(Symbol(self._token, value), value.nbytes, True, value.tag, value.device)

    def tensor(self, read: Read) -> Tensor:
        return wrap(read.spec, Storage(self.storage_for(read.memory)), read.offset)

    def read(self, tensor: Tensor) -> Read:
        self._admit([tensor])
        return self._value_in(tensor._storage.vm).read(tensor._spec, tensor._offset)

    def _value_in(self, vm: VmStorage) -> Value:
        return vm.memory.value if type(vm) is TracedStorage else self._latest[self._owners[vm]]

    def _on_call(self, op: Op, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> Any:
        self._admit(inputs)
        return self.detector and self.detector.on_call(op, inputs, attrs)

    def _admit(self, inputs: Sequence[Any]) -> None:
        for x in inputs:
            if not isinstance(x, Tensor) or level_of(x):  # a batched call comes again, on the wholes
                continue
            if is_traced(x):
                if x._storage.vm.memory.tracer is not self._token:
                    self.refuse("a tensor that is left over from another trace cannot be used")
                continue
            self.on_use(base := link.base if (link := link_of(x)) else x)
            if x._storage not in self._latest:
                offloading.require_loaded(x._storage.vm)
                self.captured[x._storage] = base
                self._add_variable(x._storage)
            self._owners[x._storage.vm] = x._storage

    def _add_variable(self, storage: Storage) -> None:
        self._latest[storage] = self.variables[storage] = Value(storage.make_row_major().nbytes, storage.device)

    def constant(self, make: Callable[[], Any]) -> Any:
        """Eager mode would make it afresh at each call, so what `build` gets, and may write to, is a copy."""
        tensor = mode.call_using(make, interceptor=mode.EAGER, region=None)
        self._add_variable(tensor._storage)
        with mode.using(region=None, autocast=None):
            return apply(CONTIGUOUS, (tensor,))

    def on_new_data(self, tensor: Tensor) -> None:
        if not is_traced(tensor):
            self.refuse("a tensor from outside cannot be given other data or be converted; use copy_()")

    def number(self, place: int, dtype: dtypes.dtype, where: device) -> Read:
        """One of those that the host supplies at each call."""
        table = self.tables.setdefault(where, Value(0, where))
        table.nbytes = max(table.nbytes, NUMBER_BYTES * (place + 1))
        return table.read(make_spec((), dtype, where), NUMBER_BYTES * place)

    def draw(self, generator: Generator) -> tuple[int, int]:
        place = self._first_draw + 2 * len(self.generators)
        self.generators.append(generator)
        return Drawn(place), Drawn(place + 1)

    # As an executor

    def prepare(self, call: Call) -> Call:
        return replace(call, run=self.run)

    def run(self, call: Call, operands: list[Any]) -> list[VmStorage]:
        given = reads_of(call, operands)
        reads = [self._symbolic(x, call.outputs[0].device) for x in given]
        if call.op is TRANSFER and (reads[0].tag or not (reads[0].spec.is_contiguous or reads[0].spec.dense_order())):
            reads = [self._row_major(reads[0])]
        node = self._record(call, reads)
        if not call.mutates:
            return [self.storage_for(value) for value in node.outputs]
        for vm, value in zip({x.memory: None for x in given[: call.mutates]}, node.outputs, strict=True):
            if type(vm) is TracedStorage:
                vm.memory = Symbol(self._token, value)
            else:
                self._latest[self._owners[vm]] = value
        return []

    def _symbolic(self, x: Any, where: device) -> Any:
        if type(x) is Read:
            return self._value_in(x.memory).read(x.spec, x.offset)
        return self.number(x, dtypes.int64, where) if type(x) is Drawn else x

    def _record(self, call: Call, reads: Sequence[Any]) -> Node:
        current = mode.current()
        is_rerun = current.is_rerun
        phase: Phase = self.phase or ("backward" if is_rerun or current.inside == "backward" else "forward")
        scope = self._scope_in_backward if phase == "backward" and not is_rerun else self._scope
        node = Node(call.op, call.attrs, tuple(reads), (), call.outputs, phase, scope, is_rerun)
        if call.op.fault:
            node.origin = f", in module {scope}" * bool(scope) + f"\n  {users_line()}"
        fresh = (Value(nbytes, call.outputs[0].device, tag) for nbytes, tag in call.allocations)
        node.outputs = (*fresh, *(value.twin() for value in node.targets))
        self.nodes.append(node)
        return node

    def _row_major(self, read: Read) -> Read:
        return self._record(infer(key_of(CONTIGUOUS, (), [read])), [read]).result()

    def reordered(self, storage: Any, reorder: Callable[[Any], Any]) -> Any:
        if type(storage) is TracedStorage and storage.tag:
            return self.storage_for(self._row_major(storage.memory.value.read(storage.tag.like())).memory)
        return mode.call_using(partial(reorder, storage), interceptor=mode.EAGER)

    def allocate(self, nbytes: int) -> NoReturn:
        self.refuse(mode.READING)

    def store(self, storage: VmStorage) -> NoReturn:
        self.refuse("a tensor cannot be offloaded")

    def adopt(self, backing: Backing) -> NoReturn:
        self.refuse("a tensor cannot be loaded")

    def usage(self) -> Usage:
        return Usage(0)

    # Modules and backward

    def module_call(self, module: Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.on_use(module)
            outer, self._scope = self._scope, self.names.get(module, self._scope)
            try:
                if module._is_checkpointed:
                    return checkpoint(lambda args, kwargs: forward(*args, **kwargs), args, kwargs)
                return forward(*args, **kwargs)
            finally:
                self._scope = outer

        return call

    def _note_node(self, node: Any) -> None:
        """Of autograd's. Its gradient's ops will count as those of the module that is running now."""
        self._scopes_of_nodes[node.sequence] = self._scope
        if self.detector:
            self.detector.on_node(node)

    def on_visit(self, node: Any) -> None:
        if node.sequence < self.beginning and (node.sequence > self.previous_call or _has_saved_tensors(node)):
            self.refuse(
                "backward cannot go on into the history that a tensor has from before the call; detach() that "
                "tensor, write to it under no_grad(), or compute it in build()"
            )
        self._scope_in_backward = self._scopes_of_nodes.get(node.sequence, "")

    def backward(self, run: Callable[[list[Tensor]], object], outputs: list[Tensor], has_gradients: bool) -> None:
        """A pass within another goes on with that one's gradients, as they are."""
        is_inner, self._is_in_backward = self._is_in_backward, True
        try:
            run(outputs if is_inner else [self.on_loss(x, has_gradients) for x in outputs])
        finally:
            self._is_in_backward = is_inner

    # Gradients

    def on_grads_used(self) -> None:
        if not self._is_in_backward:
            self.on_grad_use()

    def grad_of(self, leaf: Tensor) -> Tensor | None:
        if leaf._grad is not None:
            if not is_traced(leaf._grad):
                self.refuse("a gradient from before the call cannot be read; pass it as an argument")
            self.on_grads_used()
        return leaf._grad

    def set_grad(self, leaf: Tensor, grad: Tensor | None) -> None:
        self.on_grads_used()
        self.borrow_grad(leaf)
        leaf._grad = grad

    def borrow_grad(self, leaf: Tensor) -> None:
        """A call starts with no gradients, and leaves those of real tensors as they were."""
        self.maybe_absent.pop(leaf, None)
        self.grad_holders[leaf] = None
        if leaf not in self.borrowed and not is_traced(leaf):
            self.borrowed[leaf], leaf._grad = leaf._grad, None

    on_accumulate = borrow_grad

    def syncs_grads(self, is_asked: bool) -> bool:
        """A Graph's call is a whole step, so it is the Graph that knows which backward is the last."""
        return not self.is_accumulating

    def local_grad(self, leaf: Tensor) -> tuple[Tensor | None, bool]:
        if leaf not in self.borrowed:
            self.borrow_grad(leaf)
        return leaf._grad, leaf._grad is not None and leaf not in self.maybe_absent

    def on_maybe_absent(self, leaf: Tensor, is_absent: Tensor) -> None:
        self.maybe_absent[leaf] = is_absent

    def return_grads(self) -> None:
        for leaf, grad in self.borrowed.items():
            leaf._grad = grad


def _has_saved_tensors(node: autograd.Node) -> bool:
    if isinstance(node, OpNode):
        return node.saved is None or any(isinstance(value, Saved) for value in node.saved.values())
    return not isinstance(node, CopySlices)
