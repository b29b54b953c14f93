import weakref

import pytest

import minitensor as flow
from minitensor.base import remembering
from minitensor.base.remembering import remembered


@pytest.fixture
def calls():
    return []


@pytest.fixture
def described(calls):
    function = remembered(lambda *args, **keywords: calls.append(args) or repr((args, keywords)))
    function(), calls.clear()  # a first call may only compile it
    return function


def test_arguments_that_differ_in_any_way_are_told_apart(described, calls):
    alike = [
        (1,), (True,), ((1,),), ([1],), (flow.Size([1]),), ((True,),), (1, ()), ((), 1), ((1,), 2), ((1, 2),), (None,),
        (slice(1),), ((None, 1, None),), (slice(True),), ("1",), (...,), (flow.int8,), (flow.device("cpu"),), (2**70,),
    ]  # fmt: skip
    assert [described(*args) for args in alike * 2] == [repr((args, {})) for args in alike * 2]
    assert len(calls) == len(alike)


@pytest.mark.parametrize("argument", [1.0, (1, [1.0]), [[[[1]]]], {}, tuple, slice(flow.tensor(1))])
def test_what_is_not_plain_is_not_remembered(described, calls, argument):
    described(1), described(argument), described(argument), described(1, key=1), described(1, key=1)
    assert len(calls) == 5


def test_it_sees_a_change_and_keeps_no_tensor():
    x, sizes, size = flow.ones(6), [2, 3], flow.tensor(2)
    assert (x.view(sizes).shape, x.view(size, -1).shape, flow.zeros(1, size).shape) == ((2, 3), (2, 3), (1, 2))
    sizes.reverse(), size.add_(1)
    assert (x.view(sizes).shape, x.view(size, -1).shape, flow.zeros(1, size).shape) == ((3, 2), (3, 2), (1, 3))
    alive, size = weakref.ref(size), None
    assert alive() is None


def test_it_forgets_when_it_is_full(described, calls):
    for argument in [0, 0, [1] * remembering._MOST_ITEMS, 0, 0]:
        described(argument)
    assert calls.count((0,)) == 2


def test_long_results_fill_it_too():
    listed = remembered(lambda count: [None] * count)
    listed(0)
    first = listed(1)
    assert listed(1) is first
    listed(remembering._MOST_ITEMS)
    assert listed(1) is not first
