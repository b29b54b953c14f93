"""The work that is timed, written once for both frameworks. Each function sets up, and returns the step to time."""

import functools
import importlib
import os
import time
import timeit

import numpy as np
from safetensors.numpy import load_file

SMALL_OP_REPEATS = 2000
GPU_OP_REPEATS = 20


class Framework:
    def __init__(self, side):
        self.is_ours, self.channels_last = side == "minitensor", side in ("tuned", "compiled")
        self.compiles = side == "compiled"
        self.api = importlib.import_module("minitensor" if self.is_ours else "torch")

    def random(self, *shape, device="cpu"):
        return self.api.tensor(np.random.default_rng(0).standard_normal(shape, np.float32)).to(device)

    def counters(self, device):
        if not self.is_ours:
            return {"allocated": self.api.cuda.max_memory_allocated()} if device == "cuda" else {}
        return {"allocated": getattr(self.api, device).max_memory_allocated(), **vars(self.api.remat.stats())}

    def compiled(self, function):
        return self.api.compile(function, dynamic=False) if self.compiles else function

    def images(self, tensor):
        return tensor.contiguous(memory_format=self.api.channels_last) if self.channels_last else tensor

    def resnet50(self, weights_file):
        model = importlib.import_module("minitensor.vision.models" if self.is_ours else "tests.peers.resnet").resnet50()
        if weights_file:
            model.load_state_dict({name: self.api.from_numpy(array) for name, array in load_file(weights_file).items()})
        return model.to(memory_format=self.api.channels_last) if self.channels_last else model


def training_step(framework, batch, weights_file, device="cpu", autocast=False, saving=None):
    """Forward, cross-entropy, backward and a momentum update. The step returns its loss.

    `saving` is a budget in bytes, or "checkpoint" for each residual block.
    """
    api, model = framework.api, framework.resnet50(weights_file)
    if saving == "checkpoint":
        checkpoint = importlib.import_module(f"{api.__name__}.utils.checkpoint").checkpoint
        for block in (module for module in model.modules() if type(module).__name__ == "Bottleneck"):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    elif saving:
        api.remat.set_budget(saving)
    if device == "cuda" and framework.channels_last:
        api.backends.cudnn.benchmark = True
    place = f"{device}+remat" if isinstance(saving, int) else device
    optimizer = api.optim.SGD(model.to(place).parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)
    images, labels = framework.images(framework.random(batch, 3, 224, 224, device=place)), api.arange(batch).to(place)
    logits_of, dtype = framework.compiled(model), api.bfloat16 if autocast == "bfloat16" else None

    def step():
        optimizer.zero_grad()
        with api.autocast(device, dtype, enabled=bool(autocast)):
            loss = api.nn.functional.cross_entropy(logits_of(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def inference(framework, batch, weights_file, device="cpu"):
    """In a Graph, on our side. The step returns the size of the logits."""
    api, model = framework.api, framework.resnet50(weights_file).to(device).eval()
    logits_of = api.nn.Graph.trace(model) if framework.is_ours else framework.compiled(model)
    images = framework.images(framework.random(batch, 3, 224, 224, device=device))
    return api.no_grad()(lambda: logits_of(images).norm().item())


def parallel_step(framework, batch, weights_file):
    """`training_step` on one of several ranks, each with images and labels of its own."""
    api, rank, size = framework.api, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    api.distributed.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=size)
    model = framework.compiled(api.nn.parallel.DistributedDataParallel(framework.resnet50(weights_file)))
    optimizer = api.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)
    images = framework.images(framework.random(size, batch, 3, 224, 224)[rank].clone())
    labels = api.arange(batch) + rank * batch

    def step():
        optimizer.zero_grad()
        loss = api.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


class _Photos:
    """The same Pillow work on either side: decode, crop, resize and flip. Only `to_tensor` is the framework's."""

    def __init__(self, paths, to_tensor):
        self.paths, self.to_tensor = paths, to_tensor

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        with Image.open(self.paths[index]) as file:
            left, top, side = index % 100, index % 50, 200 + index % 125
            image = file.convert("RGB").crop((left, top, left + side, top + side))
        image = image.resize((224, 224), Image.Resampling.BILINEAR)
        return self.to_tensor(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if index % 2 else image), index


def _normalizing(framework, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    if framework.is_ours:
        transforms = importlib.import_module("minitensor.vision.transforms")
        return transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)])
    mean, std = (framework.api.tensor(values).view(3, 1, 1) for values in (mean, std))

    def to_tensor(image):  # in place wherever it can be, which is less work than torchvision does
        pixels = framework.api.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255).sub_(mean).div_(std)

    return to_tensor


def loading_epoch(framework, paths, batch, workers):
    """A whole epoch, so that no worker loads ahead during the other side's turn. The step returns a checksum."""
    data = importlib.import_module(f"{framework.api.__name__}.utils.data")
    photos = _Photos(paths, _normalizing(framework))
    loader = data.DataLoader(photos, batch, shuffle=True, num_workers=workers, persistent_workers=True)
    # Every page of every batch is read, as a model would read it.
    return lambda: sum((images[:, :, ::4, 0].sum((1, 2)) * labels).sum().item() for images, labels in loader)


def training_graph(api, model, budget=None, autocast=False, optimizer=None):
    class Training(api.nn.Graph):
        def build(self, inputs, labels=None):
            if labels is None:
                loss = self.model.loss(inputs)
            else:
                loss = api.nn.functional.cross_entropy(self.model(inputs), labels)
            loss.backward()
            return loss

    graph = Training(enable_get_runtime_state_dict=True)
    graph.model = model
    graph.add_optimizer(optimizer or api.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4))
    graph.config.set_memory_budget(budget)
    graph.config.enable_amp(bool(autocast), dtype=api.bfloat16 if autocast == "bfloat16" else api.float16)
    return graph


def graph_step(framework, batch, weights_file, device="cpu", autocast=False, budget=None):
    """`training_step`, in an nn.Graph."""
    api = framework.api
    graph = training_graph(api, framework.resnet50(weights_file).to(device), budget, autocast)
    images, labels = framework.random(batch, 3, 224, 224, device=device), api.arange(batch).to(device)
    return lambda: graph(images, labels).item()


def guarded_step(framework, trains, device):
    """A Graph's step at batch 1, which returns the seconds that it took to find and check its plan."""
    api, model = framework.api, framework.resnet50(None).to(device).train(trains)
    graph = training_graph(api, model) if trains else api.nn.Graph.trace(model)
    arguments = [framework.random(1, 3, 224, 224, device=device), api.arange(1).to(device)][: 1 + trains]
    find, seconds = graph._members.cache.find, []

    def timed_find(*keys):
        start = time.perf_counter()
        plan = find(*keys)
        seconds.append(time.perf_counter() - start)
        return plan

    def step():
        graph(*arguments).sum().item()
        return seconds.pop()

    graph._members.cache.find = timed_find
    return step


def graph_start(framework, trains, action, path=None, with_eager=False, depth=1):
    """Making a ResNet's Graph ready to run, by "compile" or "load"; or "save". `depth` multiplies its blocks."""
    api, models = framework.api, importlib.import_module("minitensor.vision.models")
    api.manual_seed(0)
    model = models.ResNet(models.Bottleneck, [depth * blocks for blocks in (3, 4, 6, 3)]).train(trains)
    graph = training_graph(api, model) if trains else api.nn.Graph.trace(model)
    graph.enable_save_runtime_state_dict()
    arguments = [framework.random(16, 3, 224, 224), api.arange(16)][: 1 + trains]
    graph.state_dict()  # which makes the optimizer's state, so that neither way is charged for that
    if action == "save":
        graph._compile(*arguments)

    def step():
        start = time.perf_counter()
        if action == "compile":
            graph._compile(*arguments)
            return sum(len(plan.layout.program.nodes) for plan in graph._members.cache.plans())
        if action == "save":
            return api.save(graph.runtime_state_dict(with_eager=with_eager), path)
        state = api.load(path)
        reading = time.perf_counter() - start
        graph.load_runtime_state_dict(state, warmup_with_run=False)
        return reading

    return step


def gpt_step(framework, layers, batch, length, dropout, budget=None, in_graph=False, device="cpu"):
    """The GPT-2 example's model, with AdamW. Every side starts from the same weights."""
    api, device = framework.api, f"{device}+remat" if budget else device
    peer = None if framework.is_ours else importlib.import_module("tests.peers.gpt2").under_pytorch()
    example = peer or importlib.import_module("examples.gpt2")
    model = example.GPT2(example.Config(layers, embd_pdrop=dropout, attn_pdrop=dropout, resid_pdrop=dropout))
    random = np.random.default_rng(0)
    for name, x in model.state_dict().items():
        if "ln_" not in name:
            x.copy_(api.from_numpy(random.standard_normal(tuple(x.shape), np.float32) / 50))
    if budget:
        api.remat.set_budget(budget)
    optimizer = api.optim.AdamW(model.to(device).parameters(), lr=1e-4)
    tokens = api.tensor(random.integers(0, 50257, (batch, length + 1))).to(device)
    if in_graph and framework.is_ours:
        graph = training_graph(api, model, optimizer=optimizer)
        return lambda: graph(tokens).item()
    loss_of = framework.compiled(model.loss)

    def step():
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _add_lora(api, model, rank):
    """Freeze the model, and give the attention's two products a low-rank term that trains."""

    class Adapted(api.nn.Module):
        def __init__(self, frozen):
            super().__init__()
            self.frozen, self.down = frozen, api.nn.Linear(frozen.in_features, rank, bias=False)
            self.up = api.nn.Linear(rank, frozen.out_features, bias=False)
            api.nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.frozen(x) + self.up(self.down(x))

    for block in model.requires_grad_(False).h:
        block.attn.c_attn, block.attn.c_proj = Adapted(block.attn.c_attn), Adapted(block.attn.c_proj)


def whole_model_step(framework, options):
    """A GPT with AdamW and clipping, built and trained on the plain device. It is minitensor's alone.

    The step returns the losses so far, and how many frozen weights have been seen in two places off the device.
    """
    api, example = framework.api, importlib.import_module("examples.gpt2")
    device, width, length = api.device(options.get("device", "cpu")), options["width"], options["length"]
    if not options.get("page_cache", True):
        api.remat.set_spill(page_cache=False)
    if options.get("budget"):
        api.remat.set_budget(options["budget"], devices=[device])
    api.manual_seed(0)
    with device:
        sizes = options["layers"], width // 64, width, length, options["words"]
        model = example.GPT2(example.Config(*sizes, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0))
        for embedding in (model.wte, model.wpe):
            api.nn.init.normal_(embedding.weight, std=0.02)
        if options.get("rank"):
            _add_lora(api, model, options["rank"])
        tokens = api.randint(options["words"], (options["batch"], length + 1))
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = api.optim.AdamW([{"params": trained, "clip_grad_max_norm": 1.0}], lr=1e-5)
    executor = importlib.import_module("minitensor.vm.runtime").executor_for(tokens.device)
    losses, backings = [], {x: set() for x in model.parameters() if not x.requires_grad}

    def eager(tokens):
        loss = model.loss(tokens)
        loss.backward()
        optimizer.clip_grad()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    train = training_graph(api, model, optimizer=optimizer) if options.get("in_graph") else eager

    def step():
        losses.append(train(tokens).item())
        for weight, seen in backings.items():
            seen.add(executor.backing_of(weight._storage.vm))
        return {"losses": losses, "rewritten": sum(len(seen - {None}) > 1 for seen in backings.values())}

    return step


def convolution(framework, which, batch, side, channels, filters, size, stride, groups=1):
    """One pass, on activations that lie as they do inside a network. Rearranging the weights is part of the time."""
    api = framework.api

    def activation(*shape):
        values = framework.images(framework.random(*shape))
        # Only an op's result lies channels-last in minitensor. The stem reads the user's own batch.
        return api.nn.functional.max_pool2d(values, 1) if framework.is_ours and shape[1] > 3 else values

    x = activation(batch, channels, side, side).requires_grad_(which == "input gradient")
    weight = framework.images(framework.random(filters, channels // groups, size, size)).requires_grad_(
        which == "weight gradient"
    )
    y = api.conv2d(x, weight, None, stride, size // 2, 1, groups)
    dy = activation(*y.shape)

    def step():
        if which == "forward":
            api.conv2d(x, weight, None, stride, size // 2, 1, groups)
        else:
            api.autograd.grad(y, x if which == "input gradient" else weight, dy, retain_graph=True)

    return step


def small_op(framework, statement):
    names = {"flow": framework.api, "a": framework.random(4, 4), "b": framework.random(4, 4)}
    names["leaf"] = framework.random(4, 4).requires_grad_()
    timer = timeit.Timer(statement, globals=names)
    return lambda: timer.timeit(SMALL_OP_REPEATS)


def gpu_op(framework, statement, shape, dtype):
    """Enough launches between two synchronisations that the GPU, and not the host, sets the pace."""
    api = framework.api
    a, b = (api.randn(shape, device="cuda").to(getattr(api, dtype)) for _ in range(2))
    timer = timeit.Timer(statement, globals={"flow": api, "a": a, "b": b})

    def step():
        timer.timeit(GPU_OP_REPEATS)
        api.cuda.synchronize()

    return step
