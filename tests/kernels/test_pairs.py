"""bfloat16 products by pairs: with the instruction where the processor has it, and elsewhere spelled out."""

import pytest
from hypothesis import example, given, settings

import minitensor as flow
from minitensor.vm.executor import prepared
from minitensor_kernels.cpu import pairs
from tests.ops.checks import contiguous, gradients, transposed
from tests.ops.test_geometries import NONE, ONE, convolutions, layouts, products, whole


@pytest.fixture(autouse=True, scope="module")
def _in_pairs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairs, "are_faster", lambda: True)
        prepared.clear()
        yield
    prepared.clear()


def check(function, shapes, layout):
    """The sums of small whole numbers are exact, so only the last rounding is left."""
    results = []
    for dtype in (flow.bfloat16, flow.float64):
        wide = [layout(whole(shape, "float32")) for shape in shapes]
        inputs = [flow.zeros(x._spec.extent // 4, dtype=dtype).as_strided(x.shape, x.stride()).copy_(x) for x in wide]
        y = function(*(inputs := [x.detach().requires_grad_() for x in inputs]))
        results.append([y, *gradients([y], inputs, [flow.tensor(whole(y.shape, "float32")).to(dtype)])])
    assert [flow.equal(narrow, wide.bfloat16()) for narrow, wide in zip(*results, strict=True)] == [True] * 3


@settings(max_examples=60)
@given(convolutions(), layouts)
@example(((2, 400, 5, 5), (70, 400, 3, 3), ONE, ONE, ONE, 1), contiguous)
@example(((2, 70, 7, 7), (1200, 70, 3, 3), (2, 2), ONE, ONE, 1), contiguous)  # each phase of dx in several blocks
@example(((4, 64, 9, 9), (32, 64, 1, 1), ONE, NONE, ONE, 1), contiguous)
@example(((2, 12, 9, 8), (8, 6, 3, 2), (2, 1), ONE, ONE, 2), transposed)
@example(((2, 4, 19, 17), (6, 4, 7, 7), (2, 2), (3, 3), ONE, 1), contiguous)
def test_conv2d(geometry, layout):
    check(lambda x, weight: flow.conv2d(x, weight, None, *geometry[2:]), geometry[:2], layout)


@settings(max_examples=60)
@given(products().filter(lambda shapes: shapes[0][:-2] == shapes[1][:-2]), layouts)
@example([(6, 30010), (30010, 8)], contiguous)
@example([(2, 50, 1000), (2, 1000, 130)], transposed)
@example([(2, 70, 1100), (2, 1100, 150)], contiguous)  # the packer makes the pairs
@example([(197, 333), (333, 101)], contiguous)
@example([(3, 61, 55), (3, 55, 67)], transposed)
def test_matmul(shapes, layout):
    check(flow.matmul, shapes, layout)


def test_every_pass_takes_pairs(monkeypatch):
    taken, paired = [], pairs.paired
    monkeypatch.setattr(pairs, "paired", lambda plan, x, dim, order: taken.append(dim) or paired(plan, x, dim, order))
    check(flow.conv2d, [(6, 10, 5, 5), (14, 10, 3, 3)], contiguous)
    assert taken == [1, 1, 1, 0, 0, 0]
