"""The functions that a GPU computes in its own way are held to the CPU's accuracy."""

import numpy as np
import pytest

import minitensor as flow
from tests.ops.table.maths import erf
from tests.ops.test_numerics import assert_within_four_units, whole_range
from tests.support import assert_close, assert_same

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
floats = pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
F = flow.nn.functional


@floats
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid"])
def test_error_is_a_few_units_in_the_last_place(name, dtype):
    assert_within_four_units(name, dtype, "cuda")


@floats
def test_erf(dtype):
    x, info = whole_range(dtype), np.finfo(dtype)
    expected = erf(x.astype("float64")).astype(dtype)
    assert_close(flow.tensor(x).cuda().erf(), expected, 3 * info.eps, 2 * info.smallest_subnormal)


@floats
@pytest.mark.parametrize(("approximate", "units_in_slope"), [("none", 4), ("tanh", 64)])
def test_gelu_and_its_slope(approximate, units_in_slope, dtype):
    """The share of x that GELU keeps has an absolute error, which the slope of the tanh form magnifies 35 times."""

    def share_and_slope(x):
        y = F.gelu(x.requires_grad_(), approximate=approximate)
        return y.detach().cpu().double() / x.detach().cpu().double(), flow.autograd.grad(y, x, flow.ones_like(y))[0]

    x = whole_range(dtype)
    x = flow.tensor(x[~(abs(x) < 1e-30)])
    results = zip(share_and_slope(x.cuda()), share_and_slope(x.double()), (2, units_in_slope), strict=True)
    for actual, expected, units in results:
        assert_close(actual, expected, 0, units * np.finfo(dtype).eps)


def test_fusion_changes_no_bits():
    def chain(x, y):
        return x.exp() + x.sigmoid() * y + (x * y).tanh() + y.log() + F.gelu(x)

    x, y = flow.linspace(-104, 10, 4096).cuda(), flow.rand(4096).cuda()
    assert_same(flow.nn.Graph.trace(chain)(x, y), chain(x, y))
