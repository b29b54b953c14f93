"""The storages of a trace, which stand for values of its program and hold no bytes."""

from typing import NamedTuple

from minitensor.core.tensor import Tensor
from minitensor.graph.ir import Value
from minitensor.vm.storage import NoAddress, VmStorage

_NO_DATA = NoAddress(
    "this tensor was made while a Graph was traced, and holds no values; return it from build() instead", "traced"
)


class Symbol(NamedTuple):
    """A traced storage's `memory`."""

    tracer: object
    value: Value
    address: NoAddress = _NO_DATA

    def release(self, _: object) -> None:
        pass


class TracedStorage(VmStorage):
    __slots__ = ()


def is_traced(tensor: Tensor) -> bool:
    return type(tensor._storage.vm) is TracedStorage
