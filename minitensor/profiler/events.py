"""What the profiler notes of each op, and its form in a Chrome trace."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from minitensor.base.devices import device
from minitensor.base.op import elements_moved
from minitensor.ops.fusion.bundle import BUNDLE, ops_in
from minitensor.vm.executor import Call


@dataclass(frozen=True, slots=True)
class Event:
    """One op, or one block of `record_function`, which has the totals of the ops in it."""

    name: str
    kind: str  # "forward", "backward", "update", "recomputed" or "block"
    module: str  # its path from the outermost module. In backward, that of the op whose gradient it is
    device: device
    input_shapes: tuple[tuple[int, ...], ...]
    thread: int
    start: float  # in seconds, from the start of the profile
    seconds: float
    flops: int
    traffic: int  # bytes in its inputs and outputs
    allocated: int  # bytes of new outputs and of workspace
    in_use: int  # bytes on the device while it ran


def name_of(call: Call) -> str:
    """A bundle, which may hold dozens of one op, names each once."""
    ops = ops_in(call.op, call.attrs)
    return "+".join(op.name for op in (dict.fromkeys(ops) if call.op is BUNDLE else ops))


def flops_of(call: Call) -> int:
    """Products count as their definitions do, whatever the algorithm. Other ops count one for each result."""
    return sum(spec.numel for spec in call.outputs) if call.op.cost is elements_moved else call.operations


def chrome_events(event: Event) -> Iterator[dict[str, Any]]:
    at = {"pid": 0, "tid": event.thread, "ts": event.start * 1e6}
    details = {name: getattr(event, name) for name in ("module", "input_shapes", "flops", "traffic", "allocated")}
    yield at | {"ph": "X", "name": event.name, "cat": event.kind, "dur": event.seconds * 1e6, "args": details}
    if event.kind != "block":
        yield at | {"ph": "C", "name": f"bytes on {event.device}", "args": {"in use": event.in_use}}
