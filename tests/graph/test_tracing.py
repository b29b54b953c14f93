"""A Graph gives the eager answer or an error, and never a frozen value."""

import collections
import copy
import dataclasses
import queue
import threading
import types

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn.graph import GraphModule, TraceError
from minitensor.utils.data import DataLoader, TensorDataset
from tests import nets
from tests.graph.support import Inference, Training, count_traces, mlp, ops_of, rows, sgd, weights
from tests.support import assert_same, bits, memory_of, run_python

trace = nn.Graph.trace


def test_inputs_and_outputs_may_be_nested(plain):
    Pair = collections.namedtuple("Pair", "low high")
    Box = dataclasses.make_dataclass("Box", ["value"])

    def function(pair, *, extra):
        return {
            "sum": [pair.low + extra["box"].value, "text"],
            "same": pair.high,
            "top": pair.low.topk(1),
            "none": None,
        }

    graph = trace(function)
    for start in (0.0, 10.0):
        x = flow.arange(start, start + 4).to(plain)
        result = graph(Pair(x[::2], x[1:]), extra={"box": Box(x[0])})
        assert (result["sum"][0].tolist(), result["sum"][1], result["none"]) == (
            [2 * start, 2 * start + 2],
            "text",
            None,
        )
        assert (result["same"].tolist(), result["top"].values.item()) == (x[1:].tolist(), start + 2)


def test_kept_outputs_stay_and_may_be_fed_back(plain):
    model, (x, _) = mlp(plain), rows(4, plain)
    graph, ours, theirs = Inference(model), [x], [x]
    for _ in range(5):
        ours.append(graph(ours[-1]))
        theirs.append(model(theirs[-1]))
    assert bits(ours) == bits(theirs) and not ours[-1].requires_grad


def test_writes_to_inputs_captured_tensors_views_and_constants(plain):
    def run(wrap):
        total = flow.zeros(2, 3, device=plain)

        def function(x):
            x[0] += 1
            total.t()[1:].add_(x.t()[1:])
            fresh = flow.tensor([1.0, 2.0, 3.0], device=plain).mul_(2)
            y = x * fresh
            y[:, 1:] += y[:, :-1]
            return y, total[1]

        call, x, results = wrap(function), flow.arange(12.0).view(2, 6).to(plain), []
        for _ in range(3):
            results += bits(call(x[:, ::2]))
            total.mul_(3)
        return results, bits([x, total])

    assert run(trace) == run(lambda function: function)


def test_a_write_by_a_graph_is_seen_by_eager_autograd():
    w = flow.ones(3)
    graph = trace(lambda: w.add_(1))
    graph()
    y = (flow.ones(3, requires_grad=True) * w).sum()
    graph()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()


def test_an_input_that_aliases_what_is_written_is_refused():
    x, graph = flow.ones(3), trace(lambda a, b: a.add_(1) + b)
    with pytest.raises(RuntimeError, match="shares memory"):
        graph(x, x)
    assert x.tolist() == [1, 1, 1]


def test_each_call_draws_as_eager_mode_would(plain):
    def run(wrap):
        flow.manual_seed(0)
        generator = flow.Generator().manual_seed(1)
        call = wrap(lambda x: nn.functional.dropout(x) + flow.rand(50, generator=generator, device=plain))
        return bits([*(call(flow.ones(50, device=plain)) for _ in range(3)), flow.rand(2)])

    assert run(trace) == run(lambda function: function)


def test_tensors_may_cross_devices(cuda):
    def function(x, scale):
        return (x.t().to(cuda) * scale)[[1, 0]].relu().cpu() + 1

    arguments, graph = (flow.randn(3, 2), flow.tensor(2.0)), trace(function)
    assert bits([graph(*arguments), graph(*arguments)]) == bits([function(*arguments)] * 2)


def test_gradients_by_autograd_grad_and_through_a_function():
    class Double(flow.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    graph = trace(lambda x: flow.autograd.grad((Double.apply(x) * x).sum(), x)[0])
    assert_same(graph(flow.arange(3.0, requires_grad=True)), [0, 4, 8])


FLAG, LOADER = flow.tensor(1.0), DataLoader(TensorDataset(flow.ones(2)))
OPEN = iter(LOADER)
WEIGHT = nn.Parameter(flow.ones(2))
WEIGHT.grad = flow.ones(2)
OPTIMIZER = flow.optim.SGD([WEIGHT])
SCHEDULE = flow.optim.lr_scheduler.StepLR(OPTIMIZER, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: x if x[0] > 0 else -x,
        lambda x: x if FLAG else -x,
        lambda x: x.tolist(),
        lambda x: FLAG.numpy(),
        lambda x: flow.zeros(x.long().sum()),
        lambda x: x[: x.long()[0]],
        lambda x: f"{x[0]:.2f}",
        lambda x: copy.deepcopy(FLAG),
        lambda x: next(iter(LOADER)),
        lambda x: next(OPEN),
        lambda x: flow.manual_seed(0),
        lambda x: setattr(FLAG, "data", x),
        lambda x: x + WEIGHT.grad,
        lambda x: OPTIMIZER.step(),
        lambda x: SCHEDULE.step(),
        lambda x: flow.amp.GradScaler().scale(x),
        lambda x: flow.amp.StaticGradScaler(2.0).unscale_(OPTIMIZER),
        lambda x: x.pin_memory(),
        lambda x: x.offload(),
        lambda x: x.requires_grad_().sum().backward(),
    ],
)
def test_what_cannot_be_repeated_is_an_error_that_names_the_line(function):
    with pytest.raises(TraceError, match=rf'test_tracing.py", line {function.__code__.co_firstlineno}, .*lambda x'):
        trace(function)(flow.ones(2))


def test_printing_shows_no_values_and_an_escaped_tensor_says_what_it_is(capsys):
    out_of_sight = queue.SimpleQueue()
    trace(lambda x: (print(x), out_of_sight.put(x + 1)))(flow.ones(2))
    kept = [out_of_sight.get()]
    assert capsys.readouterr().out == "tensor(<traced float32[2]>)\n"
    with pytest.raises(RuntimeError, match="made while a Graph was traced"):
        kept[0] * 2
    with pytest.raises(TraceError, match="left over from another trace"):
        trace(lambda: kept[0] * 2)()


@pytest.mark.parametrize(
    "store",
    [
        lambda m, y: setattr(m, "state", y),
        lambda m, y: setattr(m, "new", [y]),
        lambda m, y: m.cache.update(last=y),
    ],
)
def test_storing_a_result_in_a_module_is_refused_and_undone(store):
    module = nn.Module()
    module.register_buffer("state", flow.zeros(2))
    module.cache, module.forward = {}, lambda x: store(module, module.state + x)
    with pytest.raises(TraceError, match="to a tensor that it computed"):
        Inference(module)(flow.ones(2))
    assert module.state.tolist() == [0, 0] and not hasattr(module, "new") and not module.cache


def test_a_python_argument_that_changes_gives_the_eager_answer(monkeypatch):
    traced, graph = count_traces(monkeypatch), trace(lambda x, factor: x * factor)
    x = flow.ones(1, dtype=flow.int64)
    factors = [2, 3, 2, 2.0, 0.0, -0.0, True]
    assert bits(graph(x, factor) for factor in factors) == bits(x * factor for factor in factors)
    assert len(traced) == 6
    with pytest.raises(TypeError, match="argument of type ndarray"):
        graph(x, np.ones(1))
    with pytest.warns(UserWarning, match="traced again at each"):
        [graph(x, factor) for factor in range(100, 112)]


CHANGES = [
    lambda model: model.train(),
    lambda model: setattr(model[0].bn, "eps", 0.5),
    lambda model: setattr(model[0].conv, "weight", nn.Parameter(flow.ones(8, 8, 3, 3))),
    lambda model: setattr(model[0].conv.weight, "data", flow.ones(8, 8, 3, 3)),
    lambda model: model.append(nn.Tanh()),
    lambda model: model[0].register_forward_hook(lambda module, args, output: output * 2),
    lambda model: setattr(model[0].bn, "forward", flow.tanh),
    lambda model: model.offload().load(),
    lambda model: flow.set_num_threads(flow.get_num_threads()),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_modules_gives_the_eager_answer(change):
    model, (x, _) = nets.residual_net(1, dropout=0).eval(), nets.batch("cpu")
    graph = Inference(model)
    graph.config.enable_fusion(False)
    graph(x)
    change(model)
    assert bits([graph(x)]) == bits([model(x)])


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.factors.__setitem__(0, 5),
        lambda m: m.factors.append(5),
        lambda m: m.options.update(shift=5),
        lambda m: setattr(m.options["nested"], "power", 5),
    ],
)
def test_a_change_within_an_attribute_gives_the_eager_answer(change):
    m, x = nn.Module(), flow.ones(1)
    m.factors, m.options = [2], {"nested": types.SimpleNamespace(power=1)}
    m.forward = lambda x: (x * sum(m.factors) + m.options.get("shift", 0)) ** m.options["nested"].power
    (graph := Inference(m))(x)
    change(m)
    assert graph(x).item() == m(x).item() != 2


class Stateful(nn.Module):
    """It takes its offset from the first batch, and warms up over three calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", flow.zeros(1))
        self.calls = 0

    def forward(self, x):
        if not self.calls:
            self.offset.copy_(x)
        self.calls, self.shape, self.scratch = min(self.calls + 1, 3), tuple(x.shape), []
        return (x - self.offset) * self.calls


def test_what_build_does_to_attributes_happens_at_each_call(monkeypatch):
    traced, graph, model = count_traces(monkeypatch), Inference(Stateful()), Stateful()
    inputs = list(flow.arange(1.0, 8.0).view(-1, 1))
    graph._compile(inputs[0])
    assert graph.model.calls == 0
    assert bits(map(graph, inputs)) == bits(map(model, inputs))
    assert (len(traced), graph.model.calls) == (4, 3)


def test_a_build_that_sets_the_mode_does_so_at_each_call_with_one_trace(monkeypatch):
    traced, model = count_traces(monkeypatch), mlp()
    graph = trace(lambda x: graph.model.eval()(x))
    graph.model = model
    for _ in range(2):
        model.train()
        graph(rows(2)[0])
        assert not model[0].training
    assert len(traced) == 1


def test_switching_between_train_and_eval_keeps_both_plans(monkeypatch):
    traced, model, (x, _) = count_traces(monkeypatch), nets.residual_net(1), nets.batch("cpu")
    graph = Inference(model)
    for training in (True, False, True, False):
        model.train(training)
        graph(x)
    assert (len(traced), model[0].bn.num_batches_tracked.item()) == (2, 2)


def test_the_callers_autocast_applies():
    graph, (x, _) = Inference(mlp()), rows(2)
    with flow.autocast("cpu"):
        assert graph(x).dtype is flow.bfloat16
    assert graph(x).dtype is flow.float32


def test_another_shape_needs_the_decorator():
    graph = Inference(mlp())
    graph(rows(2)[0])
    with pytest.raises(RuntimeError, match=r"float32\[2, 8\] on cpu.*float32\[3, 8\].*with_dynamic_input_shape"):
        graph(rows(3)[0])


def test_more_threads_and_an_offloaded_weight(threads):
    model, (x, _) = nets.residual_net(1).eval(), nets.batch("cpu", side=32)
    graph = Inference(model)
    expected = bits([graph(x)])
    threads(5)
    model.offload()
    with pytest.raises(RuntimeError, match="offloaded"):
        graph(x)
    model.load()
    assert bits([graph(x)]) == expected


def test_a_bad_label_is_its_ops_error_and_updates_nothing():
    model, (x, y) = mlp(), rows(4)
    graph = Training(model)
    graph(x, y)
    before = weights(model)
    with pytest.raises(IndexError, match="target 8 is out of bounds"):
        graph(x, flow.full([4], 8))
    assert weights(model) == before


def test_a_steady_step_allocates_only_its_outputs_and_the_arena_goes_with_the_graph(plain, without_gc):
    model, memory, batch = nets.residual_net(2).to(plain), memory_of(plain), nets.batch(plain)
    before = memory.memory_allocated()
    graph = Training(model)
    graph(*batch)
    count = memory.memory_stats()["allocation.all.allocated"]
    graph(*batch)
    assert memory.memory_stats()["allocation.all.allocated"] == count + 1
    del graph
    assert memory.memory_allocated() == before


def test_on_a_gpu_a_step_is_one_cuda_graph_and_waits_for_nothing(emulate, monkeypatch):
    gpu = emulate(pooling=True).gpu(0)
    graph, batch = Training(mlp("cuda"), scaler=flow.amp.GradScaler()), rows(4, "cuda")
    graph(*batch)
    for name in ("capture", "synchronize_stream"):
        monkeypatch.setattr(gpu, name, None)
    before = gpu.graph_launches
    graph(*batch), graph(*batch)
    assert gpu.graph_launches == before + 2


def test_threads_may_share_a_graph():
    graph, results = trace(lambda x: (x + 1).sum(0).exp()), {}
    threads = [
        threading.Thread(
            target=lambda n=n: results.update({n: {graph(flow.full([1, 99999], n / 4))[-1].item() for _ in range(30)}})
        )
        for n in range(3)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == {n: {flow.tensor(n / 4 + 1).exp().item()} for n in range(3)}


def test_a_child_that_is_forked_while_another_thread_is_in_a_call_can_call():
    script = """if True:
        import os, signal, threading, minitensor as flow
        graph, held, forked = flow.nn.Graph.trace(lambda x: x + 1), threading.Event(), threading.Event()
        graph(flow.ones(1))
        def as_a_call_does():
            with graph._members.shared.lock:
                held.set(), forked.wait()
        threading.Thread(target=as_a_call_does).start(), held.wait()
        if not (child := os.fork()):
            signal.alarm(30), os._exit(int(graph(flow.ones(1)).item()))
        forked.set()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"""
    assert run_python(script).strip() == "2"


def test_a_graph_within_a_graph_is_traced_with_it():
    inner = trace(lambda x: x + 1)
    outer = trace(lambda x: inner(x) * 2)
    assert (outer(flow.ones(1)).item(), ops_of(outer), inner.is_compiled) == (4, ["add+mul"], False)


def test_repr_and_debug(capsys):
    graph = Training(mlp())
    graph.debug(1)
    graph._compile(*rows(4))
    assert "fuse_pointwise: " in (printed := capsys.readouterr().out) and "linear_fused(input0, v" in printed
    assert repr(graph).startswith(f"(GRAPH:{graph.name}:Training): (\n  (CONFIG:training=True")
    assert "%1: float32[4, 8] = linear_fused(input0, model.0.weight, model.0.bias, None)  # model.0" in repr(graph)
    assert graph.is_compiled and graph.training and graph.name.startswith("Training_")


def test_misuse():
    model = mlp()
    graph = Inference(model)
    assert model.to(nn.Module) is model and model[0].weight.to(flow.Tensor) is model[0].weight
    for name, value in {"weight": flow.ones(1), "optimizer": sgd(model)}.items():
        with pytest.raises(AttributeError, match=name):
            setattr(graph, name, value)
    with pytest.raises(AttributeError, match=r"before Graph\.__init__"):
        object.__new__(Inference).model = model
    with pytest.raises(NotImplementedError, match="does not define build"):
        nn.Graph()(flow.ones(1))
    with pytest.raises(ValueError, match="scheduler of that optimizer"):
        graph.add_optimizer(sgd(model), lr_sch=flow.optim.lr_scheduler.StepLR(sgd(model), 1))
    graph.add_optimizer(sgd(model))
    with pytest.raises(TraceError, match="must call backward"):
        graph(rows(2)[0])


@pytest.mark.parametrize(
    ("ask", "feature"),
    [
        (lambda: flow.ones(1).to_global(), "global tensors"),
        (lambda: nn.ReLU().to_global(), "global tensors"),
        (lambda: flow.placement, "global tensors"),
        (lambda: flow.sbp, "SBP"),
        (lambda: flow._C, "flow._C"),
        (lambda: flow.optim.LAMB, "LAMB"),
        (lambda: flow.optim.FTRL, "FTRL"),
        (lambda: nn.OFRecordReader, "OFRecord"),
        (lambda: nn.Graph().config.enable_zero(True), "ZeRO"),
        (lambda: nn.Graph().config.enable_auto_parallel(True), "auto-parallel"),
        (lambda: nn.ReLU().to(GraphModule).set_stage(0), "auto-parallel"),
        (lambda: nn.Graph().add_optimizer(sgd(mlp()), is_sparse=True), "sparse updates"),
    ],
)
def test_what_is_out_of_scope_says_so_by_name(ask, feature):
    with pytest.raises((AttributeError, NotImplementedError), match=f"'{feature}' is out of minitensor's scope"):
        ask()


def test_a_gradient_that_build_assigns_does_not_outlive_the_call():
    weight = nn.Parameter(flow.ones(2))
    assert trace(lambda x: (setattr(weight, "grad", x * 2), weight.grad)[1])(flow.ones(2)).tolist() == [2, 2]
    assert weight.grad is None


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_graph_cannot_be_copied(duplicate):
    with pytest.raises(TypeError, match="load its state_dict"):
        duplicate(Inference(mlp()))


def test_a_write_to_memory_that_is_shared_through_an_array_is_refused():
    array = np.zeros(4, np.float32)
    written, same, apart = map(flow.from_numpy, (array[:2], array[1:3], array[2:]))
    for call in (lambda: trace(lambda x: written.add_(1) + x)(same), trace(lambda: written.add_(1) + same)):
        with pytest.raises(RuntimeError, match="share memory through an array"):
            call()
    assert trace(lambda x: written.add_(1) + x)(apart).tolist() == [1, 1]


def test_a_write_to_what_might_be_a_copy_of_an_input_reaches_it_only_if_it_is_none():
    graph, dense, strided = trace(lambda x: x.contiguous().add_(1)), flow.zeros(3, 2), flow.zeros(2, 3).t()
    assert [x.sum().item() for x in (graph(dense), dense, graph(strided), strided)] == [6, 6, 6, 0]


def test_a_plan_that_finds_no_memory_leaves_the_others_working():
    graph = trace(lambda x, size: x.expand(size, size).clone()[0, 0])
    assert graph(flow.ones(1), 2).item() == 1
    with pytest.raises(flow.OutOfMemoryError):
        graph(flow.ones(1), 2**24)
    assert graph(flow.ones(1), 2).item() == 1
