"""A Graph never replays stale Python: it traces again, repeats a change, or names the line that it cannot repeat."""

import argparse
import collections
import contextvars
import cProfile
import dataclasses
import functools
import gc
import itertools
import logging
import os
import random
import sys
import threading
import types

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn.graph import TraceError
from tests.graph.support import Inference, Training, count_traces, mlp, rows
from tests.support import bits, memory_of

trace = nn.Graph.trace
SCALE = 2.0


def make_world():
    """Fresh state of many kinds, in the globals of a script."""
    source = """if True:
        import array, configparser, io, logging, operator, os, weakref, tqdm
        SCALE, NAMES, OPTIONS, LONG = 2, {"a"}, {"scale": 2, "step": 0}, [0] * 999 + [2]
        ARRAY, QUEUE, BIG = np.full(1, 2, np.float32), collections.deque([2]), np.zeros(999)
        ORDERED, WRAPPED, VARIABLE = {"a": 2, "b": 3}, collections.UserDict(scale=2), ContextVar("scale", default=2)
        ARGS, LOCAL, TENSOR = argparse.Namespace(scale=2, step=0), threading.local(), flow.tensor([2.0])
        LOCAL.scale, SETTINGS = 2, types.ModuleType("settings")
        SETTINGS.scale = 2
        SCHEDULE = flow.optim.lr_scheduler.StepLR(flow.optim.SGD([nn.Parameter(flow.ones(1))], 2.0), 1, 2.5)

        class Config:
            scale, size = 2, 2
            def get(self): return self.scale
            twice = property(lambda self: self.scale * 2)
            def __getitem__(self, name): return getattr(self, name)
        DOTTED = type("Dotted", (dict,), {"__getattr__": dict.__getitem__})(size=2)
        class Other(Config):
            scale = 5
        @dataclasses.dataclass(slots=True)
        class Slotted:
            scale: int = 2
        class Layer(nn.Module):
            gain = 2
            def forward(self, x): return self.helper(x) * self.config.scale
            def helper(self, x): return x * self.gain
        class Scaling(flow.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * SCALE)

        CONFIG, SLOTTED, LAYER, LIBRARY = Config(), Slotted(), Layer(), nn.Sequential(nn.Softsign())
        LAYER.config, CONFIGS, PARTIAL = Config(), [Config()], functools.partial(lambda c, x: x * c.scale, CONFIG)
        INNER = nn.Graph.trace(LAYER)
        def helper(x, factor=2, *, options={"scale": 1}): return x * SCALE * factor * options["scale"]
        def config(): return CONFIG
        def closure(scale=2):
            def change(): nonlocal scale; scale = 5
            return flow.no_grad()(lambda x: sum(x * scale for _ in "ab")), change
        scaled, change_cell = closure()
        PARSER, EVENT, WEAK = configparser.ConfigParser(), threading.Event(), weakref.WeakKeyDictionary({CONFIG: 2})
        PARSER["model"], BAR, RELU = {"scale": "2"}, tqdm.tqdm(file=io.StringIO()), nn.ReLU()
        (memo := functools.cache(lambda: SCALE))()
        NUMBERS, LOGGER = array.array("d", [2]), logging.Logger("inner")
        LOGGER.parent, dispatched = logging.Logger("outer", logging.INFO), functools.singledispatch(lambda n: 2)
        def matching():
            match CONFIG:
                case Config(size=2): return 2
            return 5
        def importing(x):
            from tests.graph.test_guards import SCALE
            return x * SCALE
    """
    world = {"__name__": "script", "ContextVar": contextvars.ContextVar, "np": np, "flow": flow, "nn": nn}
    world |= {x.__name__: x for x in (argparse, collections, dataclasses, functools, threading, types)}
    exec(source, world)
    return world


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("x * SCALE", "SCALE = 5"),
        ("x.long() * SCALE", "SCALE = 2.0"),
        ("helper(x)", "SCALE = 5"),
        ("helper(x)", "helper = flow.neg"),
        ("helper(x)", "helper.__defaults__ = (5,)"),
        ("helper(x)", "helper.__kwdefaults__['options']['scale'] = 5"),
        ("helper(x)", "helper.__code__ = (lambda x, factor, *, options: -x).__code__"),
        ("x * abs(2)", "abs = lambda n: 5"),
        ("x * globals()['SCALE']", "SCALE = 5"),
        ("scaled(x)", "change_cell()"),
        ("Scaling.apply(x)", "SCALE = 5"),
        ("Scaling.apply(x)", "Scaling.forward = staticmethod(lambda ctx, x: -x)"),
        ("importing(x)", "patch.setattr('tests.graph.test_guards.SCALE', 5)"),
        ("x * SETTINGS.scale", "SETTINGS.scale = 5"),
        ("flow.tanh(x)", "patch.setattr(flow, 'tanh', flow.neg)"),
        ("x.tanh()", "patch.setattr(flow.Tensor, 'tanh', flow.Tensor.neg)"),
        ("x * TENSOR", "TENSOR = flow.tensor([5.0])"),
        ("x * len(NAMES)", "NAMES.add('b')"),
        ("x * ('a' in NAMES)", "NAMES ^= {'a', 'b'}"),
        ("x * OPTIONS['scale']", "OPTIONS['scale'] = 5"),
        ("x * OPTIONS.get('other', 2)", "OPTIONS['other'] = 5"),
        ("x * next(iter(ORDERED.values()))", "ORDERED['a'] = ORDERED.pop('a')"),
        ("x * LONG[-1]", "LONG[-1] = 5"),
        ("x * sum([LONG][len(NAMES) - 1].copy())", "LONG[-1] = 5"),
        ("x * DOTTED.size", "DOTTED['size'] = 5"),
        ("x * QUEUE[0]", "QUEUE[0] = 5"),
        ("x * NUMBERS[0]", "NUMBERS[0] = 5"),
        ("x * dispatched(1)", "dispatched.register(int, lambda n: 5)"),
        ("x * LOGGER.getEffectiveLevel()", "LOGGER.setLevel(5)"),
        ("x * LOGGER.getEffectiveLevel()", "LOGGER.parent.setLevel(5)"),
        ("x * WRAPPED['scale']", "WRAPPED['scale'] = 5"),
        ("x * flow.tensor(ARRAY)", "ARRAY[0] = 5"),
        ("x * BIG.sum()", "BIG[500] = 5"),
        ("x * VARIABLE.get()", "VARIABLE.set(5)"),
        ("x * LOCAL.scale", "LOCAL.scale = 5"),
        ("x * int(os.environ.get('A_SCALE', 2))", "patch.setenv('A_SCALE', '5')"),
        ("x * int(os.getenv('A_SCALE', 2))", "patch.setenv('A_SCALE', '5')"),
        ("x * PARSER.getint('model', 'scale')", "PARSER['model']['scale'] = '5'"),
        ("x * EVENT.is_set()", "EVENT.set()"),
        ("x * WEAK[CONFIG]", "WEAK[CONFIG] = 5"),
        ("x * memo()", "SCALE = 5; memo.cache_clear()"),
        ("x * eval('ARGS.scale')", "ARGS.scale = 5"),
        ("x * ('other' in ARGS)", "ARGS.other = 5"),
        ("x * operator.attrgetter('scale')(ARGS)", "ARGS.scale = 5"),
        ("x * int('{0.scale}'.format(ARGS))", "ARGS.scale = 5"),
        ("x * len(str(ARGS))", "ARGS.scale = 50"),
        ("x * matching()", "CONFIG.size = 5"),
        ("RELU(x)", "patch.setattr(nn.functional, 'relu', lambda x, inplace: -x)"),
        ("x * SCHEDULE.get_last_lr()[0]", "SCHEDULE.optimizer.step(), SCHEDULE.step()"),
        ("x * ARGS.scale", "ARGS.scale = 5"),
        ("x * getattr(ARGS, 'other', 2)", "ARGS.other = 5"),
        ("x * vars(ARGS)['scale']", "ARGS.scale = 5"),
        ("x * ARGS.__dict__['scale']", "ARGS.scale = 5"),
        ("x * CONFIG.scale", "CONFIG.scale = 5"),
        ("x * CONFIG.size", "Config.size = 5"),
        ("x * CONFIG.get()", "CONFIG.__class__ = Other"),
        ("x * CONFIG.get()", "CONFIG.__dict__ = {'scale': 5}"),
        ("x * CONFIG.twice", "Config.scale = 5"),
        ("x * CONFIG['scale']", "CONFIG.scale = 5"),
        ("x * CONFIG['scale']", "Config.scale = 5"),
        ("x * config().scale", "CONFIG.scale = 5"),
        ("x * sum(c.scale for c in CONFIGS)", "CONFIGS[0].scale = 5"),
        ("PARTIAL(x)", "CONFIG.scale = 5"),
        ("x * SLOTTED.scale", "SLOTTED.scale = 5"),
        ("x * dataclasses.astuple(SLOTTED)[0]", "SLOTTED.scale = 5"),
        ("LAYER(x)", "LAYER.config.scale = 5"),
        ("LAYER(x)", "Layer.gain = 5"),
        ("LAYER(x)", "Layer.helper = lambda self, x: -x"),
        ("LAYER(x)", "Layer.__call__ = lambda self, x: -x"),
        ("LAYER.helper(x)", "LAYER.gain = 5"),
        ("LIBRARY(x)", "LIBRARY[0].__class__ = nn.Sigmoid"),
        ("LIBRARY(x)", "patch.setattr(nn.Softsign, 'forward', lambda self, x: -x)"),
        ("INNER(x)", "INNER.function = flow.neg"),
    ],
)
def test_a_change_traces_again_and_only_a_change(expression, change, monkeypatch):
    traced, world, x = count_traces(monkeypatch), make_world(), flow.ones(1)
    function, world["patch"] = eval(f"lambda x: {expression}", world), monkeypatch
    graph = trace(function)
    before = bits([graph(x)])
    assert bits([graph(x)]) == before and len(traced) == 1
    exec(change, world)
    assert bits([graph(x)]) == bits([function(x)]) != before


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("x * SCALE", "SCALE = int('2')"),
        ("x.abs()", "abs = x = 5"),
        ("x * ARGS.scale", "ARGS.step = ARGS.more = 5"),
        ("x * getattr(ARGS, 'scale', None)", "ARGS.step = 5"),
        ("x * OPTIONS['scale']", "OPTIONS['step'] = 5"),
        ("x * len(BIG) * BIG.shape[0] * len(LONG)", "BIG[0] = LONG[0] = 5"),
        ("x * flow.from_numpy(ARRAY)", "ARRAY[0] = 5"),
        ("x * TENSOR", "TENSOR += 1"),
        ("(BAR.update(), x * 2)[1]", "BAR.update()"),
        ("LAYER(x)", "LAYER.config.step = Layer.count = 5"),
        ("x * np.random.default_rng(0).random()", "np.random.rand()"),
    ],
)
def test_what_the_trace_did_not_read_may_change_freely(expression, change, monkeypatch):
    traced, world, x = count_traces(monkeypatch), make_world(), flow.ones(1)
    graph = trace(function := eval(f"lambda x: {expression}", world))
    graph(x)
    exec(change, world)
    assert bits([graph(x)]) == bits([function(x)]) and len(traced) == 1


def test_a_trace_leaves_no_tensor_in_a_functions_cache():
    positions = functools.cache(lambda count: flow.arange(count))
    assert trace(lambda x: x + positions(2))(flow.ones(2)).tolist() == [1, 2]
    assert positions(2).tolist() == [0, 1]


def test_a_graphs_own_class_is_guarded():
    class Doubling(nn.Graph):
        factor = 2

        def build(self, x):
            return x * self.factor

    graph, x = Doubling(), flow.ones(1)
    results = [graph(x).item()]
    Doubling.factor = 3
    results.append(graph(x).item())
    graph.__class__ = type("Negating", (Doubling,), {"build": lambda self, x: -x})
    assert [*results, graph(x).item()] == [2, 3, -1]


def test_hooks_and_function_arguments_follow_their_closures():
    model, x, scale = nn.Identity(), flow.ones(1), 2
    model.register_forward_hook(lambda module, args, output: output * scale)
    graph, function = trace(lambda x, then: then(model(x))), lambda x: x + scale
    assert graph(x, function).item() == 4
    scale = 3
    assert graph(x, function).item() == 6


def test_a_loaded_plan_is_guarded_too(monkeypatch):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * SCALE

    saving, loading, x = Inference(Scaled()), Inference(Scaled()), flow.ones(1)
    saving(x)
    loading.load_runtime_state_dict(saving.runtime_state_dict())
    traced = count_traces(monkeypatch)
    assert loading(x).item() == 2 and not traced
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert loading(x).item() == 5
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    state = saving.runtime_state_dict()
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    loading.load_runtime_state_dict(state)
    assert loading(x).item() == 3
    (bare := nn.Graph()).model = Scaled()
    with pytest.raises(RuntimeError, match=r"another value of .*test_guards\.SCALE"):
        bare.load_runtime_state_dict(state)


def test_counters_and_logs_move_at_each_call_and_the_warning_names_them():
    calls, log = 0, collections.deque()

    def function(x):
        nonlocal calls
        calls += 1
        log.append(calls)
        return x * calls

    graph = trace(function)
    graph._compile(flow.ones(1))
    assert not calls and not log
    with pytest.warns(UserWarning, match=r"function\.(calls|log) keeps changing"):
        assert [graph(flow.ones(1)).item() for _ in range(13)] == list(log) == list(range(1, 14))


def test_a_guard_that_has_much_to_read_says_so():
    table = list(range(200_000))
    with pytest.warns(UserWarning, match=r"all of <lambda>\.table"):
        trace(lambda x: x * table[5])(flow.ones(1))


class Holder:
    def __init__(self):
        self.value, self.items, self.recent = flow.zeros(1), [0] * 300, collections.deque(maxlen=2)
        self.numpys, self.pythons, self.legacy = np.random.default_rng(), random.Random(), np.random.RandomState()
        self.count, self.cycle, self.listed = itertools.count(), itertools.cycle([1, 2, 3]), iter(range(9))
        self.generator = (n for n in itertools.count())


KEPT = None


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("np.random.beta(1, 1)", "drew"),
        ("np.random.default_rng().normal()", "drew"),
        ("random.random()", "drew"),
        ("random.choice([1, 2])", "drew"),
        ("random.Random().random()", "drew"),
        ("random.SystemRandom().random()", "drew"),
        ("holder.numpys.integers(2)", "drew"),
        ("holder.pythons.gauss()", "drew"),
        ("holder.legacy.permutation(3)", "drew"),
        ("next(holder.count)", "iterator"),
        ("next(holder.cycle)", "iterator"),
        ("next(holder.listed)", "iterator"),
        ("next(holder.generator)", "iterator"),
        ("holder.value = holder.value + x", "Holder.value to a tensor"),
        ("holder.new = types.SimpleNamespace(last=[x])", "Holder.new to a tensor"),
        ("holder.later = lambda: x", "Holder.later to a tensor"),
        ("Holder.shared = x", "Holder.shared to a tensor"),
        ("holder.items.append(x)", "Holder.items to a tensor"),
        ("holder.recent.append(x.detach())", "Holder.recent to a tensor"),
        ("global KEPT; KEPT = x + 1", "KEPT to a tensor"),
    ],
)
def test_what_cannot_be_repeated_names_its_line_and_leaves_nothing(statement, problem):
    world = globals() | {"holder": (holder := Holder()), "__name__": "script"}
    source = f"def inner(x):\n x = x * 2\n {statement}\n return x * 2\ndef outer(x):\n return inner(x) + 1"
    exec(compile(source, "script.py", "exec"), world)
    before = dict(vars(holder))
    with pytest.raises(TraceError, match=rf'(?s){problem}.*"script.py", line 3, in inner'):
        trace(world["outer"])(flow.ones(1))
    assert vars(holder) == before and (len(holder.items), len(holder.recent), world["KEPT"]) == (300, 0, None)
    assert not hasattr(Holder, "shared")


def test_what_the_trace_itself_makes_is_its_own(monkeypatch, caplog, tmp_path):
    (tmp_path / "lately.py").write_text("import random\nSCALE = [random.randint(3, 3)]")
    monkeypatch.syspath_prepend(tmp_path)

    def collect(into, x):
        into.parts.append(x + 1)

    def function(x):
        import lately

        logging.getLogger("step").warning("tracing")
        collect(box := types.SimpleNamespace(parts=[]), x)
        return next(iter(box.parts)) * lately.SCALE[0]

    traced, graph = count_traces(monkeypatch), trace(function)
    assert [graph(flow.ones(1)).item() for _ in range(2)] == [6, 6] and len(traced) == len(caplog.records) == 1
    sys.modules.pop("lately").SCALE[0] = 4
    assert graph(flow.ones(1)).item() == 6


def test_a_collection_during_the_trace_is_no_part_of_the_step(monkeypatch):
    phases, traced = [], count_traces(monkeypatch)
    graph = trace(lambda x: (gc.collect(0), x + 1)[1])
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    try:
        graph(flow.ones(1)), graph(flow.ones(1))
    finally:
        gc.callbacks.pop()
    assert phases and len(traced) == 1


def test_a_profiler_goes_on_after_a_trace():
    with cProfile.Profile() as profile:
        trace(lambda x: x + 1)(flow.ones(1))
        os.getcwd()
    assert any("getcwd" in str(entry.code) for entry in profile.getstats())


@dataclasses.dataclass
class Cache:
    keys: list
    total: flow.Tensor


def test_writes_to_arguments_are_repeated(plain):
    class Decoding(nn.Graph):
        @nn.Graph.with_dynamic_input_shape()
        def __init__(self):
            super().__init__()

        def build(self, batch, *, cache):
            x = batch.pop("x")
            cache.keys.append(x * 2)
            cache.total, batch["seen"] = flow.cat([cache.total, x]), len(cache.keys)
            return flow.cat(cache.keys) + cache.total[1:]

    def run(step):
        cache, seen = Cache(keys := [], flow.zeros(1, device=plain)), []
        for x in flow.arange(3.0).to(plain).split(1):
            first = keys[:1]
            seen += [bits([step(batch := {"x": x}, cache=cache), cache.total, *keys]), batch]
            assert cache.keys is keys and all(old is new for old, new in zip(first, keys, strict=False))
        return seen

    assert run(Decoding()) == run(functools.partial(Decoding.build, None))


def test_a_write_to_an_argument_needs_one_trace_and_is_saved_with_the_plan(monkeypatch):
    def step(x, cache):
        cache["k"] = cache["k"] + x
        return cache["k"].sum()

    traced, graph, loaded, cache = count_traces(monkeypatch), trace(step), nn.Graph(), {"k": flow.zeros(1)}
    graph.enable_save_runtime_state_dict()
    assert [graph(flow.ones(1), cache).item() for _ in range(2)] == [1, 2] and len(traced) == 1
    loaded.load_runtime_state_dict(graph.runtime_state_dict())
    assert (loaded(flow.ones(1), cache).item(), cache["k"].item()) == (3, 3)


def test_writes_to_arguments_that_cannot_be_repeated_are_refused():
    items = [flow.ones(2)]
    with pytest.raises(RuntimeError, match="in its arguments twice"):
        trace(lambda a, b: a.append(1))(items, items)
    with pytest.raises(TraceError, match="object cannot be left"):
        trace(lambda a: a.append(object()))(items)
    (graph := trace(lambda a: a.pop())).config.set_gradient_accumulation_steps(2)
    with pytest.raises(TraceError, match="gradient accumulation"):
        graph(items)
    assert len(items) == 1


def training(weight, function):
    graph = trace(lambda x: function(x).sum().backward())
    graph.add_optimizer(flow.optim.SGD([weight], lr=1))
    return graph


@pytest.mark.parametrize("case", ["written before the loss", "written after it", "computed outside"])
def test_backward_into_an_earlier_calls_history_is_refused(case):
    weight, state = nn.Parameter(flow.ones(1)), flow.ones(1)
    square = weight * weight
    function = {
        "written before the loss": lambda x: state.add_(weight),
        "written after it": lambda x: (state + weight, state.add_(weight))[0],
        "computed outside": lambda x: square * x,
    }[case]
    with pytest.raises(TraceError, match=r"(?s)history that a tensor has from before.*test_guards.py"):
        training(weight, function)(flow.ones(1))
    assert (weight.item(), state.item(), state.requires_grad) == (1, 1, False)


def test_history_that_no_backward_follows_is_not_left_on_a_captured_tensor(monkeypatch):
    weight, total = nn.Parameter(flow.ones(1)), flow.zeros(1)
    view, traced = weight.view(1, 1), count_traces(monkeypatch)
    graph = training(weight, lambda x: (total.add_(weight * x), view * x)[1])
    for _ in range(3):
        graph(flow.ones(1))
    assert (weight.item(), total.item(), total.requires_grad, len(traced)) == (-2, 0, False, 1)


def test_a_replaced_tensor_is_freed_and_its_successor_takes_its_key(without_gc):
    model, x, held = nn.Module(), flow.ones(1000), []
    model.forward, graph = (lambda x: x * model.mask), Inference(model)
    for _ in range(3):
        model.mask = flow.rand(1000)
        graph(x)
        held.append(flow.cpu.memory_allocated())
    assert len(set(held)) == 1 and bits([graph.state_dict()["FreeEagerTensor-0"]]) == bits([model.mask])


def test_a_dropped_training_graph_frees_its_weights_and_state(plain, without_gc):
    def train():
        optimizer = flow.optim.Adam((model := mlp(plain)).parameters())
        schedule = flow.optim.lr_scheduler.StepLR(optimizer, 1)
        Training(model, optimizer, schedule, flow.amp.GradScaler())(*rows(4, plain))

    before = memory_of(plain).memory_allocated()
    train()
    assert memory_of(plain).memory_allocated() == before


def test_a_graph_that_failed_to_compile_holds_nothing(without_gc):
    def fail():
        model = mlp()
        with pytest.raises(TraceError):
            trace(lambda x: model(x) * random.random())(rows(4)[0])
        (graph := Training(model)).config.set_memory_budget(1)
        with pytest.raises(flow.OutOfMemoryError):
            graph(*rows(4))

    before = flow.cpu.memory_allocated()
    fail()
    assert flow.cpu.memory_allocated() == before
