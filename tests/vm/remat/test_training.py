"""Training under a budget: the same bits, within the budget, at any budget from the floor up."""

import sys

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.memory.sizes import format_bytes
from minitensor.remat import reset_stats, set_budget, stats
from minitensor.vision import models
from tests import nets
from tests.support import bits

pytestmark = pytest.mark.usefixtures("without_gc")


def under_budgets(program, plain, remat, shares):
    """Run a program plainly and then under budgets, each a share of the way from its floor to its peak."""
    expected = program(plain)
    assert program(remat) == expected
    unbounded, all_stats = stats(), []
    assert unbounded.evictions == 0
    for share in shares:
        set_budget(budget := int(unbounded.floor + share * (unbounded.peak - unbounded.floor)))
        reset_stats()
        assert program(remat) == expected, f"{budget=}"
        assert stats().peak <= budget and (stats().floor, stats().live, stats().recipes) == (unbounded.floor, 0, 0)
        all_stats.append(stats())
    return all_stats


def test_every_budget_from_the_floor_to_the_peak(plain, remat):
    count = 60 if plain.type == "cpu" else 5
    tightest, *_, loosest = under_budgets(nets.train, plain, remat, [n / count for n in range(count + 1)])
    assert tightest.replays > loosest.replays


def test_below_the_floor_is_an_error_after_which_training_goes_on(remat):
    expected = nets.train(remat, blocks=2, side=16)
    floor = stats().floor
    set_budget(floor - 1)
    with pytest.raises(flow.OutOfMemoryError, match=f"needs {format_bytes(floor)} at once"):
        nets.train(remat, blocks=2, side=16)
    assert (stats().live, stats().recipes) == (0, 0)
    nets.train(remat, blocks=2, side=6)
    set_budget(floor)
    assert nets.train(remat, blocks=2, side=16) == expected


def test_32_blocks(plain, remat):
    side = 16 if plain.type == "cpu" else 8
    runs = under_budgets(lambda device: nets.train(device, blocks=32, steps=1, side=side), plain, remat, [0, 0.25])
    assert runs[1].replays > 32
    if plain.type == "cpu":  # the smaller images leave no room for the weights, which then have to be written out
        assert runs[1].spills < runs[1].evictions / 4


def recurrence(device, steps):
    flow.manual_seed(0)
    weight, state = flow.rand(2048).to(device).requires_grad_(), flow.rand(2048).to(device)
    for _ in range(steps):
        state = (state * weight + 0.1).tanh()
    state.sum().backward()
    return bits([state, weight.grad])


@pytest.mark.slow
def test_a_long_recurrence(plain, remat):
    steps = 1000 if plain.type == "cpu" else 100
    under_budgets(lambda device: recurrence(device, steps), plain, remat, [0, 0.01, 0.2])


@pytest.mark.slow
def test_the_cost_of_an_op_does_not_grow_with_depth(no_budget):
    """In Python calls, which unlike times are exact."""

    def calls_for_each_step(steps):
        count = 0

        def profile(frame, event, argument):
            nonlocal count
            count += 1

        set_budget(steps // 2 * 8192)
        sys.setprofile(profile)
        try:
            recurrence("cpu+remat", steps)
        finally:
            sys.setprofile(None)
            set_budget(None)
        return count / steps

    recurrence("cpu+remat", 2)
    assert calls_for_each_step(4000) < 1.5 * calls_for_each_step(200)


def test_autocast(plain, remat):
    def forward(model, x):
        with flow.autocast(plain.type):
            return model(x).float()

    runs = under_budgets(lambda device: nets.train(device, forward=forward, side=16, steps=1), plain, remat, [0, 0.5])
    assert runs[0].replays


def test_adam_with_a_scaler_and_clipping(plain, remat):
    def program(device):
        model = nets.residual_net(2).to(device)
        optimizer, scaler = flow.optim.Adam(model.parameters()), flow.amp.GradScaler(device)
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            scaler.scale(model(nets.batch(device)[0]).sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        return bits(model.state_dict().values())

    assert under_budgets(program, plain, remat, [0])[0].replays


def test_a_gradient_penalty(plain, remat):
    def program(device):
        critic = nets.residual_net(3).to(device)
        optimizer = flow.optim.SGD(critic.parameters(), lr=0.05)
        for _ in range(2):
            x = nets.batch(device)[0].requires_grad_()
            (slope,) = flow.autograd.grad(critic(x).tanh().sum(), x, create_graph=True)
            optimizer.zero_grad()
            ((slope * slope).sum((1, 2, 3)).sqrt() - 1).pow(2).mean().backward()
            optimizer.step()
        return bits(critic.state_dict().values())

    assert under_budgets(program, plain, remat, [0, 0.3])[1].replays


def test_a_step_taken_while_the_graph_is_retained(plain, remat):
    def program(device):
        model = nets.residual_net(3).to(device)
        hidden = model[:3](nets.batch(device)[0])
        hidden.sum().backward(retain_graph=True)
        flow.optim.SGD(model.parameters(), lr=0.1).step()
        return bits([hidden, *model.parameters()])

    under_budgets(program, plain, remat, [0, 0.5])


def test_kept_losses_cost_only_their_own_bytes(remat):
    steps, losses, live = 1000 if remat.type == "cpu" else 50, [], []
    weight, x = nn.Parameter(flow.ones(2048).to(remat)), flow.ones(2048).to(remat)
    optimizer = flow.optim.SGD([weight], lr=2**-10)
    set_budget(64 * 1024 + 512 * steps)
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append((weight * x).relu().sum())
        losses[-1].backward()
        optimizer.step()
        live.append((stats().live - 512 * len(losses), stats().recipes))
    assert set(live) == {(3 * 8192, 0)}
    assert [loss.item() for loss in losses] == [2048 - 2 * step for step in range(steps)]


def train_resnet(make, device, batch, steps, momentum):
    flow.manual_seed(0)
    model = make().to(device)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.01, momentum=momentum)
    images, labels = flow.randn(batch, 3, 224, 224).to(device), flow.arange(batch).to(device)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return bits(model.state_dict().values())


@pytest.mark.parametrize("plain", ["cpu"], indirect=True)
@pytest.mark.parametrize(("budget", "momentum"), [("220MB", 0), ("270MB", 0.9)])
@pytest.mark.slow
def test_resnet18_at_batch_10_recomputes_more_than_it_writes(budget, momentum, remat):
    set_budget(budget)
    assert train_resnet(models.resnet18, remat, 10, 2, momentum) == train_resnet(
        models.resnet18, "cpu", 10, 2, momentum
    )
    assert stats().evictions > stats().spills and stats().peak <= flow.remat.get_budget()


@pytest.mark.slow
@pytest.mark.parametrize("plain", ["cpu"], indirect=True)
def test_resnet50_at_batch_32_has_the_same_weights_after_ten_steps(remat):
    before = flow.cpu.memory_allocated()
    flow.cpu.reset_peak_memory_stats()
    expected = train_resnet(models.resnet50, "cpu", 32, 10, 0.9)
    peak = flow.cpu.max_memory_allocated() - before
    for share in (1 / 2, 1 / 3, 0.28):
        set_budget(int(share * peak))
        reset_stats()
        assert train_resnet(models.resnet50, remat, 32, 10, 0.9) == expected
        assert stats().peak <= share * peak and stats().replays > 0
