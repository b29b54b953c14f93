"""The two models, with their data and optimizers, and our side's training step."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import minitensor as flow
from benchmarks.workloads import training_graph
from examples import gpt2
from minitensor.vision import models

_LOSS_TOLERANCE = 0.01


class Training(NamedTuple):
    title: str
    model: flow.nn.Module
    inputs: tuple[flow.Tensor, ...]
    half: str | None
    optimizer_of: Callable  # of a framework, its parameters, and further options
    peer_of: Callable  # gives the same model in PyTorch

    def graph(self):
        """Traced and compiled, but not yet run."""
        optimizer = self.optimizer_of(flow, self.model.parameters())
        graph = training_graph(flow, self.model, autocast=self.half, optimizer=optimizer)
        graph._compile(*self.inputs)
        return graph

    def eager_step(self, api, model, inputs, compiled=lambda function: function, **options):
        """In either framework. The options are the optimizer's."""
        optimizer, where = self.optimizer_of(api, model.parameters(), **options), inputs[0].device.type
        classifying = lambda images, labels: api.nn.functional.cross_entropy(model(images), labels)  # noqa: E731
        loss_of = compiled(getattr(model, "loss", classifying))

        def step():
            with api.autocast(where, getattr(api, self.half or "float16"), enabled=bool(self.half)):
                loss = loss_of(*inputs)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step


def check_losses(actual, expected):
    agree = all(abs(a - b) <= _LOSS_TOLERANCE * abs(b) for a, b in zip(actual, expected, strict=True))
    assert agree, f"the losses are {actual}, and should be near {expected}"


def _sgd(api, parameters, **options):
    return api.optim.SGD(parameters, lr=1e-4, momentum=0.9, weight_decay=1e-4, **options)


def _adamw(api, parameters, **options):
    is_captured = options.get("fused") and api.cuda.is_available()
    return api.optim.AdamW(parameters, lr=1e-4, **options, **({"capturable": True} if is_captured else {}))


def _one_block(api, model):
    model.layer1, model.fc = model.layer1[:1], api.nn.Linear(256, 10)
    model.layer2 = model.layer3 = model.layer4 = api.nn.Identity()
    return model


@flow.no_grad()
def resnet50(trial, batch, half="float16"):
    resized, count, side = trial.size((lambda api, model: model, batch, 224), (_one_block, 4, 16))
    model = resized(flow, models.resnet50()).to("cuda")
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):  # weak branches, or rounding alone would part the two sides' losses
            weight.fill_(0.1)
    inputs = flow.randn(count, 3, side, side, device="cuda"), flow.arange(count, device="cuda")

    def peer_of():
        return resized(importlib.import_module("torch"), importlib.import_module("tests.peers.resnet").resnet50())

    return Training(f"ResNet-50, {half or 'float32'}, batch {batch}", model, inputs, half, _sgd, peer_of)


@flow.no_grad()
def gpt2_124m(trial, batch):
    sizes = trial.size({}, {"n_layer": 1, "n_head": 2, "n_embd": 128, "n_positions": 64, "vocab_size": 201})
    config = gpt2.Config(embd_pdrop=0, attn_pdrop=0, resid_pdrop=0, **sizes)
    model = gpt2.GPT2(config).to("cuda")
    for name, weight in model.named_parameters():
        if "ln_" not in name:
            weight.normal_(0, 0.02)
    tokens = flow.randint(config.vocab_size, (trial.size(batch, 2), config.n_positions + 1), device="cuda")

    def peer_of():
        example = importlib.import_module("tests.peers.gpt2").under_pytorch()
        return example.GPT2(example.Config(**vars(config)))

    return Training(f"GPT-2 124M, bfloat16, {batch} x 1024", model, (tokens,), "bfloat16", _adamw, peer_of)


STEPS = {"resnet50-64": (resnet50, 64), "gpt2": (gpt2_124m, 16), "resnet50-256": (resnet50, 256)}
