"""Resampling, with a thread for each vector of channels of each output."""

from typing import Any

from minitensor_kernels import layout, resampling
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.cuda.nests import add_nest, own_places
from minitensor_kernels.cuda.pointwise import vector_lanes
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Late
from minitensor_kernels.resampling import Resampling, blended, finished


def add_records(plan: GridPlan, name: str, variant: tuple[object, ...], words: list[int | Late], count: int) -> None:
    add_nest(plan, Kernel("cuda.resampling", "build_records", (name, *variant)), [0], [(count, (1,))], {"words": words})


def build_records(thread: Thread, a: Any, name: str, *variant: object) -> None:
    with own_places(thread, a) as (number,):
        resampling.RECORDS[name](thread, number, a.words, *variant)


def add_job(plan: GridPlan, job: Resampling) -> None:
    tables, item, axes = [table for table, _ in job.axes], job.x.itemsize, range(len(job.axes))
    strides = [(1, (job.channels * item, step)) for step in [*(x for _, (x,) in job.planes), *(x for _, x in job.axes)]]
    lanes = vector_lanes([job.out, job.x], (item, item), strides)
    loops = [(size, (step, *[0] * len(axes))) for size, (step,) in job.planes]
    loops += [(x.outputs, (0, *(x.pitch * (other == axis) for other in axes))) for axis, x in enumerate(tables)]
    loops += [(job.channels // lanes, (lanes * item, *[0] * len(axes)))] * (job.channels > lanes)
    out_steps = layout.dense_strides([size for size, _ in loops])
    loops = [(size, (step * lanes * item, *steps)) for (size, steps), step in zip(loops, out_steps, strict=True)]
    starts = [job.out.address, job.x.address, *(table.address for table in tables)]
    named = {"steps": [step for _, step in job.axes], "bits": tables[-1].end}
    dtype = job.x.dtype if job.dtype else f"uint{8 * item}"
    add_nest(plan, Kernel("cuda.resampling", "build", (dtype, job.dtype, lanes)), starts, loops, named)


def build(thread: Thread, a: Any, dtype: str, summed: str | None, lanes: int) -> None:
    def read(address: Value) -> list[Value]:
        return [thread.load(address, dtype, lanes).to(summed or dtype)]

    with own_places(thread, a) as (out, x, *records):
        *earlier, last = zip(records, a.steps, strict=True)
        (total,) = blended([last, *earlier], x, read, [thread.value(0, summed).splat(lanes)] if summed else None)
        thread.store(out, finished(total, dtype, thread.load(a.bits).to("int32") if summed == "int32" else None))
