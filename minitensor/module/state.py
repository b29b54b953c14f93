"""A module's state dict, and the places where a subclass or a hook can have a say in it. These are PyTorch's."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from minitensor.core.history import RemovableHandle
from minitensor.core.tensor import Tensor
from minitensor.module import loading, stepwise_loading
from minitensor.module.hooks import Hook, HookTable, add_hook, hooks_for

EXTRA_STATE_KEY = "_extra_state"


class ModuleState:
    """The part of `Module` that saves and loads."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    _hook_records: OrderedDict[object, Hook]
    _optional_state: ClassVar[tuple[str, ...]] = ()  # names that a state dict may lack
    _version = 1  # of a class's state. `_load_from_state_dict` is told the one that was saved
    _state_dict_pre_hooks, _state_dict_hooks = HookTable("save_pre"), HookTable("save")
    _load_state_dict_pre_hooks, _load_state_dict_post_hooks = HookTable("load_pre"), HookTable("load")

    def _overrides(self, name: str, base: type) -> bool:
        return name in vars(self) or getattr(type(self), name) is not getattr(base, name)

    def _own_state(self) -> Iterator[tuple[str, Tensor]]:
        buffers = [item for item in self._buffers.items() if item[0] not in self._non_persistent_buffers_set]
        return ((name, x) for name, x in (*self._parameters.items(), *buffers) if x is not None)

    def get_extra_state(self) -> Any:
        """Define this, with `set_extra_state`, to keep something besides tensors in the state dict."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_extra_state")

    def set_extra_state(self, state: Any) -> None:
        """Define this to take back what `get_extra_state` gave."""
        raise NotImplementedError(f"{type(self).__name__} does not define set_extra_state")

    # Saving

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Parameters and persistent buffers by dotted name. They share the module's memory, detached or as they are."""
        state: Any = OrderedDict() if destination is None else destination
        metadata = {"version": self._version}
        if self._loads_its_own_way() and isinstance(state, OrderedDict):  # no other module will ask
            vars(state).setdefault("_metadata", {})[prefix.removesuffix(".")] = metadata
        for hook in hooks_for(self, "save_pre"):
            hook.function(self, prefix, keep_vars)
        self._save_to_state_dict(state, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in hooks_for(self, "save"):
            state = state if (result := hook.function(self, state, prefix, metadata)) is None else result
        return state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Add this module's own entries, and not those of its children."""
        for name, tensor in self._own_state():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if self._overrides("get_extra_state", ModuleState):
            destination[prefix + EXTRA_STATE_KEY] = self.get_extra_state()

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before `state_dict` takes this module's entries."""
        return add_hook(self._hook_records, Hook("save_pre", hook), False)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` once it has this module's and its children's."""
        return add_hook(self._hook_records, Hook("save", hook), False)

    _register_state_dict_hook = register_state_dict_post_hook

    # Loading

    def load_state_dict(
        self: Any, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> loading.IncompatibleKeys:
        """Copy values in, or with `assign` take the tensors themselves. A state that is refused changes nothing.

        Without `strict`, missing and unexpected keys are returned instead of being an error. If memory or the disk
        gives out part of the way, a second call finishes the work.
        """
        way = stepwise_loading if stepwise_loading.is_needed(self) else loading
        return way.load_state_dict(self, state_dict, strict, assign)

    def _loads_its_own_way(self) -> bool:
        overridden = (self._overrides(name, ModuleState) for name in ("_load_from_state_dict", "set_extra_state"))
        return any(overridden) or self._version != 1 or bool(hooks_for(self, "load_pre") or hooks_for(self, "load"))

    def _load_from_state_dict(
        self: Any,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own entries, and add what is amiss to the lists. Extend it to read older state."""
        for hook in hooks_for(self, "load_pre"):
            arguments = state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            hook.function(self, *arguments) if hook.with_module else hook.function(*arguments)
        error_msgs += loading.load_own(self, state_dict, prefix, local_metadata.get(stepwise_loading.ASSIGNS, False))
        names = [name for name, _ in self._own_state()]
        if self._overrides("set_extra_state", ModuleState):
            names.append(EXTRA_STATE_KEY)
            if prefix + EXTRA_STATE_KEY in state_dict:
                self.set_extra_state(state_dict[prefix + EXTRA_STATE_KEY])
        if strict:
            given = [key.removeprefix(prefix) for key in map(str, state_dict) if key.startswith(prefix)]
            children = tuple(f"{name}." for name, child in self._modules.items() if child is not None)
            missing_keys += [prefix + name for name in names if name not in (*given, *self._optional_state)]
            unexpected_keys += [prefix + name for name in given if name not in names and not name.startswith(children)]

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, ...)`, with the arguments of `_load_from_state_dict`, before this module is loaded."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], with_module: bool = False
    ) -> RemovableHandle:
        return add_hook(self._hook_records, Hook("load_pre", hook, with_module=with_module), False)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` once this module and its children are loaded. It may edit the keys."""
        return add_hook(self._hook_records, Hook("load", hook), False)
