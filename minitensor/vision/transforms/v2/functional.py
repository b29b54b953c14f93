"""The functions of `transforms.functional` and a few more. Bytes are resized as Pillow resizes them."""

from minitensor.ops.nn.images import Pair
from minitensor.vision.imaging.colours import (
    adjust_brightness,
    adjust_contrast,
    adjust_gamma,
    adjust_hue,
    adjust_saturation,
    autocontrast,
    equalize,
    grayscale_to_rgb,
    invert,
    posterize,
    rgb_to_grayscale,
    solarize,
)
from minitensor.vision.imaging.conversion import (
    convert_image_dtype,
    normalize,
    pil_to_tensor,
    to_dtype,
    to_image,
    to_pil_image,
    to_tensor,
)
from minitensor.vision.imaging.filters import adjust_sharpness, gaussian_blur
from minitensor.vision.imaging.geometry import center_crop, crop, erase, five_crop, hflip, pad, resized, ten_crop, vflip
from minitensor.vision.imaging.images import (
    Image,
    Interpolation,
    InterpolationMode,
    get_dimensions,
    get_image_num_channels,
    get_image_size,
    get_size,
)
from minitensor.vision.imaging.warping import affine, perspective, rotate

__all__ = [
    "InterpolationMode",
    "adjust_brightness",
    "adjust_contrast",
    "adjust_gamma",
    "adjust_hue",
    "adjust_saturation",
    "adjust_sharpness",
    "affine",
    "autocontrast",
    "center_crop",
    "convert_image_dtype",
    "crop",
    "equalize",
    "erase",
    "five_crop",
    "gaussian_blur",
    "get_dimensions",
    "get_image_num_channels",
    "get_image_size",
    "get_num_channels",
    "get_size",
    "grayscale_to_rgb",
    "hflip",
    "horizontal_flip",
    "invert",
    "normalize",
    "pad",
    "perspective",
    "pil_to_tensor",
    "posterize",
    "resize",
    "resized_crop",
    "rgb_to_grayscale",
    "rotate",
    "solarize",
    "ten_crop",
    "to_dtype",
    "to_dtype_image",
    "to_grayscale",
    "to_image",
    "to_pil_image",
    "to_tensor",
    "vertical_flip",
    "vflip",
]

get_num_channels = get_image_num_channels
horizontal_flip = hflip
to_dtype_image = to_dtype
to_grayscale = rgb_to_grayscale
vertical_flip = vflip


def resize(
    inpt: Image,
    size: Pair | None,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Image:
    """Resize to (height, width), or so that the shorter side is `size` and the longer at most `max_size`.

    A tensor of bytes on the CPU is rounded after each axis. Pillow images are always antialiased.
    """
    return resized(inpt, size, interpolation, max_size, antialias, keeps_bytes=True)


def resized_crop(
    inpt: Image,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Pair,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Image:
    """A box of an image, resized."""
    return resize(crop(inpt, top, left, height, width), size, interpolation, antialias=antialias)
