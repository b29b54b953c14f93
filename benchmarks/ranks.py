"""A side made of several ranks, each bound to one core. They block on a socket between turns, and so use no time."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from benchmarks import sides

_MPIEXEC = Path(sysconfig.get_path("scripts")) / "mpiexec"
_START_SECONDS = 60


class Ranks(sides.Side):
    def __init__(self, name, count, checkout=sides.THIS_CHECKOUT):
        self.name = name
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            listener = stack.enter_context(socket.create_server(f"{folder}/listener", family=socket.AF_UNIX))
            listener.settimeout(_START_SECONDS)
            settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "RENDEZVOUS": f"file://{folder}/meeting"}
            job = subprocess.Popen(
                [_MPIEXEC, "-n", str(count), sys.executable, "-m", "benchmarks.ranks", name, listener.getsockname()],
                **sides.process_options(name, checkout, settings),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
            stack.enter_context(job)
            stack.callback(job.terminate)
            connections = [stack.enter_context(listener.accept()[0]) for _ in range(count)]
            lines = [stack.enter_context(connection.makefile("rw")) for connection in connections]
            self._lines = sorted(lines, key=lambda line: int(line.readline()))
            self._stack = stack.pop_all()

    def __exit__(self, *exception):
        self._stack.close()

    def ask(self, *request):
        for line in self._lines:
            print(json.dumps(request), file=line, flush=True)
        answers = [line.readline() for line in self._lines]
        assert all(answers), f"a {self.name} rank died"
        return [json.loads(answer) for answer in answers]

    def step(self, count=1):
        """The seconds that the slowest rank took for each step, and the mean of what their last steps returned."""
        seconds, results = zip(*super().step(count), strict=True)
        return [max(each) for each in zip(*seconds, strict=True)], statistics.fmean(results)

    def memory(self):
        """Of the largest rank."""
        return max(super().memory())


if __name__ == "__main__":
    rank = int(os.environ["PMI_RANK"])
    os.environ.update(RANK=str(rank), WORLD_SIZE=os.environ["PMI_SIZE"])
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(sys.argv[2])
        sys.stdin, sys.stdout = connection.makefile("r"), connection.makefile("w")
        print(rank, flush=True)
        sides._serve(sys.argv[1])
