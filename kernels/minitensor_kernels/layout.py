"""Arithmetic on shapes and strides."""

from collections.abc import Sequence

Shape = tuple[int, ...]

CHANNELS_LAST = (0, 2, 3, 1)  # the dimensions of [N, C, H, W], outermost in memory first


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides that leave no gaps, with the dimensions in `order` from the outermost. The default is row-major."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int], order: Sequence[int] | None = None) -> bool:
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        if shape[dim] != 1 and strides[dim] != step:
            return 0 in shape
        step *= shape[dim]
    return True


def memory_order(strides: Sequence[int]) -> Shape:
    """The dimensions from the largest stride to the smallest; ties stay in order."""
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """Raises ValueError if the shapes do not broadcast."""
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise ValueError(f"sizes {result[dim]} and {size} differ at dimension {dim}")
    return tuple(result)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> Shape:
    if shape == target and 1 not in shape:
        return tuple(strides)
    result, added = [0] * len(target), len(target) - len(shape)
    for dim, size in enumerate(shape):
        if added < 0 or (size != 1 and size != target[added + dim]):
            raise ValueError(f"shape {tuple(shape)} does not broadcast to {tuple(target)}")
        if size != 1:
            result[added + dim] = strides[dim]
    return tuple(result)


def coalesce(shape: Sequence[int], strides: Sequence[Shape], order: Sequence[int]) -> list[tuple[int, Shape]]:
    """The fewest loops that visit the dimensions in `order`, each as (size, the stride of every operand)."""
    loops: list[tuple[int, Shape]] = []
    for dim in order:
        if (size := shape[dim]) == 1:
            continue
        steps = tuple([operand[dim] for operand in strides])
        if loops and loops[-1][1] == tuple([step * size for step in steps]):
            size *= loops.pop()[0]
        loops.append((size, steps))
    return loops


def with_last(ndim: int, dim: int) -> Shape:
    """The dimensions in order, but for `dim` at the end."""
    return (*range(dim), *range(dim + 1, ndim), dim)
