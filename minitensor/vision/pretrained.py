"""Trained ResNet weights, from a file or from the Hugging Face Hub, with their class names and preprocessing."""

import json
import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minitensor.base.extras import require
from minitensor.base.paths import StrPath
from minitensor.core.tensor import Tensor
from minitensor.serialization import load
from minitensor.vision.imaging.images import PILLOW_FILTERS
from minitensor.vision.preprocessing import Preprocessing
from minitensor.vision.resnet import ResNet

__all__ = ["Pretrained", "imagenet_classes", "load_pretrained"]

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_IMAGENET_CLASS_COUNT = 1000

# From the names that the transformers library gives a ResNet's parameters, as in microsoft/resnet-50, to torchvision's.
_RENAMINGS: list[tuple[str, Any]] = [
    (r"^resnet\.embedder\.embedder\.convolution", "conv1"),
    (r"^resnet\.embedder\.embedder\.normalization", "bn1"),
    (r"^resnet\.encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.convolution", lambda match: f".conv{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda match: f".bn{int(match[1]) + 1}"),
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
    (r"^classifier\.1", "fc"),
]


@dataclass(frozen=True)
class Pretrained:
    """A ResNet's trained weights, with the classes that they tell apart and the preprocessing that they expect."""

    source: str
    weights: dict[str, Tensor] = field(repr=False)
    classes: list[str] | None  # None if the source does not name them
    preprocessing: Preprocessing

    @property
    def num_classes(self) -> int:
        return len(self.weights["fc.weight"])

    def class_names(self) -> list[str]:
        """The source's own names. Failing that, a thousand classes are taken for ImageNet's, and others numbered."""
        if self.classes is None and self.num_classes == _IMAGENET_CLASS_COUNT:
            try:
                return imagenet_classes()
            except (ImportError, OSError) as error:
                warnings.warn(f"the classes are numbered, for want of ImageNet's names: {error}", stacklevel=2)
        return self.classes or [str(label) for label in range(self.num_classes)]

    def head_fits(self, classes: list[str]) -> bool:
        """Whether the last layer was trained for these classes. Without names to go by, their number decides."""
        return self.classes == classes if self.classes else self.num_classes == len(classes)

    def load_into(self, model: ResNet, head: bool = True) -> None:
        """Copy the weights into a model. Without `head`, the model keeps its own last layer."""
        own_head = {} if head else {f"fc.{name}": value for name, value in model.fc.state_dict().items()}
        try:
            model.load_state_dict(self.weights | own_head)
        except RuntimeError as error:
            raise ValueError(f"{self.source}: its weights are for another model: {error}") from None


def _download(repository: str, filename: str) -> str:
    hub = require("huggingface_hub", f"downloading {repository}")
    try:
        return hub.hf_hub_download(repository, filename)
    except Exception as error:  # the kinds differ between versions of the client
        raise OSError(f"cannot download {filename} of {repository} from the Hugging Face Hub: {error}") from error


def _download_json(repository: str, filename: str) -> Any:
    return json.loads(Path(_download(repository, filename)).read_bytes())


def _labels(config: dict[str, Any]) -> list[str] | None:
    if "id2label" not in config:
        return config.get("label_names")
    return [config["id2label"][str(label)] for label in range(len(config["id2label"]))]


def imagenet_classes() -> list[str]:
    """The names of ImageNet's thousand classes, downloaded on first use."""
    return _labels(_download_json("microsoft/resnet-50", "config.json")) or []


def _hub_preprocessing(repository: str, config: dict[str, Any]) -> Preprocessing:
    if timm := config.get("pretrained_cfg"):
        size, mean, std = timm["input_size"][-1], tuple(timm["mean"]), tuple(timm["std"])
        return Preprocessing(size, timm["crop_pct"], timm["interpolation"], mean, std)
    settings = _download_json(repository, "preprocessor_config.json")
    size = settings["size"]["shortest_edge"] if isinstance(settings["size"], dict) else settings["size"]
    interpolation = {number: name for name, number in PILLOW_FILTERS.items()}[settings["resample"]]
    mean, std = tuple(settings["image_mean"]), tuple(settings["image_std"])
    return Preprocessing(size, settings["crop_pct"], interpolation, mean, std)


def _torchvision_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def _checked(source: str, weights: Any, classes: list[str] | None, preprocessing: Preprocessing) -> Pretrained:
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise ValueError(f'{source} holds neither a state dict nor a dict with one under "model"')
    weights = {_torchvision_name(str(name)): value for name, value in weights.items()}
    if "fc.weight" not in weights or weights["fc.weight"].ndim != 2:
        raise ValueError(f"{source} has no matrix fc.weight, as a ResNet does; its keys begin {list(weights)[:3]}")
    pretrained = Pretrained(source, weights, classes, preprocessing)
    if classes is not None and len(classes) != pretrained.num_classes:
        raise ValueError(f"{source} names {len(classes)} classes, but its last layer has {pretrained.num_classes}")
    return pretrained


def _from_hub(repository: str) -> Pretrained:
    config = _download_json(repository, "config.json")
    preprocessing = _hub_preprocessing(repository, config)
    return _checked(repository, load(_download(repository, "model.safetensors")), _labels(config), preprocessing)


def _from_file(path: str) -> Pretrained:
    content = load(path)
    saved = content if isinstance(content, dict) and "model" in content else {"model": content}
    return _checked(path, saved["model"], saved.get("classes"), Preprocessing(**saved.get("preprocessing", {})))


def load_pretrained(source: StrPath) -> Pretrained:
    """The weights in a file, or else under a Hugging Face name such as "timm/resnet50.a1_in1k".

    A file holds a state dict, alone or as `{"model": state_dict, "classes": names, "preprocessing": fields}`.
    """
    name = os.path.expanduser(source)
    is_hub_name = _HUB_NAME.fullmatch(name) and not name.endswith(_FILE_SUFFIXES) and not os.path.exists(name)
    try:
        return _from_hub(name) if is_hub_name else _from_file(name)
    except (KeyError, TypeError) as error:
        raise ValueError(f"cannot make out the classes or the preprocessing of {name}: {error!r}") from error
