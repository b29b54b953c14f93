"""Files that PyTorch 2.13 wrote, and others built here to be wrong in one way."""

import argparse
import collections
import datetime
import io
import pickle
import struct
import zipfile
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from uuid import UUID, SafeUUID

import numpy as np
import pytest

import minitensor as flow
from minitensor.serialization import LoadError, limits
from tests.serialization.support import fingerprint, peaks
from tests.serialization.torch_sample import checkpoint

ZIP, OLDER = ((Path(__file__).parent / f"fixtures/torch-{form}.pt").read_bytes() for form in ("zip", "older"))
either_file = pytest.mark.parametrize("file", [ZIP, OLDER], ids=["zip", "older"])


def load(file, *arguments):
    return flow.load(io.BytesIO(file), *arguments)


def value(obj):
    """The instructions that push a plain value."""
    return pickle.dumps(obj, 2)[2:-1]


def vector(count=2, offset=0, length=2, stride=1, place="cpu"):
    """The instructions that push a float32 vector on the storage "0"."""
    storage = b"(" + value("storage") + b"ctorch\nFloatStorage\n" + value("0") + value(place) + value(count) + b"tQ"
    return b"ctorch._utils\n_rebuild_tensor\n(" + storage + value(offset) + value((length,)) + value((stride,)) + b"tR"


def zipped(instructions, data=bytes(8), compression=zipfile.ZIP_STORED, **members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as archive:
        for name, content in {"data.pkl": b"\x80\x02" + instructions + b".", "data/0": data, **members}.items():
            archive.writestr(f"model/{name}", content)
    return stream.getvalue()


def older(instructions, data=bytes(8), version=1001, little_endian=True):
    parts = [*map(value, (0x1950A86A20F9469CFC6C, version, {"little_endian": little_endian})), instructions]
    pickles = b"".join(b"\x80\x02" + part + b"." for part in [*parts, value(["0"])])
    return pickles + struct.pack("<q", len(data) // 4) + data


either_form = pytest.mark.parametrize("form", [zipped, older])


@either_file
def test_every_kind_of_value_loads_and_views_share_their_storage(file):
    loaded = load(file)
    assert fingerprint(loaded) == fingerprint(checkpoint(flow))
    model = loaded["model"]
    assert model["tied"] is model["grid"]
    assert (model["columns"].stride(), model["wide"].stride()) == ((2, 6), (0, 1))
    model["grid"].fill_(7)
    assert model["row"].tolist() == [7] * 6


def test_files_of_the_older_form_may_follow_one_another_in_a_stream(tmp_path):
    stream = io.BytesIO(OLDER + older(vector()))
    assert "model" in flow.load(stream) and flow.load(stream).tolist() == [0, 0]
    (tmp_path / "two").write_bytes(OLDER + b"abc")
    with pytest.raises(LoadError, match="two': it is damaged: 3 bytes follow"):
        flow.load(tmp_path / "two")


@either_file
def test_truncation_is_called_that(file):
    for length in range(30, len(file), 23):
        with pytest.raises(LoadError, match="truncated"):
            load(file[:length])


@either_form
def test_a_flipped_byte_is_a_load_error_or_harmless(form):
    file = form(vector(), struct.pack("<2f", 1, 2))
    for position in range(len(file)):
        for mask in (0x01, 0x10, 0xFF):
            try:
                loaded = load(file[:position] + bytes([file[position] ^ mask]) + file[position + 1 :], "cpu")
            except LoadError:
                continue
            assert form is older or loaded.tolist() == [1, 2]  # the older form has no checksums


@either_form
def test_a_tensor_from_an_unknown_device_needs_map_location(form):
    file = form(vector(place="mps"))
    with pytest.raises(RuntimeError, match="cannot put a tensor on mps; map_location='cpu'"):
        load(file)
    for map_location in ("cpu", {"mps": "cpu"}, lambda storage, place: storage):
        assert load(file, map_location).is_cpu


def test_a_tensor_returns_to_its_gpu(cuda):
    loaded = load(zipped(vector(place="cuda:0"), struct.pack("<2f", 1, 2)))
    assert (loaded.device, loaded.tolist()) == (cuda, [1, 2])


EXTRAS = [
    argparse.Namespace(
        lr=0.1, out=Path("runs/a"), inner=SimpleNamespace(sizes=range(1, 9, 2)), none=argparse.Namespace()
    ),
    PureWindowsPath("C:/runs"),
    np.array([["cat", "émeu"], ["", "dog"]]).T,
    np.array([b"cat"]),
    np.array([["cat", None], [1, "dog"]], object).T,
    [np.str_("cat"), np.str_("")],
    collections.defaultdict(list, loss=[1.0]),
    collections.defaultdict(int),
    collections.deque([1, 2], maxlen=5),
    [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.timedelta(1.5)],
    {Decimal("0.10"): Decimal("-1E+999"), Fraction(1, 3): Decimal("NaN")},
    (UUID(int=2**128 - 1), UUID(int=7, is_safe=SafeUUID.safe)),
]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("extra", EXTRAS, ids=lambda extra: type(extra).__name__)
def test_weights_load_beside_what_training_scripts_keep_with_them(extra, protocol):
    loaded, weight = load(zipped(pickle.dumps(extra, protocol)[2:-1] + vector() + b"\x86"))
    assert (repr(loaded), weight.tolist()) == (repr(extra), [0, 0])


@pytest.mark.parametrize(
    "instructions",
    [
        *(b"cdecimal\nDecimal\n" + value((text,)) + b"R" for text in ("one", 1, "1" * 1001)),
        *(b"cfractions\nFraction\n" + value(parts) + b"R" for parts in [(1, 0), ("1e999999999",)]),
        *(b"cuuid\nUUID\n)\x81" + value(state) + b"b" for state in (None, {}, {"int": -1}, {"int": 0.5})),
    ],
    ids=range(9),
)
def test_a_malformed_number_or_uuid_is_a_load_error(instructions):
    with pytest.raises(LoadError, match="its pickle is malformed"):
        load(zipped(instructions))


@pytest.mark.parametrize(("instruction", "cause"), [(b"}", "more than 50 values"), (b"(", "nested more than")])
def test_a_pickle_past_a_limit_is_refused_as_soon_as_it_passes_it(monkeypatch, instruction, cause):
    monkeypatch.setattr(limits, "MAX_VALUES", 50)
    with pytest.raises(LoadError, match=cause):
        load(zipped(instruction * 200 + b"cnever\nreached\n"))


def test_a_string_from_python_2_is_text_or_an_arrays_bytes():
    string = b"U\2" + "é".encode()
    dtype = b"cnumpy\ndtype\n" + value(("u2",)) + b"R" + value((3, "<")) + b"b"
    scalar = b"cnumpy.core.multiarray\nscalar\n" + dtype + string + b"\x86R"
    assert load(zipped(string + scalar + b"U\1\xe9\x87")) == ("é", 0xA9C3, "é")


def doubled(times):
    return b")" + b"q\0h\0\x86" * times


REPEATED_BYTES = b"c_codecs\nencode\nq\1" + b"X\xe8\3\0\0" + b"x" * 1000 + b"\x85q\2R" + b"h\1h\2R" * 9
REFUSALS = [
    ("does not fit in 8 bytes", zipped(vector(offset=1))),
    ("does not fit in 8 bytes", older(vector(stride=2))),
    ("expected a size or an offset, not -1", zipped(vector(stride=-1))),
    ("should take 4398046511104 bytes, but the archive has 8", zipped(vector(count=2**40))),
    ("storages take 4398046511112 bytes, but there are 16", older(vector(count=2**40))),
    ("has two sizes", zipped(vector() + vector(count=3) + b"\x86")),
    ("not those that its tensors use", older(value(1))),
    ("format 11, newer", zipped(vector(), version="11\n")),
    ("format 1002", older(vector(), version=1002)),
    ("big-endian", zipped(vector(), byteorder="big")),
    ("big-endian", older(vector(), little_endian=False)),
    ("TorchScript", zipped(vector(), **{"constants.pkl": ""})),
    ("no PyTorch checkpoint", zipped(vector()).replace(b"data.pkl", b"data.npy")),
    ("the limit for a file of its size", zipped(vector(2**20), bytes(2**22), zipfile.ZIP_DEFLATED)),
    ("names 'builtins.eval'", zipped(b"c__builtin__\neval\n")),
    ("names 'torch.load'", zipped(value("torch") + value("load") + b"\x93")),
    ("instruction INST", zipped(b"(ios\ngetcwd\n")),
    ("instruction EXT1", zipped(b"\x82\1")),
    ("a function or a class as a value", zipped(b"ctorch\nSize\n")),
    ("expected a _Call", zipped(b"ctorch\nSize\n}b")),
    ("a Tensor has no state", zipped(vector() + b"}b")),
    ("not a NumPy type of number", zipped(b"cnumpy\ndtype\n" + value(("O8",)) + b"R" + value((3, "|")) + b"b")),
    ("Latin-1 text", zipped(b"c__builtin__\nbytearray\n" + value((2**40,)) + b"R")),
    ("pickle ends early", zipped(b"\x8e" + struct.pack("<q", 2**40))),
    ("nested more than 64 deep", zipped(b"}" + b")" + b"\x85" * 1000 + b"Ns")),
    ("has a cycle", zipped(b"]q\0h\0a")),
    ("more than 1000000 values", zipped(b"}" + doubled(50) + b"Ns")),
    ("over 4 times its own size", zipped(b"(" + REPEATED_BYTES + b"t")),
]


@pytest.mark.parametrize(("cause", "file"), REFUSALS, ids=[cause for cause, _ in REFUSALS])
def test_what_is_wrong_is_named(cause, file):
    with pytest.raises(LoadError, match=cause):
        load(file)


@pytest.mark.parametrize(("limit", "cause"), [("MAX_PICKLE_BYTES", "100 bytes"), ("MAX_INSTRUCTIONS", "100 instr")])
def test_a_pickle_has_limits(monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(LoadError, match=cause):
        load(ZIP)


def test_an_archive_that_was_compressed_again_loads():
    assert load(zipped(vector(), struct.pack("<2f", 1, 2), zipfile.ZIP_DEFLATED)).tolist() == [1, 2]


@either_form
def test_loading_allocates_each_storage_once(form, tmp_path, without_gc):
    nbytes = 32 << 20
    (tmp_path / "big").write_bytes(form(vector(nbytes // 4) + vector(nbytes // 4, 5) + b"\x86", bytes(nbytes)))
    start = flow.cpu.memory_allocated()
    allocator, python = peaks(lambda: flow.load(tmp_path / "big"))
    assert allocator == nbytes and python < 3 << 20
    assert flow.cpu.memory_allocated() == start
