"""Tensors as text, in PyTorch's style."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.core import exchange, history
from minitensor.core.tensor import Tensor

_PREFIX = "tensor("
_LINE_WIDTH = 80
_PRECISION = 4
_SUMMARY_THRESHOLD, _EDGE_ITEMS = 1000, 3


def _shown(array: np.ndarray) -> np.ndarray:
    """A copy of the values that will be printed: of a large array, only both ends of each long dimension."""
    if array.size > _SUMMARY_THRESHOLD:
        for dim, size in enumerate(array.shape):
            if size > 2 * _EDGE_ITEMS:
                ends = [*range(_EDGE_ITEMS), *range(-_EDGE_ITEMS, 0)]
                index: Any = (*[slice(None)] * dim, ends)
                array = array[index]
    return array.copy()


def _float_format(values: list[float]) -> str:
    sizes = [abs(value) for value in values] or [1.0]
    if max(sizes) / min(sizes) > 1000 or max(sizes) > 1e8 or min(sizes) < 1e-4:
        return f".{_PRECISION}e"
    return "#.0f" if all(size.is_integer() for size in sizes) else f".{_PRECISION}f"


def _values(tensor: Tensor) -> str:
    if not tensor.numel():
        return "[]"
    shown = exchange.peek(tensor, _shown)
    values, style = shown.ravel().tolist(), ""
    if tensor.is_floating_point():  # zeros, infinities and NaN have no say in the style or the width
        values = [value for value in values if value and math.isfinite(value)]
        style = _float_format(values)
    width = max((len(format(value, style)) for value in values), default=1)

    def text(part: Any, dim: int) -> str:
        if dim == tensor.ndim:
            return format(part, style).rjust(width)
        items, indent, is_row = [text(item, dim + 1) for item in part], len(_PREFIX) + dim, dim == tensor.ndim - 1
        if len(items) < tensor.shape[dim]:
            items.insert(_EDGE_ITEMS, " ..." if is_row else "...")
        if is_row:
            count = max(1, (_LINE_WIDTH - indent) // (width + 2))
            items = [", ".join(items[start : start + count]) for start in range(0, len(items), count)]
        separator = "," + "\n" * max(1, tensor.ndim - dim - 1) + " " * (indent + 1)
        return f"[{separator.join(items)}]"

    return text(shown.tolist(), 0)


def _notes(tensor: Tensor) -> Iterator[str]:
    """What the values alone do not tell."""
    if tensor.device is not CPU:
        yield f"device='{tensor.device}'"
    if tensor.is_meta or (not tensor.numel() and tensor.ndim != 1):
        yield f"size={tuple(tensor.shape)}"
    if (
        tensor.dtype
        not in (dtypes.default, dtypes.int64, dtypes.bool_)[: None if tensor.numel() and not tensor.is_meta else 1]
    ):
        yield f"dtype={tensor.dtype}"
    if node := history.grad_fn(tensor):
        yield f"grad_fn={node}"
    elif history.requires_grad(tensor):
        yield "requires_grad=True"


def describe(self: Tensor) -> str:
    absence = self._storage.vm.absence
    text = _PREFIX + ("..." if self.is_meta else f"<{absence} {self._spec}>" if absence else _values(self))
    for note in _notes(self):
        fits = len(text.rpartition("\n")[2] + note) + 4 <= _LINE_WIDTH
        text += f", {note}" if fits else f",\n{' ' * len(_PREFIX)}{note}"
    return text + ")"


def format_tensor(self: Tensor, format_spec: str) -> str:
    """A 0-dim tensor formats as its number, as does any single element that is given a format."""
    if (self.ndim == 0 and (format_spec or not self.is_meta)) or (format_spec and self.numel() == 1):
        return format(exchange.item(self), format_spec)
    if format_spec:
        raise TypeError(f"the format {format_spec!r} needs a single number, not a tensor of shape {list(self.shape)}")
    return str(self)
