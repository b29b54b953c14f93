"""Averaging a model's weights over its training: evenly (SWA), or with a decay (EMA)."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minitensor.base import devices, dtypes
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.ops.nn.quantized import is_quantized
from minitensor.ops.tensor.creation import zeros
from minitensor.optim.lr_scheduler.base import LRScheduler, PerGroup, half_cosine
from minitensor.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

Average = Callable[[Tensor, Tensor, Any], Tensor]  # from the average, the new value and how many came before
InPlace = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


def get_swa_avg_fn() -> Average:
    """An `avg_fn` that gives every model the same weight."""
    return lambda mean, value, count: mean + (value - mean) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` that keeps the share `decay` of the average at each update."""
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be between 0 and 1, got {decay}")
    return lambda mean, value, _: (
        mean.lerp(value, 1 - decay) if mean.is_floating_point() else mean * decay + value * (1 - decay)
    )


def _in_place(average: Average) -> InPlace:
    @no_grad()
    def update(means: Sequence[Tensor], values: Sequence[Tensor], count: Any) -> None:
        for mean, value in zip(means, values, strict=True):
            mean.copy_(average(mean, value, count))

    return update


def get_swa_multi_avg_fn() -> InPlace:
    """`get_swa_avg_fn` as a `multi_avg_fn`."""
    return _in_place(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> InPlace:
    """`get_ema_avg_fn` as a `multi_avg_fn`."""
    return _in_place(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model, as `module`, whose parameters are the average of those given to `update_parameters`.

    `avg_fn(average, value, count)` gives a new average, or `multi_avg_fn(averages, values, count)` writes a list of
    them. By default all count the same. Buffers are averaged with `use_buffers`, and otherwise copied.
    """

    def __init__(
        self,
        model: Module,
        device: devices.DeviceLike | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: InPlace | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn and multi_avg_fn:
            raise ValueError("AveragedModel: give avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model).to(device=device)
        self.register_buffer("n_averaged", zeros((), dtype=dtypes.int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Take a model's present values into the average."""
        update, is_first = self.multi_avg_fn or _in_place(self.avg_fn or get_swa_avg_fn()), not self.n_averaged
        for members, is_averaged in ((Module.parameters, True), (Module.buffers, self.use_buffers)):
            for mean, value in zip(members(self.module), members(model), strict=True):
                if is_averaged and not is_first and not is_quantized(mean):  # whose bytes are no numbers
                    update([mean], [value.to(mean.device)], self.n_averaged.to(mean.device))
                else:
                    mean.copy_(value)
        self.n_averaged.add_(1)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: devices.DeviceLike | None = None) -> None:
    """Make the running statistics of every batch norm the means over one pass of a loader's inputs."""
    momenta = {x: x.momentum for x in model.modules() if getattr(x, "_is_batch_norm", False)}
    if not momenta:
        return
    was_training = model.training
    for norm in momenta:
        norm.reset_running_stats()
        norm.momentum = None
    model.train()
    try:
        for batch in loader:
            inputs = batch[0] if isinstance(batch, list | tuple) else batch
            model(inputs if device is None else inputs.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves each rate to `swa_lr` over `anneal_epochs`, along a "cos" or a "linear" curve, and keeps it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: PerGroup,
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._require(
            anneal_strategy in ("cos", "linear"), "anneal_strategy must be 'cos' or 'linear'", anneal_strategy
        )
        self._require(anneal_epochs >= 0, "anneal_epochs must not be negative", anneal_epochs)
        for group, rate in zip(self._groups_of(optimizer), self._per_group(optimizer, "swa_lr", swa_lr), strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs, self.anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _left(self, steps: int) -> float:
        """The share of the way that remains."""
        done = min(max(steps / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return half_cosine(done) if self.anneal_strategy == "cos" else 1 - done

    def get_lr(self) -> list[float]:
        before, now = self._left(self._step_count - 2), self._left(self._step_count - 1)
        kept = now and now / before
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * kept for group in self.optimizer.param_groups]
