"""RMSprop."""

from typing import ClassVar

from minitensor.ops.optim import update_rules
from minitensor.optim.optimizer import Group, Optimizer, Params

__all__ = ["RMSprop"]


class RMSprop(Optimizer):
    """Keeps a running mean `v` of the gradient's square, and moves by `lr * grad / (sqrt(v) + eps)`.

    `centered` takes the square of the gradient's running mean from `v`, and `momentum` smooths the moves.
    """

    _UPDATE = update_rules.RMSPROP
    _GRAPH_KEYS: ClassVar[dict[str, str]] = {
        "step": "step",
        "square_avg": "mean_square",
        "grad_avg": "mean_gradient",
        "momentum_buffer": "momentum",
    }
    _STATE = "step", "square_avg"
    _NOT_NEGATIVE = "lr", "alpha", "eps", "weight_decay", "momentum"
    _FLAGS = "maximize", "centered"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        contiguous_params: bool = False,
    ) -> None:
        rates = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        hints = {"capturable": capturable, "foreach": foreach, "differentiable": differentiable}
        super().__init__(params, rates | {"centered": centered, "maximize": maximize} | hints)

    def _rates(self, group: Group) -> tuple[float | None, ...]:
        alpha, decay, momentum = float(group["alpha"]), float(group["weight_decay"]), float(group["momentum"])
        return decay or None, float(group["lr"]), alpha, 1 - alpha, float(group["eps"]), momentum or None

    def _state_names(self, group: Group) -> tuple[str, ...]:
        optional = {"grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
        return *self._STATE, *(name for name, is_needed in optional.items() if is_needed)
