"""Modules as functions of their parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from minitensor.core.history import detach, requires_grad_
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.module.module import Module
from minitensor.ops.tensor.joining import stack

State = Mapping[str, Tensor]


def _merged(parts: State | Sequence[State]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for part in [parts] if isinstance(parts, Mapping) else parts:
        if twice := sorted(merged.keys() & part.keys()):
            raise ValueError(f"functional_call: {twice} are given twice")
        merged |= part
    return merged


def _with_ties(given: dict[str, Tensor], own: State) -> dict[str, Tensor]:
    """A tensor that has several names is replaced under all of them."""
    replacements: dict[Tensor, Tensor] = {}
    for name in given.keys() & own.keys():
        if replacements.setdefault(own[name], given[name]) is not given[name]:
            raise ValueError(f"functional_call: {name} is tied to a tensor that is given another value")
    return given | {name: replacements[x] for name, x in own.items() if x in replacements}


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: State | Sequence[State],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a module with these tensors in place of its own, by their names. `strict` asks for all, and no others."""
    own = dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))
    given = _merged(parameter_and_buffer_dicts)
    given = _with_ties(given, own) if tie_weights else given
    if strict and given.keys() != own.keys():
        missing, unexpected = sorted(own.keys() - given.keys()), sorted(given.keys() - own.keys())
        raise RuntimeError(f"functional_call: missing keys {missing}, unexpected keys {unexpected}")
    with ExitStack() as undo:
        for name, x in given.items():
            if x is not None:
                require_tensor("functional_call", x, name)
            path, _, leaf = name.rpartition(".")
            owner = module.get_submodule(path)
            home: Any = next((part for part in (owner._parameters, owner._buffers) if leaf in part), vars(owner))
            undo.callback(*((home.__setitem__, leaf, home[leaf]) if leaf in home else (home.pop, leaf)))
            home[leaf] = x
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, stacked for `vmap`. The parameters are new leaves."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError("stack_module_state: expected modules of one class, all in training or all in evaluation")

    def stacked(states: list[State]) -> dict[str, Tensor]:
        tensors = {name: stack([detach(state[name]) for state in states]) for name in states[0]}
        return {name: requires_grad_(x, states[0][name].requires_grad) for name, x in tensors.items()}

    return stacked([dict(x.named_parameters()) for x in models]), stacked([dict(x.named_buffers()) for x in models])
