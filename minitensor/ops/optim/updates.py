"""What optimizer updates share: one pass over many parameters and their state.

Rates are operands, so new ones prepare nothing. The operands of an update are, a kind at a time: the parameters, each
kind of state, the counts of steps if it keeps any, and the gradients. Then come the rates, and a flag to skip it all.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from minitensor.base import dtypes
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.lowering import lowers
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floats_only
from minitensor.ops.complex.pairs import view_as_real
from minitensor.ops.optim.foreach import Scalar, check_scalars, read_scalars
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer, Call, Expr
from minitensor_kernels.plan import Plan

Rates = Sequence[Scalar | None]  # None stands for a term that is absent
PendingCall = tuple[Op, tuple[Any, ...], tuple[Any, ...]]  # the arguments of `apply`


class Element(NamedTuple):
    """What a formula knows of one element, in float32 or float64."""

    parameter: Expr
    gradient: Expr  # negated for `maximize`, and with the weight decay added
    state: list[Expr]
    step: Any  # how many steps came before this one, or None if they are not counted


class Update(NamedTuple):
    """An update's op. `derive(parameter, state, counts, rates)` turns the rates into those that its formula reads."""

    op: Op
    derive: Callable[[Tensor, Sequence[Sequence[Tensor]], Sequence[Tensor], Rates], Rates] | None = None

    def call(
        self,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        state: Sequence[Sequence[Tensor]],
        counts: Sequence[Tensor],
        rates: Rates,
        variant: tuple[bool, ...],
        skip: Tensor | None = None,
    ) -> PendingCall:
        """The call that updates parameters of one device and dtype. Making it changes nothing, and with numbers for
        rates, running it allocates nothing. `rates` begin with the weight decay, and `variant` with `maximize`.
        """
        operands = itertools.chain(parameters, *state, counts, gradients)
        numbers = self.derive(parameters[0], state, counts, rates) if self.derive else rates
        return self.op, (*operands, *numbers, skip), (len(parameters), len(state), bool(counts), *variant)


def _written(count: int, state_kinds: int, has_counts: bool, *_: Any) -> int:
    return count * (1 + state_kinds + has_counts)


def _split(operands: Sequence[Any], count: int, state_kinds: int, has_counts: bool) -> tuple[list[Any], Sequence[Any]]:
    """For each parameter: itself with its state, its count of steps, and its gradient. And then the rates."""
    counts, gradients = count * (1 + state_kinds), _written(count, state_kinds, has_counts)
    rows = [
        (operands[place:counts:count], operands[counts + place] if has_counts else None, operands[gradients + place])
        for place in range(count)
    ]
    return rows, operands[gradients + count : -1]


def _infer(scalars: int, operands: Sequence[Spec], *attrs: Any) -> tuple[Spec, ...]:
    (rows, rates), skip = _split(operands, *attrs[:3]), operands[-1]
    for (parameter, *state), step, gradient in rows:
        floats_only(parameter)
        wide = parameter.like(dtype=dtypes.widened(parameter.dtype))
        for other in (*state[: len(state) - scalars], gradient):
            if other.like(dtype=dtypes.widened(other.dtype)) is not wide:
                raise RuntimeError(
                    f"a {parameter} parameter on {parameter.device} does not match "
                    f"its {other} gradient or state on {other.device}"
                )
        check_scalars([step, *state[len(state) - scalars :]])
    check_scalars([rate for rate in rates if rate and rate.shape != (len(rows),)])
    if skip and (skip.ndim or skip.dtype is not dtypes.bool_):
        raise RuntimeError(f"the flag that skips a step must be a 0-dim bool tensor, not {skip}")
    return tuple(operands[: _written(*attrs)])


def _unless(skip: Buffer | None, target: Buffer, value: Expr) -> Expr:
    """Unlike `where`, this does not widen half precision, which could change the bits of a NaN that it keeps."""
    return Call(target.dtype, "where", (skip, target, value.to(target.dtype))) if skip else value


def _own(rate: Expr | None, place: int) -> Any:
    """A derived rate may be a vector, with a value for each parameter."""
    return rate.slice(0, place, 1).reshape() if isinstance(rate, Buffer) and rate.shape else rate


def _on_each_part(op: Op, *given: Any) -> Any:
    """The two parts of a complex parameter are updated as two real ones."""
    count = len(given) - len(op.attrs.split())
    operands = [view_as_real(x) if isinstance(x, Tensor) and x.dtype.is_complex else x for x in given[:count]]
    apply(op, operands, given[count:])
    return given[0]


def update_op(name: str, formula: Callable[..., Sequence[Expr]], flags: str = "", scalars: int = 0) -> Op:
    """The record of an update. `formula(element, *rates, *flags)` gives the new parameter and the new state.

    The last `scalars` kinds of state are one number for each parameter.
    """

    def kernel(plan: Plan, *arguments: Any) -> None:
        operands, count, state_kinds, has_counts, maximize, *chosen = arguments[-5 - len(flags.split()) :]
        (rows, given), skip = _split(operands, count, state_kinds, has_counts), operands[-1]
        dtype = widened(operands[0].dtype)
        decay, *rates = read_scalars(plan, given, dtype)
        updates, of_numbers = [], []
        for place, (targets, step, gradient) in enumerate(rows):
            parameter, *state = (x.widen() for x in targets)
            downhill = -gradient if maximize else gradient.widen()
            direction = downhill + decay * parameter if decay else downhill
            element = Element(parameter, direction, state, step and step.to(dtype))
            values = formula(element, *(_own(rate, place) for rate in rates), *chosen)
            writes = [(x, _unless(skip, x, value)) for x, value in zip(targets, values, strict=True)]
            updates.append(dict(writes[: len(writes) - scalars]))
            if step:
                of_numbers.append({step: _unless(skip, step, step + 1.0), **dict(writes[len(writes) - scalars :])})
        plan.map_each(updates)
        plan.map_each(of_numbers)

    lowers(name)(_on_each_part)
    return Op(
        name,
        "*operands",
        partial(_infer, scalars),
        kernel,
        attrs=f"count state_kinds has_counts maximize {flags}",
        numbers="operands",
        optional="operands",
        mutates=_written,
        order=Order.ANY,
        widens="operands",
    )
