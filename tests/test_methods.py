import inspect
import operator
import re
import subprocess
import sys

import numpy as np
import pytest

import minitensor as flow
from tests.support import ROOT, assert_same

TENSOR = "minitensor.core.tensor.Tensor"
REVEALED = {
    "x.sum()": TENSOR,
    "x.max()": TENSOR,
    "x.max(1).values": TENSOR,
    "x.topk(2).indices": TENSOR,
    "x @ y": TENSOR,
    "2 * x + y": TENSOR,
    "x == y": TENSOR,
    "-x[0]": TENSOR,
    "x.view(-1)": TENSOR,
    "x.detach().float().T": TENSOR,
    "next(iter(x))": TENSOR,
    "x.grad": f"{TENSOR} | None",
    "x.size(0)": "int",
    "x.requires_grad": "bool",
}


@pytest.mark.slow
def test_editors_see_the_methods(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import minitensor as flow", "x, y = flow.ones(2, 2), flow.ones(2, 2)", "x.summ()"]
    snippet = tmp_path / "snippet.py"
    snippet.write_text("\n".join([*lines, *(f"reveal_type({expression})" for expression in REVEALED)]))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", f"--cache-dir={tmp_path / 'cache'}", snippet]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    types = [name.removeprefix("builtins.") for name in re.findall(r'Revealed type is "(.*)"', report)]
    assert dict(zip(REVEALED, types, strict=False)) == REVEALED, report
    (error,) = re.findall(r"error: (.*)", report)
    assert 'no attribute "summ"' in error


def test_a_method_is_the_function_of_its_name():
    names = {name for name in flow.__all__ if inspect.isfunction(getattr(flow, name)) and hasattr(flow.Tensor, name)}
    assert {"sum", "pow", "detach", "topk"} <= names
    different = {name for name in names if getattr(flow.Tensor, name) is not getattr(flow, name)}
    assert different == {"imag", "real", "load", "polygamma", "split", "where"}  # properties, or with other arguments
    assert [part.tolist() for part in flow.arange(3).split(split_size=2, dim=0)] == [[0, 1], [2]]
    assert flow.ones(2).where(flow.tensor([True, False]), 5).tolist() == [1, 5]


OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
]


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_take_tensors_and_numbers_on_either_side_and_arrays_on_the_right(name):
    function, a, b = getattr(operator, name), np.array([1, 2, 4]), np.array([4, 2, 1])
    x, y = flow.tensor(a), flow.tensor(b)
    for left, right, expected in [(x, y, (a, b)), (x, b, (a, b)), (x, 2, (a, 2)), (2, y, (2, b))]:
        result = function(left, right)
        assert isinstance(result, flow.Tensor)
        assert_same(result, function(*expected))


@pytest.mark.parametrize("function", [operator.add, operator.pow, operator.matmul, operator.lt])
def test_operators_leave_other_types_to_answer_for_themselves(function):
    class Other:
        __radd__ = __rpow__ = __rmatmul__ = __gt__ = lambda self, other: "answered"

    assert function(flow.ones(2), Other()) == "answered"
    with pytest.raises(TypeError):
        function(flow.ones(2), None)


def test_augmented_assignment_writes_in_place():
    x = same = flow.tensor([2.0, 4.0])
    x += 2
    x *= np.float32(3)
    x -= flow.ones(2)
    assert x is same
    assert x.tolist() == [11, 17]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
)
def test_an_array_on_the_left_is_refused_rather_than_silently_rebound(name):
    with pytest.raises(TypeError, match="cannot have a NumPy array on the left"):
        getattr(operator, f"i{name}")(np.ones(2, np.int64), flow.ones(2, dtype=flow.int64))


def test_the_grad_of_a_non_leaf_warns_unless_it_is_retained(recwarn):
    y = flow.ones(2, requires_grad=True) * 2
    with pytest.warns(UserWarning, match="retain_grad"):
        assert y.grad is None
    y.retain_grad()
    assert y.grad is None and not recwarn
