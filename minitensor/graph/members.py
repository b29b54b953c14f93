"""What a Graph holds, and the names that its tensors go by."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from minitensor.core.tensor import Tensor
from minitensor.graph.cache import PlanCache
from minitensor.graph.config import GraphConfig
from minitensor.graph.plan import Trace
from minitensor.graph.sharing import Shared
from minitensor.graph.training import Training
from minitensor.graph.watch import Watch
from minitensor.module.module import Module

STEP_KEY = "System-Train-TrainStep"
SCALE_PREFIX, SCALE_ROLES = "System-Train-DynamicLossScale-", ("LossScale", "GoodStepCounter")
CAPTURED_PREFIX = "FreeEagerTensor-"

_counts: collections.defaultdict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class Members:
    """It is kept apart from the Graph's own attributes, which are the user's."""

    def __init__(self, kind: type, attributes: dict[str, Any]) -> None:
        self.name = f"{kind.__name__}_{next(_counts[kind.__name__])}"
        self.kind, self.attributes = kind, attributes
        self.config, self.training, self.shared, self.cache = GraphConfig(), Training(), Shared(), PlanCache()
        self.captured: list[Tensor] = []  # the tensors that its plans use, and that have no other name
        self.awaited: dict[str, Tensor] = {}  # loaded values for those, until a trace has found them
        self.is_strict_about_awaited = False
        self.saves_runtime_state = False
        self.debug_level = -1

    def modules(self) -> dict[str, Module]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Module)}

    def named_modules(self) -> dict[str, Module]:
        return {path: x for name, root in self.modules().items() for path, x in root.named_modules(prefix=name)}

    def module_tensors(self) -> dict[str, Tensor]:
        members = ((root.named_parameters(name), root.named_buffers(name)) for name, root in self.modules().items())
        return dict(item for kinds in members for kind in kinds for item in kind)

    def attribute_tensors(self) -> dict[str, Tensor]:
        """Those that are plain attributes of modules."""
        items = (
            (f"{path}.{name}", x) for path, module in self.named_modules().items() for name, x in vars(module).items()
        )
        return {name: x for name, x in items if isinstance(x, Tensor)}

    def parameter_names(self) -> dict[Tensor, str]:
        """Of the optimizers' parameters."""
        known = {x: name for name, x in reversed(self.module_tensors().items())}
        return {x: known.get(x, f"parameter-{place}") for place, x in enumerate(self.training.parameters())}

    def training_tensors(self) -> dict[str, Tensor]:
        """Under OneFlow's keys. Asking for them makes those that do not exist yet."""
        if not (training := self.training).trainers:
            return {}
        training.make_variables()
        found, names = {STEP_KEY: training.step_count()}, self.parameter_names()
        for role, x in zip(SCALE_ROLES, training.scaling.variables(training.device), strict=False):
            found[f"{SCALE_PREFIX}{self.name}-{role}"] = x
        for optimizer, group in training.groups():
            for x in group["params"]:
                state = optimizer.state.get(x, {})
                found |= {
                    f"{names[x]}-{suffix}": state[key] for key, suffix in optimizer._GRAPH_KEYS.items() if key in state
                }
        return found

    def captured_tensors(self) -> dict[str, Tensor]:
        return {f"{CAPTURED_PREFIX}{place}": x for place, x in enumerate(self.captured)}

    def note_captured(self, traces: Iterable[Trace]) -> None:
        """In the order of first use, as a new Graph would number them. Those that no plan uses now are let go."""
        named = {x._storage for x in (*self.module_tensors().values(), *self.training_tensors().values())}
        used = {x._storage: x for trace in traces for x in trace.captured}
        self.captured = [x for storage, x in used.items() if storage not in named]

    def watch(self, watch: Watch) -> Watch:
        """Start it from the Graph, but not from the object itself: a guard that held that would make a cycle."""
        watch.add(self.kind)
        watch.add_attributes(self.attributes, self.name)
        watch.add_attributes(vars(self.config), "config")
        return watch
