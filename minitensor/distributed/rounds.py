"""The two ops by which buckets travel. A round is the buckets of one backward pass, finished in the order of starting.

They are ops so that a Graph can trace them. Their attributes are the same on every rank, so a saved plan serves any.
"""

from __future__ import annotations

import ctypes
import functools
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.distributed import communicator, progress
from minitensor.distributed.communicator import Communicator, Span
from minitensor.distributed.progress import Request
from minitensor.distributed.reduce_op import ReduceOp
from minitensor.distributed.staging import caught_up
from minitensor.vm import runtime
from minitensor.vm.executor import Call
from minitensor.vm.storage import VmStorage
from minitensor.vm.transfer import copy_bytes

Combination = Literal["sum", "broadcast"]


class Ticket(NamedTuple):
    combination: Combination
    place: int  # in its round
    round_size: int
    round_checksum: int  # of what all its round's buckets hold


class _Pending(NamedTuple):
    request: Request
    finish: Callable[[], None]  # once the request is done


class _Channel:
    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque()
        self._comparison: _Pending | None = None
        self._unfinished = 0  # of this round's buckets, whether started or not

    @functools.cached_property
    def _ranks(self) -> Communicator:
        """Its own, as ranks start a bucket at different points among the script's collectives."""
        return communicator.world().duplicate()

    def start(self, storage: VmStorage, spec: Spec, ticket: Ticket) -> None:
        if ticket.place == 0:
            self._open_round(ticket)
        with storage.pin(write=True) as bucket:
            pending = self._send(bucket, spec, ticket.combination)
            if bucket is not storage:  # it is under a budget, where the next op may move it
                self._wait_for(pending)
                pending = _Pending(pending.request, lambda: None)
        self._pending.append(pending)

    def has_arrived(self) -> bool:
        if self._comparison and not self._comparison.request.poll():
            return False
        self._confirm_round()
        return self._pending[0].request.poll()

    def finish(self) -> None:
        self._wait_for(self._pending.popleft())
        self._unfinished -= 1

    def _open_round(self, ticket: Ticket) -> None:
        if self._unfinished:
            raise RuntimeError(
                "DistributedDataParallel: an earlier backward pass failed with its gradients partly sent, "
                "so this rank cannot get back in step with the others"
            )
        self._unfinished, self._ranks.timeout = ticket.round_size, communicator.world().timeout
        extremes = (ctypes.c_int64 * 2)(ticket.round_checksum, -ticket.round_checksum)

        def compare() -> None:
            if extremes[0] != -extremes[1]:
                raise RuntimeError(
                    "DistributedDataParallel: the ranks are out of step. Each must run backward through the same "
                    "wrapped models, with the same parameters requiring grad and the same shapes of buffers"
                )

        span = Span(ctypes.addressof(extremes), 2, dtypes.int64, extremes)
        self._comparison = _Pending(self._ranks.all_reduce(span, ReduceOp.MAX), compare)

    def _confirm_round(self) -> None:
        """Before any bucket's result is believed, or its error: buckets of the same size may hold different things."""
        if self._comparison:
            self._comparison.request.wait()
            self._comparison.finish()
            self._comparison = None

    def _wait_for(self, pending: _Pending) -> None:
        self._confirm_round()
        pending.request.wait()
        pending.finish()

    def _send(self, bucket: VmStorage, spec: Spec, combination: Combination) -> _Pending:
        stage = bucket
        if bucket.device is not CPU and not self._ranks.takes_cuda_memory:
            stage = runtime.cuda.allocate_pinned(bucket.nbytes)
            copy_bytes(stage, bucket, 0, non_blocking=True)
        span = Span(stage.pin_for_life(), spec.numel, spec.dtype, stage)
        if bucket.device is not CPU:
            span = span._replace(is_ready=caught_up(bucket.device))

        def finish() -> None:
            if stage is not bucket:
                copy_bytes(bucket, stage, 0, non_blocking=True)

        return _Pending(self._ranks.all_reduce(span) if combination == "sum" else self._ranks.broadcast(span), finish)


_channel = _Channel()


def _infer(bucket: Spec, *ticket: Any) -> Spec:
    if bucket.strides != (1,):
        raise RuntimeError(f"expected a flat tensor with no gaps, not {bucket}")
    return bucket


def _start(call: Call, operands: list[Any]) -> None:
    _channel.start(operands[0], call.outputs[0], Ticket(*call.attrs))


START = Op(
    "start_across_ranks_", "bucket", _infer, lambda *nothing: None,
    attrs=" ".join(Ticket._fields), mutates=1, host=_start, poll=progress.poll,
)  # fmt: skip
FINISH = Op(
    "finish_across_ranks_", "bucket", _infer, lambda *nothing: None, mutates=1, host=lambda *_: _channel.finish()
)


def start_(bucket: Tensor, ticket: Ticket) -> None:
    """Begin to combine a tensor that fills its storage with the other ranks'. Leave it alone until `finish_`."""
    apply(START, (bucket,), tuple(ticket))


def has_arrived() -> bool:
    """Move the buckets along, and tell whether the earliest could be finished with no waiting."""
    return _channel.has_arrived()


def finish_(bucket: Tensor) -> None:
    """Wait until the earliest bucket, which this must be, holds its result."""
    apply(FINISH, (bucket,))
