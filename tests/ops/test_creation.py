import functools
import weakref

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_same


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        (True, flow.bool, True),
        (3, flow.int64, 3),
        ([], flow.float32, []),
        ([[], []], flow.float32, [[], []]),
        ([True, 2], flow.int64, [1, 2]),
        ([(1, 2.5), [True, 0]], flow.float32, [[1, 2.5], [1, 0]]),
        ([1e300, 2**70], flow.float32, [np.inf, 2.0**70]),
        (range(3), flow.int64, [0, 1, 2]),
        (flow.Size([2, 3]), flow.int64, [2, 3]),
        (np.float64(0.1), flow.float64, 0.1),
        (np.arange(3, dtype="int16")[::-1], flow.int16, [2, 1, 0]),
        (np.arange(2, dtype=">i4"), flow.int32, [0, 1]),
        ([np.zeros(2, "uint8"), np.ones(2, "int8")], flow.int16, [[0, 0], [1, 1]]),
    ],
)
def test_tensor_infers_its_dtype(data, dtype, expected):
    x = flow.tensor(data)
    assert (x.dtype, x.tolist()) == (dtype, expected)


def test_tensor_of_tensors_has_no_history():
    x = flow.tensor([flow.ones((), requires_grad=True), flow.zeros((), dtype=flow.float64)])
    assert (x.tolist(), x.dtype, x.requires_grad) == ([1, 0], flow.float64, False)


def test_tensor_keeps_the_digits_of_its_dtype():
    assert flow.tensor([0.1], dtype=flow.float64).item() == 0.1
    assert flow.tensor([2**63 - 1]).item() == 2**63 - 1
    assert flow.tensor(np.ones(1, "uint16"), dtype=flow.float32).item() == 1


def endless():
    data = []
    data += data, data
    return data


@pytest.mark.parametrize(
    ("data", "dtype", "error", "pattern"),
    [
        ([[1, 2], [3]], None, ValueError, "regular grid"),
        ([1, [2]], None, ValueError, "regular grid"),
        ("12", None, TypeError, "str"),
        (["1"], flow.float32, TypeError, "str"),
        ([1, None], None, TypeError, "NoneType"),
        ({1: 2}, None, TypeError, "dict"),
        (iter([1]), None, TypeError, "iterator"),
        ([1j], flow.float32, TypeError, "complex"),
        (np.ones(2, "longdouble"), None, TypeError, "float128"),
        ([2**63], None, RuntimeError, "int64 without overflow"),
        ([256], flow.uint8, RuntimeError, "uint8 without overflow.*256"),
        ([np.inf], flow.int64, RuntimeError, "int64 without overflow"),
        ([np.nan], flow.int64, ValueError, "NaN"),
        (endless, None, ValueError, "nested more than 64 deep"),
        (lambda: functools.reduce(lambda x, _: [x, x], range(40), 1), None, ValueError, "more than 1073741824 values"),
    ],
)
def test_tensor_refuses_bad_data(data, dtype, error, pattern):
    with pytest.raises(error, match=f"tensor: .*{pattern}"):
        flow.tensor(data() if callable(data) else data, dtype=dtype)


def test_a_proxy_of_an_array_shares_that_array():
    array = np.arange(3.0)
    assert flow.from_numpy(weakref.proxy(array)).data_ptr() == array.ctypes.data


def test_tensor_copies_and_as_tensor_shares():
    array = np.zeros(2)
    copied, shared, converted = flow.tensor(array), flow.as_tensor(array), flow.as_tensor(array, dtype=flow.float32)
    array[0] = 1
    assert (copied.tolist(), shared.tolist(), converted.tolist()) == ([0, 0], [1, 0], [0, 0])
    assert flow.as_tensor(shared) is shared
    assert flow.as_tensor(array[::-1]).tolist() == [0, 1]


def test_default_dtypes():
    assert [flow.full((), value).dtype for value in (True, 1, 1.0)] == [flow.bool, flow.int64, flow.float32]
    assert [flow.arange(end).dtype for end in (3, 3.0, flow.tensor(3))] == [flow.int64, flow.float32, flow.int64]
    assert {make(2).dtype for make in (flow.empty, flow.zeros, flow.ones, flow.eye, flow.rand)} == {flow.float32}


@pytest.mark.parametrize("bounds", [(0,), (3, 3), (5, -1, -2), (0, 1, 0.1), (1, 2.5, 0.5), (2**62, 2**62 + 3)])
def test_arange(bounds):
    x = flow.arange(*bounds)
    assert_same(x, np.arange(*bounds).astype(x.dtype.name))


@pytest.mark.parametrize("steps", [0, 1, 2, 50])
def test_linspace_meets_both_ends(steps):
    assert_same(flow.linspace(0.1, -0.7, steps, dtype=flow.float64), np.linspace(0.1, -0.7, steps))


def test_factories_make_leaves():
    options = {"requires_grad": True}
    made = flow.zeros(2, **options), flow.linspace(0, 1, 3, **options), flow.randn(2, **options)
    assert all(x.is_leaf and x.requires_grad for x in made)
    assert not flow.ones_like(made[0]).requires_grad


def test_strides_of_new_tensors():
    assert flow.zeros_like(flow.ones(2, 3).t()).stride() == (1, 3)
    assert flow.zeros_like(flow.ones(3).expand(2, 3)).stride() == (3, 1)
    assert flow.empty_strided((2, 3), (1, 4)).stride() == (1, 4)
