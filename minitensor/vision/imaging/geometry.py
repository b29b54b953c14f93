"""Changes of an image's frame along its axes: crops, padding, flips and resizing."""

from collections.abc import Callable, Sequence

import numpy as np

from minitensor.base import dtypes
from minitensor.base.extras import require
from minitensor.base.spec import integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.nn.images import Pair, pair
from minitensor.ops.nn.interpolation import RESAMPLE, resampling_attrs
from minitensor.ops.nn.padding import PAD
from minitensor.ops.tensor.creation import tensor
from minitensor.vision.imaging.conversion import channels_first
from minitensor.vision.imaging.images import (
    PILLOW_FILTERS,
    Fill,
    Image,
    Interpolation,
    InterpolationMode,
    dimensions,
    interpolation_mode,
    pillow_colour,
    tensor_colour,
    through_floats,
)

Padding = int | Sequence[int]


def _flip(op: str, image: Image, dim: int, pillow_name: str) -> Image:
    dimensions(op, image)
    if isinstance(image, Tensor):
        return image.flip(dim)
    return image.transpose(require("PIL.Image", op).Transpose[pillow_name])


def hflip(img: Image) -> Image:
    """Mirror left to right."""
    return _flip("hflip", img, -1, "FLIP_LEFT_RIGHT")


def vflip(img: Image) -> Image:
    """Mirror top to bottom."""
    return _flip("vflip", img, -2, "FLIP_TOP_BOTTOM")


def crop(img: Image, top: int, left: int, height: int, width: int) -> Image:
    """A box of an image, with zeros where it reaches past the edges. A box within a tensor is a view."""
    rows, columns = dimensions("crop", img)
    if not isinstance(img, Tensor):
        return img.crop((left, top, left + width, top + height))
    top, left, height, width = integers("crop", "the box", (top, left, height, width))
    if min(height, width) < 0:
        raise ValueError(f"crop: a box cannot have the size {height} x {width}")
    inside = img[..., max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if top >= 0 and left >= 0 and top + height <= rows and left + width <= columns:
        return inside
    return _laid_on(inside, min(max(-top, 0), height), min(max(-left, 0), width), height, width, 0)


def _laid_on(image: Tensor, top: int, left: int, height: int, width: int, fill: Fill) -> Tensor:
    if not fill:
        margins = left, width - left - image.shape[-1], top, height - top - image.shape[-2]
        return apply(PAD, (image, 0), (margins, "constant"))
    ground = image.new_empty(*image.shape[:-2], height, width)
    ground.copy_(tensor_colour("pad", image, fill))
    ground[..., top : top + image.shape[-2], left : left + image.shape[-1]].copy_(image)
    return ground


def center_crop(img: Image, output_size: Pair) -> Image:
    """The middle of an image, padded with zeros if it is too small."""
    size = pair("center_crop", "output_size", output_size)
    spares = (old - new for old, new in zip(dimensions("center_crop", img), size, strict=True))
    top, left = (round(spare / 2) if spare >= 0 else -(-spare // 2) for spare in spares)
    return crop(img, top, left, *size)


def five_crop(img: Image, size: Pair) -> tuple[Image, ...]:
    """The top left, top right, bottom left and bottom right corners of an image, and its middle."""
    (height, width), (rows, columns) = pair("five_crop", "size", size), dimensions("five_crop", img)
    if height > rows or width > columns:
        raise ValueError(f"five_crop: cannot take {height, width} from {rows, columns}")
    corners = (crop(img, top, left, height, width) for top in (0, rows - height) for left in (0, columns - width))
    return *corners, center_crop(img, size)


def ten_crop(img: Image, size: Pair, vertical_flip: bool = False) -> tuple[Image, ...]:
    """The `five_crop` of an image, and then that of its mirror image."""
    return five_crop(img, size) + five_crop(vflip(img) if vertical_flip else hflip(img), size)


def _mirrored(place: int, period: int, turn: int) -> int:
    return min(place % period, turn - place % period)


# Where, in a row of `size` pixels, a place beyond its ends takes its value from, however often it is mirrored.
_MIRRORS: dict[str, Callable[[int, int], int]] = {
    "reflect": lambda place, size: _mirrored(place, max(2 * size - 2, 1), 2 * size - 2),
    "symmetric": lambda place, size: _mirrored(place, 2 * size, 2 * size - 1),
}


def padding_sides(op: str, padding: Padding, mode: str) -> tuple[int, ...]:
    """The pixels to add on the left, top, right and bottom."""
    sides = integers(op, "padding", padding)
    if len(sides) not in (1, 2, 4):
        raise ValueError(f"{op}: padding must be 1, 2 or 4 integers, not {padding}")
    if mode not in (modes := ("constant", "edge", *_MIRRORS)):
        raise ValueError(f"{op}: padding_mode must be one of {', '.join(modes)}, not {mode!r}")
    return sides * (4 // len(sides))


def _extended(image: Tensor, sides: Sequence[int], mode: str) -> Tensor:
    left, top, right, bottom = sides
    if mode == "edge" or (max(left, right) < image.shape[-1] and max(top, bottom) < image.shape[-2]):
        return apply(PAD, (image, 0), ((left, right, top, bottom), "replicate" if mode == "edge" else mode))
    for dim, before, after in ((-2, top, bottom), (-1, left, right)):
        if before or after:
            size = image.shape[dim]
            sources = [_MIRRORS[mode](place, size) for place in range(-before, size + after)]
            image = image.index_select(dim, tensor(sources, device=image.device))
    return image


def _extended_pillow(image: Image, sides: Sequence[int], mode: str) -> Image:
    if image.mode == "1":  # whose pixels are packed into bits
        return _extended_pillow(image.convert("L"), sides, mode).convert("1")
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)
    planes = _extended(channels_first("pad", pixels), sides, mode)
    size, data = (planes.shape[2], planes.shape[1]), planes.permute(1, 2, 0).numpy().tobytes()
    padded = require("PIL.Image", "pad").frombytes(image.mode, size, data)
    if image.mode in ("P", "PA"):
        padded.putpalette(image.getpalette())
    return padded


def pad(img: Image, padding: Padding, fill: Fill = 0, padding_mode: str = "constant") -> Image:
    """Add pixels around an image, or cut them off where `padding` is negative.

    `padding` is for all sides, (left and right, top and bottom), or (left, top, right, bottom). `padding_mode` is
    "constant", "edge", "reflect" or "symmetric".
    """
    height, width = dimensions("pad", img)
    left, top, right, bottom = sides = padding_sides("pad", padding, padding_mode)
    if min(sides) < 0:
        left, top, right, bottom = (max(-side, 0) for side in sides)
        if top + bottom >= height or left + right >= width:
            raise ValueError(f"pad: padding {padding} leaves nothing of an image of {height} x {width}")
        kept = crop(img, top, left, height - top - bottom, width - left - right)
        return pad(kept, [max(side, 0) for side in sides], fill, padding_mode)
    if not any(sides):
        return img
    if padding_mode != "constant":
        return (_extended if isinstance(img, Tensor) else _extended_pillow)(img, sides, padding_mode)
    if isinstance(img, Tensor):
        return _laid_on(img, top, left, top + height + bottom, left + width + right, fill)
    return require("PIL.ImageOps", "pad").expand(img, sides, pillow_colour("pad", img, fill))


def requested_size(op: str, size: Pair | None, max_size: int | None) -> tuple[int, ...]:
    """Both sides, the shorter one, or none if only the longer one is given."""
    if size is None and max_size is not None and max_size > 0:
        return ()
    sides = pair(op, "size", size or 0)[: len(integers(op, "size", size))]
    if max_size is not None and (len(sides) == 2 or max_size <= sides[0]):
        raise ValueError(f"{op}: max_size {max_size} needs a single, smaller size, not {size}")
    return sides


def _new_dimensions(image: Image, size: Pair | None, max_size: int | None) -> tuple[int, ...]:
    (height, width), sides = dimensions("resize", image), requested_size("resize", size or None, max_size)
    if len(sides) == 2:
        return sides
    short, long = sorted((height, width))
    if sides:
        short, long = sides[0], sides[0] * long // short
    if max_size is not None and (long > max_size or not sides):
        short, long = max(max_size * short // long, 1), max_size
    return (short, long) if height < width else (long, short)


def _resize_tensor(image: Tensor, size: Sequence[int], mode: str, antialias: bool, keeps_bytes: bool) -> Tensor:
    if mode in ("box", "hamming"):
        raise ValueError(f"resize: {mode} interpolation is for Pillow images, not tensors")
    blends = not mode.startswith("nearest")

    def resample(values: Tensor) -> Tensor:
        in_fixed_point = keeps_bytes and blends and image.dtype is dtypes.uint8 and image.device.type == "cpu"
        shape = 1, 1, *image.shape[-2:]
        attrs = resampling_attrs(shape, size, None, mode, None, None, antialias and blends, in_fixed_point)
        return apply(RESAMPLE, (values,), attrs)

    return through_floats(image, resample) if blends and image.dtype is not dtypes.uint8 else resample(image)


def resized(
    image: Image,
    size: Pair | None,
    interpolation: Interpolation,
    max_size: int | None,
    antialias: bool | None,
    keeps_bytes: bool,
) -> Image:
    """With `keeps_bytes`, bytes on the CPU are rounded after each axis, as Pillow's are, and not just at the end."""
    mode, sides = interpolation_mode("resize", interpolation).value, _new_dimensions(image, size, max_size)
    if dimensions("resize", image) == sides:
        return image
    if isinstance(image, Tensor):
        return _resize_tensor(image, sides, mode, bool(antialias), keeps_bytes)
    return image.resize(sides[::-1], PILLOW_FILTERS[mode])


def resize(
    img: Image,
    size: Pair | None,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Image:
    """Resize to (height, width), or so that the shorter side is `size` and the longer at most `max_size`.

    Pillow images are always antialiased.
    """
    return resized(img, size, interpolation, max_size, antialias, keeps_bytes=False)


def resized_crop(
    img: Image,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Pair,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Image:
    """A box of an image, resized."""
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


def erase(img: Tensor, i: int, j: int, h: int, w: int, v: Tensor | float, inplace: bool = False) -> Tensor:
    """Fill with `v` the box of height `h` and width `w` that starts at row `i` and column `j` of a tensor."""
    require_tensor("erase", img)
    dimensions("erase", img)
    img = img if inplace else img.clone()
    img[..., i : i + h, j : j + w] = v.to(img.device, img.dtype) if isinstance(v, Tensor) else v
    return img
