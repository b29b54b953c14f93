import copy
import io
import pickle

import pytest

import minitensor as flow
from minitensor.utils.data import DataLoader
from minitensor.vm import io as vm_io
from minitensor.vm import runtime, streams
from minitensor.vm.streams import Streams
from tests.support import assert_same

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.t(),
    "gaps": lambda x: x[1:, ::2],
    "row": lambda x: x[1],
    "broadcast": lambda x: x[1].expand(5, 4),
    "single": lambda x: x[2, 3],
    "empty": lambda x: x[:0],
}


def grid():
    return flow.arange(12.0).view(3, 4)


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_go_both_ways(cuda, view, non_blocking):
    expected = view(grid()).clone()
    there = view(grid().pin_memory()).to(cuda, non_blocking=non_blocking)
    back = view(grid().cuda()).to("cpu", non_blocking=non_blocking)
    flow.cuda.synchronize()
    assert (there.device, there.stride(), back.stride()) == (cuda, expected.stride(), expected.stride())
    assert there.tolist() == back.tolist() == expected.tolist()
    assert back.is_pinned() == (non_blocking and expected.numel() > 0)


def test_a_channels_last_source(cuda):
    image = flow.nn.functional.max_pool2d(flow.randn(1, 2, 4, 4), 2)
    assert image._storage.vm.tag
    assert image.cuda().tolist() == image.tolist()


def test_a_large_tensor_goes_in_parts_and_pins_little(emulate, monkeypatch):
    emulate(devices=2)
    monkeypatch.setattr(vm_io, "STAGE_BYTES", 512)
    monkeypatch.setattr(streams, "_MOST_HELD_BYTES", 512)
    x = flow.arange(3000.0)
    assert_same(x.cuda().cuda(1).cpu(), x)
    assert runtime.cuda.pinned.statistics().peak_live <= 8 * 512


def test_gradients_cross_devices_and_dtypes(cuda):
    x, scale = flow.tensor([1.0, 2.0], dtype=flow.float64, requires_grad=True), flow.tensor(3.0, requires_grad=True)
    y = x.to(cuda, flow.float32) * scale
    assert (y.device, y.dtype) == (cuda, flow.float32)
    y.cpu().sum().backward()
    assert (x.grad.tolist(), x.grad.dtype, scale.grad.item(), scale.grad.is_cpu) == ([3, 3], flow.float64, 3, True)


def test_writes_across_devices(cuda):
    there, here, source = flow.zeros(3, 4, device=cuda), flow.zeros(2, 4), flow.ones(4, requires_grad=True)
    there[0], there[1] = [1, 2, 3, 4], grid()[2]
    here.copy_(there[:2])
    assert here.tolist() == [[1, 2, 3, 4], [8, 9, 10, 11]]
    there[2].copy_(source, non_blocking=True)
    there.backward(grid().cuda())
    assert source.grad.tolist() == [8, 9, 10, 11]


def test_mixed_devices_are_named(emulate):
    emulate(devices=2)
    x = flow.ones(2, device="cuda")
    for other in (flow.ones(2), flow.tensor(1.0, device="cuda:1")):
        with pytest.raises(RuntimeError, match=f"mul: .* same device, but found cuda:0 and {other.device}"):
            x * other
    with pytest.raises(RuntimeError, match=r"add_: .* cpu and cuda:0"):
        flow.tensor(1.0).add_(x[0])
    with pytest.raises(RuntimeError, match=r"cat: .* cuda:0 and cpu"):
        flow.cat([x, flow.ones(2)])
    with pytest.raises(RuntimeError, match=r"index_select: .* cpu and cuda:0"):
        flow.ones(2).index_select(0, flow.tensor([0], device="cuda"))
    with pytest.raises(RuntimeError, match="gradient on cpu does not fit a tensor on cuda:0"):
        x.grad = flow.ones(2)
    with pytest.raises(RuntimeError, match="on cuda:0, but its gradient is on cpu"):
        x.requires_grad_().backward(flow.ones(2))


@pytest.mark.parametrize("wait", [lambda y: flow.cuda.synchronize(), lambda y: y[0, 0].item(), flow.Tensor.cpu])
def test_a_bad_index_is_raised_at_the_next_wait_and_only_once(cuda, wait):
    x = grid().cuda()
    y = x.index_select(0, flow.tensor([0, 7]))
    with pytest.raises(IndexError, match="index_select: index 7 is out of bounds for dimension 0 with size 3"):
        wait(y)
    assert x.index_select(0, flow.tensor([2, 0])).tolist() == grid()[[2, 0]].tolist()


def round_trips():
    """Wrong unless copies wait for kernels, kernels for copies, and staging memory for its copy."""
    pair = [flow.full((4,), value).cuda() for value in (1.0, 2.0)]
    first, second = (pair[0] * pair[0]).tolist(), (pair[1] * pair[1]).to("cpu", non_blocking=True)
    queues = runtime.cuda.executor(pair[1].device).streams
    queues.gpu.synchronize_stream(queues.copying)  # and not the kernels' stream, which would hide a missing event
    return [first, second.tolist()]


def goes_right():
    try:
        return round_trips() == [[1] * 4, [4] * 4]
    except RuntimeError as error:
        assert type(error).__name__ == "CudaError"
        return False


@pytest.mark.parametrize("pooling", [False, True])
@pytest.mark.parametrize("skipped", [None, "compute", "copying"])
def test_the_events_in_both_directions_are_needed(emulate, monkeypatch, skipped, pooling):
    emulate(pooling=pooling)
    order = Streams.order

    def forgetful(self, earlier, *rest):
        if not skipped or earlier != getattr(self, skipped):
            order(self, earlier, *rest)

    monkeypatch.setattr(Streams, "order", forgetful)
    assert goes_right() == (skipped is None)


def test_holding_pinned_memory_is_needed(emulate, monkeypatch):
    emulate()
    monkeypatch.setattr(Streams, "_hold", lambda *arguments: None)
    assert not goes_right()


def test_a_pinned_source_outlives_its_tensor(cuda):
    sent = [flow.full((4,), value, pin_memory=True).cuda(non_blocking=True) for value in (1.0, 2.0)]
    assert [x.tolist() for x in sent] == [[1] * 4, [2] * 4]


def test_a_blocking_copy_lets_a_pinned_source_change(cuda):
    source = flow.ones(4).pin_memory()
    sent = source.cuda()
    source.zero_()
    assert sent.tolist() == [1] * 4


def test_what_is_still_arriving_may_be_sent_back(cuda):
    assert grid().cuda().to("cpu", non_blocking=True).cuda().tolist() == grid().tolist()


def test_pinning(cuda):
    x = flow.tensor([1.0, 2.0], pin_memory=True)
    assert (x.is_pinned(), x[1:].is_pinned(), x.clone().is_pinned(), x.pin_memory() is x) == (True, True, False, True)
    with pytest.raises(RuntimeError, match="only plain CPU tensors can be pinned"):
        x.cuda().pin_memory()
    (batch,) = DataLoader([{"x": (1, "a")}] * 2, batch_size=2, pin_memory=True)
    assert (batch["x"][0].is_pinned(), batch["x"][0].tolist(), batch["x"][1]) == (True, [1, 1], ["a", "a"])


def test_a_module_moves_in_place(cuda):
    model = flow.nn.BatchNorm2d(2)
    weight = model.weight
    weight.grad = flow.ones(2)
    assert model.cuda() is model
    assert model.weight is weight
    assert {x.device for x in (weight.grad, *model.state_dict().values())} == {cuda}
    model.cpu().bfloat16()
    assert (weight.dtype, weight.tolist(), model.num_batches_tracked.dtype) == (flow.bfloat16, [1, 1], flow.int64)


def test_reading_values(cuda):
    x = flow.tensor([1.5, 2.0], device="cuda")
    assert (repr(x), f"{x[0]:.2f}", x[1].item()) == ("tensor([1.5000, 2.0000], device='cuda:0')", "1.50", 2)
    assert flow.tensor(x).device is cuda
    assert x.numpy(force=True).tolist() == [1.5, 2]
    with pytest.raises(TypeError, match=r"cuda:0 tensor .* tensor\.cpu\(\)"):
        x.numpy()


def saved(value):
    flow.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


COPIERS = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: flow.load(saved(x))]


@pytest.mark.parametrize("copier", COPIERS)
def test_copies_keep_their_device_and_their_sharing(cuda, copier):
    x = grid().cuda()
    whole, row, here, nothing = copier([x, x[1], grid(), x[:0]])
    assert (whole.device, here.is_cpu, nothing.device, row.tolist()) == (cuda, True, cuda, [4, 5, 6, 7])
    assert row.data_ptr() == whole.data_ptr() + 16 != x.data_ptr() + 16


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize(("dtype", "third"), [(flow.float16, 0.333251953125), (flow.bfloat16, 0.333984375)])
def test_half_precision_values(copier, dtype, third):
    x = copier(flow.tensor([1 / 3, -2], dtype=dtype))
    assert (x.dtype, flow.tensor(x).dtype, x.tolist(), x[0].item()) == (dtype, dtype, [third, -2], third)
    assert repr(x) == f"tensor([ {third:.4f}, -2.0000], dtype={dtype})"


def test_numpy_refuses_bfloat16():
    with pytest.raises(TypeError, match="no bfloat16"):
        flow.ones(1).bfloat16().numpy()


def test_map_location(emulate):
    emulate(devices=2)
    data = saved([grid(), grid().cuda(1)]).getvalue()

    def places(map_location):
        loaded = flow.load(io.BytesIO(data), map_location)
        assert [x.tolist() for x in loaded] == [grid().tolist()] * 2
        return [str(x.device) for x in loaded]

    assert places(None) == places(lambda storage, name: None) == ["cpu", "cuda:1"]
    assert places("cuda") == places(lambda storage, name: storage.cuda()) == ["cuda:0", "cuda:0"]
    assert places({"cuda:1": "cuda:0"}) == ["cpu", "cuda:0"]
    emulate(devices=0)
    assert places("cpu") == places(lambda storage, name: storage) == ["cpu", "cpu"]
    with pytest.raises(RuntimeError, match="cuda:1; map_location='cpu'"):
        places(None)
