import itertools
import math

import numpy as np
import pytest

import minitensor as flow
from minitensor.vision import ops
from tests.support import assert_close, assert_same

BOXES = [[0.0, 0, 4, 2], [2, 1, 6, 5], [8, 8, 9, 10]]


def test_formats():
    forms = {"xyxy": [[2.0, 1, 6, 4]], "xywh": [[2.0, 1, 4, 3]], "cxcywh": [[4, 2.5, 4, 3]]}
    for old, new in itertools.product(forms, repeat=2):
        assert ops.box_convert(flow.tensor(forms[old]), old, new).tolist() == forms[new]
        assert ops.box_area(flow.tensor(forms[old]), old).tolist() == [12]


def test_overlaps():
    boxes = flow.tensor(BOXES)
    assert_close(ops.box_iou(boxes[:1], boxes), [[1, 2 / 22, 0]])
    assert_close(ops.generalized_box_iou(boxes[:1], boxes), [[1, 2 / 22 - 8 / 30, -80 / 90]])
    assert ops.clip_boxes_to_image(boxes - 1, (3, 7)).tolist() == [[0, 0, 3, 1], [1, 0, 5, 3], [7, 3, 7, 3]]
    assert ops.remove_small_boxes(boxes, 2).tolist() == [0, 1]


def test_masks_to_boxes():
    masks = flow.zeros(2, 5, 6)
    masks[0, 1, 4] = masks[0, 3, 2] = 1
    assert ops.masks_to_boxes(masks).tolist() == [[2, 1, 4, 3], [0, 0, 0, 0]]
    assert ops.masks_to_boxes(masks[:0]).shape == (0, 4)


def greedy(overlaps, scores, groups, threshold):
    kept = []
    for box in np.argsort(-scores, kind="stable"):
        if not ((overlaps[box, kept] > threshold) & (groups[kept] == groups[box])).any():
            kept.append(box)
    return kept


@pytest.mark.parametrize("count", [0, 1, 600])
def test_suppression_is_the_greedy_one(count):
    random = np.random.default_rng(0)
    starts, scores, groups = random.uniform(0, 60, (count, 2)), random.integers(0, 99, count), np.arange(count) % 3
    boxes = flow.tensor(np.hstack([starts, starts + random.uniform(5, 20, (count, 2))])).float()
    overlaps, ranks = ops.box_iou(boxes, boxes).numpy(), flow.tensor(scores).float()
    assert ops.nms(boxes, ranks, 0.3).tolist() == greedy(overlaps, scores, groups * 0, 0.3)
    assert ops.batched_nms(boxes, ranks, flow.tensor(groups), 0.3).tolist() == greedy(overlaps, scores, groups, 0.3)


def test_a_box_that_is_hidden_hides_no_other():
    chain = flow.arange(40.0)[:, None] * flow.tensor([1.0, 0, 1, 0]) + flow.tensor([0.0, 0, 2, 1])
    assert ops.nms(chain, -flow.arange(40.0), 0.3).tolist() == list(range(0, 40, 2))


def bin_weights(start, length, bins, taps, side):
    """[bins, side]: how much each pixel along an axis counts for in each bin."""
    taps = taps if taps > 0 else math.ceil(length / bins)
    places = start + length * (np.arange(bins * taps) + 0.5) / (bins * taps)
    tents = (1 - abs(places.clip(0, side - 1)[:, None] - np.arange(side))).clip(0)
    return (tents * ((places >= -1) & (places <= side))[:, None]).reshape(bins, taps, side).mean(1)


@pytest.mark.slow
@pytest.mark.parametrize(("taps", "aligned"), [(-1, False), (2, True)])
def test_roi_align(plain, taps, aligned):
    images = np.random.default_rng(0).standard_normal((2, 3, 7, 9))
    rois = np.array([[0, 1, 2, 15, 9], [1, -7, -5, 25, 19], [1, 4, 4, 5, 4.5]])
    x = flow.tensor(images, device=plain, requires_grad=True)
    result = ops.RoIAlign((2, 3), 0.5, taps, aligned)(x, flow.tensor(rois, device=plain))
    result.sum().backward()
    grad = np.zeros_like(images)
    for pooled, (number, *box) in zip(result, rois, strict=True):
        left, top, right, bottom = np.array(box) / 2 - aligned / 2
        down = bin_weights(top, max(bottom - top, not aligned), 2, taps, 7)
        across = bin_weights(left, max(right - left, not aligned), 3, taps, 9)
        assert_close(pooled, down @ images[int(number)] @ across.T)
        grad[int(number)] += np.outer(down.sum(0), across.sum(0))
    assert_close(x.grad, grad)
    assert_same(
        ops.roi_align(x, flow.tensor(rois[:, 1:], device=plain).split([1, 2]), (2, 3), 0.5, taps, aligned), result
    )


def test_a_frozen_batch_norm_loads_a_trained_one():
    trained, frozen, x = flow.nn.BatchNorm2d(3), ops.FrozenBatchNorm2d(3), flow.randn(2, 3, 4, 4)
    flow.nn.init.normal_(trained.weight)
    trained(3 * x + 1)
    frozen.load_state_dict(trained.state_dict())
    assert_close(frozen(x), trained.eval()(x))
    assert list(frozen.parameters()) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.box_convert(x, "xyxy", "xywhr"), "box_convert: .*'xywhr'"),
        (lambda x: ops.box_area(x[:, :3]), r"box_area: .*\[3, 3\]"),
        (lambda x: ops.nms(x, x[0], 0.5), r"nms: .*\[3, 4\], \[4\]"),
        (lambda x: ops.masks_to_boxes(x), r"masks_to_boxes: .*\[3, 4\]"),
        (lambda x: ops.roi_align(x[None, None], x, 2), r"roi_align: .*\[K, 5\]"),
        (lambda x: ops.roi_align(x[None, None], [x, x], 2), "roi_align: .* image 1, of a batch of 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call(flow.tensor(BOXES))
