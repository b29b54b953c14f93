"""Records the calls that pass through `apply`, in place of running them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

from minitensor.autograd.checkpoint import checkpoint
from minitensor.base import dtypes, mode
from minitensor.base.devices import device
from minitensor.base.spec import Drawn, make_spec
from minitensor.core import node as autograd
from minitensor.core.apply import apply
from minitensor.core.generator import Generator
from minitensor.core.op_node import OpNode
from minitensor.core.saved import Saved
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import CopySlices, link_of
from minitensor.graph.ir import Node, Phase, Value
from minitensor.graph.sources import users_line
from minitensor.module.hooks import call_with_hooks
from minitensor.module.module import Module
from minitensor.vm import offloading
from minitensor.vm.copies import CONTIGUOUS, in_standard_order
from minitensor.vm.executor import Call
from minitensor.vm.fusion import Read, key_of
from minitensor.vm.preparing import infer
from minitensor.vm.storage import NoAddress, VmStorage
from minitensor.vm.transfer import TRANSFER

NUMBER_BYTES = 16  # from one number in a table to the next, which keeps them all aligned alike
_NO_DATA = NoAddress(
    "this tensor was made while a Graph was traced, and holds no values; return it from build() instead"
)


class TraceError(RuntimeError):
    """`build` did something that a Graph cannot repeat."""


class _Symbol(NamedTuple):
    """A traced storage's `memory`."""

    tracer: object
    value: Value
    address: NoAddress = _NO_DATA

    def release(self, _: object) -> None:
        pass


class TracedStorage(VmStorage):
    __slots__ = ()
    is_traced = True


class Tracer:
    def __init__(self, first_draw: int = 0) -> None:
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
        self._is_in_backward = False
        self._latest: dict[Storage, Value] = {}  # of variables
        self._inferred: dict[tuple[Any, ...], Call] = {}
        self._first_draw, self._scope, self._token = first_draw, "", object()
        self._scopes_of_nodes, self._scope_in_backward = dict[int, str](), ""

    # Tensors and values

    def storage_for(self, value: Value) -> TracedStorage:
        return TracedStorage(_Symbol(self._token, value), value.nbytes, True, value.tag, value.device)

    def tensor(self, read: Read) -> Tensor:
        return wrap(read.spec, Storage(self.storage_for(read.memory)), read.offset)

    def read(self, tensor: Tensor) -> Read:
        self.admit([tensor])
        vm = tensor._storage.vm
        value: Value = vm.memory.value if vm.is_traced else self._latest[tensor._storage]
        return value.read(tensor._spec, tensor._offset)

    def admit(self, inputs: Sequence[Any]) -> None:
        for x in inputs:
            if not isinstance(x, Tensor):
                continue
            if (vm := x._storage.vm).is_traced:
                if vm.memory.tracer is not self._token:
                    self.refuse("a tensor that is left over from another trace cannot be used")
                continue
            self.on_use(base := link.base if (link := link_of(x)) else x)
            if x._storage not in self._latest:
                self.check_device(x.device)
                if offloading.is_offloaded(vm):
                    vm.address.__index__()
                self.captured[x._storage] = base
                self._add_variable(x._storage)

    def _add_variable(self, storage: Storage) -> None:
        self._latest[storage] = self.variables[storage] = Value(storage.make_row_major().nbytes, storage.device)

    def check_device(self, where: device) -> None:
        if where.rematable:
            self.refuse(f"a tensor on {where} cannot be used; use {where._plain}, and config.set_memory_budget")

    def constant(self, tensor: Tensor) -> Tensor:
        """Eager mode would make it afresh at each call, so what `build` gets, and may write to, is a copy."""
        self.check_device(tensor.device)
        self._add_variable(tensor._storage)
        with mode.using(region=None, autocast=None):
            copy: Tensor = apply(CONTIGUOUS, (tensor,))
        return copy

    def number(self, place: int, dtype: dtypes.dtype, where: device) -> Read:
        """One of those that the host supplies at each call."""
        table = self.tables.setdefault(where, Value(0, where))
        table.nbytes = max(table.nbytes, NUMBER_BYTES * (place + 1))
        return table.read(make_spec((), dtype, where), NUMBER_BYTES * place)

    def draw(self, generator: Generator) -> tuple[int, int]:
        place = self._first_draw + 2 * len(self.generators)
        self.generators.append(generator)
        return Drawn(place), Drawn(place + 1)

    # Calls

    def infer(self, key: tuple[Any, ...]) -> Call:
        return self._inferred.get(key) or self._inferred.setdefault(key, infer(key))

    def run(self, call: Call, inputs: Sequence[Any]) -> list[VmStorage]:
        self.check_device(where := call.outputs[0].device)
        reads = [
            self.read(x) if isinstance(x, Tensor) else self.number(x, dtypes.int64, where) if type(x) is Drawn else x
            for x in inputs
        ]
        if call.op is TRANSFER and (reads[0].tag or not (reads[0].spec.is_contiguous or reads[0].spec.dense_order())):
            reads = [self._row_major(reads[0])]
        node = self._record(call, reads)
        if not call.mutates:
            return [self.storage_for(value) for value in node.outputs]
        for storage, value in zip({x._storage: None for x in inputs[: call.mutates]}, node.outputs, strict=True):
            if storage.vm.is_traced:
                storage.vm.memory = _Symbol(self._token, value)
            else:
                self._latest[storage] = value
        return []

    def _record(self, call: Call, reads: Sequence[Any]) -> Node:
        current = mode.current()
        is_rerun = current.region is not None and current.region.is_rerun
        phase: Phase = self.phase or ("backward" if is_rerun or current.inside == "backward" else "forward")
        scope = self._scope_in_backward if phase == "backward" and not is_rerun else self._scope
        node = Node(call.op, call.attrs, tuple(reads), (), call.outputs, phase, scope, is_rerun)
        fresh = (Value(nbytes, call.outputs[0].device, tag) for nbytes, tag in call.allocations)
        node.outputs = (*fresh, *(value.twin() for value in node.targets))
        self.nodes.append(node)
        return node

    def _row_major(self, read: Read) -> Read:
        return self._record(self.infer(key_of(CONTIGUOUS, (), [read])), [read]).result()

    def in_standard_order(self, storage: VmStorage) -> VmStorage:
        if storage.is_traced and storage.tag:
            return self.storage_for(self._row_major(storage.memory.value.read(storage.tag.like())).memory)
        with mode.using(tracer=None):
            return in_standard_order(storage)

    # Modules and backward

    def call_module(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.on_use(module)
        outer, self._scope = self._scope, self.names.get(module, self._scope)
        call = partial(_call, module)
        try:
            return checkpoint(call, args, kwargs) if module._is_checkpointed else call(args, kwargs)
        finally:
            self._scope = outer

    def note_node(self, node: Any) -> None:
        """Of autograd's. Its gradient's ops will count as those of the module that is running now."""
        self._scopes_of_nodes[node.sequence] = self._scope

    def enter_node(self, node: Any) -> None:
        if node.sequence < self.beginning and (node.sequence > self.previous_call or _has_saved_tensors(node)):
            self.refuse(
                "backward cannot go on into the history that a tensor has from before the call; detach() that "
                "tensor, write to it under no_grad(), or compute it in build()"
            )
        self._scope_in_backward = self._scopes_of_nodes.get(node.sequence, "")

    @contextmanager
    def backward_from(self, outputs: list[Tensor], has_gradient: bool) -> Iterator[list[Tensor]]:
        """Gives what to differentiate instead. A pass within another goes on with that one's gradients, as they are."""
        is_inner, self._is_in_backward = self._is_in_backward, True
        try:
            yield outputs if is_inner else [self.on_loss(x, has_gradient) for x in outputs]
        finally:
            self._is_in_backward = is_inner

    def show_grads(self) -> None:
        if not self._is_in_backward:
            self.on_grad_use()

    def borrow_grad(self, leaf: Tensor) -> None:
        """A call starts with no gradients, and leaves those of real tensors as they were."""
        self.maybe_absent.pop(leaf, None)
        self.grad_holders[leaf] = None
        if leaf not in self.borrowed and not leaf._storage.vm.is_traced:
            self.borrowed[leaf], leaf._grad = leaf._grad, None

    def grad_of(self, leaf: Tensor) -> Tensor | None:
        if leaf not in self.borrowed:
            self.borrow_grad(leaf)
        return leaf._grad

    def return_grads(self) -> None:
        for leaf, grad in self.borrowed.items():
            leaf._grad = grad

    def refuse(self, what: str) -> NoReturn:
        raise TraceError(f"In a Graph, {what}: build() runs only once, on tensors with no values.\n  {users_line()}")


def _has_saved_tensors(node: autograd.Node) -> bool:
    if isinstance(node, OpNode):
        return node.saved is None or any(isinstance(value, Saved) for value in node.saved.values())
    return not isinstance(node, CopySlices)


def _call(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return call_with_hooks(module, args, kwargs) if module._hooks else module.forward(*args, **kwargs)
