"""A pickle holds a class or a function as the name of its file, so every such name of a release must still open.

`pickled-names.json` gives, for each file of the release, its public members and the path by which users reach each.
"""

import inspect
import json
import operator
import pickle
from pathlib import Path

import pytest

import minitensor
import minitensor.vision
from minitensor.module.hooks import Hook
from minitensor.module.loading import IncompatibleKeys

RECORDS = sorted(Path(__file__).parent.glob("*/pickled-names.json"))


def unpickled(module, name):
    return pickle.loads(b"\x80\x04c" + f"{module}\n{name}\n.".encode())


@pytest.mark.parametrize("record", RECORDS, ids=lambda x: x.parent.name)
def test_every_public_name_opens(record):
    for module, members in json.loads(record.read_text()).items():
        for name, path in members.items():
            assert unpickled(module, name) is operator.attrgetter(path)(minitensor), f"{module}.{name}"


def test_a_modules_hooks_and_the_result_of_loading_open():
    assert unpickled("minitensor.nn.modules.hooks", "Hook") is Hook
    assert unpickled("minitensor.nn.modules.loading", "IncompatibleKeys") is IncompatibleKeys


def test_the_results_of_topk_and_aminmax_open():
    x = minitensor.ones(2)
    assert unpickled("minitensor.ops.ranking", "ValuesAndIndices") is type(x.topk(1))
    assert unpickled("minitensor.ops.statistics", "MinAndMax") is type(x.aminmax())


def test_a_name_that_never_was_is_an_error():
    with pytest.raises(AttributeError, match="nothing"):
        unpickled("minitensor.nn.modules.hooks", "nothing")
    with pytest.raises(ModuleNotFoundError):
        unpickled("minitensor.nn.modules.nothing", "Hook")


@pytest.mark.parametrize("home", [minitensor, minitensor.nn.functional, minitensor.linalg], ids=lambda x: x.__name__)
def test_every_function_can_be_pickled_today(home):
    """A model may hold any as its activation."""
    for name in home.__all__:
        if inspect.isfunction(function := getattr(home, name)):
            assert pickle.loads(pickle.dumps(function)) is function, name
