"""A linear layer and its loss in one."""

import math
from typing import Any

from minitensor.base.devices import DeviceLike
from minitensor.base.dtypes import dtype
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn.modules.linear import Linear
from minitensor.ops.nn.linear_cross_entropy import LinearCrossEntropyOptions, linear_cross_entropy
from minitensor.ops.nn.loss import cross_entropy
from minitensor.ops.nn.quantized import is_quantized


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
        weight, bias = self.linear.weight, self.linear.bias
        shape = self.num_classes, *self.out_features
        settings: dict[str, Any] = {
            "weight": self.weight,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
        }
        if self.ignore_index is not None:
            settings["ignore_index"] = self.ignore_index
        if is_quantized(weight):  # which only the layer itself can multiply
            return cross_entropy(self.linear(input).unflatten(-1, shape), target, **settings)
        matrix = weight.unflatten(0, shape) if self.out_features else weight
        linear_bias = None if bias is None else bias.view(shape)
        return linear_cross_entropy(input, matrix, target, linear_bias=linear_bias, options=self.options, **settings)

    def extra_repr(self) -> str:
        names = "num_classes", "out_features", "reduction", "ignore_index", "label_smoothing", "options"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
