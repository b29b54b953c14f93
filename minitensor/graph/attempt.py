"""One run of a Graph's step or of a compiled function under a tracer, which leaves all as it was."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from minitensor.base import mode
from minitensor.graph import sources
from minitensor.graph.effects import DRAW, Effects, Objection
from minitensor.graph.ir import Program
from minitensor.graph.tracer import Tracer
from minitensor.graph.watch import Watch
from minitensor.vm.fusion import Read

_AFRESH = {"saved_hooks": None, "region": None, "inside": None, "observer": None}


class Attempt(ABC):
    effects: Effects

    def __init__(self, tracer: Tracer, watch: Watch) -> None:
        self.tracer, self.watch, tracer.on_use = tracer, watch, watch.add

    @abstractmethod
    def run(self) -> object:
        """Call the function within `tracing`."""

    @contextmanager
    def tracing(self, grad_enabled: bool) -> Iterator[None]:
        """Under the caller's autocast, and nothing else of the caller's."""
        outer = mode.current().autocast
        try:
            with self.tracer.installed(grad_enabled=grad_enabled, autocast=outer and outer.afresh(), **_AFRESH):
                yield
        finally:
            self.tracer.return_grads()
            self.effects = Effects(self.watch)

    def program(self, inputs: Iterable[Read], results: Iterable[Read]) -> Program:
        variables, tables = tuple(self.tracer.variables.values()), tuple(self.tracer.tables.values())
        return Program(tuple(inputs), variables, tables, tuple(self.tracer.nodes), tuple(results))

    def objection(self, another: Callable[[], Attempt]) -> tuple[Objection, Callable[[], str]] | None:
        """To an effect that no replay could repeat, with a function that finds the user's line, by another attempt."""
        if line := self.watch.entropy_line:
            return DRAW, line.__str__
        if not (fault := self.effects.fault):
            return None

        def find_line() -> str:
            again = another()
            return sources.line_that_causes(partial(fault.has_happened, again.watch), again.run)

        return fault.objection, find_line
