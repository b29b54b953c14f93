"""Comparing tensors in tests, and making them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minitensor.base import devices, dtypes
from minitensor.base.devices import CPU
from minitensor.base.memory_formats import Format
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor
from minitensor.ops.draws import rand, randint
from minitensor.ops.tensor.creation import empty, tensor

__all__ = ["assert_close", "make_tensor"]

# Relative and absolute, by the dtype of a number's parts. Any other must match exactly.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}
_NUMBERS = bool, int, float, complex, np.generic


def _pairs(actual: Any, expected: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    """The leaves of two nests of sequences and mappings, each with its place as in `["loss"][0]`."""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if odd := actual.keys() ^ expected.keys():
            raise AssertionError(
                _at(f"The keys of the mappings do not match: only one has {sorted(map(repr, odd))}.", path)
            )
        keys: Any = actual
    elif all(isinstance(x, Sequence) and not isinstance(x, str | bytes) for x in (actual, expected)):
        if len(actual) != len(expected):
            raise AssertionError(_at(f"The lengths of the sequences differ: {len(actual)} != {len(expected)}.", path))
        keys = range(len(actual))
    else:
        yield actual, expected, path
        return
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")


def _at(message: str, path: str) -> str:
    return f"{message}\n\nThe failure occurred for item {path}" if path else message


def _as_tensors(actual: Any, expected: Any, allow_subclasses: bool, path: str) -> list[Tensor]:
    pair = [x.item() if isinstance(x, np.generic) else x for x in (actual, expected)]
    if all(isinstance(x, _NUMBERS) for x in pair) and len({isinstance(x, bool) for x in pair}) == 1:
        return [tensor(x, dtype=dtypes.from_python(type(x)), device=CPU) for x in pair]
    is_related = isinstance(actual, type(expected)) or isinstance(expected, type(actual))
    is_related |= isinstance(actual, Tensor) and isinstance(expected, Tensor)
    if isinstance(actual, Tensor | np.ndarray) and (is_related if allow_subclasses else type(actual) is type(expected)):
        return [x if isinstance(x, Tensor) else tensor(x, device=CPU) for x in pair]
    raise TypeError(
        _at(f"assert_close: cannot compare a {type(actual).__name__} with a {type(expected).__name__}", path)
    )


def _greatest(kind: str, errors: Tensor, is_close: Tensor, allowed: float) -> str:
    errors = errors.masked_fill(is_close, 0)
    index = tuple(map(int, np.unravel_index(int(errors.argmax()), errors.shape)))
    return f"Greatest {kind} difference: {errors[index].item()} at index {index} (up to {allowed} allowed)"


def _mismatch(actual: Tensor, expected: Tensor, rtol: float | None, atol: float | None, equal_nan: bool) -> str | None:
    if rtol is None or atol is None:
        rtol, atol = map(max, *(_TOLERANCES.get(x.dtype.to_real(), (0.0, 0.0)) for x in (actual, expected)))
    kind = dtypes.promote_types(actual.dtype, expected.dtype)
    if actual.device is not expected.device:
        actual, expected = actual.to(CPU), expected.to(CPU)
    actual, expected = actual.to(kind), expected.to(kind)
    # `isclose` reads integers as float64, which cannot tell large ones apart.
    is_exact = not (rtol or atol or kind.is_differentiable)
    is_close = actual == expected if is_exact else actual.isclose(expected, rtol, atol, equal_nan)
    if not (count := int((~is_close).sum())):
        return None
    wide = dtypes.promote_types(kind, dtypes.float64)
    errors, sizes = (actual.to(wide) - expected.to(wide)).abs(), expected.to(wide).abs()
    verdict = f"are not {'close' if rtol or atol else 'equal'}!\n\n"
    if actual.ndim:
        heading = (
            f"Tensor-likes {verdict}Mismatched elements: {count} / {actual.numel()} ({count / actual.numel():.1%})"
        )
    else:
        heading = f"Scalars {verdict}Expected {expected.item()} but got {actual.item()}."
    worst = _greatest("absolute", errors, is_close, atol), _greatest("relative", errors / sizes, is_close, rtol)
    return "\n".join([heading, *worst])


@no_grad()
def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    The two are tensors, arrays or numbers, or sequences and mappings of them. The tolerances default to PyTorch's for
    the dtype. `msg` replaces the error's message, or is a function that edits it.
    """
    if (rtol is None) != (atol is None):
        raise ValueError(f"assert_close: give both rtol and atol or neither, got {rtol=} and {atol=}")
    checks = {
        "shape": True,
        "device": check_device,
        "dtype": check_dtype,
        "layout": check_layout,
        "stride": check_stride,
    }
    for ours, theirs, path in _pairs(actual, expected, ""):
        if ours is theirs is None:
            continue
        pair, problem = _as_tensors(ours, theirs, allow_subclasses, path), None
        for name in filter(checks.get, checks):
            first, second = (x.stride() if name == "stride" else getattr(x, name) for x in pair)
            if first != second and not problem:
                problem = f"The values for attribute {name!r} do not match: {first} != {second}."
        if not problem and not any(x.is_meta for x in pair):
            problem = _mismatch(pair[0], pair[1], rtol, atol, equal_nan)
        if problem:
            problem = _at(problem, path)
            raise AssertionError(problem if msg is None else msg(problem) if callable(msg) else msg)


def _draws(shape: Sequence[int], kind: dtypes.dtype, where: Any, low: float | None, high: float | None) -> Tensor:
    if kind.is_floating_point:
        most = dtypes.finfo(kind).max
        low, high = max(-9 if low is None else low, -most), min(9 if high is None else high, most)
        fractions = rand(shape, dtype=dtypes.float64, device=where)
        return (fractions * high + (1 - fractions) * low).to(kind)
    least, most = (0, 1) if kind is dtypes.bool_ else (dtypes.iinfo(kind).min, dtypes.iinfo(kind).max)
    low, high = max(-9 if low is None else low, least), min(10 if high is None else high, most + 1, 2**63 - 1)
    return randint(math.ceil(low), math.ceil(high), shape, device=where).to(kind)


def make_tensor(
    *shape: Any,
    dtype: dtypes.dtype,
    device: devices.DeviceLike,
    low: float | None = None,
    high: float | None = None,
    requires_grad: bool = False,
    noncontiguous: bool = False,
    exclude_zero: bool = False,
    memory_format: Format = None,
) -> Tensor:
    """A tensor of numbers drawn evenly from `low` to below `high`, by default from -9 to 9 as far as the dtype allows.

    With `exclude_zero`, a zero becomes 1, or the least normal number of a floating-point dtype.
    """
    shape = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    if low is not None and high is not None and not low < high:
        raise ValueError(f"make_tensor: low={low} must be less than high={high}")
    if noncontiguous and memory_format is not None:
        raise ValueError("make_tensor: give noncontiguous or memory_format, not both")
    draw = functools.partial(_draws, shape, dtype.to_real(), device, low, high)
    values = (draw().to(dtype) + draw().to(dtype) * 1j) if dtype.is_complex else draw()
    if exclude_zero:
        values = values.masked_fill(values == 0, dtypes.finfo(dtype).tiny if dtype.is_differentiable else 1)
    if noncontiguous and values.numel() > 1:
        values = empty(*shape, 2, dtype=dtype, device=device)[..., 0].copy_(values).detach()
    return (values if memory_format is None else values.clone(memory_format=memory_format)).requires_grad_(
        requires_grad
    )
