"""Short programs in two halves: one stores something as a user would, and the other carries on from it.

A release ran the first halves (see `write.py`), so they keep to the public API. Do not change a run once its file is
committed; add another.
"""

import math
import pickle
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import minitensor as flow
from minitensor import nn, optim
from minitensor.graph import graph as graph_module
from minitensor.optim import lr_scheduler as schedules
from minitensor.utils import data

F = nn.functional


class Run(NamedTuple):
    store: Callable[[], Any]
    carry_on: Callable[[Any], Any]  # gives tensors and numbers, in lists
    suffix: str = "safetensors"
    tolerance: float = 1e-4  # as a share of each result's largest value

    def write(self, path):
        flow.manual_seed(1)
        stored = self.store()
        path.write_bytes(pickle.dumps(stored)) if self.suffix == "pickle" else flow.save(stored, path)

    def read(self, path):
        return pickle.loads(path.read_bytes()) if self.suffix == "pickle" else flow.load(path)

    def results(self, path):
        """As lists of plain numbers. The seed is not the writer's, so nothing can be right without the file."""
        flow.manual_seed(2)
        return [
            np.ravel(x.tolist() if isinstance(x, flow.Tensor) else x).tolist() for x in self.carry_on(self.read(path))
        ]


def wave(*shape, phase=0, device="cpu"):
    """Varied values that depend on no generator."""
    return flow.tensor(np.sin(1.7 * np.arange(math.prod(shape)) + phase).reshape(shape), dtype=flow.float32).to(device)


def labels(*shape, phase=0, device="cpu"):
    return flow.tensor((np.arange(math.prod(shape)) * 3 + phase).reshape(shape) % 8).to(device)


def role(key):
    """A Graph's keys may hold its name, which counts the Graphs made before it."""
    return re.sub(r"Step_\d+", "Step", str(key))


def assert_holds(found, stored, place="state"):
    """All that was stored is in `found`, which may have more keys."""
    if isinstance(stored, dict):
        by_role = {role(key): value for key, value in found.items()}
        for key, value in stored.items():
            assert_holds(by_role[role(key)], value, f"{place}[{key!r}]")
    elif isinstance(stored, list | tuple):
        assert len(found) == len(stored), place
        for index, pair in enumerate(zip(found, stored, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    elif isinstance(stored, flow.Tensor):
        assert (found.shape, found.tolist()) == (stored.shape, stored.tolist()), place
    else:
        assert found == stored, place


def state_dicts(make, go, tolerance=1e-4):
    """`make` gives objects with a state dict, and `go` takes them through some steps."""

    def store():
        go(*(parts := make()), steps=range(3))
        return [part.state_dict() for part in parts]

    def carry_on(states):
        parts = make()
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        assert_holds([part.state_dict() for part in parts], states)
        return go(*parts, steps=range(3, 7))

    return Run(store, carry_on, tolerance=tolerance)


# Tensors


def tensors():
    weight, floats = nn.Parameter(wave(2, 3)), (flow.float16, flow.bfloat16, flow.float32, flow.float64)
    whole = flow.bool, flow.uint8, flow.int8, flow.int16, flow.int32, flow.int64
    return {
        "weight": weight,
        "tied": weight,
        "column": weight.detach()[:, 1],
        "dtypes": [wave(3).to(dtype) for dtype in floats] + [flow.arange(3).to(dtype) for dtype in whole],
        "scalar": flow.tensor(2.5),
        "empty": flow.zeros(0, 3),
        "plain": [None, True, 2**70, -0.0, math.inf, "née", (1, 2), {3: 4}, flow.Size([2, 3]), flow.bfloat16],
        "array": np.arange(3, dtype=np.int16),
        "generator": flow.Generator().manual_seed(7).get_state(),
    }


def use_tensors(stored):
    ours, weight = tensors(), stored["weight"]
    assert [x.dtype for x in stored["dtypes"]] == [x.dtype for x in ours["dtypes"]]
    assert (repr(stored["plain"]), stored["empty"].shape) == (repr(ours["plain"]), (0, 3))
    assert type(weight) is nn.Parameter and stored["tied"] is weight
    weight.square().sum().backward()
    optim.SGD([weight], lr=0.25).step()
    (generator := flow.Generator()).set_state(stored["generator"])
    return [stored["column"], *stored["dtypes"], stored["scalar"], stored["array"], flow.rand(3, generator=generator)]


# Optimizers, schedules and scalers

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "sgd-dampened": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "adam": partial(optim.Adam, lr=0.1, amsgrad=True),
    "adamw": partial(optim.AdamW, lr=0.1),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1),
    "adadelta": optim.Adadelta,
}
SCHEDULES = {
    "step": partial(schedules.StepLR, step_size=3),
    "multi-step": partial(schedules.MultiStepLR, milestones=[2, 5, 5]),
    "exponential": partial(schedules.ExponentialLR, gamma=0.9),
    "constant": schedules.ConstantLR,
    "linear": schedules.LinearLR,
    "polynomial": partial(schedules.PolynomialLR, total_iters=9, power=2),
    "polynomial-cycles": partial(schedules.PolynomialLR, decay_batch=4, cycle=True),
    "multiplicative": partial(schedules.MultiplicativeLR, lr_lambda=lambda epoch: 1 - epoch / 10),
    "lambda": partial(schedules.LambdaLR, lr_lambda=lambda epoch: 1 / (1 + epoch)),
    "cosine": partial(schedules.CosineAnnealingLR, T_max=5),
    "warm-restarts": partial(schedules.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    "cosine-decay": partial(schedules.CosineDecayLR, decay_steps=6, alpha=0.1),
    "cyclic": partial(schedules.CyclicLR, base_lr=0.1, max_lr=1, step_size_up=2, mode="triangular2"),
    "one-cycle": partial(schedules.OneCycleLR, max_lr=1, total_steps=10),
    "plateau": partial(schedules.ReduceLROnPlateau, patience=3),
    "sequential": lambda x: schedules.SequentialLR(x, [schedules.LinearLR(x), schedules.StepLR(x, 2)], [4]),
    "chained": lambda x: schedules.ChainedScheduler([schedules.LinearLR(x), schedules.StepLR(x, 2)]),
    "warm-up": lambda x: schedules.WarmUpLR(schedules.CosineDecayLR(x, 8), warmup_iters=4),
}


def optimized(kind, dtype=flow.float32):
    model = nn.Linear(3, 2, dtype=dtype)
    return model, OPTIMIZERS[kind]([{"params": model.weight}, {"params": model.bias, "lr": 0.05}])


def descend(model, optimizer, *, steps):
    for step in steps:
        for parameter in model.parameters():
            parameter.grad = wave(*parameter.shape, phase=step).to(parameter.dtype)
        optimizer.step()
    return list(model.parameters())


def scheduled(kind):
    optimizer = optim.SGD([nn.Parameter(flow.ones(1))], lr=1.0, momentum=0.9)
    return optimizer, SCHEDULES[kind](optimizer)


def follow(optimizer, schedule, *, steps):
    found = []
    for _ in steps:
        schedule.step(1.0) if isinstance(schedule, schedules.ReduceLROnPlateau) else schedule.step()
        found += [optimizer.param_groups[0][name] for name in ("lr", "momentum")]
    return found


def descend_scaled(model, optimizer, scaler, *, steps):
    scales = []
    for step in steps:
        optimizer.zero_grad()
        scaler.scale(model(wave(4, 3, phase=step)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return [scales, *model.parameters()]


def training_objects():
    model, optimizer = optimized("adam")
    objects = model, optimizer, flow.amp.GradScaler(8.0, growth_interval=2), SCHEDULES["sequential"](optimizer)
    descend_scaled(*objects[:3], steps=range(3))
    return objects


def use_training_objects(objects):
    model, optimizer, scaler, schedule = objects
    for _ in range(6):
        schedule.step()
    return [schedule.get_last_lr(), *descend_scaled(model, optimizer, scaler, steps=range(3, 7))]


# Loaders


class Countdown(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(20, 0, -1)[slice(worker.id, None, worker.num_workers) if worker else slice(None)])


class Shuffling(data.IterableDataset):
    def __iter__(self):
        items = list(Countdown())
        while items:
            yield items.pop(flow.randint(len(items), ()).item())


def loader(make, epochs=2):
    def store():
        batches = iter(ours := make())
        for _ in range(3):
            next(batches)
        return ours.state_dict()

    def carry_on(state):
        (ours := make()).load_state_dict(state)
        return [flow.cat(list(ours)) for _ in range(epochs)]

    return Run(store, carry_on, tolerance=0)


# Graphs


class Step(nn.Graph):
    def __init__(self, model, trains, amp, scheduled=True):
        super().__init__(enable_get_runtime_state_dict=True)
        self.model, self.trains = model.train(trains), trains
        self.config.enable_amp(amp)
        if trains:
            optimizer = optim.AdamW([{"params": model.parameters(), "clip_grad_max_norm": 1.0}], lr=0.01, eps=1e-3)
            self.add_optimizer(optimizer, lr_sch=schedules.CosineAnnealingLR(optimizer, 10) if scheduled else None)
            self.set_grad_scaler(flow.amp.GradScaler(8.0, growth_interval=2) if amp else None)

    def build(self, x, y):
        scores = self.model(x)
        loss = F.cross_entropy(scores.flatten(0, -2), y.flatten())
        if self.trains:
            loss.backward()
        return scores, loss


def image_model():
    layers = nn.Conv2d(2, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8))


def text_model():
    block = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(8, 8), block, nn.Linear(8, 8), nn.LogSoftmax(-1))


def call(graph, *, steps):
    device, found = next(graph.model.parameters()).device, []
    for step in steps:
        if isinstance(graph.model[0], nn.Embedding):
            found += graph(*(labels(2, 3, phase=step + ahead, device=device) for ahead in (0, 1)))
        else:
            found += graph(wave(2, 2, 4, 4, phase=step, device=device), labels(2, phase=step, device=device))
    return [*found[-2:], *(graph.model.buffers() if graph.trains else ())]


def half_text_model():
    return nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8)).bfloat16()


class Assorted(nn.ModuleList):
    """Calls whose ops have changed since 0.1.0. Batch norm reads row-major images, alone and fused with a ReLU."""

    def __init__(self):
        super().__init__([nn.BatchNorm2d(2), nn.BatchNorm2d(2)])

    def forward(self, x):
        y = self[0](x)
        rows = (y * y.flip(1) + self[1](x).relu()).flatten(1)[:, ::4].cummax(1).values
        drawn = flow.multinomial(F.one_hot(x.flatten(1)[:, :8].argmax(1), 8).float(), 2, replacement=True)
        return rows + rows.index_select(1, drawn[0])[:, :1] + rows[:, drawn[1] - 8][:, :1]


def runtime_state(model, device, trains, amp, is_traced_again=False):
    def make():
        return Step(model().to(device), trains, amp)

    def store():
        call(graph := make(), steps=range(3))
        return {"model": graph.model.state_dict(), "runtime": graph.runtime_state_dict(with_eager=not trains)}

    def carry_on(stored):
        (graph := make()).model.load_state_dict(stored["model"])
        graph.load_runtime_state_dict(stored["runtime"])
        assert_holds(graph.state_dict(), stored["runtime"]["training"])
        with mock.patch.object(graph_module, "capture", wraps=graph_module.capture) as capture:
            results = call(graph, steps=range(3, 6))
        assert is_traced_again or not capture.called
        return results

    return Run(store, carry_on, tolerance=2e-2 if amp or is_traced_again else 1e-3)


# Quantised weights


def quantized():
    model = nn.Sequential(nn.Embedding(8, 70), nn.Linear(70, 70), nn.Linear(70, 8, bias=False))
    model[2].weight = model[0].weight
    return nn.utils.quantize_(model, 4)


def use_quantized(model):
    return [model(labels(2))]


def load_quantized(state):
    (model := quantized()).load_state_dict(state)
    return use_quantized(model)


# Pickled modules


def layers():
    """Each kind of layer that has weights or settings, with the shapes of its inputs."""
    rows, line, image, steps = [(2, 4)], [(2, 4, 5)], [(2, 4, 3, 3)], [(3, 2, 4)]
    transformer = {"d_model": 4, "nhead": 2, "dim_feedforward": 4}
    activations = nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid
    activations += nn.Tanh, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.Identity
    return [
        (nn.Sequential(*(kind() for kind in activations)), rows),
        (nn.Sequential(nn.Linear(4, 4), nn.PReLU(), nn.BatchNorm1d(4), nn.Dropout(), nn.GLU(), nn.Softmax(1)), rows),
        (nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4), nn.GELU("tanh"), nn.Unflatten(1, (2, 2))), rows),
        (nn.Sequential(nn.Conv1d(4, 2, 3, padding="same"), nn.ConvTranspose1d(2, 2, 2), nn.AvgPool1d(2)), line),
        (nn.Sequential(nn.InstanceNorm1d(4, affine=True), nn.ReflectionPad1d(1), nn.MaxPool1d(2)), line),
        (nn.Sequential(nn.Conv2d(4, 4, 2), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 1, 2), nn.AvgPool2d(2)), image),
        (nn.Sequential(nn.BatchNorm2d(4), nn.PixelShuffle(2), nn.Upsample(3), nn.ZeroPad2d(1)), image),
        *((kind(4, 2, num_layers=2, bidirectional=True), steps) for kind in (nn.RNN, nn.GRU, nn.LSTM)),
        *((kind(4, 2), rows) for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)),
        (nn.MultiheadAttention(4, 2), steps * 3),
        (nn.TransformerEncoderLayer(**transformer, activation="gelu"), steps),
        (nn.Transformer(**transformer, num_encoder_layers=1, num_decoder_layers=1), steps * 2),
        *((kind(), rows * 2) for kind in (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.BCEWithLogitsLoss)),
        (nn.CrossEntropyLoss(wave(4).abs(), label_smoothing=0.1), rows * 2),
    ]


def modules():
    stored = layers()
    for layer, shapes in stored[:7]:
        layer(*(wave(*shape) for shape in shapes))  # which moves the running statistics
    embedding, head = nn.Embedding(8, 4, padding_idx=0), nn.Linear(4, 8, bias=False)
    head.weight = embedding.weight
    holders = {
        "list": nn.ModuleList([embedding, head]),
        "more": nn.ParameterDict({"bias": nn.Parameter(wave(8))}),
    }
    return stored, nn.ModuleDict(holders)


def use_modules(stored):
    found, (pairs, holders) = [], stored
    for (layer, shapes), (new, _) in zip(pairs, layers(), strict=True):
        assert repr(layer) == repr(new)
        new.load_state_dict(layer.float().state_dict())
        output = layer.eval()(*(wave(*shape, phase=place) for place, shape in enumerate(shapes)))
        found.append(output[0] if isinstance(output, tuple) else output)
    embedding, head = holders["list"]
    F.cross_entropy(head(embedding(labels(4))) + holders["more"]["bias"], labels(4, phase=1)).backward()
    return found + [parameter.grad for parameter in holders.parameters()]


RUNS = {
    "save": Run(tensors, use_tensors),
    "pickled-tensors": Run(tensors, use_tensors, "pickle"),
    "pickled-modules": Run(modules, use_modules, "pickle"),
    "quantized": Run(lambda: quantized().state_dict(), load_quantized),
    "pickled-quantized": Run(quantized, use_quantized, "pickle"),
    "pickled-training": Run(training_objects, use_training_objects, "pickle"),
    **{f"optimizer-{kind}": state_dicts(partial(optimized, kind), descend) for kind in OPTIMIZERS},
    "optimizer-adam-float16": state_dicts(partial(optimized, "adam", flow.float16), descend, 1e-2),
    "optimizer-sgd-bfloat16": state_dicts(partial(optimized, "sgd", flow.bfloat16), descend, 3e-2),
    **{f"schedule-{kind}": state_dicts(partial(scheduled, kind), follow, 1e-6) for kind in SCHEDULES},
    "scaler": state_dicts(lambda: (*optimized("sgd"), flow.amp.GradScaler(8.0, growth_interval=2)), descend_scaled),
    "scaler-static": state_dicts(lambda: (*optimized("sgd"), flow.amp.StaticGradScaler(8.0)), descend_scaled),
    "loader-shuffled": loader(lambda: data.DataLoader(range(20), 3, shuffle=True, num_workers=2)),
    "loader-stream": loader(lambda: data.DataLoader(Countdown(), 2)),
    "loader-stream-in-workers": loader(lambda: data.DataLoader(Countdown(), 2, num_workers=2)),
    "loader-shuffling-stream": loader(lambda: data.DataLoader(Shuffling(), 2, num_workers=2), epochs=1),
    "graph-unscheduled": state_dicts(lambda: [Step(half_text_model(), True, False, scheduled=False)], call, 2e-2),
    "runtime-bfloat16-training-cpu": runtime_state(half_text_model, "cpu", True, False, is_traced_again=True),
    "runtime-assorted-inference-cpu": runtime_state(Assorted, "cpu", False, False),
    "graph": state_dicts(lambda: [Step(image_model(), trains=True, amp=True)], call, 2e-2),
    **{
        f"runtime-{name}-{'training' if trains else 'inference'}-{device}": runtime_state(model, device, trains, amp)
        for name, model in {"image": image_model, "text": text_model}.items()
        for trains in (True, False)
        for device, amp in (("cpu", False), ("cuda", True))
    },
}
