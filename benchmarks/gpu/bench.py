"""The cases of `make gpu-bench`, the most wanted first."""

from benchmarks.gpu import launches

CASES = [*launches.CASES]
