"""A Graph's plans as data, so that another process can run them without tracing. `docs/graph.md` has the format."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from minitensor.base import devices, dtypes
from minitensor.base.devices import CPU
from minitensor.base.errors import OutOfMemoryError
from minitensor.base.nesting import leaves, map_leaves
from minitensor.base.spec import Spec, make_spec
from minitensor.core import pickling
from minitensor.core.exchange import peek
from minitensor.core.generator import default_generator, meta_generator
from minitensor.core.storage import Storage, storage_from_bytes
from minitensor.core.tensor import Tensor, wrap
from minitensor.graph import state
from minitensor.graph.effects import Effects
from minitensor.graph.encoding import Decoder, Encoder
from minitensor.graph.guard import Guard
from minitensor.graph.holding import guard_cuts, under_budgets
from minitensor.graph.ir import Value, uses_in
from minitensor.graph.members import Members
from minitensor.graph.plan import OUTPUT, GraphPlan, Trace
from minitensor.graph.signature import Signature
from minitensor.graph.tracer import NUMBER_BYTES
from minitensor.graph.verify import Verifier
from minitensor.graph.watch import Watch
from minitensor.module.loading import copy_all
from minitensor.module.module import Module
from minitensor.ops.math.comparison import equal
from minitensor.serialization.limits import parse_json
from minitensor.vm import runtime
from minitensor.vm.transfer import move_bytes

FORMAT = 1
_MOST_PLAN_BYTES = 256 << 20
_SETTINGS = "_amp_dtype", "_fuses", "_accumulation_steps"  # of the config, which a trace has built in


def _raw(storage: Storage) -> Tensor:
    """All of a storage's bytes, as they lie."""
    return wrap(make_spec([storage.vm.nbytes], dtypes.uint8, storage.device), storage)


def _same_bits(given: Tensor, ours: Tensor) -> bool:
    words = dtypes.named(f"int{8 * ours.itemsize}")
    return given.dtype is ours.dtype and equal(given.to(ours.device).view(words), ours.view(words))


def _copy_of(storage: Storage) -> Storage:
    """Its bytes as they lie, with no tag."""
    return Storage(move_bytes(storage.vm, 0, storage.vm.nbytes, storage.device))


def _storage_from(raw: Tensor, where: devices.device) -> Storage:
    return raw.detach().flatten().to(where, copy=True)._storage


def _structures(members: Members) -> dict[str, int]:
    """A checksum for each module, of what a trace may have built in."""

    def facts(root: Module) -> Iterator[object]:
        yield root
        for module in root.modules():
            yield _plain_attributes(vars(module)), len(module._hook_records)
        yield [x.requires_grad for x in root.parameters()] * bool(members.training.trainers)

    return {name: zlib.crc32(repr([*facts(module)]).encode()) for name, module in members.modules().items()}


def _plain_attributes(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Numbers, flags and strings, and tuples of them. A plan holds the modes itself."""
    return {
        name: repr(value)
        for name, value in sorted(attributes.items())
        if name != "training"
        and all(isinstance(x, int | float | str) for x in (value if type(value) is tuple else [value]))
    }


def _sealed(description: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(description, separators=(",", ":")).encode()
    return {"exe_plan": _raw(storage_from_bytes(text)), "checksum": hashlib.sha256(text).hexdigest()}


def _unsealed(saved: Mapping[str, Any]) -> Any:
    if not isinstance(saved, Mapping) or "format" not in saved:
        raise ValueError("it is not a dict from runtime_state_dict()")
    if saved["format"] != FORMAT:
        raise ValueError(f"it has format {saved['format']!r}, and this version of minitensor reads format {FORMAT}")
    if not isinstance(plan := saved["exe_plan"], Tensor) or plan.nbytes > _MOST_PLAN_BYTES:
        raise ValueError("its exe_plan is not a tensor of at most 256 MiB")
    if hashlib.sha256(text := peek(plan, lambda array: array.tobytes())).hexdigest() != saved["checksum"]:
        raise ValueError("it is damaged: its exe_plan does not match its checksum")
    return parse_json(text)


@contextmanager
def _reading(op: str) -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:
        raise
    except (ValueError, TypeError, IndexError, KeyError, AttributeError, RuntimeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise RuntimeError(f"{op}: this runtime state cannot be used: {reason}") from None


def save(members: Members, destination: dict[str, Any] | None, with_eager: bool) -> dict[str, Any]:
    members.cache.drop_stale()
    plans = [plan for plan in members.cache.plans() if not (plan.guard.changes_more_than_modes or plan.trace.checks)]
    if not members.saves_runtime_state or not plans:
        raise RuntimeError(
            "runtime_state_dict: call enable_save_runtime_state_dict(), and then the Graph, first. "
            "A call counts only if no attribute of its modules has changed during it, or since, and "
            "detect_anomaly was off."
        )
    encoder, in_modules = Encoder(), members.module_tensors()
    named = members.captured_tensors() | members.training_tensors() | in_modules
    names = {x._storage: name for name, x in reversed(named.items())}
    attributes = {x: name for name, x in members.attribute_tensors().items()}
    states: dict[str, Tensor] = {}
    layouts: dict[str, Any] = {}

    def name_of(storage: Storage, kind: str) -> str:
        if storage not in names:
            names[storage] = name = f"{kind}-{len(states)}"
            states[name] = _raw(_copy_of(storage))
        return names[storage]

    for name, x in named.items():
        layouts[name] = [encoder.spec(x._spec), x._offset, names[x._storage], attributes.get(x)]
    states |= {name: _raw(x._storage) for name, x in members.captured_tensors().items()}
    described = []
    for plan in plans:
        if not {default_generator, meta_generator}.issuperset(plan.trace.generators):
            raise RuntimeError("runtime_state_dict: a Graph that draws from a Generator of its own cannot be saved")
        trace, (program, folded) = plan.trace, plan.as_folded()
        facts = tuple(trace.signature), trace.outputs, trace.written_inputs, trace.built_in, trace.modes
        described.append({
            "program": encoder.program(program),
            "variables": [name_of(storage, "Constant") for storage in trace.storages],
            "folded": [name_of(storage, "Folded") for storage in folded],
            "draws": len(trace.generators),
            "meta_draws": [at for at, generator in enumerate(trace.generators) if generator is meta_generator],
            "under_budgets": encoder.plain([*under_budgets(program.devices())]),
            "facts": encoder.plain(facts),
            "python": {name: sorted(sums) for name, sums in sorted(plan.guard.fingerprints.items())},
            "writes": encoder.plain(trace.writes),
        })  # fmt: skip
    settings = encoder.plain([getattr(members.config, name) for name in (*_SETTINGS, "_budget")])
    description = {"plans": described, "layouts": layouts, "settings": settings, "modules": _structures(members)}
    description["attributes"] = _plain_attributes(members.attributes)
    result = OrderedDict() if destination is None else destination
    result.update(format=FORMAT, graph_name=members.name, **_sealed(description | encoder.tables()))
    result.update(states=states, training=state.training_state(members))
    result.update(modules={name: x.detach() for name, x in in_modules.items()} if with_eager else {})
    return result


def retargeted(saved: Mapping[str, Any], where: devices.DeviceLike) -> dict[str, Any]:
    gpu = devices.resolve_gpu("runtime_state_dict_to", where)
    with _reading("runtime_state_dict_to"):
        description = _unsealed(saved)
        if sum(name != "cpu" for name in description["devices"]) != 1:
            raise ValueError(f"it is for {' and '.join(description['devices'])}, and not for one GPU")
        description["devices"] = [name if name == "cpu" else str(gpu) for name in description["devices"]]
        moved = map_leaves(lambda x: x.to(gpu) if isinstance(x, Tensor) and x.is_cuda else x, dict(saved))
        return dict(moved | _sealed(description))


class _Binder:
    """Finds a storage for each saved name. It changes nothing until `commit`."""

    def __init__(
        self, members: Members, saved: Mapping[str, Any], layouts: Mapping[str, Any], decoder: Decoder
    ) -> None:
        self._members, self._saved = members, saved
        self._storages: dict[str, Storage] = {}
        self._copies: dict[Tensor, Tensor] = {}
        self.captured: list[Tensor] = []
        ours, attributes = members.module_tensors() | members.training_tensors(), members.attribute_tensors()
        for name, (spec_number, offset, owner, attribute) in layouts.items():
            spec = decoder.spec(spec_number)
            tensor = ours.get(state.by_role(members, name)) if attribute is None else attributes.get(attribute)
            tensor = (
                self._captured(name, tensor, spec, offset)
                if name in saved["states"]
                else self._named(name, tensor, spec)
            )
            if tensor is None:
                continue
            if (tensor._spec, tensor._offset) != (spec, offset):
                here = f"{tensor._spec} on {tensor.device}"
                raise ValueError(f"{name} was {spec} on {spec.device}; here it is {here}, or has other strides")
            if self._storages.setdefault(owner, tensor._storage) is not tensor._storage:
                raise ValueError(f"{name} shared its memory with {owner}, and here it does not")
        if len(set(self._storages.values())) < len(self._storages):
            raise ValueError("tensors that share memory here did not when it was saved")

    def _captured(self, name: str, ours: Tensor | None, spec: Spec, offset: int) -> Tensor:
        """A module's attribute takes the saved values. Any other is made anew."""
        whole = _storage_from(self._saved["states"][name], spec.device)
        layout = offset // spec.dtype.itemsize, spec.shape, spec.strides, spec.dtype, spec.device
        given = pickling.rebuild(Tensor, whole, *layout, False)
        if ours is not None:
            self._copies[ours] = given
        self.captured.append(given if ours is None else ours)
        return self.captured[-1]

    def _named(self, name: str, ours: Tensor | None, spec: Spec) -> Tensor | None:
        """The Graph's own tensor, or else the one that was saved `with_eager`."""
        if (given := self._saved["modules"].get(name)) is None:
            return ours
        if ours is None:
            if spec.dense_order() and (given.shape, given.dtype) == (spec.shape, spec.dtype):  # a file has it row-major
                return wrap(spec, Storage(runtime.executor_for(spec.device).allocate(spec.extent))).copy_(given)
            copy: Tensor = given.to(spec.device, copy=True)
            return copy
        if not _same_bits(given, ours):
            raise ValueError(f"{name} has other values there; load the modules' state dict first")
        return ours

    def find(self, name: str, value: Value) -> Storage | None:
        if name not in self._storages and name in self._saved["states"]:
            self._storages[name] = _storage_from(self._saved["states"][name], value.device)
        storage = self._storages.get(name)
        if storage and (storage.device is not value.device or storage.make_row_major().nbytes < value.nbytes):
            raise ValueError(f"{name} has another size or device")
        return storage

    def commit(self) -> None:
        copy_all(self._copies)
        self._members.captured = self.captured


def _guard(members: Members, modes: tuple[bool, ...]) -> Guard:
    """As if the modules were in the modes that they were traced in."""
    modules = list(members.named_modules().values())
    before = [module.training for module in modules]
    try:
        for module, is_training in zip(modules, modes, strict=bool(modules)):
            module.training = is_training
        members.training.add_to(watch := members.watch(Watch(foresees=True)))
        effects = Effects(watch)
        watch.ignore_method(members.kind, "build")  # a loaded plan stands in for it, whatever it is
        return Guard(watch, effects)
    finally:
        for module, is_training in zip(modules, before, strict=True):
            module.training = is_training


def _trace(members: Members, saved: Any, decoder: Decoder, binder: _Binder, verify: Verifier) -> tuple[Trace, Any]:
    """With the prologue's results, if that cannot be run."""
    program = verify(decoder.program(saved["program"]), "loading")
    signature, outputs, written, built_in, modes = decoder.plain(saved["facts"])
    rates, ours = members.training.rates()
    if built_in != ours:
        raise ValueError("it was made with other optimizers, options of theirs, or loss scaling")
    count = sum(leaf is OUTPUT for leaf in leaves(outputs))
    number_bytes = NUMBER_BYTES * (len(rates) + 2 * saved["draws"])
    if count + len(written) > len(program.results) or any(x.nbytes > number_bytes for x in program.numbers):
        raise ValueError("its parts do not agree")
    found = [binder.find(name, x) for name, x in zip(saved["variables"], program.variables, strict=True)]
    needed = uses_in(program).readers
    for name, value, storage in zip(saved["variables"], program.variables, found, strict=True):
        if storage is None and value in needed:
            raise ValueError(f"it needs {name}, which this Graph lacks; give it the module, or save with_eager=True")
    # A variable that is only folded from may be missing, and then the saved results stand.
    folded = None if all(found) else [binder.find(*pair) for pair in zip(saved["folded"], program.folded, strict=True)]
    if folded and not all(folded):
        raise ValueError("it lacks a folded weight")
    storages = [x or Storage(runtime.plain_executor(CPU).allocate(0)) for x in found]
    on_meta = set(saved.get("meta_draws", ()))
    generators = [meta_generator if at in on_meta else default_generator for at in range(saved["draws"])]
    facts = outputs, count, written, built_in, modes, decoder.plain(saved.get("writes", ["list"])), binder.captured
    return Trace(Signature(*signature), program, storages, generators, *facts), folded


def _plan(
    members: Members, saved: Any, decoder: Decoder, trace: Trace, folded: Any, has_build: bool
) -> GraphPlan | None:
    """None if it is better traced anew."""
    guard, used = _guard(members, trace.modes), trace.program.devices()
    if has_build and members.training.trainers:
        if not under_budgets(used).keys() <= {*decoder.plain(saved.get("under_budgets", ["list"]))}:
            return None  # its largest op would be many times that of a new trace
        guard_cuts(guard, used)
    if not _is_for_this_python(saved, guard, has_build):
        return None
    return GraphPlan(trace, guard, members.shared, members.config._budget, folded)


def _is_for_this_python(saved: Any, guard: Guard, has_build: bool) -> bool:
    """Whether the globals and the other plain values that both processes see are as the trace found them."""
    for name, sums in dict(saved.get("python", {})).items():
        if name in guard.fingerprints and not guard.fingerprints[name].issuperset(sums):
            if not has_build:
                raise ValueError(f"it was made with another value of {name}")
            return False
    return True


def _half_precision_state(training: Mapping[str, Any]) -> set[str]:
    """0.1.0 gave a half-precision parameter such state, and its plans cannot run on the float32 that replaces it."""
    return {name for name, x in training.items() if isinstance(x, Tensor) and dtypes.widened(x.dtype) is not x.dtype}


def load(members: Members, saved: Mapping[str, Any], has_build: bool) -> None:
    config, settings_before = members.config, dict(vars(members.config))
    with _reading("load_runtime_state_dict"):
        description = _unsealed(saved)
        decoder, verify = Decoder(description), Verifier()
        *settings, budget = decoder.plain(description["settings"])
        if has_build and settings != [getattr(config, name) for name in _SETTINGS]:
            raise ValueError("it was made with another config: AMP, fusion or gradient accumulation differs")
        if changed := [name for name, crc in _structures(members).items() if description["modules"].get(name) != crc]:
            raise ValueError(f"it was made with another module as {changed[0]!r}, or without that one")
        for name, value in _plain_attributes(members.attributes).items():
            if (then := description["attributes"].get(name, value)) != value:
                raise ValueError(f"it was made with {name} = {then}, and here that is {value}")
        _, load_training = state.checked(members, saved["training"], strict=True, training_only=True)
        if has_build and (narrow := _half_precision_state(saved["training"])):  # the values load, and are traced anew
            layouts = {name: layout for name, layout in description["layouts"].items() if name not in narrow}
            description |= {"plans": [], "layouts": layouts}
        binder = _Binder(members, saved, description["layouts"], decoder)
        traces = [(each, _trace(members, each, decoder, binder, verify)) for each in description["plans"]]
        name = str(saved["graph_name"])
        try:
            vars(config).update(zip(_SETTINGS, settings, strict=True))
            config._budget = budget if config._budget is None else config._budget
            plans = [plan for each, parts in traces if (plan := _plan(members, each, decoder, *parts, has_build))]
        except BaseException:
            vars(config).update(settings_before)
            raise
    load_training()
    binder.commit()
    members.name = name
    members.cache.clear()
    if not has_build:  # it could never make again a plan that it dropped
        members.cache.size = max(members.cache.size, len(plans))
    for plan in plans:
        members.cache.add(plan)
