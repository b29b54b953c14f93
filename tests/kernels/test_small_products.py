"""The CPU's products that pack no panels, and results in half precision. Sums of small integers are exact."""

import numpy as np
import pytest

import minitensor as flow
from tests.ops.checks import assert_same_bits
from tests.ops.test_geometries import whole
from tests.support import assert_same

slow = pytest.mark.slow
SHAPES = [  # the batch, and then rows, depth and columns
    ((50,), 11, 7, 19),
    ((), 13, 4099, 21),  # a deep product, whose splits leave some over
    pytest.param((70,), 4, 4, 4, marks=slow),
    pytest.param((3,), 37, 30, 150, marks=slow),
    pytest.param((), 700, 1, 64, marks=slow),
    pytest.param((), 30, 4098, 80, marks=slow),
    pytest.param((2,), 37, 900, 150, marks=slow),  # too large for them, with one block of the depth in bfloat16
    pytest.param((2,), 37, 1100, 150, marks=slow),
]


@pytest.mark.parametrize("dtype", [flow.float32, *(pytest.param(x, marks=slow) for x in (flow.bfloat16, flow.float16))])
@pytest.mark.parametrize(("batch", "rows", "depth", "columns"), SHAPES)
def test_every_layout(batch, rows, depth, columns, dtype):
    a, b = whole((*batch, rows, depth), "float32"), whole((*batch, depth, columns), "float32")
    expected = flow.tensor(a @ b).to(dtype).float()
    lefts, rights = ([x, x.mT.contiguous().mT] for x in (flow.tensor(a).to(dtype), flow.tensor(b).to(dtype)))
    for left in lefts:
        for right in rights:
            assert_same((left @ right).float(), expected)


@pytest.mark.parametrize(("batch", "rows", "depth", "columns"), [((900,), 11, 7, 19), ((), 13, 40_099, 21)])
def test_threads_do_not_change_the_bits(batch, rows, depth, columns, threads):
    rng = np.random.default_rng(0)
    a, b = (
        flow.tensor(rng.normal(size=(*batch, *size)), dtype=flow.float32) for size in ((rows, depth), (depth, columns))
    )
    results = []
    for count in 1, 2, 5:
        threads(count)
        results.append(a @ b)
    assert_same_bits(results[1:], results[:1] * 2)
