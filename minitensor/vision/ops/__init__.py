"""Operations on boxes and regions, and layers for detection."""

from minitensor.vision.ops.boxes import (
    batched_nms,
    box_area,
    box_convert,
    box_iou,
    clip_boxes_to_image,
    generalized_box_iou,
    masks_to_boxes,
    nms,
    remove_small_boxes,
)
from minitensor.vision.ops.misc import FrozenBatchNorm2d
from minitensor.vision.ops.regions import RoIAlign, roi_align

__all__ = [
    "FrozenBatchNorm2d",
    "RoIAlign",
    "batched_nms",
    "box_area",
    "box_convert",
    "box_iou",
    "clip_boxes_to_image",
    "generalized_box_iou",
    "masks_to_boxes",
    "nms",
    "remove_small_boxes",
    "roi_align",
]
