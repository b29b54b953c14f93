"""The self-check's command, with a fault planted in a family: `python -m tests.cuda.planted FAULT FAMILY INDEX`."""

import os
import sys

from minitensor.cuda import checks, self_check
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import hopper, pointwise
from minitensor_kernels.cuda.plan import CudaPlan

FAMILY = "early_starts"


def build_stuck(thread, args):
    with thread.as_long_as(
        lambda: thread.instruction("ld.volatile.global.b64 $0, [$1];", ["int64"], [args.at])[0] == 0
    ):
        pass


def build_giving_up(thread, args):
    thread.store(args.at, hopper.STUCK_TAG)


def with_fault(fault):
    """A `CudaPlan.map` that has the fault wherever the family is allowed."""

    def map_(plan, assignments):
        is_faulty = plan.queue.allows(FAMILY)
        if is_faulty and fault == "wrong":
            assignments = {target: value + 1 for target, value in assignments.items()}
        pointwise.add_map(plan, assignments)
        if is_faulty and fault in ("stuck", "giving_up"):
            plan.add_grid(Kernel("planted", f"build_{fault}"), 1, {"at": plan.queue.fault_record}, threads=32)

    return map_


def main(fault, *arguments):
    with open(os.environ["CHECKS_RUN"], "a") as file:
        print(fault, file=file)
    sys.modules["minitensor_kernels.planted"] = sys.modules[__name__]
    CudaPlan.map = with_fault(fault)
    self_check.checks_of = lambda family: [checks.chain(1 << 17 if fault == "no room" else 33, 2)]
    if fault == "no room":
        checks._small_integers = lambda dtype, *shape: checks.randn(1).to("cuda").expand(shape)
    if fault == "stuck":
        self_check._MOST_SECONDS = 1
    self_check.main(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
