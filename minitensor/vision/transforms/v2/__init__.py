"""The transforms for whole samples, such as `transform(image, label)`, and those for batches.

A sample's images are its Pillow images, or if it has none its first tensor. They all get the same draws.
"""

from minitensor.vision.imaging.images import InterpolationMode
from minitensor.vision.transforms import augmentation, converting, framing, policies, warps
from minitensor.vision.transforms.composition import Compose, RandomApply, RandomChoice, RandomOrder
from minitensor.vision.transforms.learned import AutoAugmentPolicy
from minitensor.vision.transforms.v2 import functional
from minitensor.vision.transforms.v2.extras import RGB, Identity, Lambda, ToDtype, ToImage, ToPureTensor
from minitensor.vision.transforms.v2.mixing import CutMix, MixUp
from minitensor.vision.transforms.v2.samples import Transform, for_samples

__all__ = [
    "RGB",
    "AutoAugment",
    "AutoAugmentPolicy",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "ConvertImageDtype",
    "CutMix",
    "FiveCrop",
    "GaussianBlur",
    "Grayscale",
    "Identity",
    "InterpolationMode",
    "Lambda",
    "MixUp",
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
    "ToDtype",
    "ToImage",
    "ToPILImage",
    "ToPureTensor",
    "ToTensor",
    "Transform",
    "TrivialAugmentWide",
    "functional",
]

ColorJitter = for_samples(augmentation.ColorJitter)
GaussianBlur = for_samples(augmentation.GaussianBlur, _draws_each_axis=True)
Grayscale = for_samples(augmentation.Grayscale)
RandomAdjustSharpness = for_samples(augmentation.RandomAdjustSharpness)
RandomAutocontrast = for_samples(augmentation.RandomAutocontrast)
RandomEqualize = for_samples(augmentation.RandomEqualize)
RandomErasing = for_samples(augmentation.RandomErasing)
RandomGrayscale = for_samples(augmentation.RandomGrayscale)
RandomInvert = for_samples(augmentation.RandomInvert)
RandomPosterize = for_samples(augmentation.RandomPosterize)
RandomSolarize = for_samples(augmentation.RandomSolarize)

ConvertImageDtype = for_samples(converting.ConvertImageDtype)
Normalize = for_samples(converting.Normalize)
PILToTensor = for_samples(converting.PILToTensor)
ToPILImage = for_samples(converting.ToPILImage)
ToTensor = for_samples(converting.ToTensor)

CenterCrop = for_samples(framing.CenterCrop)
FiveCrop = for_samples(framing.FiveCrop)
Pad = for_samples(framing.Pad)
RandomCrop = for_samples(framing.RandomCrop)
RandomHorizontalFlip = for_samples(framing.RandomHorizontalFlip)
RandomResizedCrop = for_samples(framing.RandomResizedCrop, _keeps_bytes=True)
RandomVerticalFlip = for_samples(framing.RandomVerticalFlip)
Resize = for_samples(framing.Resize, _keeps_bytes=True)
TenCrop = for_samples(framing.TenCrop)

AutoAugment = for_samples(policies.AutoAugment)
RandAugment = for_samples(policies.RandAugment)
TrivialAugmentWide = for_samples(policies.TrivialAugmentWide)

RandomAffine = for_samples(warps.RandomAffine)
RandomPerspective = for_samples(warps.RandomPerspective)
RandomRotation = for_samples(warps.RandomRotation)
