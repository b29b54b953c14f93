import argparse
import collections
import io
import math
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

import minitensor as flow
from minitensor.base import dtypes
from minitensor.nn.parameter import Parameter
from minitensor.serialization import limits
from tests.serialization.support import NUMPY_DTYPES, fingerprint, round_trip, saved

shapes = numpy_st.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
numpy_dtypes = st.sampled_from(["?", "u1", "<u4", ">i2", "i8", "u8", "f2", "f4", ">f8", "c8"]).map(np.dtype)
texts = st.text(st.characters(exclude_categories=()), max_size=4) | st.sampled_from(
    ["__metadata__", "a.0", "a", '\\"[']
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
leaves = st.one_of(
    scalars,
    numpy_st.arrays(st.sampled_from(NUMPY_DTYPES), shapes).map(flow.from_numpy),
    numpy_st.arrays(numpy_dtypes, shapes),
    numpy_dtypes.flatmap(numpy_st.from_dtype),
    shapes.map(flow.Size),
    st.sampled_from([*dtypes.BY_NAME.values(), flow.device("cpu")]),
)


def containers(items):
    dicts = st.dictionaries(scalars | st.tuples(scalars, scalars), items, max_size=4)
    lists = st.lists(items, max_size=4)
    return lists | lists.map(tuple) | dicts | dicts.map(collections.OrderedDict)


@given(st.recursive(leaves, containers, max_leaves=12))
def test_nested_values_come_back_exactly(value):
    assert fingerprint(round_trip(value)) == fingerprint(value)


@settings(max_examples=30)
@given(st.recursive(leaves, containers, max_leaves=12))
def test_nested_values_come_back_exactly_from_pytorchs_form(value):
    flow.serialization.save_for_pytorch(value, file := io.BytesIO())
    assert file.getvalue().startswith(b"PK")
    assert fingerprint(flow.load(io.BytesIO(file.getvalue()))) == fingerprint(value)


def test_other_objects_and_safetensors_names_keep_our_own_form(tmp_path):
    for name, value in {"args.bin": argparse.Namespace(f=len), "w.safetensors": flow.ones(1)}.items():
        flow.serialization.save_for_pytorch(value, tmp_path / name)
        assert (tmp_path / name).read_bytes() == saved(value)


@pytest.mark.parametrize("value", [2**3000, np.arange(999), [np.float64(0.5)] * 99], ids=["int", "array", "scalars"])
def test_what_would_not_load_from_a_pickle_keeps_our_own_form(monkeypatch, value):
    monkeypatch.setattr(limits, "MAX_PICKLE_BYTES", 6000 if type(value) is np.ndarray else limits.MAX_PICKLE_BYTES)
    monkeypatch.setattr(limits, "MAX_VALUES", 500)
    flow.serialization.save_for_pytorch(value, file := io.BytesIO())
    assert fingerprint(flow.load(io.BytesIO(file.getvalue()))) == fingerprint(value)


EDGES = {
    "floats": [math.inf, -math.inf, math.nan, -0.0, 5e-324, 0.1, struct.unpack(">d", b"\xff\xf8\0\0\0\0\0\7")[0]],
    "integers": [2**63 - 1, 2**63, -(2**63) - 1, -(10**5000), True],
    "keys": {1: "int", "1": "str", None: 0, 2.5: 0, (1, "a"): 0, 10**5000: flow.from_numpy(np.ones(2))},
    "surrogates": {"\udcff": flow.from_numpy(np.ones(2)), "pair": chr(0xD83D) + chr(0xDE00)},
    "lookalikes of tags": [{"tensor": 0}, {"float": "7ff0"}, {"dict": []}, "[" * 1000, "\\", '\\"' + "{" * 1000],
    "numpy scalars": [np.float64(0.1), np.float16("nan"), np.uint64(2**64 - 1), np.bool_(True), np.str_("é")],
    "numpy arrays": [np.arange(6).reshape(2, 3).T, np.arange(5, dtype="u4")[::-2], np.array(1j), np.ones((0, 2), "f2")],
    "numpy generator": np.random.RandomState(0).get_state(),
}


@pytest.mark.parametrize("name", EDGES)
def test_edge_values_come_back_exactly(name):
    assert fingerprint(round_trip(EDGES[name])) == fingerprint(EDGES[name])


def test_parameters_and_requires_grad_are_kept():
    leaf = flow.ones(2, requires_grad=True)
    values = [Parameter(flow.ones(2)), Parameter(flow.ones(2), requires_grad=False), leaf, leaf * 2, leaf.detach()]
    with flow.no_grad():
        loaded = round_trip(values)
    assert fingerprint(loaded) == fingerprint(values)
    assert all(tensor.is_leaf for tensor in loaded)
    (loaded[0] * 3).sum().backward()
    assert loaded[0].grad.tolist() == [3, 3]


def test_loaded_arrays_are_writable():
    array = round_trip(np.broadcast_to(np.float32(1), (2,)))
    array[0] = 5
    assert array.tolist() == [5, 1]


def test_equal_objects_give_equal_files():
    assert len({saved({name: flow.ones(2) for name in "abc"} | {"step": 1}) for _ in range(10)}) == 1


class Subclass(flow.Tensor):
    pass


class Model:
    def __reduce_ex__(self, protocol):
        raise TypeError("it holds a lock")

    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Model(), "of type Model: it holds a lock; save its state_dict()"),
        (lambda: 0, "of type function: it has no name"),
        ([].append, "of type builtin_function_or_method"),
        (argparse.Namespace(rows=(row for row in ())), "['<state>']['rows'], of type generator"),
        (object.__new__(Subclass), "of type Subclass"),
        (np.zeros(1, "M8[s]"), "of type ndarray of datetime64"),
        (np.datetime64("2020"), "of type datetime64"),
        ({lambda: 0: 1}, "['<key 0>'], of type function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_types_are_refused_by_place_before_any_file_is_touched(tmp_path, value, message):
    with pytest.raises(TypeError, match=re.escape("obj['extra'][1]") + ".*" + re.escape(message)):
        flow.save({"w": flow.ones(2), "extra": [0, value]}, tmp_path / "no such folder" / "file")


def test_a_cycle_is_refused_but_a_repeat_is_not():
    inner = [1]
    assert round_trip([inner, inner]) == [[1], [1]]
    inner.append({"back": inner})
    with pytest.raises(ValueError, match=re.escape("obj['a'][1]['back'] is obj['a'] again")):
        saved({"a": inner})


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {"k": x}])
def test_the_deepest_object_that_saves_also_loads(wrap):
    value = np.ones((1, 1))
    for _ in range(limits.MAX_DEPTH):
        value = wrap(value)
    assert fingerprint(round_trip(value)) == fingerprint(value)
    with pytest.raises(ValueError, match="nested more than 64 deep"):
        saved(wrap(value))


def test_the_largest_object_that_saves_also_loads(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 100)
    value = {"a": list(range(95)), "b": None}
    assert round_trip(value) == value
    value["a"].append(0)
    with pytest.raises(ValueError, match=re.escape("obj['a'] goes past the limit of 100 values")):
        saved(value)


def test_a_state_dicts_metadata_counts_as_it_does_in_load(monkeypatch):
    value = collections.OrderedDict()
    value._metadata = {"": 1}
    monkeypatch.setattr(limits, "MAX_VALUES", 4)
    assert round_trip(value)._metadata == {"": 1}
    monkeypatch.setattr(limits, "MAX_VALUES", 3)
    with pytest.raises(ValueError, match="limit of 3 values"):
        saved(value)


def test_an_object_that_unfolds_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 10_000)
    value = []
    for _ in range(60):
        value = [value, value]
    with pytest.raises(ValueError, match="limit of 10000 values"):
        saved(value)


@pytest.mark.parametrize(("text", "count"), [("x", 100_000), ("\0", 6)], ids=["repeated", "escaped"])
def test_a_header_past_the_limit_is_not_written(text, count):
    with pytest.raises(ValueError, match=f"past its limit of {32 << 20}"):
        saved([text * (1 << 20)] * count)


def format_1_contents():
    grid = flow.tensor(np.arange(12, dtype=np.float32).reshape(3, 4))
    line = flow.tensor(np.arange(8, dtype=np.int16))
    weight = Parameter(flow.tensor([[0.5, -1.5]]))
    return {
        "model": collections.OrderedDict(encoder=weight, decoder=weight),
        "views": (grid, grid.t(), grid[1, ::2]),
        "slices": [line[:2], line[3:6], line[4:]],
        "dtypes": {dtype: flow.tensor([1, 0], dtype=dtype) for dtype in (flow.bool, flow.uint8, flow.int8, flow.int32)},
        "shapes": [flow.tensor(7), flow.empty(0, 3), flow.tensor([0.1], dtype=flow.float64, requires_grad=True)],
        "plain": [None, True, -3, 2**70, 0.1, -0.0, math.inf, -math.inf, math.nan, "é", "\udcff", {1: 2}],
        "numpy": [np.float16(1.5), np.str_("cat"), np.array([[1, 2]], "<u4"), np.array([0.25])],
        "others": [flow.Size([2, 3]), flow.device("cpu")],
    }


def test_a_file_in_format_1_keeps_loading():
    """The file was written once from `format_1_contents`. Never write it again: add another for a new format."""
    loaded = flow.load(Path(__file__).parent / "fixtures" / "format-1.safetensors")
    assert fingerprint(loaded) == fingerprint(format_1_contents())
    assert loaded["model"]["encoder"] is loaded["model"]["decoder"]
    for group in (loaded["views"], loaded["slices"]):
        assert len({tensor.untyped_storage() for tensor in group}) == 1
    loaded["slices"][1][1] = 99
    assert loaded["slices"][2].tolist() == [99, 5, 6, 7]
