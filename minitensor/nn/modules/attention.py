"""Attention with several heads, between learned projections."""

import math
from typing import Any

from minitensor.base import devices, dtypes
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.module.module import Module
from minitensor.nn import functional, init
from minitensor.nn.modules.linear import Linear
from minitensor.ops.nn.attention import attention_weights
from minitensor.ops.tensor.creation import empty
from minitensor.ops.tensor.joining import cat


def _additive(name: str, mask: Tensor, shapes: list[tuple[int, ...]], like: Tensor) -> Tensor:
    """A mask as terms for the scores. Here, unlike in `scaled_dot_product_attention`, True hides a key."""
    spec = require_tensor("MultiheadAttention", mask, name)
    if spec.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise RuntimeError(f"MultiheadAttention: {name} must have the shape {wanted}, not {list(spec.shape)}")
    if spec.dtype is dtypes.bool_:
        return like.new_zeros(spec.shape).masked_fill(mask, -math.inf)
    if not spec.dtype.is_floating_point:
        raise RuntimeError(f"MultiheadAttention: {name} must be bool or floating-point, not {spec.dtype.name}")
    return mask


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends with `num_heads` heads, and projects the joined heads.

    Sequences are [L, N, E], or [N, L, E] with `batch_first`, or [L, E]. `add_bias_kv` appends a learned key and value
    to each sequence, and `add_zero_attn` appends zeros.
    """

    in_proj_weight: Parameter | None
    q_proj_weight: Parameter | None
    k_proj_weight: Parameter | None
    v_proj_weight: Parameter | None
    in_proj_bias: Parameter | None
    bias_k: Parameter | None
    bias_v: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: embed_dim={embed_dim} must be a positive multiple of num_heads={num_heads}"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        is_packed = self.kdim == self.vdim == embed_dim
        for name, is_wanted, shape in (
            ("in_proj_weight", is_packed, (3 * embed_dim, embed_dim)),
            ("q_proj_weight", not is_packed, (embed_dim, embed_dim)),
            ("k_proj_weight", not is_packed, (embed_dim, self.kdim)),
            ("v_proj_weight", not is_packed, (embed_dim, self.vdim)),
            ("in_proj_bias", bias, (3 * embed_dim,)),
            ("bias_k", add_bias_kv, (1, 1, embed_dim)),
            ("bias_v", add_bias_kv, (1, 1, embed_dim)),
        ):
            self.register_parameter(name, Parameter(empty(shape, device=device, dtype=dtype)) if is_wanted else None)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for fill, parameters in (
            (init.xavier_uniform_, (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        named = {"query": query, "key": key, "value": value}
        q, k, v = (list(require_tensor("MultiheadAttention", x, name).shape) for name, x in named.items())
        widths, batch_dim = [self.embed_dim, self.kdim, self.vdim], 0 if self.batch_first else 1
        is_alike = len(q) == len(k) == len(v) in (2, 3) and k[:-1] == v[:-1]
        if not is_alike or [q[-1], k[-1], v[-1]] != widths or (len(q) == 3 and q[batch_dim] != k[batch_dim]):
            raise RuntimeError(
                f"MultiheadAttention: expected a query, key and value of widths {widths} with one batch size, "
                f"and as many keys as values; got shapes {q}, {k} and {v} with batch_first={self.batch_first}"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        weight, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if weight is not None and query is key is value:
            return list(functional.linear(query, weight, bias).view(*query.shape[:-1], 3, width).unbind(-2))
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights: Any = separate if weight is None else weight.view(3, width, width).unbind()
        biases = [None] * 3 if bias is None else bias.view(3, width).unbind()
        return list(map(functional.linear, (query, key, value), weights, biases))

    def _heads(self, x: Tensor) -> Tensor:
        """A projected sequence as [N, heads, L, E / heads]."""
        x = x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.view(*x.shape[:2], self.num_heads, self.head_dim).transpose(1, 2)

    def _extended(self, x: Tensor, learned: Tensor | None) -> Tensor:
        shape = len(x), self.num_heads, 1, self.head_dim
        extras = [] if learned is None else [learned.view(shape[1:]).expand(shape).to(x.dtype)]
        extras += [x.new_zeros(shape)] if self.add_zero_attn else []
        return cat([x, *extras], 2) if extras else x

    def _mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int, is_batched: bool
    ) -> Tensor | None:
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
        extras = (self.bias_k is not None) + bool(self.add_zero_attn)
        return functional.pad(mask, (0, extras)) if mask is not None and extras else mask

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the weights if they are needed. Without them, memory grows linearly with the sequence.

        `key_padding_mask` is [N, S], and `attn_mask` is [L, S] or [N * heads, L, S]. True hides a key, and a float is
        added to its score. `is_causal` promises that `attn_mask` is the causal mask, which then need not be read.
        """
        self._check(query, key, value)
        if is_causal and attn_mask is None:
            raise RuntimeError(
                "MultiheadAttention: is_causal=True only describes attn_mask, so pass that too; "
                "Transformer.generate_square_subsequent_mask makes one"
            )
        q, k, v = map(self._heads, self._project(query, key, value))
        is_batched, p = query.ndim == 3, self.dropout if self.training else 0.0
        is_causal = bool(is_causal) and key_padding_mask is None and not need_weights
        mask = None if is_causal else self._mask(attn_mask, key_padding_mask, q, k.shape[2], is_batched)
        k, v, weights = self._extended(k, self.bias_k), self._extended(v, self.bias_v), None
        if need_weights:
            weights = functional.dropout(attention_weights(q, k, mask, self.head_dim**-0.5, False), p)
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights.squeeze(0)
        else:
            heads = functional.scaled_dot_product_attention(q, k, v, mask, p, is_causal)
        joined = heads.transpose(1, 2) if self.batch_first else heads.permute(2, 0, 1, 3)
        return self.out_proj(joined.reshape(query.shape)), weights
