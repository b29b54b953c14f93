"""The op table, and the rules of promotion, against PyTorch."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import minitensor as flow
from minitensor.base.spec import NUMBER_SPECS, result_dtype
from tests.ops.checks import DTYPES, LAYOUTS, assert_matches, contiguous, gradients, noise_like, with_gradients
from tests.ops.table import ROWS
from tests.ops.table.row import ALL, OURS, Library, tensor

torch = pytest.importorskip("torch")

THEIRS = Library(torch.nn.functional, torch)


def rows(condition=lambda row: True):
    return pytest.mark.parametrize("row", [row for row in ROWS if row.peer and condition(row)], ids=str)


def their_tensor(array):
    return torch.from_numpy(np.array(array))


def name_of(dtype):
    return str(dtype).partition(".")[2]


def moving_strides(x):
    """No element depends on the stride of a dimension of size 1, nor on those of an empty tensor."""
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def assert_agree(ours, theirs):
    for x, y in zip(ours, theirs, strict=True):
        assert name_of(x.dtype) == name_of(y.dtype)
        assert_matches(x, y.detach().numpy())


@rows()
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_dtypes(row, dtype):
    if dtype not in row.dtypes:
        pytest.skip("the table checks that this dtype is refused")
    arrays = row.arrays(dtype)
    try:
        theirs = row.run(list(map(their_tensor, arrays)), THEIRS)
    except NotImplementedError:
        if dtype == row.usual_dtype:
            raise
        pytest.skip(f"PyTorch has no kernel for {dtype}")
    except RuntimeError:
        if dtype != "bool":
            raise
        pytest.skip("PyTorch refuses bool here")
    assert_agree(row.run(list(map(tensor, arrays))), theirs)


@rows(lambda row: row.strides)
@pytest.mark.parametrize("layout", [contiguous, *LAYOUTS])
def test_strides(row, layout):
    arrays = row.arrays(row.usual_dtype)
    ours, theirs = row.run(list(map(layout, arrays))), row.run([layout(x, their_tensor) for x in arrays], THEIRS)
    for x, y in zip(ours, theirs, strict=True):
        assert (x.shape, moving_strides(x), x.is_contiguous()) == (y.shape, moving_strides(y), y.is_contiguous())
        assert x.storage_offset() == y.storage_offset() or not x.numel()


@st.composite
def operands(draw):
    """How to lay out an operand that broadcasts to [2, 3, 4, 5]: sizes, an order in memory, and a step."""
    shape = [draw(st.sampled_from([size, size, 1])) for size in (2, 3, 4, 5)]
    return shape, draw(st.permutations(range(4))), draw(st.integers(1, 2))


@given(operands(), operands())
def test_strides_of_mixed_operands(first, second):
    assume(1 not in map(max, first[0], second[0]))  # where a dimension of size 1 lies is anyone's choice

    def make(library, shape, order, step):
        x = library.ones([shape[dim] * step for dim in order])[(slice(None, None, step),) * 4]
        return x.permute([order.index(dim) for dim in range(4)])

    ours, theirs = (make(library, *first) + make(library, *second) for library in (flow, torch))
    assert moving_strides(ours) == moving_strides(theirs)


@rows(lambda row: row.has_gradient)
def test_gradients(row):
    found = []
    for library, make in ((OURS, tensor), (THEIRS, their_tensor)):
        tensors = with_gradients(row, list(map(make, row.arrays("float64"))))
        results = row.run(tensors, library)
        variables = [tensors[place] for place in row.variables]
        found.append(gradients(results, variables, noise_like(results, make=make), library))
    assert_agree(*found)


OPERANDS = [*(np.ones(shape, dtype) for shape in ((2,), ()) for dtype in ALL), True, 2, 2.5]


def pairs_of_operands():
    for pair in itertools.product(OPERANDS, repeat=2):
        if any(isinstance(x, np.ndarray) for x in pair):
            yield [[make(x) if isinstance(x, np.ndarray) else x for x in pair] for make in (tensor, their_tensor)]


def test_promotion_table():
    for ours, theirs in pairs_of_operands():
        specs = (x._spec if isinstance(x, flow.Tensor) else NUMBER_SPECS[type(x)] for x in ours)
        assert result_dtype(*specs).name == name_of(torch.result_type(*theirs)), theirs
    for pair in itertools.product(ALL, repeat=2):
        ours, theirs = ([getattr(library, name) for name in pair] for library in (flow, torch))
        assert flow.promote_types(*ours).name == name_of(torch.promote_types(*theirs))
        assert flow.can_cast(*ours) == torch.can_cast(*theirs)


@pytest.mark.parametrize(
    "operate", [operator.mul, *(pytest.param(f, marks=pytest.mark.slow) for f in (operator.truediv, operator.lt))]
)
def test_promotion_in_ops(operate):
    for ours, theirs in pairs_of_operands():
        assert_agree([operate(*ours)], [operate(*theirs)])
