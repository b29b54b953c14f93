"""Work that no single op asks for, described straight to a CUDA plan."""

import minitensor as flow
from minitensor.vm import runtime
from minitensor_kernels.cuda.plan import CudaPlan


def run(describe, *tensors):
    """`describe(plan, *buffers)` gets the tensors, which start their storages. Returns each launch's kernel family."""
    plan = CudaPlan(runtime.cuda.executor(tensors[0].device).queue, 0, tf32_matmul=False, tf32_convolution=False)
    describe(plan, *(plan.input(x.dtype.name, x.shape, x.stride()) for x in tensors))
    workspace = flow.empty(max(plan.workspace_size, 1), dtype=flow.uint8, device="cuda")
    operands = [word for x in tensors for word in (x._storage.vm, 0)]
    plan.finish()(operands + [workspace._storage.vm] * bool(plan.workspace_size))
    flow.cuda.synchronize()
    return [grid.kernel.family.removeprefix("cuda.") for grid in plan.grids]
