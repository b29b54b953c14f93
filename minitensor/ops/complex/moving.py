"""The rules for ops that make, copy, choose or look up complex numbers. Most are the same op on pairs."""

import math
from typing import Any

from minitensor.base import dtypes
from minitensor.base.dtypes import dtype
from minitensor.base.notices import warn_once
from minitensor.base.op import Op
from minitensor.base.spec import Spec, as_pairs
from minitensor.core.apply import apply
from minitensor.core.lowering import lowers
from minitensor.core.tensor import Tensor
from minitensor.ops.complex.pairs import (
    complex,
    filled,
    pairs_of,
    promoted_pairs,
    require_one_dtype,
    result_from,
    view_as_real,
)
from minitensor.ops.selection.overlaying import by_steps
from minitensor.ops.tensor.copies import check_fits


def _for_real(op: Op, value: Any, kind: dtype) -> Any:
    """What a real dtype keeps of a tensor or a number."""
    if kind is dtypes.bool_:
        return value != 0
    if not isinstance(value, Tensor):
        check_fits(op.name, value, kind)
    elif value.dtype.is_complex:
        warn_once("Casting complex values to real discards the imaginary part")
    return value.real


@lowers("clone")
def _cast(op: Op, x: Tensor, kind: dtype) -> Tensor:
    if not kind.is_complex:
        return apply(op, (_for_real(op, x, kind),), (kind,))
    if x.dtype.is_complex:
        return result_from(apply(op, (view_as_real(x),), (kind.to_real(),)))
    return complex(real := x.to(kind.to_real()), real.new_zeros(()))


@lowers("copy_")
def _copy(op: Op, target: Tensor, source: Any) -> Tensor:
    if not target.dtype.is_complex:
        return apply(op, (target, _for_real(op, source, target.dtype)))
    apply(op, (view_as_real(target), pairs_of(source, target.dtype, target.device)))
    return target


@lowers("contiguous", "transfer", "flip", "cat", "stack", "roll")
def _as_they_are(op: Op, *given: Any) -> Tensor:
    tensors = [x for x in given if isinstance(x, Tensor)]
    if op.name == "flip" and not tensors[0].ndim:
        return tensors[0].clone()
    return result_from(apply(op, promoted_pairs(*tensors), given[len(tensors) :]))


@lowers("overlay")
def _overlay(op: Op, *given: Any) -> Tensor:
    return by_steps(*given)


@lowers("block_diag")
def _block_diag(op: Op, *blocks: Tensor) -> Tensor:
    return complex(*(apply(op, parts) for parts in zip(*(x.unbind(-1) for x in promoted_pairs(*blocks)), strict=True)))


@lowers("repeat")
def _repeat(op: Op, x: Tensor, counts: tuple[int, ...], is_interleaved: bool) -> Tensor:
    return result_from(apply(op, (view_as_real(x),), ((*counts, 1), is_interleaved)))


@lowers("pad")
def _pad(op: Op, x: Tensor, value: Any, margins: tuple[int, ...], mode: str) -> Tensor:
    if not x.dtype.is_complex:
        return apply(op, (x, _for_real(op, value, x.dtype)), (margins, mode))
    return complex(*(apply(op, part, (margins, mode)) for part in ((x.real, value.real), (x.imag, value.imag))))


@lowers("pad_grad", "resample")
def _by_parts(op: Op, x: Tensor, *attrs: Any) -> Tensor:
    return complex(*(apply(op, (part,), attrs) for part in (x.real, x.imag)))


@lowers("empty")
def _empty(op: Op, spec: Spec) -> Tensor:
    return result_from(apply(op, (), (as_pairs(spec),)))


@lowers("full")
def _full(op: Op, value: Any, spec: Spec) -> Tensor:
    if not spec.dtype.is_complex:
        return apply(op, (_for_real(op, value, spec.dtype),), (spec,))
    return result_from(filled(value, spec))


@lowers("eye")
def _eye(op: Op, spec: Spec) -> Tensor:
    return apply(op, (), (spec.like(dtype=spec.dtype.to_real()),)).to(spec.dtype)


@lowers("uniform", "normal")
def _draw(op: Op, first: float, second: float, seed: int, offset: int, spec: Spec) -> Tensor:
    """The two parts of a normal number share its variance."""
    second = second * math.sqrt(0.5) if op.name == "normal" else second
    return result_from(apply(op, (first, second, seed, offset), (as_pairs(spec),)))


@lowers("where")
def _where(op: Op, condition: Tensor, x: Any, y: Any) -> Tensor:
    return result_from(apply(op, (condition[..., None], *promoted_pairs(x, y, place=condition.device))))


@lowers("masked_fill", "masked_fill_")
def _masked_fill(op: Op, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if not x.dtype.is_complex:
        return apply(op, (x, mask, _for_real(op, value, x.dtype)))
    result = result_from(pairs_of(value, x.dtype, x.device).where(mask[..., None], view_as_real(x)))
    return x.copy_(result) if op.mutates else result


@lowers("tril", "triu", "tril_", "triu_")
def _triangle(op: Op, x: Tensor, diagonal: int) -> Tensor:
    parts = apply(op, (view_as_real(x).movedim(-1, 0), diagonal))
    return x if op.mutates else result_from(parts.movedim(0, -1))


def _for_each_part(index: Tensor) -> Tensor:
    return index[..., None].expand(*index.shape, 2)


@lowers("gather")
def _gather(op: Op, x: Tensor, index: Tensor, dim: int) -> Tensor:
    if not x.ndim:
        return _gather(op, x[None], index[None], dim).view(())
    return result_from(apply(op, (view_as_real(x), _for_each_part(index)), (dim,)))


@lowers("take", "take_elements", "index_select", "masked_scatter")
def _take(op: Op, x: Tensor, index: Tensor, *span: int) -> Tensor:
    return result_from(apply(op, (view_as_real(x), index), span))


@lowers(*(f"index_{verb}{mark}" for verb in ("put", "copy", "add", "fill") for mark in ("", "_")))
def _put(op: Op, x: Tensor, index: Tensor, source: Any, *attrs: Any) -> Tensor:
    require_one_dtype(op, x, source)
    if not x.dtype.is_complex:
        return apply(op, (x, index, _for_real(op, source, x.dtype)), attrs)
    written = apply(op, (view_as_real(x), index, pairs_of(source, x.dtype, x.device)), attrs)
    return x if op.mutates else result_from(written)


@lowers("scatter", "scatter_", "scatter_add_")
def _scatter(op: Op, x: Tensor, index: Tensor, source: Any, *attrs: Any) -> Tensor:
    if "mul" in attrs:
        raise NotImplementedError(f"{op.name}: reduce='multiply' is not implemented for complex numbers")
    if not x.ndim:
        written = _scatter(
            op, x[None], index.flatten(), source.flatten() if isinstance(source, Tensor) else source, *attrs
        )
        return x if op.mutates else written.view(())
    return _put(op, x, _for_each_part(index) if x.dtype.is_complex else index, source, *attrs)
