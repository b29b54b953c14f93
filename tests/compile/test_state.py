"""State outside the arguments that a plan must follow, or leave as eager mode does."""

import types
import weakref

import pytest

import minitensor as flow
from minitensor import distributions, nn
from tests.compile.support import Calling, is_compiled, mlp, rows, whole
from tests.support import bits


@pytest.fixture(params=[whole, nn.Graph.trace], ids=["compile", "graph"])
def wrap(request):
    return request.param


@pytest.mark.slow
def test_a_distributions_attributes(wrap):
    inner = distributions.Uniform(flow.zeros(1), flow.ones(1), validate_args=False)
    outer = distributions.Independent(inner, 1, validate_args=False)
    function = wrap(lambda x: x + outer.mean)
    assert function(flow.zeros(1)).item() == 0.5
    inner.high = flow.full([1], 4.0)
    assert function(flow.zeros(1)).item() == 2


@pytest.mark.slow
def test_what_a_distribution_computes_on_first_use():
    prior = distributions.Categorical(probs=flow.ones(3))
    compiled = flow.compile(lambda x: x + prior.entropy())
    assert bits([compiled(flow.zeros(())) for _ in range(3)]) == bits([prior.entropy()] * 3)


@pytest.mark.slow
def test_whether_distributions_validate(monkeypatch):
    compiled = whole(lambda x: distributions.Normal(x, x).mean + 1)
    with monkeypatch.context() as patch:
        patch.setattr(distributions.Distribution, "_validate_args", False)
        compiled(-flow.ones(1))
    with pytest.raises(ValueError, match="scale"):
        compiled(-flow.ones(1))


def test_the_librarys_settings(wrap):
    function = wrap(lambda x: x + flow.is_inference_mode_enabled())
    for block, expected in [(flow.no_grad, 0), (flow.inference_mode, 1)] * 2:
        with block():
            assert function(flow.zeros(1)).item() == expected


def test_a_container_that_each_call_makes_anew(wrap):
    def function(x):
        state.items = []
        return x + 1

    state, function = types.SimpleNamespace(), wrap(function)
    for _ in range(2):
        state.items = None
        function(flow.zeros(1))
        assert state.items == []
        state.items.append(1)


def test_an_argument_that_is_kept_is_the_callers_own():
    def function(x, options):
        state.latest = options
        return x + 1

    state, compiled = types.SimpleNamespace(latest=None), flow.compile(function)
    compiled(flow.zeros(1), options := ["fast"])
    assert state.latest is options


@pytest.mark.slow
def test_a_generator_that_each_call_makes_anew():
    compiled = flow.compile(lambda: flow.rand(2, generator=flow.Generator()))
    with pytest.warns(UserWarning, match="generator cannot be seeded or made"):
        assert bits([compiled()]) == bits([compiled()])


def test_weights_that_have_been_replaced_are_freed():
    compiled = whole(model := mlp())
    compiled(rows())
    old, model[0].weight = weakref.ref(model[0].weight), nn.Parameter(flow.ones(8, 8))
    results = [is_compiled(compiled(rows())) for _ in range(12)]
    assert results[-1] and old() is None


def test_an_attribute_that_a_parameter_gains():
    compiled = whole(model := Calling(lambda self, x: self.first(x) * getattr(self.first[0].weight, "gain", 1)))
    before, model.first[0].weight.gain = compiled(rows()), 2
    assert bits([compiled(rows())]) == bits([before * 2])


def test_a_result_that_a_first_call_leaves_on_a_parameter():
    def forward(self, x):
        if not hasattr(weight := self.first[0].weight, "original"):
            weight.original = weight.data.clone()
        return self.first(x)

    compiled = flow.compile(model := Calling(forward))
    assert [is_compiled(compiled(rows())) for _ in range(2)] == [False, True]
    assert bits([model.first[0].weight.original]) == bits([model.first[0].weight])
