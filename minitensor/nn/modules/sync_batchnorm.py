"""Batch norm over the samples of all ranks."""

from typing import Any

from minitensor import distributed
from minitensor.autograd.function import Function, FunctionCtx
from minitensor.base import devices, dtypes
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.distributed import ProcessGroup
from minitensor.module.module import Module
from minitensor.nn.modules.batchnorm import _BatchNorm
from minitensor.ops.common.pointwise import widen
from minitensor.ops.nn.batch_norm import UPDATE_RUNNING_STATISTICS, check_norm
from minitensor.ops.tensor.joining import cat

_STATE = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"


class _SumAcrossRanks(Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, group: ProcessGroup | None) -> Tensor:
        ctx.group, total = group, x.clone()
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: FunctionCtx, g: Tensor) -> tuple[Tensor, None]:
        return _SumAcrossRanks.apply(g, ctx.group), None


def _statistics(x: Tensor, group: ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor]:
    """The count, the mean and the variance of each channel of [N, C, L] over all ranks, whose batches may differ."""
    count = x.shape[0] * x.shape[2]
    mean = x.sum((0, 2)) / max(count, 1)
    squares = (x - mean.unsqueeze(1)).square().sum((0, 2))
    # In float64, raw moments keep the digits of float32 even beside a large mean, and one sum carries them all.
    mean = mean.double()
    local = cat([mean.new_full((1,), count), count * mean, squares.double() + count * mean.square()])
    total, sums, squares = _SumAcrossRanks.apply(local, group).split([1, len(mean), len(mean)])
    total = total.detach().squeeze(0)
    return total, sums / total, (squares / total - (sums / total).square()).clamp(min=0)


class SyncBatchNorm(_BatchNorm):
    """Batch norm of [N, C, ...] whose statistics, in training, are those of all the ranks' batches together.

    With one rank, or in eval mode, it is plain batch norm. With several, a Graph cannot hold it.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if require_tensor("SyncBatchNorm", input).ndim < 2:
            raise ValueError(f"SyncBatchNorm: expected an input of shape [N, C, ...], got {list(input.shape)}")

    def _normalise(self, *arguments: Any) -> Tensor:
        if not (self.training and distributed.is_initialized() and distributed.get_world_size(self.process_group) > 1):
            return super()._normalise(*arguments)
        input, running_mean, running_var, weight, bias, _, momentum, eps = arguments
        shape = check_norm("SyncBatchNorm", input, (running_mean, running_var, weight, bias), True, eps).shape
        x = widen(input).reshape(*shape[:2], input.shape[2:].numel())
        count, mean, variance = _statistics(x, self.process_group)
        if running_mean is not None:
            moves = mean.detach(), variance.detach(), momentum, count / (count - 1)
            apply(UPDATE_RUNNING_STATISTICS, (running_mean, running_var, *moves))
        scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
        y = (x - mean.to(x.dtype).unsqueeze(1)) * scale.to(x.dtype).unsqueeze(1)
        return (y if bias is None else y + bias.unsqueeze(1)).to(input.dtype).view(shape)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: ProcessGroup | None = None) -> Module:
        """The module with each batch norm replaced by one of these, which shares its parameters and statistics."""
        converted = module
        if isinstance(module, _BatchNorm):
            options = module.eps, module.momentum, module.affine, module.track_running_stats
            converted = cls(module.num_features, *options, process_group, "meta").train(module.training)
            for name in _STATE:
                setattr(converted, name, getattr(module, name))
        for name, child in list(module.named_children()):
            converted.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return converted
