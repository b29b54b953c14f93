"""What cannot be traced, or is not worth it, runs eagerly."""

import functools
import gc
import io
import json
import logging
import os
import queue
import random
import sys
import threading
import time
import uuid
import warnings
import weakref

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.graph.compiled.admission import MOST_PLANS, Plans
from tests.compile.support import Calling, check_as_eager, is_compiled, mlp, plans_of, rows, trained, whole
from tests.support import bits


def branching(self, x):
    self.calls += 1
    self.count.add_(1)
    hidden = nn.functional.dropout(self.first(x))
    try:
        is_large = hidden.sum().item() > 100
    except Exception:
        is_large = True
    return hidden if is_large else self.second(hidden)


def counting():
    model = Calling(branching)
    model.calls, model.count = 0, nn.Buffer(flow.zeros(()))
    return model


def test_a_read_gives_one_warning_with_the_line_and_the_modules_are_still_compiled():
    with pytest.warns(
        UserWarning, match=r"reads a tensor's values.*\n.*test_falling_back.*hidden.sum\(\).item"
    ) as caught:
        compiled = check_as_eager(counting(), trained, calls=40, wrap=flow.compile)
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["support.py"]
    assert compiled.calls == 40 and is_compiled(compiled(rows()))


def test_a_bare_except_does_not_hide_a_read():
    def function(x):
        try:
            scale = x.max().item()
        except:  # noqa: E722
            scale = 1.0
        return x / scale

    with pytest.warns(UserWarning, match="reads a tensor's values"):
        assert flow.compile(function)(flow.tensor([1.0, 4.0])).tolist() == [0.25, 1]


@pytest.mark.parametrize("deed", ["print", "logs", "json.dump"])
def test_what_follows_a_refusal_happens_once(deed):
    def note():
        notes.append("after")

    def function(x):
        try:
            DEEDS[deed](world, x)
        except:  # noqa: E722
            print("caught", file=world.text)
        finally:
            note()
            print("finally", file=world.text)
        return x + 1

    world, notes, hooks = World(), [], (sys.gettrace(), sys.getprofile())
    with pytest.warns(UserWarning, match=deed):
        flow.compile(function)(rows())
    text = world.text.getvalue()
    assert (notes, text.count("caught"), text.count("finally")) == (["after"], 0, 1)
    assert (sys.gettrace(), sys.getprofile()) == hooks


def test_the_modules_of_a_model_with_a_counter_are_compiled():
    def forward(self, x):
        self.calls += 1
        return self.first(x)

    (model := Calling(forward)).calls = 0
    compiled = flow.compile(model)
    with pytest.warns(UserWarning, match="another at each call"):
        results = [is_compiled(compiled(rows())) for _ in range(24)]
    assert all(results[-4:])


def reading_first(helper):
    return flow.compile(lambda x: helper(x / x.max().item()))


def test_a_module_that_no_trace_has_reached_is_compiled_if_it_outlives_a_call():
    model = mlp()
    lasting, passing = reading_first(lambda x: model(x)), reading_first(lambda x: mlp()(x))
    with pytest.warns(UserWarning, match="reads"):
        assert [is_compiled(lasting(rows())) for _ in range(3)] == [False, True, True]
        assert not any(is_compiled(passing(rows())) for _ in range(3))


def test_copies_of_a_model_that_last_two_calls_are_seldom_compiled():
    compiled = flow.compile(lambda model, x: model(x / x.max().item()))
    with pytest.warns(UserWarning, match="reads"):
        results = [[is_compiled(compiled(model, rows())) for _ in range(2)] for model in [mlp() for _ in range(12)]]
    assert sum(map(any, results)) <= 2


def test_a_checkpoint_around_a_call_that_first_meets_a_module():
    model, x = mlp(), rows().requires_grad_()
    with pytest.warns(UserWarning, match="reads"):
        flow.utils.checkpoint.checkpoint(reading_first(lambda x: model(x)), x).sum().backward()
    flow.testing.assert_close(x.grad, flow.autograd.grad(model(x / x.max().item()).sum(), x)[0])


def test_a_part_that_has_been_replaced_is_freed_and_one_that_is_idle_stays():
    model = Calling(lambda self, x, name: getattr(self, name)(x / x.max().item()))
    compiled = flow.compile(model)
    with pytest.warns(UserWarning, match="reads"):
        compiled(rows(), "first"), compiled(rows(), "second")
    old, model.second = weakref.ref(model.second[0].weight), mlp()
    for _ in range(64):
        compiled(rows(), "second")
    gc.collect()
    assert old() is None and is_compiled(compiled(rows(), "first"))


def test_a_tensor_on_a_new_array_is_new_at_each_call():
    def function(x):
        mask = flow.from_numpy(np.ones(3, np.float32))
        return x * mask, mask

    compiled = flow.compile(function)
    with pytest.warns(UserWarning, match="array's memory"):
        compiled(flow.ones(3))[1].zero_()
    assert [x.tolist() for x in compiled(flow.ones(3))] == [[1, 1, 1]] * 2


def test_fullgraph_raises_and_has_done_nothing():
    with pytest.raises(nn.graph.TraceError, match=r"fullgraph=True.*\n.*hidden.sum\(\).item"):
        whole(model := counting())(rows())
    assert model.calls == model.count.item() == 0


class World:
    def __init__(self):
        self.text, self.queue, self.kept, self.items = io.StringIO(), queue.Queue(), [], iter(range(99))
        self.random, self.numpy, self.legacy = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
        self.weight, self.logger = nn.Parameter(flow.ones(8)), logging.Logger("test")
        self.logger.addHandler(logging.StreamHandler(self.text))
        self.say, self.lock = functools.partial(print, file=self.text), threading.Lock()

    def state(self):
        draws = self.random.random(), self.numpy.random(), self.legacy.rand()
        hooks = len(self.weight._edge[0].hooks or ())
        return (
            self.text.getvalue(),
            self.queue.qsize(),
            bits(self.kept),
            next(self.items),
            draws,
            hooks,
            self.lock.locked(),
        )


DEEDS = {
    "print": lambda world, y: print("called", file=world.text),
    "can call print": lambda world, y: world.say("called"),
    "exists": lambda world, y: os.path.exists("absent"),
    "uuid4": lambda world, y: uuid.uuid4(),
    "acquire": lambda world, y: world.lock.acquire(blocking=False) and (y.tolist(), world.lock.release()),
    "can seed": lambda world, y: world.random.seed(0),
    "write": lambda world, y: world.text.write("called"),
    "json.dump": lambda world, y: json.dump("called", world.text),
    "logs": lambda world, y: world.logger.warning("called"),
    "queue": lambda world, y: world.queue.put(1),
    "perf_counter": lambda world, y: time.perf_counter(),
    "World.kept": lambda world, y: world.kept.append(y.detach()),
    "iterator": lambda world, y: next(world.items),
    "random": lambda world, y: (world.random.random(), world.numpy.random(), world.legacy.rand()),
    "hook": lambda world, y: world.weight.register_hook(lambda g: g),
    "set World.kept": lambda world, y: y.register_hook(lambda g: world.kept.append(g)),
    "backward changes": lambda world, y: y.register_hook(lambda g: world.kept.append(world.weight)),
    "calls backward": lambda world, y: y.sum().backward(retain_graph=True),
    "retain_grad": lambda world, y: y.retain_grad(),
}


@pytest.mark.parametrize("name", DEEDS)
def test_each_side_effect_happens_once_a_call(name):
    def outcome(wrap):
        world, deed = World(), DEEDS[name]

        def function(x):
            deed(world, y := x * world.weight)
            return y

        function = wrap(function)
        for seed in range(3):
            function(rows(seed=seed)).sum().backward()
        return world.state(), bits([world.weight.grad])

    with pytest.warns(UserWarning, match=name.removeprefix("set World.kept")) as caught:
        assert outcome(flow.compile) == outcome(lambda function: function)
    assert len(caught) == 1


@pytest.mark.parametrize("reads", [False, True])
def test_a_warning_of_the_functions_own_comes_once(reads):
    def function(x):
        warnings.warn("its own", stacklevel=1)
        return x.item() if reads else x + 1

    with warnings.catch_warnings(record=True, action="always") as caught:
        flow.compile(function)(flow.ones(()))
    assert [str(warning.message) for warning in caught].count("its own") == 1


def test_a_mode_that_is_left_changed():
    def function(x):
        flow.set_grad_enabled(False)
        return x + 1

    with flow.enable_grad(), pytest.warns(UserWarning, match="grad mode"):
        flow.compile(function)(rows())
        assert not flow.is_grad_enabled()


def test_a_counter_is_kept_and_named():
    def forward(self, x):
        self.calls += 1
        return self.first(x) * self.calls

    (model := Calling(forward)).calls = 0
    with pytest.warns(UserWarning, match="Calling.calls is another at each call"):
        compiled = check_as_eager(model, trained, calls=12, wrap=flow.compile)
    assert compiled.calls == 12 and len(plans_of(compiled)) <= 2


def test_what_only_a_first_call_does_gets_no_warning():
    def forward(self, x):
        if self.table is None:
            self.table = flow.arange(8.0) * 2
        return self.second(x * self.table)

    model = Calling(forward)
    model.table, model.second = None, nn.LazyLinear(8)
    compiled = flow.compile(model)
    assert [is_compiled(compiled(rows())) for _ in range(3)] == [False, True, True]


def test_a_trace_leaves_the_versions_that_an_eager_call_has_saved():
    def function(x):
        log_once("a first call")
        return x * scale.add_(1)

    log_once, scale, x = functools.cache(logging.Logger("test").error), flow.ones(()), rows().requires_grad_()
    flow.compile(function)(x).sum().backward()
    assert x.grad.unique().tolist() == [2]


def test_a_first_calls_log_beyond_a_branch_on_is_compiling():
    log_once = functools.cache(logging.Logger("test").error)

    def function(x):
        if flow.compiler.is_compiling():
            return x * x.item()
        log_once("a first call")
        return x * x

    compiled = flow.compile(function)
    assert [is_compiled(compiled(flow.ones((), requires_grad=True))) for _ in range(2)] == [False, True]


def test_the_functions_own_error_comes_once_and_changes_nothing():
    compiled = flow.compile(mlp())
    with pytest.raises(RuntimeError, match="linear"):
        compiled(flow.ones(3))
    assert is_compiled(compiled(rows()))


def test_a_hook_that_records_comes_and_goes():
    model, seen = nn.Sequential(mlp(), nn.ReLU(), mlp()), []
    compiled = flow.compile(model)
    compiled(rows())
    with (
        model[1].register_forward_hook(lambda module, args, y: seen.append(y)),
        warnings.catch_warnings(action="ignore"),
    ):
        for _ in range(6):
            assert bits([compiled(rows())]) == bits([model[2](seen[-1])])
    compiled(rows())
    assert len(seen) == 6 and plans_of(compiled)[-1].hits == 1


def test_a_checkpoint_within_what_runs_eagerly():
    def forward(self, x):
        x.sum().item()
        return self.second(flow.utils.checkpoint.checkpoint(self.first, x))

    with pytest.warns(UserWarning, match="reads"):
        check_as_eager(Calling(forward), trained, wrap=flow.compile)


def test_disable_gives_no_warning_and_keeps_modules_eager():
    @flow.compiler.disable
    def eagerly(layer, x):
        y = layer(x)
        assert not flow.compiler.is_compiling() and not is_compiled(y)
        return y

    model = Calling(lambda self, x: self.second(eagerly(self.first, x)))
    assert is_compiled(flow.compile(model)(rows()))
    with pytest.raises(nn.graph.TraceError, match="disable"):
        whole(model)(rows())


@pytest.mark.parametrize("lengths", [range(1, 200), [random.Random(x).randrange(1, 60) for x in range(200)]])
def test_lengths_that_keep_changing_are_hardly_traced(lengths):
    compiled = flow.compile(lambda x: x * 2 + 1)
    for length in lengths:
        assert compiled(flow.ones(length)).tolist() == [3] * length
    assert len(plans_of(compiled)) <= 2


def test_new_lengths_are_seldom_looked_at_until_they_settle(monkeypatch):
    looks, compiled = [], flow.compile(lambda x: x * 2)
    monkeypatch.setattr(Plans, "find", lambda *given, find=Plans.find: looks.append(1) or find(*given))
    for length in range(1, 200):
        compiled(flow.ones(length))
    assert len(looks) < 50
    for _ in range(34):
        compiled(flow.ones(200))
    assert len(plans_of(compiled)) == 2


def test_a_few_shapes_all_get_plans():
    compiled = flow.compile(lambda x: x * 2)
    for step in range(400):
        compiled(flow.ones(1 + step % 4))
    assert len(plans_of(compiled)) == 4


def test_the_cache_is_bounded():
    compiled = flow.compile(lambda x: x * 2)
    for length in range(1, MOST_PLANS + 5):
        for _ in range(20):
            compiled(flow.ones(length))
    assert len(plans_of(compiled)) == MOST_PLANS


def test_a_plan_for_old_weights_goes():
    compiled = whole(mlp())
    compiled(rows())
    compiled.double()
    for _ in range(2):
        compiled(rows().double())
    assert len(plans_of(compiled)) == 1


def test_anomaly_detection_meta_and_a_graph_run_the_function_itself():
    compiled = whole(mlp())
    with warnings.catch_warnings(action="ignore"), flow.autograd.detect_anomaly():
        assert not is_compiled(compiled(rows()))
    assert bits([nn.Graph.trace(compiled)(rows())]) == bits([mlp()(rows())])
    assert not plans_of(compiled) and flow.compile(mlp("meta"))(rows(device="meta")).is_meta
