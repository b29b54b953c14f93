"""The generators that loading draws from: seeding them in a worker, and saving them as plain data."""

import copy
import hashlib
import random
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.nesting import children, map_leaves
from minitensor.core.exchange import peek
from minitensor.core.generator import Generator, default_generator
from minitensor.core.tensor import Tensor
from minitensor.ops.tensor.creation import tensor

States = dict[str, Any]
Mark = list[Any]

OWNED = "attribute "  # how the name of a generator begins, if it was found among the attributes of something
_LISTS = "datasets", "transforms"
_PARTS = "dataset", "sampler", "transform", *_LISTS
_TABLE_BYTES, _MOST_TABLES = 624 * 4, 1 << 15  # so `seek` passes over 20 million draws at most
_DIGEST_DEPTH = 6
_MOST_PARTS = 256  # a longer list is data


def derived_seed(*parts: int | str) -> int:
    """62 bits that look unrelated to those of any other parts, and leave room in an int64 to add a worker's id."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


def seed_process(seed: int, leaving: Container[str] = ()) -> None:
    """`leaving` has names from PROCESS_WIDE."""
    if "default generator" not in leaving:
        default_generator.manual_seed(seed)
    # Both are Mersenne Twisters, which would give the same numbers for the same seed.
    if "random" not in leaving:
        random.seed(derived_seed(seed, "random"))
    if "numpy" not in leaving:
        np.random.seed(divmod(derived_seed(seed, "numpy"), 2**32))


class Source(NamedTuple):
    """A generator, or a sampler with a state of its own.

    `mark()` names the present state in a few numbers. `seek(mark)` goes on to that state, or returns False.
    """

    save: Callable[[], Any]
    load: Callable[[Any], object]
    mark: Callable[[], Mark] = list
    seek: Callable[[Mark], bool] = bool


def _of_generator(generator: Generator) -> Source:
    return Source(
        lambda: generator.get_state().tolist(),
        lambda state: generator.set_state(tensor(state, dtype=dtypes.uint8, device=CPU)),
        lambda: [generator._seed, generator._offset],
        lambda mark: bool(generator._restart(*mark)),
    )


def _of_stateful(owner: Any) -> Source:
    return Source(lambda: copy.deepcopy(owner.state_dict()), lambda state: owner.load_state_dict(copy.deepcopy(state)))


def _turned_to(mark: Mark, now: Callable[[], Mark], draw_bytes: Callable[[int], bytes]) -> bool:
    """A Mersenne Twister's mark starts with two words of its table, which it replaces each time that it is used up."""
    for _ in range(_MOST_TABLES):
        if now()[:2] == mark[:2]:
            return True
        draw_bytes(_TABLE_BYTES)
    return False


def _of_random(generator: Any) -> Source:
    def mark() -> Mark:
        _, table, spare = generator.getstate()
        return [*table[:2], table[-1], spare]

    def seek(wanted: Mark) -> bool:
        if is_found := _turned_to(wanted, mark, generator.randbytes):
            version, table, _ = generator.getstate()
            generator.setstate((version, (*table[:-1], wanted[2]), wanted[3]))
        return is_found

    return Source(
        generator.getstate, lambda state: generator.setstate((state[0], tuple(state[1]), state[2])), mark, seek
    )


def _plain(state: Any) -> Any:
    return map_leaves(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, state)


def _of_random_state(generator: Any) -> Source:
    def mark() -> Mark:
        if (state := generator.get_state(legacy=False))["bit_generator"] != "MT19937":
            return []
        return [*state["state"]["key"][:2].tolist(), state["state"]["pos"], state["has_gauss"], state["gauss"]]

    def seek(wanted: Mark) -> bool:
        if is_found := _turned_to(wanted, mark, generator.bytes):
            generator.set_state((*generator.get_state()[:2], *wanted[2:]))
        return is_found

    return Source(lambda: _plain(generator.get_state(legacy=False)), generator.set_state, mark, seek)


def _of_attribute(value: Any) -> Source | None:
    if isinstance(value, np.random.Generator):
        return Source(lambda: _plain(value.bit_generator.state), partial(setattr, value.bit_generator, "state"))
    if isinstance(value, np.random.RandomState):
        return _of_random_state(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _of_random(value)
    return _of_generator(value) if isinstance(value, Generator) else None


PROCESS_WIDE = {
    "default generator": _of_generator(default_generator),
    "random": _of_random(random),
    "numpy": _of_random_state(np.random),
}


def _holds_parts(path: str, items: list[Any] | tuple[Any, ...]) -> bool:
    return path.endswith(_LISTS) or _is_part(items)


def _is_part(value: Any) -> bool:
    """Whether this may be a transform, a data set, or a short list of them or of generators, whatever its name."""
    if isinstance(value, list | tuple):
        items = (x for x in value if not isinstance(x, list | tuple))
        return len(value) <= _MOST_PARTS and any(_is_part(x) or _of_attribute(x) for x in items)
    is_like = any(hasattr(type(value), name) for name in ("__call__", "__iter__", "__getitem__"))
    return is_like and not isinstance(value, type | Tensor) and bool(type(value).__dictoffset__)


def owned_by(*roots: Any, besides: Iterable[Any] = ()) -> dict[str, Source]:
    """The generators that are attributes of data sets and samplers, or of the parts that those wrap, by their paths."""
    found, seen = {}, set(map(id, (default_generator, *besides)))
    pending = [(f"{OWNED}{place}", root) for place, root in enumerate(roots)]
    for path, owner in pending:
        members = dict(enumerate(owner)) if isinstance(owner, list | tuple) and _holds_parts(path, owner) else None
        for name, value in (members or getattr(owner, "__dict__", {})).items():
            if id(value) not in seen and (source := _of_attribute(value)):
                found[f"{path}.{name}"] = source
            elif id(value) not in seen and (members or name in _PARTS or _is_part(value)):
                pending.append((f"{path}.{name}", value))
            else:
                continue
            seen.add(id(value))
    return found


def nested_samplers(sampler: Any) -> Iterator[Any]:
    """A sampler, the one that it wraps, and so on."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        sampler = getattr(sampler, "sampler", None)


class Sources(dict[str, Source]):
    """Some of them, by name."""

    def save(self) -> States:
        return {name: source.save() for name, source in self.items()}

    def load(self, states: States) -> None:
        """An attribute may have come or gone since the states were saved."""
        for name, state in states.items():
            if name in self:
                self[name].load(state)


def sources_of(dataset: Any, sampler: Any, generator: Generator | None) -> Sources:
    """All that can be seen to decide the order of an epoch, and what is drawn in it."""
    sources, generators = Sources(PROCESS_WIDE), [generator]
    if generator is not None:
        sources["generator"] = _of_generator(generator)
    for depth, part in enumerate(nested_samplers(sampler)):
        if isinstance(own := getattr(part, "generator", None), Generator) and own is not generator:
            sources[f"generator of sampler {depth}"] = _of_generator(own)
            generators.append(own)
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            sources[f"state of sampler {depth}"] = _of_stateful(part)
    sources.update(owned_by(dataset, sampler, besides=generators))
    return sources


def digest(value: Any, checksum: int = 0, depth: int = 0) -> int:
    """A checksum of the numbers and the text in a sample, which is the same in any process."""
    if isinstance(value, Tensor | np.ndarray) and value.dtype != object:
        return zlib.crc32(peek(value, np.ndarray.tobytes) if isinstance(value, Tensor) else value.tobytes(), checksum)
    if isinstance(value, int | float | str | bytes | np.generic):
        return zlib.crc32(ascii(value).encode(), checksum)
    for _, item in (depth < _DIGEST_DEPTH and children(value, depth)) or ():
        checksum = digest(item, checksum, depth + 1)
    return checksum
