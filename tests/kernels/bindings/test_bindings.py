"""The real cuda-bindings, against a stand-in for the driver. A process keeps the first libcuda that it loads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from minitensor_kernels.cuda.bindings import BindingsDriver, driver_is_installed
from minitensor_kernels.cuda.driver import CudaUnavailableError

HERE = Path(__file__).parent
PROGRAM = """
import atexit
import minitensor as flow
from tests.kernels.bindings.stand_in import StandIn

machine = StandIn()
machine.reset(devices=2)
x = flow.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda", requires_grad=True)
loss = (x @ x * 0.5).sum()
loss.backward()
print(loss.item(), x.grad.tolist(), (x.detach().to("cuda:1") + 0.25).tolist())
print(all(gpu.launches for gpu in machine.gpus))

kept = flow.ones(3).pin_memory().to("cuda", non_blocking=True), flow.cuda.Event()
kept[1].record()
atexit.register(setattr, machine, "all_fail_with", "DEINITIALIZED")
"""


def run_python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "MINITENSOR_CUDA"}
    environment["MINITENSOR_CUDA_KERNELS"] = "+all"  # a self-check's process would not have the stand-in
    command = [sys.executable, *arguments]
    child = subprocess.run(command, cwd=HERE.parents[2], env=environment, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stdout + child.stderr
    return child


@pytest.fixture
def _can_build_stand_in():
    pytest.importorskip("numba_cuda")
    if not shutil.which("cc"):
        pytest.skip("the stand-in driver needs a C compiler")


@pytest.mark.usefixtures("_can_build_stand_in")
def test_every_call_keeps_the_drivers_rules():
    child = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "on_stand_in.py")
    assert " passed" in child.stdout
    assert " skipped" not in child.stdout


@pytest.mark.usefixtures("_can_build_stand_in")
def test_a_program_computes_through_the_bindings_and_exits_in_silence():
    child = run_python("-c", PROGRAM)
    assert child.stdout.splitlines() == ["27.0 [[3.5, 5.5], [4.5, 6.5]] [[1.25, 2.25], [3.25, 4.25]]", "True"]
    assert not [line for line in child.stderr.splitlines() if "compiling kernels on first use" not in line]


def test_looking_for_a_driver_does_not_load_the_extra():
    code = "import sys, minitensor_kernels.cuda.bindings as b; b.driver_is_installed(); print(*sys.modules)"
    assert not [name for name in run_python("-c", code).stdout.split() if name.startswith("cuda.bindings")]


def test_without_the_extra_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(CudaUnavailableError, match=r'pip install "\.\[cuda\]" in a clone.*PyPI'):
        BindingsDriver()


def test_without_a_driver_the_message_says_which_to_install(monkeypatch):
    pytest.importorskip("cuda.bindings.driver")
    monkeypatch.setattr("minitensor_kernels.cuda.bindings._LIBRARY", str(HERE / "libcuda.so.1"))
    assert not driver_is_installed()
    with pytest.raises(CudaUnavailableError, match=r"no NVIDIA driver.*release 580.*MINITENSOR_CUDA=emulated"):
        BindingsDriver()
