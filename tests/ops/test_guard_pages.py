"""No kernel touches memory that is not its own. Other tests run again in a child, where a stray access is fatal."""

import signal

import pytest

from tests.support import ROOT, start_python

sides = pytest.mark.parametrize("side", ["start", "end"])


def run_guarded(side, code, *arguments):
    setup = f"import sys; from tests.ops import guard_pages; guard_pages.install({side!r})\n"
    child = start_python(setup + code, *arguments, cwd=ROOT)
    try:
        output = "".join(child.communicate(timeout=1800))
    finally:
        child.kill()
    return child.returncode, output


@pytest.mark.slow
@sides
def test_kernels_stay_within_their_memory(side):
    files = ["tests/ops/test_table.py", "tests/ops/test_geometries.py"]
    files += [f"tests/kernels/test_{name}.py" for name in ("cpu_pooling", "direct_convolution", "small_products")]
    code = "import pytest; sys.exit(pytest.main(sys.argv[1:]))"
    status, output = run_guarded(side, code, "-x", "-q", "-p", "no:cacheprovider", *files)
    assert status == 0, output


@sides
def test_a_stray_read_is_caught(side):
    code = f"""if True:
        import resource, minitensor as flow
        from minitensor.core.tensor import wrap
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x = flow.ones(5)
        print(x.sum().item(), flush=True)
        wrap(x._spec, x._storage, {4 if side == "end" else -4}).sum()
    """
    status, output = run_guarded(side, code)
    assert output.startswith("5.0")
    assert status in (-signal.SIGSEGV, -signal.SIGBUS)
