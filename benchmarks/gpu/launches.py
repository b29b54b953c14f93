"""The time of each distinct launch in a model's step, as it runs inside the CUDA graph."""

import contextlib
import itertools
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple
from unittest import mock

import minitensor as flow
from benchmarks.gpu import timing
from minitensor.vm import runtime
from minitensor.vm.executor import Call, prepared
from minitensor.vm.fusion import FUSED
from minitensor_kernels.cuda import toolchain
from minitensor_kernels.cuda.launcher import Grid, GridPlan

_STEPS = 3
_LEAST_SHARE = 5e-4  # of the step, for a launch to have a row of its own
_MOST_SHAPES, _MOST_CHARACTERS = 3, 60


class Launch(NamedTuple):
    call: Call
    place: int  # among the call's launches
    grid: Grid


@contextlib.contextmanager
def noting_grids():
    """Gives the grids of each call that is prepared in the block, by the call's `launch`."""
    grids, finish = {}, GridPlan.finish

    def noting(plan):
        grids[launch := finish(plan)] = plan.grids
        return launch

    with mock.patch.object(GridPlan, "finish", noting):
        yield grids


def compile_step(training):
    """The Graph, and its launches in order."""
    with noting_grids() as grids:
        graph = training.graph()
    calls = graph._members.cache.plans()[0].layout.main.calls
    return graph, [Launch(call, *each) for call in calls for each in enumerate(grids.get(call.launch, ()))]


def kernel_name(kernel):
    return f"{kernel.family.removeprefix('cuda.')}{kernel.builder.removeprefix('build').replace('_', ' ')}"


def kernels_of(function):
    """Call it, and name the kernels of its ops."""
    prepared.clear()
    with noting_grids() as grids:
        function()
    return ", ".join(sorted({kernel_name(grid.kernel) for each in grids.values() for grid in each}))


def _op_name(call):
    steps = call.attrs[0] if call.op is FUSED else [call]
    return "+".join(step.op.name for step in steps)[:_MOST_CHARACTERS]


def _shapes(call):
    specs = [spec for spec in call.inputs if spec and spec.ndim]
    shapes = [*(str(spec) for spec in specs[:_MOST_SHAPES]), *(["..."] * (len(specs) > _MOST_SHAPES))]
    return f"{' '.join(shapes)} > {call.outputs[0]}".replace(", ", ",").replace("float", "f")


def _trace(step):
    """The name, start and end of each kernel of some steps, in nanoseconds. CUPTI sees every kernel of the process."""
    import torch

    with torch.autograd.profiler.profile(use_cpu=False, use_device="cuda", use_kineto=True) as profile:
        for _ in range(_STEPS + 1):
            step()
        flow.cuda.synchronize()
    events = [event for event in profile.kineto_results.events() if event.name().startswith("cuda_")]
    events.sort(key=lambda event: event.start_ns())
    return [(event.name(), event.start_ns(), event.start_ns() + event.duration_ns()) for event in events]


def charges(names, trace):
    """The median nanoseconds of each of a step's kernels, over the whole steps in a trace.

    A kernel that starts early overlaps the one before. So each is charged from that one's end to its own, which also
    counts the gap between them, and the charges add up to the step.
    """
    seen, steps, at = [name for name, _, _ in trace], [], 0
    while at + len(names) <= len(trace):
        if seen[at] == names[0] and seen[at : at + len(names)] == names:
            ends = [trace[at][1], *(end for _, _, end in trace[at : at + len(names)])]
            steps.append([after - before for before, after in itertools.pairwise(ends)])
            at += len(names)
        else:
            at += 1
    if not steps:
        raise RuntimeError(f"the profiler's {len(trace)} kernels hold no whole step of {len(names)}")
    return [statistics.median(times) for times in zip(*steps, strict=True)]


def _report_totals(trial, title, head, labels, microseconds):
    counts, totals = Counter(labels), Counter()
    for label, time in zip(labels, microseconds, strict=True):
        totals[label] += time
    for label, total in totals.most_common():
        share = f"{total / totals.total():.1%}"
        trial.report(title, {head: label, "Launches": counts[label], "Total us": round(total), "Share": share})


def _report_launches(trial, title, launches, microseconds):
    """The rates are the whole op's: its operations, and its inputs' and outputs' bytes, over all its launches."""
    times, op_times, step = defaultdict(list), Counter(), sum(microseconds)
    for (call, place, _), time in zip(launches, microseconds, strict=True):
        times[call.launch, place].append(time)
        op_times[call.launch] += time
    distinct = {(launch.call.launch, launch.place): launch for launch in launches}
    for key, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        (call, place, grid), op_microseconds = distinct[key], op_times[key[0]] / len(each)
        if sum(each) >= _LEAST_SHARE * step:
            row = {"Total us": round(sum(each)), "Count": len(each), "us": round(statistics.mean(each), 1)}
            row |= {"Op": _op_name(call), "Launch": place + 1, "Kernel": kernel_name(grid.kernel)}
            row |= {"Blocks": f"{grid.blocks}x{grid.threads}", "Shared KiB": grid.shared_bytes >> 10}
            row |= {"Op's TFLOP/s": round(call.operations / op_microseconds / 1e6)}
            row |= {"Op's GB/s": round(call.traffic / op_microseconds / 1e3), "Shapes": _shapes(call)}
            trial.report(title, row)


def profile(trial, model, batch):
    training = model(trial, batch)
    graph, launches = compile_step(training)
    architecture = runtime.cuda.executor(flow.device("cuda", 0)).queue.architecture
    names = [toolchain.binary_of(launch.grid.kernel, architecture).name for launch in launches]
    trial.take_turn()
    (seconds,) = timing.race(trial, timing.Work(lambda: graph(*training.inputs)), rounds=3)
    row = {"Step": training.title, "ms": round(seconds * 1e3, 2), "Launches": len(launches)}
    trial.report("Steps, by events", row | {"Loss": round(graph(*training.inputs).item(), 4)})
    made_up = [(name, place, place + 1) for place, name in enumerate(names)]
    trace = _trace(lambda: graph(*training.inputs)) if trial.on_gpu else made_up
    microseconds = [nanoseconds / 1e3 for nanoseconds in charges(names, trace)]
    title = f"{training.title}: {sum(microseconds) / 1e3:.2f} ms under the profiler"
    kernels, ops = [kernel_name(x.grid.kernel) for x in launches], [_op_name(x.call) for x in launches]
    _report_totals(trial, f"{title}, by kernel", "Kernel", kernels, microseconds)
    _report_totals(trial, f"{title}, by op", "Op", ops, microseconds)
    _report_launches(trial, f"{title}, by launch", launches, microseconds)
