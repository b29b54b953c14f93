"""The passes that only a GPU gets."""

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.autograd import engine
from minitensor.graph.bundling import bundled
from minitensor.graph.ir import Node
from minitensor.graph.passes import cheap_recomputation, merging, strides
from minitensor.graph.verify import InvalidProgram, Verifier
from minitensor.nn import functional as F
from minitensor.ops.fusion.bundle import BUNDLE
from minitensor.vision.models import Bottleneck
from tests import nets
from tests.graph.support import Training, least_budget, ops_of, program_of, steps_of, weights
from tests.support import assert_close, bits

HALF = flow.bfloat16


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch):
    for module, name in ((cheap_recomputation, "_SMALL"), (merging, "_LARGE"), (strides, "_LARGE")):
        monkeypatch.setattr(module, name, 1024)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The CPU runs a bundle as its separate passes, so there every bit must stay eager mode's."""
    monkeypatch.setattr(Node, "is_on_gpu", True)
    monkeypatch.setattr(engine._Pass, "_is_cheap_to_join", lambda *_: False)


def leaves(device, *shapes, dtype=flow.float32):
    flow.manual_seed(0)
    return [(flow.randn(shape) / 4).to(device, dtype).requires_grad_() for shape in shapes]


def traced(function, *inputs, amp=False):
    """The Graph, its results and eager mode's: a function's value, and the gradients of its inputs."""

    def with_gradients(*inputs):
        with flow.autocast(inputs[0].device.type, HALF, amp):
            y = function(*inputs)
        return y, *flow.autograd.grad(y, inputs, y.detach())

    graph = nn.Graph.trace(with_gradients)
    return graph, graph(*inputs), with_gradients(*inputs)


def assert_alike(results, expected, sums=()):
    """`sums` are the places of the results whose terms may come in another order."""
    for place, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if place in sums:
            assert_close(ours.float(), theirs.float(), 2**-7, 2**-9 * theirs.abs().max().item())
        else:
            assert bits([ours]) == bits([theirs]), place


def mlp_block(x, gain, shift, up, up_bias, down):
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, 32, gain, shift), up, up_bias), approximate="tanh"), down)


def test_products_take_the_ops_and_the_sums_after_them(cuda):
    inputs = leaves(cuda, (2, 20, 32), [32], [32], (64, 32), [64], (32, 64))
    graph, *both = traced(mlp_block, *inputs, amp=True)
    assert_alike(*both, sums=(2, 3, 5))
    assert {
        "layer_statistics+layer_norm+clone",
        "linear+gelu_tanh",
        "linear+add",
        "matmul+gelu_tanh+gelu_tanh_grad+sum+clone",
        "layer_norm_grad+add+layer_norm_affine_grad",
    } <= set(ops_of(graph))


def test_the_gradients_of_a_shared_weight_add_up_in_its_products(cuda):
    def function(x, weight):
        return flow.cat([F.linear(part, weight) for part in x.sin().split(16)])

    graph, *both = traced(function, *leaves(cuda, (48, 32), (24, 32)), amp=True)
    assert_alike(*both)
    assert {"sin+clone", "matmul+clone+add+add"} <= set(ops_of(graph))
    assert not {"add", "full", "copy_", "sin_grad"}.intersection(ops_of(graph))  # the pieces' gradients are one pass


def test_casts_of_pieces_of_casts_of_pieces(as_on_a_gpu):
    def function(x):
        return flow.cat([y.double().exp() for part in x.sin().split(16) for y in part.half().split(8)])

    graph, x = nn.Graph.trace(function), flow.randn(32, 4)
    assert bits([graph(x)]) == bits([function(x)]) and steps_of(graph)[:2] == ["sin", "clone"]


def test_attention_writes_its_gradients_where_the_projection_reads_them(cuda):
    def function(x, weight):
        q, k, v = F.linear(x, weight).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    graph, *both = traced(function, *leaves(cuda, (2, 9, 32), (96, 32), dtype=HALF))
    assert_alike(*both)
    assert ops_of(graph)[2:] == ["scaled_dot_product_attention_grad", "matmul", "matmul"]


@pytest.mark.parametrize(
    ("function", "is_joined"),
    [
        (lambda x: x[0].exp() * x[2], True),  # with zeros between them
        (lambda x: x[:, :2].exp() * x[:, 2:].sin(), True),
        (lambda x: x[0, :, :2] + x[1, :, 2:4], True),  # whose gradients are one tensor
        (lambda x: x.permute(2, 0, 1)[1] * x.permute(2, 0, 1)[3], False),  # of two views, which only look alike
        (lambda x: (y := x[1:])[0].exp() * y[1] * x[0], True),  # a piece that is itself in pieces
        (lambda x: x[:2].exp() * x[1:], False),
        (lambda x: x[:, ::2].exp() * x[:, 1::2], False),
    ],
)
def test_only_views_that_lie_apart_are_joined(function, is_joined, as_on_a_gpu):
    graph, *both = traced(function, *leaves("cpu", (3, 4, 5)))
    assert_alike(*both)
    assert (steps_of(graph).count("copy_") < 2) == is_joined


def test_the_rows_of_logits_are_padded_and_a_bad_label_still_raises(cuda):
    labels, classes = flow.arange(24).to(cuda) * 3, flow.rand(75).to(cuda)

    def function(x, weight):
        return F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels, classes)

    inputs = leaves(cuda, (2, 12, 32), (75, 32))
    graph, *both = traced(function, *inputs, amp=True)
    assert_alike(*both, sums=range(3))
    padded = [spec.strides for node in program_of(graph).nodes for spec in node.specs if spec.shape[-1:] == (75,)]
    assert {(960, 80, 1), (80, 1)} <= set(padded)
    labels[5] = 75
    with pytest.raises(IndexError, match="75"):
        graph(*inputs)[0].item()


@pytest.mark.parametrize(("of_losses", "waits"), [(sum, True), (lambda losses: sum(losses).exp(), False)])
def test_a_loss_waits_for_its_gradient_unless_that_needs_it(of_losses, waits, as_on_a_gpu):
    labels = flow.arange(8)

    def with_gradients(x, weight):
        loss = of_losses([F.cross_entropy(F.linear(part, weight), labels) for part in x.split(8)])
        return loss, *flow.autograd.grad(loss, (x, weight))

    graph, inputs = nn.Graph.trace(with_gradients), leaves("cpu", (24, 4), (16, 4))
    assert_alike(graph(*inputs), with_gradients(*inputs))
    order = [name for name in ops_of(graph) if name == "linear" or "cross_entropy" in name]
    assert (order == ["linear", "cross_entropy+cross_entropy_grad"] * 3) == waits


def bottlenecks(device, amp=True):
    flow.manual_seed(0)
    model = nn.Sequential(Bottleneck(16, 8), Bottleneck(32, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device)
    graph = Training(model)
    graph.config.enable_amp(amp, dtype=flow.float16)
    return graph, (flow.randn(4, 16, 6, 6).to(device), flow.randint(32, (4,)).to(device))


@pytest.mark.slow
def test_a_residual_network_trains_alike_with_fusion_without_and_at_the_least_budget(cuda):
    (fused, batch), (plain, _), (tight, _) = (bottlenecks(cuda) for _ in range(3))
    plain.config.enable_fusion(False)
    tight.config.set_memory_budget(least_budget(tight, *batch))
    before = [x.clone() for x in plain.model.state_dict().values()]
    losses = [graph(*batch) for graph in (fused, plain, tight)]
    assert bits(losses[:1]) + weights(fused.model) == bits(losses[2:]) + weights(tight.model)
    assert any(node.is_recomputed and node.op is BUNDLE for node in program_of(tight).nodes)
    for old, *new in zip(before, *(x.model.state_dict().values() for x in (fused, plain)), strict=True):
        ours, theirs = ((x - old).float() for x in new)
        assert (ours - theirs).norm() < 0.02 * theirs.norm()

    ops = ops_of(fused)
    assert ops.count("conv2d_statistics+batch_norm_scale") == 7
    assert ops.count("conv2d_input_grad+batch_norm_by_scale+relu+relu_grad+batch_norm_grad_sums") == 4
    assert "conv2d_input_grad_fused+relu_grad+batch_norm_grad_sums+batch_norm_grad_sums" in ops
    assert {"+".join([name] * 7) for name in ("update_running_statistics", "add_")} <= set(ops)
    filters = [node.inputs[1].spec for node in program_of(fused).nodes if node.op.name == "conv2d_weight_grad"]
    assert len(filters) == 5  # the two others write channels-last, and only those need a cast
    assert [name for name in ops[ops.index("cross_entropy+cross_entropy_grad") :] if name.startswith("clone")] == [
        "clone+clone"
    ]


def test_a_split_batch_norm_keeps_an_image_row_major(as_on_a_gpu):
    graph, *both = traced(lambda x: F.batch_norm(x, None, None, training=True), *leaves("cpu", (2, 4, 3, 3)))
    assert_alike(*both)
    assert "batch_norm_by_scale" in steps_of(graph)


def test_bundles_leave_the_least_budget_as_low(monkeypatch):
    def least():
        return least_budget(Training(nets.residual_net(8)), *nets.batch("cpu", side=24))

    without = least()
    monkeypatch.setattr(Node, "is_on_gpu", True)
    assert least() < 1.1 * without


def test_bundles_are_saved_and_loaded(as_on_a_gpu):
    (first, batch), (second, _) = (bottlenecks("cpu", amp=False) for _ in range(2))
    first._compile(*batch)
    second.load_runtime_state_dict(first.runtime_state_dict())
    assert bits([first(*batch)]) + weights(first.model) == bits([second(*batch)]) + weights(second.model)
    assert ops_of(second) == ops_of(first) and BUNDLE in (node.op for node in program_of(second).nodes)


def test_small_ops_share_launches(emulate):
    gpu = emulate(run_kernels=False).gpu(0)
    graph = nn.Graph.trace(lambda x: [part.half().sum() for part in x.split(8)])
    graph(x := flow.empty(80, 8, device="cuda"))
    before = gpu.launches
    graph(x)
    assert gpu.launches - before == 1 + 1 + 10 + 10  # the input's copy, the casts, the sums and the outputs' copies


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1).t() * 2,
        lambda x: (y := x + 1)[1:] * y[:-1],
        lambda x: x * (x + 1)[0],
        lambda x: (y := x.exp()) / y.sum(0),
        lambda x: (y := x @ x).sum(1) + y[0],
        lambda x: (y := x @ x).t() + y,
        lambda x: ((y := x @ x) - y[0]).sum(0).exp(),
        lambda x: (x @ x).view(2, 2, 4).tanh().sum((0, 1)) * x[0],
        lambda x: x.sum(0) + x.sum(0, keepdim=True).expand(4, 4).sum(0) + x.mean(0),
        lambda x: flow.full((4, 4), 0.1) * x.half(),
        lambda x: x.softmax(1).amax(0) + x.mean(0),
    ],
)
def test_a_bundle_of_any_ops_gives_their_bits(function):
    graph, x = nn.Graph.trace(function), flow.randn(4, 4)
    graph.config.enable_fusion(False)
    with pytest.MonkeyPatch.context() as patch:
        whole = lambda program: program.with_nodes([bundled(program.nodes, [program.nodes[-1].result()])])  # noqa: E731
        patch.setattr("minitensor.graph.passes.update_early", whole)
        assert bits([graph(x)]) == bits([function(x)])
    assert len(ops_of(graph)) == 1


def test_the_verifier_looks_inside_a_bundle():
    graph = nn.Graph.trace(lambda x: x.exp())
    graph._compile(flow.ones(4))
    (node,) = (program := program_of(graph)).nodes
    past_the_end = {node.outputs[0]: node.result()._replace(offset=4)}
    with pytest.raises(InvalidProgram, match="exp reaches past the end"):
        Verifier()(program.with_nodes([bundled([node], [node.result()], past_the_end)]), "a test")
