"""The transforms that pick their edits at random from a fixed set."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from minitensor.base.spec import integers
from minitensor.core.tensor import Tensor
from minitensor.vision.imaging import colours, filters, warping
from minitensor.vision.imaging.images import Fill, Image, Interpolation, InterpolationMode, dimensions, white
from minitensor.vision.transforms.base import ImageTransform, Params, random_offset, uniform
from minitensor.vision.transforms.learned import AutoAugmentPolicy, sub_policies

Edit = tuple[str, float]  # a name, and a level from -1 to 1


class _Strongest(NamedTuple):
    """What the edits do at a level of 1."""

    shear: float
    shift: Callable[[int], float]  # along a side of this length
    degrees: float
    enhancement: float
    lost_bits: int


_ENHANCEMENTS: dict[str, Callable[[Image, float], Image]] = {
    "Brightness": colours.adjust_brightness,
    "Color": colours.adjust_saturation,
    "Contrast": colours.adjust_contrast,
    "Sharpness": filters.adjust_sharpness,
}
_OF_ONE_STRENGTH = {"AutoContrast": colours.autocontrast, "Equalize": colours.equalize, "Invert": colours.invert}
_MOVES = "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"
_EDITS = *_MOVES, "Identity", *_ENHANCEMENTS, "Posterize", "Solarize", "AutoContrast", "Equalize"


def _either_way(level: float) -> float:
    return math.copysign(level, uniform(-1))


def _any_edit(level: float) -> Edit:
    return _EDITS[random_offset(len(_EDITS) - 1)], _either_way(level)


class _Policy(ImageTransform):
    _strongest = _Strongest(0.3, lambda side: side * 150 / 331, 30, 0.9, 4)

    def __init__(self, interpolation: Interpolation, fill: Fill) -> None:
        self.interpolation, self.fill = warping.warp_mode(self._name, interpolation), fill

    def _moved(self, image: Image, name: str, level: float) -> Image:
        how: dict[str, Any] = {"interpolation": self.interpolation, "fill": self.fill}
        if name == "Rotate":
            return warping.rotate(image, self._strongest.degrees * level, **how)
        amounts, axis = [0.0, 0.0], "XY".index(name[-1])
        if name.startswith("Shear"):
            amounts[axis] = math.degrees(math.atan(self._strongest.shear * level))
            return warping.affine(image, 0, (0, 0), 1, amounts, center=(0, 0), **how)
        amounts[axis] = int(self._strongest.shift(dimensions(self._name, image)[1 - axis]) * level)
        return warping.affine(image, 0, amounts, 1, 0, **how)

    def _edited(self, image: Image, name: str, level: float) -> Image:
        if name in _MOVES:
            return self._moved(image, name, level)
        if name in _ENHANCEMENTS:
            return _ENHANCEMENTS[name](image, 1 + self._strongest.enhancement * level)
        if name == "Posterize":
            return colours.posterize(image, 8 - round(self._strongest.lost_bits * abs(level)))
        if name == "Solarize":
            return colours.solarize(
                image, (white(image.dtype) if isinstance(image, Tensor) else 255) * (1 - abs(level))
            )
        return image if name == "Identity" else _OF_ONE_STRENGTH[name](image)

    def transform(self, inpt: Image, params: Params) -> Image:
        colours.check(self._name, inpt)
        if not isinstance(inpt, Tensor) and inpt.mode not in ("L", "RGB"):
            raise ValueError(f"{self._name}: expected an image of mode L or RGB, not {inpt.mode}")
        for name, level in params["edits"]:
            inpt = self._edited(inpt, name, level)
        return inpt


class RandAugment(_Policy):
    """`num_ops` of 14 edits, picked at random, all at one magnitude. For greyscale and RGB images."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = None,
    ) -> None:
        counts = integers(self._name, "num_ops and the magnitudes", (num_ops, magnitude, num_magnitude_bins))
        if min(counts) < 0 or num_magnitude_bins <= max(magnitude, 1):
            raise ValueError(
                f"RandAugment: expected num_ops >= 0, at least 2 bins and a magnitude that is one of them, "
                f"not {num_ops}, {num_magnitude_bins} and {magnitude}"
            )
        self.num_ops, self.magnitude, self.num_magnitude_bins = counts
        super().__init__(interpolation, fill)

    def make_params(self, flat_inputs: list[Image]) -> Params:
        return {"edits": [_any_edit(self.magnitude / (self.num_magnitude_bins - 1)) for _ in range(self.num_ops)]}


class TrivialAugmentWide(_Policy):
    """One of `RandAugment`'s edits, at a random magnitude from a wider range."""

    _strongest = _Strongest(0.99, lambda side: 32, 135, 0.99, 6)

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Interpolation = InterpolationMode.NEAREST, fill: Fill = None
    ) -> None:
        if num_magnitude_bins < 2:
            raise ValueError(f"TrivialAugmentWide: expected at least 2 bins, not {num_magnitude_bins}")
        self.num_magnitude_bins = num_magnitude_bins
        super().__init__(interpolation, fill)

    def make_params(self, flat_inputs: list[Image]) -> Params:
        highest = self.num_magnitude_bins - 1
        return {"edits": [_any_edit(random_offset(highest) / highest)]}


class AutoAugment(_Policy):
    """One of the 25 pairs of edits that were learned for a data set. Each edit has its own chance and magnitude."""

    def __init__(
        self,
        policy: AutoAugmentPolicy = AutoAugmentPolicy.IMAGENET,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = None,
    ) -> None:
        self.policy = AutoAugmentPolicy(policy)
        super().__init__(interpolation, fill)

    def make_params(self, flat_inputs: list[Image]) -> Params:
        pairs = sub_policies(self.policy)
        pair = pairs[random_offset(len(pairs) - 1)]
        return {"edits": [(name, _either_way(level)) for name, chance, level in pair if uniform() < chance]}
