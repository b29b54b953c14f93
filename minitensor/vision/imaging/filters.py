"""Blurring and sharpening."""

import math
from collections.abc import Sequence

from minitensor.core.tensor import Tensor
from minitensor.ops.nn.convolution import conv2d
from minitensor.ops.nn.images import Pair, pair
from minitensor.ops.tensor.creation import arange
from minitensor.vision.imaging import colours
from minitensor.vision.imaging.conversion import channels_first, to_pillow
from minitensor.vision.imaging.geometry import pad
from minitensor.vision.imaging.images import Image, dimensions, through_floats


def _filtered(image: Tensor, *kernels: Tensor) -> Tensor:
    """Each channel under each kernel [h, w] in turn, wherever that fits."""
    planes = image.reshape(-1, 1, *image.shape[-2:])
    for kernel in kernels:
        planes = conv2d(planes, kernel[None, None])
    return planes.view(*image.shape[:-2], *planes.shape[-2:])


def odd_sides(op: str, kernel_size: Pair) -> tuple[int, int]:
    sides = pair(op, "kernel_size", kernel_size)
    if not all(side % 2 for side in sides):
        raise ValueError(f"{op}: kernel_size must be odd, not {kernel_size}")
    return sides


def _bell(size: int, sigma: float, like: Tensor) -> Tensor:
    offsets = arange(-(size // 2), size // 2 + 1, dtype=like.dtype, device=like.device)
    return (-0.5 * (offsets / sigma).square()).softmax(0)


def gaussian_blur(img: Image, kernel_size: Pair, sigma: float | Sequence[float] | None = None) -> Image:
    """Blur an image, reflected at its edges. Sizes and deviations are one for both axes, or (across, down).

    `sigma` is by default `0.15 * kernel_size + 0.35`.
    """
    op = "gaussian_blur"
    dimensions(op, img)
    across, down = odd_sides(op, kernel_size)
    if sigma is None:
        sigma = 0.15 * across + 0.35, 0.15 * down + 0.35
    sigmas = tuple(sigma) if isinstance(sigma, Sequence) else (sigma,)
    if len(sigmas) not in (1, 2) or not all(0 < value < math.inf for value in sigmas):
        raise ValueError(f"{op}: sigma must be one or two positive numbers, not {sigma}")

    def blurred(values: Tensor) -> Tensor:
        padded = pad(values, (across // 2, down // 2), padding_mode="reflect")
        return _filtered(padded, _bell(across, sigmas[0], values)[None], _bell(down, sigmas[-1], values)[:, None])

    if isinstance(img, Tensor):
        return through_floats(img, blurred)
    return to_pillow(op, through_floats(channels_first(op, img), blurred), img.mode)


def _smoothed(values: Tensor) -> Tensor:
    """Pillow's SMOOTH filter, which leaves the outermost pixels alone."""
    smooth = values.clone()
    smooth[..., 1:-1, 1:-1] = _filtered(values, values.new_tensor([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13)
    return smooth


def adjust_sharpness(img: Image, sharpness_factor: float) -> Image:
    """Scale the distance from a smoothed image: 0 gives that one, 1 changes nothing, and more sharpens."""
    colours.check("adjust_sharpness", img, sharpness_factor)
    if not isinstance(img, Tensor):
        return colours.enhance("Sharpness", img, sharpness_factor)
    return img if min(img.shape[-2:]) < 3 else colours.blend(img, through_floats(img, _smoothed), sharpness_factor)
