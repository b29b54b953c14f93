"""What a training script needs around its loop: a device, files that can be written, and a safe place to stop."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minitensor import cuda, remat
from minitensor.base import devices
from minitensor.env import get_rank, get_world_size
from minitensor.ops.tensor.creation import empty
from minitensor.utils.data import DataLoader
from minitensor.vision.training import summed_over_ranks

__all__ = [
    "Stopped",
    "batches_until_stopped",
    "check_outputs",
    "choose_device",
    "postponing_stops",
    "say",
    "stop_if_asked",
]


def say(text: str) -> None:
    """Print on rank 0 alone."""
    if get_rank() == 0:
        print(text, flush=True)


def check_outputs(outputs: Sequence[str]) -> None:
    """Raise now if these files could not all be written later."""
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise ValueError(f"two of the outputs would go to the same file: {', '.join(outputs)}")
    for path in outputs:
        folder = os.path.dirname(os.path.realpath(path))
        is_file = os.path.isfile(path) and os.access(path, os.W_OK) if os.path.exists(path) else os.path.basename(path)
        if not (is_file and os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise OSError(f"cannot write {path}: it must be a writable file in a writable folder that exists")


def choose_device(name: str | None, budget: str | None = None) -> devices.device:
    """The named device, or else a GPU if there is one. A budget covers all that is made there from now on."""
    if name is None and get_rank() == 0 and (advice := cuda.advice()):
        print(f"Using the CPU: {advice}", file=sys.stderr)
    name = name or ("cuda" if cuda.is_available() else "cpu")
    try:
        device = empty(0, device=name).device
    except RuntimeError as error:
        raise ValueError(f"--device {name}: {error}") from None
    if device.type == "cuda":
        cuda.set_device(device)
    if budget:
        remat.set_budget(budget, devices=[device])
    return device


class Stopped(KeyboardInterrupt):
    """The run was saved after a signal, whose number is the argument."""


@contextlib.contextmanager
def postponing_stops(enabled: bool) -> Iterator[list[int]]:
    """Gives a list in which Ctrl-C or SIGTERM is only noted, so that a run can stop between steps. A second acts."""
    received: list[int] = []
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if enabled}

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, handlers[signal.Signals(number)])

    for number in handlers:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def stop_if_asked(received: list[int], first: Callable[[], None] | None = None) -> None:
    """If any rank has noted a signal, all call `first` and raise `Stopped`."""
    if summed_over_ranks(len(received)):
        if first:
            first()
        raise Stopped(received[0] if received else signal.SIGINT)


def batches_until_stopped(loader: DataLoader, received: list[int]) -> Iterator[Any]:
    """The loader's batches, which only end if its workers die after a signal: a scheduler sends them SIGTERM too."""
    try:
        yield from loader
    except RuntimeError:
        if not received or get_world_size() > 1:  # other ranks may be in the middle of a step
            raise
