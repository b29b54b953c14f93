"""What the op table cannot say of recurrent layers: long and ragged batches, threads, autocast, and CUDA's launches."""

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.nn.utils import rnn
from tests.ops.checks import assert_same_bits
from tests.support import assert_close

slow = pytest.mark.slow


def outcome(model, x):
    y = model(x)[0]
    y = y.data if isinstance(y, rnn.PackedSequence) else y
    return [y.detach(), *flow.autograd.grad(y.float().square().sum(), list(model.parameters()))]


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: nn.RNN(9, 70), flow.float32),
        pytest.param(lambda: nn.GRU(9, 70, bidirectional=True), flow.bfloat16, marks=slow),
        pytest.param(lambda: nn.LSTM(9, 300), flow.float32, marks=slow),
        pytest.param(lambda: nn.LSTM(9, 70, proj_size=21), flow.float32, marks=slow),
    ],
)
def test_threads_do_not_change_the_bits(make, dtype, threads):
    model, x, results = make().to(dtype), flow.randn(19, 29, 9).to(dtype), []
    for count in 1, 2, 5:
        threads(count)
        results.append([y.float() for y in outcome(model, x)])
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@slow
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_packed_sequences_are_as_each_alone(kind):
    model = getattr(nn, kind)(9, 70, bidirectional=True)
    sequences = [flow.randn(length, 9) for length in (75, 70, 33, 32, 32, 9, 8, 7, 3, 1)]
    together, alone = outcome(model, rnn.pack_sequence(sequences)), [outcome(model, x) for x in sequences]
    assert_close(together[0], rnn.pack_sequence([each[0] for each in alone]).data, atol=1e-5)
    for gradient, *terms in list(zip(together, *alone, strict=True))[1:]:
        assert_close(gradient, sum(terms), rtol=1e-3, atol=1e-3)


@slow
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_the_longer_runs_of_inference_give_the_same_values(kind):
    model, x = getattr(nn, kind)(9, 70, bidirectional=True), flow.randn(131, 40, 9)
    with flow.no_grad():
        found = model(x)[0]
    assert_close(found, model(x)[0].detach(), atol=1e-6)


@slow
@pytest.mark.parametrize(("kind", "dtype"), [("LSTM", flow.float32), ("GRU", flow.float32), ("RNN", flow.bfloat16)])
def test_under_autocast_a_carried_state_keeps_its_digits(kind, dtype):
    model, x = getattr(nn, kind)(10, 32, 2), flow.randn(7, 5, 10)
    with flow.autocast("cpu"):
        y = model(x)[0]
    assert y.dtype is dtype
    found = y.float(), *flow.autograd.grad(y.float().square().sum(), list(model.parameters()))
    for ours, exact in zip(found, outcome(model, x), strict=True):
        assert (ours - exact).norm() < 0.03 * exact.norm()


def test_results_may_be_overwritten_before_backward():
    y, h = nn.RNN(3, 4)(x := flow.randn(5, 2, 3, requires_grad=True))
    after = nn.RNNCell(4, 4)(y.mul_(2)[-1], h.mul_(2)[0])
    assert after.is_contiguous()
    after.mul_(2).sum().backward()
    assert x.grad.abs().sum() > 0


@slow
def test_a_step_on_cuda_is_two_launches_each_way(emulate):
    gpu = emulate().gpu(0)
    model, launches = nn.LSTM(8, 16), []
    for steps in 3, 7:
        x = flow.randn(steps, 4, 8)
        expected, inputs = outcome(model.cpu(), x), (model.cuda(), x.cuda())
        outcome(*inputs)
        flow.cuda.synchronize()
        before, found = gpu.launches, outcome(*inputs)
        flow.cuda.synchronize()
        launches.append(gpu.launches - before)
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5)
    assert launches[1] - launches[0] == 2 * 2 * (7 - 3)


@slow
def test_a_step_on_cuda_reads_little_more_than_its_weights_and_both_shares_of_its_gates(emulate):
    gpu, batch, hidden = emulate().gpu(0), 16, 32
    model, bytes_read = nn.LSTM(hidden, hidden).cuda(), []
    for steps in 3, 7:
        x = flow.randn(steps, batch, hidden).cuda()
        flow.cuda.synchronize()
        gpu.profile = []
        model(x)
        flow.cuda.synchronize()
        bytes_read.append(sum(launch.bytes_read for launch in gpu.profile))
    weights, gates = model.weight_hh_l0.nbytes, 4 * batch * hidden * x.itemsize
    assert 1 <= (bytes_read[1] - bytes_read[0]) / (7 - 3) / (weights + 2 * gates) <= 1.6
