"""One default generator serves every device, so these act on the CPU's numbers too. They need no GPU."""

from collections.abc import Iterable

from minitensor.base import devices
from minitensor.core.generator import default_generator
from minitensor.core.tensor import Tensor
from minitensor.cuda.gpus import device_count


def manual_seed(seed: int) -> None:
    """Seed the default generator, which the CPU and every GPU share."""
    default_generator.manual_seed(seed)


manual_seed_all, initial_seed = manual_seed, default_generator.initial_seed


def get_rng_state(device: devices.DeviceLike = "cuda") -> Tensor:
    """The state of the default generator, which is the same for every device."""
    devices.resolve_gpu("get_rng_state", device)
    return default_generator.get_state()


def set_rng_state(new_state: Tensor, device: devices.DeviceLike = "cuda") -> None:
    """Restore the default generator, for the CPU as well as for every GPU."""
    devices.resolve_gpu("set_rng_state", device)
    default_generator.set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    """The state of the default generator, once for each GPU."""
    return [default_generator.get_state() for _ in range(device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    """Restore the default generator from what `get_rng_state_all` gave."""
    for state in new_states:
        default_generator.set_state(state)
