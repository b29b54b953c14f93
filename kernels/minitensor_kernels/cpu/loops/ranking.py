"""The leading elements of each row, by a heap of their indices whose root is the one that ranks last."""

from typing import Any

import llvmlite.binding as llvm

from minitensor_kernels.cpu.loops.support import compile_kernel, helper, pointer_to, reader, words
from minitensor_kernels.cpu.ranking import Ranking
from minitensor_kernels.dtypes import ITEMSIZE

_read_ranking = reader(Ranking)


@helper
def _ranks_after(row: Any, i: int, j: int, largest: int) -> bool:
    a, b = (row[j], row[i]) if largest else (row[i], row[j])
    if a == b or (a != a and b != b):
        return i > j
    return a > b or a != a


@helper
def _sift_down(heap: Any, size: int, parent: int, row: Any, largest: int) -> None:
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and _ranks_after(row, heap[child + 1], heap[child], largest):
            child += 1
        if not _ranks_after(row, heap[child], heap[parent], largest):
            return
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child


def build(dtype: str) -> llvm.ModuleRef:
    at, item = pointer_to(dtype), ITEMSIZE[dtype]

    def kernel(args: int, part: int, parts: int) -> None:
        job = _read_ranking(args)
        for number in range(job.rows * part // parts, job.rows * (part + 1) // parts):
            row, heap = at(job.x + number * job.length * item), words(job.indices + number * job.kept * 8)
            for i in range(job.kept):
                heap[i] = i
            for parent in range(job.kept // 2 - 1, -1, -1):
                _sift_down(heap, job.kept, parent, row, job.largest)
            for i in range(job.kept, job.length):
                if _ranks_after(row, heap[0], i, job.largest):
                    heap[0] = i
                    _sift_down(heap, job.kept, 0, row, job.largest)
            for size in range(job.kept - 1, 0, -1):
                heap[0], heap[size] = heap[size], heap[0]
                _sift_down(heap, size, 0, row, job.largest)

    return compile_kernel(kernel)
