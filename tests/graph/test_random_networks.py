"""Random convolutional networks train to eager mode's bits, with or without fusion and AMP, and under budgets."""

import random

import pytest

import minitensor as flow
from minitensor import nn, optim
from minitensor.nn import functional as F
from minitensor.utils.checkpoint import checkpoint
from tests.graph.support import least_budget
from tests.support import bits, budgeted

SHAPE = 2, 4, 6, 6


def written_in_part(net, x, other, choice):
    (x := x * 2)[:, 1:].add_(other[:, :3])
    return x


def through_a_buffer(net, x, other, choice):
    x = x + net.memory
    net.memory.copy_(other.detach())
    return x


LAYERS = [
    *[lambda net, x, other, choice: net.convs[choice](x)] * 3,
    *[lambda net, x, other, choice: net.norms[choice](x)] * 3,
    *[lambda net, x, other, choice: x.relu()] * 2,
    lambda net, x, other, choice: x + other,
    lambda net, x, other, choice: (x + other).relu_(),
    lambda net, x, other, choice: net.convs[choice](x).add_(other),
    lambda net, x, other, choice: x * other.sigmoid(),
    lambda net, x, other, choice: F.dropout(x, 0.3),
    lambda net, x, other, choice: F.max_pool2d(x, 3, 1, 1),
    lambda net, x, other, choice: x.view(2, -1).view(SHAPE) + 1,
    lambda net, x, other, choice: checkpoint(lambda y: F.dropout(net.norms[0](net.convs[choice](y)).relu()), x),
    written_in_part,
    through_a_buffer,
]


class Net(nn.Module):
    def __init__(self, dice):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1, bias=place > 0) for place in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(4).train(place > 0) for place in (1, 2, 0))
        self.convs[1].requires_grad_(dice.random() < 0.7)
        self.register_buffer("memory", flow.zeros(SHAPE))
        self.layers = [(dice.choice(LAYERS), dice.randrange(6), dice.randrange(3)) for _ in range(dice.randint(3, 14))]

    def forward(self, x):
        values = [self.convs[0](x)]
        for layer, back, choice in self.layers:
            values.append(layer(self, values[-1], values[-1 - back % len(values)], choice))
        return values[-1].float().square().mean() + values[len(values) // 2].float().mean()


def train(seed, how, spare=0.0):
    """A "tight" Graph has the least budget of its own. With "device" the device has that, and `spare` times more."""
    dice = random.Random(seed)
    flow.manual_seed(seed)
    net, amp = Net(dice), dice.random() < 0.3
    optimizer = dice.choice([optim.SGD, optim.Adam])(net.parameters(), lr=0.01)
    scaler = flow.amp.GradScaler(init_scale=64.0, enabled=amp)

    def eager(x):
        optimizer.zero_grad()
        with flow.autocast("cpu", flow.float16, enabled=amp):
            loss = net(x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    graph = nn.Graph.trace(lambda x: (loss := net(x), loss.backward())[0])
    graph.add_optimizer(optimizer)
    graph.set_grad_scaler(scaler)
    graph.config.enable_amp(amp)
    graph.config.enable_fusion(dice.random() < 0.8)
    if how == "tight":
        graph.config.set_memory_budget(least_budget(graph, flow.empty(SHAPE)))
    if how == "device":
        least = least_budget(graph, flow.empty(SHAPE))
        graph.config.set_memory_budget(None)
        flow.remat.set_budget(least + int(spare * least), "cpu")
    step = eager if how == "eager" else graph
    return bits([step(flow.randn(SHAPE)) for _ in range(2)]) + bits(net.state_dict().values())


@pytest.mark.parametrize("with_gpu_passes", [False, True])
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 200), marks=pytest.mark.slow)])
def test_random_networks_train_as_in_eager_mode(seeds, with_gpu_passes, monkeypatch):
    if with_gpu_passes:  # whose bundles the CPU runs as their separate passes
        monkeypatch.setattr("minitensor.graph.ir.Node.is_on_gpu", True)
        monkeypatch.setattr("minitensor.graph.passes.merging._LARGE", 256)
    for changes_rounding in ("fuse_statistics", "fold_batch_norm"):
        monkeypatch.setattr(f"minitensor.graph.passes.{changes_rounding}", lambda program: program)
    monkeypatch.setattr("minitensor.graph.passes.cheap_recomputation._SMALL", 256)
    for seed in seeds:
        assert train(seed, "graph") == (expected := train(seed, "eager")) == train(seed, "tight"), seed
        with budgeted(None):
            assert train(seed, "device", spare=seed % 2 * random.Random(seed).random()) == expected, seed
