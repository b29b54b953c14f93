"""Takes back a plan's run that has met bad values, so that the function can meet them itself, and raise or recover."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from minitensor.base import dtypes, mode
from minitensor.base.spec import make_spec
from minitensor.core.generator import Generator
from minitensor.core.history import detach
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap

_UNSEEN = {"grad_enabled": False, "region": None, "autocast": None}


def _whole(storage: Storage) -> Tensor:
    tag = storage.vm.tag
    return wrap(tag.like() if tag else make_spec([storage.nbytes()], dtypes.uint8, storage.device), storage)


def copies_of(storages: Iterable[Storage], inputs: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each with the tensor that it is a copy of."""
    with mode.using(**_UNSEEN):
        return [(x, x.clone()) for x in (*map(_whole, storages), *map(detach, inputs))]


def roll_back(copies: Iterable[tuple[Tensor, Tensor]], generators: Sequence[Generator], draws: Sequence[int]) -> None:
    if not mode.current().is_rerun:  # whose draws come from a log
        for generator, offset in zip(generators[::-1], draws[::-2], strict=True):
            generator._take_back(offset)
    with mode.using(**_UNSEEN):
        for x, copy in copies:
            x.copy_(copy)
