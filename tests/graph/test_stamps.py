"""Every way to write to an object changes its stamp, also once the interpreter has specialised the write."""

import collections
import types

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.graph import stamps


class Plain:
    def __init__(self):
        self.value = None


WRITES = {
    "an attribute": "holder.value = new",
    "a class's attribute": "holder.value = new",
    "an item": "holder['value'] = new",
    "an ordered item": "holder['value'] = new",
    "a global": "global value; value = new",
    "a cell": "holder.cell_contents = new",
    "defaults": "holder.__defaults__ = new",
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_changes_the_stamp(name):
    exec(f"def write(holder, new): {WRITES[name]}", names := {})
    holder, watched = {
        "an attribute": (plain := Plain(), vars(plain)),
        "a class's attribute": (kind := type("Kind", (), {}), vars(kind)),
        "an item": (table := {}, table),
        "an ordered item": (ordered := collections.OrderedDict(), ordered),
        "a global": (None, names),
        "a cell": (cell := types.CellType(), cell),
        "defaults": (function := lambda x: x, function),
    }[name]
    if (words := stamps.of_contents(watched)) is None:
        pytest.skip("this Python's dicts are compared item by item")
    found = stamps.Stamps([words])
    for new in [(number,) for number in range(200)]:
        assert found.are_same()
        names["write"](holder, new)
        assert not found.are_same()
        found.renew()


def test_what_is_touched_at_each_call_is_still_guarded():
    holder = Plain()
    holder.value = 1
    graph = nn.Graph.trace(lambda x: x * holder.value)
    for holder.other in range(5):
        graph(flow.ones(()))
    guard, holder.value = graph._members.cache.base.guard, 2
    assert any(getattr(subject, "live", None) is vars(holder) for subject in guard._restless.subjects)
    assert graph(flow.ones(())).item() == 2
