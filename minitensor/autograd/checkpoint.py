"""Checkpoints: saved-tensor hooks that keep nothing, and a rerun that makes the tensors again for backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ContextDecorator, nullcontext, suppress
from typing import Any, TypeVar

from minitensor.autograd.provenance import Origin, Provenance
from minitensor.base import devices, mode
from minitensor.base.mode import Region, SavedTensorHooks
from minitensor.base.nesting import leaves, map_leaves
from minitensor.core.history import detach
from minitensor.core.node import Node
from minitensor.core.saved import Saved, save
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.core.views import edge_of

Result = TypeVar("Result")
Contexts = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]


class _StopRerun(BaseException):
    """Ends a rerun. It is no Exception, so that the function's own handlers let it through."""


class CheckpointError(RuntimeError):
    """A checkpointed function did something else when it was run again."""


def _differs(how: str) -> CheckpointError:
    return CheckpointError(
        f"checkpoint: the function computed something else when it was run again: {how}. It must take the same "
        "branches and use the same numbers and tensors each time, and may not read a tensor before it overwrites it."
    )


class Checkpoint(Node):
    """Stands in for the history of an input during a rerun, so that nothing done there reaches the real graph."""

    __slots__ = ()


class _Slot:
    """What a node keeps in place of a tensor. A rerun fills it, and backward empties it."""

    __slots__ = ("__weakref__", "description", "identity", "segment", "value")

    def __init__(self, segment: _Segment, identity: object, description: str) -> None:
        self.segment, self.identity, self.description = segment, identity, description
        self.value: Saved | None = None

    def take(self) -> Tensor:
        if self.value is None:
            self.segment.rerun()
        saved, self.value = self.value, None
        assert saved
        return saved.unpack(Checkpoint((), ()), self.description)


class _FirstRun:
    """The `Region` of the first run. An enclosing checkpoint is told of everything too."""

    def __init__(self, segment: _Segment, outer: Region | None) -> None:
        self._segment, self._outer = segment, outer

    @property
    def is_rerun(self) -> bool:
        return self._outer is not None and self._outer.is_rerun

    def draw(self, fresh: Callable[[], tuple[int, int]]) -> tuple[int, int]:
        self._segment.draws.append(self._outer.draw(fresh) if self._outer else fresh())
        return self._segment.draws[-1]

    def may_write(self, target: Tensor) -> bool:
        self._segment.provenance.origin(target)
        return self._outer is None or self._outer.may_write(target)

    def note(self, how: tuple[Any, ...], inputs: Sequence[Any], outputs: Sequence[Tensor], overwrote: bool) -> None:
        self._segment.provenance.note(how, inputs, outputs, overwrote)
        if self._outer:
            self._outer.note(how, inputs, outputs, overwrote)

    def pack(self, tensor: Tensor) -> _Slot:
        segment = self._segment
        slot = _Slot(segment, segment.provenance.identity(tensor), segment.describe(tensor))
        segment.slots.append(weakref.ref(slot))
        return slot


class _Rerun:
    """The `Region` of a later run. It takes the logged draws, and writes only to what it has made itself."""

    is_rerun = True

    def __init__(self, segment: _Segment) -> None:
        self._segment, self._draws = segment, iter(segment.draws)
        self._made: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.wanted = max(place for place, slot in enumerate(segment.slots, 1) if slot())
        self.packed = 0

    def draw(self, fresh: Callable[[], tuple[int, int]]) -> tuple[int, int]:
        if (logged := next(self._draws, None)) is None:
            raise _differs("it drew more random numbers")
        return logged

    def may_write(self, target: Tensor) -> bool:
        return target._storage in self._made

    def note(self, how: tuple[Any, ...], inputs: Sequence[Any], outputs: Sequence[Tensor], overwrote: bool) -> None:
        if not overwrote:
            self._made.update(output._storage for output in outputs)
        self._segment.provenance.note(how, inputs, outputs, overwrote)

    def pack(self, tensor: Tensor) -> Tensor:
        segment, place = self._segment, self.packed
        if place < self.wanted and (slot := segment.slots[place]()):
            is_checked = segment.compares or segment.provenance.origin(tensor).modified
            if is_checked and segment.provenance.identity(tensor) != slot.identity:
                raise self._mismatch(slot, tensor)
            slot.value = Saved(tensor, None)
        self.packed += 1
        if self.packed == self.wanted and segment.stops_early:
            raise _StopRerun
        return tensor

    def _mismatch(self, slot: _Slot, tensor: Tensor) -> CheckpointError:
        if modified := self._segment.provenance.origin(tensor).modified:
            return CheckpointError(
                f"checkpoint: the function reads a {modified} tensor that has been modified by an inplace operation "
                "since it first ran. Call backward before the change, or change a clone()."
            )
        return _differs(f"it first saved {slot.description}, and now another, {self._segment.describe(tensor)}")


class _Segment:
    """A call that can be made again. Only its slots hold it, so it goes when backward is done with them."""

    def __init__(
        self, function: Callable[..., Any], arguments: Any, context: Any, compares: bool, stops_early: bool
    ) -> None:
        self._function, self._context, self.compares, self.stops_early = function, context, compares, stops_early
        self.provenance, self.draws, self.slots = Provenance(), list[tuple[int, int]](), list[weakref.ref[_Slot]]()
        current = mode.current()
        self._autocast, self._default_device = current.autocast, devices.default()
        # The containers are copied, as the caller may go on to change them, and each tensor gives way to an `_Input`.
        self._inputs = {x: _Input() for x in leaves(arguments) if isinstance(x, Tensor)}
        self._arguments = map_leaves(lambda x: self._inputs[x] if isinstance(x, Tensor) else x, arguments)
        for tensor in self._inputs if current.saved_hooks else ():
            self.provenance.assign(tensor, self.provenance.origin(tensor)._replace(may_be_laid_out_anew=True))

    def describe(self, tensor: Tensor) -> str:
        return f"a {tensor._spec} tensor from {self.provenance.origin(tensor).maker}"

    def save_inputs(self) -> None:
        """After the first run, as that may have written to them, and the rerun will not do so again."""
        inputs, self._inputs = self._inputs, {}
        for tensor, saved in inputs.items() if self.slots else ():
            saved.keep(tensor, self.provenance, mode.current().saved_hooks)

    def rerun(self) -> None:
        for tensor, saved in self._inputs.items():  # the function has called backward, in its first run
            saved.keep(tensor, self.provenance, None)
        inputs = {x: x.restore(self.provenance) for x in dict.fromkeys(filter(_is_input, leaves(self._arguments)))}
        args, kwargs = map_leaves(lambda x: inputs[x] if _is_input(x) else x, self._arguments)
        region, autocast = _Rerun(self), self._autocast and self._autocast.afresh()
        hooks = SavedTensorHooks(region.pack, detach)
        as_at_first = mode.using(grad_enabled=True, autocast=autocast, inside=None, region=region, saved_hooks=hooks)

        def run() -> None:
            with suppress(_StopRerun), devices.as_default(self._default_device):
                self._function(*args, **kwargs)

        with as_at_first:
            _call_within(self._context, run)
        if region.packed < region.wanted:
            raise _differs(f"it first saved {len(self.slots)} tensors for backward, and now {region.packed}")


def _call_within(context: Any, function: Callable[[], None]) -> None:
    """What `@contextmanager` gives can be entered only once, but as a decorator it starts afresh at each call."""
    if isinstance(context, ContextDecorator):
        context(function)()
    else:
        with context:
            function()


class _Input:
    """A tensor argument. It is saved as any other tensor is, so an enclosing checkpoint or hook takes it over."""

    _saved: Saved
    _origin: Origin

    def keep(self, tensor: Tensor, provenance: Provenance, hooks: SavedTensorHooks | None) -> None:
        self._origin = provenance.origin(tensor)
        self._saved = save(tensor, edge_of(tensor) and (Checkpoint((), (tensor._spec,)), 0), hooks)

    def restore(self, provenance: Provenance) -> Tensor:
        tensor = self._saved.unpack(Checkpoint((), ()), "its input")
        provenance.assign(tensor, self._origin)
        return tensor


def _is_input(value: object) -> bool:
    return isinstance(value, _Input)


def checkpoint(
    function: Callable[..., Result],
    /,
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], Contexts] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Result:
    """Call `function(*args, **kwargs)`, keeping only its arguments for backward, which calls it again.

    The rerun has the same autocast and the same random draws, from any generator. It leaves tensors from outside as
    they are, running statistics among them, and stops once it has what backward needs. If it computes something else,
    backward raises. So `use_reentrant`, `preserve_rng_state` and `debug` have nothing to change. `context_fn` returns
    a context for the first run and one for the rerun.
    """
    if not callable(function):
        raise TypeError(f"checkpoint: the first argument must be callable, not {type(function).__name__}")
    if determinism_check not in ("default", "none"):
        raise ValueError(f"checkpoint: determinism_check must be 'default' or 'none', not {determinism_check!r}")
    first_context, later_context = context_fn() if context_fn else (nullcontext(), nullcontext())
    if not mode.current().grad_enabled:
        with first_context:
            return function(*args, **kwargs)
    segment = _Segment(function, (args, kwargs), later_context, determinism_check == "default", early_stop)
    region = _FirstRun(segment, mode.current().region)
    with mode.using(region=region, saved_hooks=SavedTensorHooks(region.pack, _Slot.take)), first_context:
        result = function(*args, **kwargs)
    segment.save_inputs()
    return result


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    **options: Any,
) -> Any:
    """Run a Sequential, or a list of functions, in this many parts, and checkpoint all but the last."""
    steps = list(functions)
    if not isinstance(segments, int) or not 1 <= segments <= len(steps):
        raise ValueError(f"checkpoint_sequential: segments must be from 1 to {len(steps)}, not {segments!r}")
    size = len(steps) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        input = checkpoint(_in_turn, steps[start : start + size], input, **options)
    return _in_turn(steps[last:], input)


def _in_turn(steps: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x
