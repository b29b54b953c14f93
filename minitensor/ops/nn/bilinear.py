"""The layer that is linear in each of two inputs."""

from minitensor.base import dtypes, mode
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.math.matmul import linear


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output k, over the last dimensions."""
    named = {"input1": input1, "input2": input2, "weight": weight}
    first, second, sizes = (list(require_tensor("bilinear", x, name).shape) for name, x in named.items())
    if len(sizes) != 3 or first[:-1] != second[:-1] or first[-1:] + second[-1:] != sizes[1:]:
        raise RuntimeError(
            f"bilinear: expected shapes [..., A], [..., B] and [outputs, A, B], got {first}, {second} and {sizes}"
        )
    if bias is not None and list(require_tensor("bilinear", bias, "bias").shape) != sizes[:1]:
        raise RuntimeError(f"bilinear: {sizes[0]} outputs need a bias each, got shape {list(bias.shape)}")
    if weight.dtype is dtypes.bool_:
        raise RuntimeError("bilinear: expected numbers, not bool")
    if mode.is_autocasting(weight.device.type):  # which takes the widest of the three, as PyTorch's does
        widest = dtypes.promote_types(dtypes.promote_types(input1.dtype, input2.dtype), weight.dtype)
        input1, input2, weight = input1.to(widest), input2.to(widest), weight.to(widest)
    with mode.using(autocast=None):
        halfway = linear(input2, weight.flatten(0, 1)).unflatten(-1, sizes[:2])
        out = (halfway @ input1.unsqueeze(-1)).squeeze(-1)
    return out if bias is None else out + bias.to(out.dtype)
