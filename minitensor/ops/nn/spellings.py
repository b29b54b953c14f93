"""The functions whose top-level names in PyTorch take other arguments than those in `nn.functional`.

`cudnn_enabled` chooses among PyTorch's kernels, and has no effect.
"""

from collections.abc import Sequence

from minitensor.core.tensor import Tensor
from minitensor.ops.nn import batch_norm as batch_norms
from minitensor.ops.nn import ctc, pooling, sampling
from minitensor.ops.nn import layer_norm as layer_norms


def _choice(op: str, name: str, number: int, choices: Sequence[str]) -> str:
    if number not in range(len(choices)):
        raise ValueError(f"{op}: {name} must be a place in {choices}, not {number!r}")
    return choices[number]


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """`nn.functional.layer_norm`."""
    return layer_norms.layer_norm(input, normalized_shape, weight, bias, eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """`nn.functional.group_norm`."""
    return layer_norms.group_norm(input, num_groups, weight, bias, eps)


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`nn.functional.batch_norm`, with the weight and the bias before the running statistics."""
    return batch_norms.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`nn.functional.instance_norm`, with the weight and the bias before the running statistics."""
    return batch_norms.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def adaptive_max_pool1d(input: Tensor, output_size: pooling.OutputSize) -> tuple[Tensor, Tensor]:
    """`nn.functional.adaptive_max_pool1d`, which here always gives the indices too."""
    return pooling.adaptive_max_pool1d(input, output_size, True)


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`nn.functional.grid_sample`, with its modes numbered from 0 in the order in which it lists them."""
    mode = _choice("grid_sampler", "interpolation_mode", interpolation_mode, sampling.MODES)
    padding = _choice("grid_sampler", "padding_mode", padding_mode, sampling.PADDINGS)
    return sampling.grid_sample(input, grid, mode, padding, align_corners)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: ctc.Lengths,
    target_lengths: ctc.Lengths,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    """`nn.functional.ctc_loss`, with a `reduction` of 0 for "none", 1 for "mean" and 2 for "sum"."""
    how = _choice("ctc_loss", "reduction", reduction, ("none", "mean", "sum"))
    return ctc.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, how, zero_infinity)
