"""How long values and recipes last: what storages hold, and what stays for the sake of the recipes that read it."""

from __future__ import annotations

from itertools import islice

from minitensor.vm.remat.replays import Replayer
from minitensor.vm.remat.resident_set import ResidentSet
from minitensor.vm.remat.values import Recipe, Value, dependants

_MOST_DEPTH = 1024  # of a chain of recipes, so that `x = f(x)` can go on for ever
# When a value is let go, this many of its dependants are looked at, and more in proportion to the bytes at stake.
_GLANCE, _BYTES_PER_LOOK = 32, 1024


class Lifetimes:
    def __init__(self, residents: ResidentSet, replayer: Replayer) -> None:
        self._residents, self._replayer = residents, replayer

    def hold(self, value: Value, is_root: bool) -> None:
        value.is_held, value.is_root = True, is_root
        if value.trail:
            value.trail.value = value

    def record(self, recipe: Recipe | None, outputs: list[Value]) -> None:
        droppable = [None if value.is_root else value for value in outputs]
        if recipe and recipe.depth <= _MOST_DEPTH and any(droppable):
            self._residents.lineage.record(recipe, droppable)
        for value in outputs:
            self._residents.policy.enqueue(value)

    def let_go(self, value: Value) -> None:
        residents = self._residents
        value.is_held = value.is_root = False
        if value.trail:
            value.trail.value = None
        if not value.users:
            residents.discard(value)
            if value.recipe:
                residents.forget_recipe(value)
        elif value.recipe:
            residents.drop(value)
            if value.recipe.dead_bytes:
                self._pass_on(value, value.recipe.dead_bytes)
        else:
            is_stored = value.backing is not None and value not in residents.transfers.writing
            (residents.drop if is_stored else residents.policy.enqueue)(value)
            self._pass_on(value, value.size)

    def _pass_on(self, value: Value, dead_bytes: int) -> None:
        """These bytes now stay only for the sake of the value's dependants, and are shared out among their recipes.

        Once the dependants would take no more room standing alone, they lose those recipes. So a running sum never
        keeps more of its old terms than its own size.
        """
        most = _GLANCE + dead_bytes // _BYTES_PER_LOOK
        if len(nearby := list(islice(dependants([value]), most))) == most:
            return
        held = [x for x in nearby if x.is_held]
        recipes = {x.recipe for x in held if x.recipe}
        is_worth_it = sum(x.size for x in held) <= dead_bytes + sum(recipe.dead_bytes for recipe in recipes)
        if is_worth_it and not any(x.is_absent for x in held):
            for dependant in held:
                self._residents.forget_recipe(dependant)
        else:
            for recipe in recipes:
                recipe.dead_bytes += dead_bytes // len(recipes)

    def _cut_loose(self, value: Value) -> None:
        """Have its bytes, and no recipe."""
        if value.is_absent:
            self._replayer.fetch([value])
            self._replayer.let_go()
        self._residents.forget_recipe(value)

    def make_root(self, value: Value) -> None:
        if not value.is_root:
            self._cut_loose(value)
            value.is_root = True
            self._residents.policy.enqueue(value)

    def spare_dependants(self, targets: list[Value]) -> None:
        """What has no recipe is lost once it is overwritten, so nothing may depend on it then.

        That goes for the other targets too, as one that depends on it is about to lose its own recipe.
        """
        used = [x for x in targets if x.users]
        if any(x.recipe is None for x in used):
            for value in sorted((x for x in dependants(used) if x.is_held), key=lambda x: x.serial):
                self._cut_loose(value)

    def before_unseen_writes(self, values: list[Value]) -> None:
        for value in values:
            self.make_root(value)
        self.spare_dependants(values)
