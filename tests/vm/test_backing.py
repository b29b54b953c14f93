"""Each kind of backing on each device, and the thread that runs the transfers of files."""

import contextlib
import errno
import os
import signal
import sys
import threading
import time
import weakref

import pytest

import minitensor as flow
from minitensor.vm import io, runtime
from minitensor.vm.backing import FileBacking, OpenFile, SpillBacking
from minitensor.vm.io import FileTransfer, Span
from tests.support import run_python

DATA = bytes(n % 251 for n in range(10_000))


def on(device, data):
    tensor = flow.tensor(list(data), dtype=flow.uint8).to(device)
    return tensor, runtime.plain_executor(tensor.device).span(tensor.data_ptr(), len(data), tensor)


@pytest.fixture(params=["host", "spill", "direct", "file"])
def backing(request, plain, tmp_path, fresh_spill, monkeypatch):
    monkeypatch.setattr(io, "STAGE_BYTES", 1000)
    flow.remat.set_spill(page_cache=request.param != "direct")
    if request.param == "file":
        (path := tmp_path / "data").write_bytes(b"abc" + DATA + b"def")
        with path.open("rb") as stream:
            return FileBacking(OpenFile(stream.fileno(), str(path)), 3, len(DATA))
    backing = (runtime.plain_executor(plain).host_backing if request.param == "host" else SpillBacking)(len(DATA))
    backing.write(on(plain, DATA)[1]).start().wait()
    return backing


@pytest.mark.parametrize("is_started", [False, True])
def test_any_part_comes_back_to_the_device(backing, plain, is_started):
    (tensor, span), done = on(plain, bytes(2502)), []
    transfer = backing.read(span.part(1, 2500), 77)
    if is_started:
        transfer.start(lambda: done.append(threading.current_thread()))
    transfer.wait(), transfer.wait()
    assert bytes(tensor.tolist()) == b"\0" + DATA[77:2577] + b"\0"
    assert done == [threading.current_thread()] * is_started


@pytest.mark.parametrize("nbytes", [0, 1, 1000, 1001, 2000, 9995])
def test_chunks_run_through_a_part(backing, nbytes):
    chunks = [bytes(chunk) for chunk in backing.chunks(5, nbytes, 1000)]
    assert chunks == [DATA[5 : 5 + nbytes][start : start + 1000] for start in range(0, nbytes, 1000)]


def test_calls_that_move_only_some_of_their_bytes_lose_none(monkeypatch):
    read, write = os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda file, views, position: read(file, [views[0][:999]], position))
    monkeypatch.setattr(os, "pwrite", lambda file, view, position: write(file, view[:777], position))
    assert bytes(on("cpu", DATA)[0].offload().load().tolist()) == DATA


def test_a_spill_file_that_is_cut_short_is_an_error_and_no_wrong_value():
    x = flow.ones(5000).offload()
    extent = x._storage.vm.memory.backing._extent
    os.ftruncate(extent.descriptor, extent.position + 100)
    with pytest.raises(OSError, match="cut short"):
        x.load()
    assert x.is_offloaded()


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("call", ["pwrite", "preadv"])
def test_each_write_and_read_may_fail_in_turn_and_nothing_is_lost(no_budget, monkeypatch, call, error):
    real, left = getattr(os, call), 0

    def failing(*arguments):
        nonlocal left
        if not (left := left - 1):
            raise error(errno.EIO, "Input/output error")
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    for turn in range(1, 7):
        left, xs = 0, [flow.full([2048], float(n)).to("cpu+remat") for n in range(6)]
        left, failures = turn, 0
        for x in xs:
            for step in (flow.remat.evict, flow.Tensor.neg_):
                try:
                    step(x)
                except error:
                    failures += 1
                    step(x)
        assert (failures, [x.unique().tolist() for x in xs]) == (1, [[-n] for n in range(6)])


def test_a_failed_write_gives_its_space_back_while_its_error_is_held(monkeypatch, fresh_spill):
    kept, write = flow.ones(1).offload(), os.pwrite
    descriptor = kept._storage.vm.memory.backing._extent.descriptor
    before = os.fstat(descriptor).st_blocks
    monkeypatch.setattr(os, "pwrite", lambda *arguments: write(*arguments) and os.write(-1, b""))
    with pytest.raises(OSError, match="cannot move") as held:
        flow.ones(1 << 18).offload()
    assert held and os.fstat(descriptor).st_blocks <= before


def test_the_next_chunk_is_read_on_another_thread_while_this_one_is_in_use(monkeypatch):
    (backing := SpillBacking(len(DATA))).write(Span.over(memoryview(bytearray(DATA)))).wait()
    read, here, ahead = os.preadv, threading.current_thread(), threading.Event()
    monkeypatch.setattr(os, "preadv", lambda *args: (threading.current_thread() is here or ahead.set(), read(*args))[1])
    chunks = backing.chunks(0, 2000, 1000)
    first = next(chunks)
    assert ahead.wait(60)
    assert (bytes(first), bytes(next(chunks))) == (DATA[:1000], DATA[1000:2000])


def test_an_error_on_the_thread_is_raised_by_the_wait_and_the_thread_goes_on():
    tried = threading.Event()
    failing = FileTransfer(lambda: os.write(-1, b"")).start()
    FileTransfer(tried.set).start()
    assert tried.wait(60)
    with pytest.raises(OSError, match="Bad file descriptor"):
        failing.wait()


def test_a_transfer_that_failed_at_its_wait_is_not_tried_again_behind_the_callers_back():
    go_on, passed, tries = threading.Event(), threading.Event(), []
    FileTransfer(go_on.wait).start()
    with pytest.raises(OSError, match="Bad file descriptor"):
        FileTransfer(lambda: (tries.append(1), os.write(-1, b""))).start().wait()
    FileTransfer(passed.set).start(), go_on.set()
    assert passed.wait(60) and tries == [1]


@pytest.mark.parametrize("end", [FileTransfer.wait, FileTransfer.cancel])
def test_ctrl_c_is_raised_only_once_the_thread_has_left_the_bytes(end):
    begun, runs, main = threading.Event(), [], threading.get_ident()

    def work():
        begun.set()
        while sys._current_frames()[main].f_code.co_name not in ("complete", "abandon"):
            time.sleep(0.01)
        time.sleep(0.02), signal.pthread_kill(main, signal.SIGINT), time.sleep(0.05), runs.append(1)

    transfer = FileTransfer(work).start()
    assert begun.wait(60)
    with pytest.raises(KeyboardInterrupt):
        end(transfer)
    assert runs == [1]


def test_cancel_skips_what_is_queued_sees_out_what_has_begun_and_hides_its_error():
    begun, go_on, passed, log = threading.Event(), threading.Event(), threading.Event(), []
    first = FileTransfer(lambda: (begun.set(), go_on.wait(60), time.sleep(0.05), log.append(1), os.write(-1, b"")))
    first.start(lambda: log.append("done"))
    second, _ = FileTransfer(lambda: log.append(2)).start(), FileTransfer(passed.set).start()
    assert begun.wait(60)
    second.cancel(), go_on.set(), first.cancel()
    assert log == [1] and passed.wait(60) and log == [1]
    with pytest.raises(RuntimeError, match="cancelled"):
        second.wait()


def test_a_wait_does_not_queue_behind_other_transfers():
    go_on, log = threading.Event(), []
    first = FileTransfer(lambda: log.append(go_on.wait(60))).start()
    FileTransfer(lambda: log.append("second")).start().wait()
    go_on.set(), first.wait()
    assert log == ["second", True]


@pytest.mark.parametrize("ending", ["cancelled", "never started", "failed"])
def test_a_transfer_that_has_ended_holds_nothing(backing, plain, ending, monkeypatch, without_gc):
    tensor, span = on(plain, DATA)
    monkeypatch.setattr(os, "preadv", lambda *_: os.write(-1, b""))
    owner, transfer = weakref.ref(tensor), backing.read(span)
    del tensor, span
    if ending != "never started":
        transfer.start()
    with contextlib.suppress(OSError):
        transfer.wait() if ending == "failed" else transfer.cancel()
    assert owner() is None


def test_the_thread_goes_on_during_a_kernel():
    x, runs, interval = flow.ones(512, 512), [], sys.getswitchinterval()
    x @ x
    sys.setswitchinterval(1000)  # so only a kernel that lets go of the GIL gives the thread a turn
    try:
        FileTransfer(lambda: None).start()  # making the thread is a turn too
        FileTransfer(lambda: runs.append(1)).start()
        assert any((x @ x, runs)[1] for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)


def test_a_finalizer_may_wait_for_a_transfer_that_was_running_at_exit():
    code = """
        import os, signal, threading, time
        from minitensor.vm.io import FileTransfer
        class Last:
            def __del__(self, write=os.write):
                self.transfer.wait(), write(1, b"done")
        signal.alarm(200)
        last, begun = Last(), threading.Event()
        last.transfer = FileTransfer(eval("lambda: (begun.set(), sleep(0.1))", dict(begun=begun, sleep=time.sleep)))
        last.transfer.start(), begun.wait()
    """
    assert run_python(code) == "done"


def test_with_no_thread_to_be_had_the_wait_does_the_work(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(io._thread, "_jobs", None)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    runs = []
    FileTransfer(lambda: runs.append(1)).start().wait()
    assert runs == [1]


def test_a_forked_child_finds_each_transfer_whole_or_not_begun_and_has_a_thread_of_its_own():
    code = """
        import os, signal, threading, time
        from minitensor.vm.io import FileTransfer
        signal.alarm(60)
        begun, log = threading.Event(), []
        first = FileTransfer(lambda: (log.append("a"), begun.set(), time.sleep(0.1), log.append("b"))).start()
        second = FileTransfer(lambda: log.append("c")).start()
        begun.wait()
        if not (child := os.fork()):
            signal.alarm(60), first.wait(), second.wait()
            FileTransfer((ran := threading.Event()).set).start(), ran.wait()
            print(*log, flush=True), os._exit(0)
        os.waitpid(child, 0)
    """
    assert run_python(code) == "a b c\n"
