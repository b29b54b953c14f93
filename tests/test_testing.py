import math

import numpy as np
import pytest

import minitensor as flow
from minitensor.testing import assert_close, make_tensor

X = flow.tensor([[1.0, 2.0], [3.0, 4.0]])


@pytest.mark.parametrize(
    ("actual", "expected", "options", "pattern"),
    [
        (X + flow.eye(2) * X / 100, X, {"atol": 0.1, "rtol": 0}, r"(?s)2 / 4 \(50.0%\).*0.03\d+ at index \(1, 1\)"),
        (X.double(), X, {"check_dtype": False}, "'dtype'"),
        (X.to("meta"), X, {"check_device": False}, "'device'"),
        (X * math.nan, X * math.nan, {"equal_nan": True}, "nan"),
        ({"a": [1.0, 2.5]}, {"a": (1.0, 2.0)}, {"atol": 1, "rtol": 0}, r"(?s)Expected 2.0 but got 2.5.*\['a'\]\[1\]"),
        (np.array([2**60]), np.array([2**60 + 1]), {"atol": 1, "rtol": 0}, "not equal"),
        (X.double() + 1e-6, X.double(), {"atol": 1e-5, "rtol": 0}, "up to 1e-07"),
    ],
)
def test_a_difference_is_found_unless_it_is_allowed(actual, expected, options, pattern):
    with pytest.raises(AssertionError, match=pattern):
        assert_close(actual, expected)
    assert_close(actual, expected, **options)


@pytest.mark.parametrize(
    ("actual", "expected", "options", "error", "pattern"),
    [
        (X, X[:1], {}, AssertionError, "'shape'"),
        ([X], [X, X], {}, AssertionError, "1 != 2"),
        ({"a": X}, {"b": X}, {}, AssertionError, "keys"),
        (X.T.contiguous().T, X, {"check_stride": True}, AssertionError, "'stride'"),
        (1, 2, {"msg": lambda text: f"step 3: {text}"}, AssertionError, "^step 3: Scalars"),
        (X, X.numpy(), {}, TypeError, "Tensor with a ndarray"),
        (X, X, {"rtol": 0}, ValueError, "both"),
    ],
)
def test_refusals(actual, expected, options, error, pattern):
    with pytest.raises(error, match=pattern):
        assert_close(actual, expected, **options)


@pytest.mark.parametrize(("dtype", "ends"), [(flow.bool, [0, 1]), (flow.uint8, [0, 9]), (flow.float32, [-9, 9])])
def test_make_tensor_covers_its_range(dtype, ends):
    x = make_tensor(50, 40, dtype=dtype, device="cpu", noncontiguous=True)
    assert x.dtype is dtype and x.shape == (50, 40) and not x.is_contiguous()
    assert [round(x.min().item()), round(x.max().item())] == ends
    assert make_tensor((99,), dtype=dtype, device="cpu", low=0, high=2, exclude_zero=True).all()
