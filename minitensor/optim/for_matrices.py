"""Adafactor and Muon, whose updates take a weight as a matrix. They are made of ordinary ops."""

import math
from collections.abc import Callable
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor
from minitensor.ops.tensor.creation import zeros, zeros_like
from minitensor.optim.optimizer import Group, Optimizer, Params, State

__all__ = ["Adafactor", "Muon"]


class _OneAtATime(Optimizer):
    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if any(x.is_complex() for x in group["params"]):
            raise NotImplementedError(f"{type(self).__name__}: complex parameters are not supported")

    def _update_one(self, group: Group, state: State, parameter: Tensor, gradient: Tensor) -> None:
        raise NotImplementedError

    @no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. A `closure` computes the gradients first, and its result is returned."""
        mode.side_effect(f"{type(self).__name__} cannot be stepped")
        loss = None if closure is None else mode.call_using(closure, grad_enabled=True)
        for group in self.param_groups:
            for x in group["params"]:
                if x.grad is not None:
                    self._update_one(group, self.state[x], x, x.grad.to(dtypes.widened(x.dtype)))
        return loss


def _root_mean_square(x: Tensor) -> Tensor:
    return x.norm() / math.sqrt(x.numel())


class Adafactor(_OneAtATime):
    """Keeps a matrix's mean squared gradient as one row and one column, and moves in proportion to the weight's size.

    `eps` bounds the gradient's size from below, by default with the dtype's own, and then the weight's. An update
    whose root mean square passes `d` is scaled down to that.
    """

    _NOT_NEGATIVE = "lr", "weight_decay"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        if not (beta2_decay <= 0 and d >= 1 and all(x is None or x >= 0 for x in eps)):
            raise ValueError(f"Adafactor: expected beta2_decay <= 0, d >= 1 and eps >= 0, got {beta2_decay, d, eps}")
        rates = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay}
        super().__init__(params, rates | {"foreach": foreach, "maximize": maximize})

    def _update_one(self, group: Group, state: State, parameter: Tensor, gradient: Tensor) -> None:
        count, lr, (least_gradient, least_weight) = float(state.get("step", 0)) + 1, float(group["lr"]), group["eps"]
        least_gradient = dtypes.finfo(parameter.dtype).eps if least_gradient is None else least_gradient

        def running_mean(name: str, latest: Tensor) -> Tensor:
            state[name] = state.get(name, latest).lerp(latest, count ** group["beta2_decay"])
            return state[name]

        if gradient.ndim > 1:
            rows, columns = (
                running_mean(name, gradient.norm(dim=dim, keepdim=True).square_().div_(gradient.shape[dim]))
                for name, dim in (("row_var", -1), ("col_var", -2))
            )
            variance = (rows * columns).div_(rows.mean(-2, keepdim=True).clamp_(min=least_gradient))
        else:
            variance = running_mean("variance", gradient.square()).clone()
        state["step"] = zeros((), dtype=dtypes.float32, device="cpu").fill_(count)
        update = variance.clamp_(min=least_gradient**2).rsqrt_().mul_(gradient)
        size = _root_mean_square(parameter.to(update.dtype)).clamp_(min=least_weight) * min(lr, count**-0.5)
        size /= (_root_mean_square(update) / group["d"]).clamp_(min=1)
        if group["weight_decay"]:
            parameter.mul_(1 - lr * group["weight_decay"])
        parameter.addcmul_(update, size, value=1 if group["maximize"] else -1)


_MUON_SCALES: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys((None, "original"), lambda rows, columns: math.sqrt(max(1, rows / columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _nearly_orthogonal(x: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    """Newton and Schulz's iteration, which brings every singular value near to 1."""
    if x.shape[0] > x.shape[1]:
        return _nearly_orthogonal(x.T, coefficients, steps, eps).T
    (a, b, c), x = coefficients, x.bfloat16()
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(_OneAtATime):
    """Momentum that is made nearly orthogonal, in bfloat16. It takes only matrices: give the rest to another optimizer.

    `adjust_lr_fn`, "original" or "match_rms_adamw", says how the rate follows a matrix's shape.
    """

    _NOT_NEGATIVE = "lr", "weight_decay", "momentum"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        rates = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        super().__init__(params, rates | iteration | {"adjust_lr_fn": adjust_lr_fn})

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if group["adjust_lr_fn"] not in _MUON_SCALES:
            raise ValueError(f"Muon: adjust_lr_fn must be one of {[*_MUON_SCALES]}, not {group['adjust_lr_fn']!r}")
        if others := [list(x.shape) for x in group["params"] if x.ndim != 2]:
            raise ValueError(f"Muon: takes only matrices, but a parameter has the shape {others[0]}")

    def _update_one(self, group: Group, state: State, parameter: Tensor, gradient: Tensor) -> None:
        if not state:
            state["momentum_buffer"] = zeros_like(gradient)
        lr, mean = float(group["lr"]), state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        update = gradient.lerp(mean, group["momentum"]) if group["nesterov"] else mean
        update = _nearly_orthogonal(update, group["ns_coefficients"], group["ns_steps"], group["eps"])
        scale = _MUON_SCALES[group["adjust_lr_fn"]](*parameter.shape)
        parameter.mul_(1 - lr * group["weight_decay"]).add_(update, alpha=-lr * scale)
