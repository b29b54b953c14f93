"""What a call of a compiled function does: run a plan, trace one, or run eagerly with the modules it calls compiled."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from minitensor.amp.casting import Caster
from minitensor.base import devices, mode
from minitensor.base.callers import OURS, outwards, package_of
from minitensor.base.dtypes import get_default_dtype
from minitensor.core.tensor import Tensor
from minitensor.graph.collecting import no_collections
from minitensor.graph.compiled.admission import Plans
from minitensor.graph.compiled.manner import is_capturing
from minitensor.graph.compiled.parts import Parts
from minitensor.graph.compiled.plan import Declined, Plan
from minitensor.graph.compiled.refusals import Needless, Untraceable
from minitensor.graph.compiled.structure import Description, describe_call
from minitensor.graph.compiled.tracing import input_of, trace
from minitensor.graph.sharing import Shared
from minitensor.graph.tracer import TraceError
from minitensor.module.module import Module

Choice = TypeVar("Choice")

_PATIENCE = 32  # times as many calls pass before each new attempt at what could not be traced
_MOST_PINNED, _MOST_SECOND_TRIES = 64, 16
_LEAST_OPS = 3  # in a module that is compiled by itself

_WHOLE, _IN_PARTS = object(), object()  # the ways to run eagerly

sessions = weakref.WeakSet["Session"]()


class Session:
    """One use of `compile`: its function, and the modules that are compiled by themselves if that cannot be traced."""

    def __init__(self, function: Callable[..., Any], fullgraph: bool) -> None:
        self.function, self.fullgraph = function, fullgraph
        self.reset()
        sessions.add(self)

    def reset(self) -> None:
        self.root, self.has_warned = Compiled(self.function, is_part=False), False
        self.parts = Parts(self.function, lambda module: Compiled(module._call_impl, is_part=True))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.parts.next_call()
        return self.root.call(self, self.function, args, kwargs)

    def report(self, refusal: Untraceable) -> None:
        if isinstance(refusal, Needless) or (not self.fullgraph and (self.has_warned or refusal.is_expected)):
            return
        name = getattr(self.function, "__qualname__", None) or type(self.function).__name__
        cause = f"{name} cannot be traced whole: {refusal.reason}.\n  {refusal.find_line()}"
        if self.fullgraph:
            raise TraceError(f"compile: with fullgraph=True, {cause}") from None
        self.has_warned = True
        level = next(
            (at for at, x in enumerate(outwards(sys._getframe()), 1) if package_of(x.f_globals) not in OURS), 1
        )
        warnings.warn(
            f"compile: {cause}\nIt runs eagerly, and the modules that it calls are compiled.", stacklevel=level
        )


class InParts(mode.Interceptor):
    """Eager mode, in which modules are compiled as they are called."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.calls, self._session, self._region = mode.EAGER.calls, session, mode.current().region

    def module_call(self, module: Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        # A checkpoint that began within this call will run its function again outside it, and must find it the same.
        if mode.current().region is not self._region or (part := _as_at_first(self._session.parts.of(module))) is None:
            return forward
        return lambda *args, **kwargs: part.call(self._session, forward, args, kwargs)

    def detect_with(self, detector: Any) -> Any:
        before, eager = super().detect_with(detector), mode.EAGER
        self.detector, self.on_call, self.on_node = eager.detector, eager.on_call, eager.on_node
        return before


def _as_at_first(choice: Choice) -> Choice:
    """A checkpoint's second run has to go the way that its first did. So the choice joins its log of draws."""
    region: Any = mode.current().region
    return region.draw(lambda: (choice, 0))[0] if region else choice


def call_uncompiled(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(mode.current().interceptor) is not InParts:
        return function(*args, **kwargs)
    return _call_under(mode.EAGER, function, args, kwargs)


def _call_under(interceptor: mode.Interceptor, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The function's own changes to the mode stay."""
    before = mode.current().interceptor
    try:
        mode.change(interceptor=interceptor)
        return function(*args, **kwargs)
    finally:
        mode.change(interceptor=before)


@dataclass
class _Refusal:
    """Hooks come and go, so it is tried again, ever more rarely."""

    wait: int = _PATIENCE
    calls: int = 0


class Compiled:
    """The plans of one function."""

    def __init__(self, function: Callable[..., Any], is_part: bool) -> None:
        self._function, self._is_part = function, is_part
        owner = getattr(function, "__self__", function)
        self._attributes = vars(owner) if isinstance(owner, Module) else {}
        self.plans, self._shared = Plans(), Shared()
        self._refusals: dict[Hashable, _Refusal] = {}
        self._second_tries = 0
        self._pinned: dict[int, object] = {}  # arguments that the function can also reach by itself, so no copy will do

    def call(self, session: Session, eager: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        now = mode.current()
        is_plain = now.interceptor is mode.EAGER or type(now.interceptor) is InParts
        if not is_plain or is_capturing() or now.batch:
            return eager(*args, **kwargs)
        casts = tuple(now.autocast.settings.values()) if isinstance(now.autocast, Caster) else None
        kind = now.grad_enabled, self._attributes.get("training"), casts, len(args), *kwargs
        if len(self._pinned) > _MOST_PINNED:
            self._pinned = {}
        refusal = None
        try:
            has_choice = not (now.is_rerun or mode.EAGER.detector)
            way, given = self._choose(session, kind, args, kwargs) if has_choice else (_WHOLE, None)
        except Untraceable as error:
            refusal, given = error.with_traceback(None), None
            way = self._after_refusal(session, kind, refusal)
        if now.region:
            holds_tensors = given and any(isinstance(x, Tensor) for x in given.held)  # a second run gets others
            way = _as_at_first(_WHOLE if isinstance(way, Plan) and (holds_tensors or not way.can_run_twice) else way)
        if isinstance(way, Plan):
            try:
                return way(given or describe_call(args, kwargs, self._pinned)[1])
            except Declined:
                pass
        if way is _IN_PARTS:
            return _call_under(InParts(session), eager, args, kwargs)
        result = call_uncompiled(eager, args, kwargs)
        if refusal and kind not in self._refusals:
            self._try_again(session, kind, refusal, args, kwargs)
        return result

    def _choose(
        self, session: Session, kind: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], insists: bool = False
    ) -> tuple[object, Description | None]:
        if refusal := self._refusals.get(kind):
            refusal.calls += 1
            if refusal.calls < refusal.wait and not self.plans:
                return _IN_PARTS, None
        elif not insists and self.plans.passes_over(kind):
            return _WHOLE, None
        form, given = describe_call(args, kwargs, self._pinned)
        tensors, defaults = tuple(map(input_of, given.tensors)), (get_default_dtype(), devices.default())
        signature = kind, form, tensors, tuple(map(id, given.held)), defaults
        if (plan := self.plans.find(signature)) is None:
            if refusal and refusal.calls < refusal.wait:
                return _IN_PARTS, None
            use = kind, *((spec.dtype, is_leaf) for spec, *_, is_leaf in tensors)
            if not (insists or refusal or self.plans.admits(signature, use)):
                return _WHOLE, None
            if not refusal and (name := self.plans.keeps_changing(signature)):
                raise Untraceable(f"{name} is another at each call", is_lasting=True)
            plan, insists = self._compile(session, form, given), True
            if plan.known.isdisjoint(map(id, given.parts)):
                self.plans.add(signature, use, plan)
                self._refusals.pop(kind, None)
        if shared := {id(x): x for x in (*given.parts, *given.tensors) if id(x) in plan.known}:
            self._pinned |= shared
            return self._choose(session, kind, args, kwargs, insists)
        return plan, given

    def _compile(self, session: Session, form: Any, given: Description) -> Plan:
        with mode.using(interceptor=mode.EAGER), no_collections():
            try:
                traced, guard = trace(self._function, form, given, session.parts.lasting)
                if self._is_part and len(traced.program.nodes) < _LEAST_OPS:
                    raise Needless("it is too small")
                return Plan(self._function, form, traced, guard, self._shared)
            except Exception as error:
                if session.fullgraph:
                    raise
                raise Untraceable.from_error(error) from None

    def _after_refusal(self, session: Session, kind: Hashable, refusal: Untraceable) -> object:
        if refusal.is_lasting or session.fullgraph or kind in self._refusals:
            self._give_up(session, kind, refusal)
            return _IN_PARTS
        return _WHOLE

    def _try_again(self, session: Session, kind: Hashable, refusal: Untraceable, args: Any, kwargs: Any) -> None:
        """The eager call may have done what only a first one does. It has not raised, so the error was the trace's."""
        self._second_tries += 1
        if self._second_tries > _MOST_SECOND_TRIES:
            return self._give_up(session, kind, refusal)
        try:
            self._choose(session, kind, args, kwargs, insists=True)
        except Untraceable as again:
            self._give_up(session, kind, again)
        return None

    def _give_up(self, session: Session, kind: Hashable, refusal: Untraceable) -> None:
        session.report(refusal)
        earlier = self._refusals.get(kind)
        self._refusals[kind] = _Refusal(_PATIENCE * (earlier.wait if earlier else 1))
