"""Which bytes go into a file, under which names, and how tensors are laid over them again.

Tensors whose bytes overlap make one entry of the file. The entries that came from one storage are loaded into one
storage, end to end, so slices that lie apart keep both their own names and their common storage.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from minitensor.base import dtypes
from minitensor.base.devices import CPU, device
from minitensor.base.spec import Spec, as_pairs, make_spec
from minitensor.core import history
from minitensor.core.parameter import Parameter
from minitensor.core.pickling import rebuild
from minitensor.core.storage import Storage, memory_of
from minitensor.core.tensor import Tensor
from minitensor.serialization.header import CHUNK_BYTES, CODES, DTYPES, METADATA, TENSOR_DTYPES, spec_from
from minitensor.serialization.limits import natural, naturals, of_type
from minitensor.serialization.structure import Found, Path, is_unicode
from minitensor.vm.copies import row_major_copy
from minitensor.vm.runtime import executor_for
from minitensor.vm.storage import VmStorage
from minitensor.vm.transfer import move_bytes

Chunk = bytes | memoryview


class Entry(NamedTuple):
    """The values that the file holds under one name, and where they lie now."""

    spec: Spec
    vm: VmStorage
    offset: int

    def chunks(self) -> Iterable[Chunk]:
        """The values in row-major order."""
        return self.in_place() or self._copies(self.vm.tag or self.spec)

    def in_place(self) -> list[memoryview] | None:
        """The chunks where they lie, if they are in that order already and cannot move."""
        spec = self.vm.tag or self.spec
        if not (spec.is_contiguous and spec.device is CPU and spec.numel) or self.vm.can_move:
            return None
        memory = memory_of(self.vm)[self.offset : self.offset + spec.extent]
        return [memory[start : start + CHUNK_BYTES] for start in range(0, spec.extent, CHUNK_BYTES)]

    def _copies(self, spec: Spec) -> Iterator[bytes]:
        """The storage is pinned for one chunk at a time, and is never copied whole."""
        if spec.is_contiguous and (backing := executor_for(self.vm.device).backing_of(self.vm)):
            yield from map(bytes, backing.chunks(self.offset, spec.extent, CHUNK_BYTES))
            return
        for part, offset in _parts(make_spec(spec.shape, spec.dtype, spec.device._plain, spec.strides), self.offset):
            with self.vm.pin() as pinned:
                vm = pinned.window(offset, part.extent)
                if not part.is_contiguous:
                    vm = row_major_copy(part, vm)
                chunk = bytes(memory_of(vm if vm.device is CPU else move_bytes(vm, 0, vm.nbytes, CPU)))
            yield chunk


def _parts(spec: Spec, offset: int) -> Iterator[tuple[Spec, int]]:
    """Views of at most a chunk each, with their offsets, that run through a tensor in row-major order."""
    itemsize = spec.dtype.itemsize
    if spec.numel * itemsize <= CHUNK_BYTES:
        yield from [(spec, offset)] if spec.numel else []
        return
    (count, *inner), (stride, *inner_strides) = spec.shape, spec.strides
    rows = CHUNK_BYTES // (spec.numel // count * itemsize)
    for row in range(0, count, rows or 1):
        start = offset + row * stride * itemsize
        if rows:
            yield spec.viewed([min(rows, count - row), *inner], spec.strides), start
        else:
            yield from _parts(spec.viewed(inner, inner_strides), start)


class Packed(NamedTuple):
    entries: dict[str, Entry]
    storages: list[list[str]]  # the names of the entries that make up each
    tensors: list[dict[str, Any]]  # a record for each tensor found


def pack(found: Sequence[Found], keeps_order: bool = False) -> Packed:
    """With `keeps_order`, a transposed tensor's bytes are stored as they lie, which only its record makes sense of."""
    sharers: dict[object, list[Tensor]] = defaultdict(list)
    for tensor, _ in found:
        sharers[tensor._storage if tensor._spec.numel else id(tensor)].append(tensor)
    paths = {id(tensor): path for tensor, path in found}
    namer = _Namer(paths.values())
    entries: dict[str, Entry] = {}
    storages: list[list[str]] = []
    records: dict[int, dict[str, Any]] = {}
    for tensors in sharers.values():
        names, position = [], 0
        for group in _overlapping(tensors):
            entry, owner = _covering(group)
            if keeps_order and (order := entry.spec.dense_order()):
                entry = entry._replace(spec=entry.spec.like([entry.spec.shape[dim] for dim in order]))
            name = namer.name((*paths[id(group[0])], "storage") if owner is None else paths[id(owner)])
            names.append(name)
            entries[name] = Entry(_storable(entry.spec), entry.vm, entry.offset)
            stored = entry.spec.like()
            for tensor in group:
                spec = stored if tensor._spec is entry.spec else tensor._spec
                offset = position + tensor._offset - entry.offset
                records[id(tensor)] = _record(tensor, spec, len(storages), offset)
            position += stored.extent
        storages.append(names)
    return Packed(entries, storages, [records[id(tensor)] for tensor, _ in found])


def _storable(spec: Spec) -> Spec:
    """The same memory, in a dtype that safetensors has."""
    if CODES[spec.dtype] in DTYPES:
        return spec
    return as_pairs(spec) if spec.dtype.is_complex else make_spec(spec.shape, dtypes.uint8, spec.device, spec.strides)


def _end(tensor: Tensor) -> int:
    return tensor._offset + tensor._spec.extent


def _overlapping(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Split the tensors of one storage wherever no tensor reaches across."""
    if len(tensors) == 1 or any(tensor.dtype is not tensors[0].dtype for tensor in tensors):
        return [tensors]  # closing the gaps could leave the wider types misaligned
    groups: list[list[Tensor]] = []
    reach = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor._offset):
        if tensor._offset >= reach:
            groups.append([])
        groups[-1].append(tensor)
        reach = max(reach, _end(tensor))
    return groups


def _covering(group: list[Tensor]) -> tuple[Entry, Tensor | None]:
    """An entry that holds every value of the group, and the tensor that it equals, if any does."""
    first, vm = group[0], group[0]._storage.vm
    if len(group) == 1 or all(tensor._spec is first._spec and tensor._offset == first._offset for tensor in group):
        return Entry(first._spec, vm, first._offset), first
    begin, end = min(tensor._offset for tensor in group), max(map(_end, group))
    begin -= begin % max(tensor.itemsize for tensor in group)
    for tensor in group:
        if tensor._spec.is_contiguous and (tensor._offset, _end(tensor)) == (begin, end):
            return Entry(tensor._spec, vm, begin), tensor
    dtype = first.dtype if all(tensor.dtype is first.dtype for tensor in group) else dtypes.uint8
    return Entry(first._spec.like([(end - begin) // dtype.itemsize], dtype), vm, begin), None


class _Namer:
    """Names entries by their paths, joined with dots. The keys of the outermost dict have first claim."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._keys = {path[0] for path in paths if len(path) == 1 and _is_valid_name(path[0])}
        self._taken = {METADATA, *self._keys}
        self._clashes: Counter[str] = Counter()

    def name(self, path: Path) -> str:
        if len(path) == 1 and path[0] in self._keys:
            return str(path[0])
        name = wanted = ".".join(map(str, path or ["tensor"])).encode(errors="replace").decode()
        while name in self._taken:
            self._clashes[wanted] += 1
            name = f"{wanted}#{self._clashes[wanted]}"
        self._taken.add(name)
        return name


def _is_valid_name(key: str | int) -> bool:
    return isinstance(key, str) and key != METADATA and is_unicode(key)


def _record(tensor: Tensor, spec: Spec, storage: int, offset: int) -> dict[str, Any]:
    return {
        "storage": storage,
        "offset": offset // spec.dtype.itemsize,
        "dtype": CODES[spec.dtype],
        "shape": spec.shape,
        "strides": spec.strides,
        "requires_grad": history.requires_grad(tensor),
        "parameter": type(tensor) is Parameter,
        **({} if spec.device is CPU else {"device": str(spec.device)}),
    }


def saved_devices(records: Any) -> dict[int, device]:
    """Where the storages were, by number."""
    return {
        natural(of_type(dict, record)["storage"]): device(of_type(str, record.get("device", str(CPU))))
        for record in of_type(list, records)
    }


def unpack(record: Any, storages: Sequence[Storage]) -> Tensor:
    spec = spec_from(record["shape"], TENSOR_DTYPES[record["dtype"]])
    storage = storages[natural(record["storage"])]
    return rebuild(
        Parameter if of_type(bool, record["parameter"]) else Tensor,
        storage,
        natural(record["offset"]),
        spec.shape,
        naturals(record["strides"]),
        spec.dtype,
        storage.device,
        of_type(bool, record["requires_grad"]),
    )
