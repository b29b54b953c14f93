"""Adamax, NAdam and RAdam."""

from typing import ClassVar

from minitensor.core.tensor import Tensor
from minitensor.ops.optim import update_rules
from minitensor.optim.adam import WithBetas
from minitensor.optim.optimizer import Group, Params

__all__ = ["Adamax", "NAdam", "RAdam"]


class Adamax(WithBetas):
    """Adam that divides by a decaying maximum of the gradient's size, in place of a root mean square."""

    _UPDATE = update_rules.ADAMAX
    _GRAPH_KEYS: ClassVar[dict[str, str]] = {"step": "step", "exp_avg": "m", "exp_inf": "u"}
    _STATE = "step", "exp_avg", "exp_inf"

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        rates = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        hints = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, rates | {"maximize": maximize} | hints)


class NAdam(WithBetas):
    """Adam with Nesterov's momentum, which rises from half of `betas[0]` to all of it as `momentum_decay` says."""

    _UPDATE = update_rules.NADAM
    _GRAPH_KEYS: ClassVar[dict[str, str]] = WithBetas._GRAPH_KEYS | {"mu_product": "mu_product"}
    _STATE = (*WithBetas._STATE, "mu_product")
    _NOT_NEGATIVE = (*WithBetas._NOT_NEGATIVE, "momentum_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        rates = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "momentum_decay": momentum_decay}
        flags = {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        hints = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, rates | flags | hints)

    def _rates(self, group: Group) -> tuple[float | None, ...]:
        return *super()._rates(group), float(group["momentum_decay"])

    def _new_state(self, group: Group, parameter: Tensor) -> dict[str, Tensor]:
        state = super()._new_state(group, parameter)
        state["mu_product"].fill_(1)
        return state


class RAdam(WithBetas):
    """Adam that damps its early steps, while `v` is a poor estimate. The first few move by `lr * m` alone."""

    _UPDATE = update_rules.RADAM

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        rates = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        hints = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, rates | flags | hints)
