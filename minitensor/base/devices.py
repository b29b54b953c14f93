"""Where a tensor's bytes live."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

TYPES = "cpu", "cuda", "meta"
_ONLY_NAMED = ("mps",)  # libraries compare devices with it, on any machine
_NAME = re.compile(f"({'|'.join(TYPES + _ONLY_NAMED)})" + r"(?::(0|[1-9][0-9]{0,2}))?(\+remat)?")
_known: dict[str, device] = {}


def _unknown(name: str) -> RuntimeError:
    return RuntimeError(
        f"there is no device {name!r}: minitensor runs on 'cpu', 'cuda', 'cuda:<index>' and 'meta', "
        "each with or without '+remat'"
    )


class device:
    """`"cpu"`, `"cuda:1"`, `"cuda"` for whichever GPU is current, or `"meta"` for tensors with no values.

    Equal devices are the same object. In a `with` block, one is the default for new tensors.
    With `"+remat"` after it, a name means the part of that device that keeps to the budget of `minitensor.remat`.
    A bare integer names a GPU. Naming one needs no driver: it is looked for when a tensor goes there.
    """

    __slots__ = ("_plain", "index", "rematable", "type")
    type: str
    index: int | None
    rematable: bool
    _plain: device  # the same without "+remat"

    def __new__(cls, type: DeviceLike, index: int | None = None) -> device:
        if isinstance(type, device) and index is None:
            return type
        if isinstance(type, int) and not isinstance(type, bool) and index is None:
            return cls("cuda", type)
        if not isinstance(type, str):
            raise TypeError(f"a device is named by a string such as 'cpu' or 'cuda:0', not {type!r}")
        plain, plus, suffix = type.partition("+")
        name = type if index is None else f"{plain}:{index}{plus}{suffix}"
        if name in _known:
            return _known[name]
        if not (parts := _NAME.fullmatch(name)) or (parts[1] != "cuda" and parts[2] not in (None, "0")):
            raise _unknown(name)
        made = object.__new__(cls)
        made.type, made.rematable = parts[1], bool(parts[3])
        made.index = int(parts[2]) if parts[1] == "cuda" and parts[2] else None
        made._plain = cls(made.type, made.index) if made.rematable else made
        return _known.setdefault(str(made), made)

    def __str__(self) -> str:
        return self.type + ("" if self.index is None else f":{self.index}") + "+remat" * self.rematable

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index}{', rematable=True' * self.rematable})"

    def __enter__(self) -> device:
        defaults.set((*defaults.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        given = defaults.get()
        defaults.set(given[:-1] or given)  # a generator may end its block on a thread that never entered it

    def __reduce__(self) -> tuple[object, ...]:
        return device, (str(self),)


DeviceLike = str | int | device
CPU, CUDA, META = device("cpu"), device("cuda"), device("meta")

# What `set_default_device` has chosen, and then the device of each open block. The last is in force.
defaults: ContextVar[tuple[device | None, ...]] = ContextVar("minitensor.default_devices", default=(None,))


class _Current(threading.local):
    gpu = device("cuda", 0)


current = _Current()


def resolve(given: DeviceLike | None, default: device = CPU) -> device:
    """The device that a tensor would report: a GPU always has its index."""
    named = default if given is None else device(given)
    if named._plain is not CUDA:
        if named.type in _ONLY_NAMED:
            raise _unknown(str(named))
        return named
    return with_remat(current.gpu) if named.rematable else current.gpu


def default() -> device | None:
    """Where new tensors go, if that has been chosen."""
    chosen = defaults.get()[-1]
    return chosen and resolve(chosen)


@contextmanager
def as_default(chosen: device | None) -> Iterator[None]:
    """`with chosen`, but it may be None, for no default."""
    token = defaults.set((*defaults.get(), chosen))
    try:
        yield
    finally:
        defaults.reset(token)


def with_remat(where: device) -> device:
    return device(f"{where._plain}+remat")


def under_budget(*given: device) -> device | None:
    """The first of these that is a "+remat" device."""
    return next((where for where in given if where.rematable), None)


def resolve_gpu(op: str, given: DeviceLike | None) -> device:
    """The GPU itself, whether or not the name ends in "+remat"."""
    if (gpu := resolve(given, CUDA)._plain).type != "cuda":
        raise ValueError(f"{op}: expected a cuda device, not {given!r}")
    return gpu


def for_cpu(now: device) -> device:
    """Where `.cpu()` takes something. Like `.cuda()`, it leaves what is there already under its budget."""
    return now if now._plain is CPU else CPU


def for_cuda(op: str, given: DeviceLike | None, now: device) -> device:
    return now if resolve_gpu(op, given) is now._plain and now.rematable else resolve(given, CUDA)
