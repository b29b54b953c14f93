"""On the CPU, what a pointwise convolution does with each tile: its residual, and batch norm's mask and sums."""

import copy

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.graph.passes import memory_plan, merging
from minitensor_kernels.cpu import convolution_endings
from tests.graph.support import Inference, Training, layout_of, ops_of, weights
from tests.support import to_array


@pytest.fixture
def taken(monkeypatch):
    """For each product with work after it, whether the loop nest took that."""
    answers, try_adding = [], convolution_endings.try_adding
    monkeypatch.setattr(merging, "_LARGE", 0)
    monkeypatch.setattr(convolution_endings, "try_adding", lambda *x: answers.append(try_adding(*x)) or answers[-1])
    return answers


class Blocks(nn.Module):
    """The first two norms share a mask, and the third has none."""

    def __init__(self, width, inner, groups):
        super().__init__()
        sizes = (4, width, 1), (4, width, 1), (width, inner, groups), (inner, width, groups)
        self.left, self.right, self.down, self.up = (
            nn.Sequential(nn.Conv2d(channels, filters, 1, groups=count, bias=False), nn.BatchNorm2d(filters))
            for channels, filters, count in sizes
        )

    def forward(self, x):
        x = (self.left(x) + self.right(x)).relu()
        return (x + self.up(self.down(x)).tanh()).mean((2, 3))


class Sum(nn.ModuleList):
    def __init__(self, *parts):
        super().__init__(parts)

    def forward(self, x):
        return (self[0](x) + self[1](x)).relu()


def step(model, shape, fusion=True, amp=False):
    """The Graph, and the weights after one update."""
    graph, generator = Training(model := copy.deepcopy(model), fusion=fusion), flow.Generator().manual_seed(0)
    graph.config.enable_amp(amp, dtype=flow.bfloat16)
    graph(flow.randn(shape, generator=generator), flow.arange(shape[0]))
    return graph, model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "inner", "groups", "shape", "amp", "in_the_nest"),
    [
        (150, 77, 1, (3, 4, 17, 13), False, True),
        (70, 1210, 1, (2, 4, 15, 7), False, True),  # two blocks of the depth
        (200, 140, 2, (2, 4, 9, 25), False, True),
        (150, 78, 1, (3, 4, 17, 13), True, True),
        (24, 40, 1, (3, 4, 17, 13), False, False),  # a small product, after which they run by themselves
    ],
)
def test_the_sums_are_those_of_the_separate_ops(width, inner, groups, shape, amp, in_the_nest, taken, threads):
    model, results = Blocks(width, inner, groups), []
    for count in (1, 2, 5):
        threads(count)
        graph, fused = step(model, shape, amp=amp)
        results.append(weights(fused))
    assert results[1:] == results[:-1] and set(taken) == {in_the_nest}
    bundles = [ops for ops in ops_of(graph) if ops.startswith("conv2d_input_grad")]
    assert [ops.count("batch_norm_grad_sums") for ops in bundles] == [1, 2]
    models = model, fused, step(model, shape, fusion=False, amp=amp)[1]
    before, ours, plain = (to_array(nn.utils.parameters_to_vector(each.parameters()).detach()) for each in models)
    assert abs(ours - plain).max() < (2e-2 if amp else 1e-4) * abs(plain - before).max()


@pytest.mark.parametrize(
    ("depth", "width", "amp", "is_in_place"),
    [
        (100, 150, False, True),
        pytest.param(64, 128, False, True, marks=pytest.mark.slow),  # packed
        pytest.param(20, 40, False, True, marks=pytest.mark.slow),  # a small product
        pytest.param(6, 150, False, True, marks=pytest.mark.slow),  # direct
        pytest.param(101, 150, True, True, marks=pytest.mark.slow),
        pytest.param(1300, 70, False, False, marks=pytest.mark.slow),  # whose sums wait in the result
    ],
)
def test_a_pointwise_convolution_writes_over_its_spent_residual(depth, width, amp, is_in_place, monkeypatch):
    first, second = (nn.Sequential(nn.Conv2d(depth, width, 1), nn.BatchNorm2d(width)).eval() for _ in range(2))
    model, x = Sum(first, second), flow.randn(3, depth, 17, 13)

    def run():
        (graph := Inference(model)).config.enable_amp(amp, dtype=flow.bfloat16)
        y, routine = graph(x), layout_of(graph).main
        one, other = (routine.memory.blocks[node.outputs[0]] for node in routine.nodes if "conv2d" in node.op.name)
        return y, one is other

    y, shares = run()
    monkeypatch.setattr(memory_plan, "_spent_residual", lambda node: None)
    apart, still_shares = run()
    assert (shares, still_shares) == (is_in_place, False) and flow.equal(y, apart)
