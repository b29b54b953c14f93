"""Tests that load the stand-in driver, and so are run in a child process, by test_bindings.py."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minitensor as flow
from minitensor.vm.runtime import using_driver
from minitensor_kernels.cuda import toolchain
from minitensor_kernels.cuda.bindings import BindingsDriver, driver_is_installed
from minitensor_kernels.cuda.driver import CudaError, CudaUnavailableError, Im2col, TensorMap
from tests.kernels.bindings.stand_in import StandIn
from tests.kernels.emulator.rig import Rig, kernel

NUMBERS = np.arange(64, dtype=np.int32)
MIB = 1 << 20
# x[i] += amount, by way of the shared memory at `offset`.
ADD = """
    mad.wide.u32 %d0, %i, 4, %x; ld.global.u32 %r0, [%d0];
    mov.u32 %r1, tile; cvt.u32.u64 %r2, %offset; add.u32 %r1, %r1, %r2; mad.lo.u32 %r1, %t, 4, %r1;
    st.shared.u32 [%r1], %r0; ld.shared.u32 %r0, [%r1];
    cvt.u32.u64 %r2, %amount; add.u32 %r0, %r0, %r2; st.global.u32 [%d0], %r0;
"""


@pytest.fixture(scope="session")
def library():
    return StandIn()


@pytest.fixture(autouse=True)
def machine(library):
    library.reset(devices=2)
    return library


@pytest.fixture(scope="session")
def add(library):
    binary = kernel(ADD, "x amount offset")
    return library.register(binary._replace(cubin=toolchain._assemble(binary.ptx, "sm_90")[0]))


@pytest.fixture
def gpu():
    return BindingsDriver().gpu(0)


def added(gpu, add, shared=128):
    rig = Rig(gpu)
    x = rig.upload(NUMBERS)
    rig.launch(add, x, 5, shared - 128, grid=2, shared=shared)
    return rig.download(x, 64, np.int32).tolist()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"version": 12080}, r"supports CUDA 12\.8.* need CUDA 13\.0.* release 580"),
        ({"init_fails_with": "NO_DEVICE"}, "no GPU.*CUDA_VISIBLE_DEVICES"),
        ({"devices": 0}, "no GPU.*CUDA_VISIBLE_DEVICES"),
        ({"all_fail_with": "STUB_LIBRARY"}, "stub.*LD_LIBRARY_PATH"),
        ({"init_fails_with": "SYSTEM_DRIVER_MISMATCH"}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH.*restarted"),
    ],
)
def test_an_unusable_driver_says_what_to_do(machine, state, message):
    machine.reset(**state)
    with pytest.raises(CudaUnavailableError, match=f"{message}.*MINITENSOR_CUDA=emulated"):
        BindingsDriver()


def test_an_old_driver_counts_as_installed_and_a_stub_does_not(machine):
    machine.reset(version=11040)
    assert driver_is_installed()
    assert not machine.started
    machine.reset(all_fail_with="STUB_LIBRARY")
    assert not driver_is_installed()


def test_the_oldest_gpu_is_sm_75(machine):
    machine.reset(capability=(7, 5))
    assert BindingsDriver().gpu(0).properties[1:3] == (7, 5)
    machine.reset(capability=(7, 0))
    with pytest.raises(CudaUnavailableError, match=r"Emulated sm_70, has compute capability 7\.0.* needs 7\.5"):
        BindingsDriver()


def test_gpus_describe_themselves_without_a_context(machine):
    driver = BindingsDriver()
    assert driver.device_count() == 2
    assert driver.gpu(1) is driver.gpu(1) is not driver.gpu(0)
    assert driver.gpu(1).properties == machine.gpus[1].properties
    assert not machine.retained
    for index in (-1, 2):
        with pytest.raises(CudaError, match=f"no GPU {index}"):
            driver.gpu(index)


def test_memory_is_counted_and_returned(gpu):
    total = gpu.properties.total_memory
    address = gpu.allocate(5 << 30)
    assert type(address) is int
    assert gpu.memory_info() == (total - (5 << 30), total)
    gpu.free(address)
    assert gpu.memory_info() == (total, total)
    with pytest.raises(CudaError, match=r"cuMemFree failed with CUDA_ERROR_INVALID_VALUE \(invalid value\)"):
        gpu.free(address)


def test_pinned_memory_is_returned(gpu):
    address = gpu.allocate_pinned(100)
    assert type(address) is int
    gpu.free_pinned(address)
    with pytest.raises(CudaError, match="cuMemFreeHost"):
        gpu.free_pinned(address)


@pytest.mark.parametrize("method", ["allocate", "allocate_pinned"])
def test_only_a_lack_of_memory_is_none(gpu, method):
    allocate = getattr(gpu, method)
    assert allocate(17 << 30) is None
    assert allocate(1 << 70) is None
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        allocate(0)


def test_copies_go_every_way_and_clear_counts_bytes(gpu):
    rig = Rig(gpu)
    x, y = rig.upload(NUMBERS), gpu.allocate(256)
    gpu.copy(y, x, 256, "within", rig.stream)
    gpu.clear(y + 8, 12, rig.stream)
    assert rig.download(y, 64, np.int32).tolist() == [0, 1, 0, 0, 0, *range(5, 64)]


@pytest.mark.parametrize("granule", [2 * MIB, 8 * MIB])
def test_a_reservation_grows_and_shrinks_by_granules(machine, granule):
    machine.reset(devices=2, granularity=granule, total_memory=(80 << 30) - 1)
    gpu = BindingsDriver().gpu(1)
    reservation, total = gpu.reserve(gpu.properties.total_memory), gpu.properties.total_memory
    assert type(reservation.address) is int
    assert (reservation.size, reservation.granularity, reservation.committed) == (80 << 30, granule, 0)
    commit, trim = reservation.commit, reservation.trim
    steps = [(commit, 1, 1), (commit, 9 * granule, 9), (commit, granule, 9), (trim, 20 * granule, 9)]
    for change, size, granules in [*steps, (trim, 3 * granule + 1, 4), (commit, 5 * granule, 5), (trim, 0, 0)]:
        assert change(size) is not False
        assert reservation.committed == total - gpu.memory_info()[0] == granules * granule
    with pytest.raises(CudaError, match="negative"):
        trim(-granule)


def test_work_crosses_the_granules_of_a_reservation_and_outlives_a_trim(gpu, add):
    rig, reservation = Rig(gpu), gpu.reserve(64 * MIB)
    x, y = (reservation.address + border - 128 for border in (2 * MIB, 4 * MIB))
    assert reservation.commit(2 * MIB)
    assert reservation.commit(16 * MIB)
    gpu.copy(x, rig.pinned(NUMBERS).ctypes.data, 256, "to_device", rig.stream)
    gpu.copy(y, x, 256, "within", rig.stream)
    rig.run(add, y, 5, 0, grid=2, shared=128)
    reservation.trim(4 * MIB + 1)
    assert rig.download(y, 64, np.int32).tolist() == [*range(5, 69)]


def test_a_hopeless_commit_creates_nothing(gpu, machine):
    assert not gpu.reserve(32 << 30).commit(17 << 30)
    assert not gpu.reserve(2 * MIB).commit(2 * MIB + 1)
    assert not machine.calls["cuMemCreate"]


@pytest.mark.parametrize("result", ["OUT_OF_MEMORY", "UNKNOWN"])
@pytest.mark.parametrize("call", [("cuMemCreate", 2), ("cuMemCreate", 4), ("cuMemMap", 4), ("cuMemSetAccess", 2)])
def test_a_commit_that_fails_midway_changes_nothing(gpu, machine, call, result):
    reservation = gpu.reserve(64 * MIB)
    assert reservation.commit(1)
    before, machine.planted[call] = gpu.memory_info(), result
    if result == "OUT_OF_MEMORY":
        assert reservation.commit(10 * MIB) is False
    else:
        with pytest.raises(CudaError, match=call[0]):
            reservation.commit(10 * MIB)
    assert (reservation.committed, gpu.memory_info()) == (2 * MIB, before)
    assert reservation.commit(10 * MIB)


@pytest.mark.parametrize("function", ["cuMemMap", "cuMemSetAccess", "cuMemUnmap"])
def test_a_reservation_survives_ctrl_c(gpu, monkeypatch, function):
    reservation, real = gpu.reserve(64 * MIB), getattr(gpu._cu, function)

    def interrupted(*arguments):
        monkeypatch.undo()
        real(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(gpu._cu, function, interrupted)
    with pytest.raises(KeyboardInterrupt):
        reservation.commit(10 * MIB) and reservation.trim(0)
    assert reservation.committed == 0
    assert reservation.commit(4 * MIB)
    assert gpu.memory_info()[0] == gpu.properties.total_memory - 4 * MIB


def test_a_refused_reservation_says_why(machine):
    for size in (-1, 0, 1 << 70):
        with pytest.raises(CudaError, match=r"negative|cuMemAddressReserve|cannot reserve"):
            BindingsDriver().gpu(0).reserve(size)
    machine.reset(granularity=None)
    with pytest.raises(CudaError, match=r"GPU 0.*does not support virtual memory management"):
        BindingsDriver().gpu(0).reserve(MIB)


def test_an_event_is_pending_until_it_is_waited_for(gpu):
    rig, event = Rig(gpu), gpu.create_event()
    rig.upload(NUMBERS)
    gpu.record_event(event, rig.stream)
    assert gpu.query_event(event) is False
    gpu.synchronize_event(event)
    assert gpu.query_event(event) is True
    gpu.destroy_event(event)
    with pytest.raises(CudaError, match="INVALID_HANDLE"):
        gpu.query_event(event)


@pytest.mark.parametrize("stream", [None, 1, 2])
def test_a_stream_waits_for_an_event(gpu, stream):
    first, second, event = Rig(gpu), Rig(gpu), gpu.create_event()
    second.stream = stream or second.stream
    x = first.upload(NUMBERS)
    gpu.record_event(event, first.stream)
    gpu.wait_event(second.stream, event)
    assert second.download(x, 64, np.int32).tolist() == NUMBERS.tolist()


def test_only_timing_events_are_timed(gpu, machine):
    stream = gpu.create_stream()
    start, end, plain = events = [gpu.create_event(timing) for timing in (True, True, False)]
    for event in events:
        gpu.record_event(event, stream)
    gpu.synchronize_stream(stream)
    expected = machine.gpus[0].elapsed_milliseconds(machine.handles[start][2], machine.handles[end][2])
    assert gpu.elapsed_milliseconds(start, end) == np.float32(expected)
    with pytest.raises(CudaError, match="cuEventElapsedTime"):
        gpu.elapsed_milliseconds(start, plain)


@pytest.mark.parametrize("shared", [128, 227 << 10])
def test_a_kernel_gets_its_arguments_and_its_shared_memory(gpu, add, shared):
    assert added(gpu, add, shared) == [*range(5, 69)]


@pytest.mark.parametrize(
    "layout",
    [
        TensorMap(4, (20, 9, 3), (96, 960), (8, 4, 2), swizzled=False),
        TensorMap(2, (64, 7, 5, 3), (128, 896, 4480), (64, 32), im2col=Im2col((-1, -2), (0, 1), (2, 3))),
    ],
    ids=["tiled", "im2col"],
)
def test_a_tensor_map_reaches_the_driver_field_by_field(gpu, machine, layout):
    x = gpu.allocate(1 << 14)
    assert gpu.encode_tensor_map(layout, x) == machine.gpus[0].encode_tensor_map(layout, x)
    with pytest.raises(CudaError, match=r"cuTensorMapEncode.*INVALID_VALUE"):
        gpu.encode_tensor_map(layout, x + 8)


def test_a_launch_past_the_opt_in_is_explained(gpu, add):
    with pytest.raises(CudaError, match="a kernel launch failed with CUDA_ERROR_INVALID_VALUE"):
        Rig(gpu).launch(add, 0, 0, 0, shared=49 << 10, opt_in=0)
    assert "CUDA error 12345" in str(gpu.explain(12345))


def test_a_refused_load_names_the_kernel(gpu, add):
    with pytest.raises(CudaError, match=r"cannot load probe, with 233472 bytes.*cuFuncSetAttribute"):
        gpu.load(add, 228 << 10)
    with pytest.raises(CudaError, match=r"cannot load probe.*INVALID_IMAGE"):
        gpu.load(add._replace(cubin=b"damaged"), 0)


def test_a_kernel_fault_is_raised_by_synchronising(gpu, add):
    with pytest.raises(CudaError, match="cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        Rig(gpu).run(add, gpu.allocate(4), 0, 0, shared=128)


def test_a_graph_is_replayed_on_another_stream_and_leaves_nothing(gpu, add, machine):
    rig, private = Rig(gpu), Rig(gpu)
    x, y = rig.upload(NUMBERS), gpu.allocate(256)

    def step():
        private.launch(add, x, 5, 0, grid=2, shared=128)
        gpu.copy(y, x, 256, "within", private.stream)
        gpu.clear(y, 8, private.stream)

    graph = gpu.capture(private.stream, step)
    assert type(graph) is int
    for _ in range(2):
        gpu.launch_graph(graph, rig.stream)
    gpu.destroy_graph(graph)
    assert rig.download(y, 64, np.int32).tolist() == [0, 0, *range(12, 74)]
    assert not machine.live("graph") | machine.live("executable")
    with pytest.raises(CudaError, match="cuGraphLaunch"):
        gpu.launch_graph(graph, rig.stream)


def test_finalisers_and_other_threads_do_not_spoil_a_capture(gpu, machine):
    event = gpu.create_event()

    def meddle():
        gpu.free(gpu.allocate(8))
        gpu.query_event(event)

    with ThreadPoolExecutor(1) as pool:
        graph = gpu.capture(gpu.create_stream(), lambda: (meddle(), pool.submit(meddle).result()))
    assert list(machine.live("executable")) == [graph]


@pytest.mark.parametrize(
    ("mishap", "error", "message"),
    [
        ("interrupt", KeyboardInterrupt, None),
        ("synchronise", CudaError, "cuStreamSynchronize.*CAPTURE_UNSUPPORTED"),
        ("hide_error", CudaError, "cuStreamEndCapture.*CAPTURE_INVALIDATED"),
        ("nest", CudaError, "cuStreamBeginCapture.*ILLEGAL_STATE"),
        ("exhaust", CudaError, "cuGraphInstantiate.*OUT_OF_MEMORY"),
    ],
)
def test_a_failed_capture_leaks_nothing_and_frees_the_stream(gpu, machine, mishap, error, message):
    rig = Rig(gpu)
    x = rig.upload(NUMBERS)

    def step():
        gpu.clear(x, 256, rig.stream)
        match mishap:
            case "interrupt":
                raise KeyboardInterrupt
            case "synchronise":
                rig.synchronize()
            case "hide_error":
                with contextlib.suppress(CudaError):
                    rig.synchronize()
            case "nest":
                gpu.capture(rig.stream, list)
            case "exhaust":
                machine.planted["cuGraphInstantiateWithFlags", 1] = "OUT_OF_MEMORY"

    with pytest.raises(error, match=message):
        gpu.capture(rig.stream, step)
    assert not machine.live("graph") | machine.live("executable")
    assert rig.download(x, 64, np.int32).tolist() == NUMBERS.tolist()


def test_a_second_thread_needs_no_preparation(gpu, add):
    assert added(gpu, add) == [*range(5, 69)]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(added, gpu, add).result() == [*range(5, 69)]


def test_two_gpus_take_turns_and_copy_between_them(machine, add):
    driver = BindingsDriver()
    first, second = Rig(driver.gpu(0)), Rig(driver.gpu(1))
    x, y, event = first.upload(NUMBERS), second.gpu.allocate(256), first.gpu.create_event()
    first.launch(add, x, 100, 0, grid=2, shared=128)
    first.gpu.record_event(event, first.stream)
    second.gpu.wait_event(second.stream, event)
    second.gpu.copy(y, x, 256, "within", second.stream)
    second.launch(add, y, 1000, 0, grid=2, shared=128)
    assert second.download(y, 64, np.int32).tolist() == [*range(1100, 1164)]
    assert [gpu.launches for gpu in machine.gpus] == [1, 1]
    with pytest.raises(CudaError, match="INVALID_HANDLE"):
        second.gpu.synchronize_stream(first.stream)


def test_a_call_leaves_the_threads_context_as_it_was(machine, add):
    driver = BindingsDriver()
    machine.contexts.stack.append(driver.gpu(0).entries.context)
    added(driver.gpu(1), add)
    driver.gpu(1).destroy_event(driver.gpu(1).create_event())
    with pytest.raises(CudaError):
        driver.gpu(1).allocate(0)
    with pytest.raises(TypeError):
        driver.gpu(1).clear(0, None, 0)
    assert machine.contexts.stack == [driver.gpu(0).entries.context]


def test_releasing_is_silent_once_the_driver_shuts_down(gpu, machine):
    stream, event, address, pinned = (
        gpu.create_stream(),
        gpu.create_event(),
        gpu.allocate(8),
        gpu.allocate_pinned(8),
    )
    reservation = gpu.reserve(4 * MIB)
    assert reservation.commit(4 * MIB)
    graph = gpu.capture(stream, list)
    machine.all_fail_with = "DEINITIALIZED"
    gpu.destroy_graph(graph)
    reservation.trim(0)
    gpu.record_event(event, stream)
    gpu.wait_event(stream, event)
    assert gpu.query_event(event)
    gpu.synchronize_event(event)
    gpu.synchronize_stream(stream)
    gpu.destroy_event(event)
    gpu.free(address)
    gpu.free_pinned(pinned)
    with pytest.raises(CudaError, match="DEINITIALIZED"):
        gpu.allocate(8)


@pytest.fixture
def in_use(machine):
    with using_driver(BindingsDriver()):
        yield


def test_ops_and_exports_leave_a_thread_with_no_context(machine, in_use):
    flow.ones(2, device="cuda:1").__dlpack__()
    assert machine.calls["cuCtxRecordEvent"]
    assert not machine.contexts.stack


def test_the_cache_makes_way_for_a_kernel(machine, in_use):
    flow.empty(64 * MIB, dtype=flow.uint8, device="cuda")
    machine.planted["cuModuleLoadData", machine.calls["cuModuleLoadData"] + 1] = "OUT_OF_MEMORY"
    assert flow.ones(2, device="cuda").tolist() == [1, 1]
    assert flow.cuda.memory_reserved() < 64 * MIB


@pytest.mark.parametrize("function", ["cuModuleLoadData", "cuLaunchKernelEx", "cuDevicePrimaryCtxRetain"])
def test_the_drivers_want_of_memory_is_the_usual_error(machine, in_use, function):
    machine.planted |= {(function, machine.calls[function] + later): "OUT_OF_MEMORY" for later in (1, 2)}
    with pytest.raises(flow.OutOfMemoryError):
        flow.ones(2, device="cuda")
