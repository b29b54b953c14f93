"""The bytes that each launch of a CUDA training step moves, counted with no GPU: `python -m benchmarks.traffic MODEL`.

Each address among a launch's arguments was taken from some view, and counts as that view's distinct elements, once.
So what is read and written counts twice, a copy inside an op counts like any other launch, and what a kernel reads
again does not count, as a cache may serve it. No kernel family has to declare anything, and nothing is compiled.

To count an older commit, copy this folder into a checkout of it, and run the command there.
"""

import argparse
import contextlib
import math
from collections import Counter
from typing import NamedTuple
from unittest import mock

import minitensor as flow
from benchmarks import workloads
from examples import gpt2
from minitensor.profiler.events import name_of
from minitensor.vision.models import resnet50
from minitensor.vm import runtime
from minitensor_kernels.cuda.emulator import EmulatedDriver
from minitensor_kernels.cuda.launcher import GridPlan, Queue
from minitensor_kernels.expression import Buffer, Late


class Launch(NamedTuple):
    op: str
    family: str
    nbytes: int


_sizes = {}  # by the id of an address: itself, so that the id stays its own, and the bytes of its view


def _sized(address, nbytes):
    """An equal address, which is known by the size of the view that it was taken from."""
    copy = Late(address.operands, address.constant, address.aligned)
    _sizes[id(copy)] = copy, nbytes
    return copy


def _size_of(address):
    return _sizes[id(address)][1] if id(address) in _sizes else 0


def _address_of(view):
    count = math.prod(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)
    return _sized(vars(view)["address"], count * view.itemsize)


def _addresses_in(argument):
    """A table may be filled up with copies of one row, which count once."""
    if isinstance(argument, Late):
        return [argument]
    parts = argument.values() if isinstance(argument, dict) else argument if isinstance(argument, list | tuple) else ()
    rows = {tuple(map(id, row)): row for row in map(_addresses_in, parts)}
    return [address for row in rows.values() for address in row]


def _bytes_in(arguments, family):
    sizes = sorted(map(_size_of, _addresses_in(arguments)))
    if family == "indexing" and len(sizes) > 1:
        sizes[-1] = sizes[-2]  # a lookup touches no more of its table than it is asked for
    return sum(sizes)


@contextlib.contextmanager
def counting():
    """On a GPU that runs nothing. Gives a dict that gets, for each prepared call's launch, its families and bytes."""
    by_grid, counts = {}, {}
    move, add, finish = Late.__add__, GridPlan.add_grid, GridPlan.finish
    address = property(_address_of, lambda view, value: vars(view).update(address=value))

    def adding(plan, kernel, blocks, named, *args, **kwargs):
        add(plan, kernel, blocks, named, *args, **kwargs)
        family = kernel.family.split(".")[1]
        by_grid[id(plan.grids[-1])] = family, _bytes_in(named, family)

    def finishing(plan):
        counts[launch := finish(plan)] = [by_grid[id(grid)] for grid in plan.grids]
        return launch

    with (
        runtime.using_driver(EmulatedDriver(total_memory=80 << 30, run_kernels=False, pooling=True)),
        mock.patch.object(Buffer, "address", address, create=True),
        mock.patch.object(Late, "__add__", lambda x, constant: _sized(move(x, constant), _size_of(x))),
        mock.patch.multiple(GridPlan, add_grid=adding, finish=finishing),
        mock.patch.object(Queue, "function", lambda *_: 0),
    ):
        yield counts


def launches_of(graph, counts):
    """Those of a Graph that was compiled while `counting`."""
    calls = graph._members.cache.base.layout.main.calls
    return [Launch(name_of(call), *launch) for call in calls for launch in counts.get(call.launch, ())]


def resnet50_step(batch=64):
    model = resnet50().cuda()
    graph = workloads.training_graph(flow, model, autocast=True)
    return graph, (flow.empty(batch, 3, 224, 224, device="cuda"), flow.empty(batch, dtype=flow.int64, device="cuda"))


def gpt2_step(batch=16):
    model = gpt2.GPT2(gpt2.Config(embd_pdrop=0, attn_pdrop=0, resid_pdrop=0)).cuda()
    graph = workloads.training_graph(flow, model, autocast="bfloat16", optimizer=flow.optim.AdamW(model.parameters()))
    return graph, (flow.empty(batch, 1025, dtype=flow.int64, device="cuda"),)


STEPS = {"resnet50": resnet50_step, "gpt2": gpt2_step}


def count(model):
    with counting() as counts:
        graph, inputs = STEPS[model]()
        graph._compile(*inputs)
        return launches_of(graph, counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=STEPS)
    launches, nbytes = Counter(), Counter()
    for launch in count(parser.parse_args().model):
        launches[launch[:2]] += 1
        nbytes[launch[:2]] += launch.nbytes
    for (op, family), size in nbytes.most_common():
        print(f"{size / 1e9:8.3f} GB {launches[op, family]:6} launches  {op}: {family}")
    print(f"{nbytes.total() / 1e9:8.3f} GB {launches.total():6} launches  in all")


if __name__ == "__main__":
    main()
