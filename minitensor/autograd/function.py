"""Ops that users define, with a gradient of their own."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from minitensor.autograd.batched import with_wholes_recorded
from minitensor.base import mode
from minitensor.core import history
from minitensor.core.batching import innermost
from minitensor.core.node import Edge, Node, already_released
from minitensor.core.saved import Saved, save
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.core.views import ViewLink, check_recordable_write, edge_of, link_of, record_write


def _among(tensor: object, tensors: Sequence[object]) -> bool:
    return any(tensor is other for other in tensors)


class FunctionCtx:
    """What `forward` leaves for `backward`. Keep tensors with `save_for_backward`, and the rest as attributes."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: Sequence[Tensor | None] = ()
        self._dirty: Sequence[Tensor] = ()
        self._non_differentiable: Sequence[Tensor] = ()
        self._materialize_grads = True
        self._node: weakref.ref[_FunctionNode] | None = None  # weak, as the node holds this object

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for place, tensor in enumerate(tensors):
            if tensor is not None:
                require_tensor("save_for_backward", tensor, f"argument {place}")
        self._to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keeps nothing: `func.jvp` differentiates `backward`, and never calls a Function's own `jvp`."""

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._node is None:
            return tuple(self._to_save)
        if (node := self._node()) is None:
            raise RuntimeError("saved_tensors: they were freed with the outputs of the Function")
        if node.saved is None:
            raise already_released(node)
        return tuple(saved and saved.unpack(node, f"saved tensor {place}") for place, saved in enumerate(node.saved))

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare inputs that `forward` changes in place. It must return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare outputs that have no gradient."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None instead of zeros for an output that received no gradient."""
        self._materialize_grads = value


class _FunctionNode(Node):
    __slots__ = ("context", "function", "is_tensor", "saved")

    returns_fresh_gradients = False
    is_opaque = True

    def __init__(
        self,
        function: type[Function],
        context: FunctionCtx,
        args: Sequence[Any],
        edges: Sequence[Edge | None],
        outputs: Sequence[Any],
    ) -> None:
        super().__init__(edges, [x._spec if isinstance(x, Tensor) else None for x in outputs])
        self.function, self.context = function, context
        self.is_tensor = [isinstance(x, Tensor) for x in args]
        self.saved: list[Saved | None] | None = []

    def name(self) -> str:
        return f"{self.function.__name__}Backward"

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def backward(self, grads: Sequence[Tensor | None], needs: Sequence[bool]) -> Sequence[Tensor | None]:
        if self.context._materialize_grads:
            some: Any = next(grad for grad in grads if grad is not None)
            grads = [
                some.new_zeros(spec.shape, dtype=spec.dtype, device=spec.device) if grad is None and spec else grad
                for grad, spec in zip(grads, self.specs, strict=True)
            ]
        answer = self.function.backward(self.context, *grads)
        results = list(answer) if isinstance(answer, tuple | list) else [answer]
        while len(results) > len(needs) and results[-1] is None:
            results.pop()
        if len(results) != len(needs):
            raise RuntimeError(f"{self.name()} returned {len(results)} gradients for {len(needs)} inputs")
        for place, result in enumerate(results):
            if result is not None:
                require_tensor(self.name(), result, f"gradient {place}")
                if not self.is_tensor[place]:
                    raise RuntimeError(f"{self.name()} returned a gradient for input {place}, which is not a tensor")
        return results


class Function:
    """Subclass it with static methods `forward(ctx, *args)` and `backward(ctx, *grads)`, and call `apply`.

    `backward` gets a gradient for each output, and returns one, or None, for each argument. If `setup_context(ctx,
    inputs, output)` is defined, `forward` takes no `ctx`.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("a Function must define backward to be differentiated")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        separate_setup = cls.setup_context is not Function.setup_context
        if kwargs or separate_setup:
            bound = inspect.signature(cls.forward).bind(*(() if separate_setup else (None,)), *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[not separate_setup :], bound.kwargs
        recording = mode.current().grad_enabled
        for name, x in kwargs.items():
            if recording and isinstance(x, Tensor) and edge_of(x):
                raise TypeError(f"{cls.__name__}: {name} requires grad, but a keyword-only argument gets no gradient")
        edges = [edge_of(x) if recording and isinstance(x, Tensor) else None for x in args]
        context = FunctionCtx(tuple(edge is not None for edge in edges))
        with mode.using(grad_enabled=False, inside="function" if recording else mode.current().inside):
            if separate_setup:
                result = cls.forward(*args, **kwargs)
                cls.setup_context(context, args, result)
            else:
                result = cls.forward(context, *args, **kwargs)
        for tensor in context._dirty:
            tensor._storage.version += 1  # it may have been written through NumPy
            if region := mode.current().region:
                region.note((cls,), (tensor,), (tensor,), True)
        outputs = result if isinstance(result, tuple) else (result,)
        if any(edges):
            results = _record(_FunctionNode(cls, context, args, edges, outputs), args, outputs)
        else:
            results = [_without_history(output, context) for output in outputs]
        return tuple(results) if isinstance(result, tuple) else results[0]


def _without_history(output: Any, context: FunctionCtx) -> Any:
    """`forward` may hand back a tensor that has a history, such as an input. A dirty one keeps its identity."""
    is_recorded = isinstance(output, Tensor) and edge_of(output) is not None
    return history.detach(output) if is_recorded and not _among(output, context._dirty) else output


def _record(node: _FunctionNode, args: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    context = node.context
    if on_node := mode.current().interceptor.on_node:
        on_node(node)
    for tensor in context._dirty:
        if not _among(tensor, args) or not _among(tensor, outputs):
            raise RuntimeError(f"{node.function.__name__}: a tensor marked dirty must be both an input and an output")
        check_recordable_write(node.function.__name__, tensor)

    def differentiable(x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype.is_differentiable and not _among(x, context._non_differentiable)

    if innermost((*args, *outputs)):
        outputs = _on_recorded_wholes(node, args, outputs, differentiable)

    def origin(tensor: Tensor) -> Edge | int | None:
        if _among(tensor, context._dirty) or not _among(tensor, args):
            for index, output in enumerate(outputs):
                if tensor is output and differentiable(output):
                    return index
        return edge_of(tensor)

    def recorded(index: int, output: Any) -> Any:
        if _among(output, context._dirty):
            if differentiable(output):
                record_write(output, (node, index))
            elif edge_of(output):
                history.detach_(output)
            return output
        if not differentiable(output):
            return history.detach(output) if isinstance(output, Tensor) else output
        result = history.detach(output)
        result._edge = node, index
        for x in (*args, *results):
            if isinstance(x, Tensor) and x._storage is output._storage:
                link = link_of(x)
                result._view = ViewLink(link.base if link else x, None)
                break
        return result

    hooks = mode.current().saved_hooks
    node.saved = [None if tensor is None else save(tensor, origin(tensor), hooks) for tensor in context._to_save]
    results: list[Any] = [None] * len(outputs)
    # Dirty ones go first, so that an output that views one starts from its new history.
    for index in sorted(range(len(outputs)), key=lambda index: not _among(outputs[index], context._dirty)):
        results[index] = recorded(index, outputs[index])
    context._node = weakref.ref(node)
    context._to_save = context._dirty = context._non_differentiable = ()
    return results


def _on_recorded_wholes(
    node: _FunctionNode, args: Sequence[Any], outputs: Sequence[Any], differentiable: Callable[[Any], bool]
) -> list[Any]:
    """Inside `vmap`, the outputs that are to take the place of `forward`'s own, among the saved tensors too."""
    context = node.context
    if context._dirty:
        raise NotImplementedError(f"vmap: {node.function.__name__} marks an input as dirty, which is not supported")
    recorded = with_wholes_recorded(node, args, [x if differentiable(x) else None for x in outputs])
    replacements = {id(old): new for old, new in zip(outputs, recorded, strict=True) if new is not None}
    context._to_save = [x if _among(x, args) else replacements.get(id(x), x) for x in context._to_save]
    return [old if new is None else new for old, new in zip(outputs, recorded, strict=True)]


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `backward` that autograd cannot see into, so that differentiating it is an error and not a wrong zero."""

    class OnceDifferentiable(Function):
        @staticmethod
        def forward(_: Any, context: Any, anchor: Tensor, *grads: Any) -> Any:
            answer = backward(context, *grads)
            return tuple(answer) if isinstance(answer, list) else answer

        @staticmethod
        def backward(ctx: Any, *grad_outputs: Any) -> Any:
            raise RuntimeError(f"{backward.__qualname__} is marked once_differentiable, and was differentiated")

    @functools.wraps(backward)
    def wrapper(ctx: Any, *grads: Any) -> Any:
        # The gradients may depend on any of the Function's inputs, and the anchor puts the error on the way to each.
        anchor = history.detach(next(grad for grad in grads if grad is not None))
        anchor._edge = ctx._node(), 0
        return OnceDifferentiable.apply(ctx, anchor, *grads)

    return wrapper
