"""ResNets by depth, new or with trained weights.

Trained weights come from the Hugging Face Hub, where timm publishes both its own and copies of torchvision's.
"""

import enum
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from minitensor.base.paths import StrPath
from minitensor.vision.preprocessing import Preprocessing
from minitensor.vision.pretrained import imagenet_classes, load_pretrained
from minitensor.vision.resnet import BasicBlock, Bottleneck, ResNet

__all__ = [
    "BasicBlock",
    "Bottleneck",
    "ResNet",
    "ResNet18_Weights",
    "ResNet34_Weights",
    "ResNet50_Weights",
    "ResNet101_Weights",
    "ResNet152_Weights",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
]

_PREPROCESSING = {
    "IMAGENET1K_V1": Preprocessing(224, 0.875, "bilinear"),
    "IMAGENET1K_V2": Preprocessing(224, 0.965, "bilinear"),
    "A1_IN1K": Preprocessing(224, 0.95, "bicubic"),
}


class _Weights(enum.Enum):
    """A member's value is its repository on the Hub."""

    def transforms(self) -> Any:
        """The preprocessing to evaluate these weights with, at 224 pixels."""
        return _PREPROCESSING[self.name].transform()

    @property
    def meta(self) -> dict[str, Any]:
        """Holds "categories", the names of the classes. Each is the first of ImageNet's names for it."""
        return {"categories": [names.partition(",")[0] for names in imagenet_classes()]}


class ResNet18_Weights(_Weights):
    """ImageNet weights: timm's copies of torchvision's, under torchvision's names, and timm's own as `A1_IN1K`."""

    IMAGENET1K_V1 = DEFAULT = "timm/resnet18.tv_in1k"
    A1_IN1K = "timm/resnet18.a1_in1k"


class ResNet34_Weights(_Weights):
    """ImageNet weights: timm's copies of torchvision's, under torchvision's names, and timm's own as `A1_IN1K`."""

    IMAGENET1K_V1 = DEFAULT = "timm/resnet34.tv_in1k"
    A1_IN1K = "timm/resnet34.a1_in1k"


class ResNet50_Weights(_Weights):
    """ImageNet weights: timm's copies of torchvision's, under torchvision's names, and timm's own as `A1_IN1K`."""

    IMAGENET1K_V1 = "timm/resnet50.tv_in1k"
    IMAGENET1K_V2 = DEFAULT = "timm/resnet50.tv2_in1k"
    A1_IN1K = "timm/resnet50.a1_in1k"


class ResNet101_Weights(_Weights):
    """ImageNet weights: timm's copies of torchvision's, under torchvision's names, and timm's own as `A1_IN1K`."""

    IMAGENET1K_V1 = "timm/resnet101.tv_in1k"
    IMAGENET1K_V2 = DEFAULT = "timm/resnet101.tv2_in1k"
    A1_IN1K = "timm/resnet101.a1_in1k"


class ResNet152_Weights(_Weights):
    """ImageNet weights: timm's copies of torchvision's, under torchvision's names, and timm's own as `A1_IN1K`."""

    IMAGENET1K_V1 = "timm/resnet152.tv_in1k"
    IMAGENET1K_V2 = DEFAULT = "timm/resnet152.tv2_in1k"
    A1_IN1K = "timm/resnet152.a1_in1k"


class _Options(TypedDict, total=False):
    weights: _Weights | StrPath | None  # a member or its name, a repository on the Hub, or a file
    pretrained: bool  # the old spelling of weights="IMAGENET1K_V1"
    progress: bool  # the Hub's client decides whether it shows any
    num_classes: int
    zero_init_residual: bool


def _source(op: str, known: type[_Weights], options: _Options) -> StrPath | None:
    weights = options.get("weights")
    if options.get("pretrained"):
        if weights is not None:
            raise ValueError(f"{op}: give either weights or pretrained, not both")
        weights = "IMAGENET1K_V1"
    if (
        isinstance(weights, str)
        and (name := weights.removeprefix(f"{known.__name__}.")).isupper()
        and name.isidentifier()
    ):
        if name not in known.__members__:
            raise ValueError(f"{op}: there are no weights {name}, only {', '.join(known.__members__)}")
        weights = known[name]
    if isinstance(weights, _Weights) and not isinstance(weights, known):
        raise TypeError(f"{op}: expected one of {known.__name__}, not {weights}")
    return weights.value if isinstance(weights, _Weights) else weights


def _resnet(block: Any, layers: Sequence[int], known: type[_Weights], options: _Options) -> ResNet:
    op = known.__name__.removesuffix("_Weights").lower()
    if unknown := options.keys() - _Options.__optional_keys__:
        raise TypeError(f"{op}() got an unexpected keyword argument {unknown.pop()!r}")
    source = _source(op, known, options)
    trained = None if source is None else load_pretrained(source)
    classes = options.get("num_classes", trained.num_classes if trained else 1000)
    if trained and classes != trained.num_classes:
        raise ValueError(
            f"{op}: {source} has {trained.num_classes} classes, not {classes}; replace model.fc afterwards"
        )
    model = ResNet(block, layers, classes, options.get("zero_init_residual", False))
    if trained:
        trained.load_into(model)
    return model


def resnet18(**options: Unpack[_Options]) -> ResNet:
    """ResNet-18. `weights` is one of `ResNet18_Weights` or its name, a repository on the Hub, or a file."""
    return _resnet(BasicBlock, (2, 2, 2, 2), ResNet18_Weights, options)


def resnet34(**options: Unpack[_Options]) -> ResNet:
    """ResNet-34. `weights` is one of `ResNet34_Weights` or its name, a repository on the Hub, or a file."""
    return _resnet(BasicBlock, (3, 4, 6, 3), ResNet34_Weights, options)


def resnet50(**options: Unpack[_Options]) -> ResNet:
    """ResNet-50. `weights` is one of `ResNet50_Weights` or its name, a repository on the Hub, or a file."""
    return _resnet(Bottleneck, (3, 4, 6, 3), ResNet50_Weights, options)


def resnet101(**options: Unpack[_Options]) -> ResNet:
    """ResNet-101. `weights` is one of `ResNet101_Weights` or its name, a repository on the Hub, or a file."""
    return _resnet(Bottleneck, (3, 4, 23, 3), ResNet101_Weights, options)


def resnet152(**options: Unpack[_Options]) -> ResNet:
    """ResNet-152. `weights` is one of `ResNet152_Weights` or its name, a repository on the Hub, or a file."""
    return _resnet(Bottleneck, (3, 8, 36, 3), ResNet152_Weights, options)
