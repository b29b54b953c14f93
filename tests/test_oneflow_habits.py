"""Spellings that OneFlow's programs use, and PyTorch's do not."""

import numpy as np
import pytest

import minitensor as flow
import minitensor.nn.functional as F
from tests.support import bits


def test_the_constructor_takes_a_device(plain):
    x, blank = flow.Tensor(np.array([1, 2]), device=plain), flow.Tensor(2, 3, device=str(plain))
    assert (x.tolist(), x.dtype, x.device, blank.shape, blank.device) == ([1, 2], flow.float32, plain, (2, 3), plain)
    assert x.is_local and not x.is_global


@pytest.mark.parametrize(
    "function", [F.cross_entropy, F.nll_loss, lambda x, labels: x * F.one_hot(labels.abs() % 3, 3)]
)
def test_class_labels_may_be_int32(function):
    x, labels = flow.randn(3, 3, requires_grad=True), flow.tensor([2, -100, 0])
    narrow, wide = (function(x, each).sum() for each in (labels.int(), labels))
    assert bits([narrow, *flow.autograd.grad(narrow, x)]) == bits([wide, *flow.autograd.grad(wide, x)])


@pytest.mark.parametrize("kind", [flow.DoubleTensor, "oneflow.DoubleTensor", "torch.DoubleTensor"], ids=str)
def test_the_default_tensor_type_sets_the_default_dtype(kind):
    try:
        flow.set_default_tensor_type(kind)
        assert flow.ones(1).dtype is flow.Tensor([1]).dtype is flow.float64
    finally:
        flow.set_default_tensor_type(flow.FloatTensor)
    assert flow.get_default_dtype() is flow.float32


@pytest.mark.parametrize(
    ("kind", "error"), [(flow.IntTensor, TypeError), ("Double", TypeError), (flow.cuda.HalfTensor, NotImplementedError)]
)
def test_other_default_tensor_types_are_refused(kind, error):
    with pytest.raises(error):
        flow.set_default_tensor_type(kind)
    assert flow.get_default_dtype() is flow.float32
