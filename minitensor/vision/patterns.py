"""Generated images, for training with nothing to download."""

import math
import random
from collections.abc import Callable

from minitensor.base.devices import CPU
from minitensor.core.generator import Generator
from minitensor.core.tensor import Tensor
from minitensor.ops.draws import rand
from minitensor.ops.tensor.creation import linspace, tensor

# Each is positive where it is inked. x and y are measured from the patch's centre, in radians of one repeat.
PATTERNS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "checks": lambda x, y: x.sin() * y.sin(),
    "diagonal stripes": lambda x, y: ((x + y) * math.sqrt(0.5)).sin(),
    "horizontal stripes": lambda x, y: y.sin(),
    "rings": lambda x, y: (x * x + y * y).sqrt().sin(),
    "vertical stripes": lambda x, y: x.sin(),
}
_NOISE = 0.3


def draw(pattern: str, size: int, seed: int) -> Tensor:
    """A noisy RGB image in [0, 1] of a round patch of a pattern. The seed picks its place, scale, tilt and colours."""
    uniform = random.Random(seed).uniform
    axis = linspace(0, 1, size, device=CPU)
    across, down = axis.view(1, size) + uniform(-0.7, -0.3), axis.view(size, 1) + uniform(-0.7, -0.3)
    in_patch = across * across + down * down < uniform(0.35, 0.5) ** 2

    frequency, tilt = 2 * math.pi * uniform(5, 8), uniform(-0.15, 0.15)
    cos, sin = frequency * math.cos(tilt), frequency * math.sin(tilt)
    inked = in_patch & (PATTERNS[pattern](across * cos + down * sin, down * cos + across * -sin) > 0)

    dark = [uniform(0, 0.25) for _ in range(3)]
    light = [uniform(0.4, 1 - _NOISE) for _ in range(3)]
    ink, paper = tensor([dark, light] if uniform(0, 1) < 0.5 else [light, dark], device=CPU).view(2, 3, 1, 1)
    return ink.where(inked, paper) + rand(3, size, size, generator=Generator().manual_seed(seed), device=CPU) * _NOISE
