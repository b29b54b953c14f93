"""A CUDA driver that runs each kernel's PTX on the CPU, and checks it as it goes.

    host side     GPU, streams, graphs, memory, reservation, tensor_maps, machine; `idle` is the GPU that runs nothing
    translation   parser -> translation (writer, integers, floats, transfers, control, hopper) -> program
    runtime       Numba source, which `runtime` compiles once: scheduler; barriers, mbarriers, warps, warpgroups, bulk
                  and rounding execute; checks, shared, ordering and counters watch

It does not see races in global memory (though `reverse` exposes some), overruns that stay inside one allocation, bugs
in ptxas, or the exact rounding of tensor-core sums and of `.approx` instructions.
"""

from minitensor_kernels.cuda.emulator.driver import EmulatedDriver
from minitensor_kernels.cuda.emulator.gpu import EmulatedGpu
from minitensor_kernels.cuda.emulator.idle import IdleGpu
from minitensor_kernels.cuda.emulator.machine import LaunchProfile

__all__ = ["EmulatedDriver", "EmulatedGpu", "IdleGpu", "LaunchProfile"]
