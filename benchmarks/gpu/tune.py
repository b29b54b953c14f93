"""The cases of `make gpu-tune`: every likely tiling of each product in the models' steps, checked and then timed.

A product is timed within the calls that the Graph makes of it, as an epilogue changes which tile is best.
"""

import functools
import json
from collections import Counter, defaultdict
from unittest import mock

import minitensor as flow
from benchmarks.gpu import models, timing
from benchmarks.gpu.runner import Case
from minitensor.vm import runtime, verdicts
from minitensor.vm.runtime import prepare
from minitensor_kernels.cpu.linking import Place
from minitensor_kernels.cuda.hopper_gemm import tiling
from minitensor_kernels.cuda.launcher import GridPlan

TITLE = "Tilings"
_LEEWAY = 1.7  # how much slower than the best the model may think a tiling that is still tried
_LEAST_REPEATS = 4
_TOLERANCE = 1e-2  # of a result's norm. Another order of the sums may round each element the other way


def _executor():
    return runtime.cuda.executor(flow.device("cuda", 0))


def _random(spec):
    """Memory for an input. Those in float32 are positive, as they may be variances."""
    count = spec.extent // spec.dtype.itemsize
    if not spec.dtype.is_floating_point:
        return flow.zeros(count, dtype=spec.dtype, device="cuda")
    draws = flow.randn(count, device="cuda")
    return draws.abs() + 0.5 if spec.dtype is flow.float32 else draws.to(spec.dtype)


class Bench:
    """One call of a step, with several sets of random inputs."""

    def __init__(self, trial, call, operands):
        self._key, flat, self._inputs = (call.op, call.attrs), iter(operands), []
        for spec, tag in zip(call.inputs, call.tags, strict=True):
            given, offset = next(flat), next(flat) if spec and not spec.is_number else None
            self._key += (spec, tag, not (offset or 0) % 16)
            self._inputs.append(given if offset is None else spec)
        copies = max(timing.copies_past_the_cache(trial, call.traffic) - 1, 1)
        self._sets = [[_random(x) for x in call.inputs if x and not x.is_number] for _ in range(copies)]
        fresh = () if call.mutates else call.outputs
        for tensors in self._sets:
            tensors += map(_random, fresh)
        self._written = slice(0, call.mutates) if call.mutates else slice(-len(fresh), None)
        self._initial = [x.clone() for x in self._sets[0][self._written]]

    def work(self, sets):
        """The call as it is planned now, once on each of these sets."""
        call = prepare(self._key)
        workspace = flow.empty(call.workspace_size + 1, dtype=flow.uint8, device="cuda")
        tensors, calls = [workspace], []
        for each in sets:
            places, operands = (Place(len(tensors) + at, 0) for at in range(len(each))), []
            for x, spec in zip(self._inputs, call.inputs, strict=True):
                operands += [next(places), 0] if spec and not spec.is_number else [x]
            calls.append((call, [*operands, *places, Place(0, 0)]))
            tensors += each
        replay = _executor().join(calls, len(tensors))
        return timing.Work(lambda: replay([x._storage.vm for x in tensors]), len(sets))

    def results(self):
        written = self._sets[0][self._written]
        for x, initial in zip(written, self._initial, strict=True):
            x.copy_(initial)
        self.work(self._sets[:1]).enqueue()
        return [x.to(flow.float32, copy=True) for x in written]

    def repeated(self):
        return self.work(self._sets * -(-_LEAST_REPEATS // len(self._sets)))


def _calls_by_problem(make_graph):
    """For each product, the calls that hold it: their operands, and how often a step makes them."""
    problems, pending, choose, finish = {}, [], tiling.choose, GridPlan.finish

    def finishing(plan):
        problems[launch := finish(plan)] = set(pending)
        pending.clear()
        return launch

    with (
        mock.patch.object(tiling, "choose", lambda problem: pending.append(problem) or choose(problem)),
        mock.patch.object(GridPlan, "finish", finishing),
    ):
        routine = make_graph()._members.cache.plans()[0].layout.main
    counts, found = Counter(call.launch for call in routine.calls), defaultdict(dict)
    for call, operands in zip(routine.calls, routine._operands, strict=True):
        for problem in problems.get(call.launch, ()):
            found[problem][call.launch] = call, operands, counts[call.launch]
    return found


def _likely(problem):
    modelled = functools.partial(tiling.modelled_microseconds, problem)
    ranked = sorted(tiling.candidates(problem), key=modelled)
    return [each for each in ranked if modelled(each) <= _LEEWAY * modelled(ranked[0])]


def _forcing(problem, choice):
    choose = tiling.choose
    return mock.patch.object(tiling, "choose", lambda other: choice if other == problem else choose(other))


def _label(choice):
    return " ".join(map(str, [*choice.tile, choice.splits]))


def _tune(trial, problem, calls):
    choices, seconds, proven = trial.size(_likely(problem), _likely(problem)[:1]), Counter(), 0
    for call, operands, count in calls:
        bench = Bench(trial, call, operands)
        with verdicts.forcing("-wgmma_products"):
            expected, works = bench.results(), [bench.repeated()]
        for choice in choices:
            with _forcing(problem, choice):
                errors = [
                    (x - y).norm() <= _TOLERANCE * y.norm() for x, y in zip(bench.results(), expected, strict=True)
                ]
                assert not trial.has_values or all(errors), f"{call.op.name}, {problem.name}: {choice} is wrong"
                works.append(bench.repeated())
        old, *times = timing.race(trial, *works, rounds=3, round_seconds=3e-4)
        seconds.update({choice: count * time for choice, time in zip(choices, times, strict=True)})
        proven += count * old
    best, count = min(choices, key=seconds.get), sum(count for *_, count in calls)
    row = {"Product": problem.name, "Count": count, "Tiling": _label(best), "us": round(seconds[best] / count * 1e6, 1)}
    row |= {"By the model": round(seconds[choices[0]] / count * 1e6, 1), "On mma.sync": round(proven / count * 1e6, 1)}
    others = ", ".join(
        f"{_label(each)}: {seconds[each] / count * 1e6:.1f}" for each in sorted(choices, key=seconds.get)
    )
    trial.report(TITLE, row | {"All": others})


def _tune_all(trial, make_graph):
    found = _calls_by_problem(make_graph)

    def cost(problem):
        return sum(call.operations * count for call, _, count in found[problem].values())

    with trial.turn():
        for problem in sorted(found, key=cost, reverse=True):
            _tune(trial, problem, [*found[problem].values()])


def tune_step(trial, model, batch):
    _tune_all(trial, model(trial, batch).graph)


def tune_squares(trial):
    inputs = [
        flow.empty(side, side, dtype=flow.bfloat16, device="cuda") for side in trial.size((8192, 4096, 2048), [192])
    ]
    graph = flow.nn.Graph.trace(lambda *matrices: [x @ x for x in matrices])

    def compiled():
        graph._compile(*inputs)
        return graph

    _tune_all(trial, compiled)


def write_table(rows, path):
    """The library's table, with the tilings that these rows found best."""
    table = json.loads(tiling.TABLE.read_bytes())
    table |= {row["Product"]: [*map(int, row["Tiling"].split())] for row in rows if row["table"] == TITLE}
    lines = (f"  {json.dumps(name)}: {json.dumps(choice)}" for name, choice in sorted(table.items()))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


CASES = [Case(f"tune-{name}", tune_step, step, 150) for name, step in models.STEPS.items()]
CASES.append(Case("tune-squares", tune_squares))
