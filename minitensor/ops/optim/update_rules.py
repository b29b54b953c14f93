"""The arithmetic of each optimizer. A formula's rates are those that follow the weight decay.

A complement, such as `1 - beta`, is a rate of its own: in float32 the subtraction would lose most of its digits.
"""

from collections.abc import Sequence

from minitensor.base import dtypes
from minitensor.base.dtypes import dtype
from minitensor.base.op import Op
from minitensor.base.spec import Spec, make_spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.optim.foreach import check_scalars
from minitensor.ops.optim.updates import Element, Rates, Update, update_op
from minitensor_kernels.expression import Buffer, Expr, call, where
from minitensor_kernels.plan import Plan

_COUNTS_APART = 4  # 16 bytes: on CUDA, copies to places that are aligned alike share a launch


def _sgd(x: Element, lr: Expr, momentum: Expr | None, gain: Expr | None, nesterov: bool) -> list[Expr]:
    if not momentum:
        return [x.parameter - lr * x.gradient]
    # The first velocity is the gradient itself, whatever the dampening.
    velocity = momentum * x.state[0] + (where(x.step.eq(0.0), 1.0, gain) * x.gradient if gain else x.gradient)
    return [x.parameter - lr * (x.gradient + momentum * velocity if nesterov else velocity), velocity]


def _mean_square(old: Expr, value: Expr, keep: Expr, gain: Expr) -> Expr:
    return keep * old + gain * value * value


def _adam(
    x: Element,
    step_size: Expr,
    root_correction: Expr,
    beta1: Expr,
    beta2: Expr,
    gain1: Expr,
    gain2: Expr,
    eps: Expr,
    shrink: Expr | None,
    amsgrad: bool,
) -> list[Expr]:
    mean, square = beta1 * x.state[0] + gain1 * x.gradient, _mean_square(x.state[1], x.gradient, beta2, gain2)
    squares = [square, call("maximum", x.state[2], square)] if amsgrad else [square]
    start = shrink * x.parameter if shrink else x.parameter
    return [start - step_size * (mean / (call("sqrt", squares[-1]) * root_correction + eps)), mean, *squares]


def _infer_corrections(operands: Sequence[Spec], kind: dtype) -> tuple[Spec, Spec]:
    check_scalars(operands)
    return (make_spec([len(operands) - 3], kind, operands[0].device),) * 2


def _corrections(plan: Plan, step_sizes: Buffer, roots: Buffer, operands: Sequence[Expr], kind: dtype) -> None:
    *counts, lr, beta1, beta2 = operands
    gathered = plan.temporary("float32", [len(counts) * _COUNTS_APART]).slice(0, 0, len(counts), _COUNTS_APART)
    plan.map_each([{gathered.slice(0, place, 1).reshape(): count} for place, count in enumerate(counts)])
    steps = gathered.to("float64") + 1.0
    first, second = (1.0 - call("pow", beta, steps) for beta in (beta1, beta2))
    plan.map({step_sizes: lr / first, roots: 1.0 / call("sqrt", second)})


# For each parameter's next step, `lr / (1 - beta1**step)` and `1 / sqrt(1 - beta2**step)`, computed in float64.
ADAM_CORRECTIONS = Op(
    "adam_corrections",
    "*operands",
    _infer_corrections,
    _corrections,
    attrs="dtype",
    outputs="step_sizes roots",
    numbers="operands",
)


def _with_corrections(parameter: Tensor, counts: Sequence[Tensor], rates: Rates) -> Rates:
    """The betas to correct for are the first two, unless two others follow the formula's rates."""
    (decay, lr, *others), betas = rates[:8], rates[8:] or rates[2:4]
    corrections = apply(ADAM_CORRECTIONS, (*counts, lr, *betas), (dtypes.widened(parameter._spec.dtype),))
    return decay, *corrections, *others


def _rmsprop(
    x: Element, lr: Expr, alpha: Expr, gain: Expr, eps: Expr, momentum: Expr | None, centered: bool
) -> list[Expr]:
    state = [spread := _mean_square(x.state[0], x.gradient, alpha, gain)]
    if centered:
        state.append(mean := x.state[1] + gain * (x.gradient - x.state[1]))
        spread = spread - mean * mean
    move = x.gradient / (call("sqrt", spread) + eps)
    if momentum:
        state.append(move := momentum * x.state[-1] + move)
    return [x.parameter - lr * move, *state]


def _adagrad(x: Element, lr: Expr, lr_decay: Expr | None, eps: Expr) -> list[Expr]:
    total = x.state[0] + x.gradient * x.gradient
    rate = lr / (1.0 + x.step * lr_decay) if lr_decay else lr
    return [x.parameter - rate * (x.gradient / (call("sqrt", total) + eps)), total]


def _adadelta(x: Element, lr: Expr, rho: Expr, gain: Expr, eps: Expr) -> list[Expr]:
    square = _mean_square(x.state[0], x.gradient, rho, gain)
    move = call("sqrt", x.state[1] + eps) / call("sqrt", square + eps) * x.gradient
    return [x.parameter - lr * move, square, _mean_square(x.state[1], move, rho, gain)]


SGD = Update(update_op("sgd", _sgd, "nesterov"))
ADAM = Update(update_op("adam", _adam, "amsgrad"), _with_corrections)
RMSPROP = Update(update_op("rmsprop", _rmsprop, "centered"))
ADAGRAD = Update(update_op("adagrad", _adagrad))
ADADELTA = Update(update_op("adadelta", _adadelta))
