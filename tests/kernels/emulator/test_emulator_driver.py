"""Streams, events, memory and the limits of a launch."""

import ctypes
import os
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

from minitensor_kernels.cuda import toolchain
from minitensor_kernels.cuda.driver import CudaError
from minitensor_kernels.cuda.emulator import EmulatedDriver, abi
from tests.kernels.emulator.rig import Rig, kernel
from tests.support import ROOT

NOTHING = kernel("")
DOUBLE = kernel("mad.wide.u32 %x, %i, 4, %x; ld.global.u32 %r0, [%x]; shl.b32 %r0, %r0, 1; st.global.u32 [%x], %r0;")
NUMBERS = np.arange(32, dtype=np.int32)


def mark(rig):
    event = rig.gpu.create_event(timing=True)
    rig.gpu.record_event(event, rig.stream)
    return event


def pipeline(missing=None, **options):
    """Upload, compute and download, each on a stream of its own."""
    gpu = EmulatedDriver(**options).gpu(0)
    up, compute, down = Rig(gpu), Rig(gpu), Rig(gpu)
    x = up.upload(NUMBERS)
    if missing != "upload":
        gpu.wait_event(compute.stream, mark(up))
    compute.launch(DOUBLE, x)
    gpu.wait_event(down.stream, mark(up if missing == "kernel" else compute))
    return down.download(x, 32, np.int32).tolist()


def test_a_missing_event_shows_when_work_is_held_back():
    assert pipeline() == pipeline("upload", lazy=False) == (2 * NUMBERS).tolist()
    assert pipeline("kernel") == NUMBERS.tolist()
    with pytest.raises(CudaError, match="uninitialised"):
        pipeline("upload")


def test_host_memory_is_touched_only_when_the_copy_runs():
    rig = Rig()
    source, target, x = rig.pinned(NUMBERS), rig.pinned(0 * NUMBERS), rig.gpu.allocate(128)
    rig.gpu.copy(x, source.ctypes.data, 128, "to_device", rig.stream)
    uploaded = mark(rig)
    rig.gpu.copy(target.ctypes.data, x, 128, "to_host", rig.stream)
    source[:] = 7
    rig.gpu.synchronize_event(uploaded)
    assert not target.any()
    rig.synchronize()
    assert (target == 7).all()


def test_a_wait_is_for_the_record_that_came_before_it():
    first = Rig()
    gpu, second, x = first.gpu, Rig(first.gpu), first.upload(NUMBERS)
    gpu.wait_event(second.stream, event := mark(first))
    gpu.clear(x, 128, first.stream)
    gpu.record_event(event, first.stream)
    gpu.destroy_event(event)
    assert second.download(x, 32, np.int32).tolist() == NUMBERS.tolist()


def test_polling_ends_and_timing_needs_both_events():
    rig = Rig()
    start, end = mark(rig), mark(rig)
    assert not rig.gpu.query_event(end)
    with pytest.raises(CudaError, match="not happened"):
        rig.gpu.elapsed_milliseconds(start, end)
    assert any(rig.gpu.query_event(end) for _ in range(10))
    assert rig.gpu.elapsed_milliseconds(start, end) >= 0
    with pytest.raises(CudaError, match="timing"):
        rig.gpu.elapsed_milliseconds(start, rig.gpu.create_event())


def test_memory_cannot_be_freed_under_queued_work():
    rig = Rig()
    gpu, source, x, y = rig.gpu, rig.pinned(NUMBERS).ctypes.data, rig.gpu.allocate(128), rig.gpu.allocate(8)
    gpu.copy(x, source, 128, "to_device", rig.stream)
    rig.launch(NOTHING, y + 4)
    releases = [(gpu.free, x), (gpu.free, y), (gpu.free_pinned, source)]
    for free, address in releases:
        with pytest.raises(CudaError, match="still needs"):
            free(address)
    rig.synchronize()
    for free, address in releases:
        free(address)
        with pytest.raises(CudaError, match="cannot free"):
            free(address)


def test_copies_are_checked():
    rig = Rig()
    x, pinned = rig.gpu.allocate(256), rig.pinned(NUMBERS).ctypes.data
    for message, arguments in [
        ("not pinned", (x, NUMBERS.ctypes.data, 128, "to_device", rig.stream)),
        ("not pinned", (pinned + 1, x, 128, "to_host", rig.stream)),
        ("out of bounds", (x + 129, pinned, 128, "to_device", rig.stream)),
        ("out of bounds", (x, pinned, 128, "within", rig.stream)),
        ("no stream", (x, pinned, 128, "to_device", 99)),
    ]:
        with pytest.raises(CudaError, match=message):
            rig.gpu.copy(*arguments)


def test_the_sides_of_a_copy_may_touch_but_not_overlap():
    rig = Rig()
    x = rig.upload(NUMBERS)
    for destination, source in [(x, x), (x + 63, x), (x, x + 63)]:
        with pytest.raises(CudaError, match="overlap"):
            rig.gpu.copy(destination, source, 64, "within", rig.stream)
    rig.gpu.copy(x + 64, x, 64, "within", rig.stream)
    assert rig.download(x, 32, np.int32).tolist() == 2 * [*range(16)]


def test_memory_is_counted_and_may_be_huge():
    rig = Rig(total_memory=5 << 30)
    x = rig.gpu.allocate(2**32 + 128)
    assert x % 256 == 0
    assert rig.gpu.allocate(1 << 30) is None
    rig.run(kernel("st.global.u8 [%x+4294967300], 9;"), x)
    assert rig.download(x + 2**32 + 3, 2, np.uint8).tolist() == [255, 9]
    rig.gpu.free(x)
    assert rig.gpu.memory_info() == (5 << 30, 5 << 30)


def test_region_numbers_wrap_round_the_live_ones(monkeypatch):
    monkeypatch.setattr(abi, "REGIONS", abi.REGIONS[:4])
    rig = Rig()
    kept = rig.upload(NUMBERS)
    for _ in range(20):
        rig.gpu.free(rig.gpu.allocate(8))
    rig.launch(DOUBLE, kept)
    assert rig.download(kept, 32, np.int32).tolist() == (2 * NUMBERS).tolist()


@pytest.mark.parametrize(
    ("binary", "most", "too_much"),
    [
        (NOTHING, {"grid": 1}, {"grid": 0}),
        (NOTHING, {"grid": 2**31 - 1}, {"grid": 2**31}),
        (NOTHING, {"grid": (1, 65535, 1)}, {"grid": (1, 65536, 1)}),
        (NOTHING, {"block": 1024}, {"block": 1025}),
        (NOTHING, {"block": (1, 1, 64)}, {"block": (1, 1, 65)}),
        (kernel("", attributes=".maxntid 128, 1, 1"), {"block": 128}, {"block": 129}),
        (kernel("", report="Used 226 registers"), {"block": 256}, {"block": 257}),
        (NOTHING, {"shared": 163 << 10}, {"shared": (163 << 10) + 1}),
        (NOTHING, {"shared": 50000, "opt_in": 50000}, {"shared": 50001, "opt_in": 50000}),
    ],
)
def test_limits(binary, most, too_much):
    rig = Rig(capability=(8, 0))
    rig.launch(binary, 0, **most)
    with pytest.raises(CudaError, match=r"cannot (launch|load) probe"):
        rig.launch(binary, 0, **too_much)
    assert rig.gpu.launches == 1


def test_code_for_a_newer_gpu_is_refused():
    with pytest.raises(CudaError, match="compiled for sm_80"):
        Rig(capability=(7, 5)).gpu.load(NOTHING, 0)


def test_a_launch_needs_its_own_context():
    driver = EmulatedDriver(devices=2)
    with pytest.raises(CudaError, match="context of GPU 1 is not current"):
        Rig(driver.gpu(1)).launch(NOTHING, 0, context=driver.gpu(0).entries.context)


def test_any_exception_in_a_launch_becomes_its_error(monkeypatch):
    rig = Rig()
    monkeypatch.setattr(rig.gpu, "_enqueue", lambda *arguments, kernels: 1 / 0)
    with pytest.raises(CudaError, match="ZeroDivisionError"):
        rig.launch(NOTHING, 0)


def test_threads_share_a_gpu():
    gpu, results = EmulatedDriver().gpu(0), []

    def work():
        rig = Rig(gpu)
        x = rig.upload(NUMBERS)
        for _ in range(20):
            rig.run(DOUBLE, x)
        results.append(rig.download(x, 32, np.int32).tolist())

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [(NUMBERS << 20).tolist()] * 4


def test_the_idle_gpu_only_counts():
    rig = Rig(run_kernels=False)
    for _ in range(3):
        rig.run(kernel("trap;"), rig.gpu.allocate(1 << 30))
    assert rig.gpu.launches == 3
    assert ctypes.string_at(rig.gpu.allocate_pinned(4), 4) == bytes(4)


def test_a_warm_cache_needs_no_compiler():
    Rig().run(NOTHING, 0)
    script = """if True:
        import sys
        from minitensor_kernels.cuda.emulator import program
        from tests.kernels.emulator.rig import Rig, kernel
        program.translate = None
        Rig().run(kernel(""), 0)
        assert not {"numba", "numba_cuda", "cuda.bindings"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PATH": ""}, check=True)


def test_every_architecture_that_ptxas_knows_is_emulated():
    """Kernels are built ahead of time by running a step on it."""
    pytest.importorskip("numba_cuda")
    known = {int(number) for number in re.findall(r"sm_(\d+)", toolchain._ptxas("--help").stdout)}
    assert known >= {75, 87, 103, 110, 121}
    for architecture in known:
        capability = divmod(architecture, 10)
        assert EmulatedDriver(capability=capability, run_kernels=False).gpu(0).properties[1:3] == capability
