"""The processor that kernels are compiled for. `MINITENSOR_CPU` holds an x86 host to a smaller instruction set."""

import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def multiplies_bfloat16(self) -> bool:
        return "+avx512bf16" in self.features.split(",")


# name: (LLVM's processor, the host feature that it needs, vector bytes)
_X86_LEVELS = {"avx2": ("x86-64-v3", "avx2", 32), "sse4": ("x86-64-v2", "sse4.2", 16)}


@functools.cache
def host() -> Target:
    triple, features = llvm.get_process_triple(), llvm.FeatureMap()
    with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system
        features = llvm.get_host_cpu_features()
    if level := os.environ.get("MINITENSOR_CPU"):
        offered = [name for name, (_, feature, _) in _X86_LEVELS.items() if features.get(feature)]
        if level not in offered:
            raise ValueError(f"MINITENSOR_CPU is {level!r}; leave it unset, or choose from {offered} on this processor")
        cpu, _, vector_bytes = _X86_LEVELS[level]
        return Target(triple, cpu, "", vector_bytes, 16)
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    registers = 32 if vector_bytes == 64 or not triple.startswith("x86") else 16
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)


@functools.cache
def level2_cache_bytes() -> int:
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return 1 << 20
