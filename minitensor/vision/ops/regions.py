"""Features of a fixed size for regions of any size."""

from collections import defaultdict
from collections.abc import Sequence

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.module.module import Module
from minitensor.nn import functional
from minitensor.ops.common.pointwise import floating_input, widen
from minitensor.ops.nn.images import Pair, pair
from minitensor.ops.tensor.creation import arange, tensor
from minitensor.ops.tensor.joining import cat, stack


def _numbered(boxes: Tensor | Sequence[Tensor], images: int) -> tuple[list[int], Tensor]:
    """Each box's image, and the boxes [K, 4]."""
    if isinstance(boxes, Tensor) and boxes.shape[1:] == (5,):
        numbers, corners = boxes[:, 0].long().tolist(), boxes[:, 1:]
    elif not isinstance(boxes, Tensor) and all(require_tensor("roi_align", x).shape[1:] == (4,) for x in boxes):
        numbers, corners = [number for number, x in enumerate(boxes) for _ in range(len(x))], cat(list(boxes))
    else:
        raise ValueError("roi_align: expected boxes as a tensor [K, 5], or as a list of tensors [L, 4]")
    if strays := [number for number in numbers if not 0 <= number < images]:
        raise IndexError(f"roi_align: a box is in image {strays[0]}, of a batch of {images}")
    return numbers, corners.detach()


def _taps(starts: Tensor, lengths: Tensor, count: int, side: int) -> tuple[Tensor, Tensor]:
    """Evenly spaced points [K, count] on a scale of -1 to 1, and whether each is within a pixel of the image."""
    shares = (arange(count, dtype=starts.dtype, device=starts.device) + 0.5) / count
    places = starts.unsqueeze(1) + lengths.unsqueeze(1) * shares
    return (2 * places + 1) / side - 1, (places >= -1) & (places <= side)


def _pooled(image: Tensor, starts: Tensor, sides: Tensor, size: Sequence[int], taps: Sequence[int]) -> Tensor:
    channels, height, width = image.shape
    x, has_x = _taps(starts[:, 0], sides[:, 0], size[1] * taps[1], width)
    y, has_y = _taps(starts[:, 1], sides[:, 1], size[0] * taps[0], height)
    is_inside = has_y.unsqueeze(2) & has_x.unsqueeze(1)
    grid = stack([x.unsqueeze(1).expand_as(is_inside), y.unsqueeze(2).expand_as(is_inside)], -1).flatten(0, 1)
    values = functional.grid_sample(image[None], grid[None], padding_mode="border", align_corners=False)
    values = values.reshape(channels, *is_inside.shape).where(is_inside, 0)
    return values.reshape(channels, len(starts), size[0], taps[0], size[1], taps[1]).mean((3, 5)).transpose(0, 1)


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Cut each box of [N, C, H, W] into `output_size` bins, and average bilinear samples in each: [K, C, h, w].

    `boxes` are rows of (image, left, top, right, bottom), or a tensor [L, 4] for each image, and get no gradient. A bin
    has `sampling_ratio` samples each way, or by default one for each pixel. `aligned` moves boxes back half a pixel.
    """
    if require_tensor("roi_align", input).ndim != 4:
        raise ValueError(f"roi_align: expected an input [N, C, H, W], got shape {list(input.shape)}")
    floating_input("roi_align", input)
    size, values = pair("roi_align", "output_size", output_size), widen(input)
    numbers, corners = _numbered(boxes, len(input))
    corners = corners.to(values.dtype) * spatial_scale - (0.5 if aligned else 0)
    starts, sides = corners[:, :2], corners[:, 2:] - corners[:, :2]
    sides = sides if aligned else sides.clamp(min=1)
    if sampling_ratio > 0:
        counts = [[sampling_ratio] * 2] * len(numbers)
    else:
        counts = (sides.flip(1) / sides.new_tensor(size)).ceil().long().tolist()
    alike = defaultdict(list)
    for box, (number, taps) in enumerate(zip(numbers, counts, strict=True)):
        if min(taps) > 0:
            alike[number, *taps].append(box)
    result = values.new_zeros(len(numbers), input.shape[1], *size)
    for (number, *taps), group in alike.items():
        rows = tensor(group, dtype=dtypes.int64, device=input.device)
        result[rows] = _pooled(values[number], starts[rows], sides[rows], size, taps)
    return result.to(input.dtype)


class RoIAlign(Module):
    """`roi_align` as a layer."""

    def __init__(self, output_size: Pair, spatial_scale: float, sampling_ratio: int, aligned: bool = False) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
