"""Packed sequences, lazy layers, layers that draw, and the smaller tools of `nn`."""

import pytest

import minitensor as flow
import minitensor.nn.functional as F
from minitensor import nn
from minitensor.nn.utils import rnn
from tests.support import assert_close, assert_same


def test_a_packed_batch_gives_what_each_sequence_does_alone():
    model, sequences = nn.GRU(2, 3, bidirectional=True), [flow.randn(length, 2) for length in (2, 4, 1)]
    packed, last = model(rnn.pack_sequence(sequences, enforce_sorted=False))
    for place, (x, output) in enumerate(zip(sequences, rnn.unpack_sequence(packed), strict=True)):
        assert_close(output, model(x)[0])
        assert_close(last[:, place], model(x)[1])


@pytest.mark.parametrize(
    ("lengths", "pattern"), [([1, 2], "enforce_sorted"), ([4, 1], "1 to 3"), ([2, 0], "1 to 3"), ([1], "each sequence")]
)
def test_bad_lengths_are_refused(lengths, pattern):
    with pytest.raises(RuntimeError, match=pattern):
        rnn.pack_padded_sequence(flow.ones(3, 2), lengths)


def test_a_lazy_layer_keeps_the_parameters_that_an_optimizer_has():
    layer = nn.LazyLinear(2).double()
    weight = layer.weight
    with pytest.raises(RuntimeError, match="no shape yet"):
        weight.numel()
    with pytest.raises(RuntimeError, match=r"Missing.*bias"):
        layer.load_state_dict({"weight": flow.ones(2, 7)})
    layer(flow.ones(4, 3).double()).sum().backward()
    assert type(layer) is nn.Linear and layer.in_features == 3 and layer.weight is weight
    assert type(weight) is nn.Parameter and 0 < weight.abs().max() < 3**-0.5
    assert_same(weight.grad, flow.full((2, 3), 4.0))


@pytest.mark.parametrize("shape", [(3, 5), (6, 2, 2)])
def test_orthogonal_(shape):
    matrix = nn.init.orthogonal_(flow.empty(shape), gain=2).flatten(1)
    assert_close(matrix @ matrix.T if shape[0] == 3 else matrix.T @ matrix, 4 * flow.eye(min(matrix.shape)), atol=1e-5)


def test_sparse_():
    zeros = nn.init.sparse_(flow.empty(10, 20), 0.25) == 0
    assert zeros.sum(0).tolist() == [3] * 20 and zeros.any(1).sum() > 3


def test_parameters_pass_through_a_vector():
    source, target = nn.Linear(3, 2), nn.utils.skip_init(nn.Linear, 3, 2)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(source.parameters()), target.parameters())
    assert_same(target(flow.eye(3)), source(flow.eye(3)))


@pytest.mark.parametrize("layer", [nn.AlphaDropout, nn.FeatureAlphaDropout])
def test_alpha_dropout_keeps_the_mean_and_the_variance(layer):
    y = layer(0.3)(flow.randn(200, 200, 2))
    is_dropped = y == y.flatten().mode().values
    assert_close([y.mean().item(), y.var().item(), is_dropped.float().mean().item()], [0, 1, 0.3], 0, 0.03)
    assert is_dropped[..., 0].equal(is_dropped[..., 1]) == (layer is nn.FeatureAlphaDropout)


def test_rrelu_draws_a_slope_for_each_negative_element():
    negative, positive = F.rrelu(flow.tensor([[-1.0], [1.0]]).expand(2, 1000), 0.1, 0.3, training=True)
    assert -0.3 <= negative.min() < -0.29 and -0.11 < negative.max() <= -0.1 and (positive == 1).all()


def test_gumbel_softmax_draws_classes_by_their_probabilities():
    logits = flow.tensor([0.1, 0.2, 0.7]).log().requires_grad_()
    draws = F.gumbel_softmax(logits.expand(20000, 3), tau=0.5, hard=True)
    assert draws.unique().tolist() == [0, 1]
    assert_close(draws.mean(0), [0.1, 0.2, 0.7], 0, 0.015)
    draws[:, 0].sum().backward()
    assert logits.grad.sign().tolist() == [1, -1, -1]


def test_sdpa_kernel_takes_only_backends():
    with pytest.raises(TypeError, match="'math'"), nn.attention.sdpa_kernel([nn.attention.SDPBackend.MATH, "math"]):
        pass
