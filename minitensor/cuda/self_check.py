"""Checks a family of kernels against the proven ones, or the CPU's: `python -m minitensor.cuda.self_check sorts 0`.

The number is the GPU's. `vm/verdicts.py` runs this command, and reads its last line and its status.
"""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

from minitensor.base.errors import OutOfMemoryError
from minitensor.core.generator import default_generator
from minitensor.core.tensor import Tensor
from minitensor.cuda import gpus
from minitensor.cuda.checks import Check, checks_of
from minitensor.vm import verdicts
from minitensor.vm.device import DeviceExecutor
from minitensor_kernels.cuda.driver import CudaUnavailableError

__all__ = ["main"]

_MOST_SECONDS = 30  # for a check's kernels, which take milliseconds


class MismatchError(RuntimeError):
    """A family's results are not those of the proven kernels."""


def trying(family: str) -> contextlib.AbstractContextManager[None]:
    """With early starts, where the GPU has them, as each kernel has its own place to wait for the one ahead."""
    return verdicts.forcing(f"-all,+early_starts,+{family}")


def _prepare(work: Callable[[], object]) -> None:
    """Compile and load its kernels, and launch none."""
    DeviceExecutor.timer = lambda *_, **__: None
    try:
        work()
    finally:
        DeviceExecutor.timer = None


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """The signal ends the process, wherever it is stuck."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(_MOST_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def _run_and_replay(work: Callable[[], Sequence[Tensor]]) -> list[Sequence[Tensor]]:
    """In a CUDA graph, kernels follow each other most closely."""
    executor, results = gpus.executor_of("self_check", None), [work()]
    graph = executor.gpu.capture(executor.streams.compute, lambda: results.append(work()))
    executor.gpu.launch_graph(graph, executor.streams.compute)
    executor.gpu.destroy_graph(graph)
    executor.synchronize()
    return results


def difference(actual: Tensor, expected: Tensor) -> float:
    """The largest, as a share of the largest expected magnitude."""
    actual, expected = actual.float(), expected.float()
    return (actual - expected).abs().max().item() / max(expected.abs().max().item(), 1e-30)


def verify(family: str, check: Check) -> None:
    """The family goes first, so that a result that it leaves unwritten cannot find the right values in old memory."""
    with trying(family):
        _prepare(check.work)
        with _time_limit():
            runs = _run_and_replay(check.work)
    with verdicts.forcing("-all"):
        for place, (expected, *actual) in enumerate(zip((check.on_cpu or check.work)(), *runs, strict=True)):
            for x in actual:
                if not (error := difference(x.cpu(), expected.cpu())) <= check.tolerance:
                    raise MismatchError(f"{check.title}: result {place} is off by {error:.2g} of its largest value")


def prebuild(family: str, check: Check) -> None:
    """Compile what `verify` needs."""
    for kernels in (trying(family), verdicts.forcing("-all")):
        with kernels:
            _prepare(lambda: [x.cpu() for x in check.work()])


def main(family: str, index: str) -> None:
    """What ends in a traceback is no verdict: a missing compiler, or a GPU with no room for another context."""
    with verdicts.forcing("-all"):
        default_generator.manual_seed(0)
        gpus.set_device(int(index))
        checks = checks_of(family)
        gpus.synchronize()
        try:
            for check in checks:
                verify(family, check)
        except RuntimeError as error:
            if isinstance(error, OutOfMemoryError | CudaUnavailableError) or "OUT_OF_MEMORY" in str(error):
                raise
            print(" ".join(str(error).split()))
            sys.exit(verdicts.FAILED)
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
