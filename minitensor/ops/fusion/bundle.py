"""Several ops as one call, so that they can share launches, and write their results where a Graph wants them.

Each op describes its work as it does alone, to a plan that merges what it can. So unlike `vm.fusion`, a bundle may have
any ops in it and any number of results, but only that plan decides what stays out of memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.ops.fusion.merging import Merging
from minitensor.vm.fusion import FUSED
from minitensor.vm.preparing import describe, infer
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan


class View(NamedTuple):
    """A tensor of a part. The slots are the bundle's operands, then its new results, and then its scratch."""

    slot: int
    offset: int  # in bytes. An operand is always taken whole
    spec: Spec | None  # with the strides that it has in memory, whatever its tag


class Part(NamedTuple):
    op: Op
    attrs: tuple[Any, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]


def _specs(views: Sequence[View]) -> tuple[Any, ...]:
    return tuple(view.spec for view in views)


def _infer(operands: Sequence[Spec], parts: Sequence[Part], results: Any, scratch: Sequence[Spec], written: int) -> Any:
    rooms = [*operands, *(spec for spec, _ in results), *scratch]
    for part in parts:
        key = part.op, part.attrs, *(x for spec in _specs(part.inputs) for x in (spec, None, True))
        if [spec.like() for spec in infer(key).outputs] != [spec.like() for spec in _specs(part.outputs)]:
            raise RuntimeError(f"{part.op.name} has outputs of other shapes or dtypes than it gives")
        for slot, offset, spec in (*part.inputs, *part.outputs):
            if spec and not 0 <= offset <= rooms[slot].extent - spec.extent:
                raise RuntimeError(f"{part.op.name} reaches past the end of a value")
    return tuple(operands[:written]) or tuple(spec for spec, _ in results)


def _bundle(plan: Plan, *arguments: Any) -> None:
    *outputs, operands, parts, _, scratch, written = arguments
    temporaries = [plan.temporary("uint8", [spec.extent]) for spec in scratch]
    slots = [*operands, *outputs[written:], *temporaries]

    def tensor(view: View) -> Any:
        if view.slot < len(operands) or view.spec is None:
            return slots[view.slot]
        return Buffer(view.spec.dtype.name, view.spec.shape, view.spec.strides, slots[view.slot].address + view.offset)

    merging: Any = Merging(plan)
    for op, attrs, inputs, results in parts:
        describe(merging, op, [*map(tensor, results)], [*map(tensor, inputs)], _specs(inputs), attrs)
    merging.flush(spent=temporaries)


def _cost(outputs: Sequence[Spec], inputs: Sequence[Spec], parts: Sequence[Part], *_: Any) -> int:
    return sum(part.op.cost(_specs(part.outputs), _specs(part.inputs), *part.attrs) for part in parts)


def _fault(value: int, *arguments: Any) -> Exception:
    """Parts that can meet a bad value share a bundle only if they would meet the same one."""
    part = next(part for part in arguments[-4] if part.op.fault)
    error: Exception = part.op.fault(value, *_specs(part.inputs), *part.attrs)
    return error


# It either has `results`, each a spec and a tag, or overwrites the first `written` operands.
BUNDLE = Op(
    "bundle",
    "*operands",
    _infer,
    _bundle,
    attrs="parts results scratch written",
    numbers="operands",
    optional="operands",
    mutates=lambda parts, results, scratch, written: written,
    order=Order.ANY,
    fault=_fault,
    cost=_cost,
    tags=lambda parts, results, scratch, written: tuple(tag for _, tag in results),
)


def ops_in(op: Op, attrs: tuple[Any, ...]) -> list[Op]:
    """Those that a call stands for."""
    if op not in (FUSED, BUNDLE):
        return [op]
    return [inner for part in attrs[0] for inner in ops_in(part.op, part.attrs)]
