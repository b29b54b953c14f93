"""Adam, AdamW, and what they share with their variants."""

from collections.abc import Mapping, Sized
from typing import Any, ClassVar

from minitensor.ops.optim import update_rules
from minitensor.optim.optimizer import Group, Optimizer, Params

__all__ = ["Adam", "AdamW"]


class WithBetas(Optimizer):
    """An optimizer that keeps two running statistics of the gradient, which decay by `betas`."""

    _GRAPH_KEYS: ClassVar[dict[str, str]] = {"step": "step", "exp_avg": "m", "exp_avg_sq": "v"}
    _STATE: ClassVar[tuple[str, ...]] = "step", "exp_avg", "exp_avg_sq"
    _NOT_NEGATIVE: ClassVar[tuple[str, ...]] = "lr", "eps", "weight_decay"

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        betas = group["betas"]
        if not isinstance(betas, Sized) or len(betas) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers from 0 to below 1, got {betas}")

    def _rates(self, group: Group) -> tuple[float | None, ...]:
        lr, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), map(float, group["betas"])
        is_decoupled = decay and group.get("decoupled_weight_decay")
        added, shrink = (None, 1 - lr * decay) if is_decoupled else (decay or None, None)
        return added, lr, beta1, beta2, 1 - beta1, 1 - beta2, float(group["eps"]), shrink


class Adam(WithBetas):
    """Keeps running means `m` of the gradient and `v` of its square, and moves by `lr * m / (sqrt(v) + eps)`.

    With `do_bias_correction`, both means are corrected for having started at zero. `amsgrad` divides by the largest `v`
    so far. Weight decay is added to the gradient, or with `decoupled_weight_decay` shrinks the parameter by
    `lr * weight_decay` of itself.
    """

    _UPDATE = update_rules.ADAM
    _GRAPH_KEYS: ClassVar[dict[str, str]] = WithBetas._GRAPH_KEYS | {"max_exp_avg_sq": "max_v"}
    _FLAGS = "maximize", "amsgrad"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        do_bias_correction: bool = True,
        contiguous_params: bool = False,
    ) -> None:
        rates = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        hints = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable, "fused": fused}
        oneflows = {} if do_bias_correction else {"do_bias_correction": False}  # else the groups have PyTorch's keys
        super().__init__(params, rates | flags | hints | oneflows)

    def _rates(self, group: Group) -> tuple[float | None, ...]:
        uncorrected = () if group.get("do_bias_correction", True) else (0.0, 0.0)  # betas that leave no bias
        return *super()._rates(group), *uncorrected

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return (*self._STATE, "max_exp_avg_sq") if group["amsgrad"] else self._STATE


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        do_bias_correction: bool = True,
        contiguous_params: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            do_bias_correction=do_bias_correction,
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Adam's state loads too, and the decay stays decoupled."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
