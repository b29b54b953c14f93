"""The base of every layer and model: a tree of named parameters, buffers and children."""

from __future__ import annotations

import builtins
import inspect
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from minitensor.base import devices, dtypes
from minitensor.base.memory_formats import Format, wants_row_major
from minitensor.base.mode import current as current_mode
from minitensor.base.scope import missing
from minitensor.core.history import RemovableHandle
from minitensor.core.offload import Offloadable
from minitensor.core.parameter import Buffer, Parameter
from minitensor.core.tensor import Tensor
from minitensor.module.casting import Conversion, apply_to_own, convert_in_place
from minitensor.module.hooks import GLOBAL_HOOKS, Hook, HookTable, add_hook, call_with_hooks, registered
from minitensor.module.state import ModuleState
from minitensor.ops.optim.clearing import clear_gradients
from minitensor.ops.tensor.copies import parse_destination
from minitensor.ops.tensor.creation import empty_like
from minitensor.ops.tensor.tensor_types import parse_type

_REGISTRIES = "_parameters", "_buffers", "_modules"


class _UnlessMember:
    """A method that PyTorch's Module lacks, so that a model written for it may have a member of the same name."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, module: Module | None, owner: type | None = None) -> Any:
        if module is not None and module._registry_of(name := self._method.__name__):
            return module.__getattr__(name)
        return self._method.__get__(module, owner)


class Module(ModuleState, Offloadable):
    """Subclass it, assign parameters and other modules to attributes in `__init__`, and define `forward`."""

    training: bool
    _parameters: dict[str, Parameter | None]
    _modules: dict[str, Any]  # a module, or None

    def __init__(self) -> None:
        vars(self).update({registry: {} for registry in _REGISTRIES})
        vars(self).update(training=True, _non_persistent_buffers_set=set(), _hook_records=OrderedDict())
        self._is_checkpointed = False  # in a Graph

    def _forward_undefined(self, *args: Any, **kwargs: Any) -> Any:
        """Define this in a subclass as what the module computes. Call the module itself, so that hooks run."""
        raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')

    forward: Callable[..., Any] = _forward_undefined  # a variable, so that a subclass may give it any signature
    compile: Callable[..., None]  # `minitensor.compiler` stands on modules, and installs it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = partial(call_with_hooks, self) if self._hook_records or GLOBAL_HOOKS else self.forward
        return current_mode().interceptor.module_call(self, forward)(*args, **kwargs)

    _call_impl = __call__

    # Members

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        if "_modules" not in own:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}; did it call super().__init__()?")
        if name in (members := own["_parameters"]) or name in (members := own["_modules"]):
            return members[name]
        if name in own["_buffers"]:
            return own["_buffers"][name]
        if name == "_hook_records" and "_hooks" in own:  # a subclass's `__setstate__` has not called ours
            return _brought_up_to_date(own)[name]
        raise missing(f"{type(self).__name__!r} object", name)

    def __setattr__(self, name: str, value: Any) -> None:
        home = self._registry_of(name)
        if isinstance(value, Parameter | Module):
            is_parameter = isinstance(value, Parameter)
            if home == "_parameters" and not is_parameter:
                raise self._wrong_type("parameter", name, value, "an nn.Parameter")
            if name in vars(self) or home not in (None, "_parameters" if is_parameter else "_modules"):
                delattr(self, name)
            (self.register_parameter if is_parameter else self.add_module)(name, value)  # type: ignore[arg-type]
        elif home == "_parameters":
            self.register_parameter(name, value)
        elif home == "_modules":
            self.add_module(name, value)
        elif isinstance(value, Buffer):
            self.register_buffer(name, value, value.persistent)
        elif home == "_buffers":
            self.register_buffer(name, value, name not in self._non_persistent_buffers_set)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if home := self._registry_of(name):
            del vars(self)[home][name]
            self._non_persistent_buffers_set.discard(name)
        else:
            super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A subclass may extend this to bring an old pickle up to date."""
        vars(self).update(_brought_up_to_date(dict(state)))
        if for_copy := getattr(state.get("forward"), "for_copy", None):  # which `compile` has left
            vars(self)["forward"] = for_copy(self)

    def __dir__(self) -> list[str]:
        names = [*super().__dir__(), *self._parameters, *self._buffers, *self._modules]
        return [name for name in names if name.isidentifier()]

    def _registry_of(self, name: str) -> str | None:
        return next((registry for registry in _REGISTRIES if name in vars(self).get(registry, ())), None)

    def _wrong_type(self, kind: str, name: str, value: object, expected: str) -> TypeError:
        return TypeError(
            f"cannot assign {type(value).__name__} as {kind} {name!r} of {type(self).__name__}: "
            f"expected {expected} or None"
        )

    def _check_name(self, kind: str, name: str, registry: str) -> None:
        if registry not in vars(self):
            raise AttributeError(f"cannot assign {kind} {name!r} before Module.__init__() is called")
        if not isinstance(name, str):
            raise TypeError(f"a {kind}'s name must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a {kind}'s name must not be empty or contain a dot, got {name!r}")
        # Neither a subclass's `__getattr__` nor its property is asked for a child, as it may need that very child.
        if registry == "_modules" and isinstance(getattr(type(self), name, None), property):
            return
        is_taken = name in vars(self) or self._registry_of(name) or (hasattr(type(self), name) and hasattr(self, name))
        if name in vars(self)[registry] or not is_taken:
            return
        gives_way = isinstance(inspect.getattr_static(self, name, None), _UnlessMember) and not self._registry_of(name)
        if not gives_way:
            raise KeyError(f"attribute {name!r} already exists in {type(self).__name__}")

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Keep a parameter under this name, as assigning it would. None reserves the name."""
        self._check_name("parameter", name, "_parameters")
        if param is not None and not isinstance(param, Parameter):
            raise self._wrong_type("parameter", name, param, "an nn.Parameter")
        self._parameters[name] = None if param is None else registered("parameter", self, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that is not learned. It follows `to`, and if `persistent` it is in the state dict."""
        self._check_name("buffer", name, "_buffers")
        if isinstance(tensor, Tensor):
            tensor._storage.keep()
        elif tensor is not None:
            raise self._wrong_type("buffer", name, tensor, "a tensor")
        self._buffers[name] = registered("buffer", self, name, tensor)
        (self._non_persistent_buffers_set.discard if persistent else self._non_persistent_buffers_set.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Keep a child under this name, as assigning it would. None reserves the name."""
        self._check_name("module", name, "_modules")
        self._check_child(name, module)
        self._modules[name] = registered("module", self, name, module)

    register_module = add_module

    def _check_child(self, name: str, module: object) -> None:
        if module is not None and not isinstance(module, Module):
            raise self._wrong_type("child module", name, module, "an nn.Module")

    # Walking the tree

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path, such as "layer1.0.conv1"."""
        module = self
        for name in target.split(".") if target else ():
            if not isinstance(child := getattr(module, name, None), Module):
                raise AttributeError(f"get_submodule: in {target!r}, {type(module).__name__} has no module {name!r}")
            module = child
        return module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. With `strict`, there must be one there already."""
        if not target:
            raise ValueError("set_submodule: the target is empty")
        if not isinstance(module, Module):
            raise ValueError(f"set_submodule: expected an nn.Module, not {type(module).__name__}")
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if (strict or hasattr(parent, name)) and not isinstance(getattr(parent, name, None), Module):
            raise AttributeError(f"set_submodule: in {target!r}, {type(parent).__name__} has no module {name!r}")
        setattr(parent, name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path, such as "layer1.0.conv1.weight"."""
        return self._get_member("parameter", target)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path, such as "bn1.running_mean"."""
        return self._get_member("buffer", target)

    def _get_member(self, kind: str, target: str) -> Any:
        path, _, name = target.rpartition(".")
        module = self.get_submodule(path)
        if (member := vars(module)[f"_{kind}s"].get(name)) is None:
            raise AttributeError(f"get_{kind}: in {target!r}, {type(module).__name__} has no {kind} {name!r}")
        return member

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """(name, module) for each direct child, once each."""
        return _present(self._modules.items(), remove_duplicate=True)

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in _present(self._modules.items()):
            yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def _named_members(
        self,
        get_members_fn: Callable[[Module], Iterable[tuple[str, Any]]],
        prefix: str = "",
        recurse: bool = True,
        remove_duplicate: bool = True,
    ) -> Iterator[Any]:
        modules = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        members = ((_joined(path, name), x) for path, module in modules for name, x in get_members_fn(module))
        return _present(members, remove_duplicate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """(dotted name, parameter) pairs. A tied one comes once, under its first name, by default."""
        return self._named_members(lambda module: module._parameters.items(), prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """(dotted name, buffer) pairs. A shared one comes once, under its first name, by default."""
        return self._named_members(lambda module: module._buffers.items(), prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """The modules directly within this one, once each."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and then all those within it, at any depth, once each."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, with those of the modules within unless `recurse` is False."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer once, with those of the modules within unless `recurse` is False."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    # Changing the whole tree

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Choose how layers such as dropout and batch norm behave."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`: dropout stops, and batch norm uses its running statistics."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Unfreeze every parameter, or with False freeze them."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or with `set_to_none=False` fill it with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    def to(
        self,
        *args: Any,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
        non_blocking: bool = False,
        memory_format: Format = None,
    ) -> Self:
        """Convert parameters, their gradients and buffers in place. A dtype applies to the floating-point ones.

        As in OneFlow, `to(nn.graph.GraphModule)` gives its settings for a Graph, and `to(nn.Module)` the module itself.
        """
        if args and (args[0] is Module or hasattr(args[0], "_of_module")):
            return self if args[0] is Module else args[0]._of_module(self)
        wants_row_major("Module.to", memory_format)  # only checked: parameters keep their strides
        device, dtype = parse_destination("Module.to", args, device, dtype)
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"Module.to: expected a floating-point dtype, not {dtype.name}")
        return self._convert_members(Conversion(lambda now: device or now, dtype, non_blocking))

    def _convert_members(self, convert: Conversion) -> Self:
        """Tensors are converted all together, which keeps their overlaps, except in a module with its own `_apply`."""
        tensors = list[Any]()
        pending, seen = list[Module]([self]), set[Module]([self])
        while pending:
            if (module := pending.pop())._overrides("_apply", Module):
                module._apply(convert)
            else:
                tensors += *module._parameters.values(), *module._buffers.values()
                pending += (children := [child for child in module.children() if child not in seen])
                seen.update(children)
        convert_in_place([x for x in tensors if x is not None], convert)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Put `fn` of each parameter, gradient and buffer in its place. Extend it to convert other tensors too."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        apply_to_own(self, fn)
        return self

    def to_empty(self, *, device: devices.DeviceLike | None, recurse: bool = True) -> Self:
        """Give the parameters and buffers fresh memory on a device, with no values copied, as one on "meta" needs."""
        convert = partial(empty_like, device=None if device is None else devices.resolve(device))
        return self._apply(convert) if recurse else self._apply(convert, recurse=False)

    def cpu(self) -> Self:
        """Move the parameters and buffers to the CPU, in place."""
        return self._convert_members(Conversion(devices.for_cpu))

    def cuda(self, device: devices.DeviceLike | None = None) -> Self:
        """Move the parameters and buffers to a GPU, in place."""
        devices.resolve_gpu("Module.cuda", device)
        return self._convert_members(Conversion(lambda now: devices.for_cuda("Module.cuda", device, now)))

    if not TYPE_CHECKING:
        offload, load = _UnlessMember(Offloadable.offload), _UnlessMember(Offloadable.load)
        is_offloaded = _UnlessMember(Offloadable.is_offloaded)

    def _offloadable(self) -> list[Tensor]:
        tensors = [*self.parameters(), *self.buffers()]
        return tensors + [tensor._grad for tensor in tensors if tensor._grad is not None]

    def type(self, dst_type: dtypes.dtype | builtins.type | str) -> Self:
        """Cast all parameters and buffers in place, integers too, to a dtype or to a type such as `FloatTensor`."""
        place, dtype = parse_type("Module.type", dst_type)
        if not dtype.is_differentiable and any(x.requires_grad for x in (*self.parameters(), *self.buffers())):
            raise TypeError(f"Module.type: a tensor that requires grad cannot be cast to {dtype.name}")
        return self._convert_members(Conversion(place, dtype, floats_only=False))

    def half(self) -> Self:
        """Cast the floating-point parameters and buffers to float16, in place."""
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        """Cast the floating-point parameters and buffers to bfloat16, in place."""
        return self.to(dtypes.bfloat16)

    def float(self) -> Self:
        """Cast the floating-point parameters and buffers to float32, in place."""
        return self.to(dtypes.float32)

    def double(self) -> Self:
        """Cast the floating-point parameters and buffers to float64, in place."""
        return self.to(dtypes.float64)

    # Hooks

    _forward_pre_hooks, _forward_hooks = HookTable("forward_pre"), HookTable("forward")
    _backward_pre_hooks, _backward_hooks = HookTable("backward_pre"), HookTable("backward")

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args[, kwargs])` before `forward`. It may return new `args`, or `(args, kwargs)`."""
        return add_hook(self._hook_records, Hook("forward_pre", hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args[, kwargs], output)` after `forward`, or with `always_call` after its failure too.

        It may return a new output.
        """
        return add_hook(self._hook_records, Hook("forward", hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)` when backward reaches the outputs. It may return a new `grad_output`."""
        return add_hook(self._hook_records, Hook("backward_pre", hook), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` when backward reaches the positional arguments.

        It may return a new `grad_input`. The inputs and outputs of a module with backward hooks cannot be written to.
        """
        return add_hook(self._hook_records, Hook("backward", hook), prepend)

    # Printing

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the parentheses."""
        return ""

    def _get_name(self) -> str:
        return type(self).__name__

    def _child_reprs(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        settings, children = self.extra_repr().splitlines(), self._child_reprs()
        if len(settings) <= 1 and not children:
            return f"{self._get_name()}({''.join(settings)})"
        body = textwrap.indent("\n".join(settings + children), "  ")
        return f"{self._get_name()}(\n{body}\n)"


def _brought_up_to_date(state: dict[str, Any]) -> dict[str, Any]:
    """0.1 kept a module's hooks as `_hooks`, which programs take for their own lists of handles."""
    if "_hook_records" not in state and "_hooks" in state:
        state["_hook_records"] = state.pop("_hooks")
    return state


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _present(members: Iterable[tuple[str, Any]], remove_duplicate: bool = False) -> Iterator[tuple[str, Any]]:
    """The named members that are not None."""
    seen = set()
    for name, member in members:
        if member is not None and member not in seen:
            if remove_duplicate:
                seen.add(member)
            yield name, member
