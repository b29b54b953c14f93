"""Derivatives of functions. They leave every `grad` alone, and compose with each other and with `vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.autograd.functional import pulled_back, pushed_forward
from minitensor.base import mode
from minitensor.base.nesting import leaves, map_leaves, refilled
from minitensor.core.history import detach, requires_grad_
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.core.views import edge_of
from minitensor.func.mapping import vmap
from minitensor.ops.tensor.creation import eye

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


class _Recording:
    """One run of a function, on stand-ins for the arguments that it is to be differentiated by."""

    def __init__(self, name: str, func: Function, primals: Sequence[Any], has_aux: bool) -> None:
        self.name, self.primals, is_enabled = name, tuple(primals), mode.current().grad_enabled
        self.inputs = [_stand_in(name, x) for x in leaves(self.primals)]
        own = {x._edge[0] for x in self.inputs if x._edge and x.is_leaf}
        result = mode.call_using(functools.partial(func, *refilled(self.primals, self.inputs)), grad_enabled=True)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError(f"{name}: with has_aux, the function must return a tuple (output, aux)")
        self.outputs = leaves(result[0] if has_aux else result)
        for x in self.outputs:
            require_tensor(name, x, "each output of the function")
        # Unless something else needs a gradient too, the results need no history.
        self._keeps_history = is_enabled and _leads_beyond(own, leaves(result))
        if not self._keeps_history:
            result = map_leaves(lambda x: detach(x) if isinstance(x, Tensor) else x, result)
        self.output = result[0] if has_aux else result
        self.aux: tuple[Any, ...] = result[1:] if has_aux else ()

    def _records(self, vectors: Sequence[Tensor]) -> bool:
        return mode.current().grad_enabled and (self._keeps_history or any(map(edge_of, vectors)))

    def backward(self, cotangents: Any, retain_graph: bool = True) -> tuple[Any, ...]:
        vectors = leaves(cotangents)
        grads = pulled_back(self.name, self.outputs, self.inputs, vectors, self._records(vectors), retain_graph)
        return refilled(self.primals, grads)

    def forward(self, tangents: Any) -> Any:
        vectors = leaves(tangents)
        return refilled(
            self.output, pushed_forward(self.name, self.outputs, self.inputs, vectors, self._records(vectors))
        )


def _stand_in(name: str, x: Tensor) -> Tensor:
    require_tensor(name, x, "each argument to differentiate by")
    return x.view_as(x) if mode.current().grad_enabled and edge_of(x) else requires_grad_(detach(x))


def _leads_beyond(own: set[Any], results: Sequence[Any]) -> bool:
    """Whether their history has any leaf but these."""
    unvisited, seen = [edge_of(x) for x in results if isinstance(x, Tensor)], set(own)
    while unvisited:
        if (edge := unvisited.pop()) and edge[0] not in seen:
            if not edge[0].edges:
                return True
            seen.add(edge[0])
            unvisited += edge[0].edges
    return False


def _recorded(name: str, func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any) -> _Recording:
    places = [argnums] if isinstance(argnums, int) else list(argnums)
    if not places or not all(type(place) is int and -len(args) <= place < len(args) for place in places):
        raise RuntimeError(f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments")
    if len(places := [place % len(args) for place in places]) > len(set(places)):
        raise RuntimeError(f"{name}: argnums {argnums} names an argument twice")

    def of_chosen(*chosen: Any) -> Any:
        given = dict(zip(places, chosen, strict=True))
        return func(*(given.get(*each) for each in enumerate(args)), **kwargs)

    return _Recording(name, of_chosen, [args[place] for place in places], has_aux)


def _per_argnum(argnums: Argnums, results: tuple[Any, ...]) -> Any:
    return results[0] if isinstance(argnums, int) else results


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the pair of `grad(func)` and `func`, from one run."""

    @functools.wraps(func, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        run = _recorded("grad", func, argnums, has_aux, args, kwargs)
        if not isinstance(run.output, Tensor) or run.output.ndim:
            found = run.output._spec if isinstance(run.output, Tensor) else type(run.output).__name__
            raise RuntimeError(f"grad: the function must return a 0-dim tensor, not {found}; see jacrev and vjp")
        grads = run.backward(run.output.new_ones(()), retain_graph=False)
        return _per_argnum(argnums, grads), (run.output, *run.aux) if has_aux else run.output

    return both


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `func`'s 0-dim result, nested as the arguments at `argnums` are.

    With `has_aux`, `func` returns `(result, aux)`, and the new function `(gradient, aux)`.
    """
    both = grad_and_value(func, argnums, has_aux)

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        grads, value = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from the gradient of that to those of the primals."""
    run = _Recording("vjp", func, primals, has_aux)
    return run.output, run.backward, *run.aux


def jvp(func: Function, primals: tuple[Any, ...], tangents: tuple[Any, ...], *, has_aux: bool = False) -> Any:
    """`func(*primals)`, and its derivative in the direction of `tangents`. That takes two backward passes."""
    if not isinstance(primals, tuple) or not isinstance(tangents, tuple):
        raise RuntimeError("jvp: primals and tangents must be tuples, with an item for each argument")
    run = _Recording("jvp", func, primals, has_aux)
    return run.output, run.forward(tangents), *run.aux


def _unit_vectors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each tensor, its part of a batch in which each sample has a one for another element of any of them."""
    counts = [x.numel() for x in tensors]
    parts = eye(sum(counts), device=tensors[0].device).split(counts, 1)
    return [part.reshape(len(part), *x.shape).to(x.device, x.dtype) for part, x in zip(parts, tensors, strict=True)]


def _jacobian(name: str, func: Function, argnums: Argnums, has_aux: bool, blocks_of: Function) -> Function:
    """`blocks_of(run)` gives a row for each output, with a block for each input."""

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        run, rows = _recorded(name, func, argnums, has_aux, args, kwargs), []
        for y, row in zip(run.outputs, blocks_of(run), strict=True):
            blocks = [block.reshape(y.shape + x.shape) for block, x in zip(row, run.inputs, strict=True)]
            rows.append(_per_argnum(argnums, refilled(run.primals, blocks)))
        return (refilled(run.output, rows), *run.aux) if has_aux else refilled(run.output, rows)

    return jacobian


def jacrev(func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """A function that gives the Jacobian of `func`, from a backward pass that is batched over its outputs' elements."""

    def blocks_of(run: _Recording) -> Any:
        columns = vmap(run.backward, chunk_size=chunk_size)(_unit_vectors(run.outputs))
        return zip(*(column.split([y.numel() for y in run.outputs]) for column in leaves(columns)), strict=True)

    return _jacobian("jacrev", func, argnums, has_aux, blocks_of)


def jacfwd(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `jacrev`, but batched over the inputs' elements, which costs less if they are the fewer."""

    def blocks_of(run: _Recording) -> Any:
        rows = vmap(run.forward, out_dims=-1)(_unit_vectors(run.inputs))
        return [row.split([x.numel() for x in run.inputs], -1) for row in leaves(rows)]

    return _jacobian("jacfwd", func, argnums, has_aux, blocks_of)


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """A function that gives the second derivatives of `func`."""
    return jacrev(jacrev(func, argnums), argnums)
