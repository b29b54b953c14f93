"""The arithmetic of each optimizer. A formula's rates are those that follow the weight decay.

A complement, such as `1 - beta`, is a rate of its own: in float32 the subtraction would lose most of its digits.
"""

from collections.abc import Callable, Sequence
from typing import Any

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


def _moments(x: Element, beta1: Expr, beta2: Expr, gain1: Expr, gain2: Expr) -> tuple[Expr, Expr]:
    return beta1 * x.state[0] + gain1 * x.gradient, _mean_square(x.state[1], x.gradient, beta2, gain2)


def _shrunk(x: Element, shrink: Expr | None) -> Expr:
    return shrink * x.parameter if shrink else x.parameter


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
    mean, square = _moments(x, beta1, beta2, gain1, gain2)
    squares = [square, call("maximum", x.state[2], square)] if amsgrad else [square]
    move = mean / (call("sqrt", squares[-1]) * root_correction + eps)
    return [_shrunk(x, shrink) - step_size * move, mean, *squares]


def _gathered(plan: Plan, numbers: Sequence[Expr]) -> Buffer:
    vector = plan.temporary("float32", [len(numbers) * _COUNTS_APART]).slice(0, 0, len(numbers), _COUNTS_APART)
    plan.map_each([{vector.slice(0, place, 1).reshape(): number} for place, number in enumerate(numbers)])
    return vector


def _by_step(name: str, formula: Callable[..., Sequence[Expr]], outputs: str, rates: int, scalars: int = 0) -> Op:
    """The record of an op that gives each parameter the numbers for its next step, computed in float64.

    Its operands are the counts of steps, any other `scalars` of the state, and `rates`. So are the formula's, with the
    counts increased by one.
    """
    results = len(outputs.split())

    def infer(operands: Sequence[Spec], kind: dtype) -> tuple[Spec, ...]:
        check_scalars(operands)
        return (make_spec([(len(operands) - rates) // (1 + scalars)], kind, operands[0].device),) * results

    def kernel(plan: Plan, *arguments: Any) -> None:
        *outs, operands, _ = arguments
        count = outs[0].numel
        counts, *others = (_gathered(plan, operands[n * count : (n + 1) * count]) for n in range(1 + scalars))
        plan.map(dict(zip(outs, formula(counts.to("float64") + 1.0, *others, *operands[-rates:]), strict=True)))

    return Op(name, "*operands", infer, kernel, attrs="dtype", outputs=outputs, numbers="operands")


def _numbers(op: Op, parameter: Tensor, *operands: Any) -> Sequence[Tensor]:
    return apply(op, operands, (dtypes.widened(parameter._spec.dtype.to_real()),))


def _correction(beta: Expr, step: Expr) -> Expr:
    """What a running mean that started at zero has to be divided by."""
    return 1.0 - call("pow", beta, step)


def _corrections(step: Expr, lr: Expr, beta1: Expr, beta2: Expr) -> list[Expr]:
    return [lr / _correction(beta1, step), 1.0 / call("sqrt", _correction(beta2, step))]


ADAM_CORRECTIONS = _by_step("adam_corrections", _corrections, "step_sizes roots", rates=3)


def _with_corrections(parameter: Tensor, state: object, counts: Sequence[Tensor], rates: Rates) -> Rates:
    """The betas to correct for are the first two, unless two others follow the formula's rates."""
    (decay, lr, *others), betas = rates[:8], rates[8:] or rates[2:4]
    return decay, *_numbers(ADAM_CORRECTIONS, parameter, *counts, lr, *betas), *others


def _adamax(x: Element, step_size: Expr, _: Expr, *rates: Any) -> list[Expr]:
    beta1, beta2, gain1, _, eps, _ = rates
    mean = beta1 * x.state[0] + gain1 * x.gradient
    peak = call("maximum", beta2 * x.state[1], call("abs", x.gradient) + eps)
    return [x.parameter - step_size * (mean / peak), mean, peak]


def _radam(x: Element, plain: Expr, adaptive: Expr, *rates: Any) -> list[Expr]:
    *averaging, eps, shrink = rates
    mean, square = _moments(x, *averaging)
    rate = where(adaptive.eq(0.0), plain, adaptive / (call("sqrt", square) + eps))
    return [_shrunk(x, shrink) - rate * mean, mean, square]


def _rectified(step: Expr, lr: Expr, beta1: Expr, beta2: Expr) -> list[Expr]:
    """The second rate is zero while the mean of squares spans too few steps for its variance to be bounded."""
    plain, second, longest = lr / _correction(beta1, step), _correction(beta2, step), 2.0 / (1.0 - beta2) - 1.0
    span = longest - 2.0 * step * call("pow", beta2, step) / second
    ratio = (span - 4.0) * (span - 2.0) * longest / ((longest - 4.0) * (longest - 2.0) * span)
    return [plain, where(span > 5.0, plain * call("sqrt", ratio * second), 0.0)]


RADAM_RATES = _by_step("radam_rates", _rectified, "plain adaptive", rates=3)


def _with_rectification(parameter: Tensor, state: object, counts: Sequence[Tensor], rates: Rates) -> Rates:
    decay, lr, *others = rates
    return decay, *_numbers(RADAM_RATES, parameter, *counts, lr, *others[:2]), *others


def _nadam(x: Element, of_gradient: Expr, of_mean: Expr, root: Expr, product: Expr, *rates: Any) -> list[Expr]:
    *averaging, eps, shrink = rates
    mean, square = _moments(x, *averaging)
    move = (of_gradient * x.gradient + of_mean * mean) / (call("sqrt", square) * root + eps)
    return [_shrunk(x, shrink) - move, mean, square, product]


def _looking_ahead(step: Expr, product: Expr, lr: Expr, beta1: Expr, beta2: Expr, decay: Expr) -> list[Expr]:
    """`product` is that of all momenta so far, which is kept in float32."""
    now, later = (beta1 * (1.0 - 0.5 * call("pow", 0.96, n * decay)) for n in (step, step + 1.0))
    product = (product * now.to("float32")).to("float64")
    root = 1.0 / call("sqrt", _correction(beta2, step))
    return [lr * (1.0 - now) / (1.0 - product), lr * later / (1.0 - product * later), root, product]


NADAM_RATES = _by_step("nadam_rates", _looking_ahead, "of_gradient of_mean roots products", rates=4, scalars=1)


def _with_momenta(
    parameter: Tensor, state: Sequence[Sequence[Tensor]], counts: Sequence[Tensor], rates: Rates
) -> Rates:
    decay, lr, *others, momentum_decay = rates
    return decay, *_numbers(NADAM_RATES, parameter, *counts, *state[-1], lr, *others[:2], momentum_decay), *others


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
ADAMAX = Update(update_op("adamax", _adamax), _with_corrections)
RADAM = Update(update_op("radam", _radam), _with_rectification)
NADAM = Update(update_op("nadam", _nadam, scalars=1), _with_momenta)
RMSPROP = Update(update_op("rmsprop", _rmsprop, "centered"))
ADAGRAD = Update(update_op("adagrad", _adagrad))
ADADELTA = Update(update_op("adadelta", _adadelta))
