"""Sums of products in Einstein's notation, as one batched matrix product for each pair of operands."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.forms import cast_as_for
from minitensor.ops.math.matmul import BMM, bmm

Label = str | int  # a letter, or for a dimension under the ellipsis its negative place from the right

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def sizes(self, labels: Sequence[Label]) -> list[int]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[Label]) -> Tensor:
        return self.tensor.permute([self.labels.index(label) for label in labels])

    def grouped(self, *groups: Sequence[Label]) -> Tensor:
        """With one dimension for each group of labels."""
        ordered = self.ordered([label for group in groups for label in group])
        return ordered.reshape([math.prod(self.sizes(group)) for group in groups])

    def summed_to(self, wanted: Sequence[Label]) -> "_Term":
        dims = [dim for dim, label in enumerate(self.labels) if label not in wanted]
        total = self.tensor.sum(dims) if dims else self.tensor
        return _Term(total, [label for label in self.labels if label in wanted])


def _split(subscripts: str) -> tuple[str, str, str]:
    if not (match := _SUBSCRIPTS.fullmatch(subscripts)):
        raise RuntimeError(f"einsum: subscripts are letters and at most one ellipsis, not {subscripts!r}")
    return match[1], match[2] or "", match[3]


def _term(subscripts: str, x: Tensor) -> _Term:
    """An operand with its labels. Where a label repeats, only the diagonal is kept."""
    before, ellipsis, after = _split(subscripts)
    hidden = require_tensor("einsum", x, "an operand").ndim - len(before + after)
    if hidden < 0 or (hidden and not ellipsis):
        raise RuntimeError(f"einsum: subscripts {subscripts!r} do not fit shape {list(x.shape)}")
    term = _Term(x, [*before, *range(-hidden, 0), *after])
    while repeated := [label for label in term.labels if term.labels.count(label) > 1]:
        pair = [dim for dim, label in enumerate(term.labels) if label == repeated[0]][:2]
        others = [dim for dim in range(term.tensor.ndim) if dim not in pair]
        squares = term.tensor.permute(others + pair)
        if squares.shape[-1] != squares.shape[-2]:
            raise RuntimeError(f"einsum: {repeated[0]!r} in {subscripts!r} has two sizes in shape {list(x.shape)}")
        diagonal = squares.flatten(-2)[..., :: squares.shape[-1] + 1]
        term = _Term(diagonal, [term.labels[dim] for dim in others + pair[:1]])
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
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                name = label if isinstance(label, str) else "..."
                raise RuntimeError(f"einsum: {name!r} has the sizes {sizes[label]} and {size}, which do not broadcast")
    kept = [[y for y, size in zip(labels, x.shape, strict=True) if size == sizes.get(y, 1)] for x, labels in terms]
    return [_Term(term.tensor.view(term.sizes(labels)), labels) for term, labels in zip(terms, kept, strict=True)]


def _contract(a: _Term, b: _Term, wanted: Sequence[Label]) -> _Term:
    a, b = a.summed_to([*wanted, *b.labels]), b.summed_to([*wanted, *a.labels])
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [label for label in shared if label in wanted], [label for label in shared if label not in wanted]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    left, right = a.grouped(batch, rows, summed), b.grouped(batch, summed, columns)
    if not summed:
        product = left * right
    elif left.dtype.is_differentiable or right.dtype.is_differentiable:
        product = bmm(left, right)
    else:  # a sum may have widened one side
        product = bmm(left.long(), right.long()).to(dtypes.promote_types(left.dtype, right.dtype))
    return _Term(product.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)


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
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(subscripts := left.split(",")) != len(operands):
        raise RuntimeError(f"einsum: {equation!r} names {len(subscripts)} operands, but got {len(operands)}")
    terms = list(map(_term, subscripts, operands))
    labels = _output(left, right if arrow else None, terms)
    if any(x.device.type == "cuda" for x, _ in terms):
        terms = [_Term(cast_as_for(BMM, x)[0], names) for x, names in terms]
    result, *rest = _without_broadcasts(terms)
    while rest:
        term = rest.pop(0)
        result = _contract(result, term, [*labels, *(label for later in rest for label in later.labels)])
    return result.summed_to(labels).ordered(labels)
