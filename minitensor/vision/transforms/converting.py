"""The transforms that change an image's form, its dtype or the scale of its values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor
from minitensor.vision.imaging import conversion
from minitensor.vision.imaging.images import Image, is_pillow
from minitensor.vision.transforms.base import ImageTransform, Params


class PILToTensor(ImageTransform):
    """A Pillow image as a tensor [C, H, W] of its own values."""

    def _takes(self, part: Any) -> bool:
        return is_pillow(part)

    def transform(self, inpt: Image, params: Params) -> Tensor:
        return conversion.pil_to_tensor(inpt)


class ToTensor(ImageTransform):
    """A Pillow image, an array [H, W, C] or a tensor [C, H, W] as a tensor [C, H, W]. Bytes become floats in [0, 1]."""

    def _takes(self, part: Any) -> bool:
        return is_pillow(part) or isinstance(part, np.ndarray)

    def transform(self, inpt: Any, params: Params) -> Tensor:
        return conversion.to_tensor(inpt)


class ToPILImage(ImageTransform):
    """A tensor [C, H, W] or an array [H, W, C] as a Pillow image. Floats in [0, 1] become bytes, but for mode "F"."""

    def __init__(self, mode: str | None = None) -> None:
        self.mode = mode

    def _takes(self, part: Any) -> bool:
        return isinstance(part, Tensor | np.ndarray)

    def transform(self, inpt: Any, params: Params) -> Image:
        return conversion.to_pil_image(inpt, self.mode)


class ConvertImageDtype(ImageTransform):
    """Change a tensor's dtype and scale its values: white is 1 for floats, and the largest value for integers."""

    def __init__(self, dtype: dtypes.dtype = dtypes.float32) -> None:
        self.dtype = dtype

    def _takes(self, part: Any) -> bool:
        return isinstance(part, Tensor)

    def transform(self, inpt: Tensor, params: Params) -> Tensor:
        return conversion.convert_image_dtype(inpt, self.dtype)


class Normalize(ImageTransform):
    """Subtract each channel's mean, and divide by its standard deviation."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False) -> None:
        self.mean, self.std, self.inplace = mean, std, inplace

    def transform(self, inpt: Tensor, params: Params) -> Tensor:
        return conversion.normalize(inpt, self.mean, self.std, self.inplace)
