"""Changes of colour, to a Pillow image or to a tensor [..., 1 or 3, H, W] of bytes or of floats in [0, 1]."""

import math

from minitensor.base import dtypes
from minitensor.base.extras import require
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.nn.pixels import BLEND, LUMA
from minitensor.ops.tensor.creation import arange
from minitensor.ops.tensor.joining import cat
from minitensor.vision.imaging.conversion import convert_image_dtype
from minitensor.vision.imaging.images import Image, dimensions, get_image_num_channels, through_floats, white

_PILLOW_MODES = ("L", "LA", "RGB", "RGBA")


def _check_channels(op: str, image: Tensor) -> None:
    if image.ndim < 3 or image.shape[-3] not in (1, 3):
        raise ValueError(f"{op}: expected an image [..., 1 or 3, H, W], got shape {list(image.shape)}")


def check(op: str, image: Image, amount: float = 0) -> None:
    """Refuse an image whose values are not plain intensities, and a negative amount of change."""
    dimensions(op, image)
    if not 0 <= amount < math.inf:
        raise ValueError(f"{op}: expected a finite amount that is not negative, got {amount}")
    if not isinstance(image, Tensor):
        if image.mode not in _PILLOW_MODES:
            raise ValueError(f"{op}: expected an image of mode {', '.join(_PILLOW_MODES)}, not {image.mode}")
        return
    _check_channels(op, image)
    if not (image.is_floating_point() or image.dtype is dtypes.uint8):
        raise TypeError(f"{op}: expected an image of bytes or floats, not {image.dtype.name}")


def rgb_to_grayscale(img: Image, num_output_channels: int = 1) -> Image:
    """An image's luma, in one channel or three."""
    op = "rgb_to_grayscale"
    dimensions(op, img)
    if num_output_channels not in (1, 3):
        raise ValueError(f"{op}: num_output_channels must be 1 or 3, not {num_output_channels}")
    if not isinstance(img, Tensor):
        if img.mode.startswith(("I", "F")):  # grey already, and Pillow would clip it to bytes
            if num_output_channels > 1:
                raise ValueError(f"{op}: an image of mode {img.mode} can have only one channel; put ToTensor first")
            return img
        return img.convert("L").convert("L" if num_output_channels == 1 else "RGB")
    _check_channels(op, img)
    if img.shape[-3] == 3:
        img = apply(LUMA, (img,))
        if num_output_channels == 1:
            return img
    return img.expand(*img.shape[:-3], num_output_channels, -1, -1).clone()


def grayscale_to_rgb(inpt: Image) -> Image:
    """Repeat a single channel three times. A tensor that has three or more stays as it is."""
    dimensions("grayscale_to_rgb", inpt)
    if not isinstance(inpt, Tensor):
        return inpt.convert("RGB")
    return inpt if get_image_num_channels(inpt) >= 3 else rgb_to_grayscale(inpt[None] if inpt.ndim == 2 else inpt, 3)


def enhance(kind: str, image: Image, factor: float) -> Image:
    return getattr(require("PIL.ImageEnhance", "changing colours"), kind)(image).enhance(factor)


def blend(image: Tensor, plain: Tensor | float, factor: float) -> Tensor:
    """`plain` at a factor of 0, the image at 1, and an exaggeration of their difference beyond that."""
    return apply(BLEND, (image, plain, float(factor)))


def adjust_brightness(img: Image, brightness_factor: float) -> Image:
    """Multiply the intensities by a factor: 0 gives black, and 1 changes nothing."""
    check("adjust_brightness", img, brightness_factor)
    if not isinstance(img, Tensor):
        return enhance("Brightness", img, brightness_factor)
    return blend(img, 0.0, brightness_factor)


def adjust_contrast(img: Image, contrast_factor: float) -> Image:
    """Scale the distance from the image's mean grey: 0 gives that grey, and 1 changes nothing."""
    check("adjust_contrast", img, contrast_factor)
    if not isinstance(img, Tensor):
        return enhance("Contrast", img, contrast_factor)
    grey = rgb_to_grayscale(img)
    mean = (grey if grey.is_floating_point() else grey.float()).mean((-2, -1), keepdim=True)
    return blend(img, mean, contrast_factor)


def adjust_saturation(img: Image, saturation_factor: float) -> Image:
    """Scale each pixel's distance from its own grey: 0 gives a grey image, and 1 changes nothing."""
    check("adjust_saturation", img, saturation_factor)
    if not isinstance(img, Tensor):
        return enhance("Color", img, saturation_factor)
    return blend(img, rgb_to_grayscale(img), saturation_factor)


def _turned(image: Tensor, turn: float) -> Tensor:
    """The hue is counted in sixths of a turn from red. A pixel's brightest and darkest values stay as they are."""
    red, green, blue = image.split(1, -3)
    brightest = image.amax(-3, keepdim=True)
    chroma = brightest - image.amin(-3, keepdim=True)
    spread = chroma.where(chroma > 0, 1)
    beyond_red = (2 + (blue - red) / spread).where(green == brightest, 4 + (red - green) / spread)
    sixths = ((green - blue) / spread).where(red == brightest, beyond_red) + 6 * turn
    places = cat([sixths + 5, sixths + 3, sixths + 1], -3) % 6
    return brightest - chroma * places.minimum(4 - places).clamp(0, 1)


def _mapped(image: Image, levels: list[int]) -> Image:
    """Look a Pillow image's colours up in a table, and keep its transparency."""
    return image.point([x for band in image.getbands() for x in (range(256) if band == "A" else levels)])


def adjust_hue(img: Image, hue_factor: float) -> Image:
    """Go round the colour wheel by a share of a whole turn, from -0.5 to 0.5."""
    check("adjust_hue", img)
    if not -0.5 <= hue_factor <= 0.5:
        raise ValueError(f"adjust_hue: hue_factor must be between -0.5 and 0.5, not {hue_factor}")
    if get_image_num_channels(img) < 3:
        return img
    if isinstance(img, Tensor):
        return through_floats(img, lambda values: _turned(values, hue_factor))
    unchanged = list(range(256))
    moved = [(value + int(255 * hue_factor)) % 256 for value in unchanged]  # it wraps as a byte does, in torchvision
    turned = img.convert("HSV").point(moved + unchanged * 2).convert("RGB")
    if img.mode == "RGBA":
        turned.putalpha(img.getchannel("A"))
    return turned


def adjust_gamma(img: Image, gamma: float, gain: float = 1) -> Image:
    """Raise the intensities, on a scale of 0 to 1, to the power `gamma`, and multiply them by `gain`."""
    check("adjust_gamma", img, gamma)
    if not isinstance(img, Tensor):
        return _mapped(img, [min(int(255.999 * gain * (level / 255) ** gamma), 255) for level in range(256)])
    values = img if img.is_floating_point() else convert_image_dtype(img)
    return convert_image_dtype((gain * values**gamma).clamp(0, 1), img.dtype)


def invert(img: Image) -> Image:
    """An image's negative."""
    check("invert", img)
    return white(img.dtype) - img if isinstance(img, Tensor) else _mapped(img, list(range(255, -1, -1)))


def solarize(img: Image, threshold: float) -> Image:
    """Invert the values that reach `threshold`."""
    check("solarize", img)
    if not isinstance(img, Tensor):
        return _mapped(img, [level if level < threshold else 255 - level for level in range(256)])
    if threshold > white(img.dtype):
        raise ValueError(f"solarize: threshold {threshold} is above white, which is {white(img.dtype)} in this image")
    return invert(img).where(img >= threshold, img)


def posterize(img: Image, bits: int) -> Image:
    """Keep only the highest `bits` of each value's 8."""
    check("posterize", img)
    if bits not in range(9):
        raise ValueError(f"posterize: bits must be 0 to 8, not {bits}")
    mask = 256 - (256 >> bits)
    if not isinstance(img, Tensor):
        return _mapped(img, [level & mask for level in range(256)])
    return (img * 2**bits).floor().clamp(0, 2**bits - 1) / 2**bits if img.is_floating_point() else img & mask


def autocontrast(img: Image) -> Image:
    """Stretch each channel so that its darkest value is black and its brightest white."""
    check("autocontrast", img)
    if not isinstance(img, Tensor):
        return require("PIL.ImageOps", "autocontrast").autocontrast(img)
    top, kind = white(img.dtype), img.dtype if img.is_floating_point() else dtypes.float32
    darkest = img.amin((-2, -1), keepdim=True).to(kind)
    span = img.amax((-2, -1), keepdim=True) - darkest
    stretched = (img - darkest.where(span > 0, 0)).mul_(top).div_(span.where(span > 0, top))
    return stretched.clamp(0, 1) if img.is_floating_point() else stretched.to(img.dtype)


def equalize(img: Image) -> Image:
    """Map each channel's 256 levels so that its histogram comes out as flat as it can."""
    check("equalize", img)
    if not isinstance(img, Tensor):
        return require("PIL.ImageOps", "equalize").equalize(img)
    pixels = convert_image_dtype(img, dtypes.uint8).flatten(-2)
    levels = pixels.int()
    counts = levels.new_zeros(*levels.shape[:-1], 256, dtype=dtypes.int64).scatter_(-1, levels, 1, reduce="add")
    darker = counts.cumsum(-1) - counts
    step = darker.gather(-1, pixels.amax(-1, keepdim=True).int()) // 255  # the pixels that each new level takes
    table = ((darker + step // 2) // step.clamp(min=1)).clamp(max=255).where(step > 0, arange(256, device=img.device))
    return convert_image_dtype(table.byte().gather(-1, levels).view(img.shape), img.dtype)
