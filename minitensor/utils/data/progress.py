"""How far an epoch has come, and how to get there again.

No sampler is asked to seek. The generators go back to where the epoch began, and the sampler runs again up to where it
was, which costs no loading. So any sampler can resume whose order follows from those generators.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import numbers
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from minitensor import env
from minitensor.core.generator import Generator, default_generator
from minitensor.utils.data.dataset import IterableDataset
from minitensor.utils.data.interleaving import Interleaving, drawn_from, packed, unpacked
from minitensor.utils.data.randomness import (
    OWNED,
    PROCESS_WIDE,
    Sources,
    States,
    derived_seed,
    digest,
    nested_samplers,
    sources_of,
)
from minitensor.utils.data.sampler import draws_at_once, until_first_end

_FORMAT = 1


@dataclasses.dataclass
class Position:
    """A place in an epoch, as plain data. Batches are numbered in the order that the sampler gives them."""

    seed: int  # the same on every rank whose generator is
    start: States
    first_indices: list[int] | None = None  # to tell whether the order has come out the same again
    last_indices: list[int] | None = None
    drawn: int = 0
    pending: list[int] = dataclasses.field(default_factory=list)  # drawn, and not yet handed out
    failed: list[int] = dataclasses.field(default_factory=list)  # drawing these raised
    taken: list[int] = dataclasses.field(default_factory=list)  # for a stream in workers: the batches from each
    workers_start: list[States] = dataclasses.field(default_factory=list)  # and `Progress.workers` as the epoch began
    first_digests: list[int | None] = dataclasses.field(default_factory=list)  # of a stream, or of each worker's
    # Workers seed a stream only once, as it may go on to seed itself. An epoch that 0.1.0 saved ends as it began.
    seeds_each_batch: bool = True

    def check_digest(self, reader: int, found: int) -> None:
        """Hold the first batch of a stream that is read a second time to what it was."""
        self.first_digests += [None] * (reader + 1 - len(self.first_digests))
        if self.first_digests[reader] not in (None, found):
            warnings.warn(
                "DataLoader: the stream now starts with other samples, so this epoch may repeat or miss some. Seed any "
                "generator that it makes, and give it state_dict and load_state_dict if it has a state of its own",
                stacklevel=2,
            )
        self.first_digests[reader] = found


def _as_indices(request: Any) -> list[int] | None:
    items = request if isinstance(request, list | tuple) else [request]
    if (kinds := set(map(type, items))) == {int}:
        return list(items)
    return list(map(int, items)) if all(issubclass(kind, numbers.Integral) for kind in kinds) else None


def _check_order(position: Position, number: int, request: Any) -> None:
    """Hold a request that is drawn a second time to what is known of the first."""
    if not number and position.first_indices not in (None, _as_indices(request)):
        raise RuntimeError(
            "DataLoader: cannot resume, as the sampler now gives another order. Pass set_epoch the epoch "
            "that was saved, and give a sampler that has a state of its own state_dict and load_state_dict"
        )
    # No error, as it does no harm to a sampler whose batches are independent draws.
    if number == position.drawn - 1 and position.last_indices not in (None, _as_indices(request)):
        warnings.warn(
            "DataLoader: the sampler's order parts from the saved one after its first batch, so this epoch may repeat "
            "or miss samples. Give a sampler that draws as it goes a generator that nothing else draws from",
            stacklevel=2,
        )


class Progress:
    """One epoch of a loader. `position` is None before it begins, and after it has been seen to end."""

    def __init__(self, dataset: Any, sampler: Iterable[Any], generator: Generator | None) -> None:
        self.sampler, self._generator = sampler, generator or default_generator
        self.is_stream = any(isinstance(part, IterableDataset) for part in nested_samplers(sampler))
        self.sources = sources_of(dataset, sampler, generator)
        self.position: Position | None = None
        self.interleaved = bytearray()  # the log of an `Interleaving`
        # For each worker, the generators that it does not seed itself, as they were after its latest batch.
        self.workers: list[States] = []
        self._is_resumed = False

    def begin(self) -> Position:
        if self.position is None:
            self.position = Position(self._seed(), self.sources.save(), seeds_each_batch=not self.is_stream)
        return self.position

    def _seed(self) -> int:
        return derived_seed(*self._generator.get_state().tolist())

    def use_up_seed(self) -> None:
        """See that the next epoch gets another. A shuffle has done so, and then workers change no later order."""
        if not self._is_resumed and self._seed() == self.begin().seed:
            self._generator._advance()

    def workers_begin(self, count: int, persist: bool) -> list[States]:
        """What each is to load before its first batch. A stream is read again from the start."""
        position = self.begin()
        if len(self.workers) != count or not (persist or self._is_resumed):
            self.workers = [{} for _ in range(count)]
        if self.is_stream and not position.workers_start:
            position.workers_start = list(self.workers)
        return list(position.workers_start or self.workers)

    def end(self) -> None:
        self.position, self.interleaved = None, bytearray()

    def seeds(self) -> dict[str, int]:
        """A digest of each generator that the data set or a sampler owns."""
        return {name: digest(source.save()) for name, source in self.sources.items() if name.startswith(OWNED)}

    # Saving. `layout` is whatever else must be the same for a position to mean the same.

    def _epoch_samplers(self) -> list[Any]:
        return [x for x in nested_samplers(self.sampler) if hasattr(x, "set_epoch") and hasattr(x, "epoch")]

    def state_dict(self, layout: dict[str, Any], seeds: Mapping[str, int]) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "layout": layout,
            "rank": env.get_rank(),
            "initial_seed": default_generator.initial_seed(),
            "generators": self.sources.save(),
            "sampler_epochs": [sampler.epoch for sampler in self._epoch_samplers()],
            "position": self.position and copy.deepcopy(vars(self.position)),
            "interleaved": packed(self.interleaved),
            "workers": copy.deepcopy(self.workers),
            "seeds": dict(seeds),
        }

    def load_state_dict(self, state: Mapping[str, Any], layout: dict[str, Any], seeds: Mapping[str, int]) -> None:
        if isinstance(state, Mapping):
            state = {"interleaved": "", "workers": [], "seeds": {}, **state}  # which 0.1.0 did not save
        self._check(state, layout)
        position = state["position"] and Position(**copy.deepcopy(state["position"]))
        interleaved, workers, ours = unpacked(state["interleaved"]), copy.deepcopy(state["workers"]), set[str]()
        if state["rank"] != env.get_rank():  # ranks that were seeded apart stay apart
            ours = {name for name in self.seeds() if state["seeds"].get(name) != seeds.get(name)}
            ours.update(PROCESS_WIDE if state["initial_seed"] != default_generator.initial_seed() else ())
            workers = []
            if ours & drawn_from(interleaved):
                interleaved.clear()
                warnings.warn(
                    "DataLoader: this state is another rank's, and the order comes from a generator that the ranks "
                    "seeded apart, so this epoch may repeat or miss samples. Save a state for each rank",
                    stacklevel=3,
                )
            if position:
                start = {name: x for name, x in position.start.items() if name not in ours}
                unknown: Any = {"first_indices": None, "last_indices": None, "first_digests": [], "workers_start": []}
                position = dataclasses.replace(position, start=start, **unknown)
        self.sources.load({name: x for name, x in state["generators"].items() if name not in ours})
        self.interleaved, self.workers = interleaved, workers
        for sampler, epoch in zip(self._epoch_samplers(), state["sampler_epochs"], strict=False):
            sampler.set_epoch(epoch)
        self.position, self._is_resumed = position, position is not None

    def _check(self, state: Mapping[str, Any], layout: dict[str, Any]) -> None:
        own = self.state_dict(layout, {})
        if not isinstance(state, Mapping) or state.keys() != own.keys() or state["format"] != _FORMAT:
            raise ValueError("load_state_dict: expected what a DataLoader's state_dict() gives")
        if differing := sorted(x for x in state["generators"].keys() ^ own["generators"] if not x.startswith(OWNED)):
            raise ValueError(f"load_state_dict: only one of the state and the loader has a {differing[0]}")
        for name, value in layout.items() if state["position"] else ():
            if (saved := state["layout"].get(name)) != value:
                raise ValueError(f"load_state_dict: {name} was {saved} in the unfinished epoch, but is now {value}")


class Requests:
    """What the sampler asks for in each batch. Only the iterator holds this, so a `break` closes a stream."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._coming: Iterator[Any] | None = None
        self._redrawn: deque[tuple[int, Any]] = deque()

    def draw(self) -> tuple[int, Any] | None:
        """The number of the next batch to load, and its request. None if there are no more."""
        position, is_stream = self._progress.begin(), self._progress.is_stream
        if self._coming is None:
            self._coming = self._replayed(position) if position.drawn else self._begun()
        if self._redrawn:
            return self._redrawn.popleft()
        try:
            request = self._interleaving.draw(position.drawn, self._coming)
        except StopIteration:
            return None
        except Exception:
            position.failed.append(position.drawn)
            position.drawn += 1
            raise
        position.last_indices = None if is_stream else _as_indices(request)
        if not position.drawn:
            position.first_indices = position.last_indices
            if is_stream:
                position.check_digest(0, digest(request))
        position.pending.append(number := position.drawn)
        position.drawn += 1
        return number, request

    def hand_out(self, number: int) -> None:
        self._progress.begin().pending.remove(number)

    def _begun(self) -> Iterator[Any]:
        progress = self._progress
        is_watched = not all(map(draws_at_once, nested_samplers(progress.sampler)))
        self._interleaving = Interleaving(progress.sources if is_watched else Sources(), progress.interleaved)
        return until_first_end(progress.sampler)

    def _replayed(self, position: Position) -> Iterator[Any]:
        sources = self._progress.sources
        now, redrawn = sources.save(), []
        sources.load(position.start)
        try:
            coming = self._begun()
            for number in range(position.drawn):
                if number in position.failed:
                    with contextlib.suppress(Exception):  # it was raised before the state was saved
                        self._interleaving.draw_again(number, coming)
                    continue
                try:
                    request = self._interleaving.draw_again(number, coming)
                except StopIteration:
                    complaint = f"DataLoader: cannot resume after {position.drawn} batches, as there are {number}"
                    raise RuntimeError(complaint) from None
                if not number and self._progress.is_stream:
                    position.check_digest(0, digest(request))
                _check_order(position, number, request)
                if number in position.pending:
                    redrawn.append((number, request))
        finally:
            sources.load(now)
        self._redrawn.extend(redrawn)
        return coming
