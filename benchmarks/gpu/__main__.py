"""Checks, benchmarks and tuning on a real GPU: `python -m benchmarks.gpu bench`."""

import argparse
import contextlib
import fnmatch
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import minitensor as flow
from benchmarks.gpu import bench, check, runner, tune
from benchmarks.gpu.runner import Mode
from benchmarks.tables import format_tables
from minitensor_kernels.cuda.hopper_gemm import tiling

COMMANDS = {"check": check.CASES, "bench": bench.CASES, "tune": tune.CASES}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("patterns", nargs="*", help="run these cases, done or not: names, or such as 'gemm-*'")
    for mode in (Mode.REHEARSE, Mode.PREBUILD):
        parser.add_argument(f"--{mode.name.lower()}", dest="mode", action="store_const", const=mode, help=mode.value)
    parser.add_argument("--list", action="store_true", help="only name the cases")
    parser.add_argument("--architecture", type=int, default=90, help="to rehearse or prebuild for (default: 90)")
    parser.add_argument("--out", type=Path, default="build", help="the folder for the results (default: build)")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="cases under way at once")
    parser.add_argument("--seconds", type=float, default=460, help="stop after so long on a GPU (default: 460)")
    parser.set_defaults(mode=Mode.GPU)
    return parser.parse_intermixed_args()


def chosen(cases, patterns):
    if unknown := [pattern for pattern in patterns if not fnmatch.filter([case.name for case in cases], pattern)]:
        sys.exit(f"no case is named {unknown[0]}: see --list")
    return [case for case in cases if not patterns or any(fnmatch.fnmatch(case.name, each) for each in patterns)]


def lowest_ratios(rows):
    """A row for each table that has a target."""
    marks = defaultdict(list)
    for row in rows:
        if str(row.get("Ratio")).endswith(("pass", "FAIL")):
            marks[row["table"]].append(row["Ratio"])
    return [
        {"table": "Targets", "Work": title, "Met": f"{sum(x.endswith('pass') for x in each)} of {len(each)}"}
        | {"Lowest ratio": min(each, key=lambda mark: float(mark.partition("x")[0]))}
        for title, each in marks.items()
    ]


def keep_tilings(rows, folder):
    """Beside the results too, as the checkout may not come back from that machine."""
    tune.write_table(rows, table := folder / tiling.TABLE.name)
    with contextlib.suppress(OSError):
        shutil.copyfile(table, tiling.TABLE)
    print(f"\nThe table of tilings is in {table}, and belongs in {tiling.TABLE}")


def run(args, cases, folder):
    """Whether every case has passed."""
    folder.mkdir(parents=True, exist_ok=True)
    path, on_gpu = folder / f"gpu-{args.command}.jsonl", args.mode is Mode.GPU
    earlier = {} if args.patterns else runner.read_results(path)
    pending = [case for case in cases if case.name not in earlier]
    pending += [case for case in cases if case.name in earlier and earlier[case.name]["error"]]
    limit = args.seconds if on_gpu else float("inf")
    preload = ["torch"] if args.command == "bench" and args.mode is not Mode.PREBUILD else []
    options = {"architecture": args.architecture, "workers": args.workers, "seconds": limit, "preload": preload}
    runner.run(pending, path, args.mode, **options)
    records = runner.read_results(path)
    failed = [case.name for case in cases if case.name not in records or records[case.name]["error"]]
    if on_gpu:
        gpus = ", ".join({record["gpu"] for record in records.values() if record["gpu"]})
        rows = [row for record in records.values() for row in record["rows"]]
        summary = f"\n# {gpus}\n{format_tables(lowest_ratios(rows))}"
        path.with_suffix(".md").write_text(summary + format_tables(rows))
        print(summary, end="")
        if args.command == "tune":
            keep_tilings(rows, folder)
        print(f"\nThe results are in {path}, and as tables in {path.with_suffix('.md')}")
    print(f"{len(cases) - len(failed)} of {len(cases)} cases are done" + "".join(f"\n  not {name}" for name in failed))
    return not failed


def main():
    args = parse_arguments()
    os.environ.pop("MINITENSOR_CUDA", None)
    cases = chosen(COMMANDS[args.command], args.patterns)
    if args.list:
        print("\n".join(case.name for case in cases))
        return
    if args.mode is Mode.GPU:
        try:
            print(f"{len(cases)} cases for {flow.cuda.get_device_name(0)}", flush=True)
        except RuntimeError as error:
            sys.exit(f"error: this needs a real GPU, or else --rehearse: {error}")
    with tempfile.TemporaryDirectory() as scratch:  # what no GPU measured is not kept
        sys.exit(not run(args, cases, args.out if args.mode is Mode.GPU else Path(scratch)))


if __name__ == "__main__":
    main()
