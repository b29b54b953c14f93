"""Ops that users register by name."""

import pytest

import minitensor as flow
from minitensor import library


@pytest.fixture
def scale():
    @library.custom_op("tests::scale", mutates_args=())
    def scale(x, factor=2.0):
        return flow.tensor([value * factor for value in x.tolist()])  # nothing that autograd or meta could follow

    return scale


def give_gradient(op):
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    library.register_autograd(op, lambda ctx, grad: (grad * ctx.factor, None), setup_context=setup_context)


def test_an_op_is_called_by_its_name_and_has_the_gradient_that_it_was_given(scale):
    give_gradient("tests::scale")
    x = flow.tensor([1.0, 2.0], requires_grad=True)
    y = library.ops.tests.scale(x, factor=3.0) + library.ops.tests.scale.default(x) + scale(x, 0.5)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([5.5, 11.0], [5.5, 5.5])
    assert dir(library.ops.tests).count("scale") == 1
    assert not hasattr(library.ops.tests, "absent")


def test_backward_needs_a_registered_gradient(scale):
    y = scale(flow.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="tests::scale has no gradient"):
        y.sum().backward()


def test_meta_runs_the_fake(scale):
    x = flow.ones(2, device="meta", requires_grad=True)
    with pytest.raises(NotImplementedError, match="register_fake"):
        scale(x)
    library.register_fake("tests::scale")(lambda x, factor: flow.empty_like(x))
    give_gradient(scale)
    scale(x).sum().backward()
    assert x.grad.is_meta
    assert x.grad.shape == (2,)


def test_each_device_has_its_kernel():
    op = library.custom_op("tests::only", lambda x: x + 1, mutates_args=(), device_types="cuda")
    with pytest.raises(NotImplementedError, match="no function for the cpu device"):
        op(flow.ones(2))
    library.register_kernel(op, "cpu", lambda x: x + 2)
    assert op(flow.ones(2)).tolist() == [3, 3]


def test_lists_of_tensors_and_keywords_go_through():
    @library.custom_op("tests::lists", mutates_args=())
    def lists(xs, sizes, *, factor):
        return [x * factor for x in xs], xs[0] * sizes[0]

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        ctx.size, ctx.factor = inputs[1][0], keyword_only_inputs["factor"]

    def backward(ctx, grads, last):
        assert ctx.needs_input_grad == ([True, False], False)
        return [grads[0] * ctx.factor + last * ctx.size, None], None

    lists.register_autograd(backward, setup_context=setup_context)
    x = flow.ones(2, requires_grad=True)
    (first, second), last = lists([x, flow.ones(2)], [5, 6], factor=3.0)
    (first + second + last).sum().backward()
    assert x.grad.tolist() == [8, 8]


def test_an_op_may_write_to_its_arguments():
    @library.custom_op("tests::bump", mutates_args=["x"])
    def bump(x):
        x.add_(1)

    x = flow.ones(2)
    assert bump(x) is None
    assert x.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="writes to its arguments"):
        bump.register_autograd(lambda ctx, grad: grad)


def test_bad_definitions_are_refused():
    with pytest.raises(ValueError, match="namespace::name"):
        library.custom_op("plain", mutates_args=())
    with pytest.raises(ValueError, match=r"mutates_args names \['y'\]"):
        library.custom_op("tests::bad", lambda x: x, mutates_args=["y"])
    with pytest.raises(RuntimeError, match="no op 'tests::absent'"):
        library.register_fake("tests::absent")
