"""When one rank fails, the job ends. The others would sleep or wait for longer than the tests allow."""

import signal
import textwrap
import time
from pathlib import Path

import pytest

from tests.distributed import hosts
from tests.distributed.ranks import bare, launcher, run_job, run_ranks, started

JOIN, SLEEP, WAIT = "dist.init_process_group()", "time.sleep(600)", "dist.all_reduce(flow.ones(1))"


def script(first, on_rank_1, on_rank_0):
    return textwrap.dedent(f"""
        import os, sys, threading, time
        import minitensor as flow
        import minitensor.distributed as dist

        def the_last_act():
            {on_rank_1}

        {first}
        if flow.env.get_rank() == 1:
            the_last_act()
        else:
            {on_rank_0}
    """)


RAISE = "raise KeyError('lost')"
RAISED = ["rank 1 raised KeyError", "in the_last_act", "KeyError: 'lost'"]
FAILURES = {
    "raises": (bare, JOIN, RAISE, SLEEP, RAISED),
    "raises before MPI starts": (bare, "", RAISE, JOIN, RAISED),
    "raises beside a thread": (launcher, "threading.Timer(600, print).start()", RAISE, SLEEP, RAISED),
    "raises past another hook": (bare, f"{JOIN}; sys.excepthook = sys.__excepthook__", RAISE, SLEEP, RAISED),
    "calls exit": (bare, JOIN, "exit(1)", SLEEP, ["rank 1 called sys.exit(1)", "in the_last_act"]),
    "exits with 3": (bare, JOIN, "sys.exit(3)", SLEEP, ["rank 1 called sys.exit(3)", "in the_last_act"]),
    "raises SystemExit": (launcher, "", "raise SystemExit('no data')", SLEEP, ["no data", "in the_last_act"]),
    "raises SystemExit unwrapped": (bare, JOIN, "raise SystemExit(1)", SLEEP, ["rank 1 called sys.exit(1)"]),
    "exits with 0": (launcher, JOIN, "sys.exit(0)", WAIT, ["waits in all_reduce", "rank 1 called", "in the_last_act"]),
    "ends before MPI starts": (bare, "", "pass", f"{JOIN}; {WAIT}", ["waits in all_reduce", "rank 1 has ended"]),
    "is killed, and has a child": (bare, JOIN, "os.kill(os.getpid(), 9) if os.fork() else time.sleep(600)", WAIT, []),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_rank(name):
    start, first, on_rank_1, on_rank_0, signs = FAILURES[name]
    job = run_job(start(2), script(first, on_rank_1, on_rank_0), timeout=60)
    assert job.returncode == 3 if name == "exits with 3" else job.returncode != 0
    assert [sign for sign in signs if sign not in job.stderr] == [], job.stderr
    assert signs or "signal 9" in job.stdout


def test_a_rank_on_another_host():
    job = run_job(hosts.on_two_hosts(), script(JOIN, RAISE, WAIT), timeout=60)
    assert job.returncode != 0
    assert all(sign in job.stderr for sign in RAISED), job.stderr


def test_a_rank_may_leave_once_it_has_done_its_part():
    source = """
        import sys, time
        import minitensor as flow
        import minitensor.distributed as dist

        dist.init_process_group()
        try:
            sys.exit(5)
        except SystemExit as caught:
            assert caught.code == 5
        x = flow.ones(1 << 20)
        if dist.get_rank() == 1:
            dist.all_reduce(x, async_op=True)
            sys.exit()
        time.sleep(0.3)
        dist.all_reduce(x)
        print(x[-1].item())
    """
    assert run_ranks(2, source) == "2.0\n"


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def assert_all_end(pids):
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_ctrl_c():
    with started(launcher(2), script(f"{JOIN}; os.write(1, b'%d\\n' % os.getpid())", SLEEP, WAIT)) as job:
        pids = [int(job.stdout.readline()) for _ in range(2)]
        job.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in job.communicate(timeout=60)[1]
        assert job.returncode != 0
        assert_all_end(pids)
