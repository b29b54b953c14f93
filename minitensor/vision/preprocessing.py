"""How images become a model's input, as plain values that can be saved with its weights."""

from dataclasses import dataclass

from minitensor.core.tensor import Tensor
from minitensor.vision import transforms
from minitensor.vision.imaging import images

_LARGEST_SIZE = 4096
_SMALLEST_CROP = 0.1
_LONGEST_SHAPE = 16


def _trim(image: images.Image) -> images.Image:
    """Cut the ends off a long strip. The crop would drop them anyway, and resized they could fill the memory."""
    sides = images.dimensions("Preprocessing", image)
    longest = _LONGEST_SHAPE * min(sides)
    return image if max(sides) <= longest else transforms.CenterCrop([min(side, longest) for side in sides])(image)


def _float_rgb(image: Tensor) -> Tensor:
    return image.float().expand(*image.shape[:-3], 3, -1, -1)


@dataclass(frozen=True)
class Preprocessing:
    """Resize, keep a central square of `size` pixels that spans `crop` of the shorter side, and normalise.

    The defaults are the usual ones for ImageNet. A greyscale image is repeated over three channels.
    """

    size: int = 224
    crop: float = 0.875
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if not (1 <= self.size <= _LARGEST_SIZE and _SMALLEST_CROP <= self.crop <= 1):
            raise ValueError(
                f"the image size must be 1 to {_LARGEST_SIZE} and the crop {_SMALLEST_CROP} to 1, "
                f"not {self.size} and {self.crop}"
            )

    def transform(self, augment: bool = False) -> transforms.Compose:
        """A function from an image to a tensor [3, size, size]. With `augment`, it crops and mirrors at random."""
        if augment:
            crop = transforms.RandomResizedCrop(self.size, scale=(0.35, 1.0), interpolation=self.interpolation)
            frame = transforms.Compose([crop, transforms.RandomHorizontalFlip()])
        else:
            resize = transforms.Resize(int(self.size / self.crop), self.interpolation)
            frame = transforms.Compose([_trim, resize, transforms.CenterCrop(self.size)])
        return transforms.Compose([frame, transforms.ToTensor(), _float_rgb, transforms.Normalize(self.mean, self.std)])
