"""This process's place in a job, as its launcher wrote it in the environment."""

import os
import re
from typing import NamedTuple


class Variables(NamedTuple):
    """What a launcher calls each number."""

    rank: str
    world_size: str
    local_rank: str
    local_size: str


OPEN_MPI = Variables(
    "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
)
MPICH = Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
PYTORCH = Variables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# The step's counts and not the job's: a batch script has SLURM_NTASKS too, and yet is one process.
SLURM = Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
MVAPICH = Variables(
    "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"
)
PMI = Variables("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")  # Cray's, and others set the first two
_RANKS_ALONE = "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"  # from launchers that may not tell the size of the job
MACHINES = "GROUP_WORLD_SIZE"  # PyTorch's name for the number of machines


class Place(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    machines: int = 1
    told_by: Variables | None = None


def place() -> Place:
    """Launchers nest, as mpiexec does in a Slurm job, and the innermost is believed."""
    names = next(filter(_are_set, (OPEN_MPI, MPICH, MVAPICH, PYTORCH, SLURM, PMI)), None)
    if names is None:
        for name in filter(_number, _RANKS_ALONE):
            raise ValueError(
                f"{name}={_number(name)} makes this process a rank, but its launcher does not say of how many: set "
                "PMI_RANK and PMI_SIZE, or for a process that is to work alone, RANK=0 and WORLD_SIZE=1"
            )
        return Place()
    rank, world_size = _number(names.rank), _number(names.world_size)
    if rank >= world_size:
        raise ValueError(f"{names.rank}={rank} is not a rank of a job with {names.world_size}={world_size}")
    local_rank = _number(names.local_rank, rank)
    if names is SLURM:
        sizes = _tasks_by_machine(os.environ.get(names.local_size, str(world_size)))
        return Place(rank, world_size, local_rank, sizes[_number("SLURM_NODEID", 0)], len(sizes), names)
    local_size = _number(names.local_size, world_size) or 1
    machines = 1 if local_size == world_size else _number(MACHINES, -(-world_size // local_size))
    return Place(rank, world_size, local_rank, local_size, machines, names)


def _are_set(names: Variables) -> bool:
    # srun sets PMI_RANK as well, but not MPICH's local rank.
    return all(os.environ.get(name) for name in names[: 3 if names is MPICH else 2])


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise ValueError(f"the environment variable {name} must be a whole number, not {text!r}")
    return int(text)


def _tasks_by_machine(text: str) -> list[int]:
    """Slurm writes 4, 4, 4, 2 as "4(x3),2"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]
