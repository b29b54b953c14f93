"""Normalisation, activations, 1-d and transposed layers, resizing, losses, recurrent networks and containers."""

import itertools

import numpy as np
import pytest

import minitensor as flow
from tests.peers.test_layers import IMAGES, assert_matches, layer
from tests.peers.test_layers import test_a_layer_matches_with_pytorchs_weights as check_layer
from tests.support import assert_close

torch = pytest.importorskip("torch")

LINES, VOLUMES = IMAGES[:3], (*IMAGES, 5)
PLAIN = "SiLU Mish ELU CELU SELU ReLU6 LeakyReLU Hardtanh Hardswish"
ACTIVATIONS = f"{PLAIN} Hardsigmoid GELU Softplus Softsign LogSigmoid Hardshrink Softshrink Tanhshrink".split()

LAYERS = [
    layer("LayerNorm", 6),
    layer("LayerNorm", (7, 6), 0.1, bias=False),
    layer("LayerNorm", 6, elementwise_affine=False, shape=(6,)),
    layer("RMSNorm", 6),
    layer("RMSNorm", (7, 6), 0.1, False),
    layer("GroupNorm", 2, 4),
    layer("GroupNorm", 1, 4, bias=False, shape=(3, 4)),
    layer("GroupNorm", 4, 4, 0.1, False),
    layer("BatchNorm1d", 4, shape=LINES),
    layer("BatchNorm1d", 4, momentum=None, shape=(5, 4)),
    layer("InstanceNorm1d", 4, shape=LINES),
    layer("InstanceNorm1d", 4, 0.1, 0.3, True, True, shape=LINES[1:]),
    layer("InstanceNorm2d", 4, affine=True, track_running_stats=True),
    layer("InstanceNorm2d", 4, momentum=None, affine=True, track_running_stats=True, bias=False),
    *(layer(name) for name in ACTIVATIONS if name != "Hardsigmoid"),  # PyTorch's slope has only float32's digits
    layer("GELU", "tanh"),
    layer("CELU", 0.5),
    layer("ELU", 2.0),
    layer("Softplus", 3.0, 2.0),
    layer("Softplus", -2.0),
    layer("Hardtanh", -0.5, 0.25),
    layer("Threshold", 0.5, -2),
    layer("PReLU"),
    layer("PReLU", 4),
    layer("PReLU", shape=()),
    layer("GLU", 1),
    layer("Softmax2d"),
    layer("RReLU", 0.25, 0.25),
    layer("Softmin", 1),
    layer("Dropout1d", 0.0, shape=LINES),
    layer("Dropout2d", 0.0),
    layer("Conv1d", 4, 6, 3, 2, 1, 2, 2, shape=LINES),
    layer("Conv1d", 4, 5, 2, padding="same", bias=False, shape=LINES[1:]),
    layer("Conv1d", 4, 5, 3, padding=2, padding_mode="reflect", shape=LINES),
    layer("ConvTranspose1d", 4, 6, 3, 2, 1, 1, 2, shape=LINES),
    layer("ConvTranspose1d", 4, 2, 2, 3, 4, bias=False, shape=LINES[1:]),
    layer("ConvTranspose2d", 4, 5, 4, 2, 1),
    layer("ConvTranspose2d", 4, 6, (3, 2), (1, 2), (1, 0), (1, 2), 2, True, (2, 3), shape=IMAGES[1:]),
    layer("MaxPool1d", 2, shape=LINES),
    layer("MaxPool1d", 2, 3, 1, 2, True, True, shape=LINES[1:]),
    layer("AvgPool1d", 3, shape=LINES),
    layer("AvgPool1d", 3, 2, 1, True, False, shape=LINES),
    layer("AdaptiveAvgPool1d", 3, shape=LINES),
    layer("AdaptiveMaxPool1d", 3, True, shape=LINES),
    layer("Upsample", scale_factor=2),
    layer("Upsample", (9, 4), None, "bilinear", True),
    layer("Upsample", None, 1.7, "bicubic", False, True),
    layer("Upsample", (3, 4, 5), None, "area", shape=(2, 3, 5, 7, 3)),
    layer("Conv3d", 4, 6, (3, 2, 1), 2, 1, padding_mode="replicate", shape=VOLUMES),
    layer("ConvTranspose3d", 4, 6, 3, 2, 1, 1, 2, shape=VOLUMES[1:]),
    layer("BatchNorm3d", 4, shape=VOLUMES),
    layer("SyncBatchNorm", 4, momentum=None, shape=VOLUMES),
    layer("InstanceNorm3d", 4, affine=True, track_running_stats=True, shape=VOLUMES),
    layer("MaxPool3d", 2, shape=VOLUMES),
    layer("AvgPool3d", 3, 2, 1, shape=VOLUMES),
    layer("AdaptiveMaxPool3d", 2, True, shape=VOLUMES),
    layer("AdaptiveAvgPool3d", (1, None, 2), shape=VOLUMES),
    layer("LPPool2d", 2, 3, 2),
    layer("LocalResponseNorm", 2, 0.5),
    layer("Unfold", (2, 3), 2, 1),
    layer("Fold", (3, 4), 2, shape=(3, 8, 6)),
    layer("UpsamplingNearest2d", scale_factor=2),
    layer("UpsamplingBilinear2d", (9, 4)),
    layer("ChannelShuffle", 2),
    layer("PixelShuffle", 2),
    layer("PixelUnshuffle", 2, shape=(3, 4, 6)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("make", "shape"), LAYERS)
def test_a_layer(make, shape):
    check_layer(make, shape)


def leaves_of(value):
    return [x for part in value for x in leaves_of(part)] if isinstance(value, tuple | list) else [value]


def outcome(library, function, arrays, constants=()):
    """The results, and the gradient of a fixed mix of them for each array."""
    inputs = [library.tensor(array, requires_grad=True) for array in arrays]
    results = leaves_of(function(*inputs, *map(library.tensor, constants)))
    rng = np.random.default_rng(1)
    sum((y * library.tensor(rng.standard_normal(tuple(y.shape)))).sum() for y in results).backward()
    return results + [x.grad for x in inputs]


def compare(make, arrays, constants=(), check=assert_matches):
    for ours, theirs in zip(*(outcome(f, make(f), arrays, constants) for f in (flow, torch)), strict=True):
        check(ours, theirs)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("name", "options"), [*((n, {}) for n in ACTIVATIONS), *((n, {"inplace": True}) for n in PLAIN.split())]
)
def test_an_activation_at_its_corners_and_far_out(name, options):
    points = np.array([0, 0.5, 1, 3, 6, 20, 21, 1e3, 1e30], "float32")

    def make(library):
        return lambda x: getattr(library.nn, name)(**options)(x.clone())

    compare(make, [np.concatenate([points, -points])], check=lambda x, y: assert_close(x, y.detach().numpy()))


RESIZES = [
    *((mode, None, False) for mode in ("nearest", "nearest-exact", "area")),
    *itertools.product(("linear", "bilinear", "bicubic", "trilinear"), (False, True), [False]),
    *itertools.product(("bilinear", "bicubic"), (False, True), [True]),
]


@pytest.mark.parametrize(("mode", "align_corners", "antialias"), RESIZES)
@pytest.mark.parametrize(
    "target",
    [{"size": 1}, {"size": 3}, {"size": 7}, {"size": 16}, {"scale_factor": 0.6}, {"scale_factor": 1.7}],
    ids=str,
)
def test_interpolate(mode, align_corners, antialias, target):
    shape = {"linear": (2, 3, 7), "trilinear": (1, 2, 7, 4, 5)}.get(mode, (2, 3, 7, 10))
    options = {"mode": mode, "align_corners": align_corners, "antialias": antialias, **target}
    compare(lambda f: lambda x: f.nn.functional.interpolate(x, **options), normal(shape))


SIGNS, WEIGHT = np.array([1.0, -1, -1, 1, -1]), np.array([0.5, 1, 2])
SHARES = np.random.default_rng(2).random((2, 5, 3))
ROWS = normal((5, 3), (5, 3), (5, 3))
LOSSES = [
    ("L1Loss", {}, ROWS[:2], []),
    *(("SmoothL1Loss", {"beta": beta}, ROWS[:2], []) for beta in (0.0, 0.7)),
    ("HuberLoss", {"delta": 0.7}, ROWS[:2], []),
    ("BCELoss", {"weight": WEIGHT}, SHARES, []),
    ("BCELoss", {}, [np.array([0.0, 1, 0, 1])], [np.array([0.0, 1, 1, 0])]),
    ("BCEWithLogitsLoss", {}, [ROWS[0] * 100, SHARES[0]], []),
    ("BCEWithLogitsLoss", {"weight": WEIGHT, "pos_weight": WEIGHT + 1}, [ROWS[0], SHARES[0]], []),
    ("KLDivLoss", {}, [ROWS[0], SHARES[0]], []),
    ("KLDivLoss", {}, ROWS[:1], [SHARES[0].round()]),
    ("KLDivLoss", {"log_target": True}, ROWS[:2], []),
    ("PoissonNLLLoss", {}, [ROWS[0], SHARES[0]], []),
    ("PoissonNLLLoss", {"log_input": False, "full": True, "eps": 0.1}, SHARES * 4, []),
    ("SoftMarginLoss", {}, normal(5), [SIGNS]),
    ("MarginRankingLoss", {"margin": 0.3}, normal(5, 5), [SIGNS]),
    ("HingeEmbeddingLoss", {"margin": 0.3}, normal(5), [SIGNS]),
    ("CosineEmbeddingLoss", {"margin": -0.2}, ROWS[:2], [SIGNS]),
    ("CosineEmbeddingLoss", {}, normal(3, 3), [np.array(1)]),
    ("TripletMarginLoss", {}, ROWS, []),
    ("TripletMarginLoss", {"margin": 0.5, "p": 3, "eps": 0.1, "swap": True}, ROWS, []),
    ("TripletMarginWithDistanceLoss", {"distance_function": lambda x, y: (x - y).abs().sum(1), "swap": True}, ROWS, []),
    ("MultiMarginLoss", {"p": 2, "margin": 0.5, "weight": WEIGHT}, ROWS[:1], [np.array([0, 2, 1, 1, 0])]),
    ("MultiLabelMarginLoss", {}, ROWS[:1], [np.array([[0, -1, 2], [-1, 0, 1], [2, 0, -1], [0, 1, 2], [1, 1, -1]])]),
    ("MultiLabelSoftMarginLoss", {"weight": WEIGHT}, ROWS[:1], [SHARES[0].round()]),
    ("GaussianNLLLoss", {"full": True, "eps": 0.3}, [*ROWS[:2], SHARES[0]], []),
]


@pytest.mark.filterwarnings("ignore:.*batchmean")
@pytest.mark.parametrize(("name", "options", "arrays", "constants"), LOSSES)
def test_a_loss(name, options, arrays, constants):
    for reduction in ("mean", "sum", "none", *["batchmean"] * (name == "KLDivLoss")):

        def make(library, reduction=reduction):
            given = {key: library.tensor(value) if "weight" in key else value for key, value in options.items()}
            return getattr(library.nn, name)(**given, reduction=reduction)

        assert list(make(flow).state_dict()) == list(make(torch).state_dict())
        compare(make, arrays, constants, lambda x, y: assert_close(x, y.detach().numpy(), 1e-8, 1e-10))


@pytest.mark.parametrize("name", ["l1_loss", "mse_loss", "huber_loss"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_weight_for_each_element(name, reduction):
    compare(
        lambda f: lambda x, y, w: getattr(f.nn.functional, name)(x, y, weight=w, reduction=reduction),
        ROWS[:2],
        SHARES[:1],
    )


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, np.inf, -np.inf])
def test_lengths(p):
    x, y = ROWS[0] * np.arange(5)[:, None], ROWS[1]  # the first row is zero
    compare(lambda f: lambda x: f.nn.functional.normalize(x, p, eps=0.1), [x])
    compare(lambda f: lambda x, y: f.nn.PairwiseDistance(p, 0.1, True)(x, y) + x + y, [x, y])


def test_cosine_similarity_broadcasts_and_allows_zero():
    compare(lambda f: f.nn.CosineSimilarity(-1), [ROWS[0] * np.arange(5)[:, None], ROWS[1][:2, None]])


def twins(name, *arguments, **options):
    torch.manual_seed(0)
    ours, theirs = (getattr(f.nn, name)(*arguments, **options, dtype=f.float64) for f in (flow, torch))
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: flow.from_numpy(value.numpy()) for key, value in theirs.state_dict().items()})
    return {flow: ours, torch: theirs}


def test_a_transposed_convolution_takes_an_output_size():
    layers = twins("ConvTranspose2d", 4, 2, 3, 3, 1)
    compare(lambda f: lambda x: layers[f](x, output_size=(20, 18)), normal(IMAGES))


def compare_recurrent(layers, shape, state_shapes):
    def make(library):
        return lambda x, *state: layers[library](x, state if len(state) > 1 else next(iter(state), None))

    compare(make, normal(shape))
    compare(make, normal(shape, *state_shapes))
    for name, parameter in layers[torch].named_parameters():
        assert_matches(layers[flow].get_parameter(name).grad, parameter.grad)


STACKED = {"num_layers": 2, "bidirectional": True, "batch_first": True}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("batch", [(2,), ()])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *itertools.product(("LSTM", "GRU", "RNN"), ({}, STACKED, {"num_layers": 3, "bias": False, "dropout": 1.0})),
        ("LSTM", STACKED | {"proj_size": 2}),
        ("RNN", {"nonlinearity": "relu"}),
    ],
    ids=str,
)
def test_a_recurrent_network(name, options, batch):
    leading = options.get("num_layers", 1) * (1 + options.get("bidirectional", 0)), *batch
    states = [(*leading, options.get("proj_size", 4)), (*leading, 4)][: 1 + (name == "LSTM")]
    compare_recurrent(
        twins(name, 3, 4, **options), (*batch, 7, 3) if "batch_first" in options else (7, *batch, 3), states
    )


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_network_over_several_runs_of_steps(name):
    compare_recurrent(twins(name, 3, 4, **STACKED), (2, 37, 3), [(4, 2, 4)] * (1 + (name == "LSTM")))


@pytest.mark.parametrize("batch", [(2,), ()])
@pytest.mark.parametrize(
    ("name", "options"),
    [*itertools.product(("LSTMCell", "GRUCell", "RNNCell"), ((), (False,))), ("RNNCell", (True, "relu"))],
)
def test_a_cell(name, options, batch):
    compare_recurrent(twins(name, 3, 4, *options), (*batch, 3), [(*batch, 4)] * (1 + (name == "LSTMCell")))


def test_containers_have_the_same_keys():
    def keys(f):
        entries = {"b": f.ones(1), "a": f.nn.Parameter(f.ones(2)), "note": 3}
        members = {"z": f.nn.ParameterDict(entries), "y": f.nn.ParameterList(entries.values()), "x": f.nn.Linear(1, 1)}
        return list(f.nn.ModuleDict(members).state_dict())

    assert keys(flow) == keys(torch)
