import re

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.ops.fusion.bundle import ops_in
from tests.support import bits


class Training(nn.Graph):
    """Cross-entropy on a model, with whatever is passed."""

    @nn.Graph.with_dynamic_input_shape()
    def __init__(self, model, optimizer=None, schedule=None, scaler=None, fusion=True):
        super().__init__(enable_get_runtime_state_dict=True)
        self.model = model
        self.add_optimizer(optimizer or sgd(model), lr_sch=schedule)
        self.set_grad_scaler(scaler)
        self.config.enable_fusion(fusion)

    def build(self, x, y):
        loss = nn.functional.cross_entropy(self.model(x), y)
        loss.backward()
        return loss


class Inference(nn.Graph):
    def __init__(self, model):
        super().__init__(enable_get_runtime_state_dict=True)
        self.model = model

    def build(self, *args, **kwargs):
        return self.model(*args, **kwargs)


def sgd(model):
    return flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def eager(model, optimizer=None, schedule=None):
    """What `Training` should equal."""
    optimizer = optimizer or sgd(model)

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if schedule:
            schedule.step()
        return loss

    return step


def mlp(device="cpu"):
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(device)


def rows(count, device="cpu", seed=0):
    generator = flow.Generator().manual_seed(seed)
    return flow.randn(count, 8, generator=generator).to(device), flow.randint(8, (count,), generator=generator).to(
        device
    )


def weights(model):
    return bits(model.state_dict().values())


def layout_of(graph):
    return graph._members.cache.plans()[-1].layout


def program_of(graph):
    return layout_of(graph).program


def ops_of(graph):
    """Of its latest plan. A fused op or a bundle is its ops' names, joined by +."""
    return ["+".join(op.name for op in ops_in(node.op, node.attrs)) for node in program_of(graph).nodes]


def steps_of(graph):
    """The same, with each fused op and bundle taken apart."""
    return "+".join(ops_of(graph)).split("+")


def count_traces(monkeypatch):
    """A list that gets each trace's first input shape."""
    from minitensor.graph import graph

    traced, capture = [], graph.capture
    monkeypatch.setattr(graph, "capture", lambda *args: traced.append(args[3].specs[0].shape) or capture(*args))
    return traced


def least_budget(graph, *inputs):
    graph.config.set_memory_budget(0)
    with pytest.raises(flow.OutOfMemoryError) as caught:
        graph._compile(*inputs)
    return int(re.search(r"is (\d+) bytes", str(caught.value))[1])
