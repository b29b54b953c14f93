"""The shortcuts of `apply`, `run` and `allocate` make just what the Python functions do, and keep no reference."""

import gc
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minitensor as flow
from minitensor.base import mode
from minitensor.base.remembering import remembered
from minitensor.core.apply import apply
from minitensor.core.node import AccumulateGrad, Node
from minitensor.core.saved import Saved
from minitensor.core.storage import Storage
from minitensor.core.views import ViewLink
from minitensor.ops.math.arithmetic import ADD
from minitensor.ops.nn.pooling import max_pool2d
from minitensor.vm.cpu import cpu_executor
from minitensor.vm.storage import VmStorage
from tests.autograd.programs import programs, run_on_tensors

CALLS = {
    "plain": lambda x, w: x + x,
    "numbers": lambda x, w: (x * 2.0, 1 - x, x.clamp(min=True)),
    "saves inputs": lambda x, w: w * x,
    "saves its output": lambda x, w: w.exp(),
    "no gradient": lambda x, w: w > x,
    "several outputs": lambda x, w: w.max(1),
    "any number of inputs": lambda x, w: flow.cat([x, w, x]),
    "workspace": lambda x, w: w.logsumexp(0),
    "views": lambda x, w: (x[1:].t(), w[1:].t(), w[1] * x[:, 1]),
    "a view without gradients": lambda x, w: flow.no_grad()(w.t)()[0],
    "a view that is behind its base": lambda x, w: (view := (y := x + 1)[0], y.mul_(w), view[1:], view * 2),
    "writes": lambda x, w: (x.clone().add_(x), (y := x.clone())[1:].add_(y[:-1]), x.clone().mul_(w)),
    "autocast": lambda x, w: flow.autocast("cpu")(flow.mm)(w, x),
}
KINDS = flow.Tensor, Storage, VmStorage, Node, Saved, ViewLink
OWN_TO_A_RUN = {"__weakref__", "__del__", "sequence", "address", "memory", "keepers"}


def described(root):
    """Every slot all the way down, which objects are shared, how often each is referred to, and the order of nodes."""
    met = {}

    def walk(thing):
        if isinstance(thing, dict):
            return {name: walk(x) for name, x in thing.items()}
        if isinstance(thing, list | tuple):
            return [walk(x) for x in thing]
        if not isinstance(thing, KINDS):
            return thing
        if id(thing) in met:
            return met[id(thing)][0]
        met[id(thing)] = len(met), thing
        names = {name for kind in type(thing).__mro__ for name in getattr(kind, "__slots__", ())} - OWN_TO_A_RUN
        slots = {name: walk(getattr(thing, name, "unset")) for name in sorted(names)}
        return type(thing), slots, repr(thing.tolist()) if isinstance(thing, flow.Tensor) else None

    whole = walk(root)
    order = [number for _, number in sorted((x.sequence, number) for number, x in met.values() if isinstance(x, Node))]
    references = [sys.getrefcount(x) for _, x in met.values() if not isinstance(x, AccumulateGrad)]
    met.clear()  # `walk` is in a cycle, which would keep them
    return whole, order, references


@contextmanager
def in_python_alone():
    """An observer, a watcher and a plain `allocate` each leave their shortcut nothing to serve."""
    with pytest.MonkeyPatch.context() as patch, mode.using(observer=lambda *_: None):
        patch.setattr(cpu_executor, "watcher", lambda *_: None)
        patch.delattr(cpu_executor.allocator, "allocate")
        yield


@pytest.fixture
def operands():
    return flow.randn(3, 3), flow.nn.Parameter(flow.randn(3, 3))


@pytest.mark.parametrize("name", CALLS)
def test_it_makes_what_python_does(name, operands):
    with in_python_alone():
        expected = described(CALLS[name](*operands))
    found = described(CALLS[name](*operands))
    assert found == expected


def outcome(program, guarded):
    """What a program leaves, before its backward pass and after, and what it allocates."""
    flow.cpu.reset_peak_memory_stats()
    start = cpu_executor.allocator.statistics()
    leaves, values, loss = run_on_tensors(program, flow, max_pool2d, guarded)
    seen = [described([leaves, values, loss])]
    try:
        loss.backward()
    except RuntimeError as error:
        seen.append(str(error))
    seen.append(described([leaves, values, loss]))
    del leaves, values, loss
    end = cpu_executor.allocator.statistics()
    return seen, end.allocations - start.allocations, end.peak_live - start.live, end.live - start.live


@settings(max_examples=20, derandomize=True)
@given(programs, st.booleans())
def test_random_programs_leave_what_they_do_in_python(program, guarded):
    gc.disable()  # or it might free another test's tensors
    try:
        with in_python_alone():
            expected = outcome(program, guarded)
        assert outcome(program, guarded) == expected
    finally:
        gc.enable()
    assert expected[-1] == 0


@pytest.mark.parametrize("name", CALLS)
def test_it_keeps_no_reference(name, operands):
    x, w = operands
    watched = x, w, x._spec, x._storage, x._storage.vm, w._edge, w._edge[0], mode.current()

    def counts(repeats):
        for _ in range(repeats):
            CALLS[name](x, w)
        return [*map(sys.getrefcount, watched), flow.cpu.memory_allocated()], sys.getallocatedblocks()

    gc.disable()
    try:
        (before, blocks_before), (after, blocks_after) = counts(2000), counts(200)  # the first fills the free lists
    finally:
        gc.enable()
    assert after == before
    assert blocks_after - blocks_before < 100


def test_a_prepared_call_runs_no_python(operands, monkeypatch):
    (x, w), called = operands, []
    monkeypatch.undo()  # the poisoning of fresh memory
    for profile in (None, None, lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name)):
        sys.setprofile(profile)
        apply(ADD, (apply(ADD, (x, w)), 1.0))
    sys.setprofile(None)
    assert not called


def test_what_it_cannot_serve_gets_pythons_answer(operands):
    x, _ = operands
    assert apply(ADD, [x, np.float32(1)], attrs=()).tolist() == (x + 1).tolist()
    with pytest.raises(TypeError, match="expected a tensor or a number, not str"):
        apply(ADD, (x, "1"))
    with pytest.raises(AttributeError, match="_storage"):
        apply(ADD, (x, object.__new__(flow.Tensor)))
    for name in ("_storage", "_offset", "_view"):
        setattr(spoiled := x.detach(), name, "a library's own")
        with pytest.raises((AttributeError, TypeError)):
            spoiled.t() + (spoiled + x.requires_grad_())


def test_a_write_that_is_refused_keeps_its_version():
    x = flow.zeros(2, dtype=flow.int64).add_(1)
    with pytest.raises(OverflowError, match=r"add_: \d+ does not fit in 64 bits"):
        x.add_(2**70)
    assert (x._version, x.tolist()) == (1, [1, 1])


def test_with_no_gil_a_function_gets_no_shortcut(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    assert remembered(described) is described
