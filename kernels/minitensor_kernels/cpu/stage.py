"""One run of one kernel, as a plan notes it down."""

from abc import ABC
from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor_kernels.cache import Kernel
from minitensor_kernels.plan import Plan

# Work is counted in elements that a simple loop would stream. Sharing less than this costs more than it saves.
GRAIN = 1 << 15
_PARTS_PER_THREAD = 8  # so that a thread that falls behind holds up little


class Stage(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Any]  # integers, Late values, and Kernels, which stand for their addresses
    parts: int


class StagedPlan(Plan, ABC):
    def __init__(self, threads: int) -> None:
        super().__init__()
        self.threads = threads
        self.stages: list[Stage] = []
        self.work = 0

    def parts_for(self, work: int, most_parts: int) -> int:
        """No more than the threads, or else as many for each."""
        parts = max(1, min(work // GRAIN, most_parts, _PARTS_PER_THREAD * self.threads))
        return parts - parts % self.threads or parts

    def add_stage(self, kernel: Kernel, arguments: Sequence[Any], work: int, most_parts: int) -> None:
        """The kernel's results must not depend on the number of parts."""
        self.stages.append(Stage(kernel, arguments, self.parts_for(work, most_parts)))
        self.work += work
