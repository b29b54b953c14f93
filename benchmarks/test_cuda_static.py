"""The CUDA kernels measured with no GPU: from their machine code, and from sampled blocks on the emulator."""

from collections import defaultdict

import pytest

import minitensor as flow
from benchmarks import hot_kernels
from benchmarks.gpu.launches import kernel_name
from benchmarks.targets import at_least, at_most
from minitensor.cuda import build
from minitensor.vm import runtime
from minitensor_kernels.cuda import inspection, toolchain
from minitensor_kernels.cuda.emulator import EmulatedDriver
from minitensor_kernels.cuda.emulator.limits import properties_of

pytest.importorskip("numba_cuda")

BATCH = 64
MOST_THREADS = {90: 2048, 86: 1536}  # on a multiprocessor
SECTOR_BYTES = 32  # the least that a GPU fetches
PRECISIONS = {"float32": None, "autocast": flow.float16}


def tensor_core_share(binaries):
    """The lowest share of HMMA among the instructions of the loop that holds them. wgmma needs few instructions."""
    loops = [hot_kernels.innermost_loop(binary, "HMMA") for binary in binaries if "mma.sync" in binary.ptx]
    return f"{min(loop.count('HMMA') / len(loop) for loop in loops):.0%}" if loops else ""


@pytest.mark.parametrize("architecture", MOST_THREADS)
@pytest.mark.parametrize("step", hot_kernels.STEPS)
def test_hot_kernels(step, architecture, report):
    """A row for the kernels that differ only in their variants, with the worst figure of each kind among them."""
    groups, room = defaultdict(dict), properties_of(divmod(architecture, 10), 0).shared_memory_per_block_optin
    for kernel, runs in hot_kernels.profiles_of(step, architecture).items():
        is_tiny = 0 < max(run.bytes_read for run in runs) < SECTOR_BYTES
        groups[kernel_name(kernel) + ", on single numbers" * is_tiny][toolchain.binary_of(kernel, architecture)] = runs
    for label, members in sorted(groups.items()):
        runs = [(binary, run) for binary in members for run in members[binary]]
        threads = min(run.block * inspection.resident_blocks(x, run.block, run.shared_bytes, room) for x, run in runs)
        conflicts = sum(sum(run.bank_conflicts.values()) for _, run in runs)
        row = {"Kernel": label, "Variants": len(members)}
        row |= {"Registers": max(inspection.resources(binary).registers for binary in members)}
        row |= {"Occupancy": f"{min(threads / MOST_THREADS[architecture], 1):.0%}"}
        row |= {"HMMA in its loop": tensor_core_share(members)}
        row |= {"Bank conflicts (0)": f"{conflicts} {'FAIL' if conflicts else 'pass'}"}
        row |= {"Bytes used (90%)": at_least(100 * min(run.load_efficiency for _, run in runs), 90, "%")}
        report(f"Kernels of {step} in a Graph, for sm_{architecture}", row)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_host_time(precision, benchmark, report):
    driver = EmulatedDriver(run_kernels=False, pooling=True)
    with runtime.using_driver(driver):
        step = build.resnet50_step(BATCH, PRECISIONS[precision])
        step(), step()
        before = driver.gpu(0).launches
        benchmark.pedantic(step, rounds=50)
    row = {"Precision": precision, "Launches": (driver.gpu(0).launches - before) // 50}
    milliseconds = at_most(benchmark.stats.stats.median * 1e3, 15, " ms")
    report(
        "The host's part of a ResNet-50 step, against a driver that does nothing", row | {"Time (15 ms)": milliseconds}
    )
