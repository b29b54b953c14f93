"""Collectives on tensors: getting their values to where MPI can reach them, and the results back.

MPI works on a tensor's own memory if that is contiguous, stays put and is of a dtype that MPI can combine. Otherwise
it works on a copy, and the result comes back through `copy_`, which knows the rules of views, remat and checkpoints.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta

from minitensor.base import dtypes, mode
from minitensor.base.devices import CPU, device
from minitensor.base.dtypes import dtype
from minitensor.base.spec import make_spec
from minitensor.core import exchange
from minitensor.core.history import detach
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.distributed.communicator import Communicator, Span
from minitensor.distributed.progress import Condition, Request
from minitensor.distributed.reduce_op import ReduceOp
from minitensor.vm import runtime
from minitensor.vm.events import Event


class Work:
    """A collective under way. Its tensors must be left alone until `wait` returns or `is_completed` is true."""

    def __init__(self, request: Request, deliver: Callable[[], object] | None = None) -> None:
        self._request, self._deliver = request, deliver
        self._is_reported = False  # whether the caller has had its result, or its error

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait until the result is in place. After a `timeout` other than zero this raises, and may be called again."""
        if timeout is not None and not isinstance(timeout, timedelta):
            raise TypeError(f"wait: timeout must be a datetime.timedelta, not {timeout!r}")
        self._is_reported = True
        self._request.wait(timeout.total_seconds() if timeout else math.inf)
        return self.is_completed()

    def is_completed(self) -> bool:
        """Move the collective along, with no waiting, and tell whether the result is in place."""
        if not self._request.poll():
            return False
        deliver, self._deliver, self._is_reported = self._deliver, None, True
        if deliver:
            with unrecorded():
                deliver()
        return True


def unrecorded() -> AbstractContextManager[None]:
    mode.side_effect("ranks cannot communicate")
    return mode.using(grad_enabled=False, autocast=None)


def caught_up(gpu: device) -> Condition:
    """It holds once a GPU has done the work that is queued now."""
    (event := Event(gpu)).record()
    return event.query


class _Stage:
    """A tensor as MPI sees it, in `kind`. It starts with the tensor's values if `is_read`."""

    def __init__(self, communicator: Communicator, tensor: Tensor, kind: dtype, is_read: bool, shares: bool) -> None:
        self._tensor = tensor = detach(tensor)
        home = tensor.device._plain if communicator.takes_cuda_memory else CPU
        # A checkpoint has to see each write, so that its rerun can skip it.
        fits = tensor.device is home and tensor.dtype is kind and tensor.is_contiguous() and not mode.current().region
        if shares and fits:
            self._values = tensor
        elif is_read:
            self._values = _copy(tensor, home, kind)
        else:
            spec = make_spec(tensor.shape, kind, home)
            pins = tensor.is_cuda and home is CPU
            allocate = runtime.cuda.allocate_pinned if pins else runtime.plain_executor(home).allocate
            self._values = wrap(spec, Storage(allocate(spec.extent)))
        lent = self._values._storage.make_row_major().lend()
        self.span = Span(
            lent.pin_for_life() + self._values._offset, tensor.numel(), kind, lent, stands_for=tensor.dtype
        )
        if tensor.is_cuda:
            self.span = self.span._replace(is_ready=caught_up(tensor.device._plain))

    def deliver(self, divisor: int = 1) -> None:
        values = self._values
        if values is self._tensor:
            values._storage.version += 1
        elif self._tensor.is_cuda:
            values = values.to(self._tensor.device._plain, non_blocking=True)
        if divisor > 1:
            values.div_(divisor)
        if values is not self._tensor:
            self._tensor.copy_(values.to(self._tensor.dtype))


def _copy(tensor: Tensor, home: device, kind: dtype) -> Tensor:
    """A contiguous copy. One from a GPU is in pinned memory, and may not have arrived yet."""
    if tensor.device is not tensor.device._plain:  # leave the budget first, so that the copies below evict nothing
        tensor = tensor.to(tensor.device._plain)
    elif tensor.device is home and tensor.dtype is kind and tensor.is_contiguous():
        return tensor.clone()
    return tensor.to(kind).contiguous().to(home, non_blocking=True)


def _check_writable(name: str, tensor: Tensor) -> None:
    """Refuse before the collective starts, as MPI would not."""
    if not exchange.is_writable(tensor._storage.vm):
        raise RuntimeError(f"{name}: the tensor shares the memory of a read-only array; clone() it first")


def _divisor(communicator: Communicator, op: ReduceOp) -> int:
    return communicator.size if op is ReduceOp.AVG else 1


def all_reduce(communicator: Communicator, tensor: Tensor, op: ReduceOp) -> Work:
    """Half precision is combined, and for AVG divided, in float32."""
    with unrecorded():
        _check_writable("all_reduce", tensor)
        stage = _Stage(communicator, tensor, dtypes.widened(tensor.dtype), is_read=True, shares=True)
    return Work(communicator.all_reduce(stage.span, op), lambda: stage.deliver(_divisor(communicator, op)))


def reduce(communicator: Communicator, tensor: Tensor, op: ReduceOp, root: int) -> Work:
    receives = communicator.rank == root
    with unrecorded():
        if receives:
            _check_writable("reduce", tensor)
        stage = _Stage(communicator, tensor, dtypes.widened(tensor.dtype), is_read=True, shares=True)
    request = communicator.reduce(stage.span, op, root)
    return Work(request, (lambda: stage.deliver(_divisor(communicator, op))) if receives else None)


def broadcast(communicator: Communicator, tensor: Tensor, root: int) -> Work:
    receives = communicator.rank != root
    with unrecorded():
        if receives:
            _check_writable("broadcast", tensor)
        stage = _Stage(communicator, tensor, tensor.dtype, is_read=not receives, shares=True)
    return Work(communicator.broadcast(stage.span, root), stage.deliver if receives else None)


def all_gather(communicator: Communicator, result: Tensor, part: Tensor) -> Work:
    with unrecorded():
        _check_writable("all_gather", result)
        source = _Stage(communicator, part, part.dtype, is_read=True, shares=False)  # it may lie within the result
        stage = _Stage(communicator, result, part.dtype, is_read=False, shares=True)
    return Work(communicator.all_gather(stage.span, source.span), stage.deliver)


def reduce_scatter(communicator: Communicator, result: Tensor, parts: Tensor, op: ReduceOp) -> Work:
    kind = dtypes.widened(parts.dtype)
    with unrecorded():
        _check_writable("reduce_scatter", result)
        source = _Stage(communicator, parts, kind, is_read=True, shares=True)
        stage = _Stage(communicator, result, kind, is_read=False, shares=False)  # it may lie within the parts
    request = communicator.reduce_scatter(stage.span, source.span, op)
    return Work(request, lambda: stage.deliver(_divisor(communicator, op)))


def then(work: Work, deliver: Callable[[], object]) -> Work:
    """The same collective, with one more step in the delivery of its result."""
    return Work(work._request, lambda: (work.is_completed(), deliver()))
