"""Dropping gradients, or filling many with zeros at once."""

from collections.abc import Iterable
from typing import Any

from minitensor.base import mode
from minitensor.base.op import Op, Order
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.optim.foreach import batches
from minitensor_kernels.plan import Plan


def _zero_each(plan: Plan, *arguments: Any) -> None:
    plan.map_each([{x: 0} for x in arguments[-2]])


ZERO_EACH = Op(
    "zero_each_", "*tensors", lambda specs, count: tuple(specs), _zero_each, attrs="count", mutates=int, order=Order.ANY
)


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    mode.current().interceptor.on_change("zero_grad", parameters := list(parameters))
    if set_to_none:
        for parameter in parameters:
            parameter._grad = None
        return
    grads = [x._grad for x in parameters if x._grad is not None]
    for batch in batches([x if x._edge is None and x._view is None else x.detach_() for x in grads]):
        if batch[0].is_complex():
            for grad in batch:
                grad.zero_()
        else:
            apply(ZERO_EACH, batch, (len(batch),))
