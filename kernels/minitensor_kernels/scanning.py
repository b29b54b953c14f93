"""Running totals, as every device is told of them.

A *state* is a few values that sum up a stretch of a line. Each element gives one, an associative function combines
those of two neighbouring stretches, and the outputs are made of the state of all that has been passed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minitensor_kernels import expression
from minitensor_kernels.emit import Value, Variable, select
from minitensor_kernels.expression import Buffer, Expr, Instruction, Lowered, Strided
from minitensor_kernels.operands import Assignments

Combine = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]  # from an earlier state and a later one
Formula = tuple[tuple[Instruction, ...], tuple[int, ...], tuple[int, ...]]  # with its results, and each leaf's argument
State = list[Value]


@dataclass(eq=False)
class _Argument(Strided):
    place: int


def each(function: str) -> Combine:
    """Combines states value by value, with a function of `scalar.FUNCTIONS`."""
    return lambda earlier, later: [expression.call(function, *pair) for pair in zip(earlier, later, strict=True)]


def has_memory(out: Buffer) -> bool:
    """An output has none if its op is fused with the next, which takes the expression of its last `map` instead."""
    return bool(out.address.operands)


class Scan(NamedTuple):
    outputs: list[Buffer]
    leaves: list[Strided]  # of the terms, in the outputs' shape
    formulas: tuple[Formula, Formula, Formula]  # of an element's state, of two states combined, and of the outputs
    numbers: list[list[Any]]  # of each formula
    dtypes: tuple[str, ...]  # of a state

    @staticmethod
    def of(terms: Sequence[Expr], combine: Combine, finish: Callable[..., Assignments], narrow: bool) -> "Scan":
        arguments = [_Argument(term.dtype, (), (), place) for place, term in enumerate([*terms, *terms])]
        earlier, later = arguments[: len(terms)], arguments[len(terms) :]
        assignments: Any = finish(*earlier)
        outputs, results = list(assignments), [value.to(out.dtype) for out, value in assignments.items()]
        trees = [expression.lower(values, narrow) for values in (terms, combine(earlier, later), results)]

        def formula(tree: Lowered) -> Formula:
            places = (x.place if isinstance(x, _Argument) else place for place, x in enumerate(tree.leaves))
            return tree.instructions, tree.results, tuple(places)

        leaves = [leaf.expand(outputs[0].shape) for leaf in trees[0].leaves]
        formulas = formula(trees[0]), formula(trees[1]), formula(trees[2])
        return Scan(outputs, leaves, formulas, [tree.numbers for tree in trees], tuple(term.dtype for term in terms))


class States:
    """A state that changes in a loop or a branch."""

    def __init__(self, initial: State) -> None:
        self._variables = [Variable(x) for x in initial]

    @property
    def value(self) -> State:
        return [variable.value for variable in self._variables]

    @value.setter
    def value(self, state: State) -> None:
        for variable, new in zip(self._variables, state, strict=True):
            variable.value = new


def chosen(condition: Value, new: State, old: State) -> State:
    return [select(condition, *pair) for pair in zip(new, old, strict=True)]


class Steps:
    """A scan's formulas in a kernel."""

    def __init__(
        self,
        evaluate: Callable[..., list[Value]],
        formulas: Sequence[Formula],
        numbers: Sequence[Sequence[Value]],
        lanes: int = 1,
    ) -> None:
        self._evaluate, self._formulas, self._numbers, self._lanes = evaluate, formulas, numbers, lanes

    def _results(self, which: int, arguments: Sequence[Value]) -> list[Value]:
        instructions, results, places = self._formulas[which]
        values = self._evaluate(instructions, [arguments[place] for place in places], self._numbers[which])
        return [values[result].splat(self._lanes) for result in results]

    def start(self, leaves: Sequence[Value]) -> State:
        return self._results(0, leaves)

    def combine(self, earlier: State, later: State) -> State:
        return self._results(1, [*earlier, *later])

    def finish(self, state: State) -> list[Value]:
        return self._results(2, state)

    def among_lanes(self, state: State, lane: Value, count: int, before_run: Callable[[Value, int], Value]) -> State:
        """Sklansky's scan of `count` lanes, in runs that double. Every other run takes in the one before it.

        `before_run(x, size)` is what the last lane of that one holds.
        """
        for size in (1 << level for level in range(count.bit_length() - 1)):
            state = chosen((lane & size) != 0, self.combine([before_run(x, size) for x in state], state), state)
        return state
