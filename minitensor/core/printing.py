"""Tensors as text, in PyTorch's style."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.spec import integer
from minitensor.core import exchange, history
from minitensor.core.tensor import Tensor

_PREFIX = "tensor("


@dataclass(frozen=True)
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {"default": _Options(), "short": _Options(2, edgeitems=2), "full": _Options(threshold=math.inf)}
_options = _Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. Of one with more than `threshold` elements, only `edgeitems` at each end are shown.

    `profile` is "default", "short" or "full", and the other arguments override it. Each call sets `sci_mode`, for
    which None leaves the choice to the values.
    """
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions: profile must be 'default', 'short' or 'full', not {profile!r}")
    given: dict[str, Any] = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "linewidth": linewidth,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    for name, value in changes.items():
        if (value if name in ("threshold", "linewidth") else integer("set_printoptions", name, value)) < 0:
            raise ValueError(f"set_printoptions: {name} must not be negative, got {value}")
    _options = replace(_options if profile is None else _PROFILES[profile], sci_mode=sci_mode, **changes)


def _shown(array: np.ndarray) -> np.ndarray:
    """A copy of the values that will be printed: of a large array, only both ends of each long dimension."""
    if array.size > _options.threshold:
        for dim, size in enumerate(array.shape):
            if size > 2 * _options.edgeitems:
                ends = [*range(_options.edgeitems), *range(-_options.edgeitems, 0)]
                index: Any = (*[slice(None)] * dim, ends)
                array = array[index]
    return array.copy()


def _float_format(values: list[float]) -> str:
    sizes = [abs(value) for value in values] or [1.0]
    is_wide = max(sizes) / min(sizes) > 1000 or max(sizes) > 1e8 or min(sizes) < 1e-4
    if is_wide if _options.sci_mode is None else _options.sci_mode:
        return f".{_options.precision}e"
    return "#.0f" if all(size.is_integer() for size in sizes) else f".{_options.precision}f"


def _formatter(shown: np.ndarray) -> tuple[Callable[[Any], str], int]:
    """What turns each of these numbers into text, and the width that it pads them to."""
    if shown.dtype.kind == "c":
        (real, left), (imag, right) = _formatter(shown.real), _formatter(shown.imag)
        return lambda z: f"{real(z.real)}+{imag(z.imag).lstrip()}j".replace("+-", "-"), left + right + 1
    values, style = shown.ravel().tolist(), ""
    if shown.dtype.kind == "f":  # zeros, infinities and NaN have no say in the style or the width
        values = [value for value in values if value and math.isfinite(value)]
        style = _float_format(values)
    width = max((len(format(value, style)) for value in values), default=1)
    return lambda value: format(value, style).rjust(width), width


def _values(tensor: Tensor) -> str:
    if not tensor.numel():
        return "[]"
    shown = exchange.peek(tensor, _shown)
    number, width = _formatter(shown)

    def text(part: Any, dim: int) -> str:
        if dim == tensor.ndim:
            return number(part)
        items, indent, is_row = [text(item, dim + 1) for item in part], len(_PREFIX) + dim, dim == tensor.ndim - 1
        if len(items) < tensor.shape[dim]:
            items.insert(_options.edgeitems, " ..." if is_row and items else "...")
        if is_row:
            count = int(max(1, min(len(items), (_options.linewidth - indent) / (width + 2))))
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
    usual = dtypes.default, dtypes.default.to_complex(), dtypes.int64, dtypes.bool_
    if tensor.dtype not in usual[: None if tensor.numel() and not tensor.is_meta else 1]:
        yield f"dtype={tensor.dtype}"
    if node := history.grad_fn(tensor):
        yield f"grad_fn={node}"
    elif history.requires_grad(tensor):
        yield "requires_grad=True"


def describe(self: Tensor) -> str:
    absence = self._storage.vm.absence
    has_no_text = self.is_meta or self.dtype in exchange.UNREADABLE
    text = _PREFIX + ("..." if has_no_text else f"<{absence} {self._spec}>" if absence else _values(self))
    for note in _notes(self):
        fits = len(text.rpartition("\n")[2] + note) + 4 <= _options.linewidth
        text += f", {note}" if fits else f",\n{' ' * len(_PREFIX)}{note}"
    return text + ")"


def format_tensor(self: Tensor, format_spec: str) -> str:
    """A 0-dim tensor formats as its number, as does any single element that is given a format."""
    if (self.ndim == 0 and (format_spec or not self.is_meta)) or (format_spec and self.numel() == 1):
        return format(exchange.item(self), format_spec)
    if format_spec:
        raise TypeError(f"the format {format_spec!r} needs a single number, not a tensor of shape {list(self.shape)}")
    return str(self)
