"""The transforms that are made of others. Each takes one input, or several if those others do."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minitensor.base.devices import CPU
from minitensor.ops.draws import randperm
from minitensor.vision.transforms.base import ImageTransform, Params, uniform

Step = Callable[..., Any]


def _through(steps: Iterable[Step], inputs: tuple[Any, ...]) -> Any:
    if len(inputs) == 1:
        (value,) = inputs
        for step in steps:
            value = step(value)
        return value
    for step in steps:
        inputs = step(*inputs)
    return inputs


class _Several(ImageTransform):
    def __init__(self, transforms: Iterable[Step]) -> None:
        self.transforms = list(transforms)
        if others := [step for step in self.transforms if not callable(step)]:
            raise TypeError(f"{self._name}: expected transforms or functions, not {others[0]!r}")


class Compose(_Several):
    """Several transforms, one after another."""

    def forward(self, *inputs: Any) -> Any:
        return _through(self.transforms, inputs)

    def extra_repr(self) -> str:
        return "\n".join(map(repr, self.transforms))


class RandomApply(_Several):
    """All of some transforms with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Step], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = self._probability(p)

    def forward(self, *inputs: Any) -> Any:
        return _through(self.transforms if uniform() < self.p else (), inputs)


class RandomOrder(_Several):
    """Several transforms, in a random order."""

    def forward(self, *inputs: Any) -> Any:
        order = randperm(len(self.transforms), device=CPU).tolist()
        return _through((self.transforms[which] for which in order), inputs)


class RandomChoice(_Several):
    """One of several transforms, picked evenly or in proportion to `p`."""

    def __init__(self, transforms: Iterable[Step], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        self.p = [1.0] * len(self.transforms) if p is None else list(p)
        if len(self.p) != len(self.transforms) or not 0 < sum(self.p) < math.inf or min(self.p) < 0:
            raise ValueError(f"RandomChoice: p must weigh each of {len(self.transforms)} transforms, not {p}")

    def forward(self, *inputs: Any) -> Any:
        ends = list(itertools.accumulate(self.p))
        return self.transforms[bisect.bisect(ends, uniform(0, ends[-1]), hi=len(ends) - 1)](*inputs)


class Lambda(ImageTransform):
    """A function as a transform."""

    def __init__(self, lambd: Callable[[Any], Any]) -> None:
        if not callable(lambd):
            raise TypeError(f"Lambda: expected a function, not {type(lambd).__name__}")
        self.lambd = lambd

    def transform(self, inpt: Any, params: Params) -> Any:
        return self.lambd(inpt)
