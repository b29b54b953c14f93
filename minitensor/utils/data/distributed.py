"""Each rank's share of a data set."""

from collections.abc import Iterator, Sized

from minitensor import env
from minitensor.base.devices import CPU
from minitensor.base.spec import integer
from minitensor.core.generator import Generator
from minitensor.ops.draws import randperm
from minitensor.utils.data.sampler import Sampler


class DistributedSampler(Sampler[int]):
    """Every `num_replicas`-th index of an order that all ranks agree on. Call `set_epoch` before each epoch.

    The shares are made equal by repeating the first indices, or with `drop_last` by leaving out the last.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        owner = "DistributedSampler"
        self.num_replicas = (
            env.get_world_size() if num_replicas is None else integer(owner, "num_replicas", num_replicas)
        )
        self.rank = env.get_rank() if rank is None else integer(owner, "rank", rank)
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"{owner}: there is no rank {self.rank} among {self.num_replicas} replicas")
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.seed, self.epoch = integer(owner, "seed", seed), 0
        full, rest = divmod(len(dataset), self.num_replicas)
        self.num_samples = full + bool(rest and not drop_last)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """The order depends on `seed` and on this alone, so without it every epoch has the same."""
        self.epoch = integer("set_epoch", "epoch", epoch)

    def __iter__(self) -> Iterator[int]:
        size = len(self.dataset)
        generator = Generator().manual_seed(self.seed + self.epoch)
        order = randperm(size, generator=generator, device=CPU).tolist() if self.shuffle else range(size)
        return (order[place % size] for place in range(self.rank, self.total_size, self.num_replicas))

    def __len__(self) -> int:
        return self.num_samples
