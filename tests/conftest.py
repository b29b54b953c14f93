import contextlib
import ctypes
import gc
import os
import signal

import hypothesis
import pytest

import minitensor as flow
from minitensor.memory import host
from minitensor.vm import runtime
from minitensor.vm.runtime import using_driver

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

ON_A_GPU = os.environ.get("MINITENSOR_TEST_GPU") == "1"
if ON_A_GPU:
    os.environ.pop("MINITENSOR_CUDA", None)
else:
    os.environ["MINITENSOR_CUDA"] = "emulated"

POISON_LIMIT = 64 << 20  # filling more would commit the pages of tensors that a test only sizes


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        devices = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if "cuda" in item.fixturenames or any(isinstance(x, str) and x.startswith("cuda") for x in devices):
            item.add_marker("gpu")


def pytest_terminal_summary(terminalreporter):
    reasons = [str(report.longrepr) for report in terminalreporter.stats.get("skipped", ())]
    if count := sum("'numba_cuda'" in reason or "'cuda.bindings" in reason for reason in reasons):
        terminalreporter.write_line(f"{count} CUDA tests or whole files were skipped: the cuda extra is not installed")


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Or each collection of garbage and each fork would pay for all that the files before have left."""
    gc.collect()
    gc.freeze()
    flow.cpu.empty_cache()


@pytest.fixture(autouse=True)
def _seeded():
    flow.manual_seed(0)


@pytest.fixture(autouse=True)
def _budgets_end_with_the_test():
    before = runtime.budgets
    yield
    if runtime.budgets is not before:
        runtime.set_budgets(before)


@pytest.fixture(autouse=True)
def _poisoned_memory(monkeypatch):
    """Fresh memory reads as NaN, or as -1, so a kernel that leaves part of its output unwritten is caught."""
    allocate = host.allocator.allocate

    def allocate_poisoned(nbytes):
        piece = allocate(nbytes)
        ctypes.memset(piece.address, 0xFF, min(piece.size, POISON_LIMIT))
        return piece

    monkeypatch.setattr(host.allocator, "allocate", allocate_poisoned)


@pytest.fixture
def threads():
    """`set_num_threads`, for the length of a test."""
    before = flow.get_num_threads()
    yield flow.set_num_threads
    flow.set_num_threads(before)


@pytest.fixture
def cuda():
    """The emulated GPU, or with MINITENSOR_TEST_GPU=1 the real one. What a test leaves wrong on it fails that test."""
    if not ON_A_GPU:  # where prebuilt cubins may stand in for the compiler, and a skip would pass for a success
        pytest.importorskip("numba_cuda")
    yield flow.device("cuda", 0)
    flow.cuda.synchronize(0)


@pytest.fixture(params=["cpu", "cuda"])
def plain(request):
    """Each plain device in turn."""
    return request.getfixturevalue("cuda") if request.param == "cuda" else flow.device("cpu")


@pytest.fixture
def no_budget():
    """For tests that set a budget: the remat devices start empty, whatever garbage other tests left."""
    if flow.remat.stats().live:
        gc.collect()
    flow.remat.reset_stats()
    assert flow.remat.stats().live == 0


@pytest.fixture
def remat(plain, no_budget):
    """The remat side of `plain`."""
    return flow.device(f"{plain}+remat")


@pytest.fixture
def fresh_spill(monkeypatch):
    """A spill file of the test's own, with the default settings before and after."""
    monkeypatch.delenv("MINITENSOR_SPILL_DIR", raising=False)
    flow.remat.set_spill()
    yield
    flow.remat.set_spill()


@pytest.fixture
def without_gc():
    """For tests that count bytes: memory has to come back by reference counting alone."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def emulate():
    """Puts emulated GPUs of the test's own in place, even where there is a real one, and gives their driver."""
    pytest.importorskip("numba_cuda")
    from minitensor_kernels.cuda.emulator import EmulatedDriver

    with contextlib.ExitStack() as stack:

        def install(**options):
            stack.enter_context(using_driver(driver := EmulatedDriver(**options)))
            return driver

        yield install
