import io
import json
from pathlib import Path

import pytest

import minitensor as flow
from minitensor import nn, optim
from minitensor.amp import GradScaler
from minitensor.graph import runtime_state
from minitensor.graph.passes import batch_norm_folding
from minitensor_kernels.cpu import tile
from tests import nets
from tests.graph.support import Inference, Training, count_traces, eager, mlp, rows, sgd, weights
from tests.support import ROOT, assert_close, bits, memory_of, run_python

FIXTURE = Path(__file__).parent / "runtime-state-1.safetensors"


def through_a_file(value):
    flow.save(value, stream := io.BytesIO())
    return flow.load(io.BytesIO(stream.getvalue()))


def mixed(device="cpu", kind=Training):
    model = mlp(device)
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 30)
    graph = kind(model, optimizer, schedule, GradScaler(2.0**21, growth_interval=4))
    graph.config.enable_amp(True)
    return graph


def go(graph, steps, device="cpu"):
    """Take these steps, and give all that must be equal afterwards."""
    for step in steps:
        graph(*rows(4, device, step))
    state = graph.state_dict()
    tensors = [x for x in state.values() if isinstance(x, flow.Tensor)]
    return weights(graph.model), bits(tensors), state["System-Train-Schedule-0"]


def test_the_keys_are_oneflows_and_exist_before_the_first_call():
    graph = mixed()
    state, scale = graph.state_dict(), f"System-Train-DynamicLossScale-{graph.name}"
    assert list(state["model"]) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert {
        key: (x.dtype, x.tolist()) for key, x in state.items() if key.startswith("System") and "Schedule" not in key
    } == {
        "System-Train-TrainStep": (flow.int64, [0]),
        f"{scale}-LossScale": (flow.float32, [2**21]),
        f"{scale}-GoodStepCounter": (flow.int64, [0]),
    }
    assert {"model.0.weight-m", "model.2.bias-v"} < state.keys()
    assert "model.0.weight-momentum" in Training(mlp()).state_dict()
    go(graph, range(8))
    assert graph.state_dict().keys() == state.keys() and 0 < state["System-Train-TrainStep"].item() < 8


def test_20_steps_equal_11_and_9_in_a_new_process(tmp_path):
    graph = mixed()
    go(graph, range(11))
    flow.save(graph.state_dict(), tmp_path / "state")
    code = """
        import sys, minitensor as flow
        from tests.graph.test_state import Training, go, mixed
        graph = mixed(kind=type("Renamed", (Training,), {}))
        graph.load_state_dict(flow.load(sys.argv[1]))
        print(go(graph, range(11, 20)))
    """
    assert run_python(code, tmp_path / "state", cwd=ROOT) == f"{go(mixed(), range(20))}\n"


@pytest.mark.parametrize("steps_before", [0, 2])
def test_loading_before_or_after_the_first_call(steps_before, plain, monkeypatch):
    first, second = mixed(plain), mixed(plain)
    go(first, range(7), plain), go(second, range(steps_before), plain)
    traced = count_traces(monkeypatch)
    assert not any(second.load_state_dict(through_a_file(first.state_dict())))
    assert go(second, range(7, 10), plain) == go(first, range(7, 10), plain)
    assert len(traced) == (steps_before == 0)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda state: state.pop("System-Train-TrainStep"), 'Missing key.*"System-Train-TrainStep"'),
        (lambda state: state.update(other=flow.ones(1)), 'Unexpected key.*"other"'),
        (lambda state: state.update({"model.0.bias-m": flow.ones(3)}), 'size mismatch for "model.0.bias-m"'),
        (lambda state: state["model"].pop("2.bias"), '(?s)"model".*Missing key.*"2.bias"'),
        (lambda state: state["System-Train-Schedule-0"].update(groups=[]), "not the state of this schedule"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, complaint):
    source, graph = mixed(), mixed()
    go(source, range(8))
    damage(state := through_a_file(source.state_dict()))
    with pytest.raises(RuntimeError, match=complaint):
        graph.load_state_dict(state)
    assert go(graph, []) == go(mixed(), [])


def test_a_rate_that_no_schedule_of_the_graph_set_is_kept():
    (first, ours), (second, theirs) = [(Training(model, x := sgd(model)), x) for model in (mlp(), mlp())]
    ours.param_groups[0]["lr"] = 0.125
    second.load_state_dict(through_a_file(first.state_dict()))
    assert theirs.param_groups[0]["lr"] == 0.125


def test_without_strict_odd_keys_are_returned():
    missing, unexpected = Training(mlp()).load_state_dict({"model": {"0.bias": flow.ones(8)}, "odd": 1}, strict=False)
    assert {"System-Train-TrainStep", "model.0.weight"} < set(missing) and unexpected == ["odd"]


def counting():
    total = flow.zeros(2)
    graph = nn.Graph.trace(lambda x: total.add_(x) * flow.tensor([1.0, 10.0]))
    graph.enable_save_runtime_state_dict()
    return graph


def test_captured_tensors_are_state_and_may_be_loaded_before_they_are_known():
    first, second, x = counting(), counting(), flow.ones(2)
    first(x), first(x)
    assert {key: value.tolist() for key, value in first.state_dict().items()} == {"FreeEagerTensor-0": [2, 2]}
    second.load_state_dict(first.state_dict())
    assert list(second.state_dict()) == ["FreeEagerTensor-0"] and second(x).tolist() == [3, 30]
    bare = nn.Graph()
    bare.load_runtime_state_dict(through_a_file(first.runtime_state_dict()))
    assert [bare(x).tolist() for _ in range(2)] == [[3, 30], [4, 40]]
    (third := counting()).load_state_dict({"FreeEagerTensor-1": x})
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"FreeEagerTensor-1"'):
        third(x)


class Dynamic(Inference):
    @nn.Graph.with_dynamic_input_shape(size=3)
    def __init__(self, model):
        super().__init__(model)


def test_the_cache_drops_the_least_recently_used_but_never_the_base(monkeypatch):
    traced, graph = count_traces(monkeypatch), Dynamic(mlp())
    for count in (8, 4, 2, 4, 1, 8, 4, 2):
        graph(rows(count)[0])
    assert [shape[0] for shape in traced] == [8, 4, 2, 1, 2]


@pytest.mark.parametrize("with_eager", [False, True])
def test_a_new_process_traces_only_the_shape_that_was_never_seen(with_eager, tmp_path):
    graph = Dynamic(model := mlp())
    for count in (8, 4, 2, 1, 4):
        assert bits([graph(rows(count)[0])]) == bits([model(rows(count)[0])])
    flow.save(state := graph.runtime_state_dict(with_eager=with_eager), tmp_path / "state")
    assert len(state["modules"]) == 4 * with_eager
    code = """
        import sys, minitensor as flow
        from tests.graph.test_state import Dynamic, mlp, rows
        class Telling(Dynamic):
            def build(self, x):
                print(len(x))
                return self.model(x)
        graph = Telling(model := mlp())
        graph.load_runtime_state_dict(flow.load(sys.argv[1]))
        assert all(flow.equal(graph(x), model(x)) for x in (rows(count)[0] for count in (8, 4, 1, 3)))
    """
    assert run_python(code, tmp_path / "state", cwd=ROOT) == "3\n"


def test_plans_and_sharing_graphs_have_one_arena_and_one_set_of_folded_weights(plain, without_gc):
    model, memory = nets.residual_net(2).to(plain).eval(), memory_of(plain)
    large, small = (nets.batch(plain, size)[0] for size in (4, 2))
    base, other = Dynamic(model), Inference(model)
    base.enable_shared()
    base(large)
    other.share_from(base)
    before = memory.memory_allocated()
    assert bits([base(small)]) == bits([other(small)])
    assert memory.memory_allocated() == before


def test_a_sharing_graph_trains_with_the_bases_optimizer():
    base, other = Training(model := mlp()), Training(model)
    base(*rows(8))
    other.share_from(base)
    other(*rows(4)), base(*rows(8))
    step = eager(theirs := mlp())
    [step(*rows(count)) for count in (8, 4, 8)]
    assert weights(model) == weights(theirs) and other.state_dict()["System-Train-TrainStep"].item() == 3


def test_a_training_graph_goes_on_from_its_runtime_state_without_tracing(plain, monkeypatch):
    first, second = mixed(plain), mixed(plain)
    go(first, range(7), plain)
    traced = count_traces(monkeypatch)
    second.model.load_state_dict(first.model.state_dict())
    second.load_runtime_state_dict(through_a_file(first.runtime_state_dict(with_eager=True)))
    assert (go(second, range(7, 10), plain), second.name) == (go(first, range(7, 10), plain), first.name)
    assert not traced


def folded_net():
    model = nets.residual_net(2).eval()
    model[0].bn.running_mean.fill_(0.5)
    return model, nets.batch("cpu")[0]


def test_loaded_plans_fold_the_weights_that_the_module_has_now():
    model, x = folded_net()
    (graph := Inference(model))(x)
    state, other = through_a_file(graph.runtime_state_dict()), nets.residual_net(2).eval()
    assert sum(name.startswith("Folded") for name in state["states"]) == 4
    (loaded := Inference(other)).load_runtime_state_dict(state)
    assert_close(loaded(x), other(x), 1e-4)


@pytest.mark.parametrize("width", [4, tile.panel_width("float32")], ids=["narrower panels", "shorter blocks"])
def test_filters_that_were_packed_for_another_processor(width, monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64)).eval(), flow.randn(2, 32, 6, 6)
    with monkeypatch.context() as patch:
        patch.setattr(batch_norm_folding, "panels_shape", lambda *_: (2, 64 // width, 3, 3, 16, width))
        (graph := Inference(model))(x)
    (bare := nn.Graph()).load_runtime_state_dict(through_a_file(graph.runtime_state_dict()))
    assert_close(bare(x), model(x), 1e-4)


def test_a_bare_graph_runs_the_kept_file_of_format_1():
    state = flow.load(FIXTURE)
    (graph := nn.Graph()).load_runtime_state_dict(state["runtime"])
    assert_close(graph(state["input"]), state["output"], 1e-4)


def resealed(change):
    def damage(state):
        change(description := json.loads(state["exe_plan"].numpy().tobytes()))
        state.update(runtime_state._sealed(description))

    return damage


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda state: state.clear(), "not a dict from runtime_state_dict"),
        (lambda state: state.update(format=2), "has format 2"),
        (lambda state: state["exe_plan"][100].add_(1), "does not match its checksum"),
        (lambda state: state.pop("states"), "lacks 'states'"),
        (lambda state: state["modules"]["model.0.conv.weight"].add_(1), "model.0.conv.weight has other values"),
        (resealed(lambda x: x["plans"][0]["program"]["nodes"].reverse()), "has not been made"),
        (resealed(lambda x: x["plans"][0]["program"]["values"][-1].__setitem__(0, 4)), "another size"),
        (resealed(lambda x: x["calls"][0].__setitem__(0, "unheard_of")), "an op, 'unheard_of'"),
        (resealed(lambda x: x["modules"].update(model=0)), "another module as 'model'"),
        (resealed(lambda x: x["settings"].__setitem__(2, False)), "another config"),
    ],
)
def test_a_wrong_or_damaged_runtime_state_is_an_error(damage, complaint):
    model, x = folded_net()
    (graph := Inference(model))(x)
    damage(state := through_a_file(graph.runtime_state_dict(with_eager=True)))
    with pytest.raises(RuntimeError, match=f"cannot be used: .*{complaint}"):
        (other := Inference(model)).load_runtime_state_dict(state)
    assert not other.is_compiled


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda graph: setattr(graph.model, "temperature", 2.0), "another module"),
        (lambda graph: graph.model[0].requires_grad_(False), "another module"),
        (lambda graph: graph.model.register_forward_hook(lambda *_: None), "another module"),
        (lambda graph: setattr(graph, "smoothing", 0.2), "made with smoothing = 0.1"),
    ],
)
def test_a_runtime_state_is_refused_where_a_trace_might_differ(change, complaint):
    saver, loader = (Training(model, optim.SGD(model.parameters())) for model in (mlp(), mlp()))
    saver.smoothing = loader.smoothing = 0.1
    saver(*rows(4))
    change(loader)
    with pytest.raises(RuntimeError, match=complaint):
        loader.load_runtime_state_dict(saver.runtime_state_dict())


def test_a_runtime_state_that_lacks_a_folded_weight_is_an_error():
    (graph := Inference(nn.Linear(8, 8))).config.enable_amp()
    graph(rows(2)[0])
    (state := graph.runtime_state_dict())["states"].popitem()
    with pytest.raises(RuntimeError, match="lacks a folded weight"):
        nn.Graph().load_runtime_state_dict(state)


def test_a_bare_graph_keeps_every_plan_that_it_loads():
    class Many(Inference):
        __init__ = nn.Graph.with_dynamic_input_shape(size=11)(Inference.__init__)

    graph, bare, inputs = Many(nn.ReLU()), nn.Graph(), [flow.ones(size) for size in range(1, 12)]
    outputs = bits(map(graph, inputs))
    bare.load_runtime_state_dict(graph.runtime_state_dict())
    assert bits(map(bare, inputs)) == outputs


def test_a_runtime_state_needs_its_modules_and_optimizers():
    (graph := Training(mlp()))(*rows(4))
    state = graph.runtime_state_dict()
    with pytest.raises(RuntimeError, match="other optimizers"):
        Training(model := mlp(), optim.SGD(model.parameters(), momentum=0.9, nesterov=True)).load_runtime_state_dict(
            state
        )
    with pytest.raises(RuntimeError, match=r"model.0.weight.* was float32.* here it is float64"):
        Training(model := mlp().double(), sgd(model)).load_runtime_state_dict(state)
    (inference := Inference(mlp()))(rows(4)[0])
    with pytest.raises(RuntimeError, match=r"needs model.0.weight.*with_eager=True"):
        nn.Graph().load_runtime_state_dict(inference.runtime_state_dict())
    with pytest.raises(RuntimeError, match="enable_save_runtime_state_dict"):
        nn.Graph().runtime_state_dict()


def test_a_runtime_state_moves_to_another_gpu(emulate):
    emulate(devices=2)
    graph, x = Inference(mlp("cuda:0")), rows(4)[0]
    expected = graph(x.cuda())
    (other := nn.Graph()).load_runtime_state_dict(
        nn.Graph.runtime_state_dict_to(graph.runtime_state_dict(with_eager=True), "cuda:1")
    )
    result = other(x.cuda(1))
    assert (str(result.device), bits([result])) == ("cuda:1", bits([expected]))
