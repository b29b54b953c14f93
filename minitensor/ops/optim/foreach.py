"""What ops over many tensors share: cutting a list into calls, and numbers that may lie in device memory."""

from collections import defaultdict
from collections.abc import Sequence

from minitensor.base.spec import Spec
from minitensor.core.tensor import Tensor
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan

Scalar = float | Tensor  # a tensor is 0-dim

MOST_TENSORS = 48  # in one call, and so on CUDA in one launch


def by_device_and_dtype(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    alike = defaultdict(list)
    for x in tensors:
        alike[x._spec.device, x._spec.dtype].append(x)
    return list(alike.values())


def targets_per_call(targets: Sequence[Tensor]) -> int:
    """Tensors that share memory would race within a launch, so those take turns."""
    return MOST_TENSORS if len({x._storage for x in targets}) == len(targets) else 1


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
