"""Scaled dot-product attention, which never holds the whole matrix of weights."""

import math
from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, make_spec
from minitensor.core.apply import apply
from minitensor.core.generator import default_generator
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import as_number, floats_only, same_dtype, widen
from minitensor.ops.nn.dropout import DROPOUT
from minitensor.ops.tensor.creation import arange
from minitensor_kernels import layout
from minitensor_kernels.attention import Dropout, Problem
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan

_NAME = "scaled_dot_product_attention"
_DROPOUT = "p dropout_scale seed offset"  # all None without dropout


def _lying_like(x: Spec, width: int) -> Spec:
    """Heads that were split from a wider vector stay side by side, so that joining them again copies nothing."""
    shape = *x.shape[:-1], width
    order = None if x.is_contiguous or 0 in x.strides else (*layout.memory_order(x.strides[:-1]), x.ndim - 1)
    return make_spec(shape, x.dtype, x.device, layout.dense_strides(shape, order))


def _shares_heads(q: Sequence[int], k: Sequence[int]) -> bool:
    """Whether the shapes have one batch, and each head of k serves as many neighbouring heads of q."""
    return len(q) == len(k) > 2 and q[:-3] == k[:-3] and k[-3] > 0 and q[-3] % k[-3] == 0


def _infer(q: Spec, k: Spec, v: Spec, mask: Spec | None, *_: Any) -> tuple[Spec, Spec]:
    same_dtype(query=q, key=k, value=v)
    kind, scores = floats_only(q), (*q.shape[:-1], k.shape[-2])
    has_heads = k.shape[:-2] == q.shape[:-2] or _shares_heads(q.shape, k.shape)
    if not has_heads or k.shape[-1] != q.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise RuntimeError(
            "expected a query [..., L, E], a key [..., S, E] and a value [..., S, V], "
            f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if mask and mask.dtype not in (dtypes.bool_, dtypes.float32, kind):
        raise RuntimeError(f"attn_mask must be bool, float32 or the query's {kind.name}, not {mask.dtype.name}")
    if mask and (mask.ndim != q.ndim or any(m not in (1, s) for m, s in zip(mask.shape, scores, strict=True))):
        raise RuntimeError(f"attn_mask of shape {list(mask.shape)} does not broadcast to the weights' {list(scores)}")
    return _lying_like(q, v.shape[-1]), q.like((*q.shape[:-1], 2), dtypes.widened(kind))


def _infer_grad(dy: Spec, out: Spec, log_sums: Spec, q: Spec, k: Spec, v: Spec, *rest: Any) -> tuple[Spec, ...]:
    mask, wants_mask = rest[0], rest[-1]
    return *(_lying_like(x, x.shape[-1]) for x in (q, k, v)), mask.like() if wants_mask else q.like((0,))


def _groups(q: Sequence[int], k: Sequence[int]) -> int | None:
    """The heads of k, unless they broadcast to those of q."""
    return k[-3] if len(k) > 2 and k[-3] not in (1, q[-3]) else None


def _in_groups(buffers: Sequence[Any], groups: int | None) -> Sequence[Any]:
    """Each [..., heads, L, E] as [..., groups, heads / groups, L, E], which is how a plan takes shared heads."""

    def split(x: Buffer, groups: int) -> Buffer:
        (*batch, heads, rows, columns), (*steps, step, row_step, column_step) = x.shape, x.strides
        outer, inner = (1, 1) if heads == 1 else (groups, heads // groups)
        strides = *steps, step * inner, step, row_step, column_step
        return Buffer(x.dtype, (*batch, outer, inner, rows, columns), strides, x.address)

    return [x and split(x, groups) for x in buffers] if groups else buffers


def _problem(arguments: Sequence[Any]) -> tuple[Problem, int | None]:
    q, k, v, mask, scale, *dropout, is_causal = arguments
    groups = _groups(q.shape, k.shape)
    q, k, v, mask = _in_groups((q, k, v, mask), groups)
    return Problem(q, k, v, mask, scale, Dropout(*dropout) if dropout[0] else None, is_causal), groups


def _forward(plan: Plan, out: Buffer, log_sums: Buffer, *arguments: Any) -> None:
    problem, groups = _problem(arguments)
    out, log_sums = _in_groups((out, log_sums), groups)
    plan.attention(out, log_sums, problem)


def _backward(plan: Plan, dq: Buffer, dk: Buffer, dv: Buffer, dmask: Buffer, *rest: Any) -> None:
    dy, out, log_sums, *arguments, wants_mask = rest
    problem, groups = _problem(arguments)
    dq, dk, dv, dy, out, log_sums, dmask = _in_groups(
        (dq, dk, dv, dy, out, log_sums, dmask if wants_mask else None), groups
    )
    plan.attention_grad(dq, dk, dv, dy, out, log_sums, problem, dmask)


def _cost(q: Spec, k: Spec, v: Spec, is_causal: bool) -> int:
    return math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1]) * (1 if is_causal else 2)


ATTENTION_GRAD = Op(
    f"{_NAME}_grad",
    f"dy out log_sums q k v mask scale {_DROPOUT}",
    _infer_grad,
    _backward,
    attrs="is_causal wants_mask",
    outputs="dq dk dv dmask",
    numbers=f"scale {_DROPOUT}",
    optional=f"mask {_DROPOUT}",
    cost=lambda outputs, inputs, is_causal, _: _cost(inputs[3], inputs[4], inputs[5], is_causal) * 5 // 2,
)


def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None, scale: float, is_causal: bool) -> Tensor:
    """The whole matrix of weights, from ops that have gradients. A row that is all masked gets zeros."""
    scores = (q * scale) @ k.mT
    if mask is not None:
        scores = scores + mask.to(scores.dtype) if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    if is_causal:
        rows, columns = (arange(size, device=q.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows.unsqueeze(1), -math.inf)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


def _repeated(x: Tensor, heads: int) -> Tensor:
    """Each head as often as makes this many."""
    *batch, own, length, width = x.shape
    return x.unsqueeze(-3).expand(*batch, own, heads // own, length, width).reshape(*batch, heads, length, width)


def _grads(
    g: Tensor,
    out: Tensor,
    log_sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    p: float | None,
    dropout_scale: float | None,
    seed: int | None,
    offset: int | None,
    is_causal: bool,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    dropout, wants_mask = (p, dropout_scale, seed, offset), bool(needs[3])
    if not mode.current().grad_enabled:
        *grads, dmask = apply(
            ATTENTION_GRAD, (g, out, log_sums, q, k, v, mask, scale, *dropout), (is_causal, wants_mask)
        )
        return *grads, dmask if wants_mask else None

    # The gradient is itself to be differentiated, so spell it out in ops that have gradients.
    def dropped(x: Tensor) -> Tensor:
        return x if p is None else apply(DROPOUT, (x, *dropout))

    g, q, k, v = map(widen, (g, q, k, v))
    if groups := _groups(q.shape, k.shape):
        k, v = (_repeated(x, q.shape[-3]) for x in (k, v))
    weights = attention_weights(q, k, mask, scale, is_causal)
    dweights = dropped(g @ v.mT)
    dscores = weights * (dweights - (dweights * weights).sum(-1, keepdim=True))
    dk, dv = dscores.mT @ q * scale, dropped(weights).mT @ g
    if groups:
        dk, dv = (x.unflatten(-3, (groups, x.shape[-3] // groups)).sum(-3) for x in (dk, dv))
    return dscores @ k * scale, dk, dv, dscores if wants_mask else None


ATTENTION = Op(
    _NAME,
    f"q k v mask scale {_DROPOUT}",
    _infer,
    _forward,
    {"q k v mask": _grads},
    attrs="is_causal",
    outputs="out log_sums",
    numbers=f"scale {_DROPOUT}",
    optional=f"mask {_DROPOUT}",
    cost=lambda outputs, inputs, is_causal: _cost(inputs[0], inputs[1], inputs[2], is_causal),
    amp="lower",
)


def _broadcast(tensors: Sequence[Tensor], enable_gqa: bool) -> list[Tensor]:
    """The query, the key and the value with one batch. The last two keep their heads if those are shared."""
    (query, key, value), shapes = tensors, [list(x.shape) for x in tensors]
    if min(map(len, shapes)) < 2:
        raise RuntimeError(f"{_NAME}: query, key and value need at least 2 dimensions, got shapes {shapes}")
    heads = [shape[-3:-2] for shape in shapes]
    is_grouped = enable_gqa and not heads[0] == heads[1] == heads[2]
    if is_grouped:
        if not all(heads) or any(not count or heads[0][0] % count for (count,) in heads):
            raise RuntimeError(
                f"{_NAME}: with enable_gqa, the key's and value's heads must divide the query's: {shapes}"
            )
        key, value = (_repeated(x, math.lcm(*heads[1], *heads[2])) for x in (key, value))
    own = 3 if is_grouped else 2
    try:
        batch = layout.broadcast_shapes(*(shape[:-own] for shape in shapes))
    except ValueError:
        raise RuntimeError(f"{_NAME}: the batches and heads of shapes {shapes} do not broadcast") from None
    is_shared = batch and not is_grouped and all(count in ([], [1]) for count in heads[1:])
    pairs = zip((query, key, value), (batch, *[(*batch[:-1], 1) if is_shared else batch] * 2), strict=True)
    return [x if x.shape[:-own] == sizes else x.expand(*sizes, *x.shape[-own:]) for x, sizes in pairs]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`dropout(softmax(query @ key.mT * scale + attn_mask)) @ value`, in memory that grows linearly with the sequence.

    A bool mask is True where a query may see a key. With `is_causal`, query i also sees no key after the i-th. A query
    that sees none gives zeros. `scale` defaults to 1 / sqrt(E). With `enable_gqa`, neighbouring heads of the query
    share a head of the key and the value.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        for name, x in {"query": query, "key": key, "value": value}.items():
            require_tensor(_NAME, x, name)
    q, k, v = query._spec.shape, key._spec.shape, value._spec.shape
    if not (len(q) > 2 and k[:-2] == v[:-2] and (q[:-2] == k[:-2] or (enable_gqa and _shares_heads(q, k)))):
        query, key, value = _broadcast((query, key, value), enable_gqa)
    if attn_mask is not None and (missing := query.ndim - require_tensor(_NAME, attn_mask, "attn_mask").ndim) > 0:
        attn_mask = attn_mask.view(*[1] * missing, *attn_mask.shape)
    scale = 1 / math.sqrt(q[-1] or 1) if scale is None else float(as_number(_NAME, scale))
    dropout: tuple[Any, ...] = (None,) * 4
    if p := float(as_number(_NAME, dropout_p)):
        if not 0 <= p <= 1:
            raise ValueError(f"{_NAME}: dropout_p must be between 0 and 1, got {dropout_p}")
        dropout = p, 1 / (1 - p) if p < 1 else 0.0, *default_generator._draw(query.device)
    out: Tensor = apply(ATTENTION, (query, key, value, attn_mask, scale, *dropout), (bool(is_causal),))[0]
    return out
