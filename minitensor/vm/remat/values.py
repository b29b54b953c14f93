"""Values, and the recipes that make them again.

A value never changes: a write in place makes a new one, which takes over the bytes. A value is wanted for as long as
a storage holds it or a recipe reads it, and a recipe for as long as it can make a value that is wanted. The two refer
to each other, so this module counts for itself, with no recursion, and undoes the links of whatever is done with.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from minitensor.memory.allocator import ALIGNMENT, Piece
from minitensor.memory.mapped_extent import MappedExtent
from minitensor.vm.backing import Backing
from minitensor.vm.executor import Call
from minitensor.vm.storage import VmStorage

SMALL = 4096  # bytes. Such results are roots, so that a kept loss holds no recipes, and no schedule follows them

_serials = itertools.count()


class Trail:
    """What the schedule knows of a storage. It passes from value to value, and outlives the last."""

    __slots__ = ("reads", "successor", "value")

    def __init__(self) -> None:
        self.reads: list[int] = []  # places in the log, in order: those of the storage that it succeeds, and its own
        self.successor: Trail | None = None  # that of the storage which plays its part in the next step
        self.value: Value | None = None


class Value:
    """It is resident if it has a `piece`, and *clean* if a copy lies off the device.

    A *root* is no activation: a weight, a gradient, or data that was copied in. It has no recipe, and a write changes
    it in place. An activation may lack a recipe too, and can then only be written out.
    """

    __slots__ = (
        "backing",
        "born",
        "entry",
        "is_held",
        "is_root",
        "loans",
        "mapping",
        "nbytes",
        "own_range",
        "piece",
        "recipe",
        "serial",
        "size",
        "stamp",
        "trail",
        "users",
    )

    def __init__(self, nbytes: int, now: float = 0.0) -> None:
        self.nbytes = nbytes
        self.size, self.serial = (nbytes + (ALIGNMENT - 1)) & -ALIGNMENT, next(_serials)
        self.piece: Piece | None = None
        self.backing: Backing | None = None
        self.recipe: Recipe | None = None
        self.users: dict[Recipe, None] = {}  # the recipes that read it
        self.is_held = self.is_root = False
        self.born = self.stamp = now  # on the tape's clock: when it was made, and when a forward op last read it
        self.entry: Any = None  # its place in the policy's queues
        self.trail = Trail() if nbytes > SMALL else None
        # For code outside the library, which needs an address that holds:
        self.loans = 0  # the arrays that can see it, which keep it resident
        self.own_range: VmStorage | None = None  # what `piece` belongs to, if that is not the arena
        self.mapping: MappedExtent | None = None  # where its bytes are for life; `piece` then only counts them

    @property
    def is_clean(self) -> bool:
        return self.backing is not None or self.mapping is not None

    @property
    def is_absent(self) -> bool:
        """Whether only a replay can give its bytes."""
        return self.piece is None and self.backing is None and self.mapping is None

    @property
    def address(self) -> int:
        place = self.mapping or self.piece
        assert place
        return place.address


class Recipe:
    """A call with its operands. An output that is no longer wanted, or no longer made this way, is None."""

    __slots__ = ("call", "dead_bytes", "depth", "inputs", "operands", "outputs", "seconds", "serial")

    def __init__(self, call: Call, operands: list[Any], inputs: list[Value], seconds: float) -> None:
        self.call, self.operands, self.inputs, self.seconds = call, operands, inputs, seconds
        self.serial = next(_serials)
        self.depth: int = 1 + max((x.recipe.depth for x in inputs if x.recipe), default=0)
        self.outputs: list[Value | None] = []
        self.dead_bytes = 0  # its share of the ancestors that no storage holds and no recipe makes


class Lineage:
    """All the recipes of a device."""

    def __init__(self) -> None:
        self.recipes = 0

    def record(self, recipe: Recipe, outputs: list[Value | None]) -> None:
        recipe.outputs = outputs
        for value in filter(None, outputs):
            value.recipe = recipe
        for value in recipe.inputs:
            value.users[recipe] = None
        self.recipes += 1

    def forget_recipe(self, value: Value) -> list[Value]:
        """Returns the ancestors that nothing wants any more."""
        unwanted, pending = [], [value]
        while pending:
            value = pending.pop()
            if (recipe := value.recipe) is None:
                continue
            value.recipe = recipe.outputs[recipe.outputs.index(value)] = None
            if not any(recipe.outputs):
                self.recipes -= 1
                for source in recipe.inputs:
                    del source.users[recipe]
                    if not source.users and not source.is_held:
                        unwanted.append(source)
                        pending.append(source)
        return unwanted


def dependants(sources: Iterable[Value]) -> Iterator[Value]:
    """What would need these values in order to be made again, as far as the first on each path that is held."""
    seen: set[Recipe] = set()
    pending = list(sources)
    while pending:
        for recipe in pending.pop().users:
            if recipe not in seen:
                seen.add(recipe)
                for value in filter(None, recipe.outputs):
                    yield value
                    if not value.is_held:
                        pending.append(value)


def recipes_for(wanted: Iterable[Value]) -> list[Recipe]:
    """The replays that make these values, in their first order."""
    found: set[Recipe] = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value.is_absent and value.recipe not in found:
            assert value.recipe, "a value that is wanted has its bytes or a recipe"
            found.add(value.recipe)
            pending += value.recipe.inputs
    return sorted(found, key=lambda recipe: recipe.serial)
