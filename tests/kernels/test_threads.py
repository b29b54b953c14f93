import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_same, run_python


def step(seed):
    """Touches every kernel family, at sizes that are shared among threads."""
    generator = flow.Generator().manual_seed(seed)
    x = flow.randn(6, 24, 40, 40, generator=generator, requires_grad=True)
    weight = flow.randn(80, 24, 3, 3, generator=generator, requires_grad=True)
    functional = flow.nn.functional
    y = functional.batch_norm(flow.conv2d(x, weight, padding=1), None, None, training=True).relu()
    rows = functional.max_pool2d(y, 2).flatten(1)
    loss = (rows @ rows.t()).mean() + rows.topk(3).values.sum()
    return loss, *flow.autograd.grad(loss, (x, weight))


@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_number_of_threads_changes_no_bit(threads, count):
    threads(1)
    expected = step(0)
    threads(count)
    for actual, wanted in zip(step(0), expected, strict=True):
        assert_same(actual, wanted)


def test_several_python_threads_compute_at_once(threads):
    threads(3)
    expected = [step(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for number, results in enumerate(pool.map(step, [*range(4)] * 4)):
            for actual, wanted in zip(results, expected[number % 4], strict=True):
                assert_same(actual, wanted)


def test_every_part_runs_exactly_once_in_many_short_jobs(threads):
    counters = flow.zeros(300_000, dtype=flow.int32)
    for count in (4, 2, 1, 5):
        threads(count)
        for _ in range(500):
            counters += 1
    assert_same(counters, np.full(300_000, 2000))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_take_a_share_of_the_work_and_then_sleep():
    output = run_python(
        """
        import os, pathlib, time
        import minitensor as flow

        before = set(os.listdir("/proc/self/task"))
        flow.set_num_threads(2)
        workers = set(os.listdir("/proc/self/task")) - before

        def states():
            return [pathlib.Path(f"/proc/self/task/{w}/stat").read_text().rpartition(")")[2].split() for w in workers]

        x = flow.ones(1500, 1500)
        while not sum(int(fields[11]) for fields in states()) > 5:  # ticks of user time
            x @ x
        while any(fields[0] != "S" for fields in states()):
            time.sleep(0.01)
        print(len(workers))
    """,
        env={"OMP_NUM_THREADS": 1},
    )
    assert output == "1\n"


def test_a_forked_child_computes_while_its_parent_is_busy():
    output = run_python("""
        import os, threading, warnings
        import minitensor as flow

        warnings.simplefilter("ignore", DeprecationWarning)
        flow.set_num_threads(3)
        x, done = flow.ones(400, 400), threading.Event()

        def keep_busy():
            while not done.is_set():
                (x @ x).sum()

        busy = threading.Thread(target=keep_busy)
        busy.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                x += 1  # the parent must not see this
                os._exit(int((x @ x).amin().item() != 1600))
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        busy.join()
        print((x @ x).amax().item())
    """)
    assert output == "400.0\n"


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_computes():
    output = run_python("""
        import threading
        import minitensor as flow

        x, started = flow.ones(700, 700), threading.Event()

        def forever():
            while True:
                x @ x
                started.set()

        threading.Thread(target=forever, daemon=True).start()
        print(started.wait())
    """)
    assert output == "True\n"


@pytest.mark.slow
def test_a_stage_may_have_more_arguments_than_the_stack_could_hold():
    """Those of all the tiles of a Fourier transform are one stage's: here 400 KB."""
    output = run_python("""
        import threading
        import minitensor as flow

        flow.set_num_threads(2)
        x = flow.randn(8192, 1024)
        results = [flow.fft.rfft(x)]  # which compiles, on a stack of the usual size
        threading.stack_size(256 << 10)
        thread = threading.Thread(target=lambda: results.append(flow.fft.rfft(x)))
        thread.start()
        thread.join()
        print(flow.equal(*results))
    """)
    assert output == "True\n"
