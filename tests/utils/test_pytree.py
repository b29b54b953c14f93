from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest

from minitensor.utils import _pytree as pytree

Point = namedtuple("Point", "x y")


def test_a_map_keeps_every_container():
    def tree(a, b):
        return {"p": Point(a, [b]), "o": OrderedDict(k=(a,)), "d": defaultdict(list, k=deque([b], 3))}

    doubled = pytree.tree_map(lambda x: 2 * x, tree(1, 2))
    assert repr(doubled) == repr(tree(2, 4))
    assert pytree.tree_leaves(doubled) == [2, 4, 2, 4]
    assert pytree.tree_map_only(str, len, ["abc", 1.5]) == [3, 1.5]


def test_several_trees_must_agree():
    assert pytree.tree_map(max, {"a": 1, "b": 5}, {"b": 2, "a": 3}) == {"a": 3, "b": 5}
    with pytest.raises(ValueError, match="differ in structure"):
        pytree.tree_map(max, [1, 2], [1])
    with pytest.raises(ValueError, match="has 2 leaves, not 1"):
        pytree.tree_unflatten([1], pytree.tree_flatten([1, 2])[1])


def test_a_registered_class_is_a_container(monkeypatch):
    monkeypatch.setattr(pytree, "SUPPORTED_NODES", dict(pytree.SUPPORTED_NODES))
    assert pytree.tree_leaves([slice(1, 2)]) == [slice(1, 2)]
    pytree.register_pytree_node(slice, lambda x: ([x.start, x.stop], x.step), lambda ends, step: slice(*ends, step))
    assert pytree.tree_map(lambda x: x + 1, [slice(1, 2, 5)]) == [slice(2, 3, 5)]
