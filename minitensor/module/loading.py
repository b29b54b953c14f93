"""Loading a state dict into a module: every check comes before the first write."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from minitensor.base import mode
from minitensor.core.grad_mode import no_grad
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor
from minitensor.module.protocol import ModuleLike
from minitensor.ops.nn.quantized import bits_of, is_quantized
from minitensor.ops.tensor.creation import zeros_like

_MOST_KEYS_SHOWN = 10


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class _Slot(NamedTuple):
    module: ModuleLike
    name: str
    tensor: Tensor


def slots_of(root: ModuleLike) -> Iterator[tuple[str, _Slot]]:
    for path, module in root.named_modules(remove_duplicate=False):
        for name, tensor in module._own_state():
            yield f"{path}.{name}" if path else name, _Slot(module, name, tensor)


def load_state_dict(root: ModuleLike, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    keys, load = checked(root, state, strict, assign)
    load()
    return keys


def checked(
    root: ModuleLike, state: Mapping[str, Any], strict: bool, assign: bool
) -> tuple[IncompatibleKeys, Callable[[], None]]:
    """Raises if the state does not fit. The function that it returns does the loading."""
    require_mapping(state)
    slots = dict(slots_of(root))
    missing = [key for key, slot in slots.items() if key not in state and slot.name not in slot.module._optional_state]
    keys = IncompatibleKeys(missing, [key for key in state if key not in slots])
    problems, load = _matched(slots, state, assign)
    report_problems(root, keys, problems, strict)
    return keys, load


def load_own(module: ModuleLike, state: Mapping[str, Any], prefix: str, assign: bool) -> list[str]:
    """Load a module's tensors but not its children's, or else return what is wrong with them."""
    problems, load = _matched({prefix + name: _Slot(module, name, x) for name, x in module._own_state()}, state, assign)
    if not problems:
        load()
    return problems


def require_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: expected a dict of tensors, not {type(state).__name__}")


def _matched(slots: dict[str, _Slot], state: Mapping[str, Any], assign: bool) -> tuple[list[str], Callable[[], None]]:
    found = {key: slot.tensor for key, slot in slots.items() if key in state}
    problems = [problem for key, tensor in found.items() if (problem := mismatch(key, state[key], tensor, assign))]
    sources = {tensor: state[key] for key, tensor in found.items()}
    return problems, partial(_assign, sources, slots.values()) if assign else partial(copy_all, sources)


def report_problems(root: ModuleLike, keys: IncompatibleKeys, problems: list[str], strict: bool) -> None:
    (missing, unexpected), hint = keys, _prefix_hint(*keys)
    if strict:
        problems = [*hint, *listed_keys("Missing", missing), *listed_keys("Unexpected", unexpected), *problems]
    if problems:
        heading = f"Error(s) in loading state_dict for {type(root).__name__}, which is unchanged:"
        raise RuntimeError("\n\t".join([heading, *problems]))
    if hint:
        warnings.warn(f"load_state_dict: {hint[0]}", stacklevel=5)


def _size_of(x: Tensor) -> str:
    return f"{list(x.shape)}" + (f" (quantised to {bits_of(x)} bits)" if is_quantized(x) else "")


def mismatch(key: str, source: object, target: Tensor, assign: bool) -> str | None:
    if not isinstance(source, Tensor):
        return f'"{key}" must be a tensor, not {type(source).__name__}.'
    if source.shape != target.shape:
        return f'size mismatch for "{key}": the state dict has {_size_of(source)}, the model {_size_of(target)}.'
    if source.is_meta and not (assign or target.is_meta):
        return f'"{key}" is a meta tensor, which has no values to copy.'
    if assign and target.requires_grad and not source.dtype.is_differentiable:
        return f'"{key}" requires grad, so it cannot be assigned a tensor of {source.dtype.name}.'
    return None


def listed_keys(kind: str, keys: list[str]) -> list[str]:
    shown = ", ".join(f'"{key}"' for key in keys[:_MOST_KEYS_SHOWN])
    rest = f" and {len(keys) - _MOST_KEYS_SHOWN} more" if len(keys) > _MOST_KEYS_SHOWN else ""
    return [f"{kind} key(s) in state_dict: {shown}{rest}."] if keys else []


def _usual_prefix(longer: list[str], shorter: list[str]) -> str | None:
    """The prefix, if any, that turns most of the shorter keys into longer ones."""
    known = set(shorter)
    ends = ((key, at + 1) for key in longer for at, mark in enumerate(key) if mark == ".")
    votes = Counter(key[:end] for key, end in ends if key[end:] in known)
    return next((prefix for prefix, count in votes.most_common(1) if 2 * count > len(shorter)), None)


def _prefix_hint(missing: list[str], unexpected: list[Any]) -> list[str]:
    """A wrapper, such as a data-parallel one, puts its attribute's name before every key."""
    given = [str(key) for key in unexpected]
    if prefix := _usual_prefix(given, missing):
        return [f'The keys have the prefix "{prefix}", which the model\'s lack: key.removeprefix("{prefix}") drops it.']
    if prefix := _usual_prefix(missing, given):
        return [f'The keys lack the prefix "{prefix}", which the model\'s have: add it, or load into that child.']
    return []


def place(tensor: Tensor) -> tuple[object, ...]:
    return tensor._storage, tensor._offset, tensor._spec


@no_grad()
def copy_all(sources: dict[Tensor, Tensor]) -> None:
    if any(target.is_meta and not source.is_meta for target, source in sources.items()):
        advice = "pass assign=True, or call to_empty(device=...) first"
        warnings.warn(f"load_state_dict: values that are copied into meta tensors are lost; {advice}", stacklevel=5)
    written = {target._storage for target in sources}
    for target, source in sources.items():
        if source._storage in written and place(source) != place(target):
            sources[target] = source.clone()  # an earlier write could change it
        if not target.is_contiguous() or not target._storage.vm.owned:
            target.copy_(target)  # it may be read-only or expanded; find out while nothing has changed
    for target, source in sources.items():
        target.copy_(source)


@no_grad()
def _assign(sources: dict[Tensor, Tensor], slots: Collection[_Slot]) -> None:
    for target, source in sources.items():
        source._storage.keep()
        sources[target] = Parameter(source, target.requires_grad) if isinstance(target, Parameter) else source.detach()
    homes = {module: sources[tensor].device for module, _, tensor in slots if tensor in sources}
    for module, name, tensor in slots:
        if name in module._optional_state and tensor not in sources and module in homes:  # it goes with the rest
            home = homes[module]
            sources[tensor] = zeros_like(tensor, device=home) if tensor.is_meta else tensor.to(home)
    replace(sources, slots)


def replace(replacements: dict[Tensor, Tensor], slots: Collection[_Slot]) -> None:
    """Every place that held one tensor gets one replacement, so tied weights stay tied."""
    mode.current().interceptor.on_change("load_state_dict", replacements)
    for module, name, tensor in slots:
        if tensor in replacements:
            setattr(module, name, replacements[tensor])
