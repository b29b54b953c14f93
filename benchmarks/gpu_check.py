"""Run tests and then benchmarks on a real card, and write one report. Arguments: the report, and then pytest's."""

import importlib.metadata
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from threading import Timer

import minitensor as flow

# When each part must have ended, so that the whole takes under ten minutes whatever happens.
TESTS_DEADLINE, BENCHMARKS_DEADLINE, GRACE_SECONDS = 270, 580, 15


def describe_machine():
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    names = "numba", "numba-cuda", "cuda-bindings", "llvmlite", "numpy", "torch"
    return f"{flow.cuda.get_device_properties(0)}\n" + ", ".join(f"{name} {installed.get(name)}" for name in names)


def run_pytest(arguments, seconds, show):
    """Whether it passed."""
    command = [sys.executable, "-u", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    environment = os.environ | {"MINITENSOR_TEST_GPU": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        # An interrupt makes pytest print what it has so far, and a kill ends one that is stuck in the driver.
        timers = Timer(seconds - GRACE_SECONDS, run.send_signal, [signal.SIGINT]), Timer(seconds, run.kill)
        for timer in timers:
            timer.start()
        try:
            for line in run.stdout:
                show(line)
        finally:
            for timer in timers:
                timer.cancel()
    return run.returncode == 0


def main(report, *tests):
    start = time.monotonic()
    os.environ.pop("MINITENSOR_CUDA", None)
    try:
        machine = describe_machine()
    except RuntimeError as error:
        sys.exit(f"gpu-check needs a real card: {error}")
    Path(report).parent.mkdir(parents=True, exist_ok=True)
    suites = "benchmarks/test_speed.py", "benchmarks/test_cuda_card.py"
    benchmarks = *suites, "--benchmark-quiet", "--device=cuda", "--quick"
    tests, outcomes = (*tests, "--numprocesses=auto", "--maxprocesses=8", "--benchmark-disable"), []
    with Path(report).open("w") as file:

        def show(text):  # line by line, as a rented machine may be taken away at any time
            for stream in (sys.stdout, file):
                print(text, end="", file=stream, flush=True)

        show(f"{machine}\n")
        for title, arguments, end in ("Tests", tests, TESTS_DEADLINE), ("Benchmarks", benchmarks, BENCHMARKS_DEADLINE):
            show(f"\n# {title}\n\n")
            outcomes.append(run_pytest(arguments, start + end - time.monotonic(), show))
            show(f"\n{title} {'ran' if outcomes[-1] else 'FAILED'}\n")
    print(f"The report is in {report}")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
