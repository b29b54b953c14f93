"""Traces to JSON and back. What is not plain JSON is a list that starts with a tag. Specs and attrs go in tables."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from minitensor.base import dtypes
from minitensor.base.devices import device
from minitensor.base.nesting import MOST_DEPTH
from minitensor.base.op import REGISTRY, Op
from minitensor.base.spec import NUMBER_SPECS, Size, Spec, make_spec
from minitensor.graph.ir import Node, Program, Value
from minitensor.graph.plan import OUTPUT
from minitensor.graph.retired import as_saved
from minitensor.ops.fusion.bundle import Part, View
from minitensor.ops.math.sorting import ValuesAndIndices
from minitensor.serialization.limits import natural, naturals, of_type
from minitensor.vm.fusion import Read, Step
from minitensor_kernels.window import Axis

_CONTAINERS: dict[str, Callable[..., Any]] = {kind.__name__: kind for kind in (tuple, list, Size)}
_RECORDS = {kind.__name__: kind for kind in (Axis, Part, Step, View, ValuesAndIndices)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict)}
_NUMBERS = {kind.__name__: NUMBER_SPECS[kind] for kind in (float, int, bool)}
_NUMBER_NAMES = {spec: name for name, spec in _NUMBERS.items()}


class Encoder:
    def __init__(self) -> None:
        self._devices: dict[device, int] = {}
        self._specs: dict[Spec, int] = {}
        self._attrs: dict[tuple[Op, tuple[Any, ...]], int] = {}

    def tables(self) -> dict[str, Any]:
        """Once all else has been encoded."""
        calls = [[op.name, self.plain(attrs)] for op, attrs in self._attrs]
        specs = [[x.shape, x.strides, x.dtype.name, self._device(x.device)] for x in self._specs]
        return {"calls": calls, "specs": specs, "devices": list(map(str, self._devices))}

    def _device(self, where: device) -> int:
        return self._devices.setdefault(where, len(self._devices))

    def spec(self, spec: Spec | None) -> int | None:
        return None if spec is None else self._specs.setdefault(spec, len(self._specs))

    def plain(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return ["float", value.hex()]
        if kind in (*_CONTAINERS.values(), *_RECORDS.values()):
            return [kind.__name__, *map(self.plain, value)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, *map(self.plain, value.items())]
        if kind is Spec:
            return ["number", _NUMBER_NAMES[value]] if value.is_number else ["spec", self.spec(value)]
        if kind in (Op, dtypes.dtype):
            return [kind.__name__, value.name]
        if kind is device:
            return ["device", self._device(value)]
        if value is OUTPUT:
            return ["output"]
        raise TypeError(
            f"runtime_state_dict: cannot save an argument or a result of type {kind.__name__}; "
            "use tensors, numbers and strings, in plain tuples, lists and dicts"
        )

    def program(self, program: Program) -> dict[str, Any]:
        places: dict[Value, int] = {}

        def numbered(values: Any) -> list[int]:
            return [places.setdefault(value, len(places)) for value in values]

        def operand(x: Any) -> Any:
            return ["read", *numbered([x.memory]), x.offset, self.spec(x.spec)] if type(x) is Read else self.plain(x)

        def node(x: Node) -> list[Any]:
            call = self._attrs.setdefault((x.op, x.attrs), len(self._attrs))
            made = numbered(x.outputs), list(map(self.spec, x.specs))
            return [call, list(map(operand, x.inputs)), *made, x.phase, x.scope, x.is_recomputed]

        encoded: dict[str, Any] = {
            name: numbered(getattr(program, name)) for name in ("variables", "numbers", "folded")
        }
        encoded |= {name: list(map(operand, getattr(program, name))) for name in ("inputs", "results")}
        encoded |= {name: list(map(node, getattr(program, name))) for name in ("prologue", "nodes")}
        return encoded | {"values": [[x.nbytes, self._device(x.device), self.spec(x.tag)] for x in places]}


class Decoder:
    """It raises KeyError, IndexError, TypeError, ValueError or RuntimeError on what no encoder wrote."""

    def __init__(self, tables: dict[str, Any]) -> None:
        self._devices = [device(of_type(str, name)) for name in tables["devices"]]
        self._specs = [
            make_spec(naturals(shape), dtypes.ALL[name], self._devices[where], naturals(strides))
            for shape, strides, name, where in tables["specs"]
        ]
        self._calls = [(_op(name), self.plain(attrs)) for name, attrs in tables["calls"]]

    def spec(self, place: int) -> Spec:
        return self._specs[natural(place)]

    def plain(self, value: Any, depth: int = 0) -> Any:
        if type(value) is not list:
            return value
        if depth > 3 * MOST_DEPTH:
            raise ValueError("it is nested too deep")
        tag, *items = value
        if tag in _CONTAINERS or tag in _MAPPINGS:
            return (_CONTAINERS.get(tag) or _MAPPINGS[tag])([self.plain(item, depth + 1) for item in items])
        if tag in _RECORDS:
            return _RECORDS[tag](*[self.plain(item, depth + 1) for item in items])
        if tag == "output":
            return OUTPUT
        readers: dict[str, Callable[[Any], Any]] = {
            "float": float.fromhex,
            "number": _NUMBERS.__getitem__,
            "spec": self.spec,
            "Op": _op,
            "dtype": dtypes.ALL.__getitem__,
            "device": self._devices.__getitem__,
        }
        return readers[tag](*items)

    def program(self, encoded: dict[str, Any]) -> Program:
        values = [
            Value(natural(nbytes), self._devices[where], None if tag is None else self.spec(tag))
            for nbytes, where, tag in encoded["values"]
        ]

        def operand(x: Any) -> Any:
            is_read = type(x) is list and x[0] == "read"
            return values[x[1]].read(self.spec(x[3]), natural(x[2])) if is_read else self.plain(x)

        def node(call: int, inputs: Any, outputs: Any, specs: Any, *notes: Any) -> Node:
            made = tuple([values[x] for x in outputs]), tuple(map(self.spec, specs))
            return as_saved(Node(*self._calls[call], tuple(map(operand, inputs)), *made, *notes))

        parts: dict[str, Any] = {
            name: tuple(values[x] for x in encoded[name]) for name in ("variables", "numbers", "folded")
        }
        parts |= {name: tuple(map(operand, encoded[name])) for name in ("inputs", "results")}
        parts |= {name: tuple(node(*x) for x in encoded[name]) for name in ("prologue", "nodes")}
        return Program(**parts)


def _op(name: str) -> Op:
    if name not in REGISTRY:
        raise ValueError(f"it uses an op, {name!r}, that this version of minitensor does not have")
    return REGISTRY[name]
