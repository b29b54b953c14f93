"""The layers as functions: `import minitensor.nn.functional as F`."""

import warnings

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.linalg.distances import pdist
from minitensor.ops.math.matmul import linear
from minitensor.ops.math.norms import cosine_similarity, normalize, pairwise_distance
from minitensor.ops.math.unary import sigmoid, tanh
from minitensor.ops.nn import activation
from minitensor.ops.nn import softmax as softmax_ops
from minitensor.ops.nn.activation import (
    celu,
    celu_,
    elu,
    elu_,
    gelu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    hardtanh_,
    leaky_relu,
    leaky_relu_,
    logsigmoid,
    mish,
    prelu,
    relu6,
    relu_,
    selu,
    selu_,
    silu,
    softplus,
    softshrink,
    softsign,
    tanhshrink,
    threshold,
    threshold_,
)
from minitensor.ops.nn.attention import scaled_dot_product_attention
from minitensor.ops.nn.batch_norm import batch_norm, instance_norm
from minitensor.ops.nn.bilinear import bilinear
from minitensor.ops.nn.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from minitensor.ops.nn.ctc import ctc_loss
from minitensor.ops.nn.derived_pooling import (
    local_response_norm,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
)
from minitensor.ops.nn.dropout import dropout, dropout1d, dropout2d, dropout3d
from minitensor.ops.nn.embedding import embedding, embedding_bag, one_hot
from minitensor.ops.nn.grouped_products import grouped_mm
from minitensor.ops.nn.interpolation import (
    channel_shuffle,
    interpolate,
    pixel_shuffle,
    pixel_unshuffle,
    upsample,
    upsample_bilinear,
    upsample_nearest,
)
from minitensor.ops.nn.layer_norm import group_norm, layer_norm, rms_norm
from minitensor.ops.nn.linear_cross_entropy import linear_cross_entropy
from minitensor.ops.nn.loss import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    gaussian_nll_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    multilabel_soft_margin_loss,
    nll_loss,
    poisson_nll_loss,
    smooth_l1_loss,
    soft_margin_loss,
)
from minitensor.ops.nn.margins import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    multi_margin_loss,
    multilabel_margin_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)
from minitensor.ops.nn.multi_head import multi_head_attention_forward
from minitensor.ops.nn.noise import alpha_dropout, feature_alpha_dropout, gumbel_softmax, rrelu
from minitensor.ops.nn.padding import pad
from minitensor.ops.nn.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from minitensor.ops.nn.sampling import affine_grid, grid_sample
from minitensor.ops.nn.volume_convolution import conv3d, conv_transpose3d
from minitensor.ops.nn.volume_pooling import adaptive_avg_pool3d, adaptive_max_pool3d, avg_pool3d, max_pool3d
from minitensor.ops.nn.windows import fold, unfold

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "alpha_dropout",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bilinear",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "celu",
    "celu_",
    "channel_shuffle",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "elu_",
    "embedding",
    "embedding_bag",
    "feature_alpha_dropout",
    "fold",
    "gaussian_nll_loss",
    "gelu",
    "glu",
    "grid_sample",
    "group_norm",
    "grouped_mm",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "hinge_embedding_loss",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "leaky_relu_",
    "linear",
    "linear_cross_entropy",
    "local_response_norm",
    "log_softmax",
    "logsigmoid",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "margin_ranking_loss",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "mish",
    "mse_loss",
    "multi_head_attention_forward",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "pairwise_distance",
    "pdist",
    "pixel_shuffle",
    "pixel_unshuffle",
    "poisson_nll_loss",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rms_norm",
    "rrelu",
    "scaled_dot_product_attention",
    "selu",
    "selu_",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "soft_margin_loss",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
    "threshold_",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
    "unfold",
    "upsample",
    "upsample_bilinear",
    "upsample_nearest",
]


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Zero in place of each negative element. With `inplace`, the input is overwritten."""
    return relu_(input) if inplace else activation.relu(input)


def _softmax_dim(op: str, input: Tensor, dim: int | None) -> int:
    if dim is None:
        dim = 0 if require_tensor(op, input).ndim in (0, 1, 3) else 1
        warnings.warn(f"{op}: no dim was given, so dim={dim} is guessed from the shape; pass it", stacklevel=3)
    return dim


def softmax(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Exponentials, scaled to sum to 1 along `dim`."""
    return softmax_ops.softmax(input, _softmax_dim("softmax", input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return softmax_ops.log_softmax(input, _softmax_dim("log_softmax", input, dim), dtype)


def softmin(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """The `softmax` of the negated input."""
    require_tensor("softmin", input)
    return softmax_ops.softmax(-input, _softmax_dim("softmin", input, dim), dtype)
