"""PyTorch's collectives. None is recorded for backward. With `async_op`, each returns a `Work` and does not wait."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minitensor.base import mode
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.distributed import process_group, staging
from minitensor.distributed.process_group import ProcessGroup
from minitensor.distributed.reduce_op import ReduceOp, check_op
from minitensor.distributed.staging import Work
from minitensor.ops.tensor.creation import empty
from minitensor.ops.tensor.joining import stack


def _enter(name: str, group: ProcessGroup | None) -> ProcessGroup:
    mode.side_effect(f"{name} cannot be called")
    return process_group.resolve(name, group)


def _check_rank(name: str, argument: str, rank: object, group: ProcessGroup) -> None:
    if not isinstance(rank, int) or not 0 <= rank < group.size():
        raise ValueError(f"{name}: {argument} must be a rank from 0 to {group.size() - 1}, not {rank!r}")


def _check_list(name: str, argument: str, given: object, group: ProcessGroup) -> None:
    if not isinstance(given, list | tuple) or len(given) != group.size():
        raise ValueError(f"{name}: {argument} must be a list with an item for each of the {group.size()} ranks")


def _check_parts(name: str, argument: str, parts: Sequence[Tensor], like: Tensor, group: ProcessGroup) -> None:
    _check_list(name, argument, parts, group)
    spec = require_tensor(name, like, "the single tensor")
    for part in parts:
        found = require_tensor(name, part, f"each item of {argument}")
        if found.dtype is not spec.dtype or found.numel != spec.numel:
            raise ValueError(f"{name}: each tensor of {argument} must match the {spec} one, and one is {found}")


def _check_whole(name: str, whole: Tensor, part: Tensor, group: ProcessGroup) -> None:
    large, small = (require_tensor(name, x, "each of the first two arguments") for x in (whole, part))
    if large.dtype is not small.dtype or large.numel != group.size() * small.numel:
        raise ValueError(f"{name}: a {large} tensor is not made of one {small} tensor for each of {group.size()} ranks")


def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Combine the ranks' tensors in place. Every rank gets the same bits, and half precision is combined in float32."""
    group = _enter("all_reduce", group)
    check_op("all_reduce", op, require_tensor("all_reduce", tensor, "tensor").dtype)
    return group._track(staging.all_reduce(group._communicator, tensor, op), async_op)


def reduce(
    tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Combine the ranks' tensors into that of rank `dst`. The others stay as they are."""
    group = _enter("reduce", group)
    check_op("reduce", op, require_tensor("reduce", tensor, "tensor").dtype)
    _check_rank("reduce", "dst", dst, group)
    return group._track(staging.reduce(group._communicator, tensor, op, dst), async_op)


def broadcast(tensor: Tensor, src: int, group: ProcessGroup | None = None, async_op: bool = False) -> Work | None:
    """Overwrite each rank's tensor with that of rank `src`."""
    group = _enter("broadcast", group)
    require_tensor("broadcast", tensor, "tensor")
    _check_rank("broadcast", "src", src, group)
    return group._track(staging.broadcast(group._communicator, tensor, src), async_op)


def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Overwrite `tensor_list[i]` with the tensor of rank i. All have the same size."""
    group = _enter("all_gather", group)
    _check_parts("all_gather", "tensor_list", tensor_list, tensor, group)
    targets = [target.detach() for target in tensor_list]
    gathered = empty(group.size(), tensor.numel(), dtype=tensor.dtype, device=tensor.device._plain)

    def hand_out() -> None:
        for target, values in zip(targets, gathered, strict=True):
            target.copy_(values.view(target.shape))

    return group._track(staging.then(staging.all_gather(group._communicator, gathered, tensor), hand_out), async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Overwrite `output_tensor` with the ranks' inputs, concatenated or stacked along the first dimension."""
    group = _enter("all_gather_into_tensor", group)
    _check_whole("all_gather_into_tensor", output_tensor, input_tensor, group)
    return group._track(staging.all_gather(group._communicator, output_tensor, input_tensor), async_op)


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Combine every rank's `input_list[i]` into the output of rank i."""
    group = _enter("reduce_scatter", group)
    _check_parts("reduce_scatter", "input_list", input_list, output, group)
    check_op("reduce_scatter", op, output.dtype)
    with staging.unrecorded():
        parts = stack([part.to(output.device._plain).reshape(-1) for part in input_list])
    return group._track(staging.reduce_scatter(group._communicator, output, parts, op), async_op)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' inputs, cut the result along its first dimension, and give rank i part i."""
    group = _enter("reduce_scatter_tensor", group)
    _check_whole("reduce_scatter_tensor", input, output, group)
    check_op("reduce_scatter_tensor", op, output.dtype)
    return group._track(staging.reduce_scatter(group._communicator, output, input, op), async_op)


def barrier(
    group: ProcessGroup | None = None, async_op: bool = False, device_ids: Sequence[int] | None = None
) -> Work | None:
    """Wait until every rank has come this far. It uses no GPU, so `device_ids` has no effect."""
    group = _enter("barrier", group)
    return group._track(Work(group._communicator.barrier()), async_op)


def all_gather_object(object_list: list[Any], obj: Any, group: ProcessGroup | None = None) -> None:
    """Set `object_list[i]` to the object of rank i, which is sent as a pickle."""
    group = _enter("all_gather_object", group)
    _check_list("all_gather_object", "object_list", object_list, group)
    object_list[:] = group._communicator.all_gather_objects(obj)


def broadcast_object_list(
    object_list: list[Any], src: int = 0, group: ProcessGroup | None = None, device: object = None
) -> None:
    """Fill each rank's list with the objects of rank `src`, which are sent as a pickle. `device` has no effect."""
    group = _enter("broadcast_object_list", group)
    _check_rank("broadcast_object_list", "src", src, group)
    if not isinstance(object_list, list):
        raise TypeError(f"broadcast_object_list: object_list must be a list, not {type(object_list).__name__}")
    objects = group._communicator.broadcast_object(object_list, src)
    if len(objects) != len(object_list):
        raise ValueError(
            f"broadcast_object_list: rank {src} sent {len(objects)} objects, for a list of {len(object_list)}"
        )
    object_list[:] = objects
