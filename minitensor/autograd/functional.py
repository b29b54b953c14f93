"""Derivatives of a function of tensors, at one point. Where an output does not depend on an input, they are zeros."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.autograd import engine
from minitensor.base import mode
from minitensor.core.batching import level_of
from minitensor.core.history import detach, requires_grad_
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.core.views import edge_of
from minitensor.ops.tensor.creation import eye, zeros_like
from minitensor.ops.tensor.joining import stack

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Function = Callable[..., Any]
Tensors = Tensor | tuple[Tensor, ...]


def _check_vectors(name: str, vectors: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    given, wanted = ([list(require_tensor(name, x, "each vector").shape) for x in xs] for xs in (vectors, tensors))
    if given != wanted:
        raise RuntimeError(f"{name}: expected vectors of shapes {wanted}, got {given}")


def pulled_back(
    name: str,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    vectors: Sequence[Tensor],
    create_graph: bool,
    retain_graph: bool = True,
) -> list[Tensor]:
    """The vectors, one for each output, times the Jacobian."""
    _check_vectors(name, vectors, outputs)
    # Gradient rules write into zeros that are like the gradient, so in a `vmap` it must be batched as its output is.
    pairs = [(y, zeros_like(y) + v if level_of(y) else v) for y, v in zip(outputs, vectors, strict=True) if edge_of(y)]
    if not pairs:
        return [zeros_like(x) for x in inputs]
    roots, seeds = zip(*pairs, strict=True)
    grads = engine.grad(roots, inputs, seeds, retain_graph or create_graph, create_graph, allow_unused=True)
    return [
        zeros_like(x) if g is None else g if create_graph else detach(g) for x, g in zip(inputs, grads, strict=True)
    ]


def pushed_forward(
    name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor], vectors: Sequence[Tensor], create_graph: bool
) -> list[Tensor]:
    """The Jacobian times the vectors, one for each input: the derivative of backward, which is linear in its seeds."""
    _check_vectors(name, vectors, inputs)
    seeds = [zeros_like(y, requires_grad=True) for y in outputs]
    grads = mode.call_using(functools.partial(pulled_back, name, outputs, inputs, seeds, True), grad_enabled=True)
    return pulled_back(name, grads, seeds, vectors, create_graph)


def _as_tuple(name: str, what: str, values: Any) -> tuple[Tensor, ...]:
    tensors = values if isinstance(values, tuple) else (values,)
    for x in tensors:
        require_tensor(name, x, what)
    return tensors


class _Point:
    """A function's value, with a history that starts at its inputs."""

    def __init__(self, name: str, func: Function, inputs: Tensors, create_graph: bool) -> None:
        self._name, self._given, self._create_graph = name, inputs, bool(create_graph)
        with mode.using(grad_enabled=True):
            self.inputs = [
                x.view_as(x) if create_graph and edge_of(x) else requires_grad_(detach(x))
                for x in _as_tuple(name, "each input", inputs)
            ]
            self._result = func(*self.inputs)
        self.outputs = _as_tuple(name, "each output of the function", self._result)

    def like_inputs(self, values: Sequence[Any]) -> Any:
        return tuple(values) if isinstance(self._given, tuple) else values[0]

    def like_outputs(self, values: Sequence[Any]) -> Any:
        return tuple(values) if isinstance(self._result, tuple) else values[0]

    def value(self) -> Any:
        return self.like_outputs([y if self._create_graph else detach(y) for y in self.outputs])

    def vectors(self, v: Tensors | None, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if v is not None:
            return _as_tuple(self._name, "v", v)
        if len(tensors) != 1 or tensors[0].numel() != 1:
            raise RuntimeError(f"{self._name}: v can be left out only where it would be a single number")
        return [tensors[0].new_ones(tensors[0].shape)]

    def gradient(self) -> list[Tensor]:
        if isinstance(self._result, tuple) or self._result.numel() != 1:
            raise RuntimeError(f"{self._name}: the function must return one tensor, of a single element")
        return pulled_back(self._name, self.outputs, self.inputs, self.vectors(None, self.outputs), True)

    def jacobian_of(self, y: Tensor) -> Any:
        units = eye(y.numel(), dtype=y.dtype, device=y.device)
        rows = [pulled_back(self._name, [y], self.inputs, [unit.view(y.shape)], self._create_graph) for unit in units]
        with mode.using(grad_enabled=self._create_graph):
            blocks = [stack([row[at] for row in rows]) if rows else x.new_zeros(0) for at, x in enumerate(self.inputs)]
            return self.like_inputs(
                [block.view(y.shape + x.shape) for block, x in zip(blocks, self.inputs, strict=True)]
            )


def vjp(func: Function, inputs: Tensors, v: Tensors | None = None, create_graph: bool = False) -> tuple[Any, Any]:
    """The function's value, and `v` times its Jacobian."""
    at = _Point("vjp", func, inputs, create_graph)
    return at.value(), at.like_inputs(
        pulled_back("vjp", at.outputs, at.inputs, at.vectors(v, at.outputs), create_graph)
    )


def jvp(func: Function, inputs: Tensors, v: Tensors | None = None, create_graph: bool = False) -> tuple[Any, Any]:
    """The function's value, and its Jacobian times `v`."""
    at = _Point("jvp", func, inputs, create_graph)
    product = pushed_forward("jvp", at.outputs, at.inputs, at.vectors(v, at.inputs), create_graph)
    return at.value(), at.like_outputs(product)


def jacobian(func: Function, inputs: Tensors, create_graph: bool = False, *, vectorize: bool = False) -> Any:
    """For each output and each input, a block of shape `output.shape + input.shape`.

    It takes a backward pass for each element of the outputs, whatever `vectorize` is. `func.jacrev` batches them.
    """
    at = _Point("jacobian", func, inputs, create_graph)
    return at.like_outputs([at.jacobian_of(y) for y in at.outputs])


def hessian(func: Function, inputs: Tensors, create_graph: bool = False, *, vectorize: bool = False) -> Any:
    """The `jacobian` of the gradient of a function that returns one number."""
    at = _Point("hessian", func, inputs, create_graph)
    return at.like_inputs([at.jacobian_of(gradient) for gradient in at.gradient()])


def vhp(func: Function, inputs: Tensors, v: Tensors | None = None, create_graph: bool = False) -> tuple[Any, Any]:
    """The value of a function that returns one number, and `v` times its Hessian."""
    at = _Point("vhp", func, inputs, create_graph)
    return at.value(), at.like_inputs(
        pulled_back("vhp", at.gradient(), at.inputs, at.vectors(v, at.inputs), create_graph)
    )


def hvp(func: Function, inputs: Tensors, v: Tensors | None = None, create_graph: bool = False) -> tuple[Any, Any]:
    """The value of a function that returns one number, and its Hessian times `v`."""
    at = _Point("hvp", func, inputs, create_graph)
    product = pushed_forward("hvp", at.gradient(), at.inputs, at.vectors(v, at.inputs), create_graph)
    return at.value(), at.like_inputs(product)
