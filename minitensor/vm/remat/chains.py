"""Replays that can share one pass over memory, as a batch norm, a residual add and a ReLU can."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from minitensor.vm import fusion
from minitensor.vm.executor import Call, prepared, remember
from minitensor.vm.fusion import Read, Term
from minitensor.vm.preparing import infer
from minitensor.vm.remat.values import Recipe, Value


def is_link(recipe: Recipe) -> bool:
    """Whether its result, with all of its storage, can be had as an expression."""
    call, spec = recipe.call, recipe.call.outputs[0]
    fills_storage = not call.mutates or (spec.is_contiguous and spec.extent == recipe.operands[0].nbytes)
    return fills_storage and fusion.can_give(call.op)


def chains(recipes: list[Recipe], needed: Counter[Value]) -> list[list[Recipe]]:
    """The replays in groups, in order. Within a group, only the last one's result is needed."""
    groups: dict[Recipe, list[Recipe]] = {}
    for recipe in recipes:
        group: list[Recipe] = []
        reads = fusion.reads_of(recipe.call, recipe.operands) if is_link(recipe) else []
        for value in recipe.inputs if reads else ():
            uses = [(place, x) for place, x in enumerate(reads) if type(x) is Read and x.memory is value]
            if (
                value.recipe
                and value.recipe in groups
                and needed[value] == 1
                and not value.is_held
                and len(group) + len(groups[value.recipe]) < fusion.MOST_STEPS
                and is_link(value.recipe)
                and all(fusion.can_take(recipe.call.op, place) for place, _ in uses)
                and all(x.spec is value.recipe.call.outputs[0] and not x.offset for _, x in uses)
            ):
                group += groups.pop(value.recipe)
        groups[recipe] = [*group, recipe]
    return list(groups.values())


def as_one(group: list[Recipe], prepare: Callable[[Call], Call]) -> tuple[Call, list[Any]]:
    """A call, and its operands, that gives the last result of a group."""
    terms: dict[Any, Term] = {}
    for recipe in group:
        call = recipe.call
        inputs = tuple(_substituted(x, terms) for x in fusion.reads_of(call, recipe.operands))
        terms[recipe.outputs[0]] = term = Term(call.op, call.attrs, inputs, call.outputs[0])
    tag = call.tags[0] if call.mutates else call.allocations[0][1]
    attrs, reads = fusion.fuse(term, [(term.spec, tag)])
    key = fusion.key_of(fusion.FUSED, attrs, reads)
    own = prepare, *key  # in a dry run, a real executor may replay beside the one that stands in for it
    return prepared.get(own) or remember(own, prepare(infer(key))), fusion.operands_of(reads)


def _substituted(x: Any, terms: Mapping[Any, Term]) -> Any:
    return terms.get(x.memory, x) if type(x) is Read else x
