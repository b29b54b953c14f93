"""Loading a state dict a module at a time, for a tree in which some module has code of its own for that.

Such code expects the writes before it to have been made, so they cannot wait for all checks. An error undoes them.
"""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from minitensor.base import devices
from minitensor.module import loading
from minitensor.module.hooks import hooks_for
from minitensor.module.loading import IncompatibleKeys
from minitensor.module.protocol import ModuleLike

ASSIGNS = "assign_to_params_buffers"  # PyTorch's key in a module's metadata


def is_needed(root: ModuleLike) -> bool:
    return any(module._loads_its_own_way() for module in root.modules())


def _undoing(root: ModuleLike) -> Callable[[], None]:
    """What puts back every module's attributes, members and values. It holds a spare copy in main memory."""
    tables: list[Any] = [table for x in root.modules() for table in (vars(x), x._parameters, x._buffers, x._modules)]
    contents = list(map(copy.copy, tables))
    memory = {x: x.detach() for x in (*root.parameters(), *root.buffers())}
    kinds = {x: type(x) for x in memory}  # loading changes that of a lazy tensor
    spares = {
        x: (data._version, data.to(devices.for_cpu(x.device), copy=True)) for x, data in memory.items() if not x.is_meta
    }

    def undo() -> None:
        for table, before in zip(tables, contents, strict=True):
            table.clear()
            table.update(before)
        for x, (version, values) in spares.items():
            if memory[x]._version != version:
                memory[x].copy_(values)
        for x, data in memory.items():
            if loading.place(x) != loading.place(data):
                x.data, x.__class__ = data, kinds[x]

    return undo


def _walk(root: ModuleLike, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    loading.require_mapping(state)
    keys, problems, saved = IncompatibleKeys([], []), list[str](), getattr(state, "_metadata", {})

    def visit(module: ModuleLike, entries: dict[str, Any], prefix: str) -> None:
        metadata = dict(saved.get(prefix.removesuffix("."), {})) | ({ASSIGNS: True} if assign else {})
        module._load_from_state_dict(entries, prefix, metadata, True, *keys, problems)
        by_child = defaultdict[str, dict[str, Any]](OrderedDict)
        for key, value in entries.items():
            name, dot, _ = str(key).removeprefix(prefix).partition(".")
            by_child[name + dot][key] = value
        for name, child in module._modules.items():
            if child is not None:
                visit(child, by_child[f"{name}."], f"{prefix}{name}.")
        for hook in hooks_for(module, "load"):
            hook.function(module, keys)

    slots = [slot for _, slot in loading.slots_of(root)]
    visit(root, OrderedDict(state), "")
    loading.report_problems(root, keys, problems, strict)
    if assign:  # tied weights stay tied
        replaced = {old: new for x, name, old in slots if (new := getattr(x, name, old)) is not old}
        loading.replace(replaced, slots)
    return keys


def load_state_dict(root: ModuleLike, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    undo = _undoing(root)
    try:
        return _walk(root, state, strict, assign)
    except BaseException:
        undo()
        raise


def checked(
    root: ModuleLike, state: Mapping[str, Any], strict: bool, assign: bool
) -> tuple[IncompatibleKeys, Callable[[], object]]:
    """As `loading.checked`, for any module. Only a trial can tell what a module's own code will accept."""
    if not is_needed(root):
        return loading.checked(root, state, strict, assign)
    undo, load = _undoing(root), partial(_walk, root, state, strict, assign)
    try:
        return load(), load
    finally:
        undo()
