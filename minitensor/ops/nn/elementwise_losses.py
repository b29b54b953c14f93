"""The records of losses that have a term for each element. Each is one pass forward, and one for each gradient."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from minitensor.base.dtypes import dtype
from minitensor.base.op import Op
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, broadcast
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating, floats_only, result_spec
from minitensor.ops.math.formulas import Rule, applied, asking_for, formula_of, fused, parameters_of, where
from minitensor.ops.math.weighting import slope_by_weight, weighted
from minitensor.ops.nn.activation import LOGSIGMOID
from minitensor_kernels import expression, layout
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan


def check_reduction(op: str, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


@remembered
def attrs_for(op: str, reduction: str, ndim: int) -> tuple[tuple[int, ...], bool]:
    """The dimensions to sum over, and whether to average."""
    check_reduction(op, reduction)
    return tuple(range(0 if reduction == "none" else ndim)), reduction == "mean"


class Loss(NamedTuple):
    op: Op
    caller: str
    tensors: list[str]  # the names of the inputs that must be given as tensors, which come first

    def __call__(self, reduction: str, *inputs: Any) -> Tensor:
        ndim = 0
        for name, x in zip(self.tensors, inputs, strict=False):
            ndim = max(ndim, require_tensor(self.caller, x, name).ndim)
        for x in inputs[len(self.tensors) :]:
            ndim = max(ndim, x.ndim) if isinstance(x, Tensor) else ndim
        return apply(self.op, inputs, attrs_for(self.caller, reduction, ndim))


def _rule(name: str, slope: Rule) -> Rule:
    own = parameters_of(slope)
    scaled = fused(name, asking_for(["g", "share", *own], lambda g, share, *inputs: g * share * slope(*inputs)))

    def rule(g: Tensor, specs: tuple[Spec | None, ...], dims: tuple[int, ...], averages: bool, *inputs: Any) -> Any:
        shape, share = _shape_of(specs), 1.0
        if dims and g.ndim:  # under vmap
            g = g.reshape(*g.shape, *[1] * len(dims))
        if averages:
            share /= max(math.prod(shape[dim] for dim in dims), 1)
        grad = scaled(g, share, *inputs)
        return grad if grad.shape == shape else grad.expand(shape)

    return asking_for(["g", "specs", "dims", "averages", *own], rule)


@remembered
def _shape_of(specs: tuple[Spec | None, ...]) -> tuple[int, ...]:
    return broadcast(*filter(None, specs))


def _loss(name: str, term: Rule, promote: Callable[..., dtype] = floats_only, rest: str = "", **slopes: Rule) -> Loss:
    """`slopes` has the derivatives of `term`. The inputs in `rest` may be numbers or None."""
    names, formula = parameters_of(term), formula_of(term)

    def compute(*specs: Spec) -> dtype:
        return promote(*(spec for spec in specs if not spec.is_number))

    def infer(*arguments: Any) -> Spec:
        *specs, dims, _ = arguments
        specs = [*filter(None, specs)]
        terms = result_spec(compute(*specs), *specs)
        return terms.like(terms.shape[: dims[0]]) if dims else terms

    def kernel(plan: Plan, out: Buffer, *arguments: Any) -> None:
        *inputs, dims, averages = arguments
        terms: Expr = formula(*inputs)
        if not dims:
            return plan.map({out: terms})
        shape = layout.broadcast_shapes(*(leaf.shape for leaf in expression.lower([terms]).leaves))
        count, out = math.prod(shape[dim] for dim in dims), out.unsqueeze(*dims)
        wide = terms.to(plan.accumulator(terms.dtype))
        return plan.reduce_and_map("add", [wide], dims, lambda total: {out: total / count if averages else total})

    rules = {target: _rule(f"{name}_{target}", slope) for target, slope in slopes.items()}
    fields: Any = {"attrs": "dims averages", "numbers": rest, "optional": rest, "compute": compute, "amp": "float32"}
    op = Op(name, " ".join(names), infer, kernel, rules, **fields)
    return Loss(op, name, [x for x in names if x not in rest.split()])


def _times(weight: Any, x: Any) -> Any:
    return x if weight is None else weight * x


MSE = _loss(
    "mse_loss",
    lambda input, target: (input - target) ** 2,
    input=lambda input, target: 2 * (input - target),
    target=lambda input, target: 2 * (target - input),
)
L1 = _loss(
    "l1_loss",
    lambda input, target: (input - target).abs(),
    input=lambda input, target: (input - target).sign(),
    target=lambda input, target: (target - input).sign(),
)


def _huber(error: Any, delta: Any) -> Any:
    near = error.clamp(-delta, delta)
    return near * (error - 0.5 * near)


HUBER = _loss(
    "huber_loss",
    lambda input, target, delta: _huber(input - target, delta),
    rest="delta",
    input=lambda input, target, delta: (input - target).clamp(-delta, delta),
    target=lambda input, target, delta: (target - input).clamp(-delta, delta),
)
SMOOTH_L1 = _loss(
    "smooth_l1_loss",
    lambda input, target, beta: _huber(input - target, beta) / beta,
    rest="beta",
    input=lambda input, target, beta: (input - target).clamp(-beta, beta) / beta,
    target=lambda input, target, beta: (target - input).clamp(-beta, beta) / beta,
)


def _log_sigmoid(x: Any) -> Any:
    return applied(LOGSIGMOID.op, x)


def _logistic(input: Any, target: Any, pos_weight: Any) -> Any:
    excess = (-input.abs()).exp().log1p()
    above, below = where(input < 0, 0, input) + excess, where(input < 0, -input, 0) + excess
    return weighted(1 - target, above) + weighted(_times(pos_weight, target), below)


def _logistic_target_slope(input: Any, target: Any, pos_weight: Any) -> Any:
    no, yes = slope_by_weight(1 - target, _log_sigmoid(-input)), slope_by_weight(target, _log_sigmoid(input))
    return no - _times(pos_weight, yes)


LOGISTIC = _loss(
    "binary_cross_entropy_with_logits",
    _logistic,
    rest="pos_weight",
    input=lambda input, target, pos_weight: (
        (1 - target) * input.sigmoid() - _times(pos_weight, target) * (-input).sigmoid()
    ),
    target=_logistic_target_slope,
    pos_weight=lambda input, target: -weighted(target, _log_sigmoid(input)),
)
SOFT_MARGIN = _loss(
    "soft_margin_loss",
    lambda input, target: -_log_sigmoid(input * target),
    input=lambda input, target: -target * (-input * target).sigmoid(),
    target=lambda input, target: -input * (-input * target).sigmoid(),
)


def _log_ratio(input: Any, target: Any) -> Any:
    return where(target == 0, 1, target).log() - input


KL_DIV = _loss(
    "kl_div",
    lambda input, target: weighted(target, _log_ratio(input, target)),
    input=lambda target: -target,
    target=lambda input, target: slope_by_weight(target, _log_ratio(input, target)) + where(target == 0, 0, 1),
)
KL_DIV_OF_LOGS = _loss(
    "kl_div_of_logs",
    lambda input, target: weighted(target.exp(), target - input),
    input=lambda target: -target.exp(),
    target=lambda input, target: weighted(target.exp(), target - input + 1),
)._replace(caller="kl_div")
POISSON = _loss(
    "poisson_nll_loss",
    lambda input, target: input.exp() - weighted(target, input),
    floating,
    input=lambda input, target: input.exp() - target,
    target=lambda input, target: -slope_by_weight(target, input),
)
MARGIN_RANKING = _loss(
    "margin_ranking_loss",
    lambda input1, input2, target, margin: (margin - target * (input1 - input2)).clamp(min=0),
    floating,
    "margin",
    input1=lambda input1, input2, target, margin: where(margin >= target * (input1 - input2), -target, 0),
    input2=lambda input1, input2, target, margin: where(margin >= target * (input1 - input2), target, 0),
    target=lambda input1, input2, target, margin: where(margin >= target * (input1 - input2), input2 - input1, 0),
)
