"""Traces a function and then its backward, as one program whose later inputs are the gradients of its outputs."""

from __future__ import annotations

import operator
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

from minitensor.base import mode
from minitensor.base.callers import outwards
from minitensor.base.devices import CPU, META
from minitensor.base.dtypes import get_default_dtype
from minitensor.base.forking import fork_safe
from minitensor.base.spec import Spec
from minitensor.core import node as autograd
from minitensor.core.generator import Generator
from minitensor.core.history import requires_grad_
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import edge_of
from minitensor.graph import sources
from minitensor.graph.attempt import Attempt
from minitensor.graph.compiled.faults import unread_checks, would_catch
from minitensor.graph.compiled.gradients import History, mark
from minitensor.graph.compiled.manner import Manner
from minitensor.graph.compiled.refusals import Disabled, Needless, Untraceable, insisting
from minitensor.graph.compiled.results import Finder, Recorder, Results
from minitensor.graph.compiled.structure import Copies, Form, Pieces
from minitensor.graph.compiled.watching import StrictProfile, StrictWatch
from minitensor.graph.effects import Effects
from minitensor.graph.guard import Guard
from minitensor.graph.ir import Node, Program, Uses, Value
from minitensor.graph.snapshots import holds_traced
from minitensor.graph.symbols import is_traced
from minitensor.graph.tracer import Tracer
from minitensor.module.module import Module
from minitensor.ops.tensor.creation import set_default_dtype
from minitensor.ops.tensor.joining import stack
from minitensor.vm.executor import Call
from minitensor.vm.fusion import Read

Modules = MutableMapping[int, Module]  # by their ids

_GEOMETRY = operator.attrgetter("_storage", "_spec", "_offset")
_BY_OFFSETS = "as_strided", "storage_offset"
_UNCHANGING = types.FunctionType, types.BuiltinFunctionType, types.ModuleType, frozenset

_one_at_a_time = fork_safe(threading.RLock())  # the filters of warnings are the whole process's


class Input(NamedTuple):
    """What a plan assumes of a tensor among the arguments. It reads it where it lies."""

    spec: Spec
    tag: Spec | None
    misalignment: int
    kind: type[Tensor]
    is_leaf: bool | None  # None if it needs no gradient


def input_of(x: Tensor) -> tuple[Any, ...]:
    """The fields of an `Input`."""
    edge = x._edge if x._view is None else edge_of(x)
    return x._spec, x._storage.vm.tag, x._offset & 15, type(x), edge and type(edge[0]) is autograd.AccumulateGrad


@dataclass
class Backward:
    """A set of outputs is a mask, as in `History`."""

    seeds: list[Read]  # the gradients of the outputs
    sources: list[int | autograd.Edge]  # where each gradient goes: to an input, by its place, or along an edge
    gradients: list[Read]
    reach: list[int]  # the outputs that each comes from
    after: list[int]  # for each output, the others that it leads to, and itself if the function has given it a hook
    overlaps: set[int]  # the sets of outputs that have some of their history in common
    owners: dict[Value, int]  # the outputs for which the user's own backward made a value
    guard: Guard | None  # for the state that hooks and Functions read, which may change between forward and backward
    first_variable: int  # the place of the first that forward has not used


@dataclass
class Trace:
    program: Program  # its results are the storages that forward makes, its unread checks, and the flag of `is_checked`
    cut: int  # the count of forward's nodes
    inputs: list[Input]
    storages: list[Storage]  # of the variables
    captured: dict[Storage, Tensor]
    generators: list[Generator]
    is_checked: bool  # whether the function checks values
    form: Form  # of the result
    writes: list[tuple[int, Form]]  # each opened argument that the function changes, with its new contents
    held: list[Any]  # for those forms. The first are arguments, whose ids a signature has
    results: Results
    outputs: list[Spec]  # those that have a history
    finders: list[Finder]
    recorded_inputs: list[int]  # those that gain a history by a write, and are the first outputs
    backward: Backward | None
    manner: Manner
    sees_offsets: bool  # whether it may go by where an input lies in its storage, which is no part of a signature
    known: frozenset[int]  # the ids of what the guard watches
    catches: bool  # whether it has an `except` for an op's error


class _Tracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.assumed: list[Tensor] = []
        self.made: list[Any] = []  # storages over foreign memory
        self.has_saved_hooks = self.has_inner_pass = self.catches = False
        self.visits: dict[autograd.Node, int] | None = None  # in backward: the nodes whose ops to note, with the note
        self.owners: dict[Value, int] = {}
        self._owner, self._versions = 0, dict[Storage, int]()

    def _add_variable(self, storage: Storage) -> None:
        super()._add_variable(storage)
        self._versions[storage] = storage.version

    def take_back_versions(self) -> None:
        """Nothing has been written, and an eager call may have just saved these for its backward."""
        for storage, version in self._versions.items():
            if self._latest[storage] is not self.variables[storage]:
                storage.version = version

    def side_effect(self, what: str = mode.READING) -> NoReturn:
        if what == mode.READING:
            raise Untraceable("it reads a tensor's values", is_lasting=True)
        raise Untraceable(f"in a trace, {what.partition(';')[0]}")

    refuse = side_effect

    def _refuse_gradients(self, *_: Any) -> NoReturn:
        raise Untraceable("it calls backward(), or uses a tensor's grad", is_lasting=True)

    backward = grad_of = set_grad = on_grads_used = _refuse_gradients  # type: ignore[assignment]

    def on_change(self, what: str, things: Iterable[Any]) -> NoReturn:
        raise Untraceable(f"{what} cannot be traced", is_lasting=True)

    def detect_with(self, detector: Any) -> Any:
        if detector:
            raise Disabled("it turns on detect_anomaly")

    def on_made(self, thing: Any) -> None:
        self.made.append(thing)

    def assume(self, valid: Tensor) -> None:
        if self.visits is None:
            self.assumed.append(valid.all())

    def syncs_grads(self, is_asked: bool) -> NoReturn:
        raise Needless("a DistributedDataParallel has to see each call")

    def _note_node(self, node: Any) -> None:
        self.has_saved_hooks |= mode.current().saved_hooks is not None
        super()._note_node(node)

    def on_visit(self, node: Any) -> None:
        super().on_visit(node)
        self.has_inner_pass |= self.visits is None
        self._owner = (self.visits or {}).get(node, 0)

    def _record(self, call: Call, reads: Sequence[Any]) -> Node:
        node = super()._record(call, reads)
        if call.op.fault and self.visits is None and not self.catches:
            self.catches = would_catch(outwards(sys._getframe(1)), until=_Attempt.run.__code__)
        if self._owner and not node.is_recomputed:
            self.owners[node.outputs[0]] = self._owner
        return node

    def _row_major(self, read: Read) -> Read:
        """The copy serves later nodes too."""
        self.owners.pop((copy := super()._row_major(read)).memory, None)
        return copy


class _Attempt(Attempt):
    tracer: _Tracer
    watch: StrictWatch

    def __init__(self, function: Callable[..., Any], form: Form, given: Pieces, manner: Manner) -> None:
        super().__init__(_Tracer(), StrictWatch())
        self._function, self._form, self._given, self._manner = function, form, given, manner
        self._inputs = [Input(*input_of(x)) for x in given.tensors]
        self._copies: list[Any] = []  # of the opened arguments
        for root in (function, *given.held, *map(type, given.parts), *map(type, given.tensors)):
            self.watch.add(root, "an argument")
        if isinstance(module := getattr(function, "__self__", function), Module):
            self.tracer.names = {x: path for path, x in reversed(list(module.named_modules()))}

    def _stand_in(self, given: Input, read: Read) -> Tensor:
        x = wrap(given.spec, self.tracer.tensor(read)._storage, read.offset, given.kind)
        if given.is_leaf is False:
            x._edge = autograd.Node((), (given.spec,)), 0
        return requires_grad_(x) if given.is_leaf else x

    def run(self) -> Trace:
        reads = [Value(at + spec.extent, spec.device, tag).read(spec, at) for spec, tag, at, _, _ in self._inputs]
        with self._manner.assumed(), self.tracing(mode.current().grad_enabled), insisting():
            try:
                return self._trace(reads, list(map(self._stand_in, self._inputs, reads)))
            finally:
                self.tracer.take_back_versions()
                if self.watch.take_back_hooks():
                    raise Untraceable("it adds a hook to a tensor from outside")

    def _trace(self, reads: list[Read], inputs: list[Tensor]) -> Trace:
        tracer, edges, geometry = self.tracer, [x._edge for x in inputs], list(map(_GEOMETRY, inputs))
        tracer.beginning = tracer.previous_call = since = mark()
        call = Copies(self._form, inputs, self._given.held)
        before = mode.current(), get_default_dtype()
        try:
            with sources.following(StrictProfile(self.watch)):
                result = self._function(*call.args, **call.kwargs)
            if (mode.current(), get_default_dtype()) != before:
                raise Untraceable("it leaves the grad mode, autocast or the default dtype changed", is_lasting=True)
        finally:
            if get_default_dtype() is not before[1]:
                set_default_dtype(before[1])
        recorded = self._recorded_inputs(inputs, edges, geometry)
        made = set(tracer.made)
        known = {key for key, x in self.watch.reached().items() if not (isinstance(x, Tensor) and x._storage in made)}
        described, form, writes = call.describe(result, known)
        for x in described.held[len(self._given.held) :]:
            if id(x) not in known and (not isinstance(x, _UNCHANGING) or holds_traced([x])):
                raise Untraceable(f"it returns a new {type(x).__name__}, or leaves one in an argument", is_lasting=True)
        self._copies = described.parts[: len(self._given.parts)]
        recorder = Recorder(described.tensors, len(inputs), recorded, known)
        flags = [stack([x.to(CPU) for x in tracer.assumed]).all()] if tracer.assumed else []
        results = [tracer.read(x) for x in (*recorder.fresh, *flags)]
        outside = (*tracer.variables.values(), *(x.memory for x in reads))
        results[len(recorder.fresh) : len(recorder.fresh)] = unread_checks(tracer.nodes, results, outside)
        self._check_memory(reads, inputs, recorder)
        cut, generators, outputs = len(tracer.nodes), list(tracer.generators), [x._spec for x in recorder.outputs]
        backward = self._backward(recorder.outputs, since, edges) if outputs else None
        if len(tracer.generators) > len(generators):
            raise Untraceable("its backward draws random numbers", is_lasting=True)
        facts = self._inputs, list(tracer.variables), tracer.captured, generators, bool(flags), form, writes
        ends = described.held, recorder.results, outputs, recorder.finders, recorded, backward
        context = self._manner, any(map(self.watch.mentions, _BY_OFFSETS)), self.watch.known()
        return Trace(self.program(reads, results), cut, *facts, *ends, *context, tracer.catches)

    def keeps_an_argument(self) -> bool:
        """After a run. A call would leave the trace's copy there."""
        return not set(map(id, self._copies)).isdisjoint(id(x) for change in self.effects.changes for x in change.added)

    def _recorded_inputs(self, inputs: list[Tensor], edges: list[Any], geometry: list[Any]) -> list[int]:
        """Those that have gained a history by a write. A call can repeat no other change to a tensor."""
        recorded = [place for place, x in enumerate(inputs) if x._edge is not edges[place]]
        is_changed = geometry != list(map(_GEOMETRY, inputs)) or any(map(vars, inputs))
        is_changed |= any(inputs[place].is_leaf for place in recorded)
        for node, _ in filter(None, edges):
            is_changed |= bool(node.hooks or getattr(node, "post_hooks", node.keepers))
        if is_changed:
            raise Untraceable("it changes the shape, the hooks or the requires_grad of an input", is_lasting=True)
        if any(x._edge is not edge and x._view is None for x, edge in self.watch.tensors.items()):
            raise Untraceable("it changes the history of a tensor from outside")
        if self.tracer.has_inner_pass and any(x.is_leaf is False for x in self._inputs):
            raise Untraceable("it takes gradients, and an input has a history", is_lasting=True)
        return recorded

    def _check_memory(self, reads: list[Read], inputs: list[Tensor], recorder: Recorder) -> None:
        tracer, uses = self.tracer, Uses.of(self.tracer.nodes)
        for place, (read, x) in enumerate(zip(reads, inputs, strict=True)):
            now = tracer.read(x)
            is_moved = now.tag is not read.tag
            if is_moved and (now.memory in uses.root or place in recorder.shared):
                raise Untraceable("it returns or writes to a view of an image that it is given", is_lasting=True)
        for storage in tracer.made:
            if storage in recorder.shared or tracer.variables.get(storage) in uses.overwriter:
                raise Untraceable("it returns or writes to a tensor on an array's memory", is_lasting=True)

    def _changes(self) -> list[Any]:
        changes = (change for snapshot in self.watch.snapshots() for change in snapshot.changes())
        return [(change.name, list(map(id, change.added))) for change in changes if change.matters]

    def _backward(self, outputs: list[Tensor], since: int, edges: list[Any]) -> Backward:
        tracer, history = self.tracer, History(outputs, since)
        for node in history.nodes:
            for keeper in (node.keepers or {}).values():
                if (x := keeper()) is not None and (node.edges or not is_traced(x)):
                    raise Untraceable("it calls retain_grad(), or requires_grad_() on a tensor from outside")
        specs = [(x._spec.like(), x._storage.vm.tag) for x in outputs]
        seeds = [Value(spec.extent, spec.device, tag).read(spec) for spec, tag in specs]
        hooks = [hook for node in history.nodes for _, hook in (node.hooks or {}).values()]
        watched = [any(at == x._edge[1] for at, _ in (x._edge[0].hooks or {}).values()) for x in outputs if x._edge]
        opaque = {node: mask for node, mask in history.nodes.items() if node.is_opaque}
        tracer.visits, tracer.phase = {} if hooks else opaque, "backward"
        runs_users_code = hooks or opaque or tracer.has_saved_hooks
        before, variable_count = runs_users_code and self._changes(), len(tracer.variables)
        watch = self.watch.watch_backward(hooks) if hooks or opaque else None
        with sources.following(StrictProfile(self.watch)) if runs_users_code else nullcontext():
            found = history.gradients(list(map(tracer.tensor, seeds)))
        if runs_users_code and self._changes() != before:
            raise Untraceable("its backward changes Python's state", is_lasting=True)
        if watch and not watch.reached().keys().isdisjoint(map(id, self._copies)):
            raise Untraceable("its backward reads a container or an object among its arguments", is_lasting=True)
        places = {edge: place for place, edge in enumerate(edges)}
        targets, gradients = [places.get(edge, edge) for edge in found], list(map(tracer.read, found.values()))
        reach, masks = [history.exits[edge] for edge in found], [history.nodes[x._edge[0]] for x in outputs if x._edge]
        after = [mask if watched[place] else mask & ~(1 << place) for place, mask in enumerate(masks)]
        overlaps, guard = set(history.nodes.values()), Guard(watch, Effects(watch)) if watch else None
        return Backward(seeds, targets, gradients, reach, after, overlaps, tracer.owners, guard, variable_count)


def trace(function: Callable[..., Any], form: Form, given: Pieces, modules: Modules) -> tuple[Trace, Guard]:
    """Raises `Untraceable`, or the function's own error, and then adds to `modules` those that it can reach."""
    try:
        return _traced(partial(_Attempt, function, form, given, manner := Manner()), modules)
    except (Exception, Untraceable) as error:
        if manner.was_asked and not isinstance(error, Disabled):
            try:
                return _traced(partial(_Attempt, function, form, given, Manner(says_compiling=False)), modules)
            except (Exception, Untraceable) as other:
                if isinstance(other, Untraceable) and not other.is_lasting:  # so this way may yet do
                    raise
        raise


def _traced(attempt: Callable[[], _Attempt], modules: Modules) -> tuple[Trace, Guard]:
    first = attempt()
    try:
        # An eager call would repeat the warnings of a trace that fails.
        with _one_at_a_time, warnings.catch_warnings(record=True, action="always") as held_back:
            traced = first.run()
        if found := first.objection(attempt):
            raise Untraceable(f"it {found[0].deed}", found[1])
        if first.keeps_an_argument():
            raise Untraceable("it leaves an argument in an attribute, a global or a container")
        if any(where._plain is META for where in traced.program.devices()):
            raise Needless("it has tensors on meta")
    except BaseException:
        modules.update({key: x for key, x in first.watch.objects.items() if isinstance(x, Module)})
        raise
    for warning in held_back:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return traced, Guard(first.watch, first.effects)
