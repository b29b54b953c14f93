"""The runner behind `make gpu-check`, `gpu-bench` and `gpu-tune`, with the emulator standing in for the GPU."""

import itertools
import os
import time

import pytest

from benchmarks.gpu import launches, runner
from benchmarks.gpu.runner import Case
from tests.support import ROOT, run_python

pytest.importorskip("numba_cuda")


def takes_turns(trial):
    for _ in range(2):
        with trial.turn():
            start = time.monotonic()
            time.sleep(0.05)
            trial.report("Turns", {"start": start, "end": time.monotonic()})


def hangs(trial):
    trial.take_turn()
    trial.report("Kept", {"before": "the hang"})
    time.sleep(600)


def dies(trial):
    trial.take_turn()
    os._exit(1)


def raises(trial):
    with trial.turn():
        raise ValueError("a planted error")


CASES = [Case("hangs", hangs, seconds=3), Case("dies", dies), Case("raises", raises)]
CASES += [Case(f"turns-{number}", takes_turns) for number in range(2)]

COMMAND = f"""
    import argparse, pathlib, sys
    from benchmarks.gpu import __main__ as command, runner
    from {__name__} import CASES

    options = dict(command="check", patterns=[], architecture=90, workers=5, seconds=200)
    cases = [case for case in CASES if case.name not in sys.argv]
    print(command.run(argparse.Namespace(mode=runner.Mode.GPU, **options), cases, pathlib.Path(sys.argv[1])))
"""


@pytest.mark.slow
def test_a_case_costs_no_other_and_a_second_run_skips_what_is_done(tmp_path):
    options = {"cwd": ROOT, "env": {"MINITENSOR_CUDA": "emulated"}}
    assert run_python(COMMAND, tmp_path, **options).endswith("False\n")
    records = runner.read_results(path := tmp_path / "gpu-check.jsonl")
    assert "limit of 3 s" in records["hangs"]["error"]
    assert records["hangs"]["rows"] == [{"table": "Kept", "before": "the hang"}]
    assert "died" in records["dies"]["error"]
    assert "a planted error" in records["raises"]["error"]
    turns = sorted((row["start"], row["end"]) for number in range(2) for row in records[f"turns-{number}"]["rows"])
    assert len(turns) == 4
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(turns))

    with path.open("a") as file:
        file.write('{"case": "cut sh')
    again = run_python(COMMAND, tmp_path, "hangs", "dies", **options)
    assert "# raises" in again
    assert "# turns" not in again
    assert "2 of 3 cases are done" in again


def test_overlapping_kernels_are_charged_from_one_end_to_the_next():
    step = [("a", 0, 10), ("b", 4, 25), ("a", 27, 30)]
    trace = [("b", -9, -8), *step, ("copy", 31, 32), *((name, start + 50, end + 50) for name, start, end in step)]
    assert launches.charges(["a", "b", "a"], trace) == [10, 15, 5]
    with pytest.raises(RuntimeError, match="no whole step"):
        launches.charges(["a", "a"], trace)
