"""Non-blocking collectives over raw memory, and the exchange of Python objects."""

from __future__ import annotations

import ctypes
import functools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from minitensor.base import dtypes, launchers
from minitensor.distributed import job
from minitensor.distributed.progress import Condition, Request, Steps
from minitensor.distributed.reduce_op import ReduceOp

DEFAULT_TIMEOUT = 30 * 60.0
_PIECE_BYTES = 64 << 20  # bounds MPI's scratch memory, and keeps counts within the 32 bits of MPI 3
_SIGNATURE_BYTES = 128

_MPI_TYPES = {"bool": "UINT8_T", "float32": "FLOAT", "float64": "DOUBLE"}
_MPI_OPS_ON_BOOLS = {ReduceOp.SUM: "BOR", ReduceOp.MAX: "BOR", ReduceOp.PRODUCT: "BAND", ReduceOp.MIN: "BAND"}


class Span(NamedTuple):
    """Consecutive elements, which stay at their address for as long as `owner` lives."""

    address: int
    numel: int
    dtype: dtypes.dtype
    owner: object
    is_ready: Condition = lambda: True  # false while a GPU has yet to write them
    stands_for: dtypes.dtype | None = None  # the dtype that they were widened from

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def pieces(self) -> Iterator[Span]:
        step = _PIECE_BYTES // self.dtype.itemsize
        for done in range(0, self.numel, step):
            yield self._replace(address=self.address + done * self.dtype.itemsize, numel=min(step, self.numel - done))

    def __str__(self) -> str:
        return f"{self.numel} x {(self.stands_for or self.dtype).name}"


class Communicator:
    """All the ranks. Each must start the same collectives on it in the same order; duplicates have separate orders.

    Before a collective moves data, the ranks compare what they were asked for. If they differ, each gets an error, and
    the communicator stays usable. A rank that is alone never loads MPI.
    """

    def __init__(self, name: str, handle: Any, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.rank: int = 0 if handle is None else handle.rank
        self.size: int = 1 if handle is None else handle.size
        self.timeout = timeout  # in seconds, for one wait
        self.takes_cuda_memory = handle is not None and job.join().takes_cuda_memory
        self._name, self._handle, self._duplicates = name, handle, 0
        self._mpi: Any = None if handle is None else job.join().mpi

    def duplicate(self) -> Communicator:
        """A collective, which waits for its result."""
        handle = None

        def steps() -> Steps:
            nonlocal handle
            handle, request = self._handle.Idup()
            yield request.Test

        self._start("the making of a communicator", steps()).wait()
        self._duplicates += 1
        return Communicator(f"{self._name}.{self._duplicates}", handle, self.timeout)

    def barrier(self) -> Request:
        return self._start("barrier", iter(()))  # to compare requests, the ranks have to meet

    def broadcast(self, span: Span, root: int = 0) -> Request:
        return self._start(f"broadcast of {span} from rank {root}", self._broadcast(span, root), span)

    def all_reduce(self, span: Span, op: ReduceOp = ReduceOp.SUM) -> Request:
        """In place, and every rank gets the same bits. As in all reductions here, AVG only sums."""

        def steps() -> Steps:
            if span.dtype.is_floating_point and op in (ReduceOp.MIN, ReduceOp.MAX):
                # With a NaN, or with zeros of both signs, the result depends on the order. So one rank decides.
                yield from self._reduce(span, op, 0)
                yield from self._broadcast(span, 0)
            else:
                for piece in span.pieces():
                    yield self._handle.Iallreduce(self._mpi.IN_PLACE, self._numbers(piece), self._op(op, span)).Test

        return self._start(f"all_reduce ({op.name}) of {span}", steps(), span)

    def reduce(self, span: Span, op: ReduceOp, root: int) -> Request:
        """In place on the root. The other ranks' memory is only read."""
        return self._start(f"reduce ({op.name}) of {span} to rank {root}", self._reduce(span, op, root), span)

    def all_gather(self, result: Span, part: Span) -> Request:
        """`result` has room for every rank's part, and does not overlap this one's."""

        def steps() -> Steps:
            yield self._handle.Iallgather(self._bytes(part), self._bytes(result)).Test

        self._copy_if_alone(result, part)
        return self._start(f"all_gather of {part}", steps(), result, part)

    def reduce_scatter(self, result: Span, parts: Span, op: ReduceOp) -> Request:
        """`parts` has one part for each rank, and does not overlap `result`."""

        def steps() -> Steps:
            ends = self._numbers(parts), self._numbers(result)
            yield self._handle.Ireduce_scatter_block(*ends, self._op(op, parts)).Test

        self._copy_if_alone(result, parts)
        return self._start(f"reduce_scatter ({op.name}) of {parts}", steps(), result, parts)

    def all_gather_objects(self, value: Any) -> list[Any]:
        """Every rank's value, by way of pickle. It waits for them."""
        pickles = [pickle.dumps(value)]

        def steps() -> Steps:
            sizes = (ctypes.c_int64 * self.size)()
            yield self._handle.Iallgather(ctypes.c_int64(len(pickles[0])), sizes).Test
            joined = bytearray(sum(sizes))
            yield self._handle.Iallgatherv(pickles[0], (joined, list(sizes))).Test
            pickles[:] = [bytes(joined[sum(sizes[:rank]) : sum(sizes[: rank + 1])]) for rank in range(self.size)]

        self._start("all_gather_object", steps()).wait()
        return [pickle.loads(data) for data in pickles]

    def broadcast_object(self, value: Any, root: int) -> Any:
        """The root's value, by way of pickle. It waits for it."""
        data = bytearray(pickle.dumps(value) if self.rank == root else b"")

        def steps() -> Steps:
            size = ctypes.c_int64(len(data))
            yield self._handle.Ibcast(size, root).Test
            data.extend(bytes(size.value - len(data)))
            yield self._handle.Ibcast(data, root).Test

        self._start(f"broadcast of objects from rank {root}", steps()).wait()
        return value if self.rank == root else pickle.loads(data)

    def _start(self, what: str, steps: Steps, *spans: Span) -> Request:
        if self._handle is None:
            return Request(self, (span.is_ready for span in spans), lambda seconds: None)
        member = job.join()
        member.started[self._name] += 1
        number = member.started[self._name]

        def check(seconds: float) -> None:
            member.check_present(self._name, number, what)
            if seconds > self.timeout:
                raise RuntimeError(f"rank {self.rank} timed out after {self.timeout:g} s in {what}")

        def all_steps() -> Steps:
            yield from self._agree(what)
            yield from (span.is_ready for span in spans)
            yield from steps

        return Request(self, all_steps(), check)

    def _agree(self, what: str) -> Steps:
        ours = what.encode().ljust(_SIGNATURE_BYTES)[:_SIGNATURE_BYTES]
        table = bytearray(_SIGNATURE_BYTES * self.size)
        yield self._handle.Iallgather(ours, table).Test
        if table != ours * self.size:
            calls = [table[rank * len(ours) :][: len(ours)].decode().strip() for rank in range(self.size)]
            odd = next(rank for rank, call in enumerate(calls) if call != calls[0])
            raise RuntimeError(f"the ranks disagree: rank 0 calls {calls[0]}, but rank {odd} calls {calls[odd]}")

    def _broadcast(self, span: Span, root: int) -> Steps:
        for piece in span.pieces():
            yield self._handle.Ibcast(self._bytes(piece), root).Test

    def _reduce(self, span: Span, op: ReduceOp, root: int) -> Steps:
        for piece in span.pieces():
            ends = (self._mpi.IN_PLACE, self._numbers(piece)) if self.rank == root else (self._numbers(piece), None)
            yield self._handle.Ireduce(*ends, self._op(op, span), root).Test

    def _copy_if_alone(self, result: Span, source: Span) -> None:
        if self._handle is None:
            Request(self, iter([source.is_ready]), lambda seconds: None).wait()
            ctypes.memmove(result.address, source.address, source.nbytes)

    def _bytes(self, span: Span) -> Any:
        return self._mpi.buffer.fromaddress(span.address, span.nbytes)

    def _numbers(self, span: Span) -> tuple[Any, Any]:
        return self._bytes(span), getattr(self._mpi, _MPI_TYPES.get(span.dtype.name, f"{span.dtype.name.upper()}_T"))

    def _op(self, op: ReduceOp, span: Span) -> Any:
        name = {ReduceOp.AVG: "SUM", ReduceOp.PRODUCT: "PROD"}.get(op, op.name)
        return getattr(self._mpi, _MPI_OPS_ON_BOOLS.get(op, name) if span.dtype is dtypes.bool_ else name)


@functools.cache
def world() -> Communicator:
    """The communicator of the public collectives. The first call waits for all ranks to make theirs."""
    return Communicator("world", job.join().everyone if launchers.place().world_size > 1 else None)
