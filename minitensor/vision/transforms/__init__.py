"""Image transforms with torchvision's names and meanings, for Pillow images and for tensors [..., C, H, W].

The random ones draw from the default generator alone, so `get_rng_state` and `set_rng_state` resume them exactly.
"""

from minitensor.vision.imaging.images import InterpolationMode
from minitensor.vision.transforms.augmentation import ColorJitter, RandAugment, RandomApply, RandomErasing
from minitensor.vision.transforms.framing import (
    CenterCrop,
    Compose,
    Grayscale,
    Lambda,
    Normalize,
    PILToTensor,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    ToPILImage,
    ToTensor,
)

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "Grayscale",
    "InterpolationMode",
    "Lambda",
    "Normalize",
    "PILToTensor",
    "RandAugment",
    "RandomApply",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "ToPILImage",
    "ToTensor",
]
