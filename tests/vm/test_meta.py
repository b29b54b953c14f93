"""The meta device, and the default device."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.utils.checkpoint import checkpoint
from minitensor.utils.data import DataLoader, random_split
from tests import nets
from tests.graph.support import Training, mlp, rows
from tests.support import bits, run_python

META, CPU = flow.device("meta"), flow.device("cpu")
NO_VALUES = "a meta tensor has no values"

LARGE_STEP = """
    import resource, minitensor as flow
    from minitensor import nn
    from minitensor_kernels.cpu import compiler

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with flow.device("meta"):
        layer = nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True)
        model = nn.Sequential(nn.Embedding(50000, 4096), nn.TransformerEncoder(layer, 24), nn.Linear(4096, 50000))
        tokens = flow.randint(50000, (8, 2048))
    del layer
    weights = sum(x.nbytes for x in model.parameters())
    optimizer, scaler = flow.optim.AdamW(model.parameters()), flow.amp.GradScaler()
    for _ in range(2):
        optimizer.zero_grad()
        with flow.autocast("meta", flow.float16):
            logits = model(tokens)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        assert logits.dtype is flow.float16
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        del logits, loss
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(weights >> 30, round(flow.meta.memory_allocated() / weights, 2), flow.meta.max_memory_allocated() >> 30 > 100)
    kernels = [kernel for kernel in compiler._addresses if kernel.builder != "build_shortcut"]
    print(flow.cpu.max_memory_allocated() < 4096, grown < 50_000, len(kernels))
"""


def test_a_model_of_many_gigabytes_trains_in_no_memory_and_compiles_nothing():
    assert run_python(LARGE_STEP).splitlines() == ["19 4.0 True", "True True 0"]


def test_it_counts_the_bytes_that_the_cpu_would_hold(without_gc):
    def held(device, memory):
        start, counts = memory.memory_allocated(), []
        model = nets.residual_net(2).to(device)
        optimizer, (images, labels) = flow.optim.Adam(model.parameters()), nets.batch(device)
        loss = nn.functional.cross_entropy(model(images), labels)
        for stage in (lambda: None, loss.backward, optimizer.step, optimizer.zero_grad):
            stage()
            counts.append(memory.memory_allocated() - start)
        return counts

    assert held("meta", flow.meta) == held("cpu", flow.cpu)
    flow.meta.reset_peak_memory_stats()
    start = flow.meta.memory_allocated()
    flow.empty(1 << 40, dtype=flow.uint8, device="meta")
    assert (flow.meta.max_memory_allocated() - start, flow.meta.memory_allocated()) == (1 << 40, start)


def test_what_a_meta_tensor_tells():
    x = flow.ones(2, 3, device="meta")
    assert (x.is_meta, x.is_cpu, x.is_cuda, x.device.type, x.device.index) == (True, False, False, "meta", None)
    assert x[1].data_ptr() == x.untyped_storage().data_ptr() == 0 and x.untyped_storage().nbytes() == 24
    assert not flow.ones(1).is_meta and flow.device("meta:0") is META
    assert repr(x) == "tensor(..., device='meta', size=(2, 3))"
    assert f"{x.sum().long()}" == "tensor(..., device='meta', size=(), dtype=minitensor.int64)"
    assert (x * flow.tensor(2.0)).is_meta and x[flow.tensor([1])].is_meta and x.copy_(flow.ones(3)) is x
    with pytest.raises(RuntimeError, match="same device, but found meta and cpu"):
        x + flow.ones(3)
    with pytest.raises(ValueError, match="expected a cuda device"):
        flow.cuda.memory_allocated("meta")


READS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": flow.Tensor.tolist,
    "numpy": flow.Tensor.numpy,
    "array": np.asarray,
    "cpu": flow.Tensor.cpu,
    "larger than any memory": lambda x: x.new_empty(1 << 50).cpu(),
    "remat": lambda x: x.to("cpu+remat"),
    "copy_": lambda x: flow.ones(3).copy_(x),
    "storage": lambda x: x.untyped_storage().cpu(),
    "index": lambda x: flow.ones(3)[x.long()[0]],
    "listed": lambda x: flow.tensor([x, x]),
    "save": lambda x: flow.save(x, io.BytesIO()),
}


@pytest.mark.parametrize("device", ["meta", "meta+remat"])
@pytest.mark.parametrize("read", READS)
def test_its_values_cannot_be_read(read, device, no_budget):
    with pytest.raises(NotImplementedError, match=NO_VALUES):
        READS[read](flow.ones(3, device=device))


def test_its_memory_cannot_be_shared():
    x = flow.ones(3, device="meta")
    for share in (np.from_dlpack, flow.utils.dlpack.to_dlpack):
        with pytest.raises(BufferError, match="no memory to share"):
            share(x)
    with pytest.raises(RuntimeError, match="only plain CPU tensors"):
        x.pin_memory()


def test_a_refused_save_leaves_the_old_file(tmp_path):
    flow.save(flow.ones(1), path := tmp_path / "x")
    with pytest.raises(NotImplementedError, match=NO_VALUES):
        flow.save({"real": flow.ones(2), "meta": flow.ones(2, device="meta")}, path)
    assert flow.load(path).tolist() == [1]


@pytest.mark.parametrize("device", ["meta", "meta+remat"])
def test_tensors_can_be_copied_loaded_and_offloaded_there(plain, device, tmp_path, no_budget):
    x = flow.ones(4, 3, device=plain).t()
    flow.save(x, tmp_path / "x")
    there = x.to(device)
    loaded = [flow.load(tmp_path / "x", map_location=device, mmap=mmap) + 1 for mmap in (False, True)]
    for y in (there, *loaded, copy.deepcopy(there), pickle.loads(pickle.dumps(there)), flow.tensor(there)):
        assert (y.device, y.shape) == (flow.device(device), (3, 4))
    assert there.stride() == (1, 3) and there.offload().is_offloaded()
    with pytest.raises(RuntimeError, match="offloaded"):
        there + 1
    assert (there.load() + 1).is_meta


def test_hooks_checkpoints_and_the_recorder_work_there(without_gc):
    model, (images, labels) = nets.residual_net(2).to("meta"), nets.batch("meta")

    def peak(forward):
        model.zero_grad()
        with flow.utils.memory.Recorder(model) as recorder:
            nn.functional.cross_entropy(forward(), labels).backward()
        assert all(x.grad.is_meta for x in model.parameters())
        return recorder.peak

    def offloaded():
        with flow.autograd.graph.save_on_cpu():
            return model(images)

    def in_segments():
        return flow.utils.checkpoint.checkpoint_sequential(model, len(model), images)

    assert max(peak(offloaded), peak(in_segments)) < peak(lambda: model(images))


DRAWS = {
    "layer": lambda x: nn.Linear(2, 2, device=x.device),
    "randint": lambda x: flow.randint(9, (2,), device=x.device, generator=flow.default_generator),
    "dropout": nn.functional.dropout,
    "attention": lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "checkpoint": lambda x: checkpoint(nn.functional.dropout, x).sum().backward(),
    "graph": lambda x: nn.Graph.trace(nn.functional.dropout)(x.detach()),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_there_do_not_change_later_ones(draw):
    expected = flow.rand(3, generator=flow.manual_seed(0)).tolist()
    flow.manual_seed(0)
    DRAWS[draw](flow.ones(1, 2, 2, device="meta", requires_grad=True))
    assert flow.rand(3).tolist() == expected


def test_a_budget_can_be_tried_there(no_budget):
    with flow.device("meta+remat"):
        model, x = nn.Sequential(*(nn.Tanh() for _ in range(64))), flow.ones(1 << 28, requires_grad=True)
    flow.remat.set_budget("12GB")
    model(x).sum().backward()
    stats = flow.remat.stats("meta")
    assert stats.floor <= stats.peak <= 12 << 30 and stats.evictions > 40 and stats.replays > 40
    with pytest.raises(flow.OutOfMemoryError, match=r"meta\+remat is out of memory"):
        x.new_empty(4 << 30)


@pytest.mark.parametrize("has_amp", [False, True])
def test_a_graph_trains_there(has_amp):
    graph = Training(mlp().to("meta"))
    if has_amp:
        graph.config.enable_amp(True)
        graph.set_grad_scaler(flow.amp.GradScaler())
    for _ in range(2):
        loss = graph(*rows(4, "meta"))
    assert (loss.device, loss.shape, graph.step_was_skipped) == (META, (), False)


def test_a_graph_may_work_on_real_tensors_too(plain):
    model = nn.Linear(2, 5, device="meta")
    graph = nn.Graph.trace(lambda x: (x + 1, model((x / 255).to("meta"))))
    real, logits = graph(flow.ones(3, 2, device=plain))
    assert (real.tolist(), logits.device, logits.shape) == ([[2, 2]] * 3, META, (3, 5))


# Modules


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def test_to_empty_gives_memory_and_keeps_parameters_and_ties(plain):
    with META:
        model = tied()
    model[0].bias.requires_grad_(False)
    parameters, wanted = list(model.parameters()), tied().to(plain)
    assert model.to_empty(device=None) is model
    assert model.to_empty(device=plain, recurse=False)[0].weight.is_meta
    model.to_empty(device=plain).load_state_dict(wanted.state_dict())
    assert all(x is y for x, y in zip(model.parameters(), parameters, strict=True))
    assert model[2].weight is model[0].weight and not model[0].bias.requires_grad
    assert bits(model.state_dict().values()) == bits(wanted.state_dict().values())


def test_assign_gives_a_meta_model_the_tensors_themselves():
    model, state = tied().to("meta"), tied().state_dict()
    with pytest.warns(UserWarning, match="lost; pass assign=True") as warned:
        model.load_state_dict(state)
    assert model[0].weight.is_meta and warned[0].filename == __file__
    model.load_state_dict(state, assign=True)
    assert [x.data_ptr() for x in model.state_dict().values()] == [x.data_ptr() for x in state.values()]
    assert model[2].weight is model[0].weight and model[0].weight.requires_grad


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize(("built_on", "count"), [("meta", 1), ("cpu", 2)])
def test_assign_brings_along_a_counter_that_old_weights_lack(plain, built_on, count, has_hook):
    model, state = tied().to(built_on), tied().to(plain).state_dict()
    model(flow.ones(2, 3, device=built_on))
    del state["1.num_batches_tracked"]
    if has_hook:  # with which modules load one by one
        model.register_load_state_dict_post_hook(lambda module, keys: None)
    model.load_state_dict(state, assign=True)
    model(flow.ones(2, 3, device=plain))
    assert (model[1].num_batches_tracked.device, model[1].num_batches_tracked.item()) == (plain, count)


def test_a_graph_says_that_assign_has_left_its_optimizer_behind():
    graph = Training(model := mlp().to("meta"))
    model.load_state_dict(mlp().state_dict(), assign=True)
    with pytest.raises(nn.graph.TraceError, match=r"assign=True\), make a new optimizer"):
        graph(*rows(4))


def test_a_meta_model_with_loading_code_of_its_own_can_be_assigned_to():
    model, state = tied().to("meta"), tied().state_dict()
    model[1].register_load_state_dict_pre_hook(lambda *arguments: None)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(state | {"2.bias": flow.ones(4)}, assign=True)
    assert all(x.is_meta for x in model.state_dict().values())
    model.load_state_dict(state, assign=True)
    assert bits(model.state_dict().values()) == bits(state.values()) and model[2].weight is model[0].weight


def test_a_state_with_meta_tensors_leaves_a_real_model_alone():
    model, state = tied(), tied().state_dict()
    before = bits(model.state_dict().values())
    with pytest.raises(RuntimeError, match=r'"2\.bias" is a meta tensor'):
        model.load_state_dict(state | {"2.bias": flow.ones(3, device="meta")})
    assert bits(model.state_dict().values()) == before


# The default device


@pytest.fixture
def set_default():
    yield flow.set_default_device
    flow.set_default_device(None)


def test_blocks_nest_and_prevail_over_the_setting(set_default):
    with pytest.raises(KeyError), META as entered:
        with CPU:
            assert flow.zeros(1).is_cpu
        assert entered is flow.get_default_device() is META
        raise KeyError
    assert flow.get_default_device() is CPU
    with CPU:
        set_default("meta")
        assert flow.zeros(1).is_cpu
    assert flow.zeros(1).is_meta and flow.zeros(1, device="cpu").is_cpu
    with pytest.raises(RuntimeError, match="no device 'gpu'"):
        set_default("gpu")
    seen = []
    (thread := threading.Thread(target=lambda: seen.append(flow.get_default_device()))).start()
    thread.join()
    assert (flow.get_default_device(), seen) == (META, [CPU])


def test_a_gpu_as_the_default(cuda, set_default):
    set_default("cuda")
    assert flow.get_default_device() is cuda is nn.Linear(2, 2)(flow.tensor([1.0, 2.0])).device


def test_the_data_pipeline_stays_on_the_cpu():
    def batches():
        flow.manual_seed(0)
        part = random_split([(np.full(2, n), n) for n in range(9)], [6, 3])[0]
        return [(x.tolist(), y.tolist()) for x, y in DataLoader(part, batch_size=2, shuffle=True)]

    expected = batches()
    with META:
        assert batches() == expected


def test_a_checkpoint_reruns_with_the_default_of_its_first_run():
    def run(x):
        return x * flow.ones(3)

    x, y = flow.ones(3, device="meta", requires_grad=True), flow.ones(3, requires_grad=True)
    on_cpu = checkpoint(run, y).sum()
    with META:
        on_meta = checkpoint(run, x).sum()
        on_cpu.backward()
    on_meta.backward()
    assert x.grad.is_meta and y.grad.tolist() == [1, 1, 1]


def test_a_graph_follows_the_default_at_each_call():
    graph = nn.Graph.trace(lambda: flow.ones(2) + flow.tensor([1.0, 2.0]))
    with META:
        assert graph().is_meta
    assert graph().tolist() == [2, 3]
    with pytest.raises(nn.graph.TraceError, match="default device cannot be set"):
        nn.Graph.trace(lambda: flow.set_default_device("meta"))()
