"""What scripts written for PyTorch ask for in passing."""

import importlib

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.base import notices
from tests.support import assert_same

PATHS = """accelerator:is_available amp:GradScaler amp.autocast_mode:autocast amp.grad_scaler:GradScaler
autograd.function:Function autograd.grad_mode:inference_mode backends.cudnn:benchmark backends.mps:is_available
compiler:compile cuda:FloatTensor cuda.amp:autocast nn.functional:relu nn.init:zeros_ nn.modules:Linear
nn.modules.module:Module nn.modules.batchnorm:BatchNorm2d nn.parameter:Parameter nn.utils:clip_grad_norm_
optim.adamw:AdamW optim.lr_scheduler:StepLR optim.optimizer:Optimizer random:manual_seed serialization:load
utils.checkpoint:checkpoint utils.data.dataloader:default_collate utils.data.dataset:Subset utils.data.sampler:Sampler
utils.data.distributed:DistributedSampler vision.datasets:MNIST vision.models:resnet18"""


@pytest.fixture(autouse=True)
def _no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(notices, "given", set())


@pytest.fixture
def in_float64():
    flow.set_default_dtype(flow.float64)
    yield
    flow.set_default_dtype(flow.float32)


def test_submodules_import_by_pytorchs_paths():
    for path, name in (entry.split(":") for entry in PATHS.split()):
        module = importlib.import_module(f"minitensor.{path}")
        assert hasattr(module, name) and not hasattr(module, "no_such_name"), path


def test_inference_mode_is_a_context_and_a_decorator():
    x = flow.ones(2, requires_grad=True)
    with flow.inference_mode():
        assert not (x * 2).requires_grad
        with flow.inference_mode(mode=False):
            assert (x * 2).requires_grad
    for decorate in (flow.inference_mode, flow.inference_mode()):
        assert not decorate(lambda: x * 2)().requires_grad
    assert flow.is_grad_enabled()


def test_inference_mode_can_be_asked_for():
    asked = flow.is_inference_mode_enabled
    with flow.inference_mode(), flow.enable_grad():
        assert asked() and not flow.inference_mode(False)(asked)()
    assert flow.inference_mode(asked)() and not flow.no_grad(asked)() and not asked()


def test_a_tensor_as_a_subclass_shares_its_memory_and_gradient():
    class Mine(flow.Tensor):
        pass

    x = flow.ones(2, requires_grad=True)
    mine = x.as_subclass(Mine)
    (3 * mine).sum().backward()
    assert (type(mine), type(x), mine.data_ptr(), x.grad.tolist()) == (Mine, flow.Tensor, x.data_ptr(), [3, 3])
    with pytest.raises(TypeError, match="as_subclass"):
        x.as_subclass(list)


def test_the_old_storage_counts_elements():
    x = flow.ones(2, 3)
    storage = x[1].storage()
    assert (storage.size(), storage.nbytes(), storage.data_ptr()) == (6, 24, x.data_ptr())


def test_a_python_function_is_applied_in_place():
    x = flow.arange(4).view(2, 2)
    x.T[0].apply_({0: 7, 2: 9}.get)
    assert x.tolist() == [[7, 1], [9, 3]]
    with pytest.raises(RuntimeError, match="requires grad"):
        flow.ones(1, requires_grad=True).apply_(abs)


def default_typed():
    whole = flow.arange(3)
    made = [flow.zeros(2), flow.ones((2,)), flow.rand(2), flow.eye(2), flow.full([2], 0.5), flow.arange(0.5)]
    made += [flow.tensor([0.1]), flow.tensor([]), flow.Tensor(2), whole / 2, whole * 0.5, whole.exp()]
    return {x.dtype for x in [*made, nn.Linear(1, 1).weight]} | {flow.get_default_dtype()}


def test_the_default_dtype_reaches_calls_that_were_made_before(request):
    assert default_typed() == {flow.float32}
    request.getfixturevalue("in_float64")
    assert default_typed() == {flow.float64}
    assert flow.tensor(0.1).item() == 0.1 and flow.finfo().bits == 64
    assert (repr(flow.ones(1)), repr(flow.ones(1).float())) == (
        "tensor([1.])",
        "tensor([1.], dtype=minitensor.float32)",
    )
    with pytest.raises(TypeError, match="floating-point dtype"):
        flow.set_default_dtype(flow.int64)


def test_a_step_count_and_a_loss_scale_stay_float32(in_float64):
    weight = nn.Parameter(flow.ones(2))
    optimizer, scaler = flow.optim.Adam([weight], lr=0.5), flow.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert weight.tolist() == pytest.approx([0.5, 0.5]) and optimizer.state[weight]["step"].dtype is flow.float32


@pytest.mark.parametrize("name", ["uint8", "int8", "int16", "int32", "int64"])
def test_iinfo(name):
    ours, theirs = flow.iinfo(getattr(flow, name)), np.iinfo(name)
    assert (ours.min, ours.max, ours.bits, ours.dtype) == (theirs.min, theirs.max, theirs.bits, name)
    with pytest.raises(TypeError, match="iinfo"):
        flow.iinfo(flow.bool)


def test_the_accelerator_is_a_gpu_or_nothing(cuda, monkeypatch):
    assert flow.ones(1, device=flow.accelerator.current_accelerator()).get_device() == 0
    assert flow.ones(1).get_device() == -1
    monkeypatch.setattr(flow.accelerator, "is_available", lambda: False)
    assert flow.accelerator.current_accelerator() is None
    assert not flow.backends.mps.is_available() and not flow.backends.cudnn.is_available()


def test_matmul_precision_is_the_tf32_switch():
    for precision in ("medium", "high", "highest"):
        flow.set_float32_matmul_precision(precision)
        assert flow.get_float32_matmul_precision() == precision
        assert flow.backends.cuda.matmul.allow_tf32 == (precision != "highest")
    with pytest.raises(ValueError, match="'low'"):
        flow.set_float32_matmul_precision("low")


def test_the_old_constructors_and_type():
    x = flow.LongTensor([1, 2])
    assert (type(x), x.tolist(), x.type()) == (flow.Tensor, [1, 2], "torch.LongTensor")
    assert isinstance(x, flow.LongTensor) and not isinstance(x, (flow.FloatTensor, flow.cuda.LongTensor))
    assert (flow.FloatTensor(2, 3).shape, flow.BoolTensor().shape) == ((2, 3), (0,))
    for kind in (flow.float32, flow.FloatTensor, flow.Tensor, "torch.FloatTensor", "minitensor.FloatTensor"):
        assert x.type(kind).dtype is flow.float32
    with pytest.raises(TypeError, match="'float'"):
        x.type("float")
    with pytest.raises(RuntimeError, match="FloatTensor: cannot make a tensor on cuda"):
        flow.FloatTensor(1, device="cuda")


def test_a_type_names_a_device_too(cuda):
    x = flow.cuda.FloatTensor([1])
    assert (x.device, x.type()) == (cuda, "torch.cuda.FloatTensor")
    assert x.type(flow.FloatTensor).is_cpu and flow.ones(1).type(x.type()).is_cuda


def test_channels_last_changes_nothing_and_contiguous_format_is_obeyed():
    x, last, rows = (
        flow.randn(2, 3, 4, 5),
        {"memory_format": flow.channels_last},
        {"memory_format": flow.contiguous_format},
    )
    assert x.to(**last) is x and x.contiguous(**last) is x and (layer := nn.Conv2d(3, 1, 1)).to(**last) is layer
    turned = x.permute(0, 3, 1, 2)
    assert turned.is_contiguous(**last) and not x.is_contiguous(**last) and not turned.is_contiguous(**rows)
    for make in (flow.clone, flow.zeros_like, flow.rand_like, flow.Tensor.to, flow.Tensor.float, flow.Tensor.long):
        assert make(turned, **rows).is_contiguous()
        assert make(turned, memory_format=flow.preserve_format).stride() == turned.stride()
    assert_same(turned.clone(**rows), turned)
    with pytest.raises(RuntimeError, match="to: channels_last needs a tensor of 4 dimensions, not 3"):
        x[0].to(**last)
    with pytest.raises(TypeError, match="clone: memory_format"):
        x.clone(memory_format="channels_last")


def test_data_parallel_without_a_gpu_only_adds_its_prefix(monkeypatch):
    monkeypatch.setattr(type(flow.vm.runtime.cuda), "device_count", lambda self: 0)
    wrapped, x = nn.DataParallel(nn.Linear(2, 1), device_ids=[0, 1]), flow.ones(3, 2)
    assert list(wrapped.state_dict()) == ["module.weight", "module.bias"]
    assert_same(wrapped(x), wrapped.module(x))


def test_data_parallel_moves_the_module_and_its_inputs_to_one_gpu(cuda):
    wrapped = nn.DataParallel(nn.Identity(), device_ids=[0])
    assert nn.DataParallel(nn.Linear(1, 1), [cuda]).module.weight.device is cuda
    assert wrapped({"x": [flow.ones(1)]})["x"][0].device is cuda
    with pytest.raises(ValueError, match=r"one device, so device_ids cannot be \[0, 1\]"):
        nn.DataParallel(nn.ReLU(), [0, 1])


def test_a_graph_follows_the_default_dtype_and_is_never_laid_out_under_another(request, monkeypatch):
    (graph := nn.Graph.trace(lambda x: x / 2))(flow.arange(4))
    graph.enable_save_runtime_state_dict()
    state = graph.runtime_state_dict()
    request.getfixturevalue("in_float64")
    assert graph(flow.arange(4)).dtype is flow.float64
    with pytest.raises(RuntimeError, match="div: has outputs of other shapes or dtypes"):
        nn.Graph().load_runtime_state_dict(state)
    monkeypatch.setattr(flow.backends.cuda.matmul, "allow_tf32", True)
    with pytest.raises(RuntimeError, match="div: the default dtype has changed"):
        graph.runtime_state_dict()
