"""Views, and how their histories keep up when one of the tensors on a storage is written.

A view remembers its base and the steps from there. Writing to a base changes only the base's history, and a view that
finds it changed rebuilds its own from those steps. Writing to a view changes the base's history, by a `CopySlices`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from minitensor.base import mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, may_overlap_itself
from minitensor.core.node import AccumulateGrad, Edge, Node, set_history
from minitensor.core.op_node import OpNode
from minitensor.core.tensor import Tensor, require_tensor, wrap
from minitensor.vm.preparing import named_after

# The last step, as (the steps before it, op, attrs, input spec, output spec). No steps at all are ().
Steps = tuple[Any, ...]

_MOST_STEPS = 8  # that a write replays. More are first made into one


def _strided_like(spec: Spec, like: Tensor) -> Tensor:
    """Steps select the same elements only from a tensor with the strides of the one that they began at."""
    return like.new_empty_strided(spec.shape, spec.strides)


def _shortcut_grad(g: Tensor, specs: Sequence[Spec], shape: Any, strides: Any, offset: int) -> Tensor:
    whole = _strided_like(specs[0], g).zero_()
    make_view(SHORTCUT, whole, (shape, strides, offset), mode.current().grad_enabled).copy_(g)
    return whole


SHORTCUT: Op = Op(
    "view_of_views",
    "x",
    lambda x, shape, strides, offset: (x.viewed(shape, strides), offset),
    None,
    {"x": _shortcut_grad},
    attrs="shape strides offset",
)


class ViewLink:
    """`steps` is None if autograd did not see them (under `no_grad`, or inside a `Function`) or they no longer hold."""

    __slots__ = ("base", "base_edge", "base_offset", "base_spec", "steps")

    def __init__(self, base: Tensor, steps: Steps | None) -> None:
        self.base, self.steps = base, steps
        self.base_spec, self.base_offset = base._spec, base._offset  # where the steps begin
        self.base_edge = base._edge  # what the view's own history was built on

    def in_order(self) -> list[Steps]:
        listed: list[Steps] = []
        steps = self.steps
        while steps:
            listed.append(steps[1:])
            steps = steps[0]
        if len(listed) > _MOST_STEPS:
            base, view = listed[-1][2], listed[0][3]
            if base.dtype is view.dtype and not may_overlap_itself(base) and not may_overlap_itself(view):
                offset = sum(geometry(op, before, attrs)[1] for op, attrs, before, _ in listed)
                listed = [(SHORTCUT, (view.shape, view.strides, offset // base.dtype.itemsize), base, view)]
                self.steps = (), *listed[0]
        return listed[::-1]


def link_of(tensor: Tensor) -> ViewLink | None:
    link = tensor._view
    if link is not None and link.base._storage is not tensor._storage:  # the base was given other data
        link = tensor._view = None
    elif link is not None and (link.base_spec is not link.base._spec or link.base_offset != link.base._offset):
        link.steps = None  # it has the same data, laid out anew
    return link


def edge_of(tensor: Tensor) -> Edge | None:
    """Where a tensor's gradient goes, or None if it needs none."""
    link = tensor._view
    if link is None or link.base_edge is link.base._edge or link_of(tensor) is None:
        return tensor._edge
    if link.steps is None:
        if tensor._edge is not None:
            raise RuntimeError(
                "this view was made inside a Function or before its base's data was set, and the base has since been "
                "written; use a clone() in place of the view"
            )
        return None
    edge = base_edge = link.base._edge
    for op, attrs, before, after in link.in_order() if edge else ():
        edge = OpNode(op, attrs, (edge,), (before,), after), 0
    set_history(tensor, edge)
    link.base_edge = base_edge  # last, so that another thread never takes the old history for the new
    return edge


@functools.lru_cache(maxsize=4096)
def geometry(op: Op, spec: Spec, attrs: tuple[Any, ...]) -> tuple[Spec, int]:
    try:
        result, offset = op.infer(spec, *attrs)
    except (RuntimeError, IndexError, ValueError) as error:
        raise named_after(op, error) from None
    return result, offset * spec.dtype.itemsize if result.numel else 0


def make_view(op: Op, x: Tensor, attrs: tuple[Any, ...], grad_enabled: bool) -> Tensor:
    before = x._spec if isinstance(x, Tensor) else require_tensor(op.name, x)
    spec, offset = geometry(op, before, attrs)
    storage = x._storage
    if storage.vm.tag is not None:
        storage.make_row_major()
    view = wrap(spec, storage, x._offset + offset)
    if x._view is None or (link := link_of(x)) is None:
        base, edge = x, x._edge
        steps: Steps | None = ()
    else:
        base, steps, edge = link.base, link.steps, edge_of(x)
    view._view = ViewLink(base, (steps, op, attrs, before, spec) if grad_enabled and steps is not None else None)
    if grad_enabled and edge is not None:
        view._edge = OpNode(op, attrs, (edge,), (before,), spec), 0
    return view


class CopySlices(Node):
    """A base after a write through a view: its old value, with the view's new value laid over it."""

    __slots__ = ("steps",)

    def __init__(self, link: ViewLink, written: Edge) -> None:
        super().__init__((link.base._edge, written), (link.base._spec,))
        self.steps = link.in_order()

    def split(self, gradient: Tensor, is_private: bool) -> tuple[Tensor, Tensor]:
        """The gradients of the old value and of the write. A private one is reused, at the cost of the view alone."""
        base = self.steps[0][2]
        if not (is_private and gradient._spec is base):
            gradient = _strided_like(base, gradient).copy_(gradient)
        region = gradient
        for op, attrs, _, _ in self.steps:
            region = make_view(op, region, attrs, mode.current().grad_enabled)
        written = region.clone()
        region.zero_()
        return gradient, written


def check_recordable_write(name: str, target: Tensor) -> None:
    link = link_of(target)
    edge = (link.base if link else target)._edge
    if edge is not None and isinstance(edge[0], AccumulateGrad):
        raise RuntimeError(
            f"{name}: {'a view of ' if link else ''}a leaf tensor that requires grad is being used in an in-place "
            "operation; do it under no_grad(), or on a clone()"
        )
    if link and link.steps is None:
        raise RuntimeError(
            f"{name}: this view was made under no_grad(), inside a Function or before its base's data was set, so a "
            "write to it cannot be recorded; make the view anew with gradients enabled, or write to a clone()"
        )


def record_write(target: Tensor, edge: Edge) -> None:
    set_history(target, edge)
    if link := link_of(target):
        set_history(link.base, (CopySlices(link, edge), 0))
        edge_of(target)  # its gradient now reaches the write by way of the base
