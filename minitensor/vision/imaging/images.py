"""What the transforms do, to a Pillow image or to a tensor [..., C, H, W] alike."""

import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.extras import require
from minitensor.core.exchange import from_numpy
from minitensor.core.tensor import Tensor
from minitensor.ops.nn.interpolation import interpolate
from minitensor.ops.tensor.creation import tensor

Image = Any  # a Tensor, or a PIL.Image.Image where Pillow is installed
Fill = float | Sequence[float]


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


def channels_first(op: str, image: Image) -> Tensor:
    """A copy of a Pillow image, or of an array [H, W] or [H, W, C], as a tensor [C, H, W]."""
    if not is_pillow(image) and not isinstance(image, np.ndarray):
        raise TypeError(f"{op}: expected a Pillow image or a NumPy array, not {type(image).__name__}")
    if is_pillow(image) and image.mode == "RGB":  # Pillow parts its channels faster than a strided copy of bytes does
        planes = bytearray().join(image.tobytes("raw", band) for band in "RGB")
        return from_numpy(np.frombuffer(planes, np.uint8).reshape(3, image.height, image.width))
    array = np.asarray(image)
    if array.ndim not in (2, 3):
        raise ValueError(f"{op}: expected an array [H, W] or [H, W, C], got shape {list(array.shape)}")
    widened = dtypes.int32 if array.dtype.name == "uint16" else None
    return tensor(np.atleast_3d(array).transpose(2, 0, 1), dtype=widened, device=CPU)


def to_pillow(op: str, image: Tensor, mode: str | None) -> Image:
    """A tensor [C, H, W] of bytes, or of one channel of int32 or float32, as a Pillow image."""
    pillow = require("PIL.Image", op)
    channels, height, width = image.shape
    modes = {
        (dtypes.uint8, 1): ("L", "P"),
        (dtypes.uint8, 2): ("LA",),
        (dtypes.uint8, 3): ("RGB", "YCbCr", "HSV"),
        (dtypes.uint8, 4): ("RGBA", "CMYK", "RGBX"),
        (dtypes.int32, 1): ("I",),
        (dtypes.float32, 1): ("F",),
    }.get((image.dtype, channels), ())
    if not modes or mode not in (None, *modes):
        raise ValueError(f"{op}: {channels} channels of {image.dtype.name} make no image of mode {mode or 'any kind'}")
    return pillow.frombytes(mode or modes[0], (width, height), image.detach().permute(1, 2, 0).numpy().tobytes())


def crop(image: Image, top: int, left: int, height: int, width: int) -> Image:
    if isinstance(image, Tensor):
        return image[..., top : top + height, left : left + width]
    return image.crop((left, top, left + width, top + height))


def flip(image: Image, dim: int) -> Image:
    """Mirror left to right (`dim` -1) or top to bottom (-2)."""
    if isinstance(image, Tensor):
        return image.flip(dim)
    flips = require("PIL.Image", "flipping").Transpose
    return image.transpose(flips.FLIP_LEFT_RIGHT if dim == -1 else flips.FLIP_TOP_BOTTOM)


def _mirrored(place: int, period: int, turn: int) -> int:
    return min(place % period, turn - place % period)


# Where, in a row of `size` pixels, a place beyond its ends takes its value from.
BORDERS: dict[str, Callable[[int, int], int]] = {
    "edge": lambda place, size: min(max(place, 0), size - 1),
    "reflect": lambda place, size: _mirrored(place, max(2 * size - 2, 1), 2 * size - 2),
    "symmetric": lambda place, size: _mirrored(place, 2 * size, 2 * size - 1),
}


def _pad_tensor(image: Tensor, sides: Sequence[int], fill: Fill, mode: str) -> Tensor:
    left, top, right, bottom = sides
    *leading, height, width = image.shape
    if mode == "constant":
        padded = image.new_empty(*leading, top + height + bottom, left + width + right)
        padded.copy_(image.new_tensor(fill).view(-1, 1, 1) if isinstance(fill, Sequence) else image.new_tensor(fill))
        crop(padded, top, left, height, width).copy_(image)
        return padded
    for dim, before, size, after in ((-2, top, height, bottom), (-1, left, width, right)):
        sources = [BORDERS[mode](place, size) for place in range(-before, size + after)]
        image = image.index_select(dim, tensor(sources, device=image.device))
    return image


def pillow_colour(op: str, image: Image, fill: Fill) -> Any:
    """One value for all channels, or one for each, in the form that Pillow takes for this image."""
    channels, values = len(image.getbands()), tuple(fill) if isinstance(fill, Sequence) else (fill,)
    if len(values) not in (1, channels):
        raise ValueError(f"{op}: fill {fill} does not fit an image of mode {image.mode}")
    values = (values if image.mode == "F" else tuple(map(int, values))) * (channels // len(values))
    return values[0] if channels == 1 else values


def pad(op: str, image: Image, sides: Sequence[int], fill: Fill = 0, mode: str = "constant") -> Image:
    """Add pixels on the left, top, right and bottom."""
    if not any(sides):
        return image
    if isinstance(image, Tensor):
        return _pad_tensor(image, sides, fill, mode)
    if mode == "constant":
        return require("PIL.ImageOps", op).expand(image, tuple(sides), pillow_colour(op, image, fill))
    if image.mode == "1":  # whose pixels are packed into bits
        return pad(op, image.convert("L"), sides, fill, mode).convert("1")
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)
    planes = _pad_tensor(channels_first(op, pixels), sides, fill, mode)
    size, data = (planes.shape[2], planes.shape[1]), planes.permute(1, 2, 0).numpy().tobytes()
    padded = require("PIL.Image", op).frombytes(image.mode, size, data)
    if image.mode in ("P", "PA"):
        padded.putpalette(image.getpalette())
    return padded


def _resize_tensor(op: str, image: Tensor, height: int, width: int, mode: InterpolationMode) -> Tensor:
    if mode in (InterpolationMode.NEAREST, InterpolationMode.NEAREST_EXACT):
        halves = int(mode is InterpolationMode.NEAREST_EXACT)
        for dim, new in ((-2, height), (-1, width)):
            sources = [(2 * place + halves) * image.shape[dim] // (2 * new) for place in range(new)]
            image = image.index_select(dim, tensor(sources, device=image.device))
        return image
    if mode not in (InterpolationMode.BILINEAR, InterpolationMode.BICUBIC):
        raise ValueError(f"{op}: {mode.value} interpolation is for Pillow images, not tensors")
    values = image if image.is_floating_point() else image.float()
    planes = values.reshape(-1, 1, *image.shape[-2:])
    values = interpolate(planes, (height, width), mode=mode.value, antialias=True).view(
        *image.shape[:-2], height, width
    )
    if image.is_floating_point():
        return values
    return (values.clamp(0, 255) if image.dtype is dtypes.uint8 else values).round().to(image.dtype)


def resize(op: str, image: Image, height: int, width: int, mode: InterpolationMode) -> Image:
    if dimensions(op, image) == (height, width):
        return image
    if isinstance(image, Tensor):
        return _resize_tensor(op, image, height, width, mode)
    return image.resize((width, height), PILLOW_FILTERS[mode.value])


def grayscale(op: str, image: Image, channels: int) -> Image:
    dimensions(op, image)
    if not isinstance(image, Tensor):
        if image.mode.startswith(("I", "F")):  # grey already, and Pillow would clip it to bytes
            if channels > 1:
                raise ValueError(f"{op}: an image of mode {image.mode} can have only one channel; put ToTensor first")
            return image
        return image.convert("L").convert("L" if channels == 1 else "RGB")
    if image.ndim < 3 or image.shape[-3] not in (1, 3):
        raise ValueError(f"{op}: expected an image [..., 1 or 3, H, W], got shape {list(image.shape)}")
    if image.shape[-3] == 3:
        red, green, blue = image.unbind(-3)
        image = (0.2989 * red + 0.587 * green + 0.114 * blue).to(image.dtype).unsqueeze(-3)
    return image.expand(*image.shape[:-3], channels, -1, -1).clone()
