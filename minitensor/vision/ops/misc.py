"""Small layers that image models share."""

from typing import Any

from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.ops.tensor.creation import ones, zeros

__all__ = ["FrozenBatchNorm2d"]


class FrozenBatchNorm2d(Module):
    """A batch norm whose statistics, weight and bias are all buffers, so that training changes none of them."""

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        for name, make in ("weight", ones), ("bias", zeros), ("running_mean", zeros), ("running_var", ones):
            self.register_buffer(name, make(num_features))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(f"{prefix}num_batches_tracked", None)  # so that a BatchNorm2d's state loads
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return x * scale.view(1, -1, 1, 1) + (self.bias - self.running_mean * scale).view(1, -1, 1, 1)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
