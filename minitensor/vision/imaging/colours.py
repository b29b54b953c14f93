"""Changes of colour, to a Pillow image or to a tensor [..., 1 or 3, H, W] of bytes or of floats in [0, 1]."""

from minitensor.base import dtypes
from minitensor.base.extras import require
from minitensor.core.tensor import Tensor
from minitensor.ops.tensor.joining import cat
from minitensor.vision.imaging import images
from minitensor.vision.imaging.images import Image

_PILLOW_MODES = ("L", "LA", "RGB", "RGBA")


def check(op: str, image: Image) -> None:
    """Refuse an image whose values are not plain intensities."""
    images.dimensions(op, image)
    if not isinstance(image, Tensor):
        if image.mode not in _PILLOW_MODES:
            raise ValueError(f"{op}: expected an image of mode {', '.join(_PILLOW_MODES)}, not {image.mode}")
    elif image.ndim < 3 or image.shape[-3] not in (1, 3):
        raise ValueError(f"{op}: expected an image [..., 1 or 3, H, W], got shape {list(image.shape)}")
    elif not (image.is_floating_point() or image.dtype is dtypes.uint8):
        raise TypeError(f"{op}: expected an image of bytes or floats, not {image.dtype.name}")


def enhance(kind: str, image: Image, factor: float) -> Image:
    return getattr(require("PIL.ImageEnhance", "changing colours"), kind)(image).enhance(factor)


def _blend(image: Tensor, plain: Tensor | float, factor: float) -> Tensor:
    """`plain` at a factor of 0, the image at 1, and an exaggeration of their difference beyond that."""
    white = 1 if image.is_floating_point() else 255
    return (image * float(factor) + plain * (1.0 - factor)).clamp(0, white).to(image.dtype)


def brightness(image: Image, factor: float) -> Image:
    return _blend(image, 0.0, factor) if isinstance(image, Tensor) else enhance("Brightness", image, factor)


def contrast(image: Image, factor: float) -> Image:
    if not isinstance(image, Tensor):
        return enhance("Contrast", image, factor)
    grey = images.grayscale("contrast", image, 1)
    return _blend(image, (grey if grey.is_floating_point() else grey.float()).mean((-2, -1), keepdim=True), factor)


def saturation(image: Image, factor: float) -> Image:
    if not isinstance(image, Tensor):
        return enhance("Color", image, factor)
    return _blend(image, images.grayscale("saturation", image, 1), factor)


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


def hue(image: Image, turn: float) -> Image:
    """Go round the colour wheel by a share of a whole turn."""
    if isinstance(image, Tensor):
        if image.shape[-3] == 1:
            return image
        return _turned(image, turn) if image.is_floating_point() else _turned(image.float(), turn).round().byte()
    if image.mode in ("L", "LA"):
        return image
    unchanged = list(range(256))
    moved = [(value + round(255 * turn)) % 255 for value in unchanged]  # Pillow's whole turn is 255
    turned = image.convert("HSV").point(moved + unchanged * 2).convert("RGB")
    if image.mode == "RGBA":
        turned.putalpha(image.getchannel("A"))
    return turned
