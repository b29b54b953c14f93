"""The work around a model: loading data, stepping an optimizer, saving and loading. Each function returns the step."""

import os

import numpy as np

# The shapes of the tensors in a model.
MODELS = {"200 of 256": [(16, 16)] * 200, "200 of 16,384": [(128, 128)] * 200, "4 of 4 million": [(2048, 2048)] * 4}
# Each with the option that selects PyTorch's fastest form.
OPTIMIZERS = {
    "SGD": {"fused": True},
    "SGD with momentum": {"momentum": 0.9, "fused": True},
    "Adam": {"fused": True},
    "AdamW": {"fused": True},
    "Adagrad": {"fused": True},
    "RMSprop": {"foreach": True},
    "Adadelta": {"foreach": True},
    "Adamax": {"foreach": True},
    "NAdam": {"foreach": True},
    "RAdam": {"foreach": True},
}
DATA_SETS = {
    "TensorDataset of vectors": lambda api, random: api.utils.data.TensorDataset(random(4096, 64), api.arange(4096)),
    "TensorDataset of images": lambda api, random: api.utils.data.TensorDataset(random(999, 3, 32, 32), api.ones(999)),
    "Pairs of a tensor and an int": lambda api, random: [(x.clone(), at) for at, x in enumerate(random(4096, 64))],
    "Pairs of arrays": lambda api, random: [(np.ones(64, np.float32), np.int64(label)) for label in range(4096)],
    "Dicts of tensors": lambda api, random: [{"x": x.clone(), "y": x[0].clone()} for x in random(4096, 64)],
}


def epoch(framework, name):
    samples = DATA_SETS[name](framework.api, framework.random)
    loader = framework.api.utils.data.DataLoader(samples, batch_size=64, shuffle=True)
    return lambda: sum(1 for _ in loader)


def _parameters(framework, model):
    parameters = [framework.random(*shape).requires_grad_() for shape in MODELS[model]]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    return parameters


def optimizer_step(framework, model, name):
    kind = getattr(framework.api.optim, name.split()[0])
    return kind(_parameters(framework, model), lr=1e-3, **OPTIMIZERS[name]).step


def zero_grad(framework, model):
    optimizer = framework.api.optim.SGD(_parameters(framework, model), foreach=True)
    return lambda: optimizer.zero_grad(set_to_none=False)


def clip(framework, model):
    """The limit falls, so that every step has to scale the gradients."""
    parameters, limits = _parameters(framework, model), (0.99**step for step in range(1000))
    return lambda: framework.api.nn.utils.clip_grad_norm_(parameters, next(limits), foreach=True).item()


def _state(framework, model):
    return {f"layers.{number}.weight": framework.random(*shape) for number, shape in enumerate(MODELS[model])}


def _saver(framework, as_pytorchs):
    return framework.api.serialization.save_for_pytorch if framework.is_ours and as_pytorchs else framework.api.save


def save(framework, model, as_pytorchs, folder):
    """Our `save` waits for the disk, so PyTorch's is made to as well."""
    state, write = _state(framework, model), _saver(framework, as_pytorchs)

    def step():
        write(state, path := os.path.join(folder, framework.api.__name__))
        if not framework.is_ours:
            with open(path, "rb") as written:
                os.fsync(written.fileno())

    return step


def load(framework, model, as_pytorchs, folder):
    _saver(framework, as_pytorchs)(_state(framework, model), path := os.path.join(folder, framework.api.__name__))
    return lambda: len(framework.api.load(path))
