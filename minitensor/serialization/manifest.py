"""What minitensor adds to a safetensors file: a format number, checksums, and how to rebuild the saved object.

It is all one value of the metadata. Tools that cast or edit a file's tensors often carry that over, though it no longer
describes them. That is no damage, and it is told from damage by the form of the header.
"""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from minitensor.base.spec import Spec
from minitensor.serialization.errors import Unreadable, interpreting
from minitensor.serialization.header import CODES, TENSOR_DTYPES, Header
from minitensor.serialization.limits import natural, of_type, parse_json, to_json

FORMAT = 2  # which adds objects. A file with none is written in format 1, so that earlier releases read it

_KEY = "minitensor"
_MARK = {"format": "pt"}  # without which Hugging Face's loaders refuse a file that has metadata
_FORMAT_FIELD = "minitensor_format"
_CHECKSUM_FIELD = "header_crc32"


class Manifest(NamedTuple):
    structure: Any
    tensors: list[dict[str, Any]]
    storages: list[list[str]]
    crc32: dict[str, int]  # of each entry's bytes, unless another tool has rewritten the file


def to_metadata(manifest: Manifest, entries: Mapping[str, Spec], has_objects: bool) -> dict[str, str]:
    number = FORMAT if has_objects else 1
    fields = {_FORMAT_FIELD: number, _CHECKSUM_FIELD: _checksum(manifest, entries), **manifest._asdict()}
    return {**_MARK, _KEY: to_json(fields)}


def from_header(header: Header) -> Manifest | None:
    """The checked manifest, or None for a file that is to be read as plain safetensors."""
    if _KEY not in header.metadata:
        if any(value.startswith(f'{{"{_FORMAT_FIELD}"') for value in header.metadata.values()):
            raise Unreadable(f"it is damaged: its manifest is not under the key {_KEY!r}")
        return None
    with interpreting("its manifest"):
        fields = of_type(dict, parse_json(header.metadata[_KEY].encode()))
        number = natural(fields[_FORMAT_FIELD])
        if number > FORMAT:
            raise Unreadable(f"it is in format {number}, newer than this minitensor's {FORMAT}; upgrade minitensor")
        if number < 1:
            raise ValueError(f"there is no format {number}")
        manifest = Manifest(*(fields[name] for name in Manifest._fields))
        stored = [name for names in of_type(list, manifest.storages) for name in of_type(list, names)]
        checksum = fields[_CHECKSUM_FIELD]
        was_rewritten = _was_rewritten(header, manifest, checksum)
        if checksum != _checksum(manifest, header.entries):
            if not was_rewritten:
                raise Unreadable("it is damaged: its header does not match its checksum")
            if _as_saved(manifest, header.entries, checksum) is None:
                return None
            manifest = _recast(manifest, header.entries)
        if not sorted(stored) == sorted(of_type(dict, manifest.crc32)) == sorted(header.entries):
            raise ValueError("each entry must have one checksum and belong to one storage")
    return manifest._replace(crc32={}) if was_rewritten else manifest


def _was_rewritten(header: Header, manifest: Manifest, checksum: int) -> bool:
    """Version 0.1.0 wrote its headers through the library too, so in its files only a change can show it."""
    if header.is_own:
        return False
    if len(header.metadata) > 1 or len(header.entries) != len(manifest.crc32):
        return True
    saved = _as_saved(manifest, header.entries, checksum) or {}
    return any(spec.extent != header.entries[name].extent for name, spec in saved.items())


def _as_saved(manifest: Manifest, entries: Mapping[str, Spec], checksum: int) -> dict[str, Spec] | None:
    """The entries with the dtypes that they were saved in, if all that has changed is the dtypes of whole storages."""
    dtypes = {record["storage"]: TENSOR_DTYPES[record["dtype"]] for record in manifest.tensors}
    if entries.keys() != manifest.crc32.keys():
        return None
    saved: dict[str, Spec] = {}
    for number, names in enumerate(manifest.storages):
        if len({entries[name].dtype for name in names}) != 1:
            return None
        saved |= {name: entries[name].like(dtype=dtypes[number]) for name in names}
    return saved if _checksum(manifest, saved) == checksum else None


def _recast(manifest: Manifest, entries: Mapping[str, Spec]) -> Manifest:
    records = []
    for record in manifest.tensors:
        dtype = entries[manifest.storages[record["storage"]][0]].dtype
        requires_grad = record["requires_grad"] and dtype.is_differentiable
        records.append(record | {"dtype": CODES[dtype], "requires_grad": requires_grad})
    return manifest._replace(tensors=records)


def _checksum(manifest: Manifest, entries: Mapping[str, Spec]) -> int:
    """Offsets are left out, as another writer may choose others. A wrong one fails the checksum of the bytes."""
    layouts = {name: [CODES[spec.dtype], spec.shape] for name, spec in entries.items()}
    return zlib.crc32(to_json([layouts, *manifest], sort_keys=True).encode())
