"""What the passes give the CPU's matrix products: any pointwise epilogue, and weights that are packed once."""

import pytest

import minitensor as flow
from minitensor import nn, remat
from minitensor.graph.passes import merging, packing
from minitensor.nn import functional as F
from minitensor_kernels.cpu import launcher
from tests.graph.support import Inference, layout_of, least_budget, ops_of, program_of, steps_of
from tests.support import assert_close, bits


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(merging, "_LEAST_PRODUCT", 0)


EPILOGUES = {
    "gate": lambda y, other, bias: F.silu(y + bias) * other,
    "gelu": lambda y, other, bias: F.gelu(y),
    "both": lambda y, other, bias: (y, y.tanh() * bias, y > other),
    "dropout": lambda y, other, bias: other + F.dropout(y, 0.5),
    "turned": lambda y, other, bias: y.mT * bias[:, None] + other.mT,
}


def assert_finished_in_the_product(epilogue, rows, depth, columns, dtype=flow.float32):
    def run(function):
        flow.manual_seed(1)
        results = function(*given)
        return bits(results if isinstance(results, tuple) else [results])

    def function(x, weight, other, bias):
        return EPILOGUES[epilogue](F.linear(x, weight), other, bias)

    shapes = (2, rows, depth), (columns, depth), (2, rows, columns), (columns,)
    given, graph = [flow.randn(shape).to(dtype) for shape in shapes], nn.Graph.trace(function)
    assert run(graph) == run(function)
    (call,) = layout_of(graph).main.calls
    return len(launcher.disassemble(call.launch))


def test_a_product_takes_a_bias_an_activation_and_a_gate():
    assert assert_finished_in_the_product("gate", 111, 400, 77) == 1


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_any_epilogue_keeps_its_bits(epilogue, threads, request):
    before = flow.get_num_threads()
    request.addfinalizer(lambda: flow.set_num_threads(before))
    flow.set_num_threads(threads)
    assert assert_finished_in_the_product(epilogue, 251, 130, 333) == 1
    assert assert_finished_in_the_product(epilogue, 20, 1700, 70) > 1  # its depth is split
    assert_finished_in_the_product(epilogue, 101, 130, 333, flow.bfloat16)


class Layers(nn.Module):
    def __init__(self, depth=400):
        super().__init__()
        self.up, self.down = nn.Linear(depth, 128), nn.Linear(128, 128, bias=False)

    def forward(self, x):
        return (self.down(y := F.gelu(self.up(x))) + y).relu()


@pytest.mark.parametrize(("rows", "depth"), [(50, 400), (9, 1700)])
def test_frozen_weights_are_packed_once_and_follow_changes(rows, depth):
    model, x = Layers(depth).requires_grad_(False), flow.randn(rows, depth)
    graph, compiled = Inference(model), flow.compile(model)
    for _ in range(2):
        assert bits([graph(x), compiled(x)]) == bits([model(x)] * 2)
        model.up.weight.mul_(2)
        model.down.weight.numpy()[3] = 1
    assert ops_of(graph) == ["linear_packed+gelu", "linear_packed"]
    assert [node.op.name for node in program_of(graph).prologue] == ["pack_weight"] * 2


def test_only_weights_that_gain_and_have_room_are_packed(monkeypatch):
    for rows, room, count in (8, 1 << 20, 0), (2000, 1 << 20, 0), (50, 128 * 128 * 4, 1):
        monkeypatch.setattr(packing, "_MOST_BYTES", room)
        (graph := Inference(Layers()))._compile(flow.empty(rows, 400))
        assert steps_of(graph).count("linear_packed") == count


def test_a_tight_budget_packs_nothing_and_changes_no_bit():
    model, x = Layers().requires_grad_(False), flow.randn(50, 400)
    (graph := Inference(model)).config.set_memory_budget(least_budget(Inference(model), x))
    assert bits([graph(x)]) == bits([model(x)])
    assert steps_of(graph) == ["linear_fused", "gelu", "linear_fused"]
    model.to("cpu+remat")
    assert bits([flow.compile(model)(x.to("cpu+remat"))]) == bits([model(x.to("cpu+remat"))])


def test_panels_that_were_cut_for_another_processor_still_serve(monkeypatch):
    monkeypatch.setattr(packing, "packing_for", lambda *sizes: (4, (0, 7)))
    model, x = Layers(), flow.randn(50, 400)
    assert bits([(graph := Inference(model))(x)]) == bits([model(x)])
    assert steps_of(graph).count("linear_packed") == 2


@pytest.mark.slow
def test_an_image_that_is_read_channels_last_is_not_transposed():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm, self.linear = nn.Conv2d(8, 8, 3, padding=1), nn.LayerNorm(8), nn.Linear(8, 8)
            self.scale = nn.Parameter(flow.randn(8, 1, 1))

        def forward(self, x):
            return x + self.linear(self.norm(self.convolution(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2) * self.scale

    def gradients(run):
        return flow.autograd.grad(run(x).square().sum(), list(model.parameters()))

    model, x = nn.Sequential(Block(), Block(), nn.Conv2d(8, 8, 1)), flow.randn(2, 8, 6, 5)
    compiled, expected = flow.compile(model, fullgraph=True), gradients(model)
    with flow.profiler.profile() as profile:
        results = gradients(compiled)
    assert not [event for event in profile.events() if "contiguous" in event.name]
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs, 1e-4, 1e-3)


def test_under_compile_an_epilogue_that_does_not_fit_the_budget_runs_by_itself():
    def function(x, weight, gate, shift):
        return (y := F.linear(x, weight) * gate), y + shift

    given = [flow.randn(shape) for shape in ((1024, 16), (256, 16), (1024, 256), (1024, 256))]
    remat.set_budget(7 << 19)  # for three and a half results
    with flow.profiler.profile() as profile:
        results = flow.compile(function, fullgraph=True)(*(x.to("cpu+remat") for x in given))
    assert {"linear", "mul", "add"} <= {event.name for event in profile.events()}
    assert bits(x.to("cpu") for x in results) == bits(function(*given))
