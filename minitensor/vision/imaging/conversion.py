"""Between Pillow images, arrays and tensors, and between ranges of values."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.extras import require
from minitensor.core.apply import apply
from minitensor.core.exchange import from_numpy
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.nn.pixels import STANDARDIZE, STANDARDIZE_
from minitensor.ops.tensor.creation import empty, tensor
from minitensor.vision.imaging.images import Image, is_pillow, white

_BELOW_ONE = 1 - 1e-3


def channels_first(op: str, image: Image) -> Tensor:
    """A copy of a Pillow image, or of an array [H, W] or [H, W, C], as a tensor [C, H, W]."""
    if not is_pillow(image) and not isinstance(image, np.ndarray):
        raise TypeError(f"{op}: expected a Pillow image or a NumPy array, not {type(image).__name__}")
    if is_pillow(image) and image.mode == "RGB":
        # A channel at a time, since the C library gives larger blocks back to the system, and pays to get them again.
        planes = empty(3, image.height, image.width, dtype=dtypes.uint8, device=CPU)
        for plane, band in zip(planes, "RGB", strict=True):
            plane.copy_(from_numpy(np.frombuffer(image.tobytes("raw", band), np.uint8).reshape(plane.shape)))
        return planes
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


def pil_to_tensor(pic: Image) -> Tensor:
    """A Pillow image as a tensor [C, H, W] of its own values."""
    return channels_first("pil_to_tensor", pic)


def to_image(inpt: Any) -> Tensor:
    """A Pillow image, an array [H, W, C] or a tensor as a tensor [..., C, H, W] of its own values."""
    if not isinstance(inpt, Tensor):
        return channels_first("to_image", inpt)
    if inpt.ndim < 2:
        raise ValueError(f"to_image: expected an image [..., H, W], got shape {list(inpt.shape)}")
    return inpt.unsqueeze(0) if inpt.ndim == 2 else inpt


def to_tensor(pic: Any) -> Tensor:
    """A Pillow image, an array [H, W, C] or a tensor [C, H, W] as a tensor [C, H, W]. Bytes become floats in [0, 1]."""
    if is_pillow(pic) and pic.mode == "1":
        pic = pic.convert("L")
    values = pic if isinstance(pic, Tensor) else channels_first("to_tensor", pic)
    return values / 255 if values.dtype is dtypes.uint8 else values


def to_pil_image(pic: Any, mode: str | None = None) -> Image:
    """A tensor [C, H, W] or an array [H, W, C] as a Pillow image. Floats in [0, 1] become bytes, but for mode "F"."""
    values = pic.cpu() if isinstance(pic, Tensor) else channels_first("to_pil_image", pic)
    if values.ndim not in (2, 3):
        raise ValueError(f"to_pil_image: expected an image [C, H, W] or [H, W], got shape {list(values.shape)}")
    if values.is_floating_point():
        values = values.float() if mode == "F" else (values * 255).clamp(0, 255).byte()
    return to_pillow("to_pil_image", values if values.ndim == 3 else values.unsqueeze(0), mode)


def convert_image_dtype(image: Tensor, dtype: dtypes.dtype = dtypes.float32) -> Tensor:
    """Change an image's dtype and scale its values: white is 1 for floats, and the largest value for integers."""
    source = require_tensor("convert_image_dtype", image).dtype
    if source is dtype or (source.is_floating_point and dtype.is_floating_point):
        return image.to(dtype)
    if dtype.is_floating_point:
        return (image if dtype is dtypes.default else image.to(dtype)) / white(source)
    if source.is_floating_point:
        if white(dtype) * dtypes.finfo(image.dtype if source.itemsize > 2 else dtypes.float32).eps > 1:
            raise RuntimeError(f"convert_image_dtype: {source.name} is too coarse to scale to {dtype.name}")
        # Each level takes an equal share of [0, 1].
        return ((image if source.itemsize > 2 else image.float()) * (white(dtype) + _BELOW_ONE)).to(dtype)
    old, new = white(source) + 1, white(dtype) + 1
    return (image // (old // new)).to(dtype) if old > new else image.to(dtype) * (new // old)


def to_dtype(inpt: Tensor, dtype: dtypes.dtype = dtypes.float32, scale: bool = False) -> Tensor:
    """Change an image's dtype. With `scale`, its values change as in `convert_image_dtype`."""
    require_tensor("to_dtype", inpt)
    return convert_image_dtype(inpt, dtype) if scale else inpt.to(dtype)


def normalize(
    tensor: Tensor, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False
) -> Tensor:
    """Subtract each channel's mean, and divide by its standard deviation."""
    if not require_tensor("normalize", image := tensor).dtype.is_floating_point:
        raise TypeError(f"normalize: expected a floating-point image, not {image.dtype.name}; use ToTensor first")
    means, stds = (image.new_tensor(values, device=CPU).view(-1, 1, 1) for values in (mean, std))
    if image.ndim < 3 or not {len(means), len(stds)} <= {1, image.shape[-3]}:
        raise ValueError(
            f"normalize: mean {mean} and std {std} do not fit an image [..., C, H, W] of shape {list(image.shape)}"
        )
    given = stds.view(-1).tolist() if isinstance(std, Tensor) else std  # which a Graph can read, if they are numbers
    if 0 in (given if isinstance(given, Iterable) else [given]):
        raise ValueError(f"normalize: std {std} would divide by zero")
    means, stds = means.to(image.device), stds.to(image.device)
    return apply(STANDARDIZE_ if inplace else STANDARDIZE, (image, means, stds))
