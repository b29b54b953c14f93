"""Storages that a program makes for itself, from a size, from bytes or from a file. safetensors loads this way."""

from __future__ import annotations

import ctypes
import mmap
import operator
import os
from collections.abc import Iterable
from typing import Any

from minitensor.base import devices, mode
from minitensor.base.paths import StrPath
from minitensor.core.storage import Storage, storage_from_bytes
from minitensor.vm.backing import FileBacking, OpenFile
from minitensor.vm.runtime import executor_for
from minitensor.vm.storage import ForeignMemory, VmStorage


class _EveryStorage(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Storage)


class UntypedStorage(Storage, metaclass=_EveryStorage):
    """The bytes under a tensor, as `Tensor.untyped_storage` gives them. Make one from a size or from byte values."""

    __module__ = "minitensor"
    __slots__ = ()

    def __init__(self, size: int | Iterable[int] = 0, *, device: devices.DeviceLike | None = None) -> None:
        where = devices.resolve(device, devices.CPU)
        if isinstance(size, Iterable):
            super().__init__(storage_from_bytes(bytes(list(size)), where).vm)
        else:
            super().__init__(executor_for(where).allocate(_size("UntypedStorage", size)))

    @staticmethod
    def from_file(filename: StrPath, shared: bool = False, nbytes: int = 0) -> Storage:
        """The first `nbytes` of a file. With `shared`, writes reach the file, which is made or lengthened to fit.

        Otherwise nothing is read yet, and each slice is a storage of its own. Under a budget, its bytes stay in the
        file until they are used.
        """
        mode.side_effect("a file cannot be read")
        path, nbytes = os.path.abspath(os.fsdecode(filename)), _size("from_file", nbytes)
        if not nbytes:
            return UntypedStorage()
        if shared:
            return _mapped(path, nbytes)
        with open(path, "rb") as stream:
            if (size := os.fstat(stream.fileno()).st_size) < nbytes:
                raise RuntimeError(f"from_file: '{path}' has {size} bytes, and {nbytes} were asked for")
            return _InFile(OpenFile(stream.fileno(), path), nbytes)


def _size(op: str, size: Any) -> int:
    if (nbytes := operator.index(size)) < 0:
        raise ValueError(f"{op}: a storage cannot have {nbytes} bytes")
    return nbytes


def _mapped(path: str, nbytes: int) -> Storage:
    with open(path, "a+b") as stream:
        if stream.tell() < nbytes:
            stream.truncate(nbytes)
        pages = mmap.mmap(stream.fileno(), nbytes)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    return Storage(VmStorage(ForeignMemory(address, pages, True), nbytes, owned=False))


class _InFile(Storage):
    """It has no `vm` until it is used as a whole, so that a budget can take in and drop its slices one by one."""

    __slots__ = ("_file", "_nbytes")

    def __init__(self, file: OpenFile, nbytes: int) -> None:
        self._file: OpenFile | None = file
        self._nbytes, self.version = nbytes, 0

    def __getattr__(self, name: str) -> VmStorage:
        if name != "vm":
            raise AttributeError(f"'UntypedStorage' object has no attribute {name!r}")
        self.vm, self._file = self.part(0, self._nbytes).vm, None
        return self.vm

    @property
    def device(self) -> devices.device:
        return devices.CPU

    def nbytes(self) -> int:
        return self._nbytes

    def part(self, start: int, nbytes: int) -> Storage:
        if self._file is None:
            return super().part(start, nbytes)
        mode.side_effect("a file cannot be read")
        return Storage(executor_for(devices.CPU).adopt(FileBacking(self._file, start, nbytes)))
