"""A linear layer and its loss in one."""

import math

from minitensor.base.devices import DeviceLike
from minitensor.base.dtypes import dtype
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn.modules.linear import Linear
from minitensor.ops.nn.linear_cross_entropy import LinearCrossEntropyOptions, cross_entropy_of_layer


class LinearCrossEntropyLoss(Module):
    """The cross-entropy of its own layer `linear`'s logits, [N, num_classes, *out_features], which are never held."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: DeviceLike | None = None,
        dtype: dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: LinearCrossEntropyOptions | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(f"{name}: weight must have the shape [{num_classes}], not {list(weight.shape)}")
        if not 0 <= label_smoothing <= 1:
            raise RuntimeError(f"{name}: label_smoothing must be between 0 and 1, got {label_smoothing}")
        self.register_buffer("weight", weight)
        self.num_classes, self.out_features, self.options = num_classes, tuple(out_features), options
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing
        self.linear = Linear(in_features, num_classes * math.prod(out_features), bias, device=device, dtype=dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        layer, shape = self.linear, (self.num_classes, *self.out_features)
        bias, sizes = None if layer.bias is None else layer.bias.view(shape), (*shape, layer.in_features)
        settings = self.weight, self.reduction, self.ignore_index, self.label_smoothing, self.options
        return cross_entropy_of_layer(input, layer.weight, bias, sizes, target, *settings)

    def extra_repr(self) -> str:
        names = "num_classes", "out_features", "reduction", "ignore_index", "label_smoothing", "options"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
