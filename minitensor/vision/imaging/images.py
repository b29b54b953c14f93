"""The two forms of an image, its sizes, and the arguments that many transforms share."""

import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor

Image = Any  # a Tensor, or a PIL.Image.Image where Pillow is installed
Fill = float | Sequence[float] | None


class InterpolationMode(enum.Enum):
    """How resizing works out a new pixel from the old ones around it."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


# Pillow's numbers for its filters. Its nearest neighbour is the exact kind.
PILLOW_FILTERS = {"nearest": 0, "nearest-exact": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}

Interpolation = InterpolationMode | str | int


def interpolation_mode(op: str, mode: Interpolation) -> InterpolationMode:
    """The mode itself, or the one that has this name or this number in Pillow."""
    for known in InterpolationMode:
        if mode in (known, known.value, PILLOW_FILTERS[known.value]):
            return known
    raise ValueError(f"{op}: interpolation must be an InterpolationMode, not {mode!r}")


def is_pillow(image: Image) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(image, pillow.Image)


def dimensions(op: str, image: Image) -> tuple[int, int]:
    """The height and width. Anything but an image with pixels is refused."""
    if not is_pillow(image) and not isinstance(image, Tensor):
        raise TypeError(f"{op}: expected a Pillow image or a tensor, not {type(image).__name__}")
    shape = image.shape if isinstance(image, Tensor) else (image.height, image.width)
    if len(shape) < 2 or 0 in shape[-2:]:
        raise ValueError(f"{op}: expected an image [..., H, W] with pixels, got shape {list(shape)}")
    return shape[-2], shape[-1]


def get_dimensions(img: Image) -> list[int]:
    """An image's channels, height and width."""
    sides = dimensions("get_dimensions", img)
    if isinstance(img, Tensor):
        return [img.shape[-3] if img.ndim > 2 else 1, *sides]
    return [len(img.getbands()), *sides]


def get_image_num_channels(img: Image) -> int:
    """An image's number of channels."""
    return get_dimensions(img)[0]


def get_image_size(img: Image) -> list[int]:
    """An image's width and height, in that order."""
    return get_dimensions(img)[:0:-1]


def get_size(inpt: Image) -> list[int]:
    """An image's height and width."""
    return get_dimensions(inpt)[1:]


def white(dtype: dtypes.dtype) -> int:
    """The brightest value that an image of this dtype holds."""
    return 1 if dtype.is_floating_point or dtype is dtypes.bool_ else int(dtypes.iinfo(dtype).max)


def through_floats(image: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Compute on an image's values as floats, and round the result if they were integers."""
    if image.is_floating_point():
        return compute(image).to(image.dtype)
    values = compute(image.float())
    return (values.clamp(0, 255) if image.dtype is dtypes.uint8 else values).round().to(image.dtype)


def _channel_values(op: str, image: Image, fill: Fill) -> tuple[float, ...]:
    channels, values = get_image_num_channels(image), tuple(fill) if isinstance(fill, Sequence) else (fill or 0,)
    if len(values) not in (1, channels):
        raise ValueError(f"{op}: fill {fill} does not fit an image of {channels} channels")
    return values


def tensor_colour(op: str, image: Tensor, fill: Fill) -> Tensor:
    """One value for all channels, or one for each, in a shape that broadcasts over this image."""
    values = _channel_values(op, image, fill)
    return image.new_tensor(values).view((-1, 1, 1) if len(values) > 1 else ())


def pillow_colour(op: str, image: Image, fill: Fill) -> Any:
    """One value for all channels, or one for each, in the form that Pillow takes for this image."""
    channels, values = len(image.getbands()), _channel_values(op, image, fill)
    values = (values if image.mode == "F" else tuple(map(int, values))) * (channels // len(values))
    return values[0] if channels == 1 else values
