"""Data parallelism: each rank trains its own copy of a model on its own samples."""

from minitensor.distributed.parallel import DistributedDataParallel
from minitensor.module.data_parallel import DataParallel

__all__ = ["DataParallel", "DistributedDataParallel"]
