"""The small transforms that only `v2` has."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor
from minitensor.vision.imaging import colours, conversion
from minitensor.vision.imaging.images import Image, is_pillow
from minitensor.vision.transforms import composition
from minitensor.vision.transforms.base import Params
from minitensor.vision.transforms.v2.samples import Transform


class Identity(Transform):
    """Changes nothing."""

    def transform(self, inpt: Any, params: Params) -> Any:
        return inpt


class ToPureTensor(Identity):
    """Changes nothing, as images are plain tensors already."""


class ToImage(Transform):
    """A Pillow image or an array [H, W, C] as a tensor [C, H, W] of its own values."""

    def _places(self, parts: list[Any]) -> list[int]:
        arrays = [place for place, part in enumerate(parts) if is_pillow(part) or isinstance(part, np.ndarray)]
        places = arrays or super()._places(parts)
        if len(places) > 1 or (places and any(isinstance(part, Tensor) for part in parts[: places[0]])):
            raise NotImplementedError(
                "ToImage: there are no tv_tensors to mark an image by, so later transforms take only a sample's first "
                "tensor for one. Put the image first, and convert any others one at a time"
            )
        return places

    def transform(self, inpt: Any, params: Params) -> Tensor:
        return conversion.to_image(inpt)


class ToDtype(Transform):
    """Change an image's dtype. With `scale`, white stays white: 1 for floats, and the largest value for integers."""

    def __init__(self, dtype: dtypes.dtype, scale: bool = False) -> None:
        if not isinstance(dtype, dtypes.dtype):
            raise TypeError(f"ToDtype: expected one dtype, not {dtype!r}")
        self.dtype, self.scale = dtype, scale

    def _takes(self, part: Any) -> bool:
        return isinstance(part, Tensor)

    def transform(self, inpt: Tensor, params: Params) -> Tensor:
        return conversion.to_dtype(inpt, self.dtype, self.scale)


class RGB(Transform):
    """Repeat a single channel three times."""

    def transform(self, inpt: Image, params: Params) -> Image:
        return colours.grayscale_to_rgb(inpt)


class Lambda(Transform, composition.Lambda):
    """A function of each part of a sample, or of each that has one of `types`."""

    def __init__(self, lambd: Callable[[Any], Any], *types: type) -> None:
        super().__init__(lambd)
        self.types = types or (object,)

    def _takes(self, part: Any) -> bool:
        return isinstance(part, self.types)
