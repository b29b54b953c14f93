"""Started transfers of a GPU, on the emulator, whose streams run only what something waits for."""

import random

import pytest

import minitensor as flow
from minitensor.vm import runtime, streams
from minitensor.vm.io import Span

COUNT, NBYTES = 24, 1024


@pytest.fixture
def executor(emulate):
    emulate()
    return runtime.plain_executor(flow.device("cuda", 0))


@pytest.fixture
def rows(executor):
    """Row n holds n, once the kernel that is queued has run."""
    return flow.arange(float(COUNT)).view(-1, 1).repeat(1, NBYTES // 4).cuda() * 1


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


def test_transfers_may_be_waited_for_in_any_order(executor, rows):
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


def test_a_cancelled_read_does_not_land_on_what_a_later_kernel_wrote(executor, rows):
    backing = executor.write_out(span_of(executor, rows[1]))
    backing.read(span_of(executor, rows[0])).start().cancel()
    rows[0].fill_(7)
    executor.gpu.synchronize_stream(executor.streams.compute)
    assert set(rows[0].tolist()) == {7}
