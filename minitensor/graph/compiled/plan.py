"""One compiled form of a function, for one signature."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import repeat
from typing import Any

from minitensor.base import mode
from minitensor.base.devices import CPU
from minitensor.core import exchange
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import check_recordable_write, record_write
from minitensor.graph.aliasing import Aliasing
from minitensor.graph.compiled.backward import Backward, CompiledBackward
from minitensor.graph.compiled.cutting import Halves
from minitensor.graph.compiled.faults import ERRORS
from minitensor.graph.compiled.rollback import copies_of, roll_back
from minitensor.graph.compiled.running import Runner, is_under_budget, lying_as, offsets_of, tables_for
from minitensor.graph.compiled.structure import Form, Pieces
from minitensor.graph.compiled.tracing import Trace
from minitensor.graph.executable import Environment
from minitensor.graph.guard import Guard
from minitensor.graph.ir import Program, uses_in
from minitensor.graph.passes.constant_folding import unfold
from minitensor.graph.sharing import Shared
from minitensor.vm.storage import VmStorage


class Declined(Exception):
    """The plan cannot serve this call."""


class Plan:
    def __init__(self, function: Callable[..., Any], form: Form, trace: Trace, guard: Guard, shared: Shared) -> None:
        self.guard, self.known, self._trace = guard, trace.known, trace
        self.hits = self.last_use = 0
        halves = Halves(trace)
        self.program = program = halves.forward
        self._written_inputs, self._own_count = halves.written_inputs, len(trace.program.results)
        overwritten = uses_in(program).overwriter
        variables = dict(zip(trace.program.variables, trace.storages, strict=True))
        self._written = {storage for value, storage in variables.items() if value in overwritten}
        self._aliasing = Aliasing(trace.storages, self._written, halves.written_inputs)
        # A checkpoint's second run has to give the same results, and leave alone what the first has written.
        self.can_run_twice = not (halves.written_inputs or halves.stateful)
        self._backward = Backward(function, form, trace, guard, halves) if trace.backward else None

        self._runner = self._runner_for(program)
        folded = shared.folded_for(replace(program, variables=trace.program.variables), trace.storages)
        read = {value for node in program.prologue for value in node.sources}
        self._folded, self._folded_at = [folded[value] for value in program.folded], object()
        self._folded_from = [storage for value, storage in variables.items() if value in read]
        self._prologue = Runner(program.prologue, trace.program.variables, program.folded)

    def _runner_for(self, program: Program) -> Runner:
        traced = self._trace.program
        given = (*(x.memory for x in traced.inputs), *traced.variables, *program.numbers, *program.folded)
        return Runner(program.nodes, given, [x.memory for x in program.results])

    @functools.cached_property
    def _unfolded(self) -> Runner:
        """Under a budget, what would be folded takes room only while it is used."""
        return self._runner_for(unfold(self.program, ()))

    def _fresh_folded(self, variables: list[VmStorage]) -> list[VmStorage]:
        marks = exchange.change_marks(self._folded_from), Environment.now()
        storages: list[Any] = [x.storage for x in self._folded]
        if marks != self._folded_at or None in storages:
            storages.clear()
            self._hold_folded(repeat(None))
            storages += map(Storage, self._prologue(variables.copy(), {}))
            self._hold_folded(storages)
            self._folded_at = marks
        return [storage.vm for storage in storages]

    def _hold_folded(self, storages: Iterable[Storage | None]) -> None:
        """Other plans that fold alike share them."""
        for folded, storage in zip(self._folded, storages, strict=False):
            folded.storage = storage

    def __call__(self, given: Pieces) -> Any:
        trace, inputs, now = self._trace, given.tensors, mode.current()
        if now.is_rerun:  # a view may have made an input row-major since the first run, or a hook have laid it out anew
            if [x._spec.like() for x in inputs] != [x.spec.like() for x in trace.inputs]:
                raise Declined
            inputs = [lying_as(x, *each[:3]) for x, each in zip(inputs, trace.inputs, strict=True)]
        if (self._written or self._written_inputs) and self._aliasing.objection([x._storage for x in inputs]):
            raise Declined
        if trace.sees_offsets and offsets_of(inputs):
            raise Declined
        for place in trace.recorded_inputs:
            check_recordable_write("compile", inputs[place])
        draws = [number for generator in trace.generators for number in generator._draw(CPU)]
        node = CompiledBackward(self._backward, given, inputs, draws) if self._backward else None
        with mode.using(inside="function") if node else nullcontext():
            storages = self._run_or_decline(inputs, draws, now.region)
        if now.region:
            self._tell(now.region, given.tensors, draws, storages)
        if node:
            for output, place in enumerate(trace.recorded_inputs):
                record_write(inputs[place], (node, output))
            node.save(inputs, storages)
        if not now.is_rerun:
            self.guard.repeat_changes()
        pieces = Pieces(trace.results.make(inputs, storages, node), given.parts, trace.held)
        result = pieces.build(trace.form)
        for place, form in trace.writes:
            pieces.refill(given.parts[place], form)
        return result

    def _run_or_decline(self, inputs: Sequence[Tensor], draws: list[int], region: mode.Region | None) -> list[Storage]:
        """Bad values are for the function to raise its own error about, or to catch it."""
        trace, flag, written = self._trace, self._own_count - 1, [inputs[place] for place in self._written_inputs]
        copies = copies_of(self._written, written) if trace.is_checked or trace.catches else []
        try:
            storages = [Storage(vm) for vm in self._run(inputs, draws, region)]
            if not trace.is_checked or wrap(self.program.results[flag].spec, storages[flag]).item():
                return storages
        except ERRORS as error:
            is_fault = type(error) in ERRORS and any(node.op.fault for node in trace.program.nodes)
            if not is_fault or ((self._written or written) and not copies):  # to copy a cache always would be slow
                raise
        roll_back(copies, trace.generators, draws)
        raise Declined

    def _run(self, inputs: Sequence[Tensor], draws: list[int], region: mode.Region | None) -> list[VmStorage]:
        trace, storages = self._trace, self._trace.storages
        skipped = {x for x in self._written if not region.may_write(trace.captured[x])} if region else set()
        if skipped:  # nothing reads these writes, so they can go to copies
            storages = [x.clone() if x in skipped else x for x in storages]
        for storage in (*(self._written - skipped), *(inputs[place]._storage for place in self._written_inputs)):
            storage.version += 1
        variables, runner = [storage.vm for storage in storages], self._runner
        given = [*(x._storage.vm for x in inputs), *variables, *tables_for(self.program.numbers, draws)]
        if self._folded and is_under_budget(runner.devices):
            self._hold_folded(repeat(None))
            runner = self._unfolded
        elif self._folded:
            given += self._fresh_folded(variables)
        return runner(given, offsets_of(inputs))

    def _tell(self, region: mode.Region, inputs: list[Tensor], draws: list[int], storages: list[Storage]) -> None:
        """To a checkpoint the whole call is one op."""
        captured = (x for storage, x in self._trace.captured.items() if storage not in self._written)
        made = [wrap(read.spec, storage) for read, storage in zip(self.program.results, storages, strict=True)]
        region.note((self,), [*inputs, *captured, *draws], made, False)
