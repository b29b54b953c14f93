"""Started transfers of a GPU, on the emulator, whose streams run only what something waits for."""

import errno
import os
import random
import threading

import pytest

import minitensor as flow
from minitensor.vm import io, runtime, streams
from minitensor.vm.backing import HostBacking, SpillBacking
from minitensor.vm.io import FileTransfer, Span

COUNT, NBYTES = 24, 1024


@pytest.fixture
def executor(emulate, fresh_spill):
    emulate()
    return runtime.plain_executor(flow.device("cuda", 0))


@pytest.fixture
def rows(executor):
    """Row n holds n, once the kernel that is queued has run."""
    return flow.arange(float(COUNT)).view(-1, 1).repeat(1, NBYTES // 4).cuda() * 1


@pytest.fixture(params=["pinned", "file"])
def either_place(request, executor, monkeypatch):
    monkeypatch.setattr(io, "STAGE_BYTES", NBYTES // 4 + 4)
    flow.remat.set_spill(host_limit=0 if request.param == "file" else None)


def let_the_thread_finish():
    FileTransfer((passed := threading.Event()).set).start()
    assert passed.wait(60)


def span_of(executor, row):
    return executor.span(row.data_ptr(), NBYTES)


def contents(backing):
    backing.read(Span.over(memory := memoryview(bytearray(NBYTES)))).wait()
    return set(memory.cast("f"))


def shuffled(items):
    return random.Random(0).sample(list(items), COUNT)


def test_kernels_and_the_host_run_ahead_of_dozens_of_transfers(executor, rows, monkeypatch):
    monkeypatch.setattr(streams, "_MOST_HELD_BYTES", NBYTES)
    executor.wait()
    for row in rows:
        executor.new_backing(NBYTES).write(span_of(executor, row)).start()
    rows * 2
    executor.gpu.synchronize_stream(executor.streams.compute)
    assert [executor.gpu.query_event(held.event) for held in executor.streams._started.values()] == [False] * COUNT


def test_only_transfers_that_keep_gpu_memory_alive_are_bounded(executor, rows):
    done = []
    for n, row in enumerate(rows[:6]):
        span = executor.span(row.data_ptr(), NBYTES, row if n % 2 else None)
        executor.new_backing(NBYTES).write(span).start(lambda n=n: done.append(n))
    assert done == [0, 1]


def test_transfers_may_be_waited_for_in_any_order(executor, rows, either_place):
    backings = [executor.new_backing(NBYTES) for _ in rows]
    writes = [backing.write(span_of(executor, row)).start() for backing, row in zip(backings, rows, strict=True)]
    for n, write in shuffled(enumerate(writes)):
        write.wait(), rows[n].fill_(-1)
    reads = [backing.read(span_of(executor, row)).start() for backing, row in zip(backings[::-1], rows, strict=True)]
    for n, read in shuffled(enumerate(reads)):
        read.wait(), rows[n].mul_(2)
    executor.gpu.synchronize_stream(executor.streams.compute)
    assert rows.tolist() == [[2 * n] * (NBYTES // 4) for n in reversed(range(COUNT))]
    assert [contents(backing) for backing in backings] == [{n} for n in range(COUNT)]


def test_a_cancelled_read_does_not_land_on_what_a_later_kernel_wrote(executor, rows, either_place):
    backing = executor.write_out(span_of(executor, rows[1]))
    backing.read(span_of(executor, rows[0])).start().cancel()
    rows[0].fill_(7)
    executor.gpu.synchronize_stream(executor.streams.compute)
    let_the_thread_finish()
    assert set(rows[0].tolist()) == {7}


def test_a_read_follows_the_kernels_before_it(executor, rows, either_place):
    backing = executor.write_out(span_of(executor, rows[1]))
    doubled = rows[2] * 2
    read = backing.read(span_of(executor, rows[2])).start()
    let_the_thread_finish(), read.wait()
    assert (set(doubled.tolist()), set(rows[2].tolist())) == ({4}, {1})


def test_the_thread_writes_to_the_file_with_two_buffers_and_holds_up_no_later_kernel(executor, rows, monkeypatch):
    monkeypatch.setattr(io, "STAGE_BYTES", 512)
    executor.wait(), runtime.cuda.pinned.reset_peaks()
    before, backing = runtime.cuda.pinned.statistics().live, SpillBacking(rows.nbytes)
    write = backing.write(executor.span(rows.mul_(2).data_ptr(), rows.nbytes)).start()
    rows * 2
    executor.gpu.record_event(later := executor.gpu.create_event(), executor.streams.compute)
    let_the_thread_finish()
    monkeypatch.delattr(os, "pwrite")
    write.wait()
    assert not executor.gpu.query_event(later) and runtime.cuda.pinned.statistics().peak_live == before + 2 * 512
    assert bytes(next(backing.chunks(0, rows.nbytes, rows.nbytes))) == rows.cpu().numpy().tobytes()


def test_values_go_to_the_file_only_past_the_hosts_limit(executor, without_gc):
    flow.remat.set_spill(host_limit="2KB")
    backings = [executor.new_backing(nbytes) for nbytes in (1024, 1025, 1024, 1)]
    assert [type(backing) for backing in backings] == [HostBacking, SpillBacking] * 2
    del backings[0]
    assert type(executor.new_backing(1024)) is HostBacking
    for count in (0, 5000):
        assert flow.arange(count).cuda().offload().load().tolist() == list(range(count))


@pytest.mark.parametrize("call", ["pwrite", "preadv"])
@pytest.mark.parametrize("turn", range(3))
def test_any_part_may_fail_and_nothing_is_lost(executor, rows, monkeypatch, call, turn):
    real, turns = getattr(os, call), iter(range(99))

    def failing(*arguments):
        if next(turns) == turn:
            raise OSError(errno.EIO, "Input/output error")
        return real(*arguments)

    flow.remat.set_spill(host_limit=0)
    monkeypatch.setattr(io, "STAGE_BYTES", rows.nbytes // 3)
    monkeypatch.setattr(os, call, failing)
    with pytest.raises(OSError, match="Input/output"):
        rows.offload().load()
    assert rows.offload().load()[:, -1].tolist() == list(range(COUNT))


def test_an_overlapping_move_needs_no_file(executor, rows, monkeypatch):
    flow.remat.set_spill(host_limit=0)
    monkeypatch.delattr(os, "pwrite")
    expected = rows.view(-1)[1:].tolist()
    executor.move(rows.data_ptr(), rows.data_ptr() + 4, rows.nbytes - 4)
    assert rows.view(-1)[:-1].tolist() == expected
