"""What the transforms share: the order of their work, their random draws and the checks of their arguments."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.ops.draws import rand
from minitensor.vision.imaging.images import Image, dimensions, is_pillow

Range = tuple[float, float]
Params = dict[str, Any]

_BOX_ATTEMPTS = 10


def uniform(low: float = 0.0, high: float = 1.0) -> float:
    return low + (high - low) * rand((), dtype=dtypes.float64, device=CPU).item()


def random_offset(room: int) -> int:
    """One of 0 to `room`, inclusive."""
    return int(uniform(0, room + 1))


def random_sides(area: int, scale: Sequence[float], ratio: Sequence[float]) -> Iterator[tuple[int, int]]:
    """A few boxes to try: each one's share of `area` is within `scale`, and its second side over its first, `ratio`."""
    for _ in range(_BOX_ATTEMPTS):
        share, shape = area * uniform(*scale), math.exp(uniform(*map(math.log, ratio)))
        yield round(math.sqrt(share / shape)), round(math.sqrt(share * shape))


class ImageTransform(Module):
    """`make_params` does all the drawing, so that `transform` can treat several images alike."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Sets the module up, as old pickles and many subclasses of torchvision's `Compose` never do."""
        self = super().__new__(cls)
        Module.__init__(self)
        return self

    def make_params(self, flat_inputs: list[Any]) -> Params:
        """Draw what the transform will do to these images."""
        return {}

    def transform(self, inpt: Any, params: Params) -> Any:
        """Transform one image."""
        raise NotImplementedError(f"{self._name} defines neither transform nor forward")

    def forward(self, img: Any) -> Any:
        return self._of_all([img])[0]

    def _of_all(self, images: list[Any]) -> list[Any]:
        params = self.make_params(images)
        return [self.transform(image, params) for image in images]

    def _takes(self, part: Any) -> bool:
        """Whether a part of a sample is of a type that this works on."""
        return isinstance(part, Tensor) or is_pillow(part)

    def extra_repr(self) -> str:
        settings = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "training"}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _common_size(self, images: list[Image]) -> tuple[int, int]:
        sizes = {dimensions(self._name, image) for image in images}
        if len(sizes) != 1:
            raise ValueError(f"{self._name}: the images of a sample must have one size, not {sorted(sizes)}")
        return sizes.pop()

    def _probability(self, p: float) -> float:
        if not 0 <= p <= 1:
            raise ValueError(f"{self._name}: p must be between 0 and 1, not {p}")
        return p

    def _range(self, name: str, ends: Sequence[float], least: float = -math.inf) -> Range:
        if len(ends) != 2 or not least <= ends[0] <= ends[1] < math.inf:
            raise ValueError(f"{self._name}: {name} must be a (low, high) range that starts from {least}, not {ends}")
        return ends[0], ends[1]

    def _box_ranges(self, scale: Range, ratio: Range) -> tuple[Range, Range]:
        if not (0 <= scale[0] <= scale[1] < math.inf and 0 < ratio[0] <= ratio[1] < math.inf):
            raise ValueError(f"{self._name}: scale {scale} and ratio {ratio} must be positive (low, high) ranges")
        return scale, ratio


class Occasional(ImageTransform):
    """A transform that acts with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = self._probability(p)

    def _of_all(self, images: list[Any]) -> list[Any]:
        for image in images:
            self._check(image)
        return super()._of_all(images) if uniform() < self.p else images

    def _check(self, image: Image) -> None:
        """Refuse a bad input every time, and not by chance."""
        dimensions(self._name, image)
