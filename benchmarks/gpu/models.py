"""The two models, with their data and optimizers, and our side's training step."""

from collections.abc import Callable
from typing import NamedTuple

import minitensor as flow
from benchmarks.workloads import training_graph
from examples import gpt2
from minitensor.vision import models


class Training(NamedTuple):
    title: str
    model: flow.nn.Module
    inputs: tuple[flow.Tensor, ...]
    half: str
    optimizer_of: Callable  # of a framework, its parameters, and further options

    def graph(self):
        """Traced and compiled, but not yet run."""
        optimizer = self.optimizer_of(flow, self.model.parameters())
        graph = training_graph(flow, self.model, autocast=self.half, optimizer=optimizer)
        graph._compile(*self.inputs)
        return graph


def _sgd(api, parameters, **options):
    return api.optim.SGD(parameters, lr=1e-4, momentum=0.9, weight_decay=1e-4, **options)


def _adamw(api, parameters, **options):
    return api.optim.AdamW(parameters, lr=1e-4, **options)


@flow.no_grad()
def resnet50(trial, batch):
    depths, count, side = trial.size(((3, 4, 6, 3), batch, 224), ((1, 1, 1, 1), 4, 8))
    model = models.ResNet(models.Bottleneck, depths).to("cuda")
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):  # weak branches, or rounding alone would part the two sides' losses
            weight.fill_(0.1)
    inputs = flow.randn(count, 3, side, side, device="cuda"), flow.arange(count, device="cuda")
    return Training(f"ResNet-50, float16, batch {batch}", model, inputs, "float16", _sgd)


@flow.no_grad()
def gpt2_124m(trial, batch):
    sizes = trial.size({}, {"n_layer": 1, "n_head": 2, "n_embd": 128, "n_positions": 64, "vocab_size": 201})
    config = gpt2.Config(embd_pdrop=0, attn_pdrop=0, resid_pdrop=0, **sizes)
    model = gpt2.GPT2(config).to("cuda")
    for name, weight in model.named_parameters():
        if "ln_" not in name:
            weight.normal_(0, 0.02)
    tokens = flow.randint(config.vocab_size, (trial.size(batch, 2), config.n_positions + 1), device="cuda")
    return Training(f"GPT-2 124M, bfloat16, {batch} x 1024", model, (tokens,), "bfloat16", _adamw)


STEPS = {"resnet50-64": (resnet50, 64), "gpt2": (gpt2_124m, 16), "resnet50-256": (resnet50, 256)}
