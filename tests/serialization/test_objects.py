import argparse
import codecs
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import json
import pathlib
import pickle
import uuid
import zipfile

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.serialization import LoadError, add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals
from tests.serialization.support import round_trip, saved, split, with_manifest


class Strategy(enum.StrEnum):
    STEPS = "steps"


@dataclasses.dataclass
class Arguments:
    strategy: Strategy
    extra: object = None

    def __post_init__(self):
        self.extra = [self.extra]  # so that a second call of `__init__` would show


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


class Stateful(list):
    def __getstate__(self):
        return 3

    def __setstate__(self, state):
        self.state = state


Pair = collections.namedtuple("Pair", "left right")
NAMED = [(kind, f"program.{kind.__name__}") for kind in (Strategy, Arguments, Slotted, Pair)]

PLAIN = [
    b"\0\xff",
    bytearray(b"\xff"),
    1 + 2j,
    {1, 2},
    frozenset("a"),
    range(1, 9, 2),
    slice(1, None),
    collections.Counter("aab"),
    collections.defaultdict(set, a={1}),
    collections.defaultdict(list),
    collections.deque([1, 2], 5),
    argparse.Namespace(rate=0.1, data=pathlib.Path("a/b")),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    decimal.Decimal("1.10"),
    fractions.Fraction(1, 3),
    uuid.UUID(int=7),
]


MORE_PLAIN = [
    collections.defaultdict(collections.Counter, a=collections.Counter("a")),
    [np.ndarray, pathlib.PosixPath, int],
    [np.array(["cat", "é"]), np.array([[None, {1}]]), np.bytes_(b"a"), np.dtype("f2")],
    [b"", bytearray(), set(), argparse.Namespace(), datetime.timedelta(1), decimal.Decimal("1" * 1000)],
]


class Reducing:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


def format_of(file):
    return json.loads(split(file)[0]["__metadata__"]["minitensor"])["minitensor_format"]


@pytest.mark.parametrize("save", [flow.save, flow.serialization.save_for_pytorch])
def test_plain_values_need_no_allowing(save):
    save(PLAIN + MORE_PLAIN, file := io.BytesIO())
    assert file.getvalue().startswith(b"PK") == (save is not flow.save)
    assert repr(flow.load(io.BytesIO(file.getvalue()))) == repr(PLAIN + MORE_PLAIN)


@pytest.mark.parametrize("save", [flow.save, flow.serialization.save_for_pytorch])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (decimal.Decimal("1" * 1001), "more than 1000 characters"),
        (fractions.Fraction(1, 2**8192), "more than 8192 bits"),
        (range(2**8192), "more than 8192 bits"),
        (np.dtype("M8[s]"), "not a NumPy type of number"),
        (codecs.encode, "as a value"),
        (Reducing(dict, ()), "may not call dict"),
        (Reducing(Reducing, (), None, [1]), "reduces to items"),
    ],
    ids=["Decimal", "Fraction", "range", "dtype", "function", "call", "items"],
)
def test_what_would_not_load_is_not_saved(tmp_path, save, value, cause):
    with pytest.raises((TypeError, ValueError), match=rf"cannot save obj\['x'\].*{cause}"):
        save({"x": value}, tmp_path / "file")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["fractions.Fraction", "builtins.range", "builtins.xrange"])
def test_long_integers_are_refused_before_they_are_divided(name):
    terms = [{"int": hex(2**8192)}, 3]
    with pytest.raises(LoadError, match="more than 8192 bits"):
        flow.load(io.BytesIO(with_manifest(saved(b""), structure={"call": [{"global": name}, terms, None, []]})))


def test_the_longest_integers_load_in_either_kind_of_save():
    values = [fractions.Fraction(2**8192 - 1, 2), range(1 - 2**8192, 0), fractions.Fraction(np.int64(1), 3)]
    flow.serialization.save_for_pytorch(values, file := io.BytesIO())
    assert round_trip(values) == flow.load(io.BytesIO(file.getvalue())) == values


def test_only_a_file_with_objects_is_format_2():
    assert [format_of(saved({"x": flow.ones(1), "y": y})) for y in ([1], {1}, b"")] == [1, 2, 2]


def test_allowed_objects_come_back_with_their_state():
    values = [Arguments(Strategy.STEPS, Slotted(2)), Pair(1, len), Stateful([1, 2])]
    with safe_globals([Arguments, Strategy, Slotted, Pair, Stateful, len]):
        loaded = round_trip(values)
    assert (loaded, [*map(type, loaded)], loaded[2].state) == (values, [*map(type, values)], 3)


@pytest.mark.parametrize("weights_only", [None, False, True])
def test_other_classes_are_refused_together_by_name(weights_only):
    with pytest.raises(LoadError, match=r"objects of \S+\.Arguments, \S+\.Strategy .*safe_globals"):
        flow.load(io.BytesIO(saved(Arguments(Strategy.STEPS))), weights_only=weights_only)


def test_a_function_that_a_file_names_is_not_called(tmp_path):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(LoadError, match=r"io\.open"):
        round_trip(Maker())
    assert not list(tmp_path.iterdir())


def test_a_block_takes_back_only_what_it_allowed():
    add_safe_globals([Slotted])
    with safe_globals([Slotted, Pair]):
        assert get_safe_globals() == [Slotted, Pair]
    assert get_safe_globals() == [Slotted]
    with pytest.raises(TypeError, match="not 'Pair'"):
        add_safe_globals([Pair, "Pair"])
    clear_safe_globals()
    assert get_safe_globals() == []


def test_a_module_keeps_its_shared_layers():
    model = nn.Sequential(layer := nn.Linear(2, 2), layer)
    with safe_globals([nn.Sequential, nn.Linear]):
        loaded = round_trip(model)
    assert loaded[0] is loaded[1]
    assert flow.equal(loaded(x := flow.ones(2)), model(x))


def test_a_file_cannot_copy_one_run_of_bytes_over_and_over():
    data, shared = bytearray(b"ab"), argparse.Namespace()
    loaded = round_trip([data, data, shared, shared])
    assert (loaded[:2], loaded[2] is loaded[3]) == ([data, data], True)
    copies = [{"call": [{"global": "builtins.bytearray"}, [x], None, []]} for x in ({"bytes": "ff"}, {"again": 0})]
    with pytest.raises(LoadError, match="refers back to a bytearray"):
        flow.load(io.BytesIO(with_manifest(saved(b""), structure=copies)))


def test_a_cycle_through_an_object_is_refused():
    loop = argparse.Namespace()
    loop.itself = loop
    with pytest.raises(ValueError, match="makes a cycle"):
        saved(loop)


def test_pytorchs_files_may_hold_allowed_objects():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(value := Arguments(Strategy.STEPS), 2))
    with pytest.raises(LoadError, match="Arguments"):
        flow.load(io.BytesIO(file.getvalue()))
    with safe_globals([Arguments, Strategy]):
        assert flow.load(io.BytesIO(file.getvalue())) == value


def format_2_contents():
    arguments = Arguments(Strategy.STEPS, Slotted(2))
    return [arguments, arguments, Pair(flow.tensor([1.5]), PLAIN)]


def test_a_file_in_format_2_keeps_loading():
    """The file was written once from `format_2_contents`, by a module named `program`. Never write it again."""
    with safe_globals(NAMED):
        loaded = flow.load(pathlib.Path(__file__).parent / "fixtures" / "format-2.safetensors")
    assert repr(loaded) == repr(format_2_contents())
    assert loaded[0] is loaded[1]
