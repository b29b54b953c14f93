"""The transforms as functions that draw nothing at random, for Pillow images and for tensors [..., C, H, W]."""

from minitensor.vision.imaging.colours import (
    adjust_brightness,
    adjust_contrast,
    adjust_gamma,
    adjust_hue,
    adjust_saturation,
    autocontrast,
    equalize,
    invert,
    posterize,
    rgb_to_grayscale,
    solarize,
)
from minitensor.vision.imaging.conversion import convert_image_dtype, normalize, pil_to_tensor, to_pil_image, to_tensor
from minitensor.vision.imaging.filters import adjust_sharpness, gaussian_blur
from minitensor.vision.imaging.geometry import (
    center_crop,
    crop,
    erase,
    five_crop,
    hflip,
    pad,
    resize,
    resized_crop,
    ten_crop,
    vflip,
)
from minitensor.vision.imaging.images import InterpolationMode, get_dimensions, get_image_num_channels, get_image_size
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
    "hflip",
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
    "to_grayscale",
    "to_pil_image",
    "to_tensor",
    "vflip",
]

to_grayscale = rgb_to_grayscale
