"""A shortcut for `DeviceExecutor.run`, when nothing times or watches the launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minitensor.memory.allocator import Piece
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.executor import Call
from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu.cpython import Shortcut, shortcut
from minitensor_kernels.emit import Value


def _run(code: Shortcut) -> None:
    given, operands = code.arguments(2)
    call, executor = code.slots(given, Call), code.constant("executor")
    code.require((code.attribute(executor, "timer") == code.none) & (code.attribute(executor, "watcher") == code.none))
    allocate = code.attribute(code.constant("allocator"), "allocate")

    def new_storage(nbytes: Value, tag: Value) -> Value:
        piece = code.invoke(allocate, nbytes)
        storage = code.new(VmStorage, memory=piece, nbytes=nbytes, tag=tag, owned=code.true)
        storage["__del__"] = code.own("PyMethod_New", code.attribute(piece, "release", Piece), piece)
        storage["address"] = code.attribute(piece, "address", Piece)
        storage["delete_hooks"], storage["device"] = code.constant("nothing"), code.constant("device")
        code.status("PyList_Append", operands, storage.ref)
        return storage.ref

    results = code.own("PyList_New", code.length(call["allocations"]))
    with code.each(call["allocations"]) as (place, allocation):
        result = new_storage(code.item(allocation, 0), code.item(allocation, 1))
        code.status("PyList_SetItem", results, place, code.shared(result))
    has_workspace = code.integer(call["workspace_size"]) != 0
    with code.when(has_workspace):
        new_storage(call["workspace_size"], code.none)

    fault = code.invoke(call["launch"], operands, raises=False)
    with code.when(has_workspace):  # which is freed on the way out, even if a traceback keeps the operands
        code.status("PySequence_DelItem", operands, code.value(-1))
    with code.when(fault == 0):
        code.raise_if(code.status("PyErr_ExceptionMatches", code.constant("overflow")) == 0)
        code.call("PyErr_Clear", result=None)
        code.invoke(code.constant("refuse_number"), given, operands)
    with code.when(fault != code.none):
        code.invoke(code.constant("fail"), given, fault)
    code.give(results)


def quick_run(executor: DeviceExecutor) -> Callable[[Call, list[Any]], list[VmStorage]]:
    """For an executor of plain `VmStorage`s that overrides none of `run`, `allocate` and `launch`."""

    def fail(call: Call, value: int) -> None:
        raise executor.failure(call, value)

    return shortcut(
        executor.run, _run, Call, Piece, VmStorage, "timer", "watcher", "allocate", "release", "address",
        executor=executor, allocator=executor.allocator, device=executor.device, nothing=(),
        overflow=OverflowError, refuse_number=executor.refuse_number, fail=fail,
    )  # fmt: skip
