"""The gradients of layer, RMS and group norm under `create_graph`."""

from collections.abc import Sequence

from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import widen


def differentiable_grads(
    g: Tensor, x: Tensor, weight: Tensor | None, eps: float, dims: Sequence[int], is_centred: bool
) -> Sequence[Tensor]:
    """Spelled out in ops that have gradients. Those of the weight and the bias are yet to be summed."""
    g, x = widen(g), widen(x)
    centred = x - x.mean(dims, keepdim=True) if is_centred else x
    inverse = ((centred * centred).mean(dims, keepdim=True) + eps).rsqrt()
    normalised, scaled = centred * inverse, g if weight is None else g * weight
    dx = scaled - normalised * (scaled * normalised).mean(dims, keepdim=True)
    return (dx - scaled.mean(dims, keepdim=True) if is_centred else dx) * inverse, g * normalised, g
