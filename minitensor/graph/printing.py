"""A Graph as text."""

from __future__ import annotations

import textwrap
import time

from minitensor.base.devices import device
from minitensor.graph.executable import Layout
from minitensor.graph.ir import Program
from minitensor.graph.members import Members
from minitensor.graph.plan import GraphPlan
from minitensor.graph.spilling import StreamedLayout
from minitensor.memory.sizes import format_bytes


def _memory_on(where: device, layout: Layout) -> str:
    text = f"{format_bytes(layout.total(where))} on {where}"
    if isinstance(layout, StreamedLayout) and any(traffic := layout.traffic(where)):
        return "{}, which reads {} and writes {}".format(text, *map(format_bytes, traffic))
    return text


def _plan_lines(members: Members, plan: GraphPlan) -> list[str]:
    layout, tensors = plan.layout, members.captured_tensors() | members.training_tensors() | members.module_tensors()
    known = {x._storage: name for name, x in reversed(tensors.items())}
    pairs = zip(layout.program.variables, plan.trace.storages, strict=True)
    names = {value: known.get(storage, f"constant{place}") for place, (value, storage) in enumerate(pairs)}
    memory = (_memory_on(x, layout) for x in layout.fixed_bytes)
    inputs = (f"(INPUT:input{place}:{x.spec} on {x.spec.device})" for place, x in enumerate(layout.program.inputs))
    outputs = (f"(OUTPUT:{x.spec} on {x.spec.device})" for x in layout.program.results[: plan.trace.output_count])
    body = "\n".join([*inputs, *layout.program.lines(names), *outputs])
    return [f"(PLAN:{len(layout.program.nodes)} ops, {', '.join(memory)}): (", textwrap.indent(body, "  "), ")"]


def describe(members: Members, kind: str) -> str:
    settings = ", ".join(f"{name.lstrip('_')}={value}" for name, value in vars(members.config).items())
    lines = [f"(CONFIG:training={bool(members.training.trainers)}, {settings})"]
    lines += (f"(MODULE:{name}:{type(module).__name__})" for name, module in members.modules().items())
    lines += (line for plan in members.cache.plans() for line in _plan_lines(members, plan))
    return f"(GRAPH:{members.name}:{kind}): (\n" + textwrap.indent("\n".join(lines), "  ") + "\n)"


class StageLog:
    """Prints, as `Graph.debug` asks, how long each stage took and what it gave."""

    def __init__(self, members: Members) -> None:
        self._members, self._start = members, time.perf_counter()

    def __call__(self, stage: str, program: Program, is_last: bool = False) -> None:
        if (level := self._members.debug_level) >= 0:
            seconds = time.perf_counter() - self._start
            print(f"(GRAPH:{self._members.name}) {stage}: {seconds * 1e3:.1f} ms, {len(program.nodes)} ops")
            if level >= (1 if is_last else 2):
                print(textwrap.indent("\n".join(program.lines()), "  "))
            self._start = time.perf_counter()
