"""Image transforms with torchvision's names and meanings, for Pillow images and for tensors [..., C, H, W].

The random ones draw from the default generator alone, so `get_rng_state` and `set_rng_state` resume them exactly.
"""

from minitensor.vision.imaging.images import InterpolationMode
from minitensor.vision.transforms import functional, v2
from minitensor.vision.transforms.augmentation import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomErasing,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from minitensor.vision.transforms.composition import Compose, Lambda, RandomApply, RandomChoice, RandomOrder
from minitensor.vision.transforms.converting import ConvertImageDtype, Normalize, PILToTensor, ToPILImage, ToTensor
from minitensor.vision.transforms.framing import (
    CenterCrop,
    FiveCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    TenCrop,
)
from minitensor.vision.transforms.learned import AutoAugmentPolicy
from minitensor.vision.transforms.policies import AutoAugment, RandAugment, TrivialAugmentWide
from minitensor.vision.transforms.warps import RandomAffine, RandomPerspective, RandomRotation

__all__ = [
    "AutoAugment",
    "AutoAugmentPolicy",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "ConvertImageDtype",
    "FiveCrop",
    "GaussianBlur",
    "Grayscale",
    "InterpolationMode",
    "Lambda",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomOrder",
    "RandomPerspective",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "TenCrop",
    "ToPILImage",
    "ToTensor",
    "TrivialAugmentWide",
    "functional",
    "v2",
]
