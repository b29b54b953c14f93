"""A new tensor that is a copy of another, or zeros, except in one of its views."""

from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, make_spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan


def _kernel(plan: Plan, out: Buffer, x: Expr, source: Expr, shape: Sequence[int], view: Op, attrs: Any) -> None:
    part, offset = view.infer(make_spec(shape, dtypes.uint8, CPU), *attrs)
    plan.map({out: x})
    plan.map({out.reshape(out.numel).slice(0, offset, 1).restride(part.shape, part.strides): source})


def _infer(x: Spec, source: Spec, shape: Sequence[int], view: Op, attrs: Any) -> Spec:
    return (source if x.is_number else x).like(shape)


def by_steps(x: Any, source: Any, shape: Sequence[int], view: Op, attrs: Any) -> Tensor:
    """The same from simpler ops, for complex numbers."""
    result: Tensor = (x if isinstance(x, Tensor) else source).new_empty(shape).copy_(x)
    apply(view, (result,), attrs).copy_(source)
    return result


# The view is a slice or a diagonal, and is given by its op and that op's attributes. One of the inputs may be a number.
OVERLAY: Op = Op(
    "overlay",
    "x source",
    _infer,
    _kernel,
    {
        "x": lambda g, shape, view, attrs: apply(OVERLAY, (g, 0), (shape, view, attrs)),
        "source": lambda g, view, attrs: apply(view, (g,), attrs),
    },
    attrs="shape view attrs",
    numbers="x source",
    order=Order.ANY,
    only_moves=True,
)
