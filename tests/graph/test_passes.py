import dataclasses
import itertools
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import minitensor as flow
from minitensor import nn
from minitensor.graph.passes import batch_norm_folding, cheap_recomputation
from minitensor.graph.passes.memory_plan import _Occupancy
from minitensor.graph.verify import InvalidProgram, Verifier
from minitensor.nn import functional as F
from tests import nets
from tests.graph.support import Inference, Training, least_budget, mlp, ops_of, program_of, rows
from tests.support import assert_close, bits, budgeted, memory_of
from tests.vm.remat.test_random_programs import SIDE, STEPS


def compiled_ops(function, *inputs, amp=False):
    """After checking that the results have eager mode's bits."""
    graph = nn.Graph.trace(function)
    graph.config.enable_amp(amp)
    with flow.autocast(inputs[0].device.type, flow.float16, amp):
        expected = function(*inputs)
    assert bits([graph(*inputs)]) == bits([expected])
    return ops_of(graph)


def test_dead_code_and_common_subexpressions():
    assert compiled_ops(lambda x: (x.exp(), (x @ x) @ (x @ x))[1], flow.randn(3, 3)) == ["matmul", "matmul"]


def test_results_that_are_overwritten_or_differ_in_a_zeros_sign_are_not_merged():
    def function(x):
        first, second = x @ x, x @ x
        first[0] = 0
        return flow.cat([first, second, x * 0.0, x * -0.0])

    assert compiled_ops(function, flow.randn(3, 3)).count("matmul") == 2


def test_a_chain_with_writes_in_place_and_casts_is_one_op(plain):
    def function(x, y):
        return (x * y + 1).relu_().half().mul_(y).float().add_(flow.ones_like(x).half())

    assert len(compiled_ops(function, flow.randn(5, 7).to(plain), flow.randn(7).to(plain))) == 1


def test_fusion_never_moves_a_read_past_a_write():
    def function(x):
        y = x @ x
        z = y + 1
        y[0] = 5
        return z * y

    assert compiled_ops(function, flow.randn(3, 3)) == ["matmul", "add", "copy_", "mul"]


def test_bias_residual_and_relu_go_into_their_producer(plain):
    x, w, b, m = (flow.randn(*shape).to(plain) for shape in [(2, 8, 5, 5), (8, 8, 3, 3), [8], (8, 700)])
    assert compiled_ops(lambda x, w, b: F.conv2d(x, w, b, padding=1).add_(x).relu_(), x, w, b) == ["conv2d_fused"]
    assert compiled_ops(lambda m, b: (m[:, :8] + F.linear(m, m, b)).relu(), m, b) == ["linear_fused"]
    assert compiled_ops(lambda m, b: (b + F.linear(m, m)).relu(), m, b) == ["linear", "add+relu"]
    assert compiled_ops(lambda m, b: F.linear(m, m).relu() + b, m, b) == ["linear_fused", "add"]


def test_amp_casts_each_value_once_folds_weights_and_drops_round_trips():
    w = flow.randn(4, 4)
    ops = compiled_ops(lambda x: ((x @ w) @ x).float() @ w, flow.randn(4, 4), amp=True)
    assert ops == ["clone", "matmul", "matmul", "matmul"]


@pytest.fixture
def trained(plain, monkeypatch):
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", False)
    model = nets.residual_net(2).to(plain)
    for x in model.state_dict().values():
        x.copy_(flow.rand(x.shape) / 4 + 0.1)
    return model.eval(), nets.batch(plain)[0]


def test_batch_norm_folds_into_convolution_and_follows_new_weights(trained):
    model, x = trained
    graph = Inference(model)
    for change in (
        lambda: None,
        lambda: model.load_state_dict({name: x * 2 for name, x in model.state_dict().items()}),
        lambda: model[1].bn.running_mean.add_(1),
    ):
        change()
        assert_close(graph(x), model(x), 1e-4)
    assert ops_of(graph) == ["conv2d_fused", "conv2d_fused", "avg_pool2d", "linear"]


def test_folded_filters_lie_as_the_kernel_reads_them(plain):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16)).to(plain).eval()
    graph, x = Inference(model), flow.randn(1, 8, 4, 4).to(plain)
    assert_close(graph(x), model(x), 1e-2 if x.is_cuda else 1e-5)  # a GPU convolves in TF32
    convolution = program_of(graph).nodes[ops_of(graph).index("conv2d")]
    assert convolution.inputs[1].spec.strides == ((72, 1, 24, 8) if x.is_cuda else (1, 144, 48, 16))


@pytest.mark.parametrize(
    ("channels", "filters", "side", "how"),
    [
        (2048, 128, 5, {"kernel_size": 1, "stride": 2}),
        (192, 128, 5, {"kernel_size": 3, "padding": 1}),
        (192, 128, 28, {"kernel_size": 3, "padding": 1}),  # by Winograd, as is the next, which has one block
        (48, 64, 28, {"kernel_size": 3}),
        (32, 64, 9, {"kernel_size": (2, 5), "dilation": (2, 1)}),
    ],
)
def test_packed_filters_give_the_bits_of_plain_ones(channels, filters, side, how, monkeypatch):
    model = nn.Sequential(nn.Conv2d(channels, filters, **how), nn.BatchNorm2d(filters), nn.ReLU()).eval()
    packed, x = Inference(model), flow.randn(2, channels, side, side)
    assert_close(y := packed(x), model(x), 1e-4, atol=1e-5)  # Winograd errs by a share of the largest value
    assert "conv2d_packed" in ops_of(packed) and "relu" not in ops_of(packed)
    monkeypatch.setattr(batch_norm_folding, "panels_shape", lambda *_: None)
    assert flow.equal((unpacked := Inference(model))(x), y)
    assert "conv2d_fused" in ops_of(unpacked)


def test_a_folded_weight_follows_a_write_through_numpy():
    w = flow.ones(3)
    graph = nn.Graph.trace(lambda x: x * w.exp())
    graph(flow.ones(3))
    w.numpy()[:] = 0
    assert graph(flow.ones(3)).tolist() == [1, 1, 1] and ops_of(graph) == ["mul"]


def test_training_fuses_recomputes_and_updates_early(monkeypatch):
    monkeypatch.setattr(cheap_recomputation, "_SMALL", 512)
    layers = [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 8), nn.Flatten()]
    graph = Training(nn.Sequential(*layers))
    graph(*nets.batch("cpu"))
    ops = ops_of(graph)
    assert (ops[0], ops.count("batch_norm+relu")) == ("conv2d_statistics", 2)
    assert ops.index("sgd") < ops.index("batch_norm+relu+relu_grad+batch_norm_grad")


def run_under(budget, device, blocks=8):
    memory = memory_of(device)
    before = memory.memory_allocated()
    memory.reset_peak_memory_stats()
    model = nets.residual_net(blocks).to(device)
    graph, batch = Training(model), nets.batch(device, side=24)
    graph.config.set_memory_budget(budget)
    results = [graph(*batch), graph(*batch), *model.state_dict().values()]
    return memory.max_memory_allocated() - before - 512, bits(results)  # less the first loss, which is kept


@pytest.mark.slow
def test_every_budget_from_the_least_up_holds_and_changes_no_bit(plain, without_gc):
    peak, expected = run_under(None, plain)
    with pytest.raises(flow.OutOfMemoryError, match="least budget that works") as caught:
        run_under("1KB", plain)
    least = int(re.search(r"is (\d+) bytes", str(caught.value))[1])
    del caught
    assert least < 0.7 * peak
    with pytest.raises(flow.OutOfMemoryError, match=f"is {least} bytes"):
        run_under(least - 1, plain)
    for budget in range(least, peak, (peak - least) // (12 if plain.type == "cpu" else 1)):
        used, results = run_under(budget, plain)
        assert used <= budget and results == expected


EAGER_ONLY = "offload", "copied in", "trained", "adapted", "saved", "fork", "array", "data_ptr"
KINDS = [kind for kind in STEPS if kind not in EAGER_ONLY]


@pytest.mark.parametrize("examples", [25, pytest.param(400, marks=pytest.mark.slow)])
def test_random_programs_equal_eager_mode_even_at_the_least_budget(examples):
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 5), st.integers(0, 5)), min_size=6, max_size=25))
    def test(steps):
        def run(wrap):
            flow.manual_seed(0)
            captured, leaf, other = (flow.rand(SIDE, SIDE) for _ in range(3))

            def function(leaf, other):
                values = [leaf + 1, other, captured.detach()]
                for kind, first, second in steps:
                    values.append(STEPS[kind](values[-1 - first % len(values)], values[-1 - second % len(values)]))
                loss = sum((value.clone() ** 2).mean() for value in (leaf, *values[::2]))
                return values[-1].clone(), *flow.autograd.grad(loss, leaf)

            call, leaf, other = wrap(function), leaf.clone().requires_grad_(), other.clone()
            return bits([*call(leaf, other.detach()), *call(leaf, other.detach()), other, captured])

        def tightest(function):
            graph = nn.Graph.trace(function)
            inputs = flow.empty(SIDE, SIDE, requires_grad=True), flow.empty(SIDE, SIDE)
            graph.config.set_memory_budget(least_budget(graph, *inputs))
            return graph

        def streaming(function):
            def call(*inputs):
                flow.remat.set_budget(graph.config._budget, "cpu")
                outputs = graph(*inputs)
                flow.remat.set_budget(None, "cpu")
                return outputs

            graph = tightest(function)
            return call

        assert run(nn.Graph.trace) == (expected := run(lambda function: function)) == run(tightest)
        with budgeted(None):
            assert run(streaming) == expected

    test()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cuda().expand(8, -1, -1).tanh().sum(0).cpu(),  # the GPU holds only temporaries
        lambda x: flow.autograd.grad(x.expand(8, -1, -1).tanh().tanh().tanh().sum(0).cuda().tanh().sum(), x),
    ],
)
def test_the_least_budget_works_on_both_of_two_devices(function, emulate):
    emulate()
    graph, x = nn.Graph.trace(function), flow.empty(64, 64, requires_grad=True)
    graph.config.set_memory_budget(least := least_budget(graph, x))
    graph._compile(x)
    layout = graph._members.cache.base.layout
    assert max(map(layout.total, layout.arenas)) == least


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 20), st.integers(0, 9)), max_size=40))
def test_blocks_take_the_lowest_place_that_is_free_for_all_of_their_time(requests):
    occupancy, taken = _Occupancy(64), set()
    for start, length, size in requests:

        def cells(offset, start=start, length=length, size=size):
            return set(itertools.product(range(start, start + length), range(offset, offset + size)))

        lowest = next(offset for offset in itertools.count() if taken.isdisjoint(cells(offset)))
        assert occupancy.claim(start, start + length, size) == lowest
        taken |= cells(lowest)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda nodes: nodes[1:], "has not been made"),
        (lambda nodes: [nodes[0], *nodes], "second time"),
        (lambda nodes: [*nodes, dataclasses.replace(nodes[0], outputs=())], "overwritten"),
        (
            lambda nodes: [
                dataclasses.replace(nodes[0], inputs=(nodes[0].inputs[0]._replace(offset=16), *nodes[0].inputs[1:]))
            ],
            "past the end",
        ),
        (lambda nodes: [dataclasses.replace(nodes[0], specs=(nodes[0].specs[0].like([9]),))], "other shapes"),
    ],
)
def test_the_verifier_catches_a_broken_pass(damage, complaint):
    graph = Training(mlp())
    graph._compile(*rows(4))
    program = program_of(graph)
    with pytest.raises(InvalidProgram, match=f"after a test: .*{complaint}"):
        Verifier()(program.with_nodes(damage(program.nodes)), "a test")


def test_a_running_sum_does_not_keep_its_terms_for_one_fused_pass():
    def arena_for(count):
        graph = nn.Graph.trace(lambda x, weight: sum((part.t() @ weight).sin() for part in x.split(1)))
        graph._compile(flow.randn(count, 256), flow.randn(1, 256))
        return sum(graph._members.cache.plans()[0].layout.main.memory.live_peaks().values())

    assert arena_for(6) < arena_for(3) + 256 * 256 * 4
