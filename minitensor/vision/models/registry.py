"""Models and their weights by name."""

import enum
import fnmatch
from collections.abc import Callable, Iterable
from typing import Any

from minitensor.vision.models import resnet
from minitensor.vision.resnet import ResNet

_WEIGHTS = {name.removesuffix("_Weights").lower(): getattr(resnet, name) for name in resnet.__all__ if "_" in name}


def _known(name: str) -> str:
    if name.lower() not in _WEIGHTS:
        raise ValueError(f"there is no model {name!r}, only {', '.join(_WEIGHTS)}")
    return name.lower()


def _matches(name: str, patterns: str | Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns))


def list_models(*, include: str | Iterable[str] | None = None, exclude: str | Iterable[str] | None = None) -> list[str]:
    """The models' names. `include` and `exclude` are patterns such as "resnet1*"."""
    return sorted(name for name in _WEIGHTS if _matches(name, include or "*") and not _matches(name, exclude or ()))


def get_model(name: str, **config: Any) -> ResNet:
    """Build the model of this name, such as "resnet18"."""
    return getattr(resnet, _known(name))(**config)


def get_model_weights(name: str | Callable[..., ResNet]) -> type[enum.Enum]:
    """The enum of weights for a model, given its name or the function that builds it."""
    return _WEIGHTS[_known(name if isinstance(name, str) else name.__name__)]


def get_weight(name: str) -> enum.Enum:
    """The weights with a full name such as "ResNet50_Weights.DEFAULT"."""
    kind, _, member = name.partition(".")
    members = get_model_weights(kind.removesuffix("_Weights")).__members__
    if member not in members:
        raise ValueError(f"get_weight: {name!r} names none of {kind}'s {', '.join(members)}")
    return members[member]
