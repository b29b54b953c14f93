"""The parts of a classifier's training loop, on one rank or on many."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from minitensor import cpu, cuda, distributed, nn, optim
from minitensor.base import devices, dtypes
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor
from minitensor.env import get_rank, get_world_size
from minitensor.ops.tensor.creation import tensor
from minitensor.optim.lr_scheduler import CosineAnnealingLR, LinearLR, LRScheduler, SequentialLR
from minitensor.utils.data import DataLoader, DistributedSampler
from minitensor.vision.tasks import Task

__all__ = ["evaluate", "finite", "make_loaders", "make_optimizer", "summed_over_ranks", "train_epoch"]

Step = Callable[..., Tensor]


def summed_over_ranks(number: float) -> float:
    """The sum of every rank's number, on every rank."""
    if get_world_size() == 1:
        return number
    distributed.all_reduce(total := tensor(number, dtype=dtypes.float64))
    return total.item()


def make_loaders(task: Task, batch_size: int, workers: int = 0, seed: int = 0) -> tuple[DataLoader, DataLoader]:
    """This rank's shares of the images to train on and of those held out. `batch_size` is over all ranks."""
    size = batch_size // get_world_size()
    how: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": True}
    order: DistributedSampler = DistributedSampler(task.train, seed=seed)
    ends_in_one_image = len(order) % size == 1  # too few for batch norm
    return (
        DataLoader(task.train, size, sampler=order, drop_last=ends_in_one_image, **how),
        DataLoader(task.held_out, size, sampler=range(get_rank(), len(task.held_out), get_world_size()), **how),
    )


def make_optimizer(model: nn.Module, lr: float, steps: int) -> tuple[optim.SGD, LRScheduler]:
    """SGD whose learning rate climbs for the first tenth of the steps, then falls to zero along a cosine."""
    optimizer = optim.SGD(model.parameters(), lr=lr, momentum=0.9, weight_decay=1e-4, nesterov=True)
    warm_up = max(steps // 10, 1)
    climb = LinearLR(optimizer, start_factor=0.1, total_iters=warm_up)
    fall = CosineAnnealingLR(optimizer, T_max=max(steps - warm_up, 1))
    return optimizer, SequentialLR(optimizer, [climb, fall], milestones=[warm_up])


def train_epoch(step: Step, loader: Iterable[Any], device: devices.device, **progress: Any) -> Iterator[float]:
    """Take a step on each batch, and give its loss. `progress` describes the bar."""
    memory = cuda if device.type == "cuda" else cpu
    seen, start = 0, time.perf_counter()
    with tqdm(loader, **progress, unit="step", leave=False, disable=get_rank() > 0) as bar:
        for images, labels in bar:
            loss = summed_over_ranks(step(images.to(device), labels.to(device)).item()) / get_world_size()
            if not math.isfinite(loss):
                raise ValueError(f"the loss became {loss}; try a lower --lr")
            seen += len(images) * get_world_size()
            speed, peak = seen / (time.perf_counter() - start), memory.max_memory_allocated() / 2**20
            bar.set_postfix_str(f"loss {loss:.3f}, {speed:.0f} images/s, peak {peak:.0f} MiB", refresh=False)
            yield loss


def finite(values: Tensor, what: str = "outputs") -> Tensor:
    """The values themselves, or an error if any is infinite or NaN."""
    if not values.isfinite().all():
        raise ValueError(f"the model's {what} are not finite; train it with a lower --lr")
    return values


@no_grad()
def evaluate(logits_of: Step, loader: DataLoader, device: devices.device) -> float:
    """The share of images whose top class is the right one."""
    right = 0
    with tqdm(loader, desc="Evaluating", unit="batch", leave=False, disable=get_rank() > 0) as bar:
        for images, labels in bar:
            right += (finite(logits_of(images.to(device))).argmax(dim=1) == labels.to(device)).sum().item()
    return summed_over_ranks(right) / len(loader.dataset)
