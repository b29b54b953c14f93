"""What the transforms share: their random draws, their printed form and the checks of their arguments."""

import math
from collections.abc import Iterator

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.ops.random import rand
from minitensor.vision.imaging.images import PILLOW_FILTERS, InterpolationMode

Range = tuple[float, float]

_BOX_ATTEMPTS = 10


def uniform(low: float = 0.0, high: float = 1.0) -> float:
    return low + (high - low) * rand((), dtype=dtypes.float64, device=CPU).item()


def random_offset(room: int) -> int:
    """One of 0 to `room`, inclusive."""
    return int(uniform(0, room + 1))


def random_sides(area: int, scale: Range, ratio: Range) -> Iterator[tuple[int, int]]:
    """A few boxes to try: each one's share of `area` is within `scale`, and its second side over its first, `ratio`."""
    for _ in range(_BOX_ATTEMPTS):
        share, shape = area * uniform(*scale), math.exp(uniform(*map(math.log, ratio)))
        yield round(math.sqrt(share / shape)), round(math.sqrt(share * shape))


class Transform:
    @property
    def _name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def _probability(self, p: float) -> float:
        if not 0 <= p <= 1:
            raise ValueError(f"{self._name}: p must be between 0 and 1, not {p}")
        return p

    def _box_ranges(self, scale: Range, ratio: Range) -> tuple[Range, Range]:
        if not (0 <= scale[0] <= scale[1] < math.inf and 0 < ratio[0] <= ratio[1] < math.inf):
            raise ValueError(f"{self._name}: scale {scale} and ratio {ratio} must be positive (low, high) ranges")
        return scale, ratio

    def _interpolation(self, mode: InterpolationMode | str | int, antialias: bool = True) -> InterpolationMode:
        if not antialias:
            raise ValueError(f"{self._name}: resizing always antialiases, so antialias={antialias} is not supported")
        for known in InterpolationMode:
            if mode in (known, known.value, PILLOW_FILTERS[known.value]):
                return known
        raise ValueError(f"{self._name}: interpolation must be an InterpolationMode, not {mode!r}")
