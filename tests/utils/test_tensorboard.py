import io
import struct

import pytest

import minitensor as flow
from minitensor.utils.tensorboard import SummaryWriter, encoding


def varint(stream):
    (byte,) = stream.read(1)
    return byte if byte < 128 else byte - 128 + (varint(stream) << 7)


def parse(data, *path):
    """The values of a protocol buffer's fields by number, or those of the message at a path of numbers."""
    stream, fields = io.BytesIO(data), {}
    while stream.tell() < len(data):
        number, kind = divmod(varint(stream), 8)
        if kind in (0, 2):
            value = stream.read(varint(stream)) if kind else varint(stream)
        else:
            (value,) = struct.unpack("<d", stream.read(8)) if kind == 1 else struct.unpack("<f", stream.read(4))
        fields.setdefault(number, []).append(value)
    return parse(fields[path[0]][0], *path[1:]) if path else fields


def events(folder):
    (path,) = folder.glob("events.out.tfevents.*")
    data, found = path.read_bytes(), []
    while data:
        (length,) = struct.unpack_from("<Q", data)
        found.append(data[12 : 12 + length])
        data = data[16 + length :]
    assert parse(found[0])[3] == [b"brain.Event:2"]
    return found[1:]


def test_records_have_tensorflows_checksums():
    assert encoding.crc32c(b"123456789") == 0xE3069283
    assert encoding.record(b"").hex() == "0000000000000000" + "29039807" + "d8ea82a2"


def test_scalars_and_text(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", flow.tensor([0.5], requires_grad=True), 300, walltime=7)
        writer.add_text("note", "é")
        writer.add_scalars("a/b", {"train": 1e300}, 2)
    scalar, text = events(tmp_path)
    assert (parse(scalar)[1], parse(scalar)[2], parse(scalar, 5, 1)) == ([7], [300], {1: [b"loss"], 2: [0.5]})
    assert parse(text, 5, 1, 8)[8] == ["é".encode()] and parse(text, 5, 1, 9, 1) == {1: [b"text"]}
    assert parse(*events(tmp_path / "a_b_train"), 5, 1) == {1: [b"a/b"], 2: [float("inf")]}


@pytest.mark.slow
def test_a_histogram_leaves_out_the_empty_bins_at_its_ends(tmp_path):
    SummaryWriter(tmp_path).add_histogram("w", flow.tensor([1, 1, 3]), bins=[-5, 0, 2, 4, 6])
    expected = {1: [1], 2: [3], 3: [3], 4: [5], 5: [11], 6: [0, 2, 4], 7: [0, 2, 1]}
    assert parse(*events(tmp_path), 5, 1, 5) == expected


def test_a_batch_of_images_is_a_grid(tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    writer = SummaryWriter(tmp_path)
    writer.add_images("x", flow.tensor([0, 0.5, 2] * 3).view(9, 1, 1, 1).expand(9, 1, 1, 2))
    image = pillow.open(io.BytesIO(parse(*events(tmp_path), 5, 1, 4)[4][0]))
    assert image.size == (16, 2) and list(image.tobytes()[::2]) == [0, 127, 255] * 3 + [0] * 7
    with pytest.raises(ValueError, match=r"'CHW'.*\[2, 2\]"):
        writer.add_image("x", flow.ones(2, 2))
