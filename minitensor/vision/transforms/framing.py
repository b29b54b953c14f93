"""The transforms that convert, resize, crop and mirror an image."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.spec import integers
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.nn.images import Pair, pair
from minitensor.vision.imaging import images
from minitensor.vision.imaging.images import Fill, Image, InterpolationMode
from minitensor.vision.transforms.base import Range, Transform, random_offset, random_sides, uniform


class Compose(Transform):
    """Several transforms, one after another."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, image: Any) -> Any:
        for transform in self.transforms:
            image = transform(image)
        return image


class Lambda(Transform):
    """A function as a transform."""

    def __init__(self, lambd: Callable[[Any], Any]) -> None:
        if not callable(lambd):
            raise TypeError(f"Lambda: expected a function, not {type(lambd).__name__}")
        self.lambd = lambd

    def __call__(self, image: Any) -> Any:
        return self.lambd(image)


class PILToTensor(Transform):
    """A Pillow image as a tensor [C, H, W] of its own values."""

    def __call__(self, image: Image) -> Tensor:
        return images.channels_first(self._name, image)


class ToTensor(Transform):
    """A Pillow image, an array [H, W, C] or a tensor [C, H, W] as a tensor [C, H, W]. Bytes become floats in [0, 1]."""

    def __call__(self, image: Any) -> Tensor:
        if images.is_pillow(image) and image.mode == "1":
            image = image.convert("L")
        values = image if isinstance(image, Tensor) else images.channels_first(self._name, image)
        return values / 255 if values.dtype is dtypes.uint8 else values


class ToPILImage(Transform):
    """A tensor [C, H, W] or an array [H, W, C] as a Pillow image. Floats in [0, 1] become bytes, but for mode "F"."""

    def __init__(self, mode: str | None = None) -> None:
        self.mode = mode

    def __call__(self, image: Any) -> Image:
        values = image if isinstance(image, Tensor) else images.channels_first(self._name, image)
        if values.ndim not in (2, 3):
            raise ValueError(f"ToPILImage: expected an image [C, H, W] or [H, W], got shape {list(values.shape)}")
        if values.is_floating_point():
            values = values.float() if self.mode == "F" else (values * 255).clamp(0, 255).byte()
        return images.to_pillow(self._name, values if values.ndim == 3 else values.unsqueeze(0), self.mode)


class Normalize(Transform):
    """Subtract each channel's mean, and divide by its standard deviation."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False) -> None:
        self.mean, self.std, self.inplace = mean, std, inplace

    def __call__(self, image: Tensor) -> Tensor:
        if not require_tensor(self._name, image).dtype.is_floating_point:
            raise TypeError(f"Normalize: expected a floating-point image, not {image.dtype.name}; use ToTensor first")
        mean, std = (image.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        if image.ndim < 3 or not {len(mean), len(std)} <= {1, image.shape[-3]}:
            raise ValueError(f"{self} does not fit an image [..., C, H, W] of shape {list(image.shape)}")
        if 0 in std.view(-1).tolist():
            raise ValueError(f"{self} would divide by zero")
        return image.sub_(mean).div_(std) if self.inplace else (image - mean).div_(std)


class Grayscale(Transform):
    """An image's luma, in one channel or three."""

    def __init__(self, num_output_channels: int = 1) -> None:
        if num_output_channels not in (1, 3):
            raise ValueError(f"Grayscale: num_output_channels must be 1 or 3, not {num_output_channels}")
        self.num_output_channels = num_output_channels

    def __call__(self, image: Image) -> Image:
        return images.grayscale(self._name, image, self.num_output_channels)


class Resize(Transform):
    """Resize to (height, width), or so that the shorter side is `size` and the longer at most `max_size`."""

    def __init__(
        self,
        size: Pair,
        interpolation: InterpolationMode | str | int = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        self.size = pair(self._name, "size", size)[: len(integers(self._name, "size", size))]
        if max_size is not None and (len(self.size) == 2 or max_size <= self.size[0]):
            raise ValueError(f"Resize: max_size {max_size} needs a single, smaller size, not {size}")
        self.interpolation, self.max_size = self._interpolation(interpolation, antialias), max_size

    def _new_dimensions(self, height: int, width: int) -> tuple[int, ...]:
        if len(self.size) == 2:
            return self.size
        short, long = self.size[0], self.size[0] * max(height, width) // min(height, width)
        if self.max_size is not None and long > self.max_size:
            short, long = max(self.max_size * short // long, 1), self.max_size
        return (short, long) if height < width else (long, short)

    def __call__(self, image: Image) -> Image:
        height, width = self._new_dimensions(*images.dimensions(self._name, image))
        return images.resize(self._name, image, height, width, self.interpolation)


class CenterCrop(Transform):
    """The middle of an image, padded with zeros if it is too small."""

    def __init__(self, size: Pair) -> None:
        self.size = pair(self._name, "size", size)

    def __call__(self, image: Image) -> Image:
        height, width = images.dimensions(self._name, image)
        rows, columns = max(self.size[0] - height, 0), max(self.size[1] - width, 0)
        image = images.pad(self._name, image, (columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2))
        top, left = round((height + rows - self.size[0]) / 2), round((width + columns - self.size[1]) / 2)
        return images.crop(image, top, left, *self.size)


class RandomCrop(Transform):
    """A crop at a random place. `padding` is for all sides, (left and right, top and bottom), or each from the left."""

    def __init__(
        self,
        size: Pair,
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        sides = integers(self._name, "padding", padding or 0)
        if len(sides) not in (1, 2, 4) or min(sides) < 0:
            raise ValueError(f"RandomCrop: padding must be 1, 2 or 4 integers, none negative, not {padding}")
        if padding_mode not in (modes := ("constant", *images.BORDERS)):
            raise ValueError(f"RandomCrop: padding_mode must be one of {', '.join(modes)}, not {padding_mode!r}")
        self.size, self.padding = pair(self._name, "size", size), sides * (4 // len(sides))
        self.pad_if_needed, self.fill, self.padding_mode = pad_if_needed, fill, padding_mode

    def _pad(self, image: Image, sides: Sequence[int]) -> Image:
        images.dimensions(self._name, image)
        return images.pad(self._name, image, sides, self.fill, self.padding_mode)

    def _room(self, image: Image) -> tuple[int, int]:
        height, width = images.dimensions(self._name, image)
        return height - self.size[0], width - self.size[1]

    def __call__(self, image: Image) -> Image:
        image = self._pad(image, self.padding)
        rows, columns = self._room(image)
        if self.pad_if_needed:
            image = self._pad(image, (max(-columns, 0), max(-rows, 0)) * 2)
            rows, columns = self._room(image)
        if min(rows, columns) < 0:
            raise ValueError(f"RandomCrop: cannot take {self.size} from {images.dimensions(self._name, image)}")
        return images.crop(image, random_offset(rows), random_offset(columns), *self.size)


class RandomResizedCrop(Transform):
    """A crop with a random share of the area, within `scale`, and a random width over height, resized to `size`."""

    def __init__(
        self,
        size: Pair,
        scale: Range = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        interpolation: InterpolationMode | str | int = InterpolationMode.BILINEAR,
        antialias: bool = True,
    ) -> None:
        self.size = pair(self._name, "size", size)
        self.scale, self.ratio = self._box_ranges(scale, ratio)
        self.interpolation = self._interpolation(interpolation, antialias)

    def _box(self, height: int, width: int) -> tuple[int, int, int, int]:
        for rows, columns in random_sides(height * width, self.scale, self.ratio):
            if 0 < rows <= height and 0 < columns <= width:
                return random_offset(height - rows), random_offset(width - columns), rows, columns
        # None fitted, so take the largest central box whose ratio is allowed.
        rows = max(min(height, round(width / self.ratio[0])), 1)
        columns = max(min(width, round(height * self.ratio[1])), 1)
        return (height - rows) // 2, (width - columns) // 2, rows, columns

    def __call__(self, image: Image) -> Image:
        image = images.crop(image, *self._box(*images.dimensions(self._name, image)))
        return images.resize(self._name, image, *self.size, self.interpolation)


class _RandomFlip(Transform):
    _dim: int

    def __init__(self, p: float = 0.5) -> None:
        self.p = self._probability(p)

    def __call__(self, image: Image) -> Image:
        images.dimensions(self._name, image)
        return images.flip(image, self._dim) if uniform() < self.p else image


class RandomHorizontalFlip(_RandomFlip):
    """Mirror left to right, with probability `p`."""

    _dim = -1


class RandomVerticalFlip(_RandomFlip):
    """Mirror top to bottom, with probability `p`."""

    _dim = -2
