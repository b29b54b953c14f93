"""Trees of containers, to which libraries add their own types. The leaves are whatever is no known container."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

PyTree = Any
Context = Any
Flatten = Callable[[Any], tuple[list[Any], Context]]
Unflatten = Callable[[list[Any], Context], Any]
IsLeaf = Callable[[Any], bool] | None


class _Container(NamedTuple):
    flatten_fn: Flatten
    unflatten_fn: Unflatten


@dataclass(frozen=True)
class MappingKey:
    key: Any


def _dict_flatten(mapping: Mapping[Any, Any]) -> tuple[list[Any], Context]:
    return list(mapping.values()), list(mapping)


def _dict_flatten_with_keys(mapping: Mapping[Any, Any]) -> tuple[list[tuple[MappingKey, Any]], Context]:
    return [(MappingKey(key), value) for key, value in mapping.items()], list(mapping)


def _dict_unflatten(values: Iterable[Any], keys: Context) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


# `NamedTuple` stands for every named tuple.
SUPPORTED_NODES: dict[Any, _Container] = {
    tuple: _Container(lambda x: (list(x), None), lambda values, _: tuple(values)),
    list: _Container(lambda x: (list(x), None), lambda values, _: values),
    NamedTuple: _Container(lambda x: (list(x), type(x)), lambda values, kind: kind(*values)),
    deque: _Container(lambda x: (list(x), x.maxlen), deque),
    dict: _Container(_dict_flatten, _dict_unflatten),
    OrderedDict: _Container(_dict_flatten, lambda values, keys: OrderedDict(_dict_unflatten(values, keys))),
    defaultdict: _Container(
        lambda x: (list(x.values()), (x.default_factory, list(x))),
        lambda values, context: defaultdict(context[0], _dict_unflatten(values, context[1])),
    ),
}


def register_pytree_node(cls: type, flatten_fn: Flatten, unflatten_fn: Unflatten, **for_export: object) -> None:
    """Make a class a container. `flatten_fn` gives its items and a context, from which `unflatten_fn` rebuilds it."""
    if cls in SUPPORTED_NODES:
        raise ValueError(f"register_pytree_node: {cls.__name__} is registered already")
    SUPPORTED_NODES[cls] = _Container(flatten_fn, unflatten_fn)


@dataclass(frozen=True)
class TreeSpec:
    """A tree without its leaves. The `type` of a leaf is None."""

    type: Any = None
    context: Context = None
    children: tuple[TreeSpec, ...] = ()

    @property
    def num_leaves(self) -> int:
        return 1 if self.is_leaf() else sum(child.num_leaves for child in self.children)

    def is_leaf(self) -> bool:
        return self.type is None

    def flatten_up_to(self, tree: PyTree) -> list[PyTree]:
        """What another tree has in the places of this one's leaves."""
        if self.is_leaf():
            return [tree]
        if _get_node_type(tree) is self.type:
            items, context = SUPPORTED_NODES[self.type].flatten_fn(tree)
            if self.type is dict and set(context) == set(self.context):  # the order of keys is no part of a structure
                items, context = [tree[key] for key in self.context], self.context
            if len(items) == len(self.children) and context == self.context:
                return [x for child, item in zip(self.children, items, strict=True) for x in child.flatten_up_to(item)]
        raise ValueError(f"the trees differ in structure, at a {type(tree).__name__}")

    def _filled(self, leaves: Iterator[Any]) -> PyTree:
        if self.is_leaf():
            return next(leaves)
        return SUPPORTED_NODES[self.type].unflatten_fn([child._filled(leaves) for child in self.children], self.context)


def LeafSpec() -> TreeSpec:
    return TreeSpec()


def _get_node_type(value: object) -> Any:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields") and type(value) not in SUPPORTED_NODES
    return NamedTuple if is_named_tuple else type(value)


def _spec_of(tree: PyTree, is_leaf: IsLeaf, leaves: list[Any]) -> TreeSpec:
    kind = _get_node_type(tree)
    if kind not in SUPPORTED_NODES or (is_leaf and is_leaf(tree)):
        leaves.append(tree)
        return TreeSpec()
    items, context = SUPPORTED_NODES[kind].flatten_fn(tree)
    return TreeSpec(kind, context, tuple(_spec_of(item, is_leaf, leaves) for item in items))


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    """The leaves in order, and the structure around them."""
    leaves: list[Any] = []
    return leaves, _spec_of(tree, is_leaf, leaves)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    """The inverse of `tree_flatten`."""
    if len(leaves := list(leaves)) != treespec.num_leaves:
        raise ValueError(f"tree_unflatten: the structure has {treespec.num_leaves} leaves, not {len(leaves)}")
    return treespec._filled(iter(leaves))


def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves in order."""
    return tree_flatten(tree, is_leaf)[0]


def tree_map(func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """A tree of the same structure, with `func` of each leaf and of what the other trees have in its place."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return tree_unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)), spec)


def tree_map_only(kinds: Any, func: Callable[[Any], Any], tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """`tree_map`, for just the leaves of a type or of a tuple of types."""
    return tree_map(lambda leaf: func(leaf) if isinstance(leaf, kinds) else leaf, tree, is_leaf=is_leaf)
