import os
import re
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

from minitensor_kernels.cpu import compiler, pair_product, target, tile
from minitensor_kernels.cpu.target import Target
from tests.support import ROOT, run_python, start_python

TARGETS = {
    "avx512": (Target("x86_64-unknown-linux-gnu", "x86-64-v4", "", 64, 32), r"vfmadd\w+ps.*zmm", 24),
    "avx2": (Target("x86_64-unknown-linux-gnu", "x86-64-v3", "", 32, 16), r"vfmadd\w+ps.*ymm", 12),
    "bfloat16": (Target("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512bf16", 64, 32), r"vdpbf16ps.*zmm", 24),
    "neon": (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32), r"fmla\s+v\d+\.4s", 24),
}
VECTOR = r"%[xyz]mm|\b[qvsd]\d"  # a register


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("epilogue", [{}, {"adds_residual": True, "relu": True}, {"measures": True}], ids=" ".join)
@pytest.mark.slow
def test_the_micro_kernel_keeps_its_whole_tile_in_registers(name, epilogue, monkeypatch):
    processor, multiply_add, count = TARGETS[name]
    monkeypatch.setattr(target, "host", lambda: processor)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = compiler.target_machine(processor)
    dtypes = (pair_product.PAIR, "bfloat16") if name == "bfloat16" else ("float32", "float32")
    source = tile.build_multiply(*dtypes, **epilogue)
    assembly = machine.emit_assembly(compiler.optimise(source, "multiply", machine))
    blocks = re.split(r"^\.LBB\w+:", assembly, flags=re.MULTILINE)
    hottest = max(blocks, key=lambda block: len(re.findall(multiply_add, block)))
    loop = re.split(r"\n\s+(?:j\w+|b\.\w+|cbn?z)\s", hottest)[0]
    assert len(re.findall(multiply_add, loop)) >= count
    assert not [line for line in loop.splitlines() if re.search(r"%rsp|\[sp", line) and re.search(VECTOR, line)]


def skip_unless_narrower(level):
    if not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("needs an x86 processor with AVX2")
    if level == "avx2" and target.host().vector_bytes == 32:
        pytest.skip("every other test runs on AVX2 here")


@pytest.mark.parametrize("level", ["avx2", pytest.param("sse4", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_narrower_vectors_give_the_same_answers(level):
    skip_unless_narrower(level)
    code = """
        import minitensor as flow
        from minitensor_kernels.cpu import target
        from tests.kernels.test_threads import step
        print(target.host().vector_bytes, *(part.abs().sum().item() for part in step(0)))
    """
    native = run_python(code, cwd=ROOT).split()
    width, *sums = run_python(code, cwd=ROOT, env={"MINITENSOR_CPU": level}).split()
    assert int(width) == {"avx2": 32, "sse4": 16}[level]
    assert [*map(float, sums)] == pytest.approx([*map(float, native[1:])], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["avx2", "sse4"])
def test_more_streams_than_a_register_has_lanes_are_woven_and_parted(level):
    skip_unless_narrower(level)
    code = """
        import numpy as np
        import minitensor as flow
        for dtype in ("int64", "float32"):
            for shape in [(2, 601), (3, 601), (4, 601), (601, 2), (601, 3), (601, 4)]:
                x = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
                assert flow.tensor(x).t().contiguous().tolist() == x.T.tolist(), (dtype, shape)
    """
    run_python(code, env={"MINITENSOR_CPU": level})


PRODUCTS = "(winograd or threads or geometries or conv or mm or matmul or linear or fold) and not cuda"


@pytest.mark.slow
@pytest.mark.parametrize("level", ["avx2", "sse4"])
def test_narrower_panels_pass_the_tests_of_products(level):
    """The width of a panel decides how a product is cut, so each width has edges of its own."""
    skip_unless_narrower(level)
    paths = "tests/kernels/test_winograd.py", "tests/kernels/test_threads.py", "tests/ops", "tests/graph/test_passes.py"
    command = sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", "-m", "not slow", "-k", PRODUCTS, *paths
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"MINITENSOR_CPU": level}, stdout=subprocess.PIPE)
    assert result.returncode == 0, result.stdout.decode()


def test_an_unknown_instruction_set_is_refused():
    process = start_python("import minitensor as flow; flow.ones(1)", env={"MINITENSOR_CPU": "mmx"})
    assert "MINITENSOR_CPU is 'mmx'" in process.communicate()[1]
