"""The CPU's products that pack no panels, and results in half precision. Sums of small integers are exact."""

import pytest

import minitensor as flow
from tests.ops import references
from tests.ops.checks import assert_same_bits, gradients
from tests.ops.test_geometries import whole
from tests.support import assert_same

slow = pytest.mark.slow
SHAPES = [  # the batch, and then rows, depth and columns
    ((50,), 11, 7, 19),
    pytest.param((70,), 4, 4, 4, marks=slow),
    pytest.param((3,), 37, 30, 150, marks=slow),
    pytest.param((), 700, 1, 64, marks=slow),
    pytest.param((), 30, 4098, 80, marks=slow),  # and one whose depth is split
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


def pointwise_passes(x, weight, dy):
    inputs = [a.clone().requires_grad_() for a in (x, weight)]
    y = flow.conv2d(*inputs)
    return [y.detach(), *gradients([y], inputs, [dy])]


POINTWISE_SHAPES = (2, 22, 37, 31), (18, 22, 1, 1), (2, 18, 37, 31)  # the splits of its pixels leave some over


@pytest.mark.parametrize("dtype", [flow.float32, pytest.param(flow.bfloat16, marks=slow)])
def test_a_convolution_of_one_pixel(dtype):
    x, weight, dy = arrays = [whole(shape, "float64") for shape in POINTWISE_SHAPES]
    how = (1, 1), (0, 0), (1, 1), 1
    expected = references.conv2d(x, weight, None, *how), *references.conv2d_grads(dy, x, weight, *how)[:2]
    for ours, theirs in zip(pointwise_passes(*(flow.tensor(a).to(dtype) for a in arrays)), expected, strict=True):
        assert_same(ours.float(), flow.tensor(theirs).to(dtype).float())


def test_threads_do_not_change_the_bits(threads):
    a, b, images, results = flow.randn(900, 11, 7), flow.randn(900, 7, 19), [*map(flow.randn, POINTWISE_SHAPES)], []
    for count in 1, 2, 5:
        threads(count)
        results.append([a @ b, *pointwise_passes(*images)])
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@pytest.mark.slow
@pytest.mark.parametrize("columns", [66, 700])
def test_a_bfloat16_row_of_odd_length_takes_nothing_from_beyond_its_end(columns):
    padded, weight = flow.ones(99, 56, dtype=flow.bfloat16), flow.ones(55, columns, dtype=flow.bfloat16)
    padded[:, 55] = float("nan")
    for x in padded[:, :55], padded[:, :55].clone():
        assert (x @ weight).eq(55).all()
