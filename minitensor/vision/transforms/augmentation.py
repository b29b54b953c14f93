"""The transforms that change an image's pixels where they lie."""

import math
from collections.abc import Sequence

from minitensor.base.devices import CPU
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.draws import randn, randperm
from minitensor.ops.nn.images import Pair
from minitensor.vision.imaging import colours, filters, geometry
from minitensor.vision.imaging.images import Fill, Image, get_image_num_channels, tensor_colour
from minitensor.vision.transforms.base import (
    ImageTransform,
    Occasional,
    Params,
    Range,
    random_offset,
    random_sides,
    uniform,
)


class Grayscale(ImageTransform):
    """An image's luma, in one channel or three."""

    def __init__(self, num_output_channels: int = 1) -> None:
        if num_output_channels not in (1, 3):
            raise ValueError(f"Grayscale: num_output_channels must be 1 or 3, not {num_output_channels}")
        self.num_output_channels = num_output_channels

    def transform(self, inpt: Image, params: Params) -> Image:
        return colours.rgb_to_grayscale(inpt, self.num_output_channels)


class RandomGrayscale(Occasional):
    """With probability `p`, put an image's luma in all of its channels."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def transform(self, inpt: Image, params: Params) -> Image:
        return colours.rgb_to_grayscale(inpt, get_image_num_channels(inpt))


def _jitter_range(
    name: str, amount: float | Sequence[float] | None, neutral: float, least: float, most: float
) -> Range | None:
    """The factors to draw from, or None if they change nothing."""
    if amount is None:
        return None
    ends = tuple(amount) if isinstance(amount, Sequence) else (max(neutral - amount, least), neutral + amount)
    if len(ends) != 2 or not (least <= ends[0] <= ends[1] <= most and math.isfinite(ends[1])):
        raise ValueError(f"ColorJitter: {name} must give a (low, high) range within [{least}, {most}], not {amount}")
    return None if ends == (neutral, neutral) else (ends[0], ends[1])


_JITTERS = colours.adjust_brightness, colours.adjust_contrast, colours.adjust_saturation, colours.adjust_hue


class ColorJitter(ImageTransform):
    """Change brightness, contrast, saturation and hue, in a random order. Each takes a range, or its half-width."""

    def __init__(
        self,
        brightness: float | Sequence[float] | None = 0,
        contrast: float | Sequence[float] | None = 0,
        saturation: float | Sequence[float] | None = 0,
        hue: float | Sequence[float] | None = 0,
    ) -> None:
        self.brightness = _jitter_range("brightness", brightness, 1, 0, math.inf)
        self.contrast = _jitter_range("contrast", contrast, 1, 0, math.inf)
        self.saturation = _jitter_range("saturation", saturation, 1, 0, math.inf)
        self.hue = _jitter_range("hue", hue, 0, -0.5, 0.5)

    @staticmethod
    def get_params(
        brightness: Range | None, contrast: Range | None, saturation: Range | None, hue: Range | None
    ) -> tuple[Tensor, *tuple[float | None, ...]]:
        """Draw the order of the four changes, and a factor for each that has a range."""
        ranges, order = (brightness, contrast, saturation, hue), randperm(len(_JITTERS), device=CPU)
        factors = {which: uniform(*ends) for which in order.tolist() if (ends := ranges[which])}
        return order, *map(factors.get, range(len(ranges)))

    def make_params(self, flat_inputs: list[Image]) -> Params:
        order, *factors = self.get_params(self.brightness, self.contrast, self.saturation, self.hue)
        return {"order": order.tolist(), "factors": factors}

    def transform(self, inpt: Image, params: Params) -> Image:
        colours.check(self._name, inpt)
        for which in params["order"]:
            if (factor := params["factors"][which]) is not None:
                inpt = _JITTERS[which](inpt, factor)
        return inpt


class GaussianBlur(ImageTransform):
    """Blur with a deviation that is `sigma`, or is drawn from that range. `kernel_size` may be (across, down)."""

    _draws_each_axis = False

    def __init__(self, kernel_size: Pair, sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        self.kernel_size = filters.odd_sides(self._name, kernel_size)
        self.sigma = self._range("sigma", sigma if isinstance(sigma, Sequence) else (sigma, sigma), least=0)

    @staticmethod
    def get_params(sigma_min: float, sigma_max: float) -> float:
        """Draw a deviation."""
        return uniform(sigma_min, sigma_max)

    def make_params(self, flat_inputs: list[Image]) -> Params:
        return {"sigma": [self.get_params(*self.sigma) for _ in range(2 if self._draws_each_axis else 1)]}

    def transform(self, inpt: Image, params: Params) -> Image:
        return filters.gaussian_blur(inpt, self.kernel_size, params["sigma"])


class RandomAdjustSharpness(Occasional):
    """With probability `p`, blur (a factor below 1) or sharpen."""

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.sharpness_factor = sharpness_factor

    def transform(self, inpt: Image, params: Params) -> Image:
        return filters.adjust_sharpness(inpt, self.sharpness_factor)


class RandomAutocontrast(Occasional):
    """With probability `p`, stretch each channel from black to white."""

    def transform(self, inpt: Image, params: Params) -> Image:
        return colours.autocontrast(inpt)


class RandomEqualize(Occasional):
    """With probability `p`, flatten each channel's histogram."""

    def transform(self, inpt: Image, params: Params) -> Image:
        return colours.equalize(inpt)


class RandomInvert(Occasional):
    """With probability `p`, an image's negative."""

    def transform(self, inpt: Image, params: Params) -> Image:
        return colours.invert(inpt)


class RandomPosterize(Occasional):
    """With probability `p`, keep only the highest `bits` of each value's 8."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        super().__init__(p)
        self.bits = bits

    def transform(self, inpt: Image, params: Params) -> Image:
        return colours.posterize(inpt, self.bits)


class RandomSolarize(Occasional):
    """With probability `p`, invert the values that reach `threshold`."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.threshold = threshold

    def transform(self, inpt: Image, params: Params) -> Image:
        return colours.solarize(inpt, self.threshold)


class RandomErasing(Occasional):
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
        super().__init__(p)
        self.scale, self.ratio = self._box_ranges(scale, ratio)
        self.value, self.inplace = value, inplace

    def _colour(self, image: Tensor) -> Tensor | None:
        return None if isinstance(self.value, str) else tensor_colour(self._name, image, self.value)

    def _check(self, image: Tensor) -> None:
        require_tensor(self._name, image)
        self._colour(image)

    def make_params(self, flat_inputs: list[Tensor]) -> Params:
        (height, width), colour = self._common_size(flat_inputs), self._colour(flat_inputs[0])
        for columns, rows in random_sides(height * width, self.scale, self.ratio):  # this ratio is height over width
            if rows < height and columns < width:
                top, left = random_offset(height - rows), random_offset(width - columns)
                values = randn(*flat_inputs[0].shape[-3:-2], rows, columns, device=CPU) if colour is None else colour
                return {"i": top, "j": left, "h": rows, "w": columns, "v": values}
        return {}

    def transform(self, inpt: Tensor, params: Params) -> Tensor:
        return geometry.erase(inpt, **params, inplace=self.inplace) if params else inpt
