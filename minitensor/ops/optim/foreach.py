"""What ops over many tensors share: cutting a list into calls, and numbers that may lie in device memory."""

from collections import defaultdict
from collections.abc import Sequence

from minitensor.base.spec import Spec
from minitensor.core.tensor import Tensor
from minitensor.vm.runtime import can_spill
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan

Scalar = float | Tensor  # a tensor is 0-dim

MOST_TENSORS = 48  # in one call, and so on CUDA in one launch
_MOST_BYTES = 64 << 10  # in a call of several rows under a budget, whose floor is the largest call


def by_device_and_dtype(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    if len({(spec.device, spec.dtype) for spec in {x._spec for x in tensors}}) == 1:
        return [list(tensors)]
    alike = defaultdict(list)
    for x in tensors:
        alike[x._spec.device, x._spec.dtype].append(x)
    return list(alike.values())


def cut(tensors: Sequence[Tensor], width: int = 1, are_written: bool = True) -> list[slice]:
    """Runs of tensors on one device that may each be one call. Each has a row there of `width` tensors of its size.

    No result may depend on the cut, as it differs under a budget.
    """
    most = MOST_TENSORS
    if are_written and len({x._storage for x in tensors}) < len(tensors):
        most = 1  # tensors that share memory would race within a launch
    if len(tensors) < 2 or not can_spill(tensors[0]._spec.device):
        return [slice(start, start + most) for start in range(0, len(tensors), most)]
    starts, taken = [0], 0
    for place, x in enumerate(tensors):
        taken += (row := width * x._storage.vm.nbytes)
        if place > starts[-1] and (taken > _MOST_BYTES or place - starts[-1] == most):
            starts.append(place)
            taken = row
    return [*map(slice, starts, [*starts[1:], len(tensors)])]


def batches(tensors: Sequence[Tensor], width: int = 1, are_written: bool = True) -> list[list[Tensor]]:
    """`cut` for tensors of any devices and dtypes."""
    return [alike[run] for alike in by_device_and_dtype(tensors) for run in cut(alike, width, are_written)]


def check_scalars(specs: Sequence[Spec | None]) -> None:
    for spec in filter(None, specs):
        if spec.ndim:
            raise RuntimeError(f"expected a number or a 0-dim tensor, not {spec}")


def read_scalars(plan: Plan, scalars: Sequence[Expr | None], dtype: str) -> list[Expr | None]:
    """Numbers and 0-dim buffers, rounded alike. Buffers are cast once, ahead: float64 is slow on most GPUs."""
    casts = {x: plan.temporary(dtype, ()) for x in scalars if isinstance(x, Buffer) and x.dtype != dtype}
    if casts:
        plan.map({cast: x for x, cast in casts.items()})
    return [casts[x] if isinstance(x, Buffer) and x in casts else x and x.to(dtype) for x in scalars]
