"""LBFGS, Adafactor and Muon. tests/peers holds them to PyTorch's steps."""

import copy

import pytest

import minitensor as flow
from minitensor import nn, optim
from tests.support import assert_same


def descend(optimizer, loss_of, steps):
    (x,) = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(x)).backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return x.detach()


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_finds_the_bottom_of_rosenbrocks_valley(search):
    optimizer = optim.LBFGS([nn.Parameter(flow.tensor([-1.2, 1]).double())], line_search_fn=search)
    bottom = descend(optimizer, lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, 6)
    assert bottom.tolist() == pytest.approx([1, 1], abs=1e-4)


def test_adafactors_first_move_is_a_share_of_the_weights_size():
    optimizer = optim.Adafactor([x := nn.Parameter(flow.full((2, 3), 4.0))], lr=0.25)
    assert descend(optimizer, flow.sum, 1).flatten().tolist() == pytest.approx([3] * 6)
    assert (optimizer.state[x]["row_var"].shape, optimizer.state[x]["col_var"].shape) == ((2, 1), (1, 3))


@pytest.mark.slow
def test_muon_moves_about_as_far_along_a_weak_direction_as_along_a_strong_one():
    optimizer = optim.Muon([nn.Parameter(flow.zeros(2, 2))], lr=1)
    moved = descend(optimizer, lambda x: x[0, 0] + 0.05 * x[1, 1], 1)
    assert moved.flatten().tolist() == pytest.approx([-1, 0, 0, -1], abs=0.35)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [optim.LBFGS, optim.Adafactor, optim.Muon])
def test_a_resumed_run_has_the_same_bits(kind):
    def loss_of(x):
        return (x.sin() * x.T).sum()

    first = kind([nn.Parameter(flow.arange(9.0).view(3, 3))], lr=0.01)
    second = kind([nn.Parameter(descend(first, loss_of, 2).clone())])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_same(descend(second, loss_of, 2), descend(first, loss_of, 2).numpy())


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda x: optim.LBFGS([x]).step(), TypeError, "closure"),
        (lambda x: optim.LBFGS([x], line_search_fn="armijo"), ValueError, "'armijo'"),
        (lambda x: optim.LBFGS([{"params": [x]}, {"params": []}]), ValueError, "one parameter group"),
        (lambda x: optim.Adafactor([x], d=0.5), ValueError, "d >= 1"),
        (lambda x: optim.Muon([x]), ValueError, r"only matrices.*\[2\]"),
    ],
)
def test_refusals(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call(nn.Parameter(flow.ones(2)))


def test_a_dry_run_cannot_tell_how_long_lbfgs_goes_on():
    with pytest.raises(NotImplementedError, match="LBFGS"):
        flow.remat.dry_run(lambda: descend(optim.LBFGS([nn.Parameter(flow.ones(2))]), flow.sum, 1))
