"""The form that each kernel of an attention takes. Only shapes, dtypes and the kind of GPU have a say."""

from minitensor_kernels.attention import Problem
from minitensor_kernels.cuda.attention.engine import Form, Tile
from minitensor_kernels.cuda.attention.passes import ENGINES
from minitensor_kernels.cuda.launcher import Queue
from minitensor_kernels.cuda.ptx import AMPERE, HOPPER
from minitensor_kernels.dtypes import is_half

_ROLES = "forward", "query_grad", "key_grad"
_WIDTHS = 64, 128

_FEW_QUERIES = 4
_WANTED_BLOCKS, _CLUSTER = 128, 4
_LEAST_SHARE, _MOST_SHARE = 128, 4096  # of the keys, for a block. Beyond the second, a launch to merge more is cheap

# By engine and width, for each role. All but wgmma's put eight warps in the 100 KiB of a multiprocessor of sm_86, if
# float32 allows. The rows of query_grad are whole steps of key_grad, so that it fills all of the table that this reads.
_TILES = {
    ("wgmma", 64): (Tile(128, 8, 128, 3, 2), Tile(128, 8, 64, 4, 2), Tile(64, 4, 64, 3, 3)),
    ("wgmma", 128): (Tile(128, 8, 64, 2, 2), Tile(64, 4, 64, 2, 2), Tile(64, 4, 64, 2, 2)),
    ("mma", 64): (Tile(128, 4, 64, 2, 2), Tile(64, 4, 64, 2, 2), Tile(64, 4, 32, 3, 2)),
    ("mma", 128): (Tile(64, 4, 32, 2, 2), Tile(128, 8, 32, 2, 1), Tile(128, 8, 32, 2, 1)),
    ("fma", 64): (Tile(128, 4, 16, 2, 2), Tile(64, 4, 16, 2, 2), Tile(64, 4, 16, 2, 2)),
    ("fma", 128): (Tile(128, 8, 16, 2, 1), Tile(64, 4, 16, 2, 1), Tile(64, 4, 16, 2, 1)),
}
# A mask, or dropout, takes more registers.
_ROOMY_TILES = _TILES | {
    ("wgmma", 64): (Tile(128, 8, 64, 4, 2), Tile(64, 4, 64, 3, 3), Tile(64, 4, 64, 3, 2)),
    ("wgmma", 128): (Tile(64, 4, 64, 2, 2), Tile(64, 4, 64, 2, 2), Tile(64, 4, 32, 3, 2)),
    ("mma", 64): (Tile(64, 4, 64, 2, 2), Tile(64, 4, 64, 2, 2), Tile(64, 4, 32, 3, 2)),
    ("mma", 128): (Tile(64, 4, 32, 2, 2), Tile(128, 8, 32, 2, 1), Tile(128, 8, 16, 3, 1)),
}


def _choose_engine(queue: Queue, dtype: str) -> str | None:
    has_tensor_cores = is_half(dtype) and queue.architecture >= AMPERE
    if has_tensor_cores and queue.architecture == HOPPER and queue.allows("wgmma_attention"):
        return "wgmma"
    if queue.allows("fused_attention"):
        return "mma" if has_tensor_cores else "fma"
    return None


def _fitted(form: Form, queue: Queue) -> Form:
    """On sm_75, a block may have room for only half the warps."""
    if ENGINES[form.engine].shared_bytes(form) <= queue.gpu.properties.shared_memory_per_block_optin:
        return form
    return form._replace(tile=form.tile._replace(rows=form.tile.rows // 2, warps=form.tile.warps // 2))


def choose_forms(queue: Queue, problem: Problem) -> list[Form]:
    """One for each role, or none if the kernels do not serve this dtype and width."""
    q, _, v, mask, _, dropout, _ = problem
    widths = _WIDTHS[:1] if queue.architecture < AMPERE and q.dtype == "float32" else _WIDTHS  # for want of room
    width = next((width for width in widths if width >= max(q.shape[-1], v.shape[-1])), 0)
    if q.dtype == "float64" or not width or not (engine := _choose_engine(queue, q.dtype)):
        return []
    settings = engine, q.dtype, mask.dtype if mask else None, width
    tiles = (_ROOMY_TILES if mask or dropout else _TILES)[engine, width]
    return [_fitted(Form(role, *settings, tile), queue) for role, tile in zip(_ROLES, tiles, strict=True)]


def has_few_queries(queue: Queue, problem: Problem) -> bool:
    is_plain = not (problem.is_causal or problem.dropout)
    return problem.q.shape[-2] <= _FEW_QUERIES and is_plain and queue.allows("fused_attention")


def split_keys(queue: Queue, blocks: int, keys: int) -> tuple[int, str]:
    """Into how many each block of few queries is split, and who merges those. Only a cluster can in the same launch."""
    wanted = min(_WANTED_BLOCKS // blocks, keys // _LEAST_SHARE)
    in_one_launch = _CLUSTER if queue.architecture == HOPPER and wanted > 1 else 1
    if wanted > in_one_launch and keys > in_one_launch * _MOST_SHARE:
        return wanted, "kernel"
    return in_one_launch, "cluster" if in_one_launch > 1 else "nobody"
