"""Sources of random numbers."""

from __future__ import annotations

import secrets
import struct
import threading
from functools import partial
from typing import Any

from minitensor.base import devices, dtypes, mode
from minitensor.base.forking import fork_safe
from minitensor.base.spec import integer, make_spec
from minitensor.core.storage import memory_of, storage_from_bytes
from minitensor.core.tensor import Tensor, require_tensor, wrap
from minitensor.vm.copies import row_major_copy

_STATE = struct.Struct("<Qq")
_STATE_SPEC = make_spec([_STATE.size], dtypes.uint8, devices.CPU)
_DEFAULT_SEED = 67280421310721
_SEEDING = "a generator cannot be seeded or made"

_drawing = fork_safe(threading.RLock())


class Generator:
    """A seed, and a count of the random ops that have drawn from it. Those two fix every number of the next draw.

    The numbers are the same on every device, so a generator serves them all, whichever it was made for.
    """

    def __init__(self, device: devices.DeviceLike = "cpu") -> None:
        mode.side_effect(_SEEDING)
        self.device = devices.device(device)
        self._seed, self._offset = _DEFAULT_SEED, 0

    def manual_seed(self, seed: int) -> Generator:
        seed = integer("manual_seed", "seed", seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed: {seed} does not fit in 64 bits")
        return self._restart(seed % 2**64, 0)

    def _restart(self, seed: int, offset: int) -> Generator:
        mode.side_effect(_SEEDING)
        if not (current := mode.current()).is_rerun:  # a rerun takes logged draws, and must leave later ones alone
            current.interceptor.restore_later(self)
            with _drawing:
                self._seed, self._offset = seed, offset
        return self

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        return self.manual_seed(secrets.randbits(64)).initial_seed()

    def initial_seed(self) -> int:
        """The seed that the generator last started from."""
        return self._seed

    def get_state(self) -> Tensor:
        """A uint8 tensor for `set_state`."""
        with _drawing:
            return wrap(_STATE_SPEC, storage_from_bytes(_STATE.pack(self._seed, self._offset)))

    def set_state(self, new_state: Tensor) -> Generator:
        require_tensor("set_state", new_state, "the state")
        new_state = new_state.to(devices.CPU)  # `map_location` moves it along with the rest of a checkpoint
        spec = new_state._spec
        if spec.like() is not _STATE_SPEC:
            raise RuntimeError(f"set_state: expected the {_STATE_SPEC} tensor that get_state() gives, got {spec}")
        state = row_major_copy(spec, new_state._storage.vm, new_state._offset)
        return self._restart(*_STATE.unpack(memory_of(state)))

    def _draw(self, where: devices.device) -> tuple[int, int]:
        """The seed, as a signed word, and the offset for one op on that device."""
        current, source = mode.current(), meta_generator if where.type == "meta" else self
        if current.region is None:
            drawn = current.interceptor.draw(source)
        else:
            drawn = current.region.draw(partial(current.interceptor.draw, source))
        return drawn if current.batch is None else (current.batch.seed(drawn[0], where), drawn[1])

    def _advance(self) -> tuple[int, int]:
        mode.current().interceptor.restore_later(self)
        return self._next()

    def _next(self) -> tuple[int, int]:
        with _drawing:
            seed, offset = self._seed, self._offset
            self._offset = offset + 1
        return seed if seed < 2**63 else seed - 2**64, offset

    def _take_back(self, offset: int) -> None:
        """The draw at that offset, unless another thread has drawn since."""
        with _drawing:
            if self._offset == offset + 1:
                self._offset = offset


default_generator = Generator()
default_generator.seed()
# Draws on meta give no numbers, so they must not change later ones. They still differ, or a Graph would merge them.
meta_generator = Generator(devices.META)


def generator_or_default(op: str, generator: Any) -> Generator:
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"{op}: generator must be a minitensor.Generator, not {type(generator).__name__}")
    return generator or default_generator


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it."""
    return default_generator.manual_seed(seed)


seed, initial_seed = default_generator.seed, default_generator.initial_seed
get_rng_state = default_generator.get_state


def set_rng_state(new_state: Tensor) -> None:
    """Take the default generator back to a state from `get_rng_state`."""
    default_generator.set_state(new_state)
