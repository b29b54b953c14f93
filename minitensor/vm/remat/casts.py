"""Casts of values that lie in a user's file, which are put off until the result is read.

So weights that are stored in one dtype and used in another stay clean, and none of them goes to the spill file.
"""

from __future__ import annotations

import ctypes
from functools import partial
from typing import Any
from weakref import WeakSet

from minitensor.base.spec import make_spec
from minitensor.vm import io
from minitensor.vm.backing import Backing, FileBacking
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.executor import Call
from minitensor.vm.io import Span, Transfer
from minitensor.vm.preparing import infer
from minitensor.vm.remat.values import Value
from minitensor.vm.storage import ALIGNMENT

_CHUNK = 1 << 18  # elements, which stay in the cache between the read, the cast and the copy

_cast_already: WeakSet[Backing] = WeakSet()


class CastBacking(Backing):
    """Another backing's elements in a new dtype. `cast` is the CPU's prepared call for one chunk of them."""

    def __init__(self, source: Backing, cast: Call, nbytes: int) -> None:
        self._source, self._cast, self.nbytes = source, cast, nbytes

    def read(self, into: Span, start: int = 0) -> Transfer:
        return io.from_file(partial(self._read, start), into)

    def _read(self, start: int, into: Span, done: int) -> None:
        assert self._cast.inputs[0]
        stored, result = _buffer(self._cast.inputs[0].extent), _buffer(self._cast.outputs[0].extent)
        begin, end = start + done, start + done + into.nbytes
        for at in range(begin - begin % result.nbytes, end, result.nbytes):
            position = at // result.nbytes * stored.nbytes
            self._source.read(stored.part(0, min(stored.nbytes, self._source.nbytes - position)), position).wait()
            self._cast.launch([stored, 0, result])
            first, last = max(at, begin), min(at + result.nbytes, end)
            ctypes.memmove(into.address + first - begin, result.address + first - at, last - first)


def _buffer(nbytes: int) -> Span:
    whole = Span.over(memoryview(bytearray(nbytes + ALIGNMENT)))
    return whole.part(-whole.address % ALIGNMENT, nbytes)


def put_off(call: Call, source: Any, plain: DeviceExecutor) -> CastBacking | None:
    """The result of a `clone`, if that casts all of a value in a file.

    Only the first cast counts as loading. A value that is cast at each step is better read in, and kept resident.
    """
    if type(source) is not Value or type(source.backing) is not FileBacking or source.piece is not None or plain.link:
        return None
    spec, result = call.inputs[0], call.outputs[0]
    assert spec
    is_whole = spec.is_contiguous and spec.extent == source.nbytes > 0 and call.tags[0] is None
    if not is_whole or spec.dtype is result.dtype or source.backing in _cast_already:
        return None
    _cast_already.add(source.backing)
    chunk = make_spec([min(spec.numel, _CHUNK)], spec.dtype, plain.device)
    return CastBacking(source.backing, plain.prepare(infer((call.op, call.attrs, chunk, None, True))), result.extent)
