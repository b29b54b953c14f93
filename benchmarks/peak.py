"""The machine's arithmetic peak, measured."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
from llvmlite import ir

import minitensor as flow
from benchmarks.sides import Side
from benchmarks.workloads import GPU_OP_REPEATS
from minitensor_kernels import emit
from minitensor_kernels.cpu import compiler, target

_CHAINS, _STEPS = 12, 20_000_000  # enough independent sums to hide the latency of every multiplier


def _multiply_adds(lanes):
    """entry(memory) touches memory only before and after its loop."""
    module = ir.Module()
    with emit.function(module, compiler.ENTRY, 1) as (code, (memory,)):
        factor, *starts = (code.load(memory + 4 * lanes * place, "float32", lanes) for place in range(_CHAINS + 1))
        totals = list(map(code.variable, starts))
        with code.loop(0, _STEPS):
            for total in totals:
                total.value = code.intrinsic("fmuladd", factor, factor, total.value)
        for place, total in enumerate(totals):
            code.store(memory + 4 * lanes * place, total.value)
    return module


def of_processor():
    """float32 FLOP/s of fused multiply-adds in registers, on every core. The best of several runs."""
    lanes, cores, machine = (
        target.host().vector_bytes // 4,
        flow.get_num_threads(),
        compiler.target_machine(target.host()),
    )
    with llvm.create_mcjit_compiler(compiler.optimise(_multiply_adds(lanes), "peak", machine), machine) as engine:
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("peak"))
        seconds = []
        with ThreadPoolExecutor(cores) as pool:
            for _ in range(20):
                start = time.perf_counter()
                list(pool.map(run, [ctypes.create_string_buffer(4 * lanes * (_CHAINS + 1)) for _ in range(cores)]))
                seconds.append(time.perf_counter() - start)
    return 2 * lanes * _CHAINS * _STEPS * cores / min(seconds)


def of_gpu(side=8192):
    """FLOP/s of cuBLAS on a large float16 product, which is as near as a program gets to the tensor cores' peak."""
    with Side("default") as peer:
        peer.set_up("gpu_op", "a @ b", (side, side), "float16")
        return GPU_OP_REPEATS * 2 * side**3 / min(peer.step(3)[0])
