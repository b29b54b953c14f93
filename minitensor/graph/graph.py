"""The class that users subclass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from minitensor.amp.grad_scaler import GradScaler, StaticGradScaler
from minitensor.base import mode
from minitensor.base.devices import DeviceLike
from minitensor.base.scope import out_of_scope
from minitensor.base.spec import integer
from minitensor.core.tensor import Tensor
from minitensor.graph import arguments, printing, runtime_state, state
from minitensor.graph.capture import capture
from minitensor.graph.config import GraphConfig
from minitensor.graph.members import Members
from minitensor.graph.passes import pipeline, rewritten
from minitensor.graph.plan import GraphPlan
from minitensor.graph.signature import Signature, signature_of
from minitensor.graph.tracer import Tracer
from minitensor.module.loading import IncompatibleKeys
from minitensor.module.module import Module
from minitensor.optim.lr_scheduler import LRScheduler
from minitensor.optim.optimizer import Optimizer

Init = TypeVar("Init", bound=Callable[..., None])


class Graph:
    """Subclass it, assign modules to attributes in `__init__`, and define `build`.

    The first call traces `build` and compiles it, and later calls replay that. With `add_optimizer`, `build` calls
    `backward` on its loss, and each call is a whole training step. Parameters and optimizer state are shared with the
    eager objects. The `debug_` arguments are those of `debug`.
    """

    __slots__ = ("__dict__", "__weakref__", "_members")

    def __init__(self, *, enable_get_runtime_state_dict: bool = False, debug_v_level: int = -1, **debug: Any) -> None:
        self._members = Members(type(self), vars(self))
        mode.current().interceptor.on_made(self)
        self.enable_save_runtime_state_dict(enable_get_runtime_state_dict)
        if unknown := [name for name in debug if not name.startswith("debug_")]:
            raise TypeError(f"Graph() got an unexpected keyword argument {unknown[0]!r}")
        self.debug(debug_v_level, **{name.removeprefix("debug_"): value for name, value in debug.items()})

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Define this in a subclass as the step to trace. It gets the arguments of the call."""
        raise NotImplementedError(
            f"{type(self).__name__} does not define build(), and has loaded no plan for these arguments and modules"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Optimizer):
            raise AttributeError(f"{name}: a Graph takes an optimizer through add_optimizer, not as an attribute")
        if isinstance(value, Tensor):
            raise AttributeError(f"{name}: a tensor cannot be a Graph's attribute; make it a module's buffer")
        if isinstance(value, Module) and not hasattr(self, "_members"):
            raise AttributeError(f"cannot assign module {name!r} before Graph.__init__() is called")
        super().__setattr__(name, value)
        if name == "__class__":
            self._members.kind = value
            self._members.cache.clear()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph cannot be copied or pickled; make another, and load its state_dict() into that")

    @property
    def name(self) -> str:
        """What this Graph is called in its printed form and in its state."""
        return self._members.name

    @property
    def config(self) -> GraphConfig:
        """The settings for mixed precision, fusion, gradient accumulation and the memory budget."""
        return self._members.config

    @property
    def training(self) -> bool:
        """Whether it has an optimizer."""
        return bool(self._members.training.trainers)

    @property
    def is_compiled(self) -> bool:
        """Whether the Graph holds a plan, from a call or from a loaded runtime state."""
        return bool(self._members.cache.plans())

    @staticmethod
    def trace(function: Callable[..., Any]) -> Graph:
        """A Graph whose `build` is a plain function, or a module."""
        kind = type(f"{getattr(function, '__name__', type(function).__name__)}_graph", (_OfFunction,), {})
        graph: Graph = kind(function)
        return graph

    # Training

    def add_optimizer(self, optim: Optimizer, *, lr_sch: LRScheduler | None = None, is_sparse: bool = False) -> None:
        """Each call then updates its parameters, and steps the schedule unless the update was skipped."""
        if is_sparse:
            raise NotImplementedError(out_of_scope("is_sparse=True"))
        self._members.training.add(optim, lr_sch)
        self._members.cache.clear()

    def set_grad_scaler(self, grad_scaler: GradScaler | StaticGradScaler | None = None) -> None:
        """Scale the loss with this scaler, or with None stop scaling. The next call compiles again."""
        self._members.training.scaling.use(grad_scaler)
        self._members.cache.clear()

    @property
    def step_was_skipped(self) -> bool:
        """Whether the latest call's gradients overflowed, so that it updated nothing. On a GPU this waits for it."""
        return self._members.training.scaling.was_skipped()

    # Compiling and running

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        members = self._members
        if isinstance(tracer := mode.current().interceptor, Tracer):
            if self.training:
                tracer.refuse("a Graph that has an optimizer cannot be called")
            return self.build(*args, **kwargs)
        if mode.current().batch:
            raise RuntimeError("vmap: a Graph cannot be called inside it; use vmap in the Graph's build()")
        with members.shared.lock:
            plan, inputs, rates = self._plan_for(args, kwargs)
            if writes := plan.trace.writes:
                arguments.check_apart(writes, parts := arguments.parts_of((args, kwargs)))
            with plan.exclusion():
                outputs, report = plan.run(inputs, rates)
                if writes:
                    outputs, made = outputs
                    arguments.repeat(writes, parts, iter(made))
                plan.guard.repeat_changes()
                if checks := plan.trace.checks:
                    checks.read(report.pop())
                if members.training.trainers:
                    members.training.finish_step(report)
        return outputs

    def _compile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for these arguments, and run nothing. The name is OneFlow's."""
        with self._members.shared.lock:
            self._plan_for(args, kwargs)

    def _plan_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[GraphPlan, list[Tensor], list[float]]:
        mode.current().interceptor.on_change("calling a Graph", (self,))
        (signature, inputs), (rates, built_in) = signature_of(args, kwargs), self._members.training.rates()
        if (detector := mode.EAGER.detector) and type(self).build is not Graph.build:  # a loaded plan has no checks
            signature = signature._replace(rest=(*signature.rest, "detect_anomaly", detector.checks_nan))
        plan = self._found_or_compiled(args, kwargs, signature, built_in)
        # Whether a write reaches an input can depend on its strides, as `contiguous()` and `reshape()` may copy it.
        if not all(inputs[place]._spec.is_contiguous for place in plan.trace.written_inputs):
            specs = (
                x._spec if place in plan.trace.written_inputs else x._spec.like() for place, x in enumerate(inputs)
            )
            plan = self._found_or_compiled(args, kwargs, signature._replace(specs=tuple(specs)), built_in)
        return plan, inputs, rates

    def _found_or_compiled(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], signature: Signature, built_in: object
    ) -> GraphPlan:
        members = self._members
        if (plan := members.cache.find(signature, built_in)) is None:
            members.cache.drop_stale()
            members.cache.check_shapes(self.name, signature)
            if self.config._budget is not None:
                members.shared.release()  # compiling may make an optimizer's state
            stage = printing.StageLog(members)
            trace, guard = capture(members, self.build, (args, kwargs), signature)
            members.note_captured([*(plan.trace for plan in members.cache.plans()), trace])
            state.load_awaited(members)
            program = rewritten(trace.program, pipeline(self.config._fuses), stage)
            plan = GraphPlan(replace(trace, program=program), guard, members.shared, self.config._budget)
            stage("planning memory and linking", plan.layout.program, is_last=True)
            members.cache.add(plan)
            members.cache.count_trace(self.name, plan)
        return plan

    @staticmethod
    def with_dynamic_input_shape(*, size: int = 10, enable_shared: bool = True) -> Callable[[Init], Init]:
        """Decorates `__init__`. The Graph then takes any shapes, and keeps plans for the first and the latest few.

        Its plans always share their variables, whatever `enable_shared` is.
        """
        if integer("with_dynamic_input_shape", "size", size) < 2:
            raise ValueError(
                f"with_dynamic_input_shape: size counts the first plan, and must be at least 2, not {size}"
            )

        def decorate(init: Any) -> Any:
            @functools.wraps(init)
            def wrapper(self: Graph, *args: Any, **kwargs: Any) -> None:
                init(self, *args, **kwargs)
                self._members.cache.size, self._members.cache.takes_any_shape = size, True

            return wrapper

        return decorate

    def enable_shared(self, mode: bool = True) -> None:
        """OneFlow asks for this before `share_from`. Here any Graph can be shared from."""

    def share_from(self, shared_graph: Graph) -> None:
        """Use another Graph's arena, folded weights and, if this one trains the same parameters, its optimizers."""
        if not isinstance(shared_graph, Graph):
            raise TypeError(f"share_from: expected a Graph, not {type(shared_graph).__name__}")
        ours, theirs = self._members, shared_graph._members
        if self.is_compiled:
            raise RuntimeError(f"share_from: {self.name} is compiled already")
        if self.training and set(ours.training.parameters()) == set(theirs.training.parameters()):
            ours.training = theirs.training
        ours.shared = theirs.shared

    # State

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """A dict for each module, and then the Graph's own variables. The tensors are live ones, not copies."""
        return state.state_dict(self._members, destination)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy values in, before the first call or after it. A state that is refused changes nothing."""
        with self._members.shared.lock:
            keys, load = state.checked(self._members, state_dict, strict)
            load()
        return keys

    def enable_save_runtime_state_dict(self, mode: bool = True) -> None:
        """Allow `runtime_state_dict`, which exports the compiled plans."""
        self._members.saves_runtime_state = bool(mode)

    def runtime_state_dict(self, destination: dict[str, Any] | None = None, with_eager: bool = False) -> dict[str, Any]:
        """Its plans and variables, for `flow.save`. The modules' own tensors are left out unless `with_eager`."""
        with self._members.shared.lock:
            return runtime_state.save(self._members, destination, bool(with_eager))

    def load_runtime_state_dict(self, state_dict: Mapping[str, Any], *, warmup_with_run: bool = True) -> None:
        """Take saved plans, so that calls need no tracing. Warming up allocates and folds, and changes no variable."""
        with self._members.shared.lock:
            runtime_state.load(self._members, state_dict, has_build=type(self).build is not Graph.build)
            for plan in self._members.cache.plans() if warmup_with_run else ():
                plan.warm_up()

    @staticmethod
    def runtime_state_dict_to(state_dict: Mapping[str, Any], device: DeviceLike) -> dict[str, Any]:
        """The same runtime state, for another GPU."""
        return runtime_state.retargeted(state_dict, device)

    # Looking inside

    def debug(
        self,
        v_level: int = -1,
        *,
        ranks: Any = None,
        max_py_stack_depth: int = 2,
        only_user_py_stack: bool = True,
        op_repr_with_py_stack: bool = False,
    ) -> None:
        """Print as it compiles: at 0 each stage and its time, at 1 the final program, at 2 that after each stage.

        The keywords are OneFlow's, and change nothing.
        """
        self._members.debug_level = integer("debug", "v_level", v_level)

    def __repr__(self) -> str:
        return printing.describe(self._members, type(self).__name__)


class _OfFunction(Graph):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def build(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
