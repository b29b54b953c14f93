"""Sums of the rows that runs of indices name, with a thread for each vector of each sum."""

from functools import partial
from typing import Any

from minitensor_kernels.bags import Bags, Variant, bag_totals
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.cuda.nests import add_nest, own_places
from minitensor_kernels.cuda.pointwise import vector_lanes
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.dtypes import widened
from minitensor_kernels.emit import Value


def add_bags(plan: GridPlan, job: Bags) -> None:
    (count, width), item = job.out.shape, job.out.itemsize
    lanes = vector_lanes([job.out, job.table], (item, item), [(1, (width * item, job.table.byte_strides[0]))])
    loops = [(count, (width * item, 8, 0)), (width // lanes, (lanes * item, 0, lanes * item))]
    kernel = Kernel("cuda.bags", "build", (job.variant, lanes))
    add_nest(plan, kernel, [job.out.address, job.bounds.address, 0], loops, {"words": job.words, "fault": plan.fault})


def build(thread: Thread, a: Any, variant: Variant, lanes: int) -> None:
    with own_places(thread, a) as (out, bounds, offset):

        def read(row: Value, _: Value) -> list[Value]:
            return [thread.load(row + offset, variant[0], lanes)]

        zeros = [thread.value(0, widened(variant[0])).splat(lanes)]
        thread.store(out, *bag_totals(a.words, bounds, variant, zeros, read, partial(thread.report_fault, a.fault)))
