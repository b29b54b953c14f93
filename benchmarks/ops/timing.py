"""One side's part: it makes a case's inputs, and times each variant of the call."""

import functools
import time
import warnings

import numpy as np

from benchmarks.ops.cases import Variant, cases
from tests.ops.table.row import Library

_SECONDS = 0.01  # for each variant in each round
_LEAST_RUNS, _SHORTEST_RUN = 2, 2e-4


@functools.cache
def _by_name(size):
    return {row.name: row for row in cases(size)}


@functools.cache
def _library(api):
    return Library(api.nn.functional, api)


def _strided(x):
    """The same values, with the last two dimensions exchanged in memory and gaps between the lines."""
    if x.ndim < 2:
        return x.new_empty(*x.shape, 2)[..., 0].copy_(x)
    return x.new_empty(*x.shape[:-2], x.shape[-1], x.shape[-2] + 3)[..., :-3].mT.copy_(x)


def _work(api, row, arrays, variant):
    tensors = [api.from_numpy(array).clone() for array in arrays]
    tensors = [
        x if given.dtype else x.to(getattr(api, variant.dtype)) for x, given in zip(tensors, row.inputs, strict=True)
    ]
    if variant.layout == "strided":
        tensors[0] = _strided(tensors[0])
    forward = functools.partial(row.call, _library(api), *tensors)
    if variant.direction == "forward":
        return forward

    leaves = [tensors[place].requires_grad_() for place in row.variables]

    def outputs():
        return [y for y in row.run(tensors, _library(api)) if y.requires_grad]

    seeds = [api.rand(y.shape).to(y.dtype) for y in outputs()]
    return (lambda: api.autograd.grad(outputs(), leaves, seeds, allow_unused=True)) if seeds else None


def _best_seconds(work, clock):
    def run(count):
        start = clock()
        for _ in range(count):
            work()
        return (clock() - start) / count

    end, times = clock() + _SECONDS, [run(1)]
    count = max(1, int(_SHORTEST_RUN / max(times[0], 1e-6)))
    while clock() < end or (len(times) < _LEAST_RUNS and times[0] < 10 * _SECONDS):
        times.append(run(count))
    return min(filter(None, times))  # a thread's clock can stand still for a short run


def case(framework, size, name, variants):
    """The step gives the seconds of each variant, or why there are none."""
    api, row = framework.api, _by_name(size)[name]
    # With one thread, its own time is the whole time, and the machine's other work counts for little.
    clock = time.thread_time if api.get_num_threads() == 1 else time.perf_counter
    arrays = row.arrays(row.usual_dtype)
    warnings.simplefilter("ignore")

    def prepared(variant):
        try:
            if work := _work(api, row, [np.array(array) for array in arrays], Variant(*variant)):
                work()
        except Exception as error:
            return f"{type(error).__name__}: {error}".splitlines()[0]
        return work or "no gradient"

    works = list(map(prepared, variants))
    return lambda: [work if isinstance(work, str) else _best_seconds(work, clock) for work in works]
