"""Products of up to 8 rows, or of one column, which have kernels of their own on both devices."""

import copy
import io

import numpy as np
import pytest

import minitensor as flow
from minitensor.utils.checkpoint import checkpoint
from tests.kernels.plans import run
from tests.ops.table.fused_products import linear_fused
from tests.support import assert_close, assert_same, bits, budgeted

F = flow.nn.functional


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def whole(*shape, dtype=flow.float32):
    """Their sums are exact in any order."""
    return flow.randint(-2, 3, shape).to(dtype)


def laid_out(weight, along_depth, device):
    return weight.to(device) if along_depth else weight.t().contiguous().to(device).t()


def check(rows, depth, columns, along_depth, dtype, device):
    shapes = (rows, depth), (columns, depth), (columns,), (rows, columns)
    x, weight, bias, residual = (whole(*shape, dtype=dtype) for shape in shapes)
    product = flow.tensor(x.double().numpy() @ weight.double().numpy().T + bias.double().numpy()).to(dtype)
    operands = x.to(device), laid_out(weight, along_depth, device), bias.to(device)
    assert_same(F.linear(*operands).cpu().double(), product.double())
    assert_same(
        linear_fused(*operands, residual.to(device), relu=True).cpu().double(), (product + residual).relu().double()
    )


orientations = pytest.mark.parametrize("along_depth", [True, False], ids=["linear", "addmm"])
# Ragged; several strips; a depth that is split; one column; a dot product that is split.
SIZES = [(1, 77, 35), (2, 33, 5001), (3, 1030, 301), (8, 16451, 7), (7, 130, 1101), (41, 70, 1), (1, 40003, 1)]


@orientations
@pytest.mark.parametrize("dtype", [flow.float32, *map(slow, [flow.bfloat16, flow.float16, flow.float64])], ids=str)
def test_on_the_cpu(dtype, along_depth):
    for size in SIZES:
        check(*size, along_depth, dtype, "cpu")


@orientations
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        ((1, 576, 36), flow.float32),
        slow((2, 1301, 19), flow.float32),
        slow((3, 77, 9), flow.bfloat16),
        slow((8, 2120, 40), flow.float16),
        slow((37, 64, 1), flow.bfloat16),
    ],
    ids=str,
)
def test_on_a_gpu(size, dtype, along_depth, cuda):
    check(*size, along_depth, dtype, "cuda")


@pytest.mark.parametrize("shapes", [((5, 1, 40), (5, 40, 9)), ((1, 40), (2, 3, 40, 9)), ((4, 9, 40), (40, 1))], ids=str)
@pytest.mark.slow
def test_batches(shapes, plain):
    a, b = (whole(*shape) for shape in shapes)
    assert_same((a.to(plain) @ b.to(plain)).cpu(), a.numpy() @ b.numpy())


def test_rows_with_gaps_and_a_bias_for_one_column():
    a, b, bias = whole(20, 90)[:, 3:83:2], whole(3, 50)[1:2, 5:45], whole(1)
    assert_same(F.linear(a, b, bias), a.numpy() @ b.numpy().T + bias.numpy())
    a, b = a[:2], whole(6, 50)[:, :40]
    assert_same(F.linear(a, b), a.numpy() @ b.numpy().T)


@pytest.mark.parametrize("shapes", [((40, 50), (50,)), ((3, 50), (50, 40)), ((50,), (50,))], ids=str)
def test_gaps_change_no_bit(shapes):
    a, b = (flow.randn(*shape, 2)[..., 0] for shape in shapes)
    assert bits([a @ b]) == bits([a.contiguous() @ b.contiguous()])


@orientations
@pytest.mark.parametrize("size", [(1, 700, 1000), (3, 2100, 300), (1, 70001, 3)], ids=str)
def test_the_threads_change_no_bit(size, along_depth, threads):
    rows, depth, columns = size
    x, weight, results = flow.randn(rows, depth), laid_out(flow.randn(columns, depth), along_depth, "cpu"), []
    for count in (1, 2, 5):
        flow.set_num_threads(count)
        results.append(bits([F.linear(x, weight)]))
    assert results == [results[0]] * 3
    assert_close(F.linear(x, weight), x.double().numpy() @ weight.double().numpy().T, 1e-5, 2e-6 * depth**0.5)


def test_a_long_dot_product_keeps_its_digits():
    x = flow.full((1 << 22,), 0.1)
    assert flow.dot(x, x).item() == pytest.approx(float(np.float32(0.1)) ** 2 * len(x), rel=1e-5)


@orientations
@pytest.mark.slow
def test_an_infinity_stays_in_its_own_results(along_depth, plain):
    x, weight = flow.ones(1, 33), flow.ones(19, 33)
    weight[-1, -1] = float("inf")
    assert F.linear(x.to(plain), laid_out(weight, along_depth, plain)).tolist() == [[33] * 18 + [float("inf")]]


@pytest.mark.slow
@orientations
def test_alignment_changes_no_bit_on_a_gpu(along_depth, cuda):
    x, weight = flow.randn(1, 576).cuda(), flow.randn(36 * 576 + 1).cuda()[1:]
    moved, aligned = (w.view(36, 576) if along_depth else w.view(576, 36).t() for w in (weight, weight.clone()))
    assert bits([F.linear(x, moved)]) == bits([F.linear(x, aligned)])


def test_it_is_one_launch_on_a_gpu(cuda):
    tensors = [whole(*shape).cuda() for shape in [(1, 36), (1, 576), (576, 36), (36,)]]
    assert run(lambda plan, *buffers: plan.matmul(*buffers), *tensors) == ["few_rows"]


class Transposed(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = flow.nn.Parameter(flow.randn(80, 96).T)

    def forward(self, x):
        return (x @ self.weight).tanh() @ self.weight.T


def reloaded(value, save=flow.serialization.save_for_pytorch):
    save(value, file := io.BytesIO())
    return flow.load(io.BytesIO(file.getvalue()))


@pytest.mark.slow
def test_a_transposed_weight_keeps_its_layout_and_its_bits(no_budget):
    def trained(model, call=None):
        y = (call or model)(x)
        return bits([y, *flow.autograd.grad(y.square().sum(), [x, model.weight])])

    model, other, x = Transposed(), Transposed(), flow.randn(2, 96, requires_grad=True)
    expected = trained(model)
    other.weight.data = model.weight.detach().contiguous()
    assert trained(other) != expected
    other.load_state_dict(reloaded(model.state_dict()), assign=True)
    assert trained(other) == expected
    other.load_state_dict(reloaded(model.state_dict(), flow.save))
    assert trained(other) == trained(copy.deepcopy(model).double().float().offload().load()) == expected
    assert trained(model, flow.compile(model)) == trained(model, lambda x: checkpoint(model, x)) == expected
    (graph := flow.nn.Graph.trace(model)).enable_save_runtime_state_dict()
    assert bits([graph(x.detach())]) == expected[:1]
    (loaded := flow.nn.Graph()).load_runtime_state_dict(reloaded(graph.runtime_state_dict(with_eager=True), flow.save))
    assert bits([loaded(x.detach())]) == expected[:1]
    with flow.autograd.graph.saved_tensors_hooks(flow.Tensor.contiguous, lambda x: x):
        assert trained(model) == trained(model, lambda x: checkpoint(model, x)) == expected
    with budgeted("110KB"):
        assert trained(model) == expected
