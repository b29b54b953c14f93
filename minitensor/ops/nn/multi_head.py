"""Attention with several heads, between projections."""

import math
from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.math.matmul import linear
from minitensor.ops.nn.attention import attention_weights, scaled_dot_product_attention
from minitensor.ops.nn.dropout import dropout
from minitensor.ops.tensor.joining import cat

_NAME = "MultiheadAttention"


def _check(sequences: Sequence[Tensor], widths: list[int], batch_first: bool) -> None:
    q, k, v = (
        list(require_tensor(_NAME, x, name).shape) for name, x in zip(("query", "key", "value"), sequences, strict=True)
    )
    is_alike, batch_dim = len(q) == len(k) == len(v) in (2, 3) and k[:-1] == v[:-1], 0 if batch_first else 1
    if not is_alike or [q[-1], k[-1], v[-1]] != widths or (len(q) == 3 and q[batch_dim] != k[batch_dim]):
        raise RuntimeError(
            f"{_NAME}: expected a query, key and value of widths {widths} with one batch size, "
            f"and as many keys as values; got shapes {q}, {k} and {v} with {batch_first=}"
        )


def _project(sequences: Sequence[Tensor], weights: Any, bias: Tensor | None, width: int) -> Sequence[Tensor]:
    """`weights` is three matrices, or one that is all three stacked."""
    query, key, value = sequences
    if isinstance(weights, Tensor):
        if query is key is value:
            return linear(query, weights, bias).view(*query.shape[:-1], 3, width).unbind(-2)
        weights = weights.view(3, width, width).unbind()
    return list(map(linear, sequences, weights, [None] * 3 if bias is None else bias.view(3, width).unbind()))


def _heads(x: Tensor, count: int, batch_first: bool) -> Tensor:
    """A projected sequence as [N, heads, L, E / heads]."""
    x = x.unsqueeze(0) if x.ndim == 2 else x if batch_first else x.transpose(0, 1)
    return x.view(*x.shape[:2], count, x.shape[2] // count).transpose(1, 2)


def _static(name: str, given: Tensor, q: Tensor) -> Tensor:
    """Keys or values that come projected, and with their heads in the batch."""
    (batch, heads, _, width), shape = q.shape, list(require_tensor(_NAME, given, name).shape)
    if len(shape) != 3 or shape[::2] != [batch * heads, width]:
        raise RuntimeError(f"{_NAME}: {name} must have the shape [{batch * heads}, S, {width}], not {shape}")
    return given.unflatten(0, (batch, heads))


def _extended(x: Tensor, learned: Tensor | None, adds_zeros: bool) -> Tensor:
    shape = *x.shape[:2], 1, x.shape[3]
    extras = [] if learned is None else [learned.view(shape[1:]).expand(shape).to(x.dtype)]
    extras += [x.new_zeros(shape)] if adds_zeros else []
    return cat([x, *extras], 2) if extras else x


def _additive(name: str, mask: Tensor, shapes: list[tuple[int, ...]], like: Tensor) -> Tensor:
    """A mask as terms for the scores. Here, unlike in `scaled_dot_product_attention`, True hides a key."""
    spec = require_tensor(_NAME, mask, name)
    if spec.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise RuntimeError(f"{_NAME}: {name} must have the shape {wanted}, not {list(spec.shape)}")
    if spec.dtype is dtypes.bool_:
        return like.new_zeros(spec.shape).masked_fill(mask, -math.inf)
    if not spec.dtype.is_floating_point:
        raise RuntimeError(f"{_NAME}: {name} must be bool or floating-point, not {spec.dtype.name}")
    return mask


def _mask(attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int, is_batched: bool) -> Tensor | None:
    """Both masks as one that broadcasts to [N, heads, L, S]."""
    batch, heads, queries, _ = q.shape
    mask = None
    if attn_mask is not None:
        mask = _additive("attn_mask", attn_mask, [(queries, keys), (batch * heads, queries, keys)], q)
        mask = mask.reshape(batch, heads, queries, keys) if mask.ndim == 3 else mask
    if padding is not None:
        padding = _additive("key_padding_mask", padding, [(batch, keys) if is_batched else (keys,)], q)
        padding = padding.reshape(batch, 1, 1, keys)
        mask = padding if mask is None else mask + padding
    return mask


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, from its settings and parameters.

    `static_k` and `static_v`, [N * heads, S, E / heads], stand in for the projected keys and values.
    """
    sequences, width = (query, key, value), embed_dim_to_check
    if num_heads < 1 or width % num_heads:
        raise RuntimeError(f"{_NAME}: embed_dim={width} must be a multiple of {num_heads=}")
    if use_separate_proj_weight:
        weights: Any = q_proj_weight, k_proj_weight, v_proj_weight
        widths = [require_tensor(_NAME, x, f"{n}_proj_weight").shape[-1] for n, x in zip("qkv", weights, strict=True)]
    else:
        weights, widths = in_proj_weight, [require_tensor(_NAME, in_proj_weight, "in_proj_weight").shape[-1]] * 3
    _check(sequences, [width, *widths[1:]], batch_first)
    if (bias_k is None) != (bias_v is None) or (bias_k is not None and not (static_k is static_v is None)):
        raise RuntimeError(f"{_NAME}: bias_k and bias_v go together, and not with static_k or static_v")
    if is_causal and attn_mask is None:
        raise RuntimeError(
            f"{_NAME}: is_causal=True only describes attn_mask, so pass that too; "
            "Transformer.generate_square_subsequent_mask makes one"
        )
    q, k, v = (_heads(x, num_heads, batch_first) for x in _project(sequences, weights, in_proj_bias, width))
    k = k if static_k is None else _static("static_k", static_k, q)
    v = v if static_v is None else _static("static_v", static_v, q)
    is_batched, p, keys = query.ndim == 3, dropout_p if training else 0.0, k.shape[2]
    is_causal = bool(is_causal) and key_padding_mask is None and not need_weights
    mask = None if is_causal else _mask(attn_mask, key_padding_mask, q, keys, is_batched)
    k, v, shares = _extended(k, bias_k, add_zero_attn), _extended(v, bias_v, add_zero_attn), None
    if mask is not None and k.shape[2] > keys:
        mask = cat([mask, mask.new_zeros(*mask.shape[:-1], k.shape[2] - keys)], -1)
    if need_weights:
        shares = dropout(attention_weights(q, k, mask, q.shape[-1] ** -0.5, False), p)
        heads = shares @ v
        shares = shares.mean(1) if average_attn_weights else shares
        shares = shares if is_batched else shares.squeeze(0)
    else:
        heads = scaled_dot_product_attention(q, k, v, mask, p, is_causal)
    joined = heads.transpose(1, 2) if batch_first else heads.permute(2, 0, 1, 3)
    return linear(joined.reshape(query.shape), out_proj_weight, out_proj_bias), shares
