"""The thread pool, and the one parallel entry point.

The caller posts a kernel with a count of parts. Each thread has a run of those, the same from job to job, so it finds
in its cache what it wrote for the op before. It then claims what is left of the others' runs, so a worker that is
asleep or descheduled delays nobody.

One job runs at a time: a second Python thread that finds the pool busy does its own parts. Workers are native threads
that never take the GIL; they spin briefly between jobs, since the next op is usually microseconds away, and then sleep.
"""

import ctypes
import functools
import operator
import os
import threading

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import allowance, compiler, target
from minitensor_kernels.emit import Code, Value, Variable
from minitensor_kernels.layout import round_up

MAX_THREADS = 1024
_SPINS_BEFORE_SLEEP = 20_000  # about half a millisecond
_SPINS_FOR_A_YIELD = 1_024

# The pool's words, as byte offsets. Those that threads fight over have a cache line each.
_JOBS, _KERNEL, _ARGS, _PARTS, _TEAM, _WORKER_COUNT = 0, 8, 16, 24, 32, 40
_UNFINISHED, _BUSY, _THREADS = 64, 128, 192
# A thread's words, from the start of its own record. The first record is the caller's.
_POOL, _NUMBER, _ALARM, _ASLEEP, _UNCLAIMED, _RECORD_SIZE = 0, 8, 16, 24, 32, 64
_POOL_SIZE = _THREADS + _RECORD_SIZE * MAX_THREADS


def _atomic(code: Code, operation: str, address: Value, operand: Value | int) -> Value:
    pointer = code.pointer(address, emit.ir_type("int64"))
    return address.like(code.builder.atomic_rmw(operation, pointer, code.value(operand).ir, "seq_cst"))


def _read(code: Code, address: Value) -> Value:
    return address.like(code.builder.load_atomic(code.pointer(address, emit.ir_type("int64")), "acquire", 8))


def _pause(code: Code, spins: Variable) -> None:
    """Now and then it offers the core, which the thread that it waits for may be sharing."""
    spins.value += 1
    if target.host().is_x86:
        code.call("llvm.x86.sse2.pause", result=None)
    with code.when(spins.value % _SPINS_FOR_A_YIELD == 0):
        code.call("sched_yield", result="int32")


def _record(pool: Value, number: Value) -> Value:
    return pool + _THREADS + number * _RECORD_SIZE


def _run_unclaimed_parts(code: Code, pool: Value, number: Value) -> None:
    """Those of this thread's own run, and then those of the others', if the job has a run for it."""
    runs = _read(code, pool + _TEAM)
    with code.when(number < runs), code.loop(number, number + runs) as turn:
        owner = turn % runs
        unclaimed = _record(pool, owner) + _UNCLAIMED
        left = code.variable(_read(code, unclaimed))
        with code.as_long_as(lambda: left.value > 0):
            pointer = code.pointer(unclaimed, emit.ir_type("int64"))
            outcome = code.builder.cmpxchg(pointer, left.value.ir, (left.value - 1).ir, "seq_cst", "seq_cst")
            with code.when(pool.like(code.builder.extract_value(outcome, 1), "bool")):
                # The job cannot end while this part is unfinished, so its description is safe to read only now.
                kernel, args, parts, team = code.words(pool + _KERNEL, 4)
                code.call(kernel, args, parts * (owner + 1) // team - left.value, parts, result=None)
                _atomic(code, "sub", pool + _UNFINISHED, 1)
            left.value = _read(code, unclaimed)


def emit_parallel_call(code: Code, pool: Value, kernel: Value, args: Value, parts: Value) -> None:
    """Run `kernel(args, part, parts)` for every part, and wait for them all."""
    team = emit.least(_read(code, pool + _WORKER_COUNT) + 1, parts)
    shared = code.variable(False, "bool")
    with code.when(team > 1):
        shared.value = _atomic(code, "xchg", pool + _BUSY, 1) == 0
    with code.either(shared.value) as (with_the_pool, alone):
        with with_the_pool:
            for field, value in {_KERNEL: kernel, _ARGS: args, _PARTS: parts, _TEAM: team, _UNFINISHED: parts}.items():
                code.store(pool + field, value)
            with code.loop(0, team) as number:
                run = parts * (number + 1) // team - parts * number // team
                _atomic(code, "xchg", _record(pool, number) + _UNCLAIMED, run)
            _atomic(code, "add", pool + _JOBS, 1)
            with code.loop(1, team) as number:
                worker = _record(pool, number)
                with code.when(_atomic(code, "xchg", worker + _ASLEEP, 0) != 0):
                    code.call("PyThread_release_lock", code.load(worker + _ALARM), result=None)
            _run_unclaimed_parts(code, pool, code.value(0))
            spins = code.variable(0)
            with code.as_long_as(lambda: _read(code, pool + _UNFINISHED) > 0):
                _pause(code, spins)
            _atomic(code, "xchg", pool + _BUSY, 0)
        with alone, code.loop(0, parts) as part:
            code.call(kernel, args, part, parts, result=None)


def build_worker() -> ir.Module:
    module = ir.Module()
    with emit.function(module, compiler.ENTRY, 1) as (code, (worker,)):
        pool, number, alarm = code.words(worker, 3)
        with code.as_long_as(lambda: code.value(True, "bool")):
            code.call("PyThread_acquire_lock", alarm, code.value(1, "int32"), result="int32")
            idle, seen = code.variable(0), code.variable(0)
            with code.as_long_as(
                lambda: (idle.value < _SPINS_BEFORE_SLEEP) & (number <= _read(code, pool + _WORKER_COUNT))
            ):
                _pause(code, idle)
                with code.when((jobs := _read(code, pool + _JOBS)) != seen.value):
                    _run_unclaimed_parts(code, pool, number)
                    idle.value, seen.value = code.value(0), jobs
            # A job posted just now goes on without this worker, and the next one wakes it.
            _atomic(code, "xchg", worker + _ASLEEP, 1)
    return module


def _c_function(name: str, *parameters: type) -> "ctypes._CFunctionType":
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *parameters)((name, ctypes.pythonapi))


class Pool:
    def __init__(self) -> None:
        # Never freed, as the workers outlive the interpreter.
        room = _c_function("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t)(_POOL_SIZE + 64, 1)
        self.address: int = round_up(room, 64)
        self.count = min(allowance.requested_threads() or allowance.usable_cores(), MAX_THREADS)
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        """A forked child has none of its parent's threads."""
        ctypes.memset(self.address, 0, _POOL_SIZE)
        self._lock = threading.Lock()
        self._started = 0
        self.resize(self.count)

    def resize(self, count: int) -> None:
        count = operator.index(count)
        if not 1 <= count <= MAX_THREADS:
            raise ValueError(f"set_num_threads: expected 1 to {MAX_THREADS} threads, got {count}")
        with self._lock:
            while self._started < count - 1:
                self._start_worker(self._started + 1)
                self._started += 1
            self.count = count
            ctypes.c_int64.from_address(self.address + _WORKER_COUNT).value = count - 1

    def _start_worker(self, number: int) -> None:
        alarm = _c_function("PyThread_allocate_lock")()
        _c_function("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(alarm, 0)
        worker = self.address + _THREADS + number * _RECORD_SIZE
        for field, value in ((_POOL, self.address), (_NUMBER, number), (_ALARM, alarm), (_ASLEEP, 1)):
            ctypes.c_int64.from_address(worker + field).value = value
        loop = compiler.address_of(Kernel("cpu.threads", "build_worker"))
        if _c_function("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)(loop, worker) == -1:
            raise RuntimeError(f"the system refused to start thread {number + 1}; lower it with set_num_threads")


pool = functools.cache(Pool)
