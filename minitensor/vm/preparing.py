"""The parts of preparing a call that are the same for every executor: checking it, and describing its work."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op, Order
from minitensor.base.spec import NUMBER_SPECS, Spec, as_pairs, make_spec, may_overlap_itself
from minitensor.vm.executor import Call, Key
from minitensor_kernels import layout
from minitensor_kernels.dtypes import is_half, widened
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Launch, Plan

_WORDS = {kind.itemsize: kind for kind in (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64)}


def infer(key: Key) -> Call:
    """Check a call, and find its outputs."""
    op, attrs, specs, tags = key[0], key[1], key[2::3], key[3::3]
    mutates = _count_written(op, attrs)
    outputs = _outputs_of(op, specs, attrs, mutates)
    sizes, given = [spec.extent for spec in outputs], [spec.extent for spec in specs if spec]
    allocations = () if mutates else tuple(zip(sizes, _output_tags(op, attrs, tags, outputs), strict=True))
    work = op.cost(outputs, specs, *attrs), sum(sizes) + sum(given)
    mixes = op.compute is not None and is_half(outputs[0].dtype.name) and any(map(_is_wide_float, specs))
    return Call(op, attrs, specs, tags, key[4::3], outputs, mutates, allocations, *work, mixes)


def _count_written(op: Op, attrs: tuple[Any, ...]) -> int:
    return op.mutates(*attrs) if callable(op.mutates) else op.mutates


@functools.lru_cache(maxsize=1024)
def check_as_real(op: Op, specs: tuple[Spec | None, ...], attrs: tuple[Any, ...]) -> None:
    """Check a complex call as if its numbers were real, so that errors give the caller's shapes and not the pairs'."""

    def real(x: Any) -> Any:
        if type(x) is Spec and x.dtype.is_complex:
            return NUMBER_SPECS[float] if x.is_number else make_spec(x.shape, x.dtype.to_real(), x.device, x.strides)
        return x.to_real() if type(x) is dtypes.dtype else x

    _outputs_of(op, tuple(map(real, specs)), tuple(map(real, attrs)), _count_written(op, attrs))


def on_pairs(key: Key) -> Key:
    """For a copy of complex numbers, the key of the same copy of their parts. Any other comes back as it is."""
    if not (key[0].only_moves and any(spec and spec.dtype.is_complex for spec in key[2::3])):
        return key
    attrs = tuple(x.to_real() if type(x) is dtypes.dtype else x for x in key[1])
    return key[0], attrs, *(as_pairs(x) if type(x) is Spec else x for x in key[2:])


def _is_wide_float(spec: Spec | None) -> bool:
    return spec is not None and not spec.is_number and spec.dtype.is_floating_point and not is_half(spec.dtype.name)


def planned(plan: Plan, call: Call) -> tuple[Launch, int]:
    """A call's launch, and the size of its workspace."""
    workspace_size = outline(plan, call)
    return plan.finish(), workspace_size


def outline(plan: Plan, call: Call) -> int:
    """Tell a plan of a call's operands and its work, which compiles nothing. Gives the size of its workspace."""
    inputs = [_declare(plan, call.op, *each) for each in zip(call.inputs, call.tags, call.aligned, strict=True)]
    layouts = [tag or _for_kernels(spec) for spec, (_, tag) in zip(call.outputs, call.allocations, strict=False)]
    results = inputs[: call.mutates] + [plan.output(spec.dtype.name, spec.shape, spec.strides) for spec in layouts]
    describe(plan, call.op, results, inputs, call.inputs, call.attrs)
    return plan.workspace_size


def describe(
    plan: Plan,
    op: Op,
    results: Sequence[Any],
    inputs: Sequence[Any],
    specs: Sequence[Spec | None],
    attrs: Sequence[Any],
) -> None:
    """Have an op tell the plan of its work."""
    if op.compute:
        name = op.compute(*filter(None, specs)).name
        # Half precision is computed as float32, and an operand of another dtype keeps that much of itself.
        inputs = [x and x.to(name if x.dtype == name else widened(name)) for x in inputs]
    op.kernel(plan, *results, *([inputs] if op.is_variadic else inputs), *attrs)  # type: ignore[misc]


def _output_tags(
    op: Op, attrs: tuple[Any, ...], input_tags: Sequence[Spec | None], outputs: Sequence[Spec]
) -> tuple[Spec | None, ...]:
    if op.tags:
        return op.tags(*attrs)
    tagged = op.order is Order.CHANNELS_LAST or (op.order is Order.KEEP and any(input_tags))
    return tuple(map(_channels_last, outputs)) if tagged else (None,) * len(outputs)


def named_after(op: Op, error: Exception) -> Exception:
    return type(error)(f"{op.name}: {error}")


def _outputs_of(op: Op, specs: tuple[Spec | None, ...], attrs: tuple[Any, ...], mutates: int) -> tuple[Spec, ...]:
    names = [op.inputs[1:]] * len(specs) if op.is_variadic else op.inputs.split()
    try:
        for name, spec in zip(names, specs, strict=True):
            if spec is None and name not in op.optional.split():
                raise TypeError(f"{name} must not be None")
            if spec is not None and not spec.ndim and spec.is_number and name not in op.numbers.split():
                raise TypeError(f"{name} must be a tensor, not a number")
        for target in filter(None, specs[:mutates]):
            if may_overlap_itself(target):
                raise RuntimeError(
                    f"cannot write to a tensor whose elements share memory (shape {list(target.shape)}, "
                    f"strides {list(target.strides)}); clone() it first"
                )
        _check_dtypes(op, specs)
        inferred = op.infer(*([specs] if op.is_variadic else specs), *attrs)
        outputs = inferred if isinstance(inferred, tuple) else (inferred,)
        _check_dtypes(op, specs + outputs)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise named_after(op, error) from None
    return outputs


def _check_dtypes(op: Op, specs: tuple[Spec | None, ...]) -> None:
    """Elements of a dtype that has no kernels can only be moved. Complex ones can also change their width."""
    kinds = {spec.dtype: None for spec in specs if spec}
    for kind in kinds:
        if not kind.has_kernels:
            is_alike = all(other is kind or (other.is_complex and kind.is_complex) for other in kinds)
            if not (op.only_moves and is_alike):
                raise NotImplementedError(f"not implemented for {kind.name}, whose tensors can only be held and copied")


def _for_kernels(spec: Spec) -> Spec:
    """The same memory, in a dtype that has kernels."""
    if spec.dtype.has_kernels:
        return spec
    if spec.dtype.is_complex:
        return as_pairs(spec)
    return make_spec(spec.shape, _WORDS[spec.dtype.itemsize], spec.device, spec.strides)


def _declare(plan: Plan, op: Op, spec: Spec | None, tag: Spec | None, aligned: bool) -> Expr | None:
    if spec is None or spec.is_number:
        number = plan.number(spec.dtype.name if spec else "int64")
        return number if spec else None
    spec = _for_kernels(spec)
    buffer: Buffer = plan.input(spec.dtype.name, spec.shape, (tag or spec).strides, aligned)
    return plan.dense(buffer) if tag and op.order is Order.STANDARD else buffer


def _channels_last(spec: Spec) -> Spec | None:
    """The tag for a fresh output, or None if it is no image, or if both orders are the same for it."""
    if spec.ndim != 4 or not spec.is_contiguous or layout.is_dense(spec.shape, spec.strides, layout.CHANNELS_LAST):
        return None
    return spec.viewed(spec.shape, layout.dense_strides(spec.shape, layout.CHANNELS_LAST))
