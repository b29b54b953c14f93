"""PyTorch programs: timm's and transformers' networks, and three plain ones. Our side runs them through the alias."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_model, save_model
from torch import nn
from torch.nn import functional

from tests.peers.zoo.models import load


def _floats(*shape):
    return torch.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


def _labels(count, *shape):
    return torch.tensor(np.random.default_rng(1).integers(0, count, shape))


def _convolutions(channels, filters):
    layers = []
    for inputs in channels, filters:
        layers += nn.Conv2d(inputs, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.ReLU(inplace=True)
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths=(24, 48, 96, 192), classes=5):
        super().__init__()
        self.down = nn.ModuleList(map(_convolutions, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(_convolutions(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(functional.max_pool2d(x, 2) if skips else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self, words=100, width=256):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0]).flatten(0, 1)


def _of_timm(name, batch=8):
    return load("timm").create_model(name), {"x": _floats(batch, 3, 224, 224)}, _labels(1000, batch)


def _of_transformers(kind, head, inputs, labels, **options):
    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config), inputs, labels


def _bert():
    inputs = {"input_ids": _labels(30_000, 8, 128), "attention_mask": torch.arange(128) < 60 + _labels(68, 8, 1)}
    return _of_transformers("bert", "SequenceClassification", inputs, _labels(2, 8), num_hidden_layers=4)


def _language_model(kind, **options):
    tokens = _labels(16_000, 2, 300)
    return _of_transformers(
        kind, "CausalLM", {"input_ids": tokens}, tokens, vocab_size=16_000, use_cache=False, **options
    )


def _t5():
    inputs = {"input_ids": _labels(16_000, 8, 96), "decoder_input_ids": _labels(16_000, 8, 32)}
    return _of_transformers("t5", "Seq2SeqLM", inputs, _labels(16_000, 8, 32), vocab_size=16_000, num_layers=4)


def _whisper():
    inputs = {"input_features": _floats(1, 80, 3000), "decoder_input_ids": _labels(50_000, 1, 40)}
    return _of_transformers("whisper", "SpeechSeq2Seq", inputs, _labels(50_000, 1, 40))


def _mlp():
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), {"input": _floats(64, 784)}, _labels(10, 64)


# Each gives the model, its inputs, and their labels.
NETWORKS = {
    "EfficientNet-B0": lambda: _of_timm("efficientnet_b0"),
    "MobileNetV3": lambda: _of_timm("mobilenetv3_large_100", 16),
    "ResNeXt-50": lambda: _of_timm("resnext50_32x4d", 4),
    "RegNetY-800MF": lambda: _of_timm("regnety_008"),
    "DenseNet-121": lambda: _of_timm("densenet121", 4),
    "ConvNeXt-T": lambda: _of_timm("convnext_tiny", 4),
    "ViT-S": lambda: _of_timm("vit_small_patch16_224", 4),
    "Swin-T": lambda: _of_timm("swin_tiny_patch4_window7_224", 4),
    "BERT": _bert,
    "GPT-2": lambda: _language_model("gpt2", n_layer=3),
    "Llama": lambda: _language_model(
        "llama",
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=9,
        num_key_value_heads=3,
    ),
    "T5": _t5,
    "Whisper": _whisper,
    "U-Net": lambda: (UNet(), {"x": _floats(4, 3, 128, 128)}, _labels(5, 4, 128, 128)),
    "LSTM": lambda: (Recurrent(), {"tokens": _labels(100, 32, 100)}, _labels(100, 3200)),
    "MLP": _mlp,
}


def network(framework, name, trains, weights_file, compiles=False):
    """Our side writes the weights, and the others read them.

    Dropout differs between the libraries. So the step returns the size of the first logits, which were made without it.
    """
    model, inputs, labels = NETWORKS[name]()
    if framework.is_ours:
        save_model(model, weights_file)
    else:
        load_model(model, weights_file)
    if framework.channels_last and any(x.ndim == 4 for x in inputs.values()):
        model.to(memory_format=torch.channels_last)
        inputs = {key: framework.images(x) for key, x in inputs.items()}
    is_transformers = isinstance(model, transformers.PreTrainedModel)
    run = torch.compile(model, dynamic=False) if compiles else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def evaluate(run=run):
        with torch.no_grad():
            output = run(**inputs)
        return (output.logits if is_transformers else output).norm().item()

    def train():
        optimizer.zero_grad()
        loss = run(**inputs, labels=labels).loss if is_transformers else functional.cross_entropy(run(**inputs), labels)
        loss.backward()
        optimizer.step()

    model.eval()
    size = evaluate(model)
    model.train(trains)

    def step():
        train() if trains else evaluate()
        return size

    return step
