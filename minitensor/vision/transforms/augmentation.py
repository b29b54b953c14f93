"""The random transforms of a modern training recipe, which change an image's pixels and keep its size."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.extras import require
from minitensor.base.spec import integers
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.random import randn, randperm
from minitensor.ops.tensor.joining import stack
from minitensor.vision.imaging import colours, images
from minitensor.vision.imaging.images import Fill, Image, InterpolationMode
from minitensor.vision.transforms.base import Range, Transform, random_offset, random_sides, uniform


class RandomApply(Transform):
    """All of some transforms with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]], p: float = 0.5) -> None:
        self.transforms, self.p = list(transforms), self._probability(p)

    def __call__(self, image: Any) -> Any:
        for transform in self.transforms if uniform() < self.p else ():
            image = transform(image)
        return image


def _jitter_range(
    name: str, amount: float | Sequence[float], neutral: float, least: float, most: float
) -> Range | None:
    """The factors to draw from, or None if they change nothing."""
    ends = tuple(amount) if isinstance(amount, Sequence) else (max(neutral - amount, least), neutral + amount)
    if len(ends) != 2 or not (least <= ends[0] <= ends[1] <= most and math.isfinite(ends[1])):
        raise ValueError(f"ColorJitter: {name} must give a (low, high) range within [{least}, {most}], not {amount}")
    return None if ends == (neutral, neutral) else (ends[0], ends[1])


class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue, in a random order. Each takes a range, or its half-width."""

    def __init__(
        self,
        brightness: float | Sequence[float] = 0,
        contrast: float | Sequence[float] = 0,
        saturation: float | Sequence[float] = 0,
        hue: float | Sequence[float] = 0,
    ) -> None:
        self.brightness = _jitter_range("brightness", brightness, 1, 0, math.inf)
        self.contrast = _jitter_range("contrast", contrast, 1, 0, math.inf)
        self.saturation = _jitter_range("saturation", saturation, 1, 0, math.inf)
        self.hue = _jitter_range("hue", hue, 0, -0.5, 0.5)

    def __call__(self, image: Image) -> Image:
        colours.check(self._name, image)
        changes = (colours.brightness, colours.contrast, colours.saturation, colours.hue)
        ranges = (self.brightness, self.contrast, self.saturation, self.hue)
        for which in randperm(len(changes), device=CPU).tolist():
            if ends := ranges[which]:
                image = changes[which](image, uniform(*ends))
        return image


def _pillow_ops() -> Any:
    return require("PIL.ImageOps", "RandAugment")


def _warp(image: Image, matrix: Sequence[float], **options: Any) -> Image:
    """`matrix` leads from each new pixel to the old one that it shows."""
    return image.transform(image.size, require("PIL.Image", "RandAugment").Transform.AFFINE, matrix, **options)


def _shift(side: int, level: float) -> int:
    return -int(level * side * 150 / 331)


# Each takes a level from -1 to 1. The strongest amounts are those of torchvision's RandAugment.
_MOVES: dict[str, Callable[..., Image]] = {
    "ShearX": lambda image, level, **how: _warp(image, (1, 0.3 * level, 0, 0, 1, 0), **how),
    "ShearY": lambda image, level, **how: _warp(image, (1, 0, 0, 0.3 * level, 1, 0), **how),
    "TranslateX": lambda image, level, **how: _warp(image, (1, 0, _shift(image.width, level), 0, 1, 0), **how),
    "TranslateY": lambda image, level, **how: _warp(image, (1, 0, 0, 0, 1, _shift(image.height, level)), **how),
    "Rotate": lambda image, level, **how: image.rotate(30 * level, **how),
}
_RETOUCHES: dict[str, Callable[[Image, float], Image]] = {
    "Identity": lambda image, level: image,
    "Brightness": lambda image, level: colours.brightness(image, 1 + 0.9 * level),
    "Color": lambda image, level: colours.saturation(image, 1 + 0.9 * level),
    "Contrast": lambda image, level: colours.contrast(image, 1 + 0.9 * level),
    "Sharpness": lambda image, level: colours.enhance("Sharpness", image, 1 + 0.9 * level),
    "Posterize": lambda image, level: _pillow_ops().posterize(image, 8 - round(4 * abs(level))),
    "Solarize": lambda image, level: _pillow_ops().solarize(image, 255 * (1 - abs(level))),
    "AutoContrast": lambda image, level: _pillow_ops().autocontrast(image),
    "Equalize": lambda image, level: _pillow_ops().equalize(image),
}
_EDITS = (*_MOVES, *_RETOUCHES)


class RandAugment(Transform):
    """`num_ops` of 14 edits, picked at random, all at one magnitude. For greyscale and RGB images of bytes."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationMode | str | int = InterpolationMode.NEAREST,
        fill: Fill | None = None,
    ) -> None:
        counts = integers(self._name, "num_ops and the magnitudes", (num_ops, magnitude, num_magnitude_bins))
        if min(counts) < 0 or num_magnitude_bins <= max(magnitude, 1):
            raise ValueError(
                f"RandAugment: expected num_ops >= 0, at least 2 bins and a magnitude that is one of them, "
                f"not {num_ops}, {num_magnitude_bins} and {magnitude}"
            )
        self.num_ops, self.magnitude, self.num_magnitude_bins = counts
        self.interpolation, self.fill = self._interpolation(interpolation), fill
        if self.interpolation.value not in ("nearest", "nearest-exact", "bilinear", "bicubic"):
            raise ValueError(f"RandAugment: {self.interpolation.value} interpolation is only for resizing")

    def _edit(self, image: Image, edits: list[tuple[str, float]]) -> Image:
        if image.mode not in ("L", "RGB"):
            raise ValueError(f"RandAugment: expected an image of mode L or RGB, not {image.mode}")
        resample = images.PILLOW_FILTERS[self.interpolation.value]
        how = {"resample": resample, "fillcolor": images.pillow_colour(self._name, image, self.fill or 0)}
        for name, level in edits:
            image = _MOVES[name](image, level, **how) if name in _MOVES else _RETOUCHES[name](image, level)
        return image

    def __call__(self, image: Image) -> Image:
        colours.check(self._name, image)
        level = self.magnitude / (self.num_magnitude_bins - 1)
        edits = [
            (_EDITS[random_offset(len(_EDITS) - 1)], math.copysign(level, uniform(-1))) for _ in range(self.num_ops)
        ]
        if not isinstance(image, Tensor):
            return self._edit(image, edits)
        if image.dtype is not dtypes.uint8:
            raise TypeError(f"RandAugment: expected an image of bytes, not {image.dtype.name}; put it before ToTensor")
        pictures = (images.to_pillow(self._name, one, None) for one in image.cpu().reshape(-1, *image.shape[-3:]))
        edited = [images.channels_first(self._name, self._edit(picture, edits)) for picture in pictures]
        return stack(edited).view(image.shape).to(image.device) if edited else image


class RandomErasing(Transform):
    """With probability `p`, fill a random box of a tensor: with a number, one for each channel, or "random" noise."""

    def __init__(
        self,
        p: float = 0.5,
        scale: Range = (0.02, 0.33),
        ratio: Range = (0.3, 3.3),
        value: Fill | str = 0,
        inplace: bool = False,
    ) -> None:
        if isinstance(value, str) and value != "random":
            raise ValueError(f"RandomErasing: value must be numbers or 'random', not {value!r}")
        self.p = self._probability(p)
        self.scale, self.ratio = self._box_ranges(scale, ratio)
        self.value, self.inplace = value, inplace

    def __call__(self, image: Tensor) -> Tensor:
        require_tensor(self._name, image)
        height, width = images.dimensions(self._name, image)
        colour = None if isinstance(self.value, str) else image.new_tensor(self.value).view(-1, 1, 1)
        if image.ndim < 3 or (colour is not None and len(colour) not in (1, image.shape[-3])):
            raise ValueError(f"{self} does not fit an image [..., C, H, W] of shape {list(image.shape)}")
        if uniform() >= self.p:
            return image
        for columns, rows in random_sides(height * width, self.scale, self.ratio):  # this ratio is height over width
            if rows < height and columns < width:
                image = image if self.inplace else image.clone()
                box = images.crop(image, random_offset(height - rows), random_offset(width - columns), rows, columns)
                box.copy_(randn(box.shape[-3:], device=CPU) if colour is None else colour)
                break
        return image
