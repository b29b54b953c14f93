"""A Graph's state dict: a dict for each module, and then the Graph's own variables under flat keys."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from minitensor.graph.members import CAPTURED_PREFIX, SCALE_PREFIX, Members
from minitensor.graph.training import Trainer
from minitensor.module import stepwise_loading
from minitensor.module.loading import IncompatibleKeys, copy_all, listed_keys, mismatch

_SCHEDULE_PREFIX, _RATES_PREFIX = "System-Train-Schedule-", "System-Train-Rates-"


def _scheduled(members: Members) -> dict[str, Trainer]:
    """Every trainer. The rates of one with no schedule may have been set by hand, or on a plateau."""
    trainers = enumerate(members.training.trainers)
    return {f"{_SCHEDULE_PREFIX if x.schedule else _RATES_PREFIX}{place}": x for place, x in trainers}


def _schedule_state(trainer: Trainer) -> dict[str, Any]:
    """With the options that a schedule may have set, such as momentum."""
    groups = trainer.optimizer.param_groups
    options = [{name: group[name] for name in ("lr", "momentum", "betas") if name in group} for group in groups]
    return ({"schedule": trainer.schedule.state_dict()} if trainer.schedule else {}) | {
        "groups": copy.deepcopy(options)
    }


def _load_schedule(trainer: Trainer, state: Mapping[str, Any]) -> None:
    if trainer.schedule:
        trainer.schedule.load_state_dict(state["schedule"])
    for group, options in zip(trainer.optimizer.param_groups, state["groups"], strict=True):
        group.update(options)


def training_state(members: Members) -> dict[str, Any]:
    tensors = {name: x.detach() for name, x in members.training_tensors().items()}
    return tensors | {name: _schedule_state(trainer) for name, trainer in _scheduled(members).items()}


def state_dict(members: Members, destination: dict[str, Any] | None) -> dict[str, Any]:
    state = OrderedDict() if destination is None else destination
    state.update({name: module.state_dict() for name, module in members.modules().items()})
    state.update(training_state(members))
    state.update({name: x.detach() for name, x in members.captured_tensors().items()} | members.awaited)
    return state


def by_role(members: Members, key: Any) -> Any:
    """The keys of the loss scale hold the name of the Graph that saved them."""
    is_scale = isinstance(key, str) and key.startswith(SCALE_PREFIX)
    return f"{SCALE_PREFIX}{members.name}-{key.rpartition('-')[2]}" if is_scale else key


def checked(
    members: Members, given: Mapping[str, Any], strict: bool, training_only: bool = False
) -> tuple[IncompatibleKeys, Callable[[], None]]:
    """Raises if the state does not fit. The function that it returns does the loading."""
    if not isinstance(given, Mapping):
        raise TypeError(f"load_state_dict: expected a dict, not {type(given).__name__}")
    state = {by_role(members, key): value for key, value in given.items()}
    modules, schedules = {} if training_only else members.modules(), _scheduled(members)
    tensors = members.training_tensors() | ({} if training_only else members.captured_tensors())
    # Which tensors `build` captures is not known until it has been traced.
    awaited = {key: x for key, x in state.items() if str(key).startswith(CAPTURED_PREFIX) and key not in tensors}
    awaited = {} if members.cache.plans() else awaited
    missing = [key for key in (*modules, *tensors, *schedules) if key not in state]
    missing = [key for key in missing if not key.startswith(_RATES_PREFIX)]  # which 0.1.0 did not save
    unexpected = [key for key in state if not any(key in known for known in (modules, tensors, schedules, awaited))]
    sources = {x: state[key] for key, x in tensors.items() if key in state}
    fits = (mismatch(key, state[key], x, False) for key, x in (awaited | tensors).items() if key in state)
    problems = list(filter(None, fits))
    loads: list[Callable[[], object]] = [partial(copy_all, sources)]
    if strict:
        problems += [*listed_keys("Missing", missing), *listed_keys("Unexpected", unexpected)]
    for name in modules.keys() & state.keys():
        try:
            keys, load = stepwise_loading.checked(modules[name], state[name], strict, assign=False)
        except (RuntimeError, TypeError) as error:
            problems.append(f'"{name}": {error}')
            continue
        missing += [f"{name}.{key}" for key in keys.missing_keys]
        unexpected += [f"{name}.{key}" for key in keys.unexpected_keys]
        loads.append(load)
    for name in schedules.keys() & state.keys():
        before = _schedule_state(trainer := schedules[name])
        try:
            _load_schedule(trainer, state[name])
        except (KeyError, TypeError, ValueError) as error:
            problems.append(f'"{name}" is not the state of this schedule: {error}')
        _load_schedule(trainer, before)
        loads.append(partial(_load_schedule, trainer, state[name]))
    if problems:
        raise RuntimeError(
            "\n\t".join([f"Error(s) in loading state_dict for {members.name}, which is unchanged:", *problems])
        )

    def load_all() -> None:
        for load in loads:
            load()
        if not training_only:
            members.awaited = {key: x.detach().clone() for key, x in awaited.items()}
            members.is_strict_about_awaited = strict and not members.cache.plans()

    return IncompatibleKeys(missing, unexpected), load_all


def load_awaited(members: Members) -> None:
    """After the first trace, which has found the captured tensors."""
    tensors, awaited = members.captured_tensors(), members.awaited
    problems = [
        problem for key, x in tensors.items() if key in awaited and (problem := mismatch(key, awaited[key], x, False))
    ]
    if members.is_strict_about_awaited:
        problems += listed_keys("Unexpected", [key for key in awaited if key not in tensors])
    if problems:
        raise RuntimeError(
            "\n\t".join([f"The state that was loaded does not fit what {members.name} captures:", *problems])
        )
    copy_all({x: awaited[key] for key, x in tensors.items() if key in awaited})
    members.awaited, members.is_strict_about_awaited = {}, False
