"""How a call makes the tensors that the function returns, so that they share memory and history as in eager mode.

A view is taken again from its base, by the same steps. So a plan only ever makes whole storages.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from minitensor.base.spec import Spec
from minitensor.core.history import grad_fn
from minitensor.core.node import Node
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import ViewLink, edge_of, link_of, make_view
from minitensor.graph.compiled.refusals import Untraceable
from minitensor.graph.symbols import is_traced


class _Outside(NamedTuple):
    tensor: Tensor


class _View(NamedTuple):
    base: int
    steps: list[Any]


class _Alias(NamedTuple):
    """A tensor on an input's storage, on one from outside, or on one that the plan makes."""

    spec: Spec
    offset: int
    home: int | Storage  # the place of an input or, after those, of a storage that the plan makes
    base: int | None  # if it is a view whose steps autograd did not see
    output: int | None  # of the call's node


class Results:
    """Tensors have places: first the inputs, and then those that are made, each after its base."""

    def __init__(self, input_count: int) -> None:
        self._input_count = input_count
        self._recipes: list[_Outside | _View | _Alias] = []
        self.places: list[int] = []  # of those that the function's results hold

    def make(self, inputs: Sequence[Tensor], storages: Sequence[Storage], node: Node | None) -> list[Tensor]:
        made, count = list(inputs), self._input_count
        for recipe in self._recipes:
            if isinstance(recipe, _Alias):
                spec, offset, home, base, output = recipe
                if isinstance(home, Storage):
                    x = wrap(spec, home, offset)
                elif home < count:
                    x = wrap(spec, inputs[home]._storage, offset + (inputs[home]._offset & ~15))
                else:
                    x = wrap(spec, storages[home - count], offset)
                if base is not None:
                    x._view = ViewLink(link.base if (link := link_of(made[base])) else made[base], None)
                if node and output is not None:
                    x._edge = node, output
            elif isinstance(recipe, _View):
                x = made[recipe.base]
                for op, attrs, _, _ in recipe.steps:
                    x = make_view(op, x, attrs, True)
            else:
                x = recipe.tensor
            made.append(x)
        return [made[place] for place in self.places]


Finder = Callable[[Sequence[Tensor]], Tensor]


def _at(place: int, is_base: bool) -> Finder:
    def find(tensors: Sequence[Tensor]) -> Tensor:
        link = link_of(tensors[place]) if is_base else None
        return link.base if link else tensors[place]

    return find


class Recorder:
    """Fills in `Results` from a trace's own tensors, the first of which stand for the inputs."""

    def __init__(self, tensors: Sequence[Tensor], input_count: int, written: Sequence[int], known: Container[int]):
        """`written` are the inputs that have gained a history, and `known` the ids of what is older than the trace."""
        self.results, self._known = Results(input_count), known
        self._places = {x: place for place, x in enumerate(tensors[:input_count])}
        self.homes = {x._storage: place for x, place in self._places.items()}
        self.fresh: list[Tensor] = []  # one on each storage that the plan has to make
        self.shared: set[int | Storage] = set()  # the homes of the others
        self.outputs = [tensors[place] for place in written]  # of the call's node
        self.finders = [_at(place, False) for place in written]  # of those among the results of an eager call
        self.results.places = [self._place_of(x, place) for place, x in enumerate(tensors)]

    def _place_of(self, x: Tensor, root: int, is_base: bool = False) -> int:
        if x not in self._places:
            self.results._recipes.append(self._recipe_for(x, root, is_base))
            self._places[x] = len(self._places)
        return self._places[x]

    def _recipe_for(self, x: Tensor, root: int, is_base: bool) -> _Outside | _View | _Alias:
        if id(x) in self._known:
            return _Outside(x)
        if vars(x) or type(x) is not Tensor or (edge_of(x) and not grad_fn(x)):
            raise Untraceable("it returns a new leaf that requires grad, or a tensor with attributes", is_lasting=True)
        home, link = self._home_of(x), link_of(x)
        base = self._place_of(link.base, root, True) if link else None
        if link and base is not None and link.steps is not None and not _has_hooks_before(x, link.base):
            return _View(base, link.in_order())
        if edge_of(x) is None:
            return _Alias(x._spec, x._offset, home, base, None)
        self.outputs.append(x)
        self.finders.append(_at(root, is_base))
        return _Alias(x._spec, x._offset, home, base, len(self.outputs) - 1)

    def _home_of(self, x: Tensor) -> int | Storage:
        if is_traced(x) and x._storage not in self.homes:
            self.homes[x._storage] = len(self.homes)
            self.fresh.append(x)
        self.shared.add(home := self.homes.get(x._storage, x._storage))
        return home


def _has_hooks_before(view: Tensor, base: Tensor) -> bool:
    edge = edge_of(view)
    while edge and edge != base._edge:
        if edge[0].hooks or edge[0].keepers:
            return True
        edge = edge[0].edges[0]
    return False
