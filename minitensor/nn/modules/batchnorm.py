"""Batch and instance normalisation, the layers that can keep running statistics."""

from typing import Any, ClassVar

from minitensor.base import devices, dtypes
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.module.module import Module
from minitensor.nn import functional, init
from minitensor.ops.tensor.creation import empty


class _NormBase(Module):
    _shapes: ClassVar[dict[int, str]]  # of the inputs that it takes, by their number of dimensions
    _optional_state = ("num_batches_tracked",)  # many published weights are older than the counter

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats

        def vector() -> Tensor:
            return empty(num_features, device=device, dtype=dtype)

        self.register_parameter("weight", Parameter(vector()) if affine else None)
        self.register_parameter("bias", Parameter(vector()) if affine and bias else None)
        self.register_buffer("running_mean", vector() if track_running_stats else None)
        self.register_buffer("running_var", vector() if track_running_stats else None)
        counter = empty((), device=device, dtype=dtypes.int64) if track_running_stats else None
        self.register_buffer("num_batches_tracked", counter)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)

    def _check_input_dim(self, input: Tensor) -> None:
        name = type(self).__name__
        if require_tensor(name, input).ndim not in self._shapes:
            shapes = " or ".join(self._shapes.values())
            raise ValueError(f"{name}: expected an input of shape {shapes}, got {list(input.shape)}")

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_NormBase):
    _is_batch_norm = True  # for `swa_utils.update_bn`, which lies below the layers

    def _normalise(self, *arguments: Any) -> Tensor:
        return functional.batch_norm(*arguments)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        leaves_statistics = self.training and not self.track_running_stats
        mean, variance = (None, None) if leaves_statistics else (self.running_mean, self.running_var)
        counter = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum: float | Tensor | None = self.momentum
        if momentum is None:
            momentum = 0.0 if counter is None else 1 / (counter.double() + 1)
        from_batch = self.training or mean is None
        output = self._normalise(input, mean, variance, self.weight, self.bias, from_batch, momentum, self.eps)
        if counter is not None:
            counter.add_(1)  # last, so that a refused batch does not count
        return output


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of [N, C, H, W]: by the batch's statistics in training, and else by running ones.

    Each batch moves the running statistics by `momentum`. With None they are the plain average of all batches.
    """

    _shapes: ClassVar = {4: "[N, C, H, W]"}


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for [N, C] or [N, C, L]."""

    _shapes: ClassVar = {2: "[N, C]", 3: "[N, C, L]"}


class BatchNorm3d(_BatchNorm):
    """`BatchNorm2d` for [N, C, D, H, W]."""

    _shapes: ClassVar = {5: "[N, C, D, H, W]"}


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, *args, **options)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        is_single = input.ndim == min(self._shapes)
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        from_input = self.training or not self.track_running_stats
        batch = input.unsqueeze(0) if is_single else input
        output = functional.instance_norm(batch, *vectors, from_input, self.momentum or 0.0, self.eps)
        return output.squeeze(0) if is_single else output


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each image by its own statistics, or in eval mode by running ones if it keeps any."""

    _shapes: ClassVar = {3: "[C, H, W]", 4: "[N, C, H, W]"}


class InstanceNorm1d(_InstanceNorm):
    """`InstanceNorm2d` for [C, L] or [N, C, L]."""

    _shapes: ClassVar = {2: "[C, L]", 3: "[N, C, L]"}


class InstanceNorm3d(_InstanceNorm):
    """`InstanceNorm2d` for [C, D, H, W] or [N, C, D, H, W]."""

    _shapes: ClassVar = {4: "[C, D, H, W]", 5: "[N, C, D, H, W]"}
