import io
import json
import os
import pickle
import re
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minitensor as flow
from minitensor.serialization import LoadError, limits
from tests.serialization.support import fingerprint, joined, saved, split, with_manifest


def sample():
    weight = flow.tensor([1.0, 2.0])
    return {"w": weight, "tail": weight[1:], "b": flow.tensor([3.0, 4.0]), "more": (0.5, {7: "x"}, np.int8(1))}


@pytest.fixture
def refused(tmp_path):
    """Check that a file with these bytes is an error that names it and the cause."""

    def check(contents, cause):
        (path := tmp_path / "model.bin").write_bytes(contents)
        with pytest.raises(LoadError, match=re.escape(f"load: cannot read '{path}': ") + ".*" + cause):
            flow.load(path)

    return check


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 102469840\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML page"),
        (b"\n  <html><head><title>404</title></head></html>", "HTML page"),
        (b"Entry not found", "not a safetensors file"),
        (bytes(4096), "not a safetensors file"),
        ((2**63).to_bytes(8, "little") + b"{}", f"header claims {2**63} bytes, and the limit is {32 << 20}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_of_other_kinds_are_recognised(refused, contents, cause):
    refused(contents, cause)


@pytest.mark.parametrize("length", [0x280, 0x380, 0x7B, 0x3C])
def test_a_header_whose_length_looks_like_another_signature_loads(length):
    assert flow.load(io.BytesIO(joined(b"{}".ljust(length)))) == {}


def test_every_truncation_is_called_one(refused):
    file = saved(sample())
    for length in range(1, len(file)):
        refused(file[:length], "truncated")


def test_bytes_after_the_end_are_refused(refused):
    refused(saved(sample()) + b"abc", "3 bytes follow the end")


@pytest.mark.parametrize("mask", [0x01, 0x02, 0x08, 0x20, 0xFF])
def test_no_flipped_byte_gives_other_values(mask):
    file = saved(sample())
    for position in range(len(file)):
        stream = io.BytesIO(file[:position] + bytes([file[position] ^ mask]) + file[position + 1 :])
        stream.name = "flipped"
        try:
            loaded = flow.load(stream)
        except LoadError as error:
            assert "'flipped'" in str(error)
        else:
            assert fingerprint(loaded) == fingerprint(sample()), position


def test_checksums_say_what_is_damaged(refused):
    file = saved(sample())
    refused(file[:-1] + b"\0", "the bytes of tensor 'w' do not match their checksum")
    refused(file.replace(b"0.5", b"0.6"), "its header does not match its checksum")
    refused(file.replace(b'"dtype":"F32"', b'"dtype":"I32"'), "its header does not match its checksum")
    header, data = split(file)
    header["w"], header["b"] = header["b"], header["w"]
    refused(joined(header, data), "do not match their checksum")


def test_a_newer_format_is_refused_whatever_else_it_holds(refused):
    manifest = {"minitensor": '{"minitensor_format":3}'}
    refused(joined({"__metadata__": manifest}), "format 3, newer than this minitensor's 2")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_that_names_a_function_is_refused_and_nothing_in_it_runs(refused, tmp_path, protocol):
    payload = pickle.dumps({"weight": MakesFolder(tmp_path / "ran")}, protocol)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as checkpoint:
        checkpoint.writestr("archive/data.pkl", payload)
        checkpoint.writestr("archive/version", "3\n")
    older = b"".join(pickle.dumps(x, protocol) for x in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    by_name = "names 'posix.mkdir', which is refused"
    for contents, cause in [(archive.getvalue(), by_name), (older + payload, by_name), (payload, "is a pickle, but")]:
        refused(contents, cause)
        with pytest.raises(LoadError):
            flow.load(io.BytesIO(contents), weights_only=False)
    assert not (tmp_path / "ran").exists()


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


BAD_HEADERS = {
    "tensor 'x' has dtype F4": {"x": entry([16], dtype="F4")},
    "tensor 'x' has dtype C128": {"x": entry([1], dtype="C128")},
    r"'x'.*float32\[3\] takes 12 bytes": {"x": entry([3])},
    "truncated": {"ok": entry(), "x": entry([2**38], [8, 8 + 2**40])},
    "'x'.*too large": {"x": entry([2**40, 2**40, 0], [0, 0])},
    "'x'.*not -2": {"x": entry([-2, -1])},
    r"'x'.*not 2\.0": {"x": entry([2.0])},
    "'x'.*not True": {"x": entry([2, True])},
    "'x'.*at most 64 dimensions": {"x": entry([2**62] * 100_000)},
    "'x'.*offsets are 8 and 0": {"x": entry(offsets=[8, 0])},
    "'x' starts at offset 4, but the data before it ends at 0": {"x": entry([1], [4, 8])},
    "'y' starts at offset 0, but the data before it ends at 8": {"x": entry(), "y": entry()},
    "'x'.*'shape' is missing": {"x": {"dtype": "F32"}},
    "'x'.*expected a dict": {"x": []},
    "expected a str": {"__metadata__": {"step": 1}, "x": entry()},
    "'x' appears twice": b'{"x": 1, "x": 2}',
    "utf-8": b'{"\xff": 1}',
    "header is malformed: it is nested more than 64 deep": b'{"x":' + b"[" * 1_000_000,
    "manifest is malformed: it is nested more than 64 deep": {
        "__metadata__": {"minitensor": "[" * 1_000_000},
        "x": entry(),
    },
}


@pytest.mark.parametrize("cause", BAD_HEADERS)
def test_a_bad_header_is_refused_before_anything_is_allocated(refused, without_gc, cause):
    flow.cpu.reset_peak_memory_stats()
    before = flow.cpu.max_memory_allocated()
    refused(joined(BAD_HEADERS[cause], bytes(8)), cause)
    assert flow.cpu.max_memory_allocated() == before


def test_a_header_of_too_many_values_is_refused_before_it_is_parsed(refused, monkeypatch):
    file = joined(b'{"a":[' + b"[]," * 3 * limits.MAX_VALUES + b"0]}")
    monkeypatch.delattr(json, "loads")
    refused(file, "more than 1000000 values")


def record(**changes):
    fields = {"storage": 0, "offset": 0, "dtype": "F32", "shape": [2], "strides": [1]}
    return {"tensors": [fields | {"requires_grad": False, "parameter": False} | changes]}


BAD_MANIFESTS = {
    "no format 0": {"minitensor_format": 0},
    r"offset 1 does not fit": record(offset=1),
    r"strides \[2\] and offset 0 does not fit": record(strides=[2]),
    "float64.* does not fit": record(dtype="F64"),
    "not -1": record(strides=[-1], offset=1),
    "out of range": record(storage=1),
    "only floating-point": record(dtype="I32", requires_grad=True),
    "one storage": {"storages": [["x"]] * 1000},
    "one checksum": {"crc32": {}},
    "'eval' is missing or unknown": {"structure": {"eval": "1"}},
    "unhashable": {"structure": {"dict": [[[], 1]]}},
    "O8' is not a NumPy type of number": {"structure": {"numpy_array": ["|O8", [1], 0]}},
    "cannot reshape": {"structure": {"numpy_array": ["<f4", [2**40], 0]}},
    "not contiguous": {"structure": {"numpy_array": ["<f4", [2**40], 0]}, **record(shape=[2**40], strides=[0])},
    "nested more than 64 deep": {"structure": json.loads("[" * 65 + "]" * 65)},
    "more than 1000000 values": {"structure": [0] * limits.MAX_VALUES},
}


@pytest.mark.parametrize("cause", BAD_MANIFESTS)
def test_a_bad_manifest_with_a_good_checksum_is_refused(refused, cause):
    refused(with_manifest(saved({"x": flow.tensor([1.0, 2.0])}), **BAD_MANIFESTS[cause]), cause)


TAGS = ["dict", "tuple", "size", "tensor", "numpy_array", "numpy_scalar", "numpy_str", "str", "int", "float", "dtype"]
nodes = st.recursive(
    st.sampled_from([None, True, -1, 0, 2, 2**70, 0.5, "", "00", "<f4", "<f3", "cpu", "int8"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(TAGS), inner, max_size=1),
    max_leaves=6,
)


@given(st.sampled_from(TAGS), nodes)
def test_any_structure_is_refused_or_gives_a_value_that_saves_again(tag, payload):
    try:
        loaded = flow.load(io.BytesIO(with_manifest(saved(sample()), structure={tag: payload})))
    except LoadError as error:
        assert "the BytesIO: its manifest is malformed" in str(error)
    else:
        assert fingerprint(flow.load(io.BytesIO(saved(loaded)))) == fingerprint(loaded)
