"""What all optimizers share: groups of parameters with their options, state that can be saved, and the step."""

from __future__ import annotations

import copy
import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any, ClassVar

from minitensor.base import dtypes, mode
from minitensor.base.devices import CPU, device
from minitensor.base.nesting import leaves, map_leaves
from minitensor.base.spec import Spec, make_spec
from minitensor.core.apply import apply
from minitensor.core.grad_mode import no_grad
from minitensor.core.offload import Offloadable
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.optim.clearing import clear_gradients
from minitensor.ops.optim.clipping import checked_limit, checked_order, clip_gradients_
from minitensor.ops.optim.foreach import batches, cut
from minitensor.ops.optim.lists import rows_by_device_and_dtype
from minitensor.ops.optim.resuming import Pass
from minitensor.ops.optim.updates import PendingCall, Rates, Update
from minitensor.ops.tensor.creation import zeros, zeros_like
from minitensor.optim.hooks import StateHooks, StepHooks
from minitensor.vm.runtime import can_spill

__all__ = ["Optimizer"]

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
State = dict[str, Any]

_SCALARS = "step", "mu_product"  # the state that is one number for each parameter

# What other libraries' optimizers import from this path in PyTorch.
ParamsT = Params
required = object()  # the default of an option that each group has to give


def _default_to_fused_or_foreach(params: Params, differentiable: bool, use_fused: bool = False) -> tuple[bool, bool]:
    """Neither: the `_foreach_` functions are no faster than a loop, and hold all their results at once."""
    return False, False


def _get_capturable_supported_devices(supports_xla: bool = True) -> list[str]:
    return ["cuda"]


def _ordered(owner: str, params: Any) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError(f"{owner}: parameters must come in a fixed order, as saved state goes by position; not a set")
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise TypeError(f"{owner}: expected an iterable such as model.parameters(), not {type(params).__name__}")
    return list(params)


class Optimizer(StepHooks, StateHooks, Offloadable):
    """`params` are tensors, named tensors, or dicts with "params" and the options in which they differ from `defaults`.

    A subclass defines `step`, and keeps what it knows of a parameter in the dict `self.state[parameter]`, and
    anything else under keys of its own. The group dicts are kept, not copied, so two optimizers can share them.

    The library's own optimizers inherit `step` instead, and describe their update in the private members below, which
    is how a Graph can trace it.
    """

    _UPDATE: ClassVar[Update | None] = None
    _GRAPH_KEYS: ClassVar[dict[str, str]] = {}  # every name that the state may have, and its suffix in a Graph's state
    _STATE: ClassVar[tuple[str, ...]] = ()  # the names that any state has, unless it is empty
    _NOT_NEGATIVE: ClassVar[tuple[str, ...]] = ()  # options
    _FLAGS: ClassVar[tuple[str, ...]] = ("maximize",)  # the options that select the update's code

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.state: defaultdict[Any, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        listed = _ordered(type(self).__name__, params)
        if not listed:
            raise ValueError(f"{type(self).__name__}: got an empty parameter list")
        for group in listed if isinstance(listed[0], dict) else [{"params": listed}]:
            self.add_param_group(group)

    def _check_options(self, group: Group) -> None:
        """Raise if a new or a loaded group's options are unusable."""
        owner = type(self).__name__
        for name in self._NOT_NEGATIVE:
            if not 0 <= group[name] < math.inf:
                raise ValueError(f"{owner}: {name} must be finite and not negative, got {group[name]}")
        if self._UPDATE and group["differentiable"]:
            raise NotImplementedError(f"{owner}: differentiable=True is not supported; autograd does not see a step")
        self._clipping(group)

    def _clipping(self, group: Group) -> tuple[float, float] | None:
        """The largest norm that a group allows its gradients, and the order of that norm."""
        owner, limit, order = type(self).__name__, group.get("clip_grad_max_norm"), group.get("clip_grad_norm_type")
        if limit is None:
            if order is not None:
                raise ValueError(f"{owner}: a group with clip_grad_norm_type needs clip_grad_max_norm too")
            return None
        order = 2.0 if order is None else checked_order(owner, "clip_grad_norm_type", order)
        return checked_limit(owner, "clip_grad_max_norm", limit), order

    def _check_state(self, index: int, parameter: Tensor, state: Mapping[str, Any]) -> None:
        """Raise if loaded state does not suit its parameter."""
        if not self._UPDATE or not state:
            return
        where, may_keep_more = f"{type(self).__name__}.load_state_dict", type(self).step is not Optimizer.step
        if not state.keys() >= {*self._STATE} or not (may_keep_more or state.keys() <= self._GRAPH_KEYS.keys()):
            raise ValueError(f"{where}: the state {list(state)} is that of another kind of optimizer")
        for name in self._GRAPH_KEYS:
            value = state.get(name)
            if isinstance(value, Tensor):
                is_like_parameter = value.dtype.is_differentiable and value.shape == parameter.shape
                fits = value.numel() == 1 if name in _SCALARS else is_like_parameter
            else:
                fits = value is None or (name in _SCALARS and isinstance(value, int | float))
            if not fits:
                found = value._spec if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(f"{where}: parameter {index} is {parameter._spec}, but its {name} is {found}")

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _offloadable(self) -> list[Tensor]:
        return [value for value in leaves(list(self.state.values())) if isinstance(value, Tensor)]

    def add_param_group(self, param_group: Group) -> None:
        """Take on more parameters, such as layers that have just been unfrozen."""
        owner = type(self).__name__
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f"{owner}: a parameter group must be a dict with the key 'params'")
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else _ordered(owner, given)
        group = {"params": params} | self.defaults | param_group | {"params": params}
        if params and all(isinstance(item, tuple) for item in params):
            group["param_names"], group["params"] = map(list, zip(*params, strict=True))
        if absent := [name for name, value in group.items() if value is required]:
            raise ValueError(f"{owner}: a parameter group has no value for the required option {absent[0]}")
        seen = set(self._parameters())
        for place, parameter in enumerate(group["params"]):
            spec = require_tensor(owner, parameter, f"parameter {place}")
            if not parameter.is_leaf:
                raise ValueError(f"{owner}: parameter {place}, {spec}, is not a leaf tensor, so it cannot be optimized")
            if parameter in seen:
                raise ValueError(f"{owner}: parameter {place}, {spec}, appears twice, in one parameter group or two")
            seen.add(parameter)
        self._check_options(group)
        param_group.update(group)
        self.param_groups.append(param_group)

    _group_tensors_by_device_and_dtype = staticmethod(rows_by_device_and_dtype)

    def _accelerator_graph_capture_health_check(self) -> None:
        """Subclasses call this, which in PyTorch refuses a step while a CUDA graph is captured. No program can here."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or fill them with zeros. A step skips a parameter that has none."""
        clear_gradients(self._parameters(), set_to_none)

    def clip_grad(self, error_if_nonfinite: bool = False) -> None:
        """Clip the gradients of each group that has `clip_grad_max_norm`. `step` does not do this."""
        clipped = [(group, clipping) for group in self.param_groups if (clipping := self._clipping(group))]
        if not clipped:
            warnings.warn("clip_grad: no parameter group has clip_grad_max_norm, so nothing is clipped", stacklevel=2)
        mode.current().interceptor.on_grads_used()
        task = "clip_grad", *(clipping for _, clipping in clipped)
        with Pass(task, _gradients(self._parameters()), owner=self) as groups:
            for group, clipping in clipped:
                if not groups.done.issuperset(gradients := _gradients(group["params"])):
                    clip_gradients_(gradients, *clipping, error_if_nonfinite)
                    groups.done.update(gradients)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. A `closure` computes the gradients first, and its result is returned.

        If memory or the spill file fails part of the way, `step()` with the same gradients updates only the rest.
        """
        if not self._UPDATE:
            raise NotImplementedError(f"{type(self).__name__} does not define step")
        mode.side_effect("an optimizer cannot be stepped; pass it to add_optimizer")
        loss = None if closure is None else mode.call_using(closure, grad_enabled=True)
        mode.call_using(self._update_all, grad_enabled=False)
        return loss

    def _update_all(self) -> None:
        parameters = [x for x in self._parameters() if x._grad is not None]
        mode.current().interceptor.on_change("an optimizer's step", parameters)
        with Pass("step", _gradients(parameters), parameters, owner=self) as step:
            work = []
            for group in self.param_groups:
                rates, due = self._rates(group), [x for x in group["params"] if x._grad is not None]
                for batch in batches([x for x in due if x not in step.done] if step.done else due, self._width(group)):
                    work.append((group, batch, self._checked_gradients(batch), rates))
            updates: Iterable[tuple[list[Tensor], dict[Tensor, State], PendingCall]] = starmap(self._prepared, work)
            # All allocations come first, so that a step that fails has changed nothing. But a device that can spill
            # would write new state out, only to read it back.
            if not any(map(can_spill, {batch[0]._spec.device for _, batch, _, _ in work})):
                updates = list(updates)
            for batch, renewed, call in updates:
                for parameter, entries in renewed.items():
                    self.state[parameter].update(entries)
                apply(*call)
                step.done.update(batch)

    def _rates(self, group: Group) -> tuple[float | None, ...]:
        """Every number that the update reads, beginning with the weight decay. None is a term that is absent."""
        raise NotImplementedError(f"{type(self).__name__} does not describe its update")

    def _variant(self, group: Group) -> tuple[bool, ...]:
        """All that selects the update's code, apart from which rates are None."""
        return tuple([bool(group[name]) for name in self._FLAGS])

    def _state_names(self, group: Group) -> tuple[str, ...]:
        """The state that these options need, in the order in which the update takes it."""
        return self._STATE

    def _width(self, group: Group) -> int:
        """How many tensors of a parameter's size its update takes."""
        return 2 + sum(name not in _SCALARS for name in self._state_names(group))

    def _new_state(self, group: Group, parameter: Tensor) -> dict[str, Tensor]:
        return {
            name: zeros((), dtype=dtypes.float32, device=parameter.device)
            if name in _SCALARS
            else zeros_like(parameter, dtype=dtypes.widened(parameter.dtype))
            for name in self._state_names(group)
        }

    def _ready_state(self, group: Group, parameter: Tensor) -> dict[str, Tensor]:
        """The state that an update needs: what there is, moved and cast to follow the parameter, and the rest new."""
        names, known, ready = self._state_names(group), self.state.get(parameter, {}), {}
        new = self._new_state(group, parameter) if any(known.get(name) is None for name in names) else {}
        for name in names:
            value, wanted = known.get(name), _state_spec(name, parameter._spec)
            if not isinstance(value, Tensor):  # old versions of PyTorch saved a count as a number
                value = new[name] if value is None else zeros((), dtype=dtypes.float32, device=CPU).fill_(value)
            ready[name] = self._fitting(wanted, name, value.to(wanted.device, wanted.dtype))
        return ready

    def _fitting(self, wanted: Spec, name: str, x: Tensor) -> Tensor:
        if x._spec.like() is not wanted.like():
            raise RuntimeError(
                f"{type(self).__name__}: a parameter's {name} is {x._spec} on {x.device}, "
                f"but should be {wanted} on {wanted.device}; was the parameter's data replaced?"
            )
        return x

    def _checked_gradients(self, parameters: list[Any]) -> list[Tensor]:
        if not parameters[0]._spec.dtype.is_differentiable:
            raise RuntimeError(f"{type(self).__name__}: cannot update a parameter of dtype {parameters[0].dtype.name}")
        return [
            x._grad if x._grad._spec is x._spec else self._fitting(x._spec, "gradient", x._grad) for x in parameters
        ]

    def _prepared(
        self, group: Group, parameters: list[Tensor], gradients: list[Tensor], rates: Rates
    ) -> tuple[list[Tensor], dict[Tensor, State], PendingCall]:
        """The parameters, the state that had to be made or moved for them, and the call that updates them."""
        renewed: dict[Tensor, State] = {}
        state: dict[str, list[Tensor]] = {}
        names = self._state_names(group)
        known = [(x, self.state.get(x, {})) for x in parameters] if names else []
        specs = {x._spec for x, _ in known}
        for name in names:
            state[name] = values = []
            wanted = {spec: _state_spec(name, spec) for spec in specs}
            for x, entries in known:
                value = entries.get(name)
                if not isinstance(value, Tensor) or value._spec is not wanted[x._spec]:
                    value = (renewed.get(x) or renewed.setdefault(x, self._ready_state(group, x)))[name]
                values.append(value)
        return parameters, renewed, self._call(group, parameters, gradients, state, rates, None)

    def _call(
        self,
        group: Group,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        state: dict[str, list[Tensor]],
        rates: Rates,
        skip: Tensor | None,
    ) -> PendingCall:
        assert self._UPDATE
        counts = state.pop("step", [])
        return self._UPDATE.call(parameters, gradients, [*state.values()], counts, rates, self._variant(group), skip)

    @no_grad()
    def _update(
        self,
        group: Group,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        rates: Rates,
        skip: Tensor | None = None,
    ) -> None:
        """A step as ops alone, for parameters of one device and dtype whose state is ready.

        A rate is a number or a 0-dim float64 tensor, with the same result. If `skip` is true, no bit changes.
        """
        for run in cut(parameters, self._width(group)):
            state = {name: [self.state.get(x, {})[name] for x in parameters[run]] for name in self._state_names(group)}
            apply(*self._call(group, parameters[run], gradients[run], state, rates, skip))

    def state_dict(self) -> dict[str, Any]:
        """The "state" by parameter number, and the "param_groups". Its tensors are the optimizer's own, not copies."""
        self._announce("save_pre")
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        state = {number: self.state[x] for x, number in numbers.items() if x in self.state}
        state = {key: x for key, x in state.items() if not isinstance(x, dict) or x}
        state |= {key: x for key, x in self.state.items() if not isinstance(key, Tensor)}
        saved = {
            "state": {key: copy.copy(x) if isinstance(x, dict) else x for key, x in state.items()},
            "param_groups": [{**group, "params": [numbers[x] for x in group["params"]]} for group in self.param_groups],
        }
        return self._edited("save", saved)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a copy of saved options and state. On an error the optimizer is unchanged."""
        where = f"{type(self).__name__}.load_state_dict"
        state_dict = self._edited("load_pre", dict(state_dict)) if isinstance(state_dict, Mapping) else {}
        if not {"state", "param_groups"} <= state_dict.keys():
            raise ValueError(f"{where}: expected a dict with the keys 'state' and 'param_groups'")
        mode.current().interceptor.on_change(where, self._parameters())
        saved_groups = state_dict["param_groups"]
        theirs, ours = ([len(group["params"]) for group in groups] for groups in (saved_groups, self.param_groups))
        if theirs != ours:
            raise ValueError(f"{where}: the saved groups have {theirs} parameters, but this optimizer's have {ours}")
        groups = [
            group | copy.deepcopy(dict(saved)) | {"params": group["params"]}
            for group, saved in zip(self.param_groups, saved_groups, strict=True)
        ]
        for group in groups:
            self._check_options(group)

        numbers = [number for group in saved_groups for number in group["params"]]
        parameters = dict(zip(numbers, self._parameters(), strict=True))
        state: defaultdict[Any, Any] = defaultdict(dict)
        for key, saved in state_dict["state"].items():
            if key in parameters:
                self._check_state(key, parameters[key], saved)
                state[parameters[key]] = self._copy_of_state(parameters[key], saved)
            elif self._UPDATE and isinstance(key, int):
                raise ValueError(f"{where}: there is state for parameter {key}, which is in no saved group")
            else:
                state[key] = _copied(saved, None)

        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self.state = state  # a wrapper may have a property for it
        self.__setstate__({"state": state, "param_groups": self.param_groups})
        self._announce("load")

    @no_grad()
    def _copy_of_state(self, parameter: Tensor, saved: Any) -> Any:
        """A copy on the parameter's device. A subclass's own state keeps its dtypes, as float32 master weights must."""
        if not self._UPDATE:
            return _copied(saved, parameter.device)
        state = {}
        for name, value in saved.items():
            if name in self._GRAPH_KEYS and isinstance(value, Tensor):
                wanted = _state_spec(name, parameter._spec)
                state[name] = parameter.new_empty(wanted.shape, dtype=wanted.dtype).copy_(value.reshape(wanted.shape))
            else:
                state[name] = _copied(value, parameter.device)
        return state

    def __getstate__(self) -> dict[str, Any]:
        """As in PyTorch, a copy or a pickle has no hooks."""
        return {name: value for name, value in vars(self).items() if name not in ("_step_hooks", "_state_hooks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickling and `load_state_dict` end here, so a subclass may extend it to bring old state up to date."""
        vars(self).update(state)

    def __repr__(self) -> str:
        groups = [
            f"Parameter Group {place}\n" + "".join(f"    {k}: {group[k]}\n" for k in sorted(group) if k != "params")
            for place, group in enumerate(self.param_groups)
        ]
        return f"{type(self).__name__} (\n" + "\n".join(groups) + ")"


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [x._grad for x in parameters if x._grad is not None]


@functools.lru_cache(maxsize=4096)
def _state_spec(name: str, parameter: Spec) -> Spec:
    """A count is float32, as in PyTorch's checkpoints. In half precision, squares would underflow and means stall."""
    if name in _SCALARS:
        return make_spec((), dtypes.float32, parameter.device)
    return make_spec(parameter.shape, dtypes.widened(parameter.dtype), parameter.device, parameter.strides)


@no_grad()
def _copied(value: Any, where: device | None) -> Any:
    return map_leaves(
        lambda x: x.to(where or x.device, copy=True) if isinstance(x, Tensor) else copy.deepcopy(x), value
    )
