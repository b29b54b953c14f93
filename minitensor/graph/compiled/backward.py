"""The node that a compiled call leaves in autograd's graph."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from minitensor.base import devices, mode
from minitensor.core.history import detach, register_hook
from minitensor.core.node import Node, already_released
from minitensor.core.saved import Saved, save
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import edge_of
from minitensor.graph.collecting import no_collections
from minitensor.graph.compiled.cutting import Halves
from minitensor.graph.compiled.gradients import History, mark
from minitensor.graph.compiled.running import Runner, lying_as, offsets_of, tables_for
from minitensor.graph.compiled.structure import Copies, Form, Pieces
from minitensor.graph.compiled.tracing import Trace
from minitensor.graph.guard import Guard
from minitensor.graph.ir import Program
from minitensor.vm.fusion import Read

_MOST_VARIANTS = 8


class _Variant(NamedTuple):
    """A backward for the outputs that have gradients, and the inputs that need them."""

    program: Program
    runner: Runner
    saved: list[int]  # it is given these places of what the node has saved, then these seeds, then these variables
    seeds: list[int]
    variables: list[int]
    places: list[int]  # of the gradients that it gives
    kept: set[int]  # the saved tensors that a pass from other outputs may still want


class Backward:
    """What the nodes of a plan's calls have in common. They save some of forward's results, and then the inputs."""

    def __init__(self, function: Callable[..., Any], form: Form, trace: Trace, guard: Guard, halves: Halves) -> None:
        assert trace.backward
        self.function, self.form, self.trace, self.guard, self.halves = function, form, trace, guard, halves
        self.sources, self.seeds, self.after = trace.backward.sources, trace.backward.seeds, trace.backward.after
        self.own_guard, self.first_own_variable = trace.backward.guard, trace.backward.first_variable
        self.layouts: list[Read] = [*halves.saved, *trace.program.inputs]
        self.variant = functools.lru_cache(_MOST_VARIANTS)(functools.partial(_variant, trace, halves, self.layouts))


@no_collections()
def _variant(trace: Trace, halves: Halves, layouts: list[Read], present: int, needs: tuple[bool, ...]) -> _Variant:
    assert trace.backward
    program, places = halves.backward(present, needs)
    given = {halves.origins.get(x.memory, x.memory): x.memory for x in program.inputs}
    kinds = [x.memory for x in layouts], [x.memory for x in trace.backward.seeds], trace.program.variables
    saved, seeds, variables = ([place for place, value in enumerate(values) if value in given] for values in kinds)
    values = [given[value] for values in kinds for value in values if value in given]
    runner = Runner(program.nodes, (*values, *program.numbers), [x.memory for x in program.results], freed=len(saved))
    later = {halves.origins.get(value, value) for value in halves.read_beside(present)}
    kept = {place for place, value in enumerate(kinds[0]) if value in later}
    return _Variant(program, runner, saved, seeds, variables, places, kept)


class CompiledBackward(Node):
    __slots__ = ("_before", "_context", "_draws", "_held", "_is_last_pass", "_kept", "_saved", "_shared", "_versions")

    def __init__(self, shared: Backward, given: Pieces, inputs: Sequence[Tensor], draws: list[int]) -> None:
        """Before forward has run."""
        edges = [edge_of(given.tensors[x]) if isinstance(x, int) else x for x in shared.sources]
        super().__init__(edges, shared.trace.outputs)
        self._shared, self._held, self._draws, self._is_last_pass = shared, given.held, draws, False
        self._context, self._kept = (mode.current().autocast, devices.default()), set[int]()
        # For `create_graph`, what the inputs that it is about to write to were.
        self._before = {at: (detach(inputs[at]).clone(), edge_of(inputs[at])) for at in shared.halves.written_inputs}

    def save(self, inputs: Sequence[Tensor], storages: Sequence[Storage]) -> None:
        shared, hooks, written = self._shared, mode.current().saved_hooks, self._before
        self._versions = [storage.version for storage in shared.trace.storages]
        made = zip(shared.halves.saved, shared.halves.saved_places, strict=True)
        self._saved: list[Saved | None] = [save(wrap(read.spec, storages[at]), None, hooks) for read, at in made]
        self._saved += [save(x, None if place in written else edge_of(x), hooks) for place, x in enumerate(inputs)]

    def on_last_pass(self) -> None:
        self._is_last_pass = True

    def release(self) -> None:
        self._saved = [saved if place in self._kept else None for place, saved in enumerate(self._saved)]
        self._before = {}

    def _unpack(self, place: int) -> Tensor:
        if (saved := self._saved[place]) is None:
            raise already_released(self)
        count = len(self._shared.halves.saved)
        return saved.unpack(self, f"input {place - count}" if place >= count else "a result of its forward")

    def _check_unchanged(self, variables: Sequence[int]) -> None:
        """One that only a hook or a Function's backward reads was never saved, and is read as it is now."""
        trace = self._shared.trace
        for place in (x for x in variables if x < self._shared.first_own_variable):
            if (storage := trace.storages[place]).version != self._versions[place]:
                saved = Saved(trace.captured[storage], None)
                saved.version = self._versions[place]
                saved.unpack(self, "a parameter or a buffer")

    def unfinished(self, present: int) -> Collection[int]:
        watched = {place for place, _ in (self.hooks or {}).values()}.union(self.keepers or ())
        return {place for place in watched if self._shared.after[place] & present}

    def backward(self, grads: Sequence[Tensor | None], needs: Sequence[bool]) -> Sequence[Tensor | None]:
        shared, now = self._shared, mode.current()
        present = sum(1 << place for place, x in enumerate(grads) if x is not None)
        watched, is_stale = self.unfinished(present), shared.own_guard and not shared.own_guard.passes()
        if watched or is_stale or now.grad_enabled or now.batch or now.interceptor.executor:
            return self._eagerly(grads, watched)
        variant = shared.variant(present, tuple(needs))
        self._check_unchanged(variant.variables)
        pairs = [(self._unpack(at), shared.layouts[at]) for at in variant.saved]
        pairs += [(grads[at], shared.seeds[at]) for at in variant.seeds]  # type: ignore[misc]
        tensors = [lying_as(x, read.spec, read.tag, read.offset) for x, read in pairs]
        given, offsets = [x._storage.vm for x in tensors], offsets_of(tensors)
        given += [shared.trace.storages[place].vm for place in variant.variables]
        given += tables_for(variant.program.numbers, self._draws)
        del pairs, tensors
        self._kept = variant.kept
        if self._is_last_pass:
            self.release()
        results: list[Tensor | None] = [None] * len(needs)
        for place, read, vm in zip(
            variant.places, variant.program.results, variant.runner(given, offsets), strict=True
        ):
            results[place] = wrap(read.spec, Storage(vm), read.offset)
        return results

    def _eagerly(self, grads: Sequence[Tensor | None], watched: Collection[int]) -> list[Tensor | None]:
        """For gradients that are recorded or batched, for state that has changed, and for the `watched` outputs."""
        outputs, since = self._run_again()
        if any(x is None for x in grads):  # which may have a pass later
            self._kept = set(range(len(self._saved)))
        for place in watched:
            register_hook(outputs[place], functools.partial(self._show, place))
        used = [(x, grad) for x, grad in zip(outputs, grads, strict=True) if grad is not None]
        found = History([x for x, _ in used], since).gradients([x for _, x in used], mode.current().grad_enabled)
        return [found.pop(edge, None) if edge else None for edge in self.edges]

    def _show(self, place: int, gradient: Tensor) -> Tensor:
        """Give the whole gradient of an output that leads to another to its hooks and its `grad`."""
        for index, hook in list((self.hooks or {}).values()):
            if index == place and (changed := hook(gradient)) is not None:
                gradient = changed
        if self.keepers and place in self.keepers and (x := self.keepers[place]()) is not None:
            x.grad = gradient.clone() if x.grad is None else x.grad + gradient
        return gradient

    def _run_again(self) -> tuple[list[Tensor], int]:
        """Eagerly, as a checkpoint does. It gives the outputs, and the mark from which their history is new."""
        shared, trace, halves = self._shared, self._shared.trace, self._shared.halves
        if halves.reads_what_it_overwrites:
            raise RuntimeError(
                "compile: for create_graph=True, a hook on an output that leads to another, or state that has changed "
                "since forward, backward has to run the function again. It cannot, as that reads a tensor from outside "
                "and then overwrites it; call it uncompiled."
            )
        self._check_unchanged([at for at, x in enumerate(trace.program.variables) if x not in halves.only_written])
        inputs = [self._input(place) for place in range(len(trace.inputs))]
        (autocast, device), since = self._context, mark()
        again = {"region": _Again(self._draws), "autocast": autocast and autocast.afresh(), "batch": None}
        as_at_first = mode.using(grad_enabled=True, inside=None, **again)
        with shared.guard.rewound(), trace.manner.assumed(), devices.as_default(device), as_at_first:
            inputs = [x.clone() if place in self._before else x for place, x in enumerate(inputs)]
            call = Copies(shared.form, inputs, self._held)
            tensors = call.describe(shared.function(*call.args, **call.kwargs), trace.known)[0].tensors
        outputs = [find(tensors) for find in trace.finders] if len(tensors) == len(trace.results.places) else []
        if [x._spec.like() for x in outputs] != [spec.like() for spec in trace.outputs]:
            raise RuntimeError("compile: the function gave other results when backward ran it again")
        return outputs, since

    def _input(self, place: int) -> Tensor:
        """As the function was given it."""
        if place not in self._before:
            return self._unpack(len(self._shared.halves.saved) + place)
        x = detach(self._before[place][0])
        x._edge = self._before[place][1]
        return x


class _Again:
    """The `Region` of that run. It takes the call's draws, and writes only to what it has made itself."""

    is_rerun = True

    def __init__(self, draws: list[int]) -> None:
        self._draws, self._made = zip(draws[::2], draws[1::2], strict=True), weakref.WeakSet[Storage]()

    def draw(self, fresh: Callable[[], tuple[int, int]]) -> tuple[int, int]:
        return next(self._draws)

    def may_write(self, target: Tensor) -> bool:
        return target._storage in self._made

    def note(self, how: tuple[Any, ...], inputs: Sequence[Any], outputs: Sequence[Tensor], overwrote: bool) -> None:
        self._made.update(() if overwrote else (output._storage for output in outputs))
