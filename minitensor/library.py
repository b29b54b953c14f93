"""Ops that users register by name, with a function for each device, for meta, and for the gradient."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from minitensor.autograd.function import Function
from minitensor.base import devices
from minitensor.core.tensor import Tensor

__all__ = ["CustomOpDef", "custom_op", "ops", "register_autograd", "register_fake", "register_kernel"]

Kernel = Callable[..., Any]
DeviceTypes = str | Sequence[str] | None

_registered: dict[str, CustomOpDef] = {}


class CustomOpDef:
    """What `custom_op` makes of a function. Autograd sees a call as one step, whose gradient must be registered."""

    def __init__(self, name: str, fn: Kernel, mutates_args: Iterable[str], device_types: DeviceTypes) -> None:
        functools.update_wrapper(self, fn)
        self._name, self._signature = name, inspect.signature(fn)
        self._mutated = list(self._signature.parameters if mutates_args == "unknown" else mutates_args)
        if unknown := [x for x in self._mutated if x not in self._signature.parameters]:
            raise ValueError(f"custom_op: mutates_args names {unknown}, which {name} does not take")
        self._kernels: dict[str | None, Kernel] = {}  # by the type of device; None is for any but meta
        self._backward: Kernel | None = None
        self._setup_context: Kernel | None = None
        self._step: type[Function] = type(name, (_Step,), {})
        self.register_kernel(device_types, fn)

    def __repr__(self) -> str:
        return f"<CustomOpDef({self._name})>"

    @property
    def default(self) -> CustomOpDef:
        """The op itself, as it has no overloads."""
        return self

    def register_kernel(self, device_types: DeviceTypes, fn: Kernel | None = None, /) -> Any:
        """Use `fn` on these types of device, or with None on all that have no other. Without `fn`, a decorator."""
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        kinds = [device_types] if device_types is None or isinstance(device_types, str) else device_types
        self._kernels.update(dict.fromkeys(kinds, fn))
        return fn

    def register_fake(self, fn: Kernel, /) -> Any:
        """Use `fn` on the meta device. It only has to give outputs of the right shapes and dtypes."""
        return self.register_kernel("meta", fn)

    def register_autograd(self, backward: Kernel, /, *, setup_context: Kernel | None = None) -> None:
        """Give the op a gradient. The two functions are as those of an `autograd.Function`."""
        if self._mutated:
            raise RuntimeError(f"register_autograd: {self._name} writes to its arguments, so it cannot have a gradient")
        self._backward, self._setup_context = backward, setup_context

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        call = _Call(self, bound.args, bound.kwargs)
        flat = self._step.apply(call, *_flat(bound.args, call.input_counts))
        outputs = _nested(flat, call.output_counts)
        return outputs if call.gives_tuple else outputs[0]

    def _kernel_for(self, arguments: Sequence[Any]) -> Kernel:
        kinds = {x.device.type for x in arguments if isinstance(x, Tensor)}
        kinds = kinds or {x.type for x in arguments if isinstance(x, devices.device)}
        kind = next((x for x in ("meta", "cuda") if x in kinds), "cpu")
        if kernel := self._kernels.get(kind, None if kind == "meta" else self._kernels.get(None)):
            return kernel
        remedy = "register_fake" if kind == "meta" else "register_kernel"
        raise NotImplementedError(f"{self._name}: it has no function for the {kind} device; see library.{remedy}")


def _counts(values: Sequence[Any]) -> list[int | None]:
    """The length of each list of tensors, and None for any other value."""
    return [len(x) if isinstance(x, list | tuple) and any(isinstance(y, Tensor) for y in x) else None for x in values]


def _flat(values: Sequence[Any], counts: Sequence[int | None]) -> Iterator[Any]:
    for value, count in zip(values, counts, strict=True):
        yield from [value] if count is None else [None] * count if value is None else value


def _nested(flat: Iterable[Any], counts: Sequence[int | None]) -> tuple[Any, ...]:
    items = iter(flat)
    return tuple(next(items) if count is None else list(itertools.islice(items, count)) for count in counts)


class _Call:
    """How one call's lists of tensors were spread out, as a `Function` sees only tensors that stand alone."""

    def __init__(self, op: CustomOpDef, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.op, self.keywords, self.input_counts = op, keywords, _counts(args)
        self.output_counts: list[int | None] = []
        self.gives_tuple = False
        if names := [name for name, x in keywords.items() if isinstance(x, Tensor)]:
            raise TypeError(f"{op._name}: {names[0]} is keyword-only, so it cannot be a tensor")


class _Step(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *flat: Any) -> Any:
        op, inputs = call.op, _nested(flat, call.input_counts)
        output = op._kernel_for([*flat, *call.keywords.values()])(*inputs, **call.keywords)
        call.gives_tuple = isinstance(output, tuple)
        outputs = output if call.gives_tuple else (output,)
        call.output_counts, ctx._call = _counts(outputs), call
        needs = ctx.needs_input_grad[1:]
        ctx.needs_input_grad = _nested(needs, call.input_counts)
        if op._setup_context and any(needs):
            keywords = {"keyword_only_inputs": call.keywords} if call.keywords else {}
            op._setup_context(ctx=ctx, inputs=inputs, output=output, **keywords)
        return tuple(_flat(outputs, call.output_counts))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        call = ctx._call
        if call.op._backward is None:
            raise RuntimeError(f"{call.op._name} has no gradient; give it one with library.register_autograd")
        answer = call.op._backward(ctx, *_nested(grads, call.output_counts))
        results = answer if isinstance(answer, tuple) else (answer,)
        if len(results) != len(call.input_counts):
            raise RuntimeError(
                f"{call.op._name}: backward returned {len(results)} gradients for {len(call.input_counts)} inputs"
            )
        return None, *_flat(results, call.input_counts)


def custom_op(
    name: str,
    fn: Kernel | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: object = None,
) -> Any:
    """Make `fn` the op "namespace::name", which `ops.namespace.name` also calls. Without `fn`, a decorator.

    `mutates_args` names the arguments that it writes to. `schema` and `tags` serve PyTorch's compiler, and are unread.
    """
    parts = name.split("::") if isinstance(name, str) else []
    if len(parts) != 2 or not all(map(str.isidentifier, parts)):
        raise ValueError(f"custom_op: the name must look like 'namespace::name', not {name!r}")
    if fn is None:
        return functools.partial(custom_op, name, mutates_args=mutates_args, device_types=device_types)
    _registered[name] = CustomOpDef(name, fn, mutates_args, device_types)
    return _registered[name]


def _found(caller: str, op: str | CustomOpDef) -> CustomOpDef:
    if isinstance(op, CustomOpDef):
        return op
    if op not in _registered:
        raise RuntimeError(f"{caller}: there is no op {op!r}; define it with library.custom_op")
    return _registered[op]


def register_kernel(op: str | CustomOpDef, device_types: DeviceTypes, func: Kernel | None = None, /) -> Any:
    """Use `func` for an op on these types of device. Without `func`, a decorator."""
    return _found("register_kernel", op).register_kernel(device_types, func)


def register_fake(op: str | CustomOpDef, func: Kernel | None = None, /) -> Any:
    """Use `func` for an op on the meta device, where only shapes and dtypes count. Without `func`, a decorator."""
    return _found("register_fake", op).register_kernel("meta", func)


def register_autograd(op: str | CustomOpDef, backward: Kernel, /, *, setup_context: Kernel | None = None) -> None:
    """Give an op a gradient: `backward(ctx, *grads)` reads what `setup_context(ctx, inputs, output)` has kept."""
    _found("register_autograd", op).register_autograd(backward, setup_context=setup_context)


class _Namespace:
    def __init__(self, name: str) -> None:
        self._prefix = f"{name}::"

    def __getattr__(self, name: str) -> CustomOpDef:
        if name.startswith("__") or self._prefix + name not in _registered:
            raise AttributeError(f"ops has no {name!r} in this namespace; it holds only what custom_op has defined")
        return _registered[self._prefix + name]

    def __dir__(self) -> list[str]:
        return [name.removeprefix(self._prefix) for name in _registered if name.startswith(self._prefix)]


class _Ops:
    """The ops that `custom_op` has defined, as `ops.namespace.name`. PyTorch's programs know it as `torch.ops`."""

    def __getattr__(self, namespace: str) -> _Namespace:
        if namespace.startswith("__"):
            raise AttributeError(namespace)
        return _Namespace(namespace)


ops = _Ops()
