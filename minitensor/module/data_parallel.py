"""`DataParallel`, for scripts and checkpoints that have it."""

from collections.abc import Sequence
from typing import Any

from minitensor.base import devices
from minitensor.base.nesting import map_leaves
from minitensor.base.notices import warn_once
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.vm import runtime


class DataParallel(Module):
    """Runs `module` on one GPU, moving it and its inputs there, or as it is if there is no GPU.

    Its keys have the prefix "module.", as in PyTorch. A batch is never split, so naming several GPUs is an error.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[devices.DeviceLike] | None = None,
        output_device: devices.DeviceLike | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module, self.dim = module, dim
        self.device_ids: list[int | None] = []
        if not (count := runtime.cuda.device_count()):
            return
        if device_ids is not None and len(device_ids) != 1:
            raise ValueError(f"DataParallel: runs on one device, so device_ids cannot be {list(device_ids)}")
        if device_ids is None and count > 1:
            warn_once(f"DataParallel: the whole batch runs on the first of the {count} GPUs")
        first = 0 if device_ids is None else device_ids[0]
        self.device_ids = [devices.resolve_gpu("DataParallel", first).index]
        self.output_device = devices.resolve_gpu(
            "DataParallel", first if output_device is None else output_device
        ).index
        module.cuda(first)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.device_ids:
            return self.module(*args, **kwargs)
        args, kwargs = _on_gpu(self.device_ids[0], (args, kwargs))
        result = self.module(*args, **kwargs)
        return result if self.output_device == self.device_ids[0] else _on_gpu(self.output_device, result)


def _on_gpu(index: int | None, values: Any) -> Any:
    return map_leaves(lambda x: x.cuda(index) if isinstance(x, Tensor) else x, values)
