"""From a file to an object, entry by entry. Tensors' bytes go straight to their devices."""

import io
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

from minitensor.base.devices import CPU, device
from minitensor.base.spec import Spec
from minitensor.core.pickling import rebuild
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.serialization import allowed, header, manifest, packing, plain_values, structure
from minitensor.serialization.errors import Unreadable, interpreting
from minitensor.serialization.header import Header
from minitensor.serialization.placement import Placement, fill


def read(stream: BinaryIO, placement: Placement, allow_more: bool) -> Any:
    """Read one saved object, and leave the stream just after it."""
    layout = header.read(stream)
    if layout.bytes_after and not allow_more:
        raise Unreadable(f"it is damaged: {layout.bytes_after} bytes follow the end that its header describes")
    if (contents := manifest.from_header(layout)) is None:
        storages = _storages(stream, layout, [[name] for name in layout.entries], {}, {}, placement)
        return {name: _whole(storages[number], spec) for number, (name, spec) in enumerate(layout.entries.items())}
    with interpreting("its manifest"):
        devices = packing.saved_devices(contents.tensors)
        names = plain_values.NAMES | allowed.makers()
        if refused := sorted(structure.names_in(contents.structure) - names.keys()):
            raise Unreadable(
                f"it holds objects of {', '.join(refused):.1000} (nothing in it was run). If you trust the file, allow "
                "those with serialization.safe_globals or add_safe_globals"
            )
    storages = _storages(stream, layout, contents.storages, devices, contents.crc32, placement)
    with interpreting("its manifest"):
        tensors = [packing.unpack(record, storages) for record in contents.tensors]
        return structure.decode(contents.structure, tensors, names)


def _whole(storage: Storage, spec: Spec) -> Tensor:
    return rebuild(Tensor, storage, 0, spec.shape, spec.strides, spec.dtype, storage.device, False)


def _storages(
    stream: BinaryIO,
    layout: Header,
    groups: Sequence[list[str]],
    devices: Mapping[int, device],
    checksums: Mapping[str, int],
    placement: Placement,
) -> list[Storage]:
    """Each group of entries fills a storage, which is allocated at the first of them and finished at the last."""
    places: dict[str, tuple[int, int]] = {}  # the number of an entry's storage, and its offset there
    sizes = []
    for number, names in enumerate(groups):
        *offsets, size = accumulate((layout.entries[name].extent for name in names), initial=0)
        places |= {name: (number, offset) for name, offset in zip(names, offsets, strict=True)}
        sizes.append(size)
    last = {places[name][0]: name for name in layout.order}
    storages: dict[int, Storage] = {}
    for name in layout.order:
        number, offset = places[name]
        saved, nbytes, start = str(devices.get(number, CPU)), layout.entries[name].extent, 0 if checksums else None
        if len(groups[number]) == 1 and placement.can_adopt(saved):
            storages[number], crc32 = placement.adopt(stream.tell(), nbytes, saved, start)
            stream.seek(nbytes, io.SEEK_CUR)
        else:
            if number not in storages:
                storages[number] = placement.allocate(sizes[number], saved)
            crc32 = fill(storages[number], offset, nbytes, stream, start)
        if checksums and crc32 != checksums[name]:
            raise Unreadable(f"it is damaged: the bytes of tensor {name!r} do not match their checksum")
        if name == last[number]:
            storages[number] = placement.finish(storages[number], saved)
    return [storages[number] for number in sorted(storages)]
