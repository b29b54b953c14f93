"""Addresses whose memory is committed on demand."""

import gc
import mmap
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from minitensor_kernels.cuda.driver import CudaError
from minitensor_kernels.cuda.emulator import EmulatedDriver
from tests.kernels.emulator.rig import Rig, kernel

GRANULE = 2 << 20
WRITE, READ = kernel("st.global.u32 [%x], 7;"), kernel("ld.global.u32 %r0, [%x];")


def reserved(granules, **options):
    rig = Rig(**options)
    reservation = rig.gpu.reserve(rig.gpu.properties.total_memory)
    assert reservation.commit(granules * GRANULE)
    return rig, reservation


@pytest.mark.parametrize("run_kernels", [True, False])
def test_sizes_are_rounded_up_and_move_one_way(run_kernels):
    reservation = Rig(run_kernels=run_kernels).gpu.reserve(8 * GRANULE - 1)
    assert (reservation.address % 512, reservation.size, reservation.committed) == (0, 8 * GRANULE, 0)
    commit, trim = reservation.commit, reservation.trim
    for change, size, granules in [(commit, 1, 1), (commit, 8 * GRANULE, 8), (commit, 0, 8), (trim, GRANULE + 1, 2)]:
        assert change(size) is not False
        assert reservation.committed == granules * GRANULE
    trim(5 * GRANULE)
    assert not commit(8 * GRANULE + 1)
    assert reservation.committed == 2 * GRANULE
    with pytest.raises(CudaError, match="negative"):
        trim(-GRANULE)


def test_commits_and_allocations_share_the_gpu():
    rig, reservation = reserved(2, total_memory=4 * GRANULE)
    assert rig.gpu.allocate(2 * GRANULE + 1) is None
    assert rig.gpu.allocate(GRANULE)
    assert not reservation.commit(3 * GRANULE + 1)
    assert rig.gpu.memory_info()[0] == GRANULE
    assert reservation.commit(3 * GRANULE)
    reservation.trim(1)
    assert rig.gpu.memory_info()[0] == 2 * GRANULE


def test_the_far_end_of_a_large_gpu_works():
    rig, reservation = reserved((80 << 30) // GRANULE, total_memory=80 << 30)
    start, last = reservation.address, reservation.address + (80 << 30) - 4
    rig.launch(WRITE, last)
    rig.gpu.copy(start, last, 4, "within", rig.stream)
    rig.launch(READ, start)
    assert rig.download(start, 1, np.int32).tolist() == [7]


@pytest.mark.parametrize("granules", [1, 2])
def test_an_access_past_the_committed_part_is_out_of_bounds(granules):
    rig, reservation = reserved(granules)
    reservation.trim(GRANULE)
    end = reservation.address + GRANULE
    rig.run(WRITE, end - 4)
    with pytest.raises(CudaError, match=f"out of bounds.*byte {GRANULE} of an allocation of {GRANULE}"):
        rig.run(WRITE, end)
    with pytest.raises(CudaError, match="out of bounds"):
        rig.gpu.clear(end - 4, 5, rig.stream)
    with pytest.raises(CudaError, match="out of bounds"):
        rig.download(end - 4, 5, np.uint8)


def test_a_commit_after_the_launch_is_too_late():
    rig, reservation = reserved(1)
    rig.launch(WRITE, reservation.address + GRANULE)
    assert reservation.commit(2 * GRANULE)
    with pytest.raises(CudaError, match="out of bounds"):
        rig.synchronize()
    rig.run(WRITE, reservation.address + GRANULE)


def test_a_trim_keeps_what_is_below_and_forgets_the_rest():
    rig, reservation = reserved(2)
    border = reservation.address + GRANULE
    with pytest.raises(CudaError, match="uninitialised"):
        rig.run(READ, border)
    rig.run(WRITE, border - 4)
    rig.run(WRITE, border)
    reservation.trim(GRANULE)
    assert reservation.commit(2 * GRANULE)
    assert rig.download(border - 4, 2, np.int32).tolist() == [7, -1]
    with pytest.raises(CudaError, match="uninitialised"):
        rig.run(READ, border)


@pytest.mark.parametrize("offset", [0, GRANULE])
def test_queued_work_forbids_a_trim_but_not_a_commit(offset):
    rig, reservation = reserved(2)
    rig.launch(WRITE, reservation.address + offset)
    assert reservation.commit(3 * GRANULE)
    with pytest.raises(CudaError, match="still needs"):
        reservation.trim(GRANULE)
    assert reservation.committed == 3 * GRANULE
    rig.synchronize()
    reservation.trim(GRANULE)


def test_a_reservation_is_not_freed_or_shared_like_an_allocation():
    driver = EmulatedDriver(devices=2)
    (rig, reservation), other = reserved(1, gpu=driver.gpu(0)), Rig(driver.gpu(1))
    with pytest.raises(CudaError, match="cannot free"):
        rig.gpu.free(reservation.address)
    with pytest.raises(CudaError, match="no access to a reservation of GPU 0"):
        other.gpu.copy(other.gpu.allocate(4), reservation.address, 4, "within", other.stream)
    for size in (0, 1 << 50):
        with pytest.raises(CudaError, match="cannot reserve"):
            rig.gpu.reserve(size)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_touched_pages_cost_main_memory_and_a_trim_returns_them():
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20

    gc.collect()
    before = resident_mib()
    rig, reservation = reserved((80 << 30) // GRANULE, total_memory=80 << 30)
    assert resident_mib() - before < 32
    rig.gpu.clear(reservation.address, 64 << 20, rig.stream)
    rig.synchronize()
    touched = resident_mib()
    reservation.trim(0)
    assert touched - resident_mib() > 96  # the bytes, and their marks


def test_the_pages_go_with_the_driver():
    rig, reservation = reserved(1)
    rig.launch(WRITE, reservation.address)
    (pages,) = map(weakref.ref, rig.gpu._machine.device_memory._reserved.values())
    del rig, reservation
    gc.collect()
    assert pages() is None
