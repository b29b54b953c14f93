"""Transforms of whole samples: the images are found among the other parts, and all get the same draws."""

from typing import Any, TypeVar, cast

from minitensor.base.nesting import leaves, refilled
from minitensor.core.tensor import Tensor
from minitensor.vision.imaging.images import is_pillow
from minitensor.vision.transforms.base import ImageTransform

Kind = TypeVar("Kind", bound=ImageTransform)


def as_sample(inputs: tuple[Any, ...]) -> Any:
    return inputs[0] if len(inputs) == 1 else inputs


def image_places(parts: list[Any]) -> list[int]:
    """The Pillow images, or if there are none the first tensor. Other tensors may be labels."""
    pictures = [place for place, part in enumerate(parts) if is_pillow(part)]
    return pictures or [place for place, part in enumerate(parts) if isinstance(part, Tensor)][:1]


def with_parts(sample: Any, new: dict[int, Any]) -> Any:
    """A sample with other parts at some of the places in `leaves(sample)`."""
    return refilled(sample, (new.get(place, part) for place, part in enumerate(leaves(sample))))


class Transform(ImageTransform):
    """Transforms the images among its inputs, which may be in tuples, lists and dicts, and passes on all else.

    A subclass defines `transform(inpt, params)`, and `make_params(flat_inputs)` if it draws at random.
    """

    def _places(self, parts: list[Any]) -> list[int]:
        images = image_places(parts)
        return [
            place
            for place, part in enumerate(parts)
            if self._takes(part) and (place in images or not isinstance(part, Tensor))
        ]

    def forward(self, *inputs: Any) -> Any:
        parts = leaves(sample := as_sample(inputs))
        if not (places := self._places(parts)):
            return sample
        return with_parts(sample, dict(zip(places, self._of_all([parts[place] for place in places]), strict=True)))


def for_samples(kind: type[Kind], **changes: Any) -> type[Kind]:
    """The counterpart in `v2` of a transform of one image."""
    members = {"__doc__": kind.__doc__, "__module__": __package__, **changes}
    return cast(type[Kind], type(kind.__name__, (Transform, kind), members))
