"""What a trace did to Python's state. It is undone, so that compiling changes nothing, and repeated at each call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from minitensor.core.history import detach_, requires_grad_
from minitensor.core.node import AccumulateGrad, Edge, set_history
from minitensor.core.tensor import Tensor
from minitensor.graph import streams
from minitensor.graph.snapshots import Change, Snapshot, holds_traced
from minitensor.graph.watch import Watch


class Objection(NamedTuple):
    deed: str  # what the function did
    advice: str  # what follows that, for the author of a Graph


class Fault(NamedTuple):
    """An effect that cannot be repeated."""

    objection: Objection
    # For a second run, which looks for the line: whether, by its watch, it has got as far.
    has_happened: Callable[[Watch], bool]


class Effects:
    def __init__(self, watch: Watch) -> None:
        """Takes them back."""
        watch.finish()
        self.repeats: list[Callable[[], object]] = []
        self.changes: list[Change] = []  # those among the repeats
        self.are_more_than_modes = False
        self.histories: dict[Tensor, Edge] = {}  # that the trace left on tensors from outside
        self.fault = _advanced_stream(watch)
        for stream, position in watch.streams.values() if self.fault else ():
            streams.rewind(stream, position)
        changes = [(snapshot, change) for snapshot in watch.snapshots() for change in snapshot.changes()]
        for _, change in changes:
            change.undo()
        for snapshot, change in changes:
            if not self.fault and holds_traced(change.added):
                self.fault = Fault(_left_in(change.name), partial(_holds_result, snapshot))
            if change.matters:
                self.changes.append(change)
                self.repeats.append(change.redo)
                self.are_more_than_modes |= not change.is_mode
        for memo in watch.memos:
            if holds_traced([memo]):  # eager mode would be handed a tensor with no values
                memo.cache_clear()
        for tensor, edge in watch.tensors.items():
            if tensor._edge is not edge:
                self._take_back_history(tensor, edge)

    def _take_back_history(self, tensor: Tensor, before: Edge | None) -> None:
        after, repeat = tensor._edge, None
        if not (_is_history(before) or _is_history(after)):
            if bool(before) != bool(after):
                requires_grad_(tensor, bool(before))
                repeat = partial(requires_grad_, tensor, bool(after))
        elif tensor._view is None:  # a view's follows its base's
            set_history(tensor, before)
            if after and _is_history(after):
                self.histories[tensor] = after
            repeat = partial(detach_, tensor) if _is_history(before) else None  # what a Graph writes has no history
        if repeat:
            self.repeats.append(repeat)
            self.are_more_than_modes = True


def _is_history(edge: Edge | None) -> bool:
    return edge is not None and not isinstance(edge[0], AccumulateGrad)


def _holds_result(snapshot: Snapshot, _: Watch) -> bool:
    return any(holds_traced(change.added) for change in snapshot.changes())


def _left_in(name: str) -> Objection:
    return Objection(
        f"set {name} to a tensor that it computed",
        "which a Graph cannot do at each call. "
        "Return the tensor, or keep it in a buffer and write to that in place, as with copy_().",
    )


DRAW = Objection(
    "drew from a random generator of Python's or NumPy's",
    "and a Graph would repeat that one draw. "
    "Draw with minitensor, as by rand(), or outside the Graph, and pass the result as a tensor.",
)
_NEXT = Objection(
    "took an item from an iterator",
    "and a Graph would repeat that one item. Take it outside the Graph, and pass it as an argument.",
)


def _advanced_stream(watch: Watch) -> Fault | None:
    for stream, before in watch.streams.values():
        if watch.position_of(stream) != before:
            return Fault(DRAW if streams.is_random(stream) else _NEXT, lambda again: bool(_advanced_stream(again)))
    return None
