"""The settings that ops run under. Each thread, and each asyncio task, has its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, NoReturn, Protocol, TypeVar

Result = TypeVar("Result")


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


class Tracer(Protocol):
    """Stands in for every device's executor while a Graph is traced. It records calls, and runs none."""

    maybe_absent: dict[Any, Any]
    is_accumulating: bool

    def admit(self, inputs: Sequence[Any]) -> None:
        """Look over a call's inputs, before anything is made of their layouts."""

    def infer(self, key: tuple[Any, ...]) -> Any:
        """A call with no launch."""

    def run(self, call: Any, inputs: Sequence[Any]) -> list[Any]: ...
    def in_standard_order(self, storage: Any) -> Any: ...
    def constant(self, tensor: Any) -> Any: ...
    def draw(self, generator: Any) -> tuple[int, int]: ...
    def call_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def note_node(self, node: Any) -> None: ...
    def enter_node(self, node: Any) -> None: ...
    def backward_from(self, outputs: list[Any], has_gradient: bool) -> AbstractContextManager[list[Any]]: ...
    def show_grads(self) -> None: ...
    def borrow_grad(self, leaf: Any) -> None: ...
    def grad_of(self, leaf: Any) -> Any: ...
    def refuse(self, what: str) -> NoReturn: ...


@dataclass(frozen=True, slots=True)
class Mode:
    grad_enabled: bool = True
    autocast: Autocast | None = None
    saved_hooks: SavedTensorHooks | None = None
    region: Region | None = None
    tracer: Tracer | None = None
    # Why gradients are off, if autograd turned them off: for the forward of a Function, or for a backward pass.
    inside: Literal["function", "backward"] | None = None
    # Told `(op, inputs, attrs, result)` after each call.
    observer: Callable[..., None] | None = None

    @property
    def makes_activations(self) -> bool:
        """Whether backward may come to need what is being computed."""
        return self.grad_enabled or self.inside == "function"


_mode = ContextVar("minitensor.mode", default=Mode())  # noqa: B039 (a Mode is frozen)
current, restore = _mode.get, _mode.set


def is_autocasting(device_type: str) -> bool:
    autocast = current().autocast
    return autocast is not None and autocast.is_enabled(device_type)


def refuse_in_trace(what: str = "a tensor's values cannot be read") -> None:
    """For whatever would be done once, when a Graph is traced, and not at each of its calls."""
    if (tracer := current().tracer) is not None:
        tracer.refuse(what)


def show_grads() -> None:
    """Call before a `grad` is read or set for the user, as in a Graph it may still be scaled."""
    if (tracer := current().tracer) is not None:
        tracer.show_grads()


def change(**changes: Any) -> Mode:
    """Change the current mode, and return the one before."""
    previous = current()
    _mode.set(replace(previous, **changes))
    return previous


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    previous = current()
    inner, is_stale = replace(previous, **changes), False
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
        change(**changes)
        return function()
    finally:
        _mode.set(previous)
