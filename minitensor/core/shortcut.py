"""The shortcut of `apply`. The functions of the same names in `apply.py` and `views.py` define what it does.

It serves a view, or a call that has been prepared, while nothing intercepts or observes calls. It leaves to Python any
view that has to catch up with its base, and any write that is recorded or whose operands may overlap.
"""

from __future__ import annotations

from collections.abc import Callable

from minitensor.base import mode as modes
from minitensor.base.mode import Interceptor, Mode
from minitensor.base.op import Op
from minitensor.base.spec import NUMBER_SPECS, Spec
from minitensor.core.node import sequence
from minitensor.core.op_node import OpNode, wanted_by_rules
from minitensor.core.saved import Saved
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.core.views import ViewLink, geometry
from minitensor.vm.executor import Call
from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu.cpython import Function, Shortcut, Slots, exported, shortcut, type_of
from minitensor_kernels.emit import Value, select


def with_shortcut(apply: Function, refusals: tuple[type[Exception], ...]) -> Function:
    return shortcut(
        apply, _apply, Call, Interceptor, Mode, Op, OpNode, Saved, Spec, Storage, Tensor, ViewLink, VmStorage,
        "calls", "on_call", "on_node", "is_floating_point",
        zero=0, nothing=(), current_mode=modes.current, geometry=geometry, number_specs=NUMBER_SPECS,
        refusals=refusals, sequence=sequence, wanted_by_rules=wanted_by_rules,
    )  # fmt: skip


def _apply(code: Shortcut) -> None:
    op, given, attrs = code.arguments(3, default=code.constant("nothing"))
    mode = code.slots(code.invoke(code.constant("current_mode")), Mode)
    code.require((mode["observer"] == code.none) & (mode["region"] == code.none))
    with code.when(code.slots(op, Op)["kernel"] == code.none):
        _make_view(code, op, code.own("PySequence_GetItem", given, 0), attrs, mode["grad_enabled"] != code.false)
    code.require(code.attribute(mode["interceptor"], "on_call", Interceptor) == code.none)

    cast = code.variable(given)
    with code.when(mode["autocast"] != code.none):
        cast.value = code.invoke(mode["autocast"], op, given)
        code.pass_on(op, cast.value, attrs)  # which autocast will leave as they are
    inputs = code.own("PySequence_Tuple", cast.value)
    key, operands, may_need_grad = _key_and_operands(code, op, inputs, attrs)
    found = code.look_up(code.attribute(mode["interceptor"], "calls", Interceptor), key)
    code.require(found != 0)
    call = code.slots(code.keep(code.shared(found)), Call)
    may_need_grad &= mode["grad_enabled"] != code.false

    with code.when(code.integer(call["mutates"]) != 0):
        code.require(~may_need_grad)
        _write(code, call, inputs, operands)
    node, wanted_outputs = code.variable(0), code.variable(0)
    with code.when(may_need_grad & (code.length(code.slots(op, Op)["rules"]) > 0)):
        dtype = code.slots(code.item(call["outputs"], 0), Spec)["dtype"]
        with code.when(code.attribute(dtype, "is_floating_point") == code.true):
            edges = code.map(inputs, lambda _, x: _edge_of(code, x))
            with code.when(code.any(edges, lambda edge: edge != code.none)):
                node.value, wanted_outputs.value = _new_node(code, call, inputs, edges, mode)

    storages, zero = code.invoke(call["run"], found, operands), code.constant("zero")

    def wrap(place: Value, spec: Value) -> Value:
        storage = code.new(Storage, vm=code.own("PySequence_GetItem", storages, place), version=zero)
        return _wrap(code, spec, storage.ref, zero).ref

    outputs = code.map(call["outputs"], wrap)
    with code.when(node.value != 0):
        code.slots(code.item(outputs, 0), Tensor)["_edge"] = code.tuple(node.value, zero)
        _save(code, node.value, wanted_outputs.value, outputs, lambda place: select(place == 0, zero, code.none))
    code.give(select(code.length(outputs) == 1, code.item(outputs, 0), outputs))


def _wrap(code: Shortcut, spec: Value, storage: Value, offset: Value) -> Slots:
    none = code.none
    return code.new(Tensor, _spec=spec, _storage=storage, _offset=offset, _edge=none, _view=none, _grad=none)


def _checked(code: Shortcut, tensor: Value) -> Slots:
    """A subclass may have left slots unset, or have taken their names for things of its own."""
    x = code.slots(tensor, Tensor)
    for name in ("_spec", "_storage", "_offset", "_edge", "_view"):
        code.require(x[name] != 0)
    code.require(code.is_instance(x["_storage"], Storage) & (type_of(x["_offset"]) == exported(code, "PyLong_Type")))
    code.require((x["_view"] == code.none) | (type_of(x["_view"]) == code.constant("ViewLink")))
    return x


def _storage_of(code: Shortcut, x: Value) -> Slots:
    return code.slots(code.slots(x, Tensor)["_storage"], Storage)


def _key_and_operands(code: Shortcut, op: Value, inputs: Value, attrs: Value) -> tuple[Value, Value, Value]:
    """And whether any input may need a gradient."""
    key, operands = code.own("PyTuple_New", 2 + 3 * code.length(inputs)), code.own("PyList_New", 0)
    code.fill(key, 0, op, attrs)
    may_need_grad = code.variable(False, "bool")
    with code.each(inputs) as (place, given), code.either(code.is_instance(given, Tensor)) as (tensor, number):
        with tensor:
            x = _checked(code, given)
            vm, is_aligned = _storage_of(code, given)["vm"], (code.integer(x["_offset"]) & 15) == 0
            code.fill(key, 2 + 3 * place, x["_spec"], code.slots(vm, VmStorage)["tag"], code.boolean(is_aligned))
            code.status("PyList_Append", operands, vm)
            code.status("PyList_Append", operands, x["_offset"])
            may_need_grad.value |= x["_edge"] != code.none
            with code.when(x["_view"] != code.none):
                base = code.slots(code.slots(x["_view"], ViewLink)["base"], Tensor)
                may_need_grad.value |= base["_edge"] != code.none
        with number:
            spec = code.look_up(code.constant("number_specs"), type_of(given))
            code.require(spec != 0)
            code.fill(key, 2 + 3 * place, spec, code.none, code.true)
            code.status("PyList_Append", operands, given)
    return key, operands, may_need_grad.value


def _write(code: Shortcut, call: Slots, inputs: Value, operands: Value) -> None:
    count, targets = code.integer(call["mutates"]), code.own("PySet_New", 0)
    with code.each(inputs) as (place, x), code.when(code.is_instance(x, Tensor)):
        vm = _storage_of(code, x)["vm"]
        code.require(code.slots(vm, VmStorage)["owned"] == code.true)
        with code.either(place < count) as (target, source):
            with target:
                code.status("PySet_Add", targets, vm)
            with source:
                code.require(code.status("PySet_Contains", targets, vm) == 0)

    def add_to_versions(change: int) -> None:
        with code.loop(0, count) as place:
            _storage_of(code, code.item(inputs, place)).add("version", change)

    add_to_versions(1)
    has_failed = code.invoke(call["run"], call.ref, operands, raises=False) == 0
    with code.when(has_failed), code.when(code.status("PyErr_ExceptionMatches", code.constant("refusals")) != 0):
        add_to_versions(-1)
    code.raise_if(has_failed)
    code.give(code.item(inputs, 0))


# Recording


def _edge_of(code: Shortcut, given: Value) -> Value:
    edge = code.variable(code.none)
    with code.when(code.is_instance(given, Tensor)):
        x = code.slots(given, Tensor)
        with code.when(x["_view"] != code.none):
            link = code.slots(x["_view"], ViewLink)
            code.require(link["base_edge"] == code.slots(link["base"], Tensor)["_edge"])
        edge.value = x["_edge"]
    return edge.value


def _op_node(code: Shortcut, edges: Value, out: Value, **described: Value) -> Slots:
    needs = code.map(edges, lambda _, edge: code.boolean(edge != code.none))
    return code.new(
        OpNode, edges=edges, needs=needs, specs=code.tuple(out), hooks=code.none, keepers=code.none,
        sequence=code.own("PyIter_Next", code.constant("sequence")), saved=code.own("PyDict_New"), **described,
    )  # fmt: skip


def _new_node(code: Shortcut, call: Slots, inputs: Value, edges: Value, mode: Slots) -> tuple[Value, Value]:
    code.require(
        (mode["saved_hooks"] == code.none) & (code.attribute(mode["interceptor"], "on_node", Interceptor) == code.none)
    )
    described = {name: call[name] for name in ("op", "attrs", "mixes_widths")}
    node = _op_node(code, edges, code.item(call["outputs"], 0), input_specs=call["inputs"], **described)
    wanted = code.invoke(code.constant("wanted_by_rules"), call["op"], node["needs"])
    _save(code, node.ref, code.item(wanted, 0), inputs, lambda place: code.item(edges, place))
    return node.ref, code.item(wanted, 1)


def _save(code: Shortcut, node: Value, wanted: Value, values: Value, origin: Callable[[Value], Value]) -> None:
    with code.each(wanted) as (_, pair):
        place = code.integer(code.item(pair, 1))
        kept = code.variable(code.item(values, place))
        with code.when(code.is_instance(kept.value, Tensor)):
            x, saved = code.slots(kept.value, Tensor), code.new(Saved, origin=origin(place))
            saved["spec"], saved["storage"], saved["offset"] = x["_spec"], x["_storage"], x["_offset"]
            saved["version"], kept.value = _storage_of(code, x.ref)["version"], saved.ref
        code.status("PyDict_SetItem", code.slots(node, OpNode)["saved"], code.item(pair, 0), kept.value)


# Views


def _make_view(code: Shortcut, op: Value, given: Value, attrs: Value, grad_enabled: Value) -> None:
    code.require(code.is_instance(given, Tensor))
    x = _checked(code, given)
    code.require(code.slots(_storage_of(code, given)["vm"], VmStorage)["tag"] == code.none)
    edge, before = code.keep(code.shared(_edge_of(code, given))), code.keep(code.shared(x["_spec"]))
    found = code.invoke(code.constant("geometry"), op, before, attrs)
    spec = code.item(found, 0)
    view = _wrap(code, spec, x["_storage"], code.own("PyNumber_Add", x["_offset"], code.item(found, 1)))

    link = code.new(ViewLink, base=given, steps=code.constant("nothing"))
    with code.when(x["_view"] != code.none):
        earlier = code.slots(x["_view"], ViewLink)
        base = code.slots(earlier["base"], Tensor)
        code.require((base["_storage"] == x["_storage"]) & (base["_spec"] == earlier["base_spec"]))
        code.require(base["_offset"] == earlier["base_offset"])
        link["base"], link["steps"] = earlier["base"], earlier["steps"]
    base = code.slots(link["base"], Tensor)
    link["base_spec"], link["base_offset"], link["base_edge"] = base["_spec"], base["_offset"], base["_edge"]
    with code.either(grad_enabled & (link["steps"] != code.none)) as (seen, unseen):
        with seen:
            link["steps"] = code.tuple(link["steps"], op, attrs, before, spec)
        with unseen:
            link["steps"] = code.none
    view["_view"] = link.ref
    with code.when(grad_enabled & (edge != code.none)):
        described = {"op": op, "attrs": attrs, "input_specs": code.tuple(before), "mixes_widths": code.false}
        view["_edge"] = code.tuple(_op_node(code, code.tuple(edge), spec, **described).ref, code.constant("zero"))
    code.give(view.ref)
