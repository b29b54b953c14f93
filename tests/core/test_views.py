"""Writes, directly and through views, as autograd sees them."""

import pytest

import minitensor as flow
from minitensor.autograd import gradcheck, gradgradcheck
from tests.support import assert_close


def leaf(*values):
    return flow.tensor(values, dtype=flow.float64, requires_grad=True)


WRITES = {
    "direct": lambda x: x.add_(1),
    "view": lambda x: x.view(1, 2)[0, 1:].zero_(),
    "setitem": lambda x: x.__setitem__(0, 5),
    "detached": lambda x: x.detach().mul_(2),
    "no_grad": flow.no_grad(lambda x: x.add_(1)),
}


@pytest.mark.parametrize("write", WRITES)
def test_changing_a_saved_tensor_is_an_error_that_names_the_op(write):
    x = leaf(1, 2) * 1
    product, output = x * leaf(3, 4), x.tanh()
    WRITES[write](x)
    WRITES[write](output)
    with pytest.raises(RuntimeError, match=r"mul's x, a float64\[2\] tensor .* modified .* version 0 and is now at 1"):
        product.sum().backward()
    with pytest.raises(RuntimeError, match=r"TanhBackward.*modified by an inplace operation"):
        output.sum().backward()


def test_a_tensor_that_no_needed_gradient_reads_may_change():
    x = leaf(1, 2)
    inner = x * 1
    loss = (inner * flow.tensor([3.0, 4.0]) + inner).sum()
    inner.zero_()
    loss.backward()
    assert x.grad.tolist() == [4, 5]


def test_a_leaf_is_written_only_under_no_grad():
    x = leaf(1, 2)
    with pytest.raises(RuntimeError, match="add_: a leaf"):
        x += 1
    with pytest.raises(RuntimeError, match="a view of a leaf"):
        x[0] = 1
    assert (x.tolist(), x._version) == ([1, 2], 0)
    with flow.no_grad():
        x[0] = 5
    assert (x.tolist(), x.is_leaf, x.requires_grad) == ([5, 2], True, True)


def test_a_view_made_under_no_grad_cannot_take_a_recorded_write():
    base = leaf(1, 2) * 1
    with flow.no_grad():
        view = base[:1]
    with pytest.raises(RuntimeError, match="mul_: this view was made under no_grad"):
        view.mul_(2)
    assert base.tolist() == [1, 2]


def test_a_view_from_before_its_base_was_laid_out_anew_cannot_take_a_recorded_write():
    base = flow.zeros(2, 2)
    row = base[0]
    base.data = base.data.T
    with pytest.raises(RuntimeError, match="before its base's data was set"):
        row.add_(leaf(1, 2))


def test_a_write_gives_history_to_a_plain_base_and_to_its_earlier_views():
    x, base = leaf(2), flow.zeros(3, dtype=flow.float64)
    earlier = base[1:]
    base[1:2] = x * x
    assert base.requires_grad
    (earlier * 3).sum().backward()
    assert x.grad.item() == 12


def test_a_view_can_become_a_leaf_of_its_own():
    view = flow.zeros(4)[1:3].requires_grad_()
    (view * 2).sum().backward()
    assert (view.is_leaf, view.grad.tolist()) == (True, [2, 2])


def test_retain_grad_on_a_view_survives_a_write_to_its_base():
    base = leaf(1, 2) * 1
    view = base[1:]
    view.retain_grad()
    base.mul_(2)
    (view * 3).backward()
    assert view.grad.tolist() == [3]


def square_itself(y):
    y.mul_(y)


def multiply_rows(y):
    y[0].mul_(y[1])


def shift(y):
    y[:, 1:] *= y[:, :-1]


def squash_a_column(y):
    y.T[1].tanh_()


@pytest.mark.parametrize("write", [square_itself, multiply_rows, shift, squash_a_column])
@pytest.mark.parametrize("make_base", [lambda x: x * 1, lambda x: x.T * 1], ids=["row-major", "transposed"])
def test_writes_have_first_and_second_derivatives(write, make_base):
    def function(x):
        y = make_base(x)
        earlier = y[1]
        write(y)
        return y, earlier

    x = flow.randn(2, 3, dtype=flow.float64, requires_grad=True)
    assert gradcheck(function, x)
    assert gradgradcheck(function, x)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_writes_through_a_long_chain_of_views(order):
    def shrink(x):
        state = base = x.permute(order) * 1
        for _ in range(11):
            state = state.t()[1:].t()
            state *= 1.5
            assert len(base.grad_fn.steps) < 12
        return base * base

    x = flow.randn(12, 12, dtype=flow.float64, requires_grad=True)
    shrink(x).sum().backward()
    assert_close(x.grad, (2 * x * 2.25 ** flow.arange(12.0, dtype=flow.float64).expand(12, 12).permute(order)).detach())
