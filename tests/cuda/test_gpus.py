import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import minitensor as flow
from minitensor.vm import runtime
from minitensor.vm.executor import prepared
from tests.support import assert_same, run_python


def test_names_of_devices():
    assert flow.device("cuda", 1) is flow.device("cuda:1") is flow.device(1)
    assert (flow.device("cuda").type, flow.device("cuda").index, flow.device("cuda:7").index) == ("cuda", None, 7)
    assert (str(flow.device(0)), repr(flow.device(0))) == ("cuda:0", "device(type='cuda', index=0)")
    assert pickle.loads(pickle.dumps(flow.device(2))) is flow.device(2)


@pytest.mark.parametrize("name", [("cuda:",), ("cuda:-1",), ("cuda:01",), ("cuda:0", 0), ("gpu",), ("cpu:1",), (-1,)])
def test_bad_names(name):
    with pytest.raises(RuntimeError, match="there is no device"):
        flow.device(*name)


def test_importing_loads_nothing_of_cuda():
    code = """
        import sys, minitensor as flow
        flow.device("cuda"), flow.cuda.manual_seed_all(0), flow.cuda.empty_cache(), flow.Generator("cuda")
        heavy = [name for name in sys.modules if name.split(".")[0] in ("numba", "numba_cuda", "cuda")]
        print(heavy, "minitensor_kernels.cuda" in sys.modules, flow.cuda.is_initialized())
    """
    assert run_python(code) == "[] False False\n"


def test_a_mistyped_choice_of_driver_is_an_error(monkeypatch):
    monkeypatch.setenv("MINITENSOR_CUDA", "emulate")
    with runtime.using_driver(None):
        assert not flow.cuda.is_available()
        with pytest.raises(RuntimeError, match="MINITENSOR_CUDA is 'emulate'"):
            flow.ones(1, device="cuda")


def test_the_emulator_is_never_chosen_silently(monkeypatch, recwarn):
    monkeypatch.delenv("MINITENSOR_CUDA", raising=False)
    with runtime.using_driver(None):
        if flow.cuda.is_available():
            assert type(runtime.cuda.driver()).__name__ == "BindingsDriver"
            return
        assert flow.cuda.device_count() == 0
        assert not recwarn
        for use in (flow.cuda.init, flow.ones(1).cuda, flow.ones(1).pin_memory, flow.cuda.current_device):
            with pytest.raises(RuntimeError, match=r"(?i)install|driver|GPU"):
                use()


def test_a_forked_child_is_told_what_to_do(cuda):
    code = """
        import os, minitensor as flow
        x = flow.empty(2, device="cuda")
        if not os.fork():
            for use in (x.cpu, lambda: flow.empty(2, device="cuda")):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error), flow.cuda.is_available(), flow.ones(1).item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "True False 1.0\n" * 2


def test_each_thread_has_its_current_gpu(emulate):
    emulate(devices=2, capability=(7, 5))
    assert (flow.cuda.is_available(), flow.cuda.device_count(), flow.cuda.current_device()) == (True, 2, 0)
    with flow.cuda.device(1), ThreadPoolExecutor(1) as pool:
        assert flow.empty(1, device="cuda").device is flow.device("cuda:1")
        assert flow.empty(1, device="cuda").new_empty(1, device=0).device is flow.device("cuda:0")
        assert pool.submit(flow.cuda.current_device).result() == 0
    assert flow.cuda.current_device() == 0
    assert flow.cuda.get_device_capability(1) == (7, 5)
    assert flow.cuda.get_device_name() == flow.cuda.get_device_properties("cuda:0").name
    with pytest.raises(RuntimeError, match="no device 'cuda:2': the driver sees 2 GPUs"):
        flow.cuda.set_device(2)
    with pytest.raises(ValueError, match="synchronize: expected a cuda device"):
        flow.cuda.synchronize("cpu")


def test_events(cuda):
    start, end = flow.cuda.Event(enable_timing=True), flow.cuda.Event(enable_timing=True)
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(flow.cuda.Event())
    start.record()
    flow.ones(4, device=cuda)
    end.record()
    end.synchronize()
    assert end.query()
    assert start.elapsed_time(end) > 0


@pytest.mark.parametrize("pooling", [False, True])
def test_memory_counters(emulate, pooling, without_gc):
    emulate(pooling=pooling, total_memory=8 << 20)
    kept, dropped = flow.empty(100, device="cuda"), flow.ones(1000, device="cuda")
    del dropped
    assert (flow.cuda.memory_allocated(), flow.cuda.max_memory_allocated(0)) == (512, 4608)
    assert flow.cuda.memory_reserved() == (2 << 20 if pooling else 512)
    flow.cuda.reset_peak_memory_stats()
    assert flow.cuda.memory_stats()["allocated_bytes.all.peak"] == 512
    assert "cuda:0" in flow.cuda.memory_summary()
    with pytest.raises(flow.cuda.OutOfMemoryError, match="cuda:0 is out of memory"):
        flow.empty(3 << 20, device="cuda")
    del kept
    for _ in range(3):  # each needs the block of the last
        flow.empty(5 << 18, device="cuda")[:4].fill_(1)
    flow.cuda.empty_cache()
    free, total = flow.cuda.mem_get_info()
    assert (flow.cuda.memory_reserved(), total - free) == (0, 16)


def test_a_seed_gives_the_same_numbers_on_both_devices(cuda):
    flow.manual_seed(3)
    expected = flow.rand(8)
    flow.cuda.manual_seed_all(3)
    state = flow.cuda.get_rng_state()
    assert_same(flow.rand(8, device=cuda).cpu(), expected)
    flow.cuda.set_rng_state(state)
    assert_same(flow.rand(8, device=cuda).cpu(), expected)
    assert_same(flow.rand(8, device=cuda, generator=flow.Generator("cuda").manual_seed(3)).cpu(), expected)


@pytest.mark.parametrize(("owner", "default"), [(flow.backends.cudnn, True), (flow.backends.cuda.matmul, False)])
def test_changing_a_tf32_switch_forgets_prepared_calls(owner, default, monkeypatch):
    assert owner.allow_tf32 is default
    flow.ones(1)
    monkeypatch.setattr(owner, "allow_tf32", not default)
    assert owner.allow_tf32 is not default
    assert not prepared
    with pytest.raises(TypeError, match="True or False"):
        owner.allow_tf32 = "no"


def test_backward_runs_without_autocast():
    x, seen = flow.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(flow.amp.is_autocast_enabled("cpu")))
    with flow.autocast("cpu"):
        x.backward(flow.ones(2))
    assert seen == [False]


def test_the_older_name_of_autocast(cuda):
    with flow.cuda.amp.autocast():
        assert flow.amp.is_autocast_enabled("cuda")
        assert flow.amp.get_autocast_dtype("cuda") is flow.half


def test_waiting_for_an_event_reports_a_bad_index_from_before_it(cuda):
    x, event = flow.ones(3, device=cuda), flow.cuda.Event()
    x[[9]]
    event.record()
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        event.synchronize()
    event.record()
    event.synchronize()
    assert x.sum().item() == 3


def test_labels_on_another_device_are_refused_by_the_loss(cuda):
    with pytest.raises(RuntimeError, match=r"cross_entropy: .* cuda:0 and cpu"):
        flow.nn.functional.cross_entropy(flow.ones(2, 3, device=cuda), flow.tensor([0, 1]))
