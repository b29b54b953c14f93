"""Nested values to JSON and back.

What JSON keeps exactly stands for itself. All else is an object of one key, `{tag: payload}`, and a tensor's payload
is its place in a list that travels beside the JSON. Any other object is what its `__reduce_ex__` gives: the name of its
class, and arguments, state and items.
"""

import copyreg
import math
import re
import struct
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU, device
from minitensor.base.spec import Size
from minitensor.core.exchange import carrier, from_numpy, to_numpy
from minitensor.core.parameter import Parameter
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.serialization import limits, plain_values
from minitensor.serialization.allowed import name_of
from minitensor.serialization.errors import MALFORMED
from minitensor.serialization.limits import natural, naturals, of_type
from minitensor.serialization.plain_values import NUMPY_NUMBER, numpy_dtype, with_metadata
from minitensor.serialization.unpickling import Maker

Path = tuple[str | int, ...]  # the keys and indices that lead to a value

_SURROGATE = re.compile("[\ud800-\udfff]")
# A file repeats these in full. If it could refer back to one, a short file could be copied or hashed without end.
_NEVER_AGAIN = frozenset, slice, bytes, bytearray, np.ndarray, np.bytes_, np.str_
_NEW = vars(copyreg)["__newobj__"]


class Found(NamedTuple):
    tensor: Tensor
    path: Path  # where it was first met


class Reduction(NamedTuple):
    """An object as `pickle` describes it."""

    maker: Any
    is_called: bool  # or the object is made without its `__init__`
    arguments: list[Any]
    state: Any
    items: list[Any]  # a container's members, or a dict's keys and values in turn


class Encoded(NamedTuple):
    structure: Any
    found: list[Found]
    has_objects: bool  # which format 1 cannot hold
    reductions: dict[int, tuple[object, Reduction]]  # by id. Each object is kept, so that no id is used again


def encode(obj: object) -> Encoded:
    encoder = _Encoder()
    return Encoded(encoder.encode(obj, ()), encoder.found, encoder.has_objects, encoder.reductions)


def decode(structure: Any, tensors: Sequence[Tensor], names: Mapping[str, Any]) -> Any:
    """`names` gives a `Maker` or a constant for each of `names_in(structure)`."""
    return _Decoder(tensors, names).decode(structure, 0)


def names_in(structure: Any) -> set[str]:
    """Those of the classes and functions."""
    names, pending = set(), [structure]
    while pending:
        if type(node := pending.pop()) is list:
            pending += node
        elif type(node) is dict and "global" in node:
            names.add(of_type(str, node["global"]))
        elif type(node) is dict:
            pending += node.values()
    return names


def is_unicode(text: str) -> bool:
    """A Python string may hold surrogates, as from a file name, which UTF-8 and JSON do not keep."""
    return text.isascii() or not _SURROGATE.search(text)


def _where(path: Path) -> str:
    return "obj" + "".join(f"[{step!r:.60}]" for step in path)


def _is_int64(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _refusal(value: Any, path: Path, reason: object) -> TypeError:
    name = f"ndarray of {value.dtype}" if type(value) is np.ndarray else type(value).__qualname__
    advice = "; save its state_dict() instead" * hasattr(type(value), "state_dict")
    return TypeError(f"save: cannot save {_where(path)}, of type {name}: {reason}{advice}")


def _reduced(value: Any, path: Path) -> Reduction:
    is_text_or_objects = type(value) in (np.ndarray, np.bytes_) and value.dtype.kind in "USO"
    if isinstance(value, Tensor | Storage | np.ndarray | np.generic) and not is_text_or_objects:
        reason = "data is saved only as a plain tensor, a parameter or a NumPy array of numbers, strings or objects"
        raise _refusal(value, path, reason)
    if isinstance(value, Enum):
        return Reduction(type(value), True, [value.value], None, [])
    try:
        parts = copyreg.dispatch_table.get(type(value), lambda x: x.__reduce_ex__(2))(value)
    except TypeError as error:
        raise _refusal(value, path, error) from None
    if isinstance(parts, str) or len(parts) > 5:
        raise _refusal(value, path, "it does not reduce to a class, arguments and a state")
    maker, arguments, *rest = parts
    state, members, pairs = (*rest, None, None, None)[:3]
    members, entries = list(members or ()), [part for pair in pairs or () for part in pair]
    if (members and not isinstance(value, list | deque)) or (entries and not isinstance(value, dict)):
        raise _refusal(value, path, "it reduces to items, but is not a list, a deque or a dict")
    if maker is _NEW:
        return Reduction(arguments[0], False, list(arguments[1:]), state, members + entries)
    return Reduction(maker, True, list(arguments), state, members + entries)


def _rehearse(value: Any, path: Path, name: str, use: Callable[[Any], object]) -> None:
    """Do with a plain value's name what `load` will, so that every limit of `load` is one of `save` too."""
    if name in plain_values.NAMES:
        try:
            use(plain_values.NAMES[name])
        except MALFORMED as error:
            raise ValueError(*_refusal(value, path, f"load would refuse it: {error}").args) from None


def _as_value(named: Any) -> Any:
    return named.as_value() if type(named) is Maker else named


def _made(named: Any, is_called: bool, arguments: list[Any], state: Any, items: list[Any]) -> Any:
    if type(named) is not Maker:
        raise TypeError(f"a file may not call {named.__name__}")
    return (named if is_called else named.without_init()).build(arguments, state, items)


class _Encoder:
    def __init__(self) -> None:
        self.found: list[Found] = []
        self.has_objects = False
        self.reductions: dict[int, tuple[object, Reduction]] = {}
        self._numbers: dict[int, int] = {}  # by the id of an object, in the order in which they end
        self._objects = 0
        self._places: dict[int, int] = {}  # by the id of a tensor or an array
        self._enclosing: dict[int, Path] = {}  # by the id of a container
        self._values, self._characters = 1, 0

    def encode(self, value: Any, path: Path) -> Any:
        # Exact types only: a subclass is an object, so that it comes back as itself.
        kind = type(value)
        if value is None or kind is bool or _is_int64(value) or (kind is float and math.isfinite(value)):
            return value
        if kind in (list, tuple, dict, OrderedDict):
            return self._container(value, path)
        if kind is str:
            self._spend(path, characters=len(value))
            return value if is_unicode(value) else {"str": value.encode(errors="surrogatepass").hex()}
        if kind is int:
            self._spend(path, characters=value.bit_length() // 4)
            return {"int": hex(value)}
        if kind is float:
            return {"float": struct.pack(">d", value).hex()}
        if kind in (Tensor, Parameter):
            return {"tensor": self._place(value, path)}
        if kind is Size:
            return {"size": self._container(list(value), path)}
        if kind is dtypes.dtype:
            return {"dtype": value.name}
        if kind is device:
            return {"device": str(value)}
        if kind is np.str_:
            return {"numpy_str": self.encode(str.__str__(value), path)}
        if isinstance(value, np.generic) and NUMPY_NUMBER.fullmatch(value.dtype.str):
            return {"numpy_scalar": [value.dtype.str, value.tobytes().hex()]}
        if kind is np.ndarray and NUMPY_NUMBER.fullmatch(value.dtype.str):
            return {"numpy_array": [value.dtype.str, list(value.shape), self._place(value, path)]}
        self.has_objects = True
        if kind is bytes:
            self._spend(path, characters=2 * len(value))
            return {"bytes": value.hex()}
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            node = self._global(value, path)
            _rehearse(value, path, node["global"], _as_value)
            return node
        return {"again": self._numbers[id(value)]} if id(value) in self._numbers else self._object(value, path)

    def _global(self, value: Any, path: Path) -> Any:
        if not getattr(value, "__module__", None) or not getattr(value, "__name__", "").isidentifier():
            raise _refusal(value, path, "it has no name to be found by")
        self._spend(path, characters=len(name := name_of(value)))
        return {"global": name}

    def _object(self, value: Any, path: Path) -> Any:
        if id(value) not in self.reductions:
            self.reductions[id(value)] = value, _reduced(value, path)
        maker, is_called, arguments, state, items = self.reductions[id(value)][1]
        with self._inside(value, path):
            self._spend(path, values=3)
            fields = {"<arguments>": arguments, "<state>": state, "<items>": items}
            payload = [self._global(maker, path), *(self.encode(x, (*path, step)) for step, x in fields.items())]
        _rehearse(value, path, name_of(maker), lambda named: _made(named, is_called, arguments, state, items))
        if type(value) not in _NEVER_AGAIN:
            self._numbers[id(value)] = self._objects
        self._objects += 1
        return {"call" if is_called else "object": payload}

    @contextmanager
    def _inside(self, value: Any, path: Path) -> Iterator[None]:
        if id(value) in self._enclosing:
            raise ValueError(f"save: {_where(path)} is {_where(self._enclosing[id(value)])} again, which makes a cycle")
        if len(path) >= limits.MAX_DEPTH:
            raise ValueError(f"save: {_where(path)} is nested more than {limits.MAX_DEPTH} deep")
        self._enclosing[id(value)] = path
        yield
        del self._enclosing[id(value)]

    def _container(self, value: Any, path: Path) -> Any:
        with self._inside(value, path):
            if not isinstance(value, dict):
                self._spend(path, values=len(value))
                items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
                return items if type(value) is list else {"tuple": items}
            self._spend(path, values=2 * len(value))
            pairs = [self._pair(key, item, path, index) for index, (key, item) in enumerate(value.items())]
            if metadata := getattr(value, "_metadata", None):
                self._spend(path, values=1)
                return {"state_dict": [pairs, self.encode(metadata, (*path, "_metadata"))]}
            return {"dict" if type(value) is dict else "ordered_dict": pairs}

    def _pair(self, key: Any, item: Any, path: Path, index: int) -> list[Any]:
        unnamed = f"<key {index}>"
        step = key if type(key) is str or _is_int64(key) else unnamed
        return [self.encode(key, (*path, unnamed)), self.encode(item, (*path, step))]

    def _place(self, value: Tensor | np.ndarray, path: Path) -> int:
        if id(value) not in self._places:
            self._spend(path, characters=sum(map(len, map(str, path))))  # its name in the header
            self._places[id(value)] = len(self.found)
            self.found.append(Found(value if isinstance(value, Tensor) else _tensor_over(value), path))
        return self._places[id(value)]

    def _spend(self, path: Path, values: int = 0, characters: int = 0) -> None:
        """Counted on the way, because a small object that repeats its parts can unfold into a vast one."""
        self._values += values
        self._characters += characters
        if self._values > limits.MAX_VALUES:
            raise ValueError(
                f"save: {_where(path)} goes past the limit of {limits.MAX_VALUES} values; put long lists in tensors"
            )
        if self._characters > limits.MAX_HEADER_BYTES:
            raise ValueError(f"save: {_where(path)} takes the header past its limit of {limits.MAX_HEADER_BYTES} bytes")


def _tensor_over(array: np.ndarray) -> Tensor:
    """An array of a dtype that tensors lack travels as bytes."""
    array = np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])
    is_native = array.dtype.name in dtypes.BY_NAME and array.dtype.isnative
    return from_numpy(array if is_native else array.reshape(-1).view(np.uint8))


class _Decoder:
    def __init__(self, tensors: Sequence[Tensor], names: Mapping[str, Any]) -> None:
        self._tensors, self._names = tensors, names
        self._objects: list[Any] = []
        self._values = 1

    def decode(self, node: Any, depth: int) -> Any:
        if type(node) is list:
            return self._items(node, depth)
        if type(node) is not dict:
            return node
        ((tag, payload),) = node.items()
        match tag:
            case "tuple":
                return tuple(self._items(payload, depth))
            case "size":
                return Size(self._items(payload, depth))
            case "dict" | "ordered_dict":
                items = self._items([part for key, item in of_type(list, payload) for part in (key, item)], depth)
                return (dict if tag == "dict" else OrderedDict)(zip(items[::2], items[1::2], strict=True))
            case "state_dict":
                entries, metadata = payload
                state = self.decode({"ordered_dict": entries}, depth)
                return with_metadata(state, {"_metadata": self._items([metadata], depth)[0]})
            case "tensor":
                return self._tensors[natural(payload)]
            case "numpy_array":
                return self._array(*payload)
            case "numpy_str":
                return np.str_(of_type(str, self.decode(payload, depth)))
            case "global":
                return _as_value(self._names[payload])
            case "object" | "call":
                named = self._names[payload[0]["global"]]
                arguments, state, items = self._items(payload[1:], depth)
                self._objects.append(_made(named, tag == "call", of_type(list, arguments), state, of_type(list, items)))
                return self._objects[-1]
            case "again":
                if type(earlier := self._objects[natural(payload)]) in _NEVER_AGAIN:
                    raise ValueError(f"it refers back to a {type(earlier).__name__}")
                return earlier
        return _LEAVES[tag](payload)

    def _items(self, nodes: Any, depth: int) -> list[Any]:
        self._values += len(of_type(list, nodes))
        if depth >= limits.MAX_DEPTH:
            raise ValueError(f"it is nested more than {limits.MAX_DEPTH} deep")
        if self._values > limits.MAX_VALUES:
            raise ValueError(f"it has more than {limits.MAX_VALUES} values")
        return [self.decode(node, depth + 1) for node in nodes]

    def _array(self, code: Any, shape: Any, place: Any) -> np.ndarray:
        tensor = self._tensors[natural(place)]
        if not tensor.is_contiguous():
            raise ValueError("the data of a NumPy array is not contiguous")
        # Unless it travelled as bytes, it has the tensor's dtype, to which another tool may have cast it.
        array, saved = to_numpy(tensor.to(CPU, carrier(tensor.dtype)), force=True).reshape(-1), numpy_dtype(code)
        return (array.view(saved) if tensor.dtype is dtypes.uint8 else array).reshape(naturals(shape))


def _numpy_scalar(code: Any, digits: Any) -> np.generic:
    (scalar,) = np.frombuffer(bytes.fromhex(digits), numpy_dtype(code))
    return scalar


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "str": lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
    "bytes": bytes.fromhex,
    "int": lambda digits: int(digits, 16),
    "float": lambda digits: struct.unpack(">d", int(digits, 16).to_bytes(8))[0],
    "dtype": dtypes.named,
    "device": device,
    "numpy_scalar": lambda payload: _numpy_scalar(*payload),
}
