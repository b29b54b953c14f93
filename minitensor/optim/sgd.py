"""Stochastic gradient descent."""

import math
from typing import ClassVar

from minitensor.core.tensor import Tensor
from minitensor.ops.optim import update_rules
from minitensor.optim.optimizer import Group, Optimizer, Params

__all__ = ["SGD"]


class SGD(Optimizer):
    """With `g = grad + weight_decay * p`, a step is `v = momentum * v + (1 - dampening) * g` and `p -= lr * v`.

    The first `v` is `g`. `nesterov` moves by `g + momentum * v` instead, and `maximize` negates `grad`. `foreach` and
    `fused` change nothing: an update is always one pass over many parameters.
    """

    _UPDATE = update_rules.SGD
    _GRAPH_KEYS: ClassVar[dict[str, str]] = {"momentum_buffer": "momentum", "step": "step"}
    _STATE = ("momentum_buffer",)
    _NOT_NEGATIVE = "lr", "momentum", "weight_decay"
    _FLAGS = "maximize", "nesterov"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        contiguous_params: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if not math.isfinite(group["dampening"]):
            raise ValueError(f"SGD: dampening must be finite, got {group['dampening']}")
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError(
                f"SGD: nesterov needs momentum and no dampening, got {group['momentum']} and {group['dampening']}"
            )

    def _rates(self, group: Group) -> tuple[float | None, ...]:
        momentum = float(group["momentum"]) or None
        gain = 1.0 - float(group["dampening"]) if momentum and group["dampening"] else None
        return float(group["weight_decay"]) or None, float(group["lr"]), momentum, gain

    def _state_names(self, group: Group) -> tuple[str, ...]:
        if not group["momentum"]:
            return ()
        # Only dampening makes the first step special, so only then are steps counted.
        return (*self._STATE, "step") if group["dampening"] else self._STATE

    def _new_state(self, group: Group, parameter: Tensor) -> dict[str, Tensor]:
        state = super()._new_state(group, parameter)
        if "step" in state and self.state.get(parameter, {}).get("momentum_buffer") is not None:
            state["step"].fill_(1)  # a velocity that comes without a count is past its first step
        return state
