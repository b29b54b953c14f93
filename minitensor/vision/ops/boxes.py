"""Boxes [..., 4], as (left, top, right, bottom) unless a format is named."""

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.tensor.creation import arange
from minitensor.ops.tensor.joining import cat, stack

__all__ = [
    "batched_nms",
    "box_area",
    "box_convert",
    "box_iou",
    "clip_boxes_to_image",
    "generalized_box_iou",
    "masks_to_boxes",
    "nms",
    "remove_small_boxes",
]

_FORMATS = "xyxy", "xywh", "cxcywh"
_BOXES_AT_ONCE = 256


def _halves(op: str, boxes: Tensor) -> tuple[Tensor, Tensor]:
    if require_tensor(op, boxes).shape[-1:] != (4,):
        raise ValueError(f"{op}: expected boxes [..., 4], got shape {list(boxes.shape)}")
    return boxes[..., :2], boxes[..., 2:]


def _widened(boxes: Tensor) -> Tensor:
    """An area would overflow a narrow dtype."""
    if boxes.dtype.itemsize >= 4:
        return boxes
    return boxes.to(dtypes.float32 if boxes.is_floating_point() else dtypes.int32)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def box_convert(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    """Convert between "xyxy" (two corners), "xywh" (a corner and the sides) and "cxcywh" (the middle and the sides)."""
    first, second = _halves("box_convert", boxes)
    if in_fmt not in _FORMATS or out_fmt not in _FORMATS:
        raise ValueError(f"box_convert: the formats are {', '.join(_FORMATS)}, not {in_fmt!r} and {out_fmt!r}")
    if in_fmt == out_fmt:
        return boxes.clone()
    if in_fmt != "xyxy":
        first, second = (first, first + second) if in_fmt == "xywh" else (first - second / 2, first + second / 2)
    if out_fmt != "xyxy":
        first, second = first if out_fmt == "xywh" else (first + second) / 2, second - first
    return cat([first, second.to(first.dtype)], -1)


def box_area(boxes: Tensor, fmt: str = "xyxy") -> Tensor:
    """Each box's area."""
    start, end = _halves("box_area", _as_corners(boxes, fmt))
    return _area(end - start)


def _as_corners(boxes: Tensor, fmt: str) -> Tensor:
    return _widened(boxes) if fmt == "xyxy" else box_convert(_widened(boxes), fmt, "xyxy")


def _overlap_and_union(op: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    (a_start, a_end), (b_start, b_end) = _halves(op, a), _halves(op, b)
    overlap = _area((a_end.minimum(b_end) - a_start.maximum(b_start)).clamp(min=0))
    return overlap, box_area(a) + box_area(b) - overlap


def _paired(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> tuple[Tensor, Tensor]:
    return _as_corners(boxes1, fmt).unsqueeze(-2), _as_corners(boxes2, fmt).unsqueeze(-3)


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """Intersection over union, [..., N, M], of each of [..., N, 4] with each of [..., M, 4]."""
    overlap, union = _overlap_and_union("box_iou", *_paired(boxes1, boxes2, fmt))
    return overlap / union


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """`box_iou`, less the share of the smallest box around each pair that neither covers."""
    a, b = _paired(boxes1, boxes2)
    overlap, union = _overlap_and_union("generalized_box_iou", a, b)
    hull = _area((a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])).clamp(min=0))
    return overlap / union - (hull - union) / hull


def clip_boxes_to_image(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Cut boxes to an image of this height and width."""
    _halves("clip_boxes_to_image", boxes)
    height, width = size
    return stack([boxes[..., 0::2].clamp(0, width), boxes[..., 1::2].clamp(0, height)], -1).flatten(-2)


def remove_small_boxes(boxes: Tensor, min_size: float) -> Tensor:
    """The indices of the boxes [N, 4] whose sides are both at least `min_size`."""
    start, end = _halves("remove_small_boxes", boxes)
    return (end - start >= min_size).all(-1).nonzero()[:, 0]


def masks_to_boxes(masks: Tensor) -> Tensor:
    """The first and last column and row of each of the masks [N, H, W], as float32. An empty mask gives zeros."""
    if require_tensor("masks_to_boxes", masks).ndim != 3:
        raise ValueError(f"masks_to_boxes: expected masks [N, H, W], got shape {list(masks.shape)}")
    if not masks.numel():
        return masks.new_zeros(len(masks), 4, dtype=dtypes.float32)
    marked, firsts, lasts = masks != 0, [], []
    for is_used in marked.any(1), marked.any(2):
        places = arange(is_used.shape[1], dtype=dtypes.float32, device=masks.device)
        lasts.append(last := places.where(is_used, 0).amax(1))
        firsts.append(places.where(is_used, last.unsqueeze(1)).amin(1))
    return stack(firsts + lasts, 1)


def _survivors(is_free: Tensor, hides: Tensor) -> Tensor:
    """Which of the free boxes no earlier survivor hides. Each round settles at least one more, and few are needed."""
    hides, survives = hides.triu(1), is_free
    while not (update := is_free & ~(hides & survives.unsqueeze(1)).any(0)).equal(survives):
        survives = update
    return survives


def _suppress(op: str, boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    shapes = [list(require_tensor(op, x).shape) for x in (boxes, scores, scores if groups is None else groups)]
    if len(shapes[1]) != 1 or shapes != [[len(scores), 4], shapes[1], shapes[1]]:
        raise ValueError(f"{op}: expected boxes [N, 4] and a vector of N for each other input, got shapes {shapes}")
    order = scores.argsort(descending=True, stable=True)
    boxes, groups = boxes.detach()[order], None if groups is None else groups[order]
    is_free = order.new_ones(len(order), dtype=dtypes.bool_)
    for start in range(0, len(order), _BOXES_AT_ONCE):
        block = slice(start, start + _BOXES_AT_ONCE)
        hides = box_iou(boxes[block], boxes[start:]) > threshold
        if groups is not None:
            hides &= groups[block, None] == groups[start:]
        is_free[block] = survives = _survivors(is_free[block], hides[:, :_BOXES_AT_ONCE])
        is_free[block.stop :] &= ~(hides[:, _BOXES_AT_ONCE:] & survives.unsqueeze(1)).any(0)
    return order[is_free]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices, best first, of the boxes that no better box which is kept overlaps by more than the threshold."""
    return _suppress("nms", boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in which a box hides only those with the same value in `idxs`."""
    return _suppress("batched_nms", boxes, scores, idxs, iou_threshold)
