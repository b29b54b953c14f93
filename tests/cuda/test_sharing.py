import ctypes
import weakref

import pytest

import minitensor as flow
from minitensor.utils.dlpack import to_dlpack
from minitensor.vm import runtime
from minitensor_kernels.cuda.emulator import EmulatedDriver


class Foreign:
    def __init__(self, tensor, **changes):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__ | changes


IMPORTS = [flow.from_dlpack, lambda x: flow.from_dlpack(to_dlpack(x)), lambda x: flow.as_tensor(Foreign(x))]


@pytest.mark.parametrize("share", IMPORTS)
def test_memory_is_shared_at_any_alignment(cuda, share):
    x = flow.arange(12.0).cuda()
    y = share(x[1::2])
    assert (y.device, y.stride(), y.data_ptr(), y._storage.data_ptr() % 16) == (cuda, (2,), x.data_ptr() + 4, 0)
    y.fill_(0)
    assert x.tolist() == [0, 0, 2, 0, 4, 0, 6, 0, 8, 0, 10, 0]
    assert (share(x[:0]).shape, share(x[:0]).device) == ((0,), cuda)


def test_bfloat16_crosses_by_dlpack(cuda):
    for device in ("cpu", cuda):
        y = flow.from_dlpack(flow.tensor([1.5], dtype=flow.bfloat16, device=device))
        assert (y.dtype, y.device, y.item()) == (flow.bfloat16, flow.device(device), 1.5)


def test_options_and_refusals(cuda):
    x = flow.ones(4, device=cuda)
    assert x.__dlpack_device__() == (2, 0)
    assert flow.from_dlpack(x.__dlpack__(dl_device=(1, 0))).numpy().tolist() == [1] * 4
    with pytest.raises(BufferError, match="cannot be shared"):
        x.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="a stream is"):
        x.__dlpack__(stream=0)
    flow.from_dlpack(capsule := to_dlpack(x))
    with pytest.raises(ValueError, match="used already"):
        flow.from_dlpack(capsule)
    assert not hasattr(x.cpu(), "__cuda_array_interface__")
    with pytest.raises(RuntimeError, match="read-only"):
        flow.as_tensor(Foreign(x, data=(x.data_ptr(), True))).zero_()


def test_a_consumer_stream_waits_for_our_kernels(cuda):
    gpu, x, seen = runtime.cuda.executor(cuda).gpu, flow.ones(4, device=cuda), flow.zeros(4, pin_memory=True)
    x.__dlpack__(stream=(theirs := gpu.create_stream()))
    gpu.copy(seen.data_ptr(), x.data_ptr(), 16, "to_host", theirs)
    gpu.synchronize_stream(theirs)
    assert seen.tolist() == [1] * 4


def test_our_kernels_wait_for_a_producer_stream(cuda):
    gpu, x = runtime.cuda.executor(cuda).gpu, flow.ones(4, device=cuda)
    flow.cuda.synchronize()
    gpu.clear(x.data_ptr(), 4 * ctypes.sizeof(ctypes.c_float), theirs := gpu.create_stream())
    assert flow.as_tensor(Foreign(x, stream=theirs)).tolist() == [0] * 4


def test_a_producer_lives_until_our_kernels_are_done(emulate, without_gc):
    emulate()
    producer = Foreign(flow.ones(4, device="cuda"))
    alive, result = weakref.ref(producer), flow.as_tensor(producer).clone()
    del producer
    assert alive()
    assert result.tolist() == [1] * 4
    assert not alive()


@pytest.mark.parametrize("lend", [lambda x: x.__dlpack__(stream=-1), lambda x: x.__cuda_array_interface__])
@pytest.mark.parametrize("is_offloaded", [False, True])
def test_lent_memory_is_not_reused_while_a_consumer_has_work_on_it(lend, is_offloaded):
    with runtime.using_driver(driver := EmulatedDriver(pooling=True)):
        gpu, x, seen = driver.gpu(0), flow.ones(4, device="cuda"), flow.zeros(4, pin_memory=True)
        flow.cuda.synchronize()
        lend(x)
        gpu.copy(seen.data_ptr(), address := x.data_ptr(), 16, "to_host", theirs := gpu.create_stream())
        x = x.offload() if is_offloaded else None
        successor = flow.full((4,), 7.0, device="cuda")
        assert (successor.data_ptr(), successor.tolist()) == (address, [7] * 4)
        gpu.synchronize_stream(theirs)
        assert seen.tolist() == [1] * 4


def test_a_generator_takes_its_state_from_a_gpu(cuda):
    state, expected = flow.get_rng_state().to(cuda), flow.rand(2).tolist()
    flow.set_rng_state(state)
    assert flow.rand(2).tolist() == expected
