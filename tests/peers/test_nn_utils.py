"""Parametrizations, weight and spectral norm, packed sequences, folding, initialisers and the rarer layers."""

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


def draw(library, *shape, seed=0):
    return library.tensor(np.random.default_rng(seed).normal(size=shape))


def assert_agree(ours, theirs):
    assert len(ours) == len(theirs)
    for x, y in zip(ours, theirs, strict=True):
        assert_close(x, y.detach().numpy(), rtol=1e-9, atol=1e-11)


def state_of(module):
    return {name: flow.tensor(x.numpy()) for name, x in module.state_dict().items()}


def twins(make):
    """A layer of each library, with the same keys and PyTorch's values."""
    ours, theirs = make(flow.nn).double(), make(torch.nn).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(state_of(theirs))
    return ours, theirs


def trained(library, model, shape):
    """Two passes before one backward, a step, and a pass in `eval()`."""
    optimizer = library.optim.SGD(model.parameters(), lr=0.1)
    outputs = [model(draw(library, *shape, seed=seed)) for seed in range(2)]
    (outputs[0].sin() * outputs[1]).sum().backward()
    optimizer.step()
    return [*outputs, model.eval()(draw(library, *shape)), *model.state_dict().values()]


LAYERS = {
    "linear": (lambda nn: nn.Linear(4, 3), (2, 4)),
    "conv": (lambda nn: nn.Conv1d(4, 6, 3), (2, 4, 5)),
    "transposed": (lambda nn: nn.ConvTranspose1d(4, 6, 3), (2, 4, 5)),
}
NORMS = [
    ("weight_norm", {}),
    ("weight_norm", {"dim": None}),
    ("weight_norm", {"dim": 1}),
    ("weight_norm", {"name": "bias"}),
    ("spectral_norm", {}),
    ("spectral_norm", {"n_power_iterations": 3, "dim": 1}),
    ("spectral_norm", {"name": "bias", "dim": 0}),
]


@pytest.mark.parametrize("as_hook", [False, True])
@pytest.mark.parametrize(("norm", "options"), NORMS, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_norm_trains_and_comes_off_as_in_pytorch(layer, norm, options, as_hook):
    (make, shape), name = LAYERS[layer], options.get("name", "weight")
    pair = twins(lambda nn: getattr(nn.utils if as_hook else nn.utils.parametrizations, norm)(make(nn), **options))

    def run(library, model):
        results, utils = trained(library, model, shape), library.nn.utils
        results = [x.clone() for x in results]
        (getattr(utils, f"remove_{norm}") if as_hook else utils.parametrize.remove_parametrizations)(model, name)
        assert type(model) is type(make(library.nn)) and isinstance(getattr(model, name), library.nn.Parameter)
        return [*results, *model.state_dict().values()]

    assert_agree(*map(run, (flow, torch), pair))


def test_weight_norm_loads_the_keys_of_the_hook():
    theirs = torch.nn.Sequential(torch.nn.utils.weight_norm(torch.nn.Conv1d(4, 6, 3), dim=2)).double()
    ours = flow.nn.Sequential(flow.nn.utils.parametrizations.weight_norm(flow.nn.Conv1d(4, 6, 3), dim=2)).double()
    ours.load_state_dict(state_of(theirs))
    assert_agree([ours(draw(flow, 2, 4, 5))], [theirs(draw(torch, 2, 4, 5))])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 4, 1, 5]])
def test_packing_and_padding(lengths, batch_first):
    def run(library):
        rnn, x = library.nn.utils.rnn, draw(library, *((4, 6) if batch_first else (6, 4)), 2).requires_grad_()
        packed = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=lengths[0] == 5)
        padded, counts = rnn.pad_packed_sequence(packed, batch_first, -1.0, 7)
        sequences = rnn.unpack_sequence(packed)
        again = [rnn.pad_sequence(sequences, batch_first, 2.0, side) for side in ("left", "right")]
        (padded.sin().sum() + again[0].square().sum()).backward()
        fields = [field for field in (*packed, *rnn.pack_sequence(sequences, False)) if field is not None]
        return [*fields, padded, counts, *sequences, *again, x.grad]

    assert_agree(run(flow), run(torch))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("lengths", [[3, 1, 6, 4], [40, 2, 19, 40]])
@pytest.mark.parametrize(("kind", "options"), [("LSTM", {"proj_size": 2}), ("GRU", {}), ("RNN", {"bias": False})])
def test_a_recurrent_network_takes_packed_sequences(kind, options, lengths):
    def run(library, model):
        x = draw(library, max(lengths), 4, 3).requires_grad_()
        first = [draw(library, 4, 4, size, seed=size).requires_grad_() for size in (2, 5)[kind != "LSTM" :]]
        packed = library.nn.utils.rnn.pack_padded_sequence(x, library.tensor(lengths), enforce_sorted=False)
        output, last = model(packed, tuple(first) if kind == "LSTM" else first[0])
        results = [library.nn.utils.rnn.pad_packed_sequence(output)[0], *(last if kind == "LSTM" else [last])]
        sum((y * draw(library, *y.shape)).sum() for y in results).backward()
        return [*results, *(x.grad for x in (x, *first)), *(x.grad for row in model.all_weights for x in row)]

    pair = twins(lambda nn: getattr(nn, kind)(3, 5, 2, bidirectional=True, **options))
    assert_agree(*map(run, (flow, torch), pair))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d"])
def test_folding_a_batch_norm(kind, bias):
    def run(library, model):
        model(draw(library, 2, 4, 5, 5))
        fused = library.nn.utils.fuse_conv_bn_eval(*model.eval(), transpose=kind != "Conv2d")
        return [fused.weight, fused.bias]

    pair = twins(lambda nn: nn.Sequential(getattr(nn, kind)(4, 6, 3, bias=bias), nn.BatchNorm2d(6)))
    assert_agree(*map(run, (flow, torch), pair))


@pytest.mark.parametrize(("shape", "groups"), [((4, 3, 3), 1), ((6, 2, 3, 4), 2), ((4, 5, 2, 3, 3), 2)])
def test_dirac_and_fans(shape, groups):
    ours, theirs = (library.nn.init.dirac_(library.ones(shape), groups) for library in (flow, torch))
    assert_agree([ours], [theirs])
    assert flow.nn.init._calculate_fan_in_and_fan_out(ours) == torch.nn.init._calculate_fan_in_and_fan_out(theirs)


@pytest.mark.parametrize("static", [False, True])
def test_multi_head_attention_forward_with_separate_weights(static):
    def run(library):
        query, key, value = (draw(library, *shape, seed=1) for shape in ((3, 2, 8), (5, 2, 4), (5, 2, 6)))
        options = {f"{n}_proj_weight": draw(library, 8, size) for n, size in zip("qkv", (8, 4, 6), strict=True)}
        options |= {f"static_{n}": draw(library, 4, 5, 4, seed=ord(n)) for n in "kv" * static}
        projections = library.empty(0), draw(library, 24), None, None, True, 0.0, draw(library, 8, 8), None
        return library.nn.functional.multi_head_attention_forward(
            query,
            key,
            value,
            8,
            2,
            *projections,
            attn_mask=draw(library, 4, 3, 5),
            use_separate_proj_weight=True,
            **options,
        )

    assert_agree(run(flow), run(torch))


@pytest.mark.parametrize("trivialized", [True, False])
@pytest.mark.parametrize("orthogonal_map", [None, "matrix_exp", "cayley", "householder"])
@pytest.mark.parametrize("outputs", [2, 4, 6])
def test_orthogonal(outputs, orthogonal_map, trivialized):
    def make(nn):
        linear = nn.Linear(4, outputs).double()
        return nn.utils.parametrizations.orthogonal(linear, "weight", orthogonal_map, use_trivialization=trivialized)

    ours, theirs = twins(make)
    assert_agree(trained(flow, ours, (2, 4)), trained(torch, theirs, (2, 4)))
    if trivialized or orthogonal_map == "householder":
        ours.weight = wanted = flow.nn.init.orthogonal_(flow.empty(outputs, 4).double())
        assert_close(ours.weight, wanted, atol=1e-12)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2, "include_last_offset": True, "max_norm": 1.5}], ids=str)
def test_embedding_bag(mode, options):
    def run(library, model):
        bags = model(library.tensor([1, 2, 4, 5, 4, 3, 2, 1]), library.tensor([0, 3, 3, 7, 8]))
        (bags * draw(library, *bags.shape)).sum().backward()
        return [bags, model(library.tensor([[2, 2], [0, 5]])), model.weight, model.weight.grad]

    pair = twins(lambda nn: nn.EmbeddingBag(6, 3, mode=mode, **options))
    assert repr(twins(lambda nn: nn.EmbeddingBag(6, 3, mode=mode))[0]) == repr(torch.nn.EmbeddingBag(6, 3, mode=mode))
    assert_agree(*map(run, (flow, torch), pair))


def test_adaptive_softmax():
    def run(library, model):
        x = 3 * draw(library, 6, 8)
        output, loss = model(x, library.tensor([0, 9, 3, 1, 11, 8]))
        loss.backward()
        return [output, loss, model.log_prob(x), model.predict(x), *(x.grad for x in model.parameters())]

    assert_agree(*map(run, (flow, torch), twins(lambda nn: nn.AdaptiveLogSoftmaxWithLoss(8, 12, [2, 5], 2.0, True))))


def test_lazy_layers_load_pytorchs_state():
    def make(nn):
        first = nn.LazyConv1d(4, 3, groups=2), nn.LazyBatchNorm1d(), nn.LazyConvTranspose1d(3, 2), nn.LazyLinear(2)
        return nn.Sequential(*first).double()

    ours, theirs = make(flow.nn), make(torch.nn)
    theirs(draw(torch, 2, 6, 5))
    ours.load_state_dict(state_of(theirs))
    assert_agree(trained(flow, ours, (2, 6, 5)), trained(torch, theirs, (2, 6, 5)))
    assert [type(x).__name__ for x in ours] == [type(x).__name__ for x in theirs]


@pytest.mark.parametrize("average", ["swa", "ema"])
@pytest.mark.parametrize(("epochs", "curve"), [(0, "cos"), (3, "cos"), (3, "linear")])
def test_weight_averaging(average, epochs, curve):
    def run(library, model):
        swa, optimizer = library.optim.swa_utils, library.optim.SGD(model.parameters(), 0.1)
        options = {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.7), "use_buffers": True} if average == "ema" else {}
        averaged, schedule = swa.AveragedModel(model, **options), swa.SWALR(optimizer, 0.02, epochs, curve)
        for batch in (batches := [draw(library, 5, 4, seed=seed) for seed in range(5)]):
            model(batch).sin().sum().backward()
            optimizer.step(), schedule.step(), averaged.update_parameters(model)
        before = [x.clone() for x in averaged.state_dict().values()]
        swa.update_bn(batches, averaged)
        return [*before, *averaged.state_dict().values()]

    assert_agree(*map(run, (flow, torch), twins(lambda nn: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))))
