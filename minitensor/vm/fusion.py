"""Several ops as one call, whose intermediate results never reach memory.

An op that ends in a `map` hands its expression to the next, cast as a store would cast it. Nothing is reordered or
contracted, so the bits are those of the separate ops. Remat fuses replays this way, and a Graph its whole step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minitensor.base.op import Op, Order
from minitensor.base.spec import NUMBER_SPECS, Spec
from minitensor.vm.executor import Call, Key
from minitensor.vm.preparing import describe
from minitensor_kernels import expression
from minitensor_kernels.expression import Buffer, Expr, Late
from minitensor_kernels.operands import Assignments
from minitensor_kernels.plan import Plan

MOST_STEPS = 12  # in one call; its operands then still fit in registers


class Read(NamedTuple):
    """A tensor among an op's inputs. `memory` is a storage, or whatever stands for one."""

    memory: Any
    offset: int
    spec: Spec
    tag: Spec | None


class Term(NamedTuple):
    """An op on Reads, numbers and other Terms. One that would write in place gives a new result instead."""

    op: Op
    attrs: tuple[Any, ...]
    inputs: tuple[Any, ...]
    spec: Spec  # of its first output


class Step(NamedTuple):
    op: Op
    attrs: tuple[Any, ...]
    sources: tuple[int, ...]  # for each input an operand's place, or ~n for the result of step n
    spec: Spec


def can_give(op: Op) -> bool:
    return op.ends_in_map and op.fault is None


def can_take(op: Op, place: int) -> bool:
    return op.fault is None and not op.is_variadic and op.inputs.split()[place] in op.takes_expressions.split()


def reads_in(term: Term) -> Iterator[tuple[Read, bool]]:
    """Each with whether it is read only element by element, as the result is written or before."""
    for place, x in enumerate(term.inputs):
        if type(x) is Term:
            yield from reads_in(x)
        elif type(x) is Read:
            yield x, can_take(term.op, place)


def reads_of(call: Call, operands: Sequence[Any]) -> list[Any]:
    """From a call's flat operands, a Read or a number for each input."""
    flat = iter(operands)
    return [
        Read(next(flat), next(flat), spec, tag) if spec and not spec.is_number else next(flat)
        for spec, tag in zip(call.inputs, call.tags, strict=True)
    ]


def key_of(op: Op, attrs: tuple[Any, ...], inputs: Sequence[Any]) -> Key:
    key = [op, attrs]
    for x in inputs:
        key += (x.spec, x.tag, not x.offset & 15) if type(x) is Read else (NUMBER_SPECS[type(x)], None, True)
    return tuple(key)


def operands_of(inputs: Sequence[Any]) -> list[Any]:
    """The reverse of `reads_of`: from Reads and numbers, a call's flat operands."""
    operands: list[Any] = []
    for x in inputs:
        operands += (x.memory, x.offset) if type(x) is Read else (x,)
    return operands


def term_of(op: Op, attrs: tuple[Any, ...], inputs: Sequence[Any], spec: Spec) -> Term:
    """A call as a term. That of FUSED is the tree of its steps."""
    if op is not FUSED:
        return Term(op, attrs, tuple(inputs), spec)
    terms: list[Term] = []
    for step in attrs[0]:
        sources = tuple(inputs[place] if place >= 0 else terms[~place] for place in step.sources)
        terms.append(Term(step.op, step.attrs, sources, step.spec))
    return terms[-1]


def flatten(term: Term) -> tuple[tuple[Step, ...], list[Any]]:
    """The steps and the inputs of a FUSED call. What appears twice is read, or computed, once."""
    steps: list[Step] = []
    inputs: list[Any] = []
    _place_of(term, steps, inputs, {})
    return tuple(steps), inputs


def _place_of(x: Any, steps: list[Step], inputs: list[Any], places: dict[object, int]) -> int:
    name = id(x) if type(x) is Term else x if type(x) is Read else object()
    if name not in places and type(x) is Term:
        steps.append(Step(x.op, x.attrs, tuple([_place_of(y, steps, inputs, places) for y in x.inputs]), x.spec))
        places[name] = ~(len(steps) - 1)
    elif name not in places:
        places[name] = len(inputs)
        inputs.append(x)
    return places[name]


class _Withholding:
    """A plan that takes note of the map into one buffer, and passes everything else on."""

    def __init__(self, plan: Plan, spec: Spec) -> None:
        self._plan, self.out = plan, Buffer(spec.dtype.name, spec.shape, spec.strides, Late(()))

    def map(self, assignments: Assignments) -> None:
        if self.out not in assignments:
            return self._plan.map(assignments)
        (value,) = assignments.values()
        self.result = (value if isinstance(value, Expr) else expression.number(value)).to(self.out.dtype)
        return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)


def _fused(plan: Plan, *arguments: Any) -> None:
    *outputs, operands, steps, specs, _ = arguments
    results: list[Expr] = []
    for step in steps:
        inputs = [operands[place] if place >= 0 else results[~place] for place in step.sources]
        given = [specs[place] if place >= 0 else steps[~place].spec for place in step.sources]
        if len(results) == len(steps) - 1:
            describe(plan, step.op, outputs, inputs, given, step.attrs)
        else:
            withholding: Any = _Withholding(plan, step.spec)
            describe(withholding, step.op, [withholding.out], inputs, given, step.attrs)
            # A bare number would take the dtype of its neighbours, where a tensor of that number gives them its own.
            results.append(expression.Call(withholding.out.dtype, "cast", (withholding.result,)))


# `results` has a spec and a tag for each output of the last step.
FUSED = Op(
    "fused",
    "*operands",
    lambda operands, steps, specs, results: tuple(spec for spec, _ in results),
    _fused,
    attrs="steps specs results",
    numbers="operands",
    optional="operands",
    order=Order.ANY,
    tags=lambda steps, specs, results: tuple(tag for _, tag in results),
)


def fuse(term: Term, results: Sequence[tuple[Spec, Spec | None]]) -> tuple[tuple[Any, ...], list[Any]]:
    """The attrs and the inputs with which FUSED computes a term."""
    steps, inputs = flatten(term)
    specs = tuple(x.spec if type(x) is Read else NUMBER_SPECS[type(x)] for x in inputs)
    return (steps, specs, tuple(results)), inputs
