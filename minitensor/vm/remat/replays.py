"""Has the values that a call needs: by reading them back, or by running their recipes again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from itertools import filterfalse
from operator import attrgetter

from minitensor.vm.executor import Call
from minitensor.vm.remat.chains import as_one, chains
from minitensor.vm.remat.resident_set import ResidentSet
from minitensor.vm.remat.values import Recipe, Value, recipes_for

_is_held = attrgetter("is_held")


class Replayer:
    def __init__(self, residents: ResidentSet, prepare: Callable[[Call], Call]) -> None:
        self._residents, self._prepare = residents, prepare

    def fetch(self, values: Collection[Value]) -> None:
        """Make values resident, and keep them so until `let_go`.

        Each missing ancestor is made once, in the order of the first time, and is dropped after its last use unless a
        storage holds it. So a replay holds no more at once than the first run did with nothing saved.
        """
        residents = self._residents
        needed, reading = residents.needed, residents.transfers.reading
        is_missing = False
        for value in values:
            needed[value] = 1
            is_missing = is_missing or value.piece is None or value in reading
        if is_missing:
            recipes = recipes_for(values)
            for recipe in recipes:
                needed.update(recipe.inputs)
            for group in chains(recipes, needed):
                is_done = len(group) > 1 and self._replay_fused(group)
                for recipe in group:
                    if not is_done:
                        self._replay(recipe)
                    needed.subtract(recipe.inputs)
                    self._drop_spare(x for x in (*recipe.inputs, *recipe.outputs) if x and not needed[x])
            residents.bring_back(values)

    def let_go(self) -> None:
        needed = self._residents.needed
        self._drop_spare(list(filterfalse(_is_held, needed)))
        needed.clear()

    def _drop_spare(self, values: Iterable[Value]) -> None:
        for value in values:
            self._residents.needed.pop(value, None)
            if not value.is_held and value.recipe:
                self._residents.drop(value)

    def _replay_fused(self, group: list[Recipe]) -> bool:
        """False if all of its inputs at once would take too much of the arena."""
        residents = self._residents
        call, operands = as_one(group, self._prepare)
        inputs, made = list(dict.fromkeys(x for x in operands if type(x) is Value)), group[-1].outputs[0]
        assert made
        if sum(x.size for x in (*inputs, made, Value(call.workspace_size))) > residents.room:
            return False
        residents.bring_back(inputs)
        residents.launch(call, operands, inputs, [made])
        residents.policy.enqueue(made)
        residents.counts.replays += len(group)
        residents.counts.extra_seconds += residents.rates.seconds(call)
        return True

    def _replay(self, recipe: Recipe) -> None:
        residents = self._residents
        call, operands, inputs = recipe.call, recipe.operands, recipe.inputs
        residents.bring_back(inputs)
        if call.mutates:
            old, new = operands[0], recipe.outputs[0]
            assert new
            self._inherit(old, new, inputs)
            try:
                pinned = [new, *(x for x in inputs if x.piece and x is not old)]
                residents.launch(call, [new if x is old else x for x in operands], pinned, [])
            except BaseException:
                residents.arena.remove(new)
                raise
            made = [new]
        else:
            pairs = zip(recipe.outputs, call.allocations, strict=True)
            made = [value if value and value.piece is None else Value(nbytes) for value, (nbytes, _) in pairs]
            residents.launch(call, operands, inputs, made)
        for value in made:
            (residents.policy.enqueue if value.recipe else residents.arena.remove)(value)
        residents.counts.replays += 1
        residents.counts.extra_seconds += recipe.seconds

    def _inherit(self, old: Value, new: Value, inputs: list[Value]) -> None:
        """Give the result of a write in place the old bytes, or a copy of them if a later replay reads them too."""
        residents = self._residents
        if residents.needed[old] > 1 or old.recipe is None:
            if sum(x.size for x in (*inputs, new)) <= residents.room:
                residents.place(new, inputs)
                residents.plain.move(new.address, old.address, old.size)
                return
            residents.store(old)
            residents.counts.spills += 1
        residents.hand_over(old, new)
