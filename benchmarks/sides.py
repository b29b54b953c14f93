"""Each framework runs in a process of its own, with its own heap and threads, and the processes take turns."""

import json
import os
import pkgutil
import resource
import subprocess
import sys
import time
from pathlib import Path

# Besides using channels-last, tuned PyTorch has glibc keep freed memory, which spares it the page faults.
_TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_ENVIRONMENTS = {
    "minitensor": {},
    "default": {},
    "tuned": _TUNED,
    "compiled": _TUNED | {"TORCHINDUCTOR_FREEZING": "1"},  # which lets it fold and pack the weights for inference
}
HELD_TO_AVX2 = {
    "MINITENSOR_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_SETTLING_SECONDS = 0.03  # for the threads of the side that has just run to stop spinning
THIS_CHECKOUT = Path(__file__).parent.parent


def process_options(name, checkout, environment):
    """For a side's process, which takes the library and the workloads from that checkout."""
    paths = os.pathsep.join([str(checkout), str(checkout / "kernels")])
    return {"cwd": checkout, "env": os.environ | {"PYTHONPATH": paths} | _ENVIRONMENTS[name] | environment}


class DiedError(Exception):
    pass


class Side:
    def __init__(self, name, checkout=THIS_CHECKOUT, command=None, **environment):
        self.name, self.result = name, None  # what the latest step returned
        self._process = subprocess.Popen(
            [sys.executable, *(command or ["-m", "benchmarks.sides", name])],
            **process_options(name, checkout, environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.communicate()

    def ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise DiedError(f"the {self.name} process died")
        return json.loads(answer)

    def set_up(self, workload, *arguments):
        """`workload` is a function of `workloads.py`, or is "file.function" for another file of this folder.

        Returns the seconds that it took, which the first time include importing the framework.
        """
        return self.ask("set up", workload, *arguments)

    def step(self, count=1):
        """The seconds that each of some steps took, and what the last one returned."""
        time.sleep(_SETTLING_SECONDS)
        seconds, self.result = self.ask("step", count)
        return seconds, self.result

    def counters(self, device="cpu"):
        """The allocator's peak, and `remat.stats()`."""
        return self.ask("counters", device)

    def memory(self):
        """The process's peak resident bytes, and how many of them it held just after importing the framework."""
        return self.ask("memory")

    def peak(self, device):
        """In bytes: of the whole process on the CPU, and of the tensors on a GPU."""
        return self.memory()[0] if device == "cpu" else self.counters(device)["allocated"]


def peak_resident_bytes():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would include the peak of the process that started this one.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def _serve(name):
    framework = step = imported_bytes = None
    for line in sys.stdin:
        (command, *arguments), start = json.loads(line), time.perf_counter()
        if command == "set up":
            from benchmarks import workloads

            framework = framework or workloads.Framework(name)
            imported_bytes = imported_bytes or peak_resident_bytes()
            file, _, function = arguments[0].rpartition(".")
            step = pkgutil.resolve_name(f"benchmarks.{file or 'workloads'}:{function}")(framework, *arguments[1:])
            answer = time.perf_counter() - start
        elif command == "step":
            seconds = []
            for _ in range(arguments[0]):
                start = time.perf_counter()
                result = step()
                seconds.append(time.perf_counter() - start)
            answer = seconds, result
        elif command == "counters":
            answer = framework.counters(*arguments)
        else:
            answer = peak_resident_bytes(), imported_bytes
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
