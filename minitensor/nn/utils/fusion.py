"""Folding a batch norm into the layer before it, for inference."""

import copy
from typing import Any

from minitensor.core.grad_mode import no_grad
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor

__all__ = ["fuse_conv_bn_eval", "fuse_conv_bn_weights", "fuse_linear_bn_eval", "fuse_linear_bn_weights"]


@no_grad()
def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of one convolution that does the work of both. `transpose` is for a transposed one."""
    scale = (bn_rv + bn_eps).rsqrt() * (1 if bn_w is None else bn_w)
    weight = conv_w * scale.view(-1, *[1] * (conv_w.ndim - 1 - transpose))
    bias = ((0 if conv_b is None else conv_b) - bn_rm) * scale + (0 if bn_b is None else bn_b)
    bias_dtype, learns_bias = (conv_w.dtype, False) if conv_b is None else (conv_b.dtype, conv_b.requires_grad)
    return Parameter(weight.to(conv_w.dtype), conv_w.requires_grad), Parameter(bias.to(bias_dtype), learns_bias)


def fuse_linear_bn_weights(
    linear_w: Tensor,
    linear_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of one linear layer that does the work of both."""
    return fuse_conv_bn_weights(linear_w, linear_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b)


def _fused(op: str, layer: Any, bn: Any, transpose: bool) -> Any:
    if layer.training or bn.training:
        raise ValueError(f"{op}: both layers must be in eval() mode")
    if not layer.weight.dtype.is_differentiable:
        raise ValueError(f"{op}: the weight is {layer.weight.dtype.name}; fuse a layer before it is quantised")
    if bn.running_mean is None:
        raise ValueError(f"{op}: the batch norm has no running statistics")
    if bn.num_features not in (1, outputs := layer.weight.shape[transpose]):
        raise ValueError(f"{op}: the weight has {outputs} outputs, but the batch norm {bn.num_features} features")
    fused = copy.deepcopy(layer)
    fused.weight, fused.bias = fuse_conv_bn_weights(
        layer.weight, layer.bias, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias, transpose
    )
    return fused


def fuse_conv_bn_eval(conv: Any, bn: Any, transpose: bool = False) -> Any:
    """A copy of `conv` that gives `bn(conv(x))`."""
    return _fused("fuse_conv_bn_eval", conv, bn, transpose)


def fuse_linear_bn_eval(linear: Any, bn: Any) -> Any:
    """A copy of `linear` that gives `bn(linear(x))`."""
    return _fused("fuse_linear_bn_eval", linear, bn, False)
