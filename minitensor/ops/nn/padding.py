"""Margins around a tensor."""

from collections.abc import Sequence

from minitensor.base.spec import integers
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.tensor.creation import arange
from minitensor.ops.tensor.joining import cat


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Add margins, given as (before, after) for the last dimension, then the one before it, and so on.

    They hold `value`, or by `mode` "reflect", "replicate" or "circular" the input's own. A negative margin crops.
    """
    margins = integers("pad", "pad", pad)
    if len(margins) % 2 or len(margins) > 2 * require_tensor("pad", input).ndim:
        raise RuntimeError(f"pad: {margins} is not pairs of margins for a tensor of shape {list(input.shape)}")
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise ValueError(f"pad: mode must be 'constant', 'reflect', 'replicate' or 'circular', not {mode!r}")
    if value and mode != "constant":
        raise ValueError(f"pad: mode {mode!r} takes no value, got {value}")
    for place in range(0, len(margins), 2):
        dim, (before, after) = -1 - place // 2, margins[place : place + 2]
        size = input.shape[dim]
        if size + min(before, 0) + min(after, 0) < 0:
            raise RuntimeError(f"pad: margins {before} and {after} crop more than the {size} elements there are")
        if mode == "constant":
            input = _pad_with_value(input, dim, before, after, value or 0)
        else:
            input = input.index_select(dim, _sources(input, dim, before, after, mode))
    return input if margins else input.clone()


def _pad_with_value(x: Tensor, dim: int, before: int, after: int, value: float) -> Tensor:
    def margin(length: int) -> Tensor:
        shape = list(x.shape)
        shape[dim] = max(length, 0)
        return x.new_full(shape, value)

    kept = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
    return cat([margin(before), kept, margin(after)], dim)


def _sources(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    """For each padded place along a dimension, the place in x whose value it takes."""
    size = x.shape[dim]
    start = max(-before, 0)
    kept = size - start + min(after, 0)
    widest = {"reflect": size - 1, "circular": kept}.get(mode, max(before, after))
    if not size or max(before, after) > widest:
        raise RuntimeError(f"pad: margins {before} and {after} are too wide for mode {mode!r} on {size} elements")
    places = arange(-before, size + after, device=x.device)
    if mode == "reflect":
        return size - 1 - (size - 1 - places.abs()).abs()
    return places.clamp(0, size - 1) if mode == "replicate" else (places - start) % kept + start
