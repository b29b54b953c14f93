"""Nested values to JSON and back.

What JSON keeps exactly stands for itself. All else is an object of one key, `{tag: payload}`, and a tensor's payload
is its place in a list that travels beside the JSON.
"""

import math
import re
import struct
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU, device
from minitensor.base.spec import Size
from minitensor.core.exchange import carrier, from_numpy, to_numpy
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor
from minitensor.serialization import limits
from minitensor.serialization.limits import natural, naturals, of_type

Path = tuple[str | int, ...]  # the keys and indices that lead to a value

_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMPY_NUMBER = re.compile(r"[<>|][biufc]\d{1,2}")
_SAVABLE = "tensors, dicts, lists, tuples, strings, numbers, None, sizes, dtypes, devices and numeric NumPy arrays"


class Found(NamedTuple):
    tensor: Tensor
    path: Path  # where it was first met


def encode(obj: object) -> tuple[Any, list[Found]]:
    encoder = _Encoder()
    return encoder.encode(obj, ()), encoder.found


def decode(structure: Any, tensors: Sequence[Tensor]) -> Any:
    return _Decoder(tensors).decode(structure, 0)


def with_metadata(state: OrderedDict[Any, Any], attributes: Any) -> OrderedDict[Any, Any]:
    """A module's state dict carries the versions of its layers as an attribute. Any other attribute is dropped."""
    if isinstance(attributes, dict) and isinstance(metadata := attributes.get("_metadata"), dict):
        vars(state)["_metadata"] = metadata
    return state


def is_unicode(text: str) -> bool:
    """A Python string may hold surrogates, as from a file name, which UTF-8 and JSON do not keep."""
    return text.isascii() or not _SURROGATE.search(text)


def _where(path: Path) -> str:
    return "obj" + "".join(f"[{step!r:.60}]" for step in path)


def _is_int64(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


class _Encoder:
    def __init__(self) -> None:
        self.found: list[Found] = []
        self._places: dict[int, int] = {}  # by the id of a tensor or an array
        self._enclosing: dict[int, Path] = {}  # by the id of a container
        self._values, self._characters = 1, 0

    def encode(self, value: Any, path: Path) -> Any:
        # Exact types only: a subclass would come back as something else.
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
        if isinstance(value, np.generic) and _NUMPY_NUMBER.fullmatch(value.dtype.str):
            return {"numpy_scalar": [value.dtype.str, value.tobytes().hex()]}
        if kind is np.ndarray and _NUMPY_NUMBER.fullmatch(value.dtype.str):
            return {"numpy_array": [value.dtype.str, list(value.shape), self._place(value, path)]}
        name = f"ndarray of {value.dtype}" if kind is np.ndarray else kind.__qualname__
        advice = "save its state_dict() instead" if hasattr(kind, "state_dict") else f"a file holds only {_SAVABLE}"
        raise TypeError(f"save: cannot save {_where(path)}, of type {name}; {advice}")

    def _container(self, value: Any, path: Path) -> Any:
        if id(value) in self._enclosing:
            raise ValueError(f"save: {_where(path)} is {_where(self._enclosing[id(value)])} again, which makes a cycle")
        if len(path) >= limits.MAX_DEPTH:
            raise ValueError(f"save: {_where(path)} is nested more than {limits.MAX_DEPTH} deep")
        self._enclosing[id(value)] = path
        encoded: Any
        if isinstance(value, dict):
            self._spend(path, values=2 * len(value))
            pairs = [self._pair(key, item, path, index) for index, (key, item) in enumerate(value.items())]
            encoded = {"dict" if type(value) is dict else "ordered_dict": pairs}
            if metadata := getattr(value, "_metadata", None):
                encoded = {"state_dict": [pairs, self.encode(metadata, (*path, "_metadata"))]}
        else:
            self._spend(path, values=len(value))
            items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            encoded = items if type(value) is list else {"tuple": items}
        del self._enclosing[id(value)]
        return encoded

    def _pair(self, key: Any, item: Any, path: Path, index: int) -> list[Any]:
        unnamed = f"<key {index}>"
        step = key if type(key) is str or _is_int64(key) else unnamed
        return [self.encode(key, (*path, unnamed)), self.encode(item, (*path, step))]

    def _place(self, value: Tensor | np.ndarray, path: Path) -> int:
        if id(value) not in self._places:
            self._spend(path, characters=sum(len(str(step)) for step in path))  # its name in the header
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
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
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


def numpy_dtype(code: Any) -> np.dtype[Any]:
    if not _NUMPY_NUMBER.fullmatch(code):
        raise ValueError(f"{code!r} is not a NumPy type of number")
    return np.dtype(code)


def _numpy_scalar(code: Any, digits: Any) -> np.generic:
    (scalar,) = np.frombuffer(bytes.fromhex(digits), numpy_dtype(code))
    return scalar


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "str": lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
    "int": lambda digits: int(digits, 16),
    "float": lambda digits: struct.unpack(">d", int(digits, 16).to_bytes(8))[0],
    "dtype": dtypes.named,
    "device": device,
    "numpy_scalar": lambda payload: _numpy_scalar(*payload),
}
