"""The settings that ops run under. Each thread, and each asyncio task, has its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

Result = TypeVar("Result")

READING = "a tensor's values cannot be read"


class Autocast(Protocol):
    def __call__(self, op: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs in the dtypes to compute with. It is asked before each call but a view."""

    def is_enabled(self, device_type: str) -> bool: ...

    def afresh(self) -> Autocast: ...


class SavedTensorHooks(NamedTuple):
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


class Region(Protocol):
    """One run of a checkpointed function. It is told what the function does, so that it can be done again."""

    @property
    def is_rerun(self) -> bool: ...

    def draw(self, fresh: Callable[[], tuple[int, int]]) -> tuple[int, int]:
        """The seed and the offset for a random op. A first run takes them from `fresh`."""

    def may_write(self, target: Any) -> bool:
        """False if the first run has made this write already."""

    def note(self, how: tuple[Any, ...], inputs: Sequence[Any], outputs: Sequence[Any], overwrote: bool) -> None:
        """`how` is hashable, and with the inputs it fixes the values of the outputs."""


class Batch(Protocol):
    """A `vmap` whose function is running."""

    def seed(self, drawn: Any, where: Any) -> Any:
        """The seed for a random op on that device: the one that was drawn, or a batched tensor of seeds."""


class Interceptor:
    """What a trace has to see besides calls: modules, draws, gradients and side effects.

    These methods do the eager thing, and a trace overrides them. So their callers need not ask which is running.
    """

    __slots__ = ("__dict__", "__weakref__", "calls", "on_call", "on_node")  # which `apply` reads for each op

    joins_slices = False  # whether something later lays the gradients of slices side by side, so that backward need not

    def __init__(self) -> None:
        self.calls: dict[Any, Any] = {}  # the prepared ones, by their keys
        self.executor: Any = None  # which stands in for those of all devices
        self.detector: Any = None  # of anomalies, which backward shows each gradient
        # These two would be called for each op, so they are None unless there is something to do.
        # Told `(op, inputs, attrs)` before the key is made. It may make the call itself, and return the result.
        self.on_call: Callable[..., Any] | None = None
        self.on_node: Callable[[Any], None] | None = None  # one that autograd has just recorded

    def side_effect(self, what: str = READING) -> None:
        """The caller is about to do what a trace could not repeat. `what` is the trace's objection."""

    def module_call(self, module: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        """What to call for a module. `forward` includes its hooks."""
        return forward

    def draw(self, generator: Any) -> tuple[int, int]:
        """The seed and the offset for a random op."""
        return generator._next()

    def constant(self, make: Callable[[], Result]) -> Result:
        """A tensor that no op makes, but that comes from the program's data."""
        return make()

    def reordered(self, storage: Result, reorder: Callable[[Result], Result]) -> Result:
        """The row-major copy that is to take the place of a tagged storage."""
        return reorder(storage)

    def on_new_data(self, tensor: Any) -> None:
        """It is about to be pointed at other memory."""

    def detect_with(self, detector: Any) -> Any:
        """Look for anomalies with this, or with None stop. Returns the detector before it."""
        before, EAGER.detector = EAGER.detector, detector
        EAGER.on_call, EAGER.on_node = (detector.on_call, detector.on_node) if detector else (None, None)
        return before

    # For a dry run, whose values are all zeros, and which must leave older tensors as they are

    def needs_values(self, what: str) -> None:
        """The caller is about to read values that must be the true ones, as for a shape or a file."""

    def assume(self, valid: Any) -> None:
        """A check of this bool tensor is being passed, as it has no values."""

    def on_made(self, thing: Any) -> None:
        """No executor has made it, so none can tell its age: a storage over foreign memory, or a Graph, say."""

    def on_change(self, what: str, things: Iterable[Any]) -> None:
        """Tensors, their gradients or their optimizer's state, or a Graph, are about to change, and not by an op."""

    def restore_later(self, thing: Any) -> None:
        """Its attributes are about to change, and a dry run puts them back as it ends."""

    # Gradients, as the user sees them

    def on_grads_used(self) -> None:
        """In a trace they may still be scaled until now."""

    def grad_of(self, leaf: Any) -> Any:
        return leaf._grad

    def set_grad(self, leaf: Any, grad: Any) -> None:
        leaf._grad = grad

    # Gradients, as backward and data parallelism see them

    def backward(self, run: Callable[[list[Any]], object], outputs: list[Any], has_gradients: bool) -> None:
        """Have `run` fill the gradients from these outputs, or from their scaled forms."""
        run(outputs)

    def on_visit(self, node: Any) -> None:
        """Backward is about to run this node."""

    def on_accumulate(self, leaf: Any) -> None:
        """Backward is about to add to its gradient."""

    def syncs_grads(self, is_asked: bool) -> bool:
        """Whether the next backward pass is to average its gradients over the ranks."""
        return is_asked

    def local_grad(self, leaf: Any) -> tuple[Any, bool]:
        """What backward has left, and whether it is sure that there is any."""
        return leaf._grad, leaf._grad is not None

    def on_maybe_absent(self, leaf: Any, is_absent: Any) -> None:
        """Its gradient stands for none if this 0-dim tensor, which has no value yet, turns out true."""


EAGER = Interceptor()


@dataclass(slots=True)
class Mode:
    """Never changed once it is made. It is not frozen only because that would make `but` five times as slow."""

    grad_enabled: bool = True
    autocast: Autocast | None = None
    saved_hooks: SavedTensorHooks | None = None
    region: Region | None = None
    batch: Batch | None = None
    interceptor: Interceptor = EAGER
    # Why gradients are off, if autograd turned them off: for the forward of a Function, or for a backward pass.
    inside: Literal["function", "backward"] | None = None
    # Told `(op, inputs, attrs, result)` after each call.
    observer: Callable[..., None] | None = None

    def but(self, changes: dict[str, Any]) -> Mode:
        changed = Mode(*_settings(self))
        for name in changes:
            setattr(changed, name, changes[name])
        return changed

    @property
    def makes_activations(self) -> bool:
        """Whether backward may come to need what is being computed."""
        return self.grad_enabled or self.inside == "function"

    @property
    def is_rerun(self) -> bool:
        """Whether a checkpoint is running its function again."""
        return self.region is not None and self.region.is_rerun


_settings = attrgetter(*Mode.__match_args__)
_mode = ContextVar("minitensor.mode", default=Mode())  # noqa: B039 (a Mode is never changed)
current, restore = _mode.get, _mode.set


def is_autocasting(device_type: str) -> bool:
    autocast = current().autocast
    return autocast is not None and autocast.is_enabled(device_type)


def side_effect(what: str = READING) -> None:
    """For whatever would be done once, when a Graph is traced, and not at each of its calls."""
    current().interceptor.side_effect(what)


def change(**changes: Any) -> Mode:
    """Change the current mode, and return the one before."""
    previous = current()
    _mode.set(previous.but(changes))
    return previous


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    previous = current()
    inner, is_stale = previous.but(changes), False
    try:
        _mode.set(inner)
        yield
    except GeneratorExit as closing:
        # With no traceback from the block, Ctrl-C has cut its exit short, and outer blocks may have ended since.
        is_stale = current() is not inner and not (closing.__traceback__ and closing.__traceback__.tb_next)
        raise
    finally:
        if not is_stale:
            _mode.set(previous)


def call_using(function: Callable[[], Result], **changes: Any) -> Result:
    """As `using`, but Ctrl-C cannot come between the end of the work and the change back."""
    previous = current()
    try:
        _mode.set(previous.but(changes))
        return function()
    finally:
        _mode.set(previous)
