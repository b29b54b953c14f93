"""The default generator's functions, under PyTorch's path."""

from collections.abc import Iterator
from contextlib import contextmanager

from minitensor.core.generator import get_rng_state, initial_seed, manual_seed, seed, set_rng_state

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


@contextmanager
def fork_rng(devices: object = None, enabled: bool = True, device_type: str | None = None) -> Iterator[None]:
    """A block after which the default generator is as it was before. That covers every device, whichever are named."""
    before = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(before)
