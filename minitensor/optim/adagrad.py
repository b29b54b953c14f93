"""Adagrad."""

from typing import ClassVar

from minitensor.core.tensor import Tensor
from minitensor.ops.optim import update_rules
from minitensor.optim.optimizer import Group, Optimizer, Params

__all__ = ["Adagrad"]


class Adagrad(Optimizer):
    """Keeps the `sum` of the gradient's squares, and moves by `lr * grad / (sqrt(sum) + eps)`.

    After `n` steps, `lr` is divided by `1 + n * lr_decay`.
    """

    _UPDATE = update_rules.ADAGRAD
    _GRAPH_KEYS: ClassVar[dict[str, str]] = {"step": "step", "sum": "sum"}
    _STATE = "step", "sum"
    _NOT_NEGATIVE = "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        contiguous_params: bool = False,
    ) -> None:
        rates = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        others = {"initial_accumulator_value": initial_accumulator_value, "maximize": maximize}
        super().__init__(
            params, rates | others | {"foreach": foreach, "differentiable": differentiable, "fused": fused}
        )

    def _rates(self, group: Group) -> tuple[float | None, ...]:
        decay, lr_decay = float(group["weight_decay"]), float(group["lr_decay"])
        return decay or None, float(group["lr"]), lr_decay or None, float(group["eps"])

    def _new_state(self, group: Group, parameter: Tensor) -> dict[str, Tensor]:
        state = super()._new_state(group, parameter)
        state["sum"].fill_(group["initial_accumulator_value"])
        return state
