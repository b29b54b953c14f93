"""The fully connected layers, and the identity."""

import math
from typing import Any

from minitensor.base import devices, dtypes
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn import functional, init
from minitensor.ops.nn.quantized import bits_of, is_quantized, quantized_linear
from minitensor.ops.tensor.creation import empty


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class _Affine(Module):
    """A layer with a weight, and perhaps a bias for each of its outputs."""

    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        shape: tuple[int, ...],
        bias: bool,
        device: devices.DeviceLike | None,
        dtype: dtypes.dtype | None,
        outputs: int,
    ) -> None:
        super().__init__()
        self.weight = Parameter(empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(self.weight.new_empty(outputs)) if bias else None)

    def _fan_in(self) -> int:
        return math.prod(self.weight.shape[1:])

    def reset_parameters(self) -> None:
        """Draw every value uniformly within 1 / sqrt(fan in) of zero."""
        fan_in = self._fan_in()
        bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)


class Linear(_Affine):
    """`input @ weight.T + bias`, over the last dimension. `nn.utils.quantize_` can hold the weight in 8 or 4 bits."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__((out_features, in_features), bias, device, dtype, out_features)
        self.in_features, self.out_features = in_features, out_features
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if is_quantized(weight := self.weight):
            return quantized_linear(input, weight, self.bias, (self.out_features, self.in_features))
        return functional.linear(input, weight, self.bias)

    def extra_repr(self) -> str:
        text = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        weight = self._parameters.get("weight")
        return f"{text}, bits={bits_of(weight)}" if is_quantized(weight) else text


class Bilinear(_Affine):
    """`input1 @ weight[k] @ input2 + bias[k]` for each output k, over the last dimensions."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__((out_features, in1_features, in2_features), bias, device, dtype, out_features)
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.reset_parameters()

    def _fan_in(self) -> int:
        return self.in1_features

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = (f"{name}={getattr(self, name)}" for name in ("in1_features", "in2_features", "out_features"))
        return f"{', '.join(sizes)}, bias={self.bias is not None}"
