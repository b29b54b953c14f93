"""Finds the module that an op belongs to. It reads the Python stack, so that a run with no profiler pays nothing."""

import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from minitensor.base.op import Op
from minitensor.core.op_node import OpNode
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module

_FORWARD, _BACKWARD = Module.__call__.__code__, OpNode.backward.__code__


class Attribution:
    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self._makers: dict[int, str] = {}  # of autograd's nodes, by their sequence numbers

    def current(self) -> str:
        modules: list[Module] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code is _FORWARD:
                modules.append(frame.f_locals["self"])
            elif frame.f_code is _BACKWARD and not modules:
                return self._makers.get(frame.f_locals["self"].sequence, "")
            frame = frame.f_back
        for module in reversed(modules):
            if module not in self._paths:
                self._paths.update({x: path for path, x in module.named_modules(prefix=type(module).__name__)})
        return self._paths[modules[0]] if modules else ""

    def observe(self, op: Op, inputs: Sequence[Any], attrs: Any, result: Any) -> None:
        first = result[0] if isinstance(result, tuple) else result
        if isinstance(first, Tensor) and first._edge is not None:
            self._makers.setdefault(first._edge[0].sequence, self.current())
