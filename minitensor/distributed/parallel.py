"""Data parallelism: each rank trains its own copy of a model on its own samples."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minitensor.base import devices, mode
from minitensor.base.nesting import map_leaves
from minitensor.core.tensor import Tensor
from minitensor.distributed import communicator, reducer
from minitensor.distributed import process_group as groups
from minitensor.distributed.buckets import Bucket, GradientBucket, ValueBucket
from minitensor.env import get_world_size
from minitensor.module.module import Module

_NAME = "DistributedDataParallel"
_DEFAULT_BUCKET_MB = 25


class DistributedDataParallel(Module):
    """Wraps `module` so that backward leaves on every rank the mean of all the ranks' gradients.

    Every rank must make it, and then takes rank 0's parameters and buffers, unless `init_sync` is off. Each backward
    that averages hands out rank 0's buffers again, unless `forward_sync_buffers` is off; `broadcast_buffers=False`
    leaves them alone throughout. Forward never waits for another rank. Gradients travel in buckets of `bucket_cap_mb`
    MiB, and `gradient_as_bucket_view` leaves them there.

    Inputs are moved to a GPU that `device_ids` names. Unused parameters are always allowed, so
    `find_unused_parameters` and `static_graph` change nothing; nor do `output_device`, `dim` and `check_reduction`.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[devices.DeviceLike] | None = None,
        output_device: devices.DeviceLike | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: groups.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        forward_sync_buffers: bool | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(f"{_NAME}: expected an nn.Module, not {type(module).__name__}")
        if process_group is not None:
            groups.resolve(_NAME, process_group)
        megabytes = _DEFAULT_BUCKET_MB if bucket_cap_mb is None else bucket_cap_mb
        if not isinstance(megabytes, int | float) or not 0 <= megabytes < math.inf:
            raise ValueError(f"{_NAME}: bucket_cap_mb must be a finite number from 0 up, not {bucket_cap_mb!r}")
        self.module, self.device_ids = module, _gpu_of(module, device_ids)
        self.output_device, self.dim = output_device, dim
        shares_buffers = broadcast_buffers is None or bool(broadcast_buffers)
        self.broadcast_buffers = shares_buffers if forward_sync_buffers is None else bool(forward_sync_buffers)
        self.gradient_as_bucket_view = bool(gradient_as_bucket_view)
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.bucket_bytes_cap = int(megabytes * 2**20)
        self.require_backward_grad_sync = True
        if get_world_size() == 1:
            return
        mode.side_effect(f"a {_NAME} cannot be made")
        _check_alike(self._description(bool(init_sync), shares_buffers))
        reducer.register(self)
        if init_sync:
            state = [*module.parameters(), *(module.buffers() if shares_buffers else ())]
            reducer.Reduction(ValueBucket.all_for(state, self.bucket_bytes_cap)).finish(one_at_a_time=True)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            home = next(self.module.parameters()).device
            args, kwargs = map_leaves(lambda x: x.to(home) if isinstance(x, Tensor) else x, (args, kwargs))
        result, now = self.module(*args, **kwargs), mode.current()
        if now.grad_enabled and get_world_size() > 1 and not now.is_rerun:
            reducer.note_forward(self, result, now.interceptor.syncs_grads(bool(self.require_backward_grad_sync)))
        return result

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of a forward pass in this block stay on their rank, and are averaged with those of the next."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def extra_repr(self) -> str:
        return f"world_size={get_world_size()}"

    def _buckets(self, taken: Container[Tensor]) -> list[Bucket]:
        modules, cap = list(self.module.modules()), self.bucket_bytes_cap

        def members(registry: str) -> list[Tensor]:
            found = dict.fromkeys(x for module in modules for x in getattr(module, registry).values())
            return [x for x in found if x is not None and x not in taken]

        buckets = GradientBucket.all_for(members("_parameters"), cap, get_world_size(), self.gradient_as_bucket_view)
        return buckets + (ValueBucket.all_for(members("_buffers"), cap) if self.broadcast_buffers else [])

    def _description(self, init_sync: bool, shares_buffers: bool) -> list[str]:
        lines = [f"bucket_cap_mb={self.bucket_bytes_cap / 2**20}", f"broadcast_buffers={self.broadcast_buffers}"]
        lines.append(f"init_sync={init_sync}")
        for name, x in self.module.named_parameters():
            lines.append(f"{'' if x.requires_grad else 'frozen '}parameter {name}, {x._spec.like()}")
        buffers = self.module.named_buffers() if shares_buffers or self.broadcast_buffers else ()
        return lines + [f"buffer {name}, {x._spec.like()}" for name, x in buffers]


def _gpu_of(module: Module, device_ids: Sequence[devices.DeviceLike] | None) -> list[int | None] | None:
    """A model on the CPU stays there, so that a script written for GPUs runs without one."""
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError(f"{_NAME}: a rank has one GPU, so device_ids cannot be {list(device_ids)}")
    homes = {x.device._plain for x in module.parameters()}
    if not device_ids or homes <= {devices.CPU}:
        return None
    if homes != {gpu := devices.resolve_gpu(_NAME, device_ids[0])}:
        where = " and ".join(sorted(map(str, homes)))
        raise ValueError(f"{_NAME}: device_ids names {gpu}, but the module's parameters are on {where}")
    return [gpu.index]


def _check_alike(description: list[str]) -> None:
    """Every rank sees every description, so all raise the same error."""
    first, *others = communicator.world().all_gather_objects(description)
    for rank, other in enumerate(others, 1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise RuntimeError(f"{_NAME}: the ranks differ. Where rank 0 has {ours}, rank {rank} has {theirs}")
