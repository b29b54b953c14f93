"""Parametrizations and the hooks that rescale a weight, with copies, budgets and Graphs."""

import copy
import pickle

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn.utils import parametrizations, parametrize
from tests.graph.support import Training, eager
from tests.support import assert_close, assert_same, bits, calls_of


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x

    def right_inverse(self, x):
        return x / 2


def doubled():
    return parametrize.register_parametrization(nn.Linear(3, 2), "weight", Doubled())


def test_the_original_stays_the_optimizers_parameter():
    layer = nn.Linear(3, 2)
    weight, values = layer.weight, layer.weight.detach().clone()
    for _ in range(2):
        parametrize.register_parametrization(layer, "weight", Doubled())
    assert layer.parametrizations.weight.original is weight and type(layer).__name__ == "ParametrizedLinear"
    assert_same(layer.weight, 2 * values)  # only the first is inverted, as in PyTorch
    layer.weight = flow.ones(2, 3)
    assert_same(weight, flow.full((2, 3), 0.25))
    parametrize.remove_parametrizations(layer, "weight")
    assert layer.weight is weight and type(layer) is nn.Linear and not parametrize.is_parametrized(layer)
    assert_same(weight, flow.ones(2, 3))


def test_cached_computes_once():
    layer = doubled()
    with parametrize.cached():
        assert calls_of(lambda: (layer.weight, layer.weight)) == ["mul"]
    assert calls_of(lambda: (layer.weight, layer.weight)) == ["mul", "mul"]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent(copied):
    layer = doubled()
    twin = parametrize.remove_parametrizations(copied(layer), "weight", leave_parametrized=False)
    assert_same(2 * twin.weight, layer.weight)


def test_a_refused_parametrization_changes_nothing():
    layer = nn.Linear(3, 2)
    with pytest.raises(ValueError, match=r"\[2, 3\].*\[6\].*unsafe"):
        parametrize.register_parametrization(layer, "weight", nn.Flatten(0))
    with pytest.raises(ValueError, match="no parameter or buffer 'scale'"):
        parametrize.register_parametrization(layer, "scale", Doubled())
    assert type(layer) is nn.Linear and list(layer.state_dict()) == ["weight", "bias"]
    with pytest.raises(RuntimeError, match="Tanh: it has no right_inverse"):
        parametrize.register_parametrization(layer, "weight", nn.Tanh()).weight = flow.ones(2, 3)


NORMS = [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm, nn.utils.spectral_norm]
every_norm = pytest.mark.parametrize("norm", NORMS, ids=["weight", "spectral", "weight hook", "spectral hook"])


def trained(norm, make_step, device="cpu"):
    flow.manual_seed(0)
    step = make_step(model := norm(nn.Linear(8, 4, device=device)))
    losses = [step(flow.randn(5, 8, device=device), flow.arange(5, device=device) % 4) for _ in range(3)]
    return [x.detach().to("cpu") for x in (*losses, *model.state_dict().values())]


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORMS[:2])
def test_a_graph_trains_as_eager_mode_does(norm):
    for x, y in zip(trained(norm, Training), trained(norm, eager), strict=True):
        assert_close(x, y)


def test_a_graph_refuses_a_hook_that_stores_its_weight():
    with pytest.raises(RuntimeError, match=r"set Linear\.weight to a tensor that it computed"):
        trained(nn.utils.weight_norm, Training)


@pytest.mark.slow
@every_norm
def test_the_least_budget_changes_no_bit(norm, no_budget):
    flow.remat.reset_stats()
    trained(norm, eager, "cpu+remat")
    flow.remat.set_budget(flow.remat.stats("cpu").floor)
    assert bits(trained(norm, eager, "cpu+remat")) == bits(trained(norm, eager))


@every_norm
def test_a_norm_is_built_on_meta(norm):
    with flow.device("meta"):
        assert norm(nn.Linear(8, 4))(flow.empty(5, 8)).shape == (5, 4)
