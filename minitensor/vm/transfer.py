"""The copy from one device to another. It moves bytes through pinned memory, and has no kernel."""

from __future__ import annotations

import ctypes
import operator
from typing import TYPE_CHECKING, Any

from minitensor.base import mode
from minitensor.base.devices import CPU, META, device
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, make_spec
from minitensor.vm import io, runtime
from minitensor.vm.copies import row_major_copy
from minitensor.vm.executor import Call
from minitensor.vm.meta import NO_VALUES, MetaExecutor, NoValuesError
from minitensor.vm.remat.executor import RematExecutor
from minitensor.vm.storage import ForeignMemory, VmStorage
from minitensor_kernels import layout

if TYPE_CHECKING:
    from minitensor.vm.cuda import CudaExecutor


def arriving(x: Spec, destination: device, non_blocking: bool = False) -> Spec:
    """What a tensor is on the other side: without gaps, and in the same order if it had none."""
    return make_spec(x.shape, x.dtype, destination, layout.dense_strides(x.shape, x.dense_order()))


def move_bytes(
    source: VmStorage, offset: int, nbytes: int, destination: device, non_blocking: bool = False
) -> VmStorage:
    """A copy of some of a storage's bytes.

    Unless `non_blocking`, the host may at once read the result or overwrite the source. Pageable memory is
    staged, so a copy from it never waits.
    """
    mode.side_effect()
    if source.device._plain is META and destination._plain is not META:  # before any memory is taken for it
        raise NoValuesError(NO_VALUES.reason)
    executor, backing = runtime.executor_for(destination), runtime.executor_for(source.device).backing_of(source)
    if backing and executor.can_spill and nbytes == source.nbytes:
        return executor.adopt(backing)
    if non_blocking and nbytes and source.device.type == "cuda" and destination is CPU:
        result = runtime.cuda.allocate_pinned(nbytes)
    else:
        result = executor.allocate(nbytes)
    if isinstance(executor, RematExecutor) and source.device._plain is destination._plain:
        with executor.hold("a copy", [source, result], [result]) as ((read, written), _):  # one could move the other
            copy_bytes(written, read, offset, non_blocking)
    else:
        with source.pin() as read, result.pin(write=True) as written:
            copy_bytes(written, read, offset, non_blocking)
    return result


def copy_bytes(result: VmStorage, source: VmStorage, offset: int, non_blocking: bool) -> None:
    """Fill a storage from part of another. Both are on plain devices."""
    if isinstance(runtime.plain_executor(result.device), MetaExecutor) or not result.nbytes:
        return
    cuda, nbytes, start = runtime.cuda, result.nbytes, operator.index(source.address) + offset
    sender, receiver = (None if end.device is CPU else cuda.executor(end.device) for end in (source, result))
    if sender is receiver:
        runtime.plain_executor(result.device).move(result.address, start, nbytes)
    elif sender and cuda.is_pinned(result):
        sender.streams.copy(result.address, start, nbytes, "to_host", result)
    elif receiver and cuda.is_pinned(source):
        receiver.streams.copy(result.address, start, nbytes, "to_device", source)
        if not non_blocking:
            receiver.streams.drain()
    else:
        for done in range(0, nbytes, io.STAGE_BYTES):
            _copy_staged(result.address + done, start + done, min(nbytes - done, io.STAGE_BYTES), sender, receiver)


def write_bytes(target: VmStorage, offset: int, data: memoryview) -> None:
    """Copy writable main memory into part of a storage on any device. The caller may reuse it at once."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(data))
    with target.pin(write=True) as pinned:
        part = pinned.window(offset, len(data))
        copy_bytes(part, VmStorage(ForeignMemory(start, data, True), len(data), False), 0, non_blocking=False)


def _copy_staged(to: int, start: int, size: int, sender: CudaExecutor | None, receiver: CudaExecutor | None) -> None:
    stage = runtime.cuda.allocate_pinned(size)
    if sender:
        sender.streams.copy(stage.address, start, size, "to_host", stage)
    else:
        ctypes.memmove(stage.address, start, size)
    if sender and receiver:
        sender.streams.order(sender.streams.copying, receiver.streams.copying, receiver.gpu)
    elif sender:
        sender.synchronize()
    if receiver:
        receiver.streams.copy(to, stage.address, size, "to_device", stage)
    else:
        ctypes.memmove(to, stage.address, size)


def move(spec: Spec, storage: VmStorage, offset: int, destination: device, non_blocking: bool = False) -> VmStorage:
    """A tensor's values on another device, laid out as `arriving` says."""
    nbytes = spec.numel * spec.dtype.itemsize
    if spec.extent < nbytes and destination is not CPU:  # broadcast: send each value once, and repeat it there
        sent = move_bytes(storage, offset, spec.extent, destination, non_blocking)
        return row_major_copy(make_spec(spec.shape, spec.dtype, destination, spec.strides), sent, 0)
    if storage.tag or not (spec.is_contiguous or spec.dense_order()):
        storage, offset = row_major_copy(spec, storage, offset), 0
    return move_bytes(storage, offset, nbytes, destination, non_blocking)


def _run(call: Call, operands: list[Any]) -> list[VmStorage]:
    assert call.inputs[0]
    return [move(call.inputs[0], operands[0], operands[1], *call.attrs)]


TRANSFER = Op(
    "transfer", "x", arriving, lambda *nothing: None, {"x": lambda g, specs: g.to(specs[0].device)},
    attrs="destination non_blocking", order=Order.ANY, only_moves=True, host=_run,
)  # fmt: skip
