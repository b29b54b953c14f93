import copy

import minitensor as flow
from minitensor import nn
from tests.support import bits


def mlp(device="cpu"):
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(device)


def noisy(device="cpu"):
    """With running statistics and draws."""
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 8)).to(device)


def rows(count=4, seed=0, device="cpu"):
    return flow.randn(count, 8, generator=flow.Generator().manual_seed(seed)).to(device)


def whole(model):
    return flow.compile(model, fullgraph=True)


def is_compiled(result):
    return result.grad_fn.name() == "CompiledBackward"


def plans_of(compiled):
    return getattr(compiled, "_call", compiled)._session.root.plans.all()


def state_of(model):
    """With the gradients, and where the generator stands."""
    grads = [x.grad if x.grad is None else bits([x.grad]) for x in model.parameters()]
    return bits(model.state_dict().values()), grads, flow.get_rng_state().tolist()


def check_as_eager(model, use, calls=2, wrap=whole):
    """`use(model)` gives tensors. They, and all that it leaves, have the same bits with the model compiled."""
    outcomes = []
    for each in (copy.deepcopy(model), compiled := wrap(model)):
        flow.manual_seed(1)
        outcomes.append(([bits(use(each)) for _ in range(calls)], state_of(each)))
    assert outcomes[1] == outcomes[0]
    return compiled


def check_program(program):
    """`program(wrap)` gives tensors, which are close whether or not `wrap` compiles."""
    outcomes = []
    for wrap in (lambda function: function), whole:
        flow.manual_seed(1)
        outcomes.append(program(wrap))
    flow.testing.assert_close(outcomes[1], outcomes[0])


def trained(model):
    x = rows(device=next(model.parameters()).device).requires_grad_()
    (y := model(x)).square().sum().backward()
    return [y, x.grad]


class Calling(nn.Module):
    """Two layers, and a `forward` that is `function(self, *args)`."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = mlp(), mlp(), function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
