"""Dispatch: every op, forward or backward, is a call of `apply`."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from minitensor.base.devices import CPU, device, under_budget
from minitensor.base.errors import OutOfMemoryError
from minitensor.base.mode import Mode
from minitensor.base.mode import current as current_mode
from minitensor.base.op import Op
from minitensor.base.spec import NUMBER_SPECS, Spec
from minitensor.core import batching, exchange, lowering
from minitensor.core.node import Edge
from minitensor.core.op_node import Names, OpNode, wanted_by_rules
from minitensor.core.saved import Packed, Saved, save
from minitensor.core.shortcut import with_shortcut
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import check_recordable_write, edge_of, link_of, make_view, record_write
from minitensor.vm.copies import CLONE, CONTIGUOUS, COPY_
from minitensor.vm.executor import Call
from minitensor.vm.runtime import prepare
from minitensor.vm.storage import NoAddressError
from minitensor.vm.transfer import TRANSFER

_is_owned = attrgetter("owned")
_REFUSALS = OutOfMemoryError, NoAddressError, OverflowError, OSError  # these come before a kernel has written anything
_NUMBER_KEYS = {kind: (spec, None, True) for kind, spec in NUMBER_SPECS.items()}


def _apply(op: Op, inputs: Sequence[Any], attrs: tuple[Any, ...] = ()) -> Any:
    """Run an op, and record it for backward. The result is a tensor, or a tuple if the op has several outputs.

    An input is a tensor, a number or None. `apply` is this function behind its shortcut.
    """
    mode = current_mode()
    if op.kernel is None:
        result: Any = make_view(op, inputs[0], attrs, mode.grad_enabled)
    else:
        if mode.autocast is not None:
            inputs = mode.autocast(op, inputs)
        interceptor = mode.interceptor
        if interceptor.on_call is not None and (result := interceptor.on_call(op, inputs, attrs)) is not None:
            return result
        key: list[Any] = [op, attrs]
        operands: list[Any] = []
        may_need_grad = False
        for x in inputs:
            if type(x) in _NUMBER_KEYS:
                key += _NUMBER_KEYS[type(x)]
                operands.append(x)
            elif isinstance(x, Tensor):
                vm = x._storage.vm
                key += x._spec, vm.tag, not x._offset & 15
                operands.append(vm)
                operands.append(x._offset)
                if x._edge is not None or x._view is not None:
                    may_need_grad = True
            else:
                return apply(op, _converted(op, inputs), attrs)
        call = interceptor.calls.get(tuple(key))
        if call is None:
            if (gathered := _on_one_device(op, inputs, attrs)) is not None:
                return apply(op, gathered, attrs)
            if lowering.is_needed(key[2::3], attrs):
                return lowering.lowered(op, inputs, key[2::3], attrs)
            level = batching.innermost(inputs)
            call = prepare(tuple(key)) if level is None else level.prepare(tuple(key), inputs)
        may_need_grad = may_need_grad and mode.grad_enabled

        if call.mutates:
            if (separated := _without_overlap(call.mutates, inputs)) is not None:
                return apply(op, separated, attrs)
            result = _write(call, inputs, operands, may_need_grad, mode)
        else:
            node = None
            if may_need_grad and op.rules and call.outputs[0].dtype.is_floating_point and any(edges := _edges(inputs)):
                # Before the op runs, so that a checkpoint's rerun can stop here if it wants only the inputs.
                node, wanted_outputs = _new_node(call, inputs, edges, mode)
            outputs = tuple(map(wrap, call.outputs, map(Storage, call.run(call, operands))))
            if mode.region is not None:
                mode.region.note((op, attrs), inputs, outputs, False)
            if node is not None:
                outputs[0]._edge = node, 0
                _save_outputs(node, wanted_outputs, outputs, mode)
            result = outputs if len(outputs) > 1 else outputs[0]
    if mode.observer is not None:
        mode.observer(op, inputs, attrs, result)
    return result


apply = with_shortcut(_apply, _REFUSALS)


def _converted(op: Op, inputs: Sequence[Any]) -> list[Any]:
    plain: list[Any] = []
    for x in inputs:
        if isinstance(x, Tensor) or type(x) in NUMBER_SPECS:
            plain.append(x)
        elif isinstance(x, np.ndarray):
            plain.append(exchange.copy_in(x, exchange.dtype_of(op.name, x.dtype)))
        elif isinstance(x, np.bool_):
            plain.append(bool(x))
        elif isinstance(x, int | np.integer):
            plain.append(int(x))
        elif isinstance(x, float | np.floating):
            plain.append(float(x))
        elif isinstance(x, complex | np.complexfloating):
            plain.append(complex(x))
        else:
            raise TypeError(f"{op.name}: expected a tensor or a number, not {type(x).__name__}")
    return plain


def _on_one_device(op: Op, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> list[Any] | None:
    """The inputs, with those that may follow the others to their device moved there. None if all are on one already.

    Those are 0-dim tensors and indices on the CPU, and the source of a copy.
    """
    if len({x._spec.device for x in inputs if isinstance(x, Tensor)}) < 2:
        return None
    places = {place: x._spec for place, x in enumerate(inputs) if isinstance(x, Tensor)}
    written = op.mutates(*attrs) if callable(op.mutates) else op.mutates
    names = [""] * len(inputs) if op.is_variadic else op.inputs.split()
    fixed = [
        spec.device
        for place, spec in places.items()
        if place < written or not (op is COPY_ or (spec.device is CPU and (not spec.ndim or names[place] == "index")))
    ]
    home = fixed[0]
    for other in fixed:
        if other is not home:
            raise RuntimeError(
                f"{op.name}: expected all tensors to be on the same device, but found {home} and {other}; "
                f"{_what_to_move(names, places, under_budget(home, other))}"
            )
    return [
        apply(TRANSFER, (x,), (home, False)) if place in places and places[place].device is not home else x
        for place, x in enumerate(inputs)
    ]


def _what_to_move(names: list[str], places: dict[int, Spec], home: device | None) -> str:
    if home is None:
        return "move one with .to()"
    _, place = max((spec.ndim, place) for place, spec in places.items() if spec.device is not home)
    return f"move {names[place] or f'input {place}'}, a {places[place]} tensor, or its module, with .to('{home}')"


def _new_node(
    call: Call, inputs: Sequence[Any], edges: list[Edge | None], mode: Mode, overwritten: Storage | None = None
) -> tuple[OpNode, Names]:
    """A node with the inputs saved that its rules will want, and the names of the outputs that they will want."""
    op, hooks = call.op, mode.saved_hooks
    node = OpNode(op, call.attrs, edges, call.inputs, call.outputs[0], call.mixes_widths)
    if mode.interceptor.on_node is not None:
        mode.interceptor.on_node(node)
    wanted_inputs, wanted_outputs = wanted_by_rules(op, node.needs)
    saved: Any = node.saved
    for name, index in wanted_inputs:
        x = inputs[index]
        if isinstance(x, Tensor):
            if x._storage is overwritten:  # the node gets a copy of its own
                x = apply(CLONE, (wrap(x._spec, x._storage, x._offset),), (x._spec.dtype,))
            x = Saved(x, edges[index]) if hooks is None else Packed(x, edges[index], hooks)
        saved[name] = x
    return node, wanted_outputs


def _edges(inputs: Sequence[Any]) -> list[Edge | None]:
    return [(x._edge if x._view is None else edge_of(x)) if isinstance(x, Tensor) else None for x in inputs]


def _save_outputs(node: Any, wanted: Names, outputs: Sequence[Tensor], mode: Mode) -> None:
    for name, index in wanted:
        node.saved[name] = save(outputs[index], None if index else 0, mode.saved_hooks)


def _without_overlap(count: int, inputs: Sequence[Any]) -> list[Any] | None:
    """The inputs with a copy in place of one that overlaps a target, as `x[1:] += x[:-1]` needs. None if none does."""
    if count > 2:  # too many pairs to try, when as a rule there is no memory in common at all
        targets = {x._storage.vm for x in inputs[:count]}
        sources = [x._storage.vm for x in inputs[count:] if isinstance(x, Tensor)]
        if targets.isdisjoint(sources) and all(map(_is_owned, (*targets, *sources))):
            return None
    for index in range(count, len(inputs)):
        x = inputs[index]
        if isinstance(x, Tensor):
            for target in inputs[:count]:
                distance = x._storage.vm.distance_from(target._storage.vm)
                if distance is not None and _overlaps_in_part(x, target, distance + x._offset - target._offset):
                    return [*inputs[:index], apply(CONTIGUOUS, (x,)), *inputs[index + 1 :]]
    return None


def _overlaps_in_part(x: Tensor, target: Tensor, gap: int) -> bool:
    """Whether writing the target, element by element, might change an element of `x` before it is read."""
    return -x._spec.extent < gap < target._spec.extent and not (gap == 0 and x._spec is target._spec)


def _write(call: Call, inputs: Sequence[Any], operands: list[Any], may_need_grad: bool, mode: Mode) -> Tensor:
    """Run an op in place, and return its first target."""
    op, target, node, region = call.op, inputs[0], None, mode.region
    targets = inputs[: call.mutates]
    for x in targets:
        if not x._storage.vm.owned and not exchange.is_writable(x._storage.vm):
            raise RuntimeError(f"{op.name}: the tensor shares the memory of a read-only array; clone() it first")
    if may_need_grad and target._spec.dtype.is_floating_point:
        edges, link = _edges(inputs), link_of(target)
        if any(edges) or (link and link.base._edge):
            check_recordable_write(op.name, target)
            if link and op is COPY_:  # it would only send zeros to the base, whose own node passes the rest on
                edges[0] = None
            node, wanted_outputs = _new_node(call, inputs, edges, mode, target._storage)
    if region is None or all(map(region.may_write, targets)):
        for x in targets:
            x._storage.version += 1
        try:
            call.run(call, operands)
        except _REFUSALS:
            for x in targets:
                x._storage.version -= 1
            raise
        if region is not None:
            region.note((op, call.attrs), inputs, targets, True)
        if node is not None:
            record_write(target, (node, 0))
    if node is not None:
        _save_outputs(node, wanted_outputs, targets, mode)
    return target
