"""Several ops as one call, so that they can share launches, and write their results where a Graph wants them.

Each op describes its work as it does alone, to a plan that merges what it can. So unlike `vm.fusion`, a bundle may have
any ops in it and any number of results, but only that plan decides what stays out of memory. Ops that only map and fold
can be inlined instead, and then what they pass to each other takes no room either.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.ops.fusion.inlining import Inlining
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


def _describe(plan: Any, parts: Sequence[Part], operands: Sequence[Any], made: Sequence[Buffer]) -> None:
    slots = [*operands, *made]

    def tensor(view: View) -> Any:
        if view.slot < len(operands) or view.spec is None:
            return slots[view.slot]
        return Buffer(view.spec.dtype.name, view.spec.shape, view.spec.strides, slots[view.slot].address + view.offset)

    for op, attrs, inputs, results in parts:
        describe(plan, op, [*map(tensor, results)], [*map(tensor, inputs)], _specs(inputs), attrs)


def _bundle(plan: Plan, *arguments: Any) -> None:
    *outputs, operands, parts, _, scratch, written = arguments
    temporaries = [plan.temporary("uint8", [spec.extent]) for spec in scratch]
    _describe(merging := Merging(plan), parts, operands, [*outputs[written:], *temporaries])
    merging.flush(spent=temporaries)


def _inlined(plan: Plan, *arguments: Any) -> None:
    *outputs, operands, parts, _, scratch, _ = arguments
    inlining = Inlining(plan)
    results = [inlining.declare(out.dtype, out.shape, out.strides, out.address) for out in outputs]
    inner = [inlining.declare(spec.dtype.name, spec.shape, spec.strides) for spec in scratch]
    _describe(inlining, parts, operands, [*results, *inner])
    inlining.flush(results)


def _cost(outputs: Sequence[Spec], inputs: Sequence[Spec], parts: Sequence[Part], *_: Any) -> int:
    return sum(part.op.cost(_specs(part.outputs), _specs(part.inputs), *part.attrs) for part in parts)


def _fault(value: int, *arguments: Any) -> Exception:
    """Parts that can meet a bad value share a bundle only if they would meet the same one."""
    part = next(part for part in arguments[-4] if part.op.fault)
    error: Exception = part.op.fault(value, *_specs(part.inputs), *part.attrs)
    return error


def _record(name: str, kernel: Callable[..., None], **fields: Any) -> Op:
    """It either has `results`, each a spec and a tag, or overwrites the first `written` operands."""
    return Op(
        name,
        "*operands",
        _infer,
        kernel,
        attrs="parts results scratch written",
        numbers="operands",
        optional="operands",
        order=Order.ANY,
        cost=_cost,
        tags=lambda parts, results, scratch, written: tuple(tag for _, tag in results),
        **fields,
    )


BUNDLE = _record("bundle", _bundle, mutates=lambda parts, results, scratch, written: written, fault=_fault)
INLINED = _record("inlined", _inlined)


def ops_in(op: Op, attrs: tuple[Any, ...]) -> list[Op]:
    """Those that a call stands for."""
    if op not in (FUSED, BUNDLE, INLINED):
        return [op]
    return [inner for part in attrs[0] for inner in ops_in(part.op, part.attrs)]
