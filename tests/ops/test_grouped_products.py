"""Products of groups, at sizes that take several blocks and tasks, and with bounds that change between calls."""

import itertools

import numpy as np
import pytest

import minitensor as flow
from minitensor.nn.functional import grouped_mm
from tests.ops.checks import assert_same_bits, contiguous, transposed
from tests.ops.table.row import tensor
from tests.support import assert_same

pytestmark = pytest.mark.slow


def whole(*shape):
    """Few of them are not zero, so that their sums are exact even in bfloat16."""
    return np.random.default_rng(shape).choice([-1.0, 0.0, 1.0], shape, p=[0.1, 0.8, 0.1])


def by_experts(x, weight, ends):
    y = np.zeros((len(x), weight.shape[2]))
    for matrix, (start, end) in zip(weight, itertools.pairwise([0, *ends]), strict=True):
        y[start:end] = x[start:end] @ matrix
    return y


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16, flow.float16], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_uneven_groups_and_their_gradients(device, dtype, is_transposed, threads):
    threads(3)
    (rows, depth, columns), ends = (
        ((900, 420, 150), [1, 1, 800, 893]) if device == "cpu" else ((40, 10, 6), [1, 1, 30, 37])
    )
    x, weight, g = whole(rows, depth), whole(4, depth, columns), whole(rows, columns)
    left = tensor(x).to(dtype).requires_grad_()
    right = tensor(weight).to(dtype)
    right = (right.mT.contiguous().mT if is_transposed else right).requires_grad_()
    y = grouped_mm(left, right, offs=tensor(ends).int())
    y.backward(tensor(g).to(dtype))
    slopes = [x[start:end].T @ g[start:end] for start, end in itertools.pairwise([0, *ends])]
    wanted = by_experts(x, weight, ends), by_experts(g, weight.swapaxes(1, 2), ends), np.stack(slopes)
    for actual, expected in zip((y, left.grad, right.grad), wanted, strict=True):
        assert_same(actual.detach().cpu().double(), expected)


@pytest.mark.parametrize("layout", [contiguous, transposed])
def test_an_idle_expert_and_rows_past_the_end_reach_no_result(device, layout):
    x, weight = whole(9, 4), whole(3, 4, 5)
    x[7:] = weight[1] = np.nan
    assert_same(grouped_mm(layout(x), layout(weight), offs=tensor([3, 3, 7])).cpu(), by_experts(x, weight, [3, 3, 7]))


def test_a_graph_follows_the_bounds_of_each_call(device):
    x, weight = tensor(whole(9, 4)), tensor(whole(3, 4, 5))
    graph = flow.nn.Graph.trace(lambda offs: grouped_mm(x, weight, offs=offs))
    for ends in ([3, 6, 9], [0, 0, 9], [1, 2, 2]):
        assert_same_bits([graph(tensor(ends)).cpu()], [grouped_mm(x, weight, offs=tensor(ends)).cpu()])
    with pytest.raises(RuntimeError, match="at most 9, but one is 10"):
        graph(tensor([1, 2, 10])).cpu()
