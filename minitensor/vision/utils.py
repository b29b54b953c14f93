"""Many images as one, to look at."""

from typing import IO, Any

from minitensor.base.paths import StrPath
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.tensor.joining import stack
from minitensor.vision.imaging.conversion import to_pillow

__all__ = ["make_grid", "save_image"]


def _stretched(images: Tensor, value_range: tuple[float, float] | None, scale_each: bool) -> Tensor:
    if value_range is not None:
        low, high = value_range
        return (images.clamp(low, high) - low) / max(high - low, 1e-5)
    dims = tuple(range(int(scale_each), images.ndim))
    above = images - images.amin(dims, keepdim=True)
    return above / above.amax(dims, keepdim=True).clamp(min=1e-5)


def make_grid(
    tensor: Tensor | list[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Lay images [N, C, H, W] out in rows of `nrow`, as one image [C, H, W]. Greyscale ones get three channels.

    `normalize` maps `value_range` to [0, 1]. By default that is the range of all the images, or of each one.
    """
    images = stack(tensor) if isinstance(tensor, list) else tensor
    if not 2 <= require_tensor("make_grid", images).ndim <= 4 or not images.numel() or nrow < 1 or padding < 0:
        raise ValueError(f"make_grid: cannot lay {list(images.shape)} out in rows of {nrow}, {padding} pixels apart")
    images = images.detach()[(None,) * (4 - images.ndim)]
    images = images.repeat(1, 3, 1, 1) if images.shape[1] == 1 else images
    images = _stretched(images, value_range, scale_each) if normalize else images
    count, channels, height, width = images.shape
    if count == 1:
        return images[0]
    columns, down, across = min(nrow, count), height + padding, width + padding
    grid = images.new_full((channels, -(-count // columns) * down + padding, columns * across + padding), pad_value)
    for row, some in enumerate(images.split(columns)):
        cells = grid[:, padding:, padding:].narrow(1, row * down, height).unflatten(2, (columns, across))
        cells[:, :, : len(some), :width] = some.permute(1, 2, 0, 3)
    return grid


def save_image(
    tensor: Tensor | list[Tensor], fp: StrPath | IO[bytes], format: str | None = None, **kwargs: Any
) -> None:
    """Write an image of floats in [0, 1] to a file, or several as `make_grid(tensor, **kwargs)`."""
    levels = (make_grid(tensor, **kwargs).float() * 255 + 0.5).clamp(0, 255).byte()
    to_pillow("save_image", levels.cpu(), None).save(fp, format=format)
