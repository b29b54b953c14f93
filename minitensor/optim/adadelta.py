"""Adadelta."""

from typing import ClassVar

from minitensor.ops.optim import update_rules
from minitensor.optim.optimizer import Group, Optimizer, Params

__all__ = ["Adadelta"]


class Adadelta(Optimizer):
    """Keeps running means `v` of the gradient's square and `u` of the square of `d`, and moves by `lr * d`.

    Here `d = grad * sqrt(u + eps) / sqrt(v + eps)`.
    """

    _UPDATE = update_rules.ADADELTA
    _GRAPH_KEYS: ClassVar[dict[str, str]] = {"step": "step", "square_avg": "square_avgs", "acc_delta": "acc_deltas"}
    _STATE = "step", "square_avg", "acc_delta"
    _NOT_NEGATIVE = "lr", "rho", "eps", "weight_decay"

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        contiguous_params: bool = False,
    ) -> None:
        rates = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        hints = {"capturable": capturable, "foreach": foreach, "differentiable": differentiable}
        super().__init__(params, rates | {"maximize": maximize} | hints)

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if group["rho"] > 1:
            raise ValueError(f"Adadelta: rho must be at most 1, got {group['rho']}")

    def _rates(self, group: Group) -> tuple[float | None, ...]:
        rho = float(group["rho"])
        return float(group["weight_decay"]) or None, float(group["lr"]), rho, 1 - rho, float(group["eps"])
