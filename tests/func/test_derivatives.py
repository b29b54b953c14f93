"""`func` and `autograd.functional`, against closed forms and backward."""

import pytest

import minitensor as flow
from minitensor import func, nn
from minitensor.autograd import functional
from tests.support import assert_close, assert_same


def test_each_sample_has_its_own_gradient():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3), nn.LayerNorm(3))
    tokens, labels = flow.randint(5, (6, 2)), flow.randint(3, (6, 2))

    def loss(weights, tokens, labels):
        return nn.functional.cross_entropy(func.functional_call(model, weights, tokens), labels)

    weights = dict(model.named_parameters())
    detached = {name: x.detach() for name, x in weights.items()}
    grads = func.vmap(func.grad(loss), (None, 0, 0))(detached, tokens, labels)
    assert not any(x.requires_grad for x in grads.values())
    assert all(x.grad is None for x in model.parameters())
    for at in range(6):
        expected = flow.autograd.grad(loss(weights, tokens[at], labels[at]), list(weights.values()))
        for ours, theirs in zip(grads.values(), expected, strict=True):
            assert_close(ours[at], theirs, atol=1e-5)


def test_gradients_nest_and_keep_a_history_only_for_others():
    x, w = flow.randn(3), flow.tensor(2.0, requires_grad=True)
    assert_close(func.vmap(func.grad(func.grad(flow.sin)))(x), -x.sin())
    assert_close(func.grad(lambda x: func.vmap(func.grad(flow.sin))(x).sum())(x), -x.sin())
    func.vmap(func.grad(lambda x: (w * x).sin()))(x).sum().backward()
    assert_close(w.grad, ((2 * x).cos() - 2 * x * (2 * x).sin()).sum())
    with flow.no_grad():
        assert not func.grad(lambda x: w * x * x)(w).requires_grad


def test_argnums_and_aux():
    a, b = flow.tensor(2.0), flow.tensor(3.0)
    grads, (value, aux) = func.grad_and_value(lambda a, _, b: (a * a, b + 1), (2, 0), has_aux=True)(a, "text", b)
    assert [x.item() for x in (*grads, value, aux)] == [0, 4, 4, 4]
    assert not value.requires_grad


def pair(x, y):
    return x.sin()[:2] * y, (x * x).sum()


def jacobian_of_pair(x, y):
    return ((x.cos() * y).diag()[:2], x.sin()[:2]), (2 * x, flow.tensor(0.0))


@pytest.mark.parametrize(
    "jacobian",
    [
        func.jacrev(pair, (0, 1)),
        func.jacrev(pair, (0, 1), chunk_size=2),
        func.jacfwd(pair, (0, 1)),
        lambda *inputs: functional.jacobian(pair, inputs),
    ],
)
def test_jacobians(jacobian):
    inputs = flow.randn(3), flow.randn(())
    for row, expected in zip(jacobian(*inputs), jacobian_of_pair(*inputs), strict=True):
        for ours, theirs in zip(row, expected, strict=True):
            assert_close(ours, theirs)


def test_products_with_the_jacobian_and_the_hessian():
    x, v = flow.randn(3), flow.randn(3)
    for product in (
        func.vjp(flow.sin, x)[1](v)[0],
        func.jvp(flow.sin, (x,), (v,))[1],
        functional.vjp(flow.sin, x, v)[1],
        functional.jvp(flow.sin, x, v)[1],
    ):
        assert_close(product, x.cos() * v)
        assert not product.requires_grad

    def total(x):
        return x.sin().sum()

    assert_close(functional.vhp(total, x, v)[1], -x.sin() * v)
    assert_close(functional.hvp(total, x, v)[1], -x.sin() * v)
    assert_close(functional.hessian(total, x), -x.sin().diag())
    assert_close(func.vmap(func.hessian(total))(flow.stack([x, v]))[1], -v.sin().diag())


def test_a_directional_derivative_can_be_trained():
    x, w = flow.randn(3), flow.tensor(2.0, requires_grad=True)
    func.jvp(lambda x: w * x * x, (x,), (flow.ones(3),))[1].sum().backward()
    assert_close(w.grad, 2 * x.sum())


def test_an_ensemble_runs_as_one_model():
    models, x = [nn.Linear(3, 2) for _ in range(4)], flow.randn(5, 3)
    outputs = func.vmap(lambda *state: func.functional_call(models[0], state, x))(*func.stack_module_state(models))
    assert_close(outputs, flow.stack([model(x) for model in models]))
    assert outputs.requires_grad


def test_a_functional_call_follows_ties_and_leaves_the_module_as_it_was():
    model, x = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)), flow.ones(2)
    model[1].weight = own = model[0].weight
    doubling = {"0.weight": 2 * flow.eye(2)}
    assert func.functional_call(model, doubling, x, strict=True).tolist() == [4, 4]
    assert_same(func.functional_call(model, doubling, x, tie_weights=False), model[1](2 * x))
    with pytest.raises(RuntimeError, match="does not fit"):
        func.functional_call(model, doubling, flow.ones(3))
    assert model[0].weight is model[1].weight is own
    with pytest.raises(RuntimeError, match=r"missing keys \['1.weight'\]"):
        func.functional_call(model, doubling, x, tie_weights=False, strict=True)
    with pytest.raises(ValueError, match="is tied"):
        func.functional_call(model, doubling | {"1.weight": flow.eye(2)}, x)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (func.grad(flow.sin), "must return a 0-dim tensor"),
        (func.grad(flow.sum, 1), "argnums is 1"),
        (func.grad(flow.sum, (0, -1)), "names an argument twice"),
        (func.grad(flow.sum, has_aux=True), r"tuple \(output, aux\)"),
        (lambda x: func.jvp(flow.sin, (x,), (x[:1],)), r"expected vectors of shapes \[\[2\]\]"),
        (lambda x: functional.vjp(flow.sin, x), "v can be left out only"),
        (lambda x: functional.hessian(flow.sin, x), "a single element"),
    ],
)
def test_bad_calls_are_refused(call, pattern):
    with pytest.raises(RuntimeError, match=pattern):
        call(flow.ones(2))
