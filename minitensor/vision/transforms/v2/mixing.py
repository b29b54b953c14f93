"""The transforms that mix each image of a batch with the one before it, and their labels likewise."""

import math
import random
from collections.abc import Callable
from typing import Any

from minitensor.base.nesting import leaves
from minitensor.core.tensor import Tensor
from minitensor.nn.functional import one_hot
from minitensor.vision.transforms.base import Params, random_offset, uniform
from minitensor.vision.transforms.v2.samples import Transform, as_sample, with_parts


def _blended(batch: Tensor, kept: float) -> Tensor:
    return batch.roll(1, 0) * (1 - kept) + batch * kept


def _default_labels(sample: Any) -> Any:
    """The second input. In a dict, which that may be, the entry "labels", or else one with "label" in its name."""
    if isinstance(sample, tuple | list) and len(sample) > 1:
        sample = sample[1]
    if not isinstance(sample, dict):
        return sample
    names = sorted((key for key in sample if "label" in key.lower()), key=lambda key: key.lower() != "labels")
    return sample[names[0]] if names else None


class _Mixing(Transform):
    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        labels_getter: Callable[[Any], Any] | str = "default",
    ) -> None:
        if not 0 < alpha < math.inf:
            raise ValueError(f"{self._name}: alpha must be positive, not {alpha}")
        if not callable(labels_getter) and labels_getter != "default":
            raise ValueError(f"{self._name}: labels_getter must be a function or 'default', not {labels_getter!r}")
        self.alpha, self.num_classes = alpha, num_classes
        self._labels_of = labels_getter if callable(labels_getter) else _default_labels

    def _share(self) -> float:
        """A draw from Beta(alpha, alpha), which the default generator decides."""
        return random.Random(uniform()).betavariate(self.alpha, self.alpha)

    def _as_shares(self, labels: Tensor) -> Tensor:
        if labels.ndim == 1 and self.num_classes is not None:
            labels = one_hot(labels, self.num_classes)
        if labels.ndim != 2 or self.num_classes not in (None, labels.shape[1]):
            raise ValueError(
                f"{self._name}: expected labels [N] with num_classes, or [N, num_classes], "
                f"not {list(labels.shape)} with num_classes={self.num_classes}"
            )
        return labels if labels.is_floating_point() else labels.float()

    def forward(self, *inputs: Any) -> Any:
        parts = leaves(sample := as_sample(inputs))
        labels, places = self._labels_of(sample), self._places(parts)
        images = parts[places[0]] if places else None
        if not isinstance(images, Tensor) or not isinstance(labels, Tensor) or images is labels:
            raise ValueError(f"{self._name}: expected a batch of images and then their labels, both as tensors")
        shares = self._as_shares(labels)
        if images.ndim != 4 or len(images) != len(shares):
            raise ValueError(f"{self._name}: expected images [{len(shares)}, C, H, W], not {list(images.shape)}")
        params = self.make_params([images])
        mixed = {place: _blended(shares, params["kept"]) for place, part in enumerate(parts) if part is labels}
        return with_parts(sample, mixed | {places[0]: self.transform(images, params)})


class MixUp(_Mixing):
    """Blend the images of a batch in pairs, by a share from Beta(alpha, alpha). Labels become [N, num_classes]."""

    def make_params(self, flat_inputs: list[Tensor]) -> Params:
        return {"kept": self._share()}

    def transform(self, inpt: Tensor, params: Params) -> Tensor:
        if not inpt.is_floating_point():
            raise TypeError(f"MixUp: expected floating-point images, not {inpt.dtype.name}")
        return _blended(inpt, params["kept"])


class CutMix(_Mixing):
    """Paste a random box of each image of a batch into the next. Labels become [N, num_classes], mixed by area."""

    def make_params(self, flat_inputs: list[Tensor]) -> Params:
        sides, reach = self._common_size(flat_inputs), math.sqrt(1 - self._share()) / 2
        spans = ((random_offset(side - 1), int(reach * side), side) for side in sides)
        box = [slice(max(middle - half, 0), min(middle + half, side)) for middle, half, side in spans]
        return {"box": (..., *box), "kept": 1 - math.prod(span.stop - span.start for span in box) / math.prod(sides)}

    def transform(self, inpt: Tensor, params: Params) -> Tensor:
        mixed = inpt.clone()
        mixed[params["box"]] = inpt[params["box"]].roll(1, 0)
        return mixed
