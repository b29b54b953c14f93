"""Sums of products in Einstein's notation, as one batched matrix product for each pair of operands."""

import math
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor.base import dtypes, mode
from minitensor.base.remembering import remembered
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.forms import cast_as_for
from minitensor.ops.math import reduction
from minitensor.ops.math.matmul import BMM, bmm
from minitensor.ops.tensor.views import permute, reshape

Label = str | int  # a letter, or for a dimension under the ellipsis its negative place from the right

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Step = tuple[Callable[[Tensor, Any], Tensor], Any]  # a function of a tensor, and its other argument


class _Term(NamedTuple):
    """A tensor to come: its sizes and labels, and the steps that make it of an operand or of the latest product."""

    shape: list[int]
    labels: list[Label]
    steps: tuple[Step, ...] = ()

    def sizes(self, labels: Sequence[Label]) -> list[int]:
        return [self.shape[self.labels.index(label)] for label in labels]

    def then(self, function: Callable[[Tensor, Any], Tensor], argument: Any, labels: list[Label]) -> "_Term":
        return _Term(self.sizes(labels), labels, (*self.steps, (function, argument)))

    def ordered(self, labels: list[Label]) -> "_Term":
        return self.then(permute, tuple(map(self.labels.index, labels)), labels)

    def grouped(self, *groups: Sequence[Label]) -> tuple[Step, ...]:
        """The steps to one dimension for each group of labels."""
        labels, shape = [label for group in groups for label in group], [math.prod(self.sizes(x)) for x in groups]
        term = self if labels == self.labels else self.ordered(labels)
        return term.steps if shape == term.shape else (*term.steps, (reshape, shape))

    def summed_to(self, wanted: Sequence[Label]) -> "_Term":
        dims = [dim for dim, label in enumerate(self.labels) if label not in wanted]
        return self.then(reduction.sum, dims, [label for label in self.labels if label in wanted]) if dims else self


class _Contraction(NamedTuple):
    left: tuple[Step, ...]
    right: tuple[Step, ...]
    sums: bool


def _after(steps: Sequence[Step], x: Tensor) -> Tensor:
    for function, argument in steps:
        x = function(x, argument)
    return x


def _diagonal(x: Tensor, order: list[int]) -> Tensor:
    return x.permute(order).diagonal(0, -2, -1)


def _split(subscripts: str) -> tuple[str, str, str]:
    if not (match := _SUBSCRIPTS.fullmatch(subscripts)):
        raise RuntimeError(f"einsum: subscripts are letters and at most one ellipsis, not {subscripts!r}")
    return match[1], match[2] or "", match[3]


def _term(subscripts: str, shape: tuple[int, ...]) -> _Term:
    """An operand with its labels. Where a label repeats, only the diagonal is kept."""
    before, ellipsis, after = _split(subscripts)
    hidden = len(shape) - len(before + after)
    if hidden < 0 or (hidden and not ellipsis):
        raise RuntimeError(f"einsum: subscripts {subscripts!r} do not fit shape {list(shape)}")
    term = _Term([*shape], [*before, *range(-hidden, 0), *after])
    while repeated := [label for label in term.labels if term.labels.count(label) > 1]:
        pair = [dim for dim, label in enumerate(term.labels) if label == repeated[0]][:2]
        others = [dim for dim in range(len(term.shape)) if dim not in pair]
        if term.shape[pair[0]] != term.shape[pair[1]]:
            raise RuntimeError(f"einsum: {repeated[0]!r} in {subscripts!r} has two sizes in shape {list(shape)}")
        kept, steps = others + pair[:1], (*term.steps, (_diagonal, others + pair))
        term = _Term([term.shape[dim] for dim in kept], [term.labels[dim] for dim in kept], steps)
    return term


def _output(left: str, right: str | None, terms: Sequence[_Term]) -> list[Label]:
    hidden = sorted({label for term in terms for label in term.labels if isinstance(label, int)})
    if right is None:
        return [*hidden, *sorted(letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha())]
    before, ellipsis, after = _split(right)
    if len(set(before + after) & set(left)) < len(before + after):
        raise RuntimeError(f"einsum: each letter of the output {right!r} must appear there once, and in {left!r}")
    return [*before, *(hidden if ellipsis else ()), *after]


def _without_broadcasts(terms: Sequence[_Term]) -> list[_Term]:
    """A dimension of size 1 is dropped if its label has another size elsewhere."""
    sizes: dict[Label, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                name = label if isinstance(label, str) else "..."
                raise RuntimeError(f"einsum: {name!r} has the sizes {sizes[label]} and {size}, which do not broadcast")
    kept = [[y for y, size in zip(x.labels, x.shape, strict=True) if size == sizes.get(y, 1)] for x in terms]
    return [x if y == x.labels else x.then(reshape, x.sizes(y), y) for x, y in zip(terms, kept, strict=True)]


def _contract(a: _Term, b: _Term, wanted: Sequence[Label]) -> tuple[_Contraction, _Term]:
    a, b = a.summed_to([*wanted, *b.labels]), b.summed_to([*wanted, *a.labels])
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [label for label in shared if label in wanted], [label for label in shared if label not in wanted]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    contraction = _Contraction(a.grouped(batch, rows, summed), b.grouped(batch, summed, columns), bool(summed))
    shape = a.sizes(batch + rows) + b.sizes(columns)
    return contraction, _Term(shape, batch + rows + columns, ((reshape, shape),))


@remembered
def _planned(equation: str, *shapes: tuple[int, ...]) -> tuple[list[_Contraction], tuple[Step, ...]]:
    """How each operand after the first joins the product so far, and the steps from the last product to the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(subscripts := left.split(",")) != len(shapes):
        raise RuntimeError(f"einsum: {equation!r} names {len(subscripts)} operands, but got {len(shapes)}")
    terms = list(map(_term, subscripts, shapes))
    labels, contractions = _output(left, right if arrow else None, terms), []
    result, *rest = _without_broadcasts(terms)
    while rest:
        term = rest.pop(0)
        contraction, result = _contract(result, term, [*labels, *(label for later in rest for label in later.labels)])
        contractions.append(contraction)
    return contractions, result.summed_to(labels).ordered(labels).steps


def _product(left: Tensor, right: Tensor, sums: bool) -> Tensor:
    if not sums:
        return left * right
    if left.dtype.is_differentiable or right.dtype.is_differentiable:
        return bmm(left, right)
    # A sum may have widened one side.
    return bmm(left.long(), right.long()).to(dtypes.promote_types(left.dtype, right.dtype))


def _spelled(sublist: Sequence[Any]) -> str:
    if not all(item is ... or item in range(len(_LETTERS)) for item in sublist):
        raise ValueError(f"einsum: a subscript is an ellipsis or an integer below {len(_LETTERS)}, got {sublist}")
    return "".join("..." if item is ... else _LETTERS[item] for item in sublist)


def einsum(equation: str | Tensor, *operands: Any) -> Tensor:
    """Sum products as an equation such as "bij,bjk->bik" says. Operands are multiplied from left to right.

    They may come as one list. With no equation, each is followed by a list of integers, and the output's may come last.
    """
    if not isinstance(equation, str):
        given = equation, *operands
        output = f"->{_spelled(operands[-1])}" if operands and len(given) % 2 else ""
        equation, operands = ",".join(map(_spelled, operands[::2])) + output, given[:-1:2]
    elif len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    specs = [require_tensor("einsum", x, "an operand") for x in operands]
    contractions, last_steps = _planned(equation, *[spec.shape for spec in specs])
    if mode.current().autocast and any(spec.device.type == "cuda" for spec in specs):
        operands = tuple(cast_as_for(BMM, x)[0] for x in operands)
    result: Tensor = operands[0]
    for place, (left, right, sums) in enumerate(contractions, 1):
        result = _product(_after(left, result), _after(right, operands[place]), sums)
    return _after(last_steps, result)
