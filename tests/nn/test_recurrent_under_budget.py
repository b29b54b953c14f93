"""A recurrent network over a long sequence fits the budgets that a loop of cells does."""

import pytest

import minitensor as flow
from minitensor import nn
from tests.ops.checks import assert_same_bits
from tests.support import assert_close

LENGTH, BATCH, WIDTH = 96, 256, 16


def looped(cell, x):
    state, outputs = None, []
    for row in x:
        state = cell(row, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return flow.stack(outputs)


def results(name, device):
    """The outputs and all gradients. A network and its cell draw the same weights."""
    flow.manual_seed(0)
    model, x = getattr(nn, name)(WIDTH, WIDTH, device=device), flow.randn(LENGTH, BATCH, WIDTH, device=device)
    y = looped(model, x.requires_grad_()) if name.endswith("Cell") else model(x.requires_grad_())[0]
    y.sum().backward()
    return [tensor.detach().to("cpu") for tensor in (y, x.grad, *(weight.grad for weight in model.parameters()))]


def floor_of(name):
    flow.remat.reset_stats()
    return results(name, "cpu+remat"), flow.remat.stats("cpu").floor


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_the_floor_is_that_of_a_loop_of_cells(kind, no_budget, threads):
    threads(1)  # each has a workspace, which at this size would count for more than the gates
    (expected, floor_of_cells), (actual, floor) = floor_of(f"{kind}Cell"), floor_of(kind)
    assert floor <= floor_of_cells
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
    flow.remat.set_budget(floor)
    assert_same_bits(results(kind, "cpu+remat"), results(kind, "cpu"))
