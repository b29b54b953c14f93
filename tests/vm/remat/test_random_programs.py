"""Random programs of views, writes, draws, optimizers and forks, under random budgets, equal their plain runs."""

import gc
import io
import os
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import minitensor as flow
from minitensor.remat import reset_stats, set_budget, stats
from minitensor.utils.checkpoint import checkpoint
from tests.support import bits, budgeted

SIDE = 48  # so that a half of a square is still too large to be a root


def trained(a, b, make_optimizer, frozen):
    weights = [flow.nn.Parameter(a.detach().clone(), requires_grad=not frozen), flow.nn.Parameter(b.detach().clone())]
    optimizer = make_optimizer([x for x in weights if x.requires_grad])
    for _ in range(3):
        optimizer.zero_grad()
        ((weights[0] @ weights[1]).tanh() * weights[0]).sum().backward()
        flow.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    return weights[1].detach()


def saved_and_loaded(a):
    flow.save(a.detach(), file := io.BytesIO())
    return flow.load(io.BytesIO(file.getvalue()))


def forked(a, b):
    """The child reads both and writes one, while its parent goes on to write the other."""
    if a.is_cuda:
        return b
    expected = bits([a, b])
    if not (child := os.fork()):
        try:
            is_same = bits([a, b]) == expected
            b.detach().zero_()
            os._exit(not is_same)
        finally:
            os._exit(2)
    with flow.no_grad():
        a.detach().mul_(0.5)
    assert os.waitpid(child, 0)[1] == 0
    return b


def shared(a, b):
    """A write through NumPy, between two ops that read the tensor."""
    copy = a.detach().clone()
    before = copy + b
    if copy.device is flow.device("cpu"):
        copy.numpy()[0] = 1
    else:
        copy[0] = 1
    return before * copy


STEPS = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a.clone() * b.clone(),
    "tanh": lambda a, b: a.tanh().clone(),
    "matmul": lambda a, b: a.clone() @ b.clone() / SIDE,
    "small": lambda a, b: b - a.sum(0).mul_(1 / SIDE),
    "cast": lambda a, b: a.half().float(),
    "tagged": lambda a, b: flow.nn.functional.avg_pool2d(a.reshape(1, 4, 24, 24), 1).relu().view(SIDE, SIDE).clone(),
    "two outputs": lambda a, b: a.topk(SIDE).values,
    "joined": lambda a, b: flow.cat([a[: SIDE // 2] + 1, b[SIDE // 2 :]]),
    "random": lambda a, b: flow.randn_like(a),
    "dropout": lambda a, b: flow.nn.functional.dropout(a),
    "broadcast noise": lambda a, b: (flow.stack([a, b]) + flow.randn_like(a)).sum(0),
    "checkpoint": lambda a, b: checkpoint(lambda x: flow.nn.functional.dropout(x).tanh(), a.clone()).clone(),
    "copied in": lambda a, b: flow.rand(SIDE, SIDE).to(a.device),
    "no_grad": flow.no_grad(lambda a, b: a - b),
    "transposed": lambda a, b: a.t(),
    "detached": lambda a, b: a.detach(),
    "add_": lambda a, b: a.add_(b),
    "mul_": lambda a, b: a.mul_(0.5),
    "zero_": lambda a, b: a[1::2].zero_()[:0].sum() + b,
    "shift": lambda a, b: a[1:].add_(a[:-1]).sum(0) / SIDE + b,
    "dropout_": lambda a, b: flow.nn.functional.dropout(a, inplace=True),
    "update": flow.no_grad(lambda a, b: a.detach().sub_(b)),
    "offload": lambda a, b: a.offload().load(),
    "trained": lambda a, b: trained(a, b, flow.optim.AdamW, frozen=False),
    "adapted": lambda a, b: trained(a, b, partial(flow.optim.SGD, lr=0.1, momentum=0.9), frozen=True),
    "saved": lambda a, b: saved_and_loaded(a),
    "copy_": flow.no_grad(lambda a, b: a.detach().copy_(b)),
    "fork": lambda a, b: forked(a, b),
    "array": lambda a, b: shared(a, b),
    "data_ptr": lambda a, b: a if a.device.rematable or a.data_ptr() else b,
}
_choice = st.integers(0, 7)
programs = st.lists(
    st.tuples(st.sampled_from([*STEPS, "drop", "drop", "evict"]), _choice, _choice), min_size=10, max_size=40
)


def run(program, device, evicts=True):
    flow.manual_seed(0)
    leaf = flow.rand(SIDE, SIDE).to(device).requires_grad_()
    values = [leaf + 1, flow.rand(SIDE, SIDE, device=device), flow.rand(SIDE, SIDE).to(device)]
    for kind, first, second in program:
        place = -1 - first % len(values)
        if kind in STEPS:
            values.append(STEPS[kind](values[place], values[-1 - second % len(values)]))
        elif kind == "drop" and len(values) > 1:
            del values[place]
        elif kind == "evict" and evicts:
            flow.remat.evict(values[place])
    loss = sum((value.clone() ** 2).mean() for value in (leaf, *values))
    (slope,) = flow.autograd.grad(loss, leaf, create_graph=True)
    slope.sum().backward()
    return bits([*values, slope, leaf.grad])


def check(program, share, plain, device):
    expected = run(program, plain, evicts=False)
    with budgeted(None, [plain] * (device is plain)):
        assert run(program, device) == expected
        floor, peak = stats(plain).floor, max(stats(plain).peak, stats(plain).floor)
        set_budget(budget := int(floor + share * (peak - floor)))
        reset_stats()
        assert run(program, device) == expected
        gc.collect(0)
        after = stats(plain)
        assert after.peak <= budget and (after.floor, after.live, after.stored, after.recipes) == (floor, 0, 0, 0)


@pytest.mark.parametrize("examples", [1, pytest.param(40, marks=pytest.mark.slow)])
def test_programs(examples, plain, remat):
    @settings(max_examples=examples * (30 if plain.type == "cpu" else 3), suppress_health_check=list(HealthCheck))
    @given(programs, st.sampled_from([0, 0, 0.05, 0.1, 0.3, 0.6]), st.sampled_from([plain, remat]))
    def test(program, share, device):
        check(program, share, plain, device)

    test()
