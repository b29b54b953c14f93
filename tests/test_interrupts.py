"""Ctrl-C is never lost, and neither a signal's handler nor a fork can hang."""

import itertools
import signal
import sys

import pytest

import minitensor as flow
from minitensor.base import mode
from minitensor.memory import host
from minitensor.vm.remat import exclusion
from tests.support import run_python

SIGNALS_IN_FINALIZERS = """
    import signal, sys, threading, minitensor
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    finished, lock = [], threading.Lock()

    class Mortal:
        def __init__(self, number=None):
            self.number = number

        def __del__(self):
            self.number and signal.raise_signal(self.number)
            finished.append(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        mortals = [Mortal(), Mortal(), Mortal(number)]  # a list lets go of its last item first
        try:
            with lock:
                del mortals
            print("lost")
        except (KeyboardInterrupt, SystemExit) as error:
            print(repr(error), len(finished), lock.locked(), sys.gettrace())
"""


def test_what_a_handler_raises_in_a_finalizer_reaches_the_program_and_skips_no_other_finalizer():
    lines = run_python(SIGNALS_IN_FINALIZERS).splitlines()
    assert lines == ["KeyboardInterrupt() 2 False None", "SystemExit(143) 4 False None"]


def test_freeing_a_tensor_runs_no_python(plain, remat):
    tensors, called = [flow.ones(4, device=device) for device in (plain, remat)], []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    tensors.clear()
    sys.setprofile(None)
    assert not called


@pytest.fixture
def alarm_raises():
    def time_out(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    yield time_out
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("change", range(4))
def test_a_handler_that_raises_while_others_are_swapped_leaves_all_in_place(alarm_raises, monkeypatch, change):
    x, swap, changes = flow.ones(4, device="cpu+remat"), exclusion._signal.signal, []

    def interrupted(*arguments):
        changes.append(arguments)
        if len(changes) == change + 1:
            raise TimeoutError
        return swap(*arguments)

    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(exclusion._signal, "signal", interrupted)
        x + 1
    assert [*map(signal.getsignal, (signal.SIGINT, signal.SIGUSR1))] == [signal.default_int_handler, alarm_raises]
    assert (x + 1).tolist() == [2] * 4


def test_ctrl_c_is_not_hidden_by_another_handler_that_waited_with_it(alarm_raises):
    for first, second in [(signal.SIGINT, signal.SIGUSR1), (signal.SIGUSR1, signal.SIGINT)]:
        with pytest.raises(KeyboardInterrupt), exclusion.exclusively:
            signal.raise_signal(first), signal.raise_signal(second)


def test_a_block_whose_exit_was_cut_short_does_not_bring_its_outer_mode_back_later():
    with flow.no_grad():
        (abandoned := mode.using(inside="backward")).__enter__()
        mode.change(inside=None)
    del abandoned
    assert flow.is_grad_enabled()


def interrupt_at_call(number):
    calls = itertools.count()

    def hear(frame, event, _):
        if event == "call" and next(calls) == number:
            raise KeyboardInterrupt

    sys.setprofile(hear)


@pytest.mark.parametrize("kind", ["step", "clip", "decorated"])
def test_ctrl_c_anywhere_in_the_librarys_own_block_leaves_the_mode_as_it_was(kind):
    (weight := flow.ones(1, requires_grad=True)).sum().backward()
    work = {
        "step": flow.optim.SGD([weight]).step,
        "clip": lambda: flow.nn.utils.clip_grad_value_([weight], 1),
        "decorated": flow.no_grad()(flow.autocast("cpu")(weight.neg)),
    }[kind]
    work()
    before = mode.current()
    for number in itertools.count():
        try:
            interrupt_at_call(number)
            work()
        except KeyboardInterrupt:
            assert mode.current() is before
        else:
            break
        finally:
            sys.setprofile(None)
    assert number > 5


def test_a_handler_may_compute_in_the_middle_of_an_allocation():
    def handler():
        return (flow.ones(3) * 2).tolist(), flow.cpu.memory_allocated() >= 0, flow.cpu.empty_cache()

    assert host.allocator.under_lock(handler) == ([2, 2, 2], True, None)


def test_a_fork_waits_for_threads_in_whatever_order_they_nest_locks():
    code = """
        import os, signal, threading, time, minitensor as flow
        from minitensor.base import forking
        signal.alarm(60)
        for outer, inner in [(forking._locks[0], forking._locks[-1]), (forking._locks[-1], forking._locks[0])]:
            def nest():
                with outer:
                    inside.set(), time.sleep(0.05)
                    with inner:
                        pass
            inside = threading.Event()
            threading.Thread(target=nest).start(), inside.wait()
            if not (child := os.fork()):
                signal.alarm(60), os._exit(int(flow.ones(3, device="cpu+remat").sum().item()))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(code) == "3\n3\n"
