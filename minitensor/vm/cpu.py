"""Runs calls in main memory, on the caller's thread."""

import os
from functools import partial

from minitensor.base.devices import CPU
from minitensor.memory import host
from minitensor.vm.executor import Executor

cpu_executor = Executor(CPU, host.allocator)
os.register_at_fork(after_in_child=partial(setattr, cpu_executor, "watcher", None))  # its samples would only pile up
