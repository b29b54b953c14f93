"""L-BFGS, and its line search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from minitensor.base import mode
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor
from minitensor.ops.tensor.joining import cat
from minitensor.optim.optimizer import Group, Optimizer, Params, State

__all__ = ["LBFGS"]

_DECREASE, _CURVATURE = 1e-4, 0.9  # the constants of Wolfe's two conditions
_NARROWEST = 1e-9  # the move at which a line search gives up


class _Point(NamedTuple):
    """What is known at a distance `t` along a direction."""

    t: float
    loss: float
    gradient: Tensor
    slope: float


def _cubic_minimum(a: _Point, b: _Point, low: float, high: float) -> float:
    """Where the cubic with both points' losses and slopes is least, within the bounds (Nocedal and Wright, 3.59)."""
    try:
        first = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
        second = math.copysign(math.sqrt(first * first - a.slope * b.slope), b.t - a.t)
        t = b.t - (b.t - a.t) * (b.slope + second - first) / (b.slope - a.slope + 2 * second)
    except (ValueError, ZeroDivisionError):  # it has no minimum
        t = math.nan
    return (low + high) / 2 if math.isnan(t) else min(max(t, low), high)


class _LineSearch:
    """Finds a point that meets the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6)."""

    def __init__(self, probe: Callable[[float], _Point], start: _Point, reach: float, most_trials: int) -> None:
        self._probe, self._start, self._reach, self._trials_left = probe, start, reach, most_trials

    def _try(self, t: float) -> _Point:
        self._trials_left -= 1
        return self._probe(t)

    def _falls_enough(self, point: _Point) -> bool:
        return point.loss <= self._start.loss + _DECREASE * point.t * self._start.slope

    def _is_flat_enough(self, point: _Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * self._start.slope

    def run(self, t: float) -> _Point:
        """Stride out until a minimum lies behind."""
        before, point = self._start, self._probe(t)
        while self._trials_left > 0:
            if not self._falls_enough(point) or (before is not self._start and point.loss >= before.loss):
                return self._zoom(before, point)
            if self._is_flat_enough(point):
                return point
            if point.slope >= 0:
                return self._zoom(before, point)
            t = _cubic_minimum(before, point, point.t + 0.01 * (point.t - before.t), 10 * point.t)
            before, point = point, self._try(t)
        return self._zoom(self._start, point)

    def _zoom(self, best: _Point, other: _Point) -> _Point:
        """Narrow an interval that holds a minimum."""
        best, other = (other, best) if other.loss < best.loss else (best, other)
        was_at_edge = False
        while self._trials_left > 0 and abs(other.t - best.t) * self._reach >= _NARROWEST:
            low, high = sorted((best.t, other.t))
            t, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
            is_at_edge = min(t - low, high - t) < margin
            if is_at_edge and (was_at_edge or t in (low, high)):  # or the interval would hardly shrink
                t, is_at_edge = min(max(t, low + margin), high - margin), False
            point, was_at_edge = self._try(t), is_at_edge
            if not self._falls_enough(point) or point.loss >= best.loss:
                best, other = (point, best) if point.loss < best.loss else (best, point)
            elif self._is_flat_enough(point):
                return point
            else:
                best, other = point, best if point.slope * (other.t - best.t) >= 0 else other
        return best


class LBFGS(Optimizer):
    """A quasi-Newton method for one group of real parameters on one device. `step` needs a closure.

    It keeps `2 * history_size` vectors as long as all the parameters. `line_search_fn` is None or "strong_wolfe".
    """

    _NOT_NEGATIVE = ("lr",)

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        method = {"history_size": history_size, "line_search_fn": line_search_fn}
        super().__init__(params, {"lr": lr} | limits | tolerances | method)
        if len(self.param_groups) > 1:
            raise ValueError(f"LBFGS: takes one parameter group, not {len(self.param_groups)}")

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: line_search_fn must be None or 'strong_wolfe', not {group['line_search_fn']!r}")
        if any(x.is_complex() for x in group["params"]):
            raise NotImplementedError("LBFGS: complex parameters are not supported")

    def _flat_gradient(self) -> Tensor:
        return cat([x.new_zeros(x.numel()) if x.grad is None else x.grad.flatten() for x in self._parameters()])

    def _move(self, direction: Tensor, t: float) -> None:
        parameters = self._parameters()
        for x, part in zip(parameters, direction.split([x.numel() for x in parameters]), strict=True):
            x.add_(part.view(x.shape), alpha=t)

    def _direction(self, state: State, gradient: Tensor, history_size: int) -> Tensor:
        """Note how the last move changed the gradient, and apply the inverse Hessian that the history implies."""
        if "d" not in state:
            state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
            return -gradient
        history = state["old_dirs"], state["old_stps"], state["ro"]
        change, move = gradient - state["prev_flat_grad"], state["d"] * state["t"]
        if (curvature := change.dot(move)) > 1e-10:
            for past, latest in zip(history, (change, move, 1 / curvature), strict=True):
                past[:] = [*past, latest][-history_size:]
            state["H_diag"] = curvature / change.dot(change)
        direction, weights = -gradient, []
        for change, move, ro in reversed([*zip(*history, strict=True)]):
            weights.append(move.dot(direction) * ro)
            direction.addcmul_(change, weights[-1], value=-1)
        direction *= state["H_diag"]
        for change, move, ro in zip(*history, strict=True):
            direction.addcmul_(move, weights.pop() - change.dot(direction) * ro)
        return direction

    def _search(self, evaluate: Callable[[], Any], direction: Tensor, start: _Point, t: float, trials: int) -> _Point:
        origins = [x.clone() for x in self._parameters()]

        def probe(t: float) -> _Point:
            self._move(direction, t)
            loss, gradient = float(evaluate()), self._flat_gradient()
            for x, origin in zip(self._parameters(), origins, strict=True):
                x.copy_(origin)
            return _Point(t, loss, gradient, float(gradient.dot(direction)))

        return _LineSearch(probe, start, float(direction.abs().max()), trials).run(t)

    @no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take up to `max_iter` steps. The closure computes the loss and its gradients. Its first loss is returned."""
        if closure is None:
            raise TypeError("LBFGS.step: needs a closure, which computes the loss and its gradients")
        mode.side_effect("LBFGS cannot be stepped")
        mode.current().interceptor.needs_values("a step of LBFGS")
        (group,), state = self.param_groups, self.state[self._parameters()[0]]
        state.setdefault("n_iter", 0)
        last_evaluation, least_change = state.setdefault("func_evals", 0) + group["max_eval"], group["tolerance_change"]

        def evaluate() -> Any:
            state["func_evals"] += 1
            return mode.call_using(closure, grad_enabled=True)

        first = evaluate()
        loss, gradient = float(first), self._flat_gradient()
        for left in reversed(range(group["max_iter"])):
            if gradient.abs().max() <= group["tolerance_grad"]:
                break
            direction = self._direction(state, gradient, group["history_size"])
            t = float(group["lr"]) * (1 if state["n_iter"] else min(1, 1 / float(gradient.abs().sum())))
            state.update(n_iter=state["n_iter"] + 1, d=direction, t=t, prev_flat_grad=gradient, prev_loss=loss)
            if (slope := float(gradient.dot(direction))) > -least_change:
                break
            if group["line_search_fn"]:
                trials = last_evaluation - state["func_evals"]
                t, loss, gradient, _ = self._search(evaluate, direction, _Point(0, loss, gradient, slope), t, trials)
                state["t"] = t
            self._move(direction, t)
            if left and not group["line_search_fn"]:
                loss, gradient = float(evaluate()), self._flat_gradient()
            is_stuck = direction.abs().max() * t <= least_change or abs(loss - state["prev_loss"]) < least_change
            if is_stuck or state["func_evals"] >= last_evaluation:
                break
        return first
