"""The error for a call that cannot fit, which says where it is, what takes the room, and what budget to try."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from minitensor.base.callers import is_users, outwards, users_line
from minitensor.base.devices import device
from minitensor.base.errors import OutOfMemoryError
from minitensor.memory.allocator import MIB
from minitensor.memory.sizes import format_bytes
from minitensor.vm.remat.resident_set import ResidentSet
from minitensor.vm.remat.values import Value
from minitensor_kernels.layout import round_up

_FOR_WORKSPACES = 8 * MIB
_MOST_SIZES_SHOWN = 4


class Need(NamedTuple):
    what: str
    inputs: Collection[Value]
    outputs: int  # bytes
    workspace: int
    total: int  # with what is lent


def refusal(where: device, need: Need, residents: ResidentSet) -> OutOfMemoryError:
    sizes = sorted((x.size for x in need.inputs if not x.loans), reverse=True)
    largest = f" (the largest of {', '.join(map(format_bytes, sizes[:_MOST_SIZES_SHOWN]))})" * (len(sizes) > 1)
    can_rise = residents.limit < residents.arena.space.size
    module = _module_at_work(need.inputs)
    lines = [
        f"{where} is out of memory: {need.what}{f' in {module}' * bool(module)} needs {format_bytes(need.total)} at "
        f"once, but {'the budget is' if can_rise else 'the device can give only'} {format_bytes(residents.limit)}.",
        users_line(),
        f"Its inputs take {format_bytes(sum(sizes))}{largest}, its outputs {format_bytes(need.outputs)} and its "
        f"workspace {format_bytes(need.workspace)}. Tensors that arrays or other libraries can see hold "
        f"{format_bytes(residents.lent)}. All else can be written out or made again.",
        "Use a smaller batch.",
    ]
    if can_rise:
        budget = _likely_enough(need, residents)
        lines[-1] = (
            f"Use a smaller batch, or try a budget of {budget} bytes ({format_bytes(budget)}), which allows for the "
            "ops still to come. remat.dry_run finds the least that works."
        )
    return OutOfMemoryError("\n  ".join(lines))


def _likely_enough(need: Need, residents: ResidentSet) -> int:
    """Backward holds a gradient beside each operand, and Adam three more tensors beside a weight."""
    largest = max(residents.largest, need.outputs, *(x.size for x in need.inputs))
    call = max(2 * (need.total - residents.lent), 4 * largest)
    return round_up(residents.lent + call + _FOR_WORKSPACES, MIB)


def _is_module(candidate: object) -> bool:
    """Modules are a layer above this one, so they are known by their methods."""
    return all(hasattr(type(candidate), name) for name in ("named_modules", "_offloadable"))


def _module_at_work(inputs: Collection[Value]) -> str:
    """The path of the innermost module that is running. In backward or an update, that of the weight at hand."""
    frames = list(outwards(sys._getframe(1)))
    running = [
        x for frame in frames if frame.f_code.co_name == "forward" and _is_module(x := frame.f_locals.get("self"))
    ]
    if running:
        paths = (path for outer in reversed(running) for path, x in _named(outer) if x is running[0])
        return next(paths)
    nearby = [*inputs, *(x for value in inputs for recipe in value.users for x in recipe.inputs)]
    owners = {
        getattr(weight._storage.vm.memory, "value", None): path
        for frame in frames
        if is_users(frame.f_globals)
        for model in filter(_is_module, [*frame.f_locals.values(), *frame.f_globals.values()])
        for path, module in _named(model)
        for weight in module.parameters(recurse=False)
    }
    return next((owners[x] for x in nearby if x in owners), "")


def _named(model: Any) -> Iterator[tuple[str, Any]]:
    return iter(model.named_modules(prefix=type(model).__name__))
