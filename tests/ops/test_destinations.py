"""`out=`, NumPy's keywords, and the in-place forms that change a shape."""

import pickle

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_close, assert_same

VALUES = np.arange(6, dtype="float32").reshape(2, 3)
CALLS = {
    "exp": lambda x, **out: flow.exp(x, **out),
    "mul": lambda x, **out: flow.mul(x, 2, **out),
    "add": lambda x, **out: flow.add(x, x, alpha=2, **out),
    "mm": lambda x, **out: flow.mm(x, x.T, **out),
    "where": lambda x, **out: flow.where(x > 2, x, 0, **out),
    "sum": lambda x, **out: flow.sum(x, axis=1, keepdims=True, **out),
    "cat": lambda x, **out: flow.cat([x, x], **out),
    "ones": lambda x, **out: flow.ones(4, **out),
}


@pytest.mark.parametrize("name", CALLS)
def test_out_is_filled_and_returned_and_an_empty_one_is_resized(name):
    expected = CALLS[name](x := flow.tensor(VALUES))
    whole = flow.zeros(2, *expected.shape)
    for out in (whole[1], flow.empty(0)):
        assert CALLS[name](x, out=out) is out
        assert_same(out, expected)
    assert_same(whole, flow.stack([flow.zeros_like(expected), expected]))


def test_out_may_be_an_input():
    x = flow.tensor(VALUES[:, :2])
    assert_same(flow.mm(x, x, out=x), VALUES[:, :2] @ VALUES[:, :2])


def test_several_results_keep_their_names():
    values, indices = flow.empty(2), flow.empty(2, dtype=flow.int64)
    found = flow.max(flow.tensor(VALUES), 1, out=(values, indices))
    assert found.values is values
    assert (values.tolist(), found.indices.tolist()) == ([2, 5], [2, 2])


def test_out_gives_a_sum_and_a_factory_their_dtype():
    out = flow.empty((), dtype=flow.float64)
    assert flow.sum(flow.tensor([2.0**24, 1]), out=out).item() == 2**24 + 1
    assert flow.full((), 0.1, out=out).item() == 0.1


def test_autocast_leaves_a_call_with_out_alone():
    x = flow.full((1, 1), 1 + 2.0**-10)
    with flow.autocast("cpu"):
        assert flow.mm(x, x, out=flow.empty(1, 1)).item() == (1 + 2.0**-10) ** 2


def test_a_bad_out_is_refused_and_another_shape_warns():
    x = flow.tensor(VALUES)
    with pytest.raises(RuntimeError, match=r"exp: .*int64.*float32"):
        flow.exp(x, out=x.long())
    with pytest.raises(RuntimeError, match=r"exp: .*no gradient"):
        flow.exp(x.clone().requires_grad_(), out=x)
    with pytest.raises(TypeError, match=r"max: .*2 tensors"):
        flow.max(x, 1, out=x)
    with pytest.raises(TypeError, match="out"):
        flow.squeeze(x, out=x)
    with pytest.warns(UserWarning, match=r"resized from \[1\] to \[2, 3\]"):
        assert_same(flow.mul(x, 1, out=flow.ones(1)), VALUES)


def test_numpy_keywords():
    x = flow.tensor(VALUES)
    assert x.unsqueeze(axis=1).shape == (2, 1, 3)
    assert [part.shape for part in x.chunk(3, axis=1)] == [(2, 1)] * 3
    assert x.norm(axis=1, keepdims=True).shape == (2, 1)
    for twice in (lambda: x.unsqueeze(0, axis=1), lambda: x.sum(dim=0, axis=1)):
        with pytest.raises(TypeError, match=r"twice|both"):
            twice()


def test_the_functions_still_pickle():
    for function in (flow.sum, flow.exp, flow.special.ndtr, flow.linalg.inv, flow.t_copy, flow.Tensor.unsqueeze_):
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_tensor_takes_another_shape_over_the_same_memory():
    x = flow.tensor(VALUES)
    first = x[0]
    assert x.t_().unsqueeze_(0) is x
    assert (x.shape, x._base) == ((1, 3, 2), None)
    x.squeeze_()[1, 0] = 9
    assert first.tolist() == [0, 9, 2]


@pytest.mark.parametrize("through_a_view", [False, True])
def test_gradients_follow_a_change_of_shape(through_a_view):
    leaf, weights = flow.tensor(VALUES, requires_grad=True), flow.tensor(VALUES.T + 1)
    base = leaf * 1
    y = base[:] if through_a_view else base
    y.t_().mul_(weights)
    base.sum().backward()
    assert_close(leaf.grad, VALUES + 1)


def test_a_leaf_changes_shape_only_under_no_grad():
    leaf = flow.tensor(VALUES, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"t_: a leaf"):
        leaf.t_()
    with flow.no_grad():
        leaf.t_()
    (leaf * leaf).sum().backward()
    assert_close(leaf.grad, 2 * VALUES.T)


def test_resize_keeps_the_memory_as_it_lies():
    x = flow.tensor(VALUES)
    assert x.resize_(2, 2).tolist() == [[0, 1], [2, 3]]
    assert x.resize_(8)[:6].tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(RuntimeError, match=r"resize_: .*requires grad"):
        x.requires_grad_().resize_(3)
