"""What the op table cannot say of volumes, resized bytes and alignments."""

import numpy as np
import pytest

import minitensor as flow
import minitensor.nn.functional as F
from minitensor import nn
from minitensor.base import mode
from tests.support import assert_same


def test_a_patch_embedding_is_one_product():
    seen = []
    with mode.using(observer=lambda op, *_: op.kernel and seen.append(op.name)):
        F.conv3d(flow.ones(5, 3, 2, 4, 4), flow.ones(7, 3, 2, 4, 4), stride=(2, 4, 4))
    assert seen == ["full", "full", "linear"]


def test_a_convolution_lends_its_padding_to_another_weight():
    layer, x = nn.Conv1d(1, 1, 2, padding="same", padding_mode="circular"), flow.tensor([[1.0, 2.0, 3.0]])
    assert layer._conv_forward(x, flow.ones(1, 1, 2), None).tolist() == [[3, 5, 4]]


def test_the_gradient_of_ctc_loss_refuses_to_be_recorded():
    x = flow.zeros(2, 1, 2, requires_grad=True)
    loss = nn.CTCLoss()(x, flow.tensor([[1]]), [2], [1])
    with pytest.raises(NotImplementedError, match=r"ctc_loss: .*create_graph"):
        flow.autograd.grad(loss, x, create_graph=True)


@pytest.mark.slow
@pytest.mark.parametrize("antialias", [False, True])
def test_resized_bytes_are_the_same_on_each_device_and_in_a_graph(device, antialias):
    def resize(x):
        return F.interpolate(x, (4, 11), mode="bicubic", antialias=antialias)

    image = flow.tensor(np.random.default_rng(0).integers(0, 256, (1, 3, 9, 7), "uint8"))
    for function in (resize, nn.Graph.trace(resize)):
        assert_same(function(image.to(device)).cpu(), resize(image))


@pytest.mark.parametrize(
    ("channels", "groups", "size", "stride", "padding", "dilation"),
    [(9, 1, 3, 1, 1, 1), (18, 2, 2, 3, 2, 1), (4, 2, 3, 2, 4, 2)],
)
def test_planes_along_the_depth(channels, groups, size, stride, padding, dilation):
    """A volume whose windows have one pixel is an image with the depth for its rows."""
    shapes = (2, channels, 7, 3, 5), (6, channels // groups, size, 1, 1)
    x, weight = inputs = [flow.randint(-3, 4, shape).float().requires_grad_() for shape in shapes]
    options = (stride, 1, 1), (padding, 0, 0), (dilation, 1, 1)
    y = F.conv3d(x, weight, None, *options, groups)
    image = F.conv2d(x.flatten(3), weight.flatten(3), None, *(option[:2] for option in options), groups)
    assert_same(y.flatten(3), image)
    found, expected = (flow.autograd.grad(each.square().sum(), inputs) for each in (y, image))
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)
