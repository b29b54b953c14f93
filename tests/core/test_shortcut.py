"""The shortcut of `apply` makes just what the Python function does, and keeps no reference."""

import gc
import sys

import numpy as np
import pytest

import minitensor as flow
from minitensor.base import mode
from minitensor.core.apply import apply
from minitensor.core.node import AccumulateGrad, Node
from minitensor.core.saved import Saved
from minitensor.core.storage import Storage
from minitensor.core.views import ViewLink
from minitensor.ops.math.arithmetic import ADD
from minitensor.vm.storage import VmStorage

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


def described(thing):
    """Every slot, all the way down, but for what differs between two runs."""
    if isinstance(thing, dict):
        return {name: described(x) for name, x in thing.items()}
    if isinstance(thing, list | tuple):
        return [described(x) for x in thing]
    if isinstance(thing, AccumulateGrad) or not isinstance(
        thing, flow.Tensor | Storage | VmStorage | Node | Saved | ViewLink
    ):
        return thing
    names = {name for kind in type(thing).__mro__ for name in getattr(kind, "__slots__", ())}
    names -= {"__weakref__", "__del__", "sequence", "address", "memory"}
    slots = {name: described(getattr(thing, name, "unset")) for name in names}
    return type(thing), slots, thing.tolist() if isinstance(thing, flow.Tensor) else None


@pytest.fixture
def operands():
    return flow.randn(3, 3), flow.nn.Parameter(flow.randn(3, 3))


@pytest.mark.parametrize("name", CALLS)
def test_it_makes_what_python_does(name, operands):
    with mode.using(observer=lambda *_: None):  # which it leaves to Python
        expected = CALLS[name](*operands)
    assert described(CALLS[name](*operands)) == described(expected)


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


def test_a_write_that_is_refused_keeps_its_version():
    x = flow.zeros(2, dtype=flow.int64).add_(1)
    with pytest.raises(OverflowError, match=r"add_: \d+ does not fit in 64 bits"):
        x.add_(2**70)
    assert (x._version, x.tolist()) == (1, [1, 1])
