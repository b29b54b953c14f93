"""Runs calls within a budget, and keeps for each activation what is needed to make it again."""

from __future__ import annotations

import copy
import operator
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

from minitensor.base import devices, mode
from minitensor.base.errors import OutOfMemoryError
from minitensor.base.spec import Spec
from minitensor.memory.allocator import ALIGNMENT
from minitensor.memory.mapped_extent import sweeper
from minitensor.memory.sizes import format_bytes
from minitensor.vm.backing import Backing
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.executor import Call, Executor, Usage
from minitensor.vm.remat import casts
from minitensor.vm.remat.addresses import Addresses
from minitensor.vm.remat.chains import is_link
from minitensor.vm.remat.exclusion import exclusively
from minitensor.vm.remat.lifetimes import Lifetimes
from minitensor.vm.remat.lookahead import Lookahead
from minitensor.vm.remat.refusal import Need, refusal
from minitensor.vm.remat.replays import Replayer
from minitensor.vm.remat.resident_set import ResidentSet
from minitensor.vm.remat.storage import MOVABLE, Handle, Loan, RematStorage, value_of
from minitensor.vm.remat.values import SMALL, Recipe, Value
from minitensor.vm.storage import VmStorage
from minitensor_kernels.layout import round_up

_tag_of = operator.itemgetter(1)  # an allocation


class RematExecutor(Executor):
    """Keeps any device to a budget.

    Whether a call fits depends only on the program, never on what was evicted: it does if its own operands do, beside
    what is lent. So a program that works under some budget works under every larger one.

    A call may also read plain storages: foreign memory, and tensors from before the plain device came under the budget.
    Those are not counted. They may change unseen, as lent ones may, so what is made from either gets no recipe.
    """

    can_spill = True
    is_bypassed: ClassVar[bool] = False  # in a loader's worker, whose new tensors are plain

    def __init__(self, plain: DeviceExecutor, budget: int | None = None) -> None:
        self.plain, self.device, self.has_values = plain, devices.with_remat(plain.device), plain.has_values
        self.residents = residents = ResidentSet(plain)
        self._replayer, self._look_ahead = Replayer(residents, self.prepare), Lookahead(residents)
        self._lifetimes, self._addresses = Lifetimes(residents, self._replayer), Addresses(residents, self._replayer)
        self.released: deque[Handle] = deque()
        self.returned: deque[RematStorage] = deque()  # once for each loan that has ended
        self.set_budget(budget)

    def for_plain_device(self) -> RematExecutor:
        """One that shares all of this one's memory and bookkeeping, but whose tensors have the plain device's name."""
        twin = copy.copy(self)
        twin.device = self.plain.device
        return twin

    def __enter__(self) -> ResidentSet:
        """Begin the bookkeeping."""
        exclusively.__enter__()
        try:
            while self.returned:
                self._take_back(self.returned.popleft())
            while self.released:
                self._release(self.released.popleft())
        except BaseException:
            exclusively.__exit__()
            raise
        return self.residents

    def __exit__(self, *exception: object) -> None:
        self._replayer.let_go()
        exclusively.__exit__()

    def _take_back(self, storage: RematStorage) -> None:
        self._addresses.take_back(value := value_of(storage))
        if not value.loans:
            storage.address = MOVABLE
            self.plain.follow_borrowers()

    def _release(self, handle: Handle) -> None:
        if handle.is_lent_for_life:
            self._addresses.take_back(handle.value)
        self._lifetimes.let_go(handle.value)

    def collect(self) -> None:
        """Bring the counters up to date."""
        with self as residents:
            residents.report()

    def usage(self) -> Usage:
        residents, counts = self.residents, self.residents.counts
        so_far = counts.evictions + counts.spills, counts.bytes_read, counts.bytes_written, counts.wait_seconds
        return Usage(residents.used, residents.transfers.stored, *so_far)

    @property
    def _is_plain_for_now(self) -> bool:
        """What is made from pinned bytes only stages them, and to place it could move them."""
        return (self.residents.is_still or self.is_bypassed) and not self.device.rematable

    # Running

    def prepare(self, call: Call) -> Call:
        call = self.plain.prepare(call)
        return call if call.op.host else replace(call, run=self.run)

    def run(self, call: Call, operands: list[Any]) -> list[VmStorage]:
        with self as residents:
            if self._is_plain_for_now:
                return self._run_plainly(call, operands)
            values, inputs, unseen = _sorted_out(operands)
            if call.op.name == "clone" and (cast := casts.put_off(call, values[0], self.plain)):
                return [self.adopt(cast)]
            for storage in unseen:
                if not storage.is_resident:
                    operator.index(storage.address)  # which raises, and says why
            policy, seconds, current = residents.policy, residents.rates.seconds(call), mode.current()
            outputs, size = [], 0
            for nbytes, _ in call.allocations:
                outputs.append(value := Value(nbytes, policy.clock + seconds))
                size += value.size
            self._check_room(call.op.name, inputs, size, call.workspace_size)
            policy.note(call.op, inputs, outputs, seconds, current)
            # A write to several tensors is a side effect, such as an update, and is never done again.
            is_activation = current.makes_activations and call.mutates < 2
            can_replay = is_activation and not unseen and not (residents.lent and any(x.loans for x in inputs))
            recipe = Recipe(call, values, inputs, seconds) if can_replay else None
            if call.mutates:
                self._write(call, operands, values, inputs, recipe, is_activation)
            else:
                self._replayer.fetch(inputs)
                residents.launch(call, values, inputs, outputs, self._look_ahead)
                for value in outputs:
                    self._lifetimes.hold(value, is_root=not is_activation or value.size <= SMALL)
                self._lifetimes.record(recipe, outputs)
            residents.counts.useful_seconds += seconds
            return list(map(self._storage_of, outputs, map(_tag_of, call.allocations)))

    def _run_plainly(self, call: Call, operands: list[Any]) -> list[VmStorage]:
        storages = [x for x in operands if type(x) is RematStorage]
        with self.hold(call.op.name, storages, operands[: 2 * call.mutates : 2]) as (pinned, _):
            plain = dict(zip(storages, pinned, strict=True))
            return self.plain.run(call, [plain[x] if type(x) is RematStorage else x for x in operands])

    def _storage_of(self, value: Value, tag: Spec | None = None) -> VmStorage:
        return RematStorage(Handle(value, self), value.nbytes, True, tag, self.device)

    def _write(
        self,
        call: Call,
        operands: list[Any],
        values: list[Any],
        inputs: list[Value],
        recipe: Recipe | None,
        is_activation: bool,
    ) -> None:
        residents = self.residents
        targets = [x for x in dict.fromkeys(operands[: 2 * call.mutates : 2]) if type(x) is RematStorage]
        if backing := _backing_to_share(call, values):
            return self.replace(targets[0], backing)
        self._lifetimes.spare_dependants([x.memory.value for x in targets])
        if recipe and is_link(recipe) and (earlier := values[0].recipe) and is_link(earlier):
            recipe.seconds -= 2 * values[0].nbytes / residents.rates.bytes  # the two will be replayed in one pass
        self._replayer.fetch(inputs)
        for storage in targets:
            if (old := storage.memory.value).is_root or old in residents.transfers.writing:
                residents.make_dirty(old)
        is_whole = False
        try:
            residents.launch(call, values, inputs, [], self._look_ahead)
            is_whole = True
        finally:  # a kernel that met a bad value may have written part of its target
            for storage in targets:
                if not (old := storage.memory.value).is_root:  # a root's old contents have no readers left
                    storage.memory.value = new = Value(storage.nbytes, residents.policy.clock)
                    new.trail, old.trail = old.trail, None
                    residents.hand_over(old, new)
                    self._lifetimes.hold(new, is_root=is_whole and not is_activation)
                    self._lifetimes.record(recipe if is_whole and old.recipe else None, [new])
                    self._lifetimes.let_go(old)
        return None

    def _check_room(self, what: str, inputs: Collection[Value], outputs: int = 0, workspace: int = 0) -> None:
        residents, workspace = self.residents, round_up(workspace, ALIGNMENT)
        total = residents.lent + outputs + workspace
        for value in inputs:
            total += 0 if value.loans else value.size
        if total > residents.limit:
            raise refusal(self.device, Need(what, inputs, outputs, workspace, total), residents)
        if total > residents.counts.floor:
            residents.counts.floor = total

    def make_root(self, value: Value) -> None:
        if not value.is_root:
            with self:
                self._lifetimes.make_root(value)

    def allocate(self, nbytes: int) -> VmStorage:
        with self as residents:
            if self._is_plain_for_now:
                return self.plain.allocate(nbytes)
            value = Value(nbytes, residents.policy.clock)
            self._check_room("a copy", [], value.size)
            residents.policy.note("a copy", [], [value], 0.0, mode.current())
            residents.place(value, ())
            residents.report()
            self._lifetimes.hold(value, is_root=True)
            residents.policy.enqueue(value)
            return self._storage_of(value)

    # Addresses

    @contextmanager
    def hold(
        self, what: str, storages: Sequence[VmStorage], written: Sequence[VmStorage] = (), scratch: int = 0
    ) -> Iterator[tuple[list[VmStorage], VmStorage]]:
        """Pin some storages for a block, beside `scratch` more bytes. It gives plain storages for both."""
        with self as residents:
            values = {x: x.memory.value for x in storages if type(x) is RematStorage}
            targets, block = [values[x] for x in written if x in values], Value(scratch)
            self._check_room(what, inputs := list(values.values()), 0, scratch)
            self._lifetimes.before_unseen_writes(targets)
            residents.policy.note(what, inputs, [], 0.0, mode.current())
            with self._addresses.holding(inputs, block):
                for value in targets:
                    residents.make_dirty(value)
                at = self.plain.storage_at
                pinned = [at(values[x].address, x.nbytes, x, x.tag) if x in values else x for x in storages]
                yield pinned, at(block.address if scratch else 0, scratch, None)

    def lend(self, storage: RematStorage) -> VmStorage:
        with self:
            self._check_room("sharing a tensor's memory", [value := value_of(storage)])
            self._lifetimes.before_unseen_writes([value])
            self._addresses.lend(value)
            storage.address = value.address
            return self.plain.storage_at(value.address, storage.nbytes, Loan(storage), storage.tag)

    def pin_for_life(self, storage: RematStorage) -> int:
        with self:
            loan = self.lend(storage)
            if not storage.memory.is_lent_for_life:
                self._addresses.lend(value_of(storage))
                storage.memory.is_lent_for_life = True
            return operator.index(loan.address)

    def data_ptr(self, storage: RematStorage) -> int:
        """It pins nothing large: a library that saves a model asks every weight for it, and then reads them all."""
        with self:
            handle, value = storage.memory, value_of(storage)
            if handle.token is None and not value.mapping:
                if value.loans or value.size <= SMALL:
                    return self.pin_for_life(storage)
                if self.plain.link:
                    handle.token = Addresses.token_for(value)
                else:
                    self._check_room("data_ptr", [value])
                    self.make_root(value)
                    self._addresses.map(value)
            if value.mapping:
                sweeper.start()
            address: int = handle.token or value.address
            return address

    # Backings

    def store(self, storage: VmStorage) -> Backing:
        """The value shares it, so the recipes that read it need keep nothing in the arena."""
        if type(storage) is not RematStorage:
            return self.plain.store(storage)
        with self as residents:
            if (value := value_of(storage)).is_absent or value.mapping:  # whose pages count as they are read
                self._replayer.fetch([value])
            return residents.store(value)

    def backing_of(self, storage: VmStorage) -> Backing | None:
        with self:  # or another thread could bring it back, and begin to write a backing
            return value_of(storage).backing if type(storage) is RematStorage and not storage.is_resident else None

    def adopt(self, backing: Backing) -> VmStorage:
        """It takes no room until it is read."""
        with self as residents:
            if self._is_plain_for_now:
                return self.plain.adopt(backing)
            value = Value(backing.nbytes, residents.policy.clock)
            residents.transfers.set_backing(value, backing)
            self._lifetimes.hold(value, is_root=True)
            return self._storage_of(value)

    def replace(self, storage: VmStorage, backing: Backing) -> None:
        """Write all of a storage, by giving it a backing's bytes. As a rule that moves none."""
        with self as residents:
            value = storage.memory.value if type(storage) is RematStorage else None
            if value is None or value.loans or value.mapping:
                with storage.pin(write=True) as pinned:
                    return backing.read(self.plain.span(pinned.address, storage.nbytes)).wait()
            self._lifetimes.before_unseen_writes([value])
            residents.drop(value)
            return residents.transfers.set_backing(value, backing)

    def evict(self, value: Value) -> None:
        with self as residents:
            if value.piece is not None and not value.loans:
                (residents.evict if value.recipe else residents.spill)(value)

    # The budget

    @property
    def budget(self) -> int | None:  # type: ignore[override]
        return self.residents.budget

    @property
    def room(self) -> int:
        return self.residents.room

    def set_budget(self, budget: int | None) -> None:
        with self as residents:
            if residents.lent > residents.arena.limit_for(budget):
                raise OutOfMemoryError(
                    f"the budget cannot be lowered to {format_bytes(budget or 0)}: on {self.plain.device}, tensors "
                    f"that arrays or other libraries can see hold {format_bytes(residents.lent)}"
                )
            residents.set_budget(budget)

    def empty_cache(self) -> None:
        with self as residents:
            residents.empty_cache()


def _sorted_out(operands: list[Any]) -> tuple[list[Any], list[Value], list[VmStorage]]:
    """The operands with values for storages, those values once each, and the plain storages."""
    values, unseen = [], []
    inputs: dict[Value, None] = {}
    for x in operands:
        if type(x) is RematStorage:
            x = x.memory.value
            inputs[x] = None
        elif type(x) is not int and isinstance(x, VmStorage):
            unseen.append(x)
        values.append(x)
    return values, list(inputs), unseen


def _backing_to_share(call: Call, values: list[Any]) -> Backing | None:
    """Of the source, if this is a copy of all of one value that is off the device to all of a root."""
    if call.op.name != "copy_" or type(target := values[0]) is not Value or type(source := values[2]) is not Value:
        return None
    spec = call.inputs[0]
    assert spec
    is_alike = spec is call.inputs[1] and call.tags[0] is call.tags[1] and spec.is_contiguous
    is_whole = is_alike and spec.extent == target.nbytes == source.nbytes
    return source.backing if is_whole and target.is_root and source.piece is None and source is not target else None
