"""A shortcut for `BinAllocator.allocate`, when a small piece of just the right size is free."""

from __future__ import annotations

from minitensor.memory.allocator import ALIGNMENT, RECYCLED_SIZE, BinAllocator, Piece
from minitensor.memory.statistics import Statistics
from minitensor_kernels.cpu.cpython import Shortcut, exported, shortcut, type_of


def _allocate(code: Shortcut) -> None:
    (nbytes,) = code.arguments(1)
    code.require(type_of(nbytes) == exported(code, "PyLong_Type"))
    wanted = code.call("PyLong_AsLongAndOverflow", nbytes, code.stack(1))
    code.require((wanted > 0) & (wanted <= RECYCLED_SIZE))
    size = (wanted + (ALIGNMENT - 1)) & -ALIGNMENT
    allocator, counts = code.slots(code.constant("allocator"), BinAllocator), code.constant("counts")
    code.require(allocator["_is_in_step"] == code.false)
    released, recycled, counters = allocator["_released"], allocator["_recycled"], code.slots(counts, Statistics)

    with code.as_long_as(lambda: code.call("PyObject_Size", released) > 0):
        piece = code.slots(code.invoke(code.constant("pop")), Piece)
        with code.when(code.integer(piece["size"]) == size):  # it is still out, and still counted
            counters.add("allocations", 1)
            code.give(piece.ref)
        pieces = code.look_up(recycled, piece["size"])
        with code.when(pieces == 0):  # it is large, or the first of its size
            code.invoke(piece["release"], piece.ref)
        code.require(pieces != 0)
        code.status("PyList_Append", pieces, piece.ref)
        counters.add("live", -code.integer(piece["size"]))

    pieces = code.look_up(recycled, code.own("PyLong_FromLongLong", size))
    code.require(pieces != 0)
    count = code.call("PyList_Size", pieces)
    code.require(count > 0)
    last = code.own("PySequence_GetItem", pieces, count - 1)
    code.status("PySequence_DelItem", pieces, count - 1)
    counters.add("allocations", 1)
    excess = counters.add("live", size) - code.integer(counters["peak_live"])
    with code.when(excess > 0):
        counters["peak_live"] = counters["live"]
    code.give(last)


def with_shortcut(allocator: BinAllocator) -> BinAllocator:
    """It takes no lock: it stands aside while any thread is in a step, and is itself one step to all others."""
    constants = {"allocator": allocator, "counts": allocator._counts, "pop": allocator._released.pop}
    classes = BinAllocator, Piece, Statistics
    allocator.allocate = shortcut(allocator.allocate, _allocate, *classes, **constants)  # type: ignore[method-assign]
    return allocator
