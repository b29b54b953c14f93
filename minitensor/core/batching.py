"""The tensors inside `vmap`. Each looks like one sample, and its storage holds a *whole* tensor with all of them.

Views need no rules, since a sample's strides are the whole's. The storage's tag is the `Level` of its `vmap`, so no
call on it is ever among the prepared ones: `apply` looks here only when its cache misses, and other calls pay nothing.

Autograd records twice. The samples' history serves `func.grad` inside the `vmap`, and the wholes' serves any backward
pass outside it. In a nested `vmap`, a whole is itself a sample of the outer one.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minitensor.base import mode
from minitensor.base.op import REGISTRY
from minitensor.base.spec import Spec, as_pairs, make_spec, may_overlap_itself
from minitensor.core.history import detach, requires_grad_
from minitensor.core.node import AccumulateGrad, Node
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import SHORTCUT, edge_of, link_of, make_view
from minitensor.vm.executor import Call, Key
from minitensor.vm.preparing import infer
from minitensor.vm.storage import NoAddress, VmStorage

_NO_VALUES = NoAddress(
    "vmap: a batched tensor has other values for each sample, so Python cannot read them, and they cannot decide a "
    "shape or a branch; use where()",
    "batched",
)

_depths = itertools.count()


class _Samples(NamedTuple):
    """A batched storage's `memory`."""

    whole: Tensor  # with the samples along its first dimension
    spec: Spec  # of one
    address: NoAddress = _NO_VALUES
    writable: bool = True


class VmapInput(Node):
    """The history of a sample whose whole has one."""

    __slots__ = ()

    def backward(self, grads: Sequence[Tensor | None], needs: Sequence[bool]) -> Sequence[Tensor | None]:
        raise RuntimeError("vmap: a backward pass inside it cannot go on past its inputs; use func.grad")


class Level(ABC):
    """One call of `vmap`. Its tensors stay usable after it, as a backward pass may need those that were saved."""

    def __init__(self, size: int) -> None:
        self.size, self.depth = size, next(_depths)

    @abstractmethod
    def compute(self, call: Call, inputs: Sequence[Any]) -> Sequence[Tensor]:
        """The wholes of a call's outputs."""

    def holds(self, x: object) -> bool:
        return isinstance(x, Tensor) and x._storage.vm.tag is self

    def sample(self, whole: Tensor) -> Tensor:
        """What stands for each slice along the first dimension."""
        spec = whole._spec.viewed(whole.shape[1:], whole._spec.strides[1:])
        sample = wrap(spec, Storage(self._storage(whole, spec)))
        if edge := edge_of(whole):
            sample._edge = VmapInput((edge,), (spec,)), 0
        return sample

    def _storage(self, whole: Tensor, spec: Spec) -> VmStorage:
        return VmStorage(_Samples(whole, spec), spec.extent, False, self, spec.device)  # type: ignore[arg-type]

    def whole(self, x: Tensor) -> Tensor:
        """All of a tensor's samples, as a view. One that this level does not batch is repeated."""
        if not self.holds(x):
            return x.expand(self.size, *x.shape)
        whole, spec = x._storage.vm.memory[:2]
        if _is_cut_off(x):
            whole = detach(whole)
        return whole if x._spec is spec and not x._offset else _viewed(whole, x._spec, x._offset)

    def prepare(self, key: Key, inputs: Sequence[Any]) -> Call:
        """A call that is good for these inputs alone."""
        return replace(infer(key), run=lambda call, operands: self._run(call, inputs))

    def _run(self, call: Call, inputs: Sequence[Any]) -> list[VmStorage]:
        for target in inputs[: call.mutates]:
            if not self.holds(target):
                raise RuntimeError(
                    f"vmap: {call.op.name} would write each sample's result to one tensor that they all share; use an "
                    "op that is not in place, or make the target with new_zeros() of a batched tensor"
                )
            is_recorded = mode.current().grad_enabled and any(isinstance(x, Tensor) and edge_of(x) for x in inputs)
            if is_recorded and _is_cut_off(target):
                raise NotImplementedError(f"vmap: {call.op.name} cannot give a detached tensor a history; clone() it")
        wholes = self.compute(call, inputs)
        if call.mutates:
            return []
        return [self._storage(_laid_out(x, spec), spec) for x, spec in zip(wholes, call.outputs, strict=True)]


def _is_cut_off(x: Tensor) -> bool:
    """Whether a sample has been detached from the history that its whole has."""
    if edge_of(x._storage.vm.memory.whole) is None:
        return False
    link = link_of(x)
    edge = edge_of(x) and (link.base if link else x)._edge
    return edge is None or type(edge[0]) is AccumulateGrad


def _viewed(whole: Tensor, spec: Spec, offset: int) -> Tensor:
    """The same view of every sample, by the steps that have the cheapest gradient."""
    if whole.dtype.is_complex and spec.dtype is whole.dtype.to_real():
        return _viewed(make_view(REGISTRY["view_as_real"], whole, (), True), spec, offset)
    if spec.dtype.is_complex and whole.dtype is spec.dtype.to_real():
        return make_view(REGISTRY["view_as_complex"], _viewed(whole, as_pairs(spec), offset), (), True)
    step, rest = divmod(whole.stride(0) * whole.itemsize, spec.dtype.itemsize)
    shape, strides = (len(whole), *spec.shape), (step, *spec.strides)
    if spec.dtype is not whole.dtype:
        if rest or edge_of(whole):
            raise NotImplementedError(f"vmap: this {whole.dtype.name} tensor cannot be viewed as {spec.dtype.name}")
        return wrap(make_spec(shape, spec.dtype, spec.device, strides), whole._storage, whole._offset + offset)
    start = offset // whole.itemsize
    if edge_of(whole) is None:
        return make_view(SHORTCUT, whole, (shape, strides, start), True)
    unrepeated = tuple(min(size, 1) if not stride else size for size, stride in zip(shape, strides, strict=True))
    part = whole._spec.viewed(unrepeated, strides)
    if part.is_contiguous and whole.is_contiguous() and part.numel == whole.numel():
        return whole.view(unrepeated).expand(shape)
    if may_overlap_itself(part) or may_overlap_itself(whole._spec):
        return whole.as_strided(shape, strides, whole.storage_offset() + start)
    view = make_view(SHORTCUT, whole, (unrepeated, strides, start), True)
    return view if unrepeated == shape else view.expand(shape)


def _empty_whole(like: Tensor, spec: Spec) -> Tensor:
    strides = spec.extent // spec.dtype.itemsize, *spec.strides
    return like.new_empty_strided((len(like), *spec.shape), strides, dtype=spec.dtype, device=spec.device)


def _laid_out(whole: Tensor, spec: Spec) -> Tensor:
    """An op's results, with the strides that it promises for one sample."""
    assert (whole.shape[1:], whole.dtype) == (spec.shape, spec.dtype), f"{whole._spec} is no batch of {spec}"
    pairs = zip(spec.shape, spec.strides, whole._spec.strides[1:], strict=True)
    if any(size > 1 and wanted != given for size, wanted, given in pairs):
        return _empty_whole(whole, spec).copy_(whole)
    return whole if edge_of(whole) else detach(whole)  # a view that was made under no_grad could never get a history


def level_of(x: object) -> Level | None:
    tag: object = x._storage.vm.tag if isinstance(x, Tensor) else None
    return None if tag is None or not isinstance(tag, Level) else tag


def innermost(values: Iterable[object]) -> Level | None:
    levels = [*filter(None, map(level_of, values))]
    return max(levels, key=lambda level: level.depth) if levels else None


def batched_like(source: Tensor, made: Tensor) -> Tensor:
    """A new tensor, with a copy for each of the source's samples, so that their results can be written to it."""
    if source._storage.vm.tag is None or (level := level_of(source)) is None:
        return made
    whole = _empty_whole(source._storage.vm.memory.whole, made._spec).copy_(detach(made))
    return requires_grad_(level.sample(whole), made.requires_grad)


def require_values(x: Tensor) -> None:
    if x._storage.vm.tag is not None and level_of(x):
        raise RuntimeError(_NO_VALUES.reason)
