"""The CUDA kernels measured with no card: from their sm_90 code, and from sampled blocks on the emulator."""

import importlib.metadata
import re
import subprocess
from collections import defaultdict

import pytest

import minitensor as flow
from benchmarks.targets import at_least, at_most
from minitensor.cuda import build
from minitensor.vm import runtime
from minitensor_kernels.cuda import inspection, toolchain
from minitensor_kernels.cuda.emulator import EmulatedDriver

pytest.importorskip("numba_cuda")

BATCH = 64
SECTOR_BYTES = 32  # the least that a card fetches
PRECISIONS = {"float32": None, "autocast": flow.float16}


def occupancy(registers, threads, shared_bytes):
    """The share of an H100 multiprocessor's 2,048 threads that can be resident."""
    by_registers = 4 * (16384 // (32 * -(-registers // 8) * 8)) // (threads // 32)
    return min(by_registers, (228 << 10) // (shared_bytes + 1024), 2048 // threads, 32) * threads / 2048


def tensor_core_share(binary, folder):
    """HMMA instructions among those of the loop that holds them."""
    tool = next(path for path in importlib.metadata.files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm")
    (folder / "kernel.cubin").write_bytes(binary.cubin)
    sass = subprocess.run(
        [tool.locate(), "-c", folder / "kernel.cubin"], capture_output=True, text=True, check=True
    ).stdout
    loops = [sass[sass.index(f"{jump[1]}:") : jump.end()] for jump in re.finditer(r"BRA\S* .*`\((\.L_x_\d+)\)", sass)]
    instructions = re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\w+)", min((loop for loop in loops if "HMMA" in loop), key=len))
    return instructions.count("HMMA") / len(instructions)


def describe(kernel):
    outline, _, *variant = kernel.variant
    family = kernel.family.removeprefix("cuda.")
    if family == "gemm":
        tile, dtype, deep_chunks, *_ = variant
        role = {(True, True): "forward", (True, False): "input gradient", (False, False): "weight gradient"}[
            deep_chunks
        ]
        engine = "FMA" if kernel.builder == "build_by_fma" else "TF32" if dtype == "float32" else dtype
        return f"gemm {engine} {tile[0]}x{tile[1]}, " + (
            f"convolution {role}" if "'image'" in repr(outline) else "matmul"
        )
    if family == "pooling":
        return f"pooling {variant[0][0]}"
    return "pointwise, many tensors" if kernel.builder == "build_many" else family


def test_hot_kernels(tmp_path, report):
    """A row for the kernels that differ only in their operands, with the worst figure of each kind among them."""
    driver = EmulatedDriver(total_memory=80 << 30, pooling=True)
    card = driver.card(0)
    card.profile, card.sample_blocks = [], 2
    with runtime.using_driver(driver):
        stream = runtime.cuda.executor(flow.device("cuda", 0)).streams.compute
        for half in PRECISIONS.values():
            build.resnet50_step(BATCH, half)()
            card.synchronize_stream(stream)
        binaries = {kernel: toolchain.binary_of(kernel, 90) for kernel in build.loaded_kernels()}

    launches, groups = defaultdict(list), defaultdict(list)
    for launch in card.profile:
        launches[launch.name].append(launch)
    for kernel, binary in binaries.items():
        is_tiny = 0 < max(launch.bytes_read for launch in launches[binary.name]) < SECTOR_BYTES
        groups[describe(kernel) + ", on single numbers" * is_tiny].append(binary)
    for label, members in sorted(groups.items()):
        runs = [(inspection.resources(binary).registers, run) for binary in members for run in launches[binary.name]]
        used = min(
            sum(run.bytes_read for run in launches[binary.name]) / fetched
            for binary in members
            if (fetched := sum(run.bytes_fetched for run in launches[binary.name]))
        )
        share = min(tensor_core_share(binary, tmp_path) for binary in members) if "mma.sync" in members[0].ptx else None
        lowest = min(occupancy(registers, run.block, run.shared_bytes) for registers, run in runs)
        conflicts = sum(sum(run.bank_conflicts.values()) for _, run in runs)
        report(
            f"Kernels of a ResNet-50 step at batch {BATCH}, for sm_90",
            {
                "Kernel": label,
                "Variants": len(members),
                "Registers": max(registers for registers, _ in runs),
                "Occupancy": f"{lowest:.0%}",
                "Tensor cores (40%)": ""
                if not share
                else at_least(100 * share, 40, "%")
                if "float16 128x256" in label
                else f"{share:.0%}",
                "Bank conflicts (0)": f"{conflicts} {'FAIL' if conflicts else 'pass'}",
                "Bytes used (90%)": at_least(100 * used, 90, "%"),
            },
        )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_host_time(precision, benchmark, report):
    driver = EmulatedDriver(run_kernels=False, pooling=True)
    with runtime.using_driver(driver):
        step = build.resnet50_step(BATCH, PRECISIONS[precision])
        step(), step()
        before = driver.card(0).launches
        benchmark.pedantic(step, rounds=50)
    row = {"Precision": precision, "Launches": (driver.card(0).launches - before) // 50}
    milliseconds = at_most(benchmark.stats.stats.median * 1e3, 15, " ms")
    report(
        "The host's part of a ResNet-50 step, against a driver that does nothing", row | {"Time (15 ms)": milliseconds}
    )
