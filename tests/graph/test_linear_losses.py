"""A linear layer and the cross-entropy after it become one op."""

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn import functional as F
from minitensor.ops.nn import linear_cross_entropy
from minitensor.utils.checkpoint import checkpoint
from tests.graph.support import Training, eager, program_of, sgd, steps_of
from tests.support import assert_close, to_array

CLASSES = 50
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(linear_cross_entropy, "_LEAST_ROWS", 4)
    monkeypatch.setattr(linear_cross_entropy, "_LEAST_LOGITS", 1)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), **options)


def run(function, half=None, device="cpu"):
    """The Graph of a loss and its gradients, which must be eager mode's."""

    def with_gradients(x, weight, bias, labels):
        with flow.autocast(device, half or flow.bfloat16, bool(half)):
            loss = function(x, weight, bias, labels)
        leaves = [leaf for leaf in (x, weight, bias) if leaf.requires_grad and loss.requires_grad]
        grads = flow.autograd.grad(loss.sum(), leaves, allow_unused=True) if leaves else ()
        return [loss, *(grad for grad in grads if grad is not None)]

    inputs = [(flow.randn(shape) / 2).to(device).requires_grad_() for shape in ((3, 7, 8), (CLASSES, 8), (CLASSES,))]
    labels = flow.randint(CLASSES, (3, 7)).to(device)
    labels[1, 2] = -100
    graph = nn.Graph.trace(with_gradients)
    for actual, expected in zip(graph(*inputs, labels), with_gradients(*inputs, labels), strict=True):
        tolerance = (2**-6 if half else 1e-5) * expected.abs().max().item()
        assert_close(actual.cpu(), to_array(expected.cpu()), 0, tolerance)
    return graph


def calls(graph):
    """Of the fused op, given that no tensor is as large as the logits."""
    assert all(spec.numel < 3 * 6 * CLASSES for node in program_of(graph).nodes for spec in node.specs)
    return steps_of(graph).count("linear_cross_entropy")


FORMS = {
    "flat": lambda x, w, b, y: flat(F.linear(x, w, b), y),
    "transposed": lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b).transpose(1, 2), y),
    "widened and shifted": lambda x, w, b, y: flat(F.linear(x, w, b).float()[:, :-1], y[:, 1:]),
    "shifted and transposed": lambda x, w, b, y: F.cross_entropy(F.linear(x, w)[:, 1:].mT, y[:, :-1], reduction="none"),
    "rows in another order": lambda x, w, b, y: flat(F.linear(x, w, b).transpose(0, 1), y.T),
    "shifted before": lambda x, w, b, y: flat(F.linear(x[:, :-1], w), y[:, 1:], reduction="sum"),
    "by matmul": lambda x, w, b, y: flat(x @ w.T, y),
    "frozen": lambda x, w, b, y: flat(F.linear(x, w.detach()), y),
    "options": lambda x, w, b, y: flat(F.linear(x, w), y, weight=b.detach().exp(), label_smoothing=0.1),
    "no gradient": lambda x, w, b, y: flat(F.linear(x, w, b), y).detach(),
    "already fused": lambda x, w, b, y: F.linear_cross_entropy(x.flatten(0, 1), w, y.flatten(), reduction="none"),
}


@pytest.mark.parametrize("half", [None, pytest.param(flow.bfloat16, marks=slow)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_one_op_gives_the_loss_and_its_gradients(form, half):
    assert calls(run(FORMS[form], half)) == 1


@pytest.mark.parametrize("bits", [pytest.param(8, marks=slow), 4])
def test_a_quantised_layer_takes_it_too(bits):
    layer = nn.utils.quantize_(nn.Linear(8, CLASSES), bits)
    assert calls(run(lambda x, w, b, y: flat(flow.func.functional_call(layer, {"bias": b}, x)[:, :-1], y[:, 1:]))) == 1


@slow
@pytest.mark.parametrize("half", [None, flow.float16], ids=str)
def test_on_cuda(half, cuda):
    assert calls(run(FORMS["widened and shifted"], half, "cuda")) == 1


def test_a_gradient_that_needs_the_loss_takes_a_second_call():
    assert calls(run(lambda *given: FORMS["flat"](*given).square())) == 2


def test_in_a_checkpoint():
    assert calls(run(lambda *given: checkpoint(FORMS["flat"], *given, use_reentrant=False))) <= 2


def test_two_losses_in_a_row():
    assert calls(run(lambda *given: FORMS["flat"](*given) + FORMS["shifted before"](*given))) == 2


def with_a_hook(logits):
    logits.register_hook(lambda grad: grad * 2)
    return logits


def overwriting_the_input(x, w, b, y):
    logits = F.linear(features := x.detach() + 1, w.detach(), b)
    features.zero_()
    return flat(logits, y) + features.sum()


@slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b, y: flat(logits := F.linear(x, w, b), y) + logits.detach().amax(),
        lambda x, w, b, y: flat(with_a_hook(F.linear(x, w, b)), y),
        lambda x, w, b, y: flat(F.linear(x, w, b).bfloat16(), y).float(),
        lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b)[..., :40].mT, y % 40),
        lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b).view(42, 25), y.flatten().repeat(2) % 25),
        lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b), y.new_ones(3, CLASSES)),
        lambda x, w, b, y: flat(F.linear(x[:1], w, b).expand(3, 7, CLASSES), y),
    ],
    ids=["read", "hooked", "rounded", "some classes", "other rows", "other classes", "repeated"],
)
def test_logits_with_another_use_stay(function):
    assert "linear_cross_entropy" not in steps_of(run(function))


def test_a_layer_whose_input_is_overwritten_is_not_run_late():
    run(overwriting_the_input)


@pytest.mark.parametrize("scales", [False, pytest.param(True, marks=slow)])
def test_training_and_a_bad_label(scales):
    def model():
        flow.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, CLASSES))

    ours, x, labels = model(), flow.randn(21, 8), flow.randint(CLASSES, (21,))
    graph, step = Training(ours, sgd(ours), scaler=flow.amp.GradScaler() if scales else None), eager(model())
    for _ in range(3):
        assert_close(graph(x, labels), to_array(step(x, labels)))
    assert calls(graph) == 1
    with pytest.raises(IndexError, match="target 50"):
        graph(x, flow.full_like(labels, CLASSES))
