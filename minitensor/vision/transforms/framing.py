"""The transforms that resize, crop, pad and mirror an image."""

from collections.abc import Sequence

from minitensor.ops.nn.images import Pair, pair
from minitensor.vision.imaging import geometry
from minitensor.vision.imaging.geometry import Padding
from minitensor.vision.imaging.images import (
    Fill,
    Image,
    Interpolation,
    InterpolationMode,
    dimensions,
    interpolation_mode,
)
from minitensor.vision.transforms.base import ImageTransform, Occasional, Params, Range, random_offset, random_sides

Box = tuple[int, int, int, int]  # top, left, height and width


class _Resizing(ImageTransform):
    interpolation: InterpolationMode
    antialias: bool | None = True  # which old pickles lack
    _keeps_bytes = False

    def _resized(self, image: Image, size: Pair | None, max_size: int | None = None) -> Image:
        return geometry.resized(image, size, self.interpolation, max_size, self.antialias, self._keeps_bytes)


class Resize(_Resizing):
    """Resize to (height, width), or so that the shorter side is `size` and the longer at most `max_size`."""

    def __init__(
        self,
        size: Pair | None,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        geometry.requested_size(self._name, size, max_size)
        self.size, self.interpolation = size, interpolation_mode(self._name, interpolation)
        self.max_size, self.antialias = max_size, antialias

    def transform(self, inpt: Image, params: Params) -> Image:
        return self._resized(inpt, self.size, self.max_size)


class RandomResizedCrop(_Resizing):
    """A crop with a random share of the area, within `scale`, and a random width over height, resized to `size`."""

    def __init__(
        self,
        size: Pair,
        scale: Range = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.size = pair(self._name, "size", size)
        self.scale, self.ratio = self._box_ranges(scale, ratio)
        self.interpolation, self.antialias = interpolation_mode(self._name, interpolation), antialias

    @staticmethod
    def get_params(img: Image, scale: Sequence[float], ratio: Sequence[float]) -> Box:
        """Draw a box: its top, left, height and width."""
        height, width = dimensions("RandomResizedCrop", img)
        for rows, columns in random_sides(height * width, scale, ratio):
            if 0 < rows <= height and 0 < columns <= width:
                return random_offset(height - rows), random_offset(width - columns), rows, columns
        # None fitted, so take the largest central box whose ratio is allowed.
        rows = max(min(height, round(width / ratio[0])), 1)
        columns = max(min(width, round(height * ratio[1])), 1)
        return (height - rows) // 2, (width - columns) // 2, rows, columns

    def make_params(self, flat_inputs: list[Image]) -> Params:
        self._common_size(flat_inputs)
        return {"box": self.get_params(flat_inputs[0], self.scale, self.ratio)}

    def transform(self, inpt: Image, params: Params) -> Image:
        return self._resized(geometry.crop(inpt, *params["box"]), self.size)


class _Cropping(ImageTransform):
    def __init__(self, size: Pair) -> None:
        self.size = pair(self._name, "size", size)


class CenterCrop(_Cropping):
    """The middle of an image, padded with zeros if it is too small."""

    def transform(self, inpt: Image, params: Params) -> Image:
        return geometry.center_crop(inpt, self.size)


class FiveCrop(_Cropping):
    """A tuple of an image's four corners and its middle."""

    def transform(self, inpt: Image, params: Params) -> tuple[Image, ...]:
        return geometry.five_crop(inpt, self.size)


class TenCrop(_Cropping):
    """A tuple of the four corners and the middle, of an image and of its mirror image."""

    def __init__(self, size: Pair, vertical_flip: bool = False) -> None:
        super().__init__(size)
        self.vertical_flip = vertical_flip

    def transform(self, inpt: Image, params: Params) -> tuple[Image, ...]:
        return geometry.ten_crop(inpt, self.size, self.vertical_flip)


def _random_box(sides: Sequence[int], size: tuple[int, int]) -> Box:
    rows, columns = sides[0] - size[0], sides[1] - size[1]
    if min(rows, columns) < 0:
        raise ValueError(f"RandomCrop: cannot take {size} from {sides}")
    return random_offset(rows), random_offset(columns), *size


class RandomCrop(_Cropping):
    """A crop at a random place. `padding` is for all sides, (left and right, top and bottom), or each from the left."""

    def __init__(
        self,
        size: Pair,
        padding: Padding | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__(size)
        self.padding = geometry.padding_sides(self._name, padding or 0, padding_mode)
        self.pad_if_needed, self.fill, self.padding_mode = pad_if_needed, fill, padding_mode

    @staticmethod
    def get_params(img: Image, output_size: Pair) -> Box:
        """Draw a box of this size: its top, left, height and width."""
        return _random_box(dimensions("RandomCrop", img), pair("RandomCrop", "output_size", output_size))

    def make_params(self, flat_inputs: list[Image]) -> Params:
        (height, width), (left, top, right, bottom) = self._common_size(flat_inputs), self.padding
        height, width = top + height + bottom, left + width + right
        rows, columns = (max(self.size[0] - height, 0), max(self.size[1] - width, 0)) if self.pad_if_needed else (0, 0)
        return {"more": (columns, rows), "box": _random_box((height + 2 * rows, width + 2 * columns), self.size)}

    def transform(self, inpt: Image, params: Params) -> Image:
        for padding in self.padding, params["more"]:
            inpt = geometry.pad(inpt, padding, self.fill, self.padding_mode)
        return geometry.crop(inpt, *params["box"])


class Pad(ImageTransform):
    """Add pixels: on all sides, (left and right, top and bottom), or (left, top, right, bottom)."""

    def __init__(self, padding: Padding, fill: Fill = 0, padding_mode: str = "constant") -> None:
        geometry.padding_sides(self._name, padding, padding_mode)
        self.padding, self.fill, self.padding_mode = padding, fill, padding_mode

    def transform(self, inpt: Image, params: Params) -> Image:
        return geometry.pad(inpt, self.padding, self.fill, self.padding_mode)


class RandomHorizontalFlip(Occasional):
    """Mirror left to right, with probability `p`."""

    def transform(self, inpt: Image, params: Params) -> Image:
        return geometry.hflip(inpt)


class RandomVerticalFlip(Occasional):
    """Mirror top to bottom, with probability `p`."""

    def transform(self, inpt: Image, params: Params) -> Image:
        return geometry.vflip(inpt)
