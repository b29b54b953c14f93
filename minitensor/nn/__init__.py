"""Layers, and the `Module` that models are built from."""

from typing import TYPE_CHECKING

from minitensor.base.scope import missing as _missing
from minitensor.nn import attention, functional, graph, init, modules, parallel, utils
from minitensor.nn.graph import Graph
from minitensor.nn.modules import *  # noqa: F403
from minitensor.nn.parallel import DataParallel
from minitensor.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _missing("module 'minitensor.nn'", name)


__all__ = [
    "Buffer",
    "DataParallel",
    "Graph",
    "Parameter",
    "UninitializedBuffer",
    "UninitializedParameter",
    "attention",
    "functional",
    "graph",
    "init",
    "parallel",
    "utils",
]
__all__ += modules.__all__
