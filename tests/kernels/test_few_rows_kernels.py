"""The kernels for few rows and quantised weights: on other processors and GPUs, and what they read."""

import re

import llvmlite.binding as llvm
import pytest

import minitensor as flow
from minitensor.ops.nn.quantized import quantize, quantized_linear
from minitensor.vm import runtime
from minitensor_kernels.cpu import compiler, few_rows, quantized, target
from minitensor_kernels.cuda import inspection, toolchain
from tests.kernels.test_targets import TARGETS, skip_unless_narrower
from tests.ops.test_guard_pages import run_guarded, sides
from tests.support import ROOT, assert_close, run_python

pytestmark = pytest.mark.slow

PYTEST = "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))"
CPU_TESTS = "-xq", "-p", "no:cacheprovider", "tests/ops/test_few_rows.py", "tests/nn/test_quantization.py", "-k"


@sides
def test_they_stay_within_their_memory(side):
    status, output = run_guarded(side, PYTEST, *CPU_TESTS, "on_the_cpu or gaps or format")
    assert status == 0, output


@pytest.mark.parametrize("level", ["avx2", "sse4"])
def test_narrower_vectors(level):
    skip_unless_narrower(level)
    chosen = "(on_the_cpu and not float16 and not float64) or format or bfloat16-linear or threads"
    run_python(PYTEST, *CPU_TESTS, f"({chosen}) and not gpu", cwd=ROOT, env={"MINITENSOR_CPU": level})


def test_the_integer_products_of_a_processor_with_no_instruction_for_them():
    x, codes = flow.randn(3, 70), quantize(flow.randn(21, 70), 8)
    expected = quantized_linear(x, codes, None, (21, 70))
    code = """
        import sys, minitensor as flow
        from minitensor.ops.nn.quantized import quantize, quantized_linear
        from minitensor_kernels.cpu import quantized, target, vectors
        vectors.has, host = lambda feature: False, target.host()._replace(cpu="generic")
        target.host = lambda: host
        flow.manual_seed(0)
        print(*quantized_linear(flow.randn(3, 70), quantize(flow.randn(21, 70), 8), None, (21, 70)).flatten().tolist())
    """
    assert_close([*map(float, run_python(code).split())], expected.flatten())


def test_they_compile_for_arm(monkeypatch):
    processor, multiply_add, _ = TARGETS["neon"]
    monkeypatch.setattr(target, "host", lambda: processor)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = compiler.target_machine(processor)
    for source in (
        few_rows.build("float32", "bfloat16", "bfloat16", 8, True, 4),
        few_rows.build("float32", "float32", "float32", 4, False, 4),
        quantized.build_product("float32", 4, 1),
    ):
        assert re.search(multiply_add, machine.emit_assembly(compiler.optimise(source, "product", machine)))


@pytest.mark.parametrize("capability", [(9, 0), (8, 6), (7, 5)], ids=str)
@pytest.mark.parametrize(("form", "rows"), [("linear", 1), ("addmm", 8), (4, 1), (8, 8)])
def test_one_launch_reads_each_weight_once(form, rows, capability, emulate):
    gpu = emulate(capability=capability).gpu(0)
    x, weight = flow.randn(rows, 1024).half(), flow.randn(48, 1024).half()
    if isinstance(form, int):
        weight, multiply = quantize(weight, form), lambda x, codes: quantized_linear(x, codes, None, (48, 1024))
    else:
        weight, multiply = weight if form == "linear" else weight.t().contiguous().t(), flow.nn.functional.linear
    expected, operands = multiply(x, weight), (x.cuda(), weight.cuda())
    flow.cuda.synchronize()
    gpu.profile = []
    assert_close(multiply(*operands).cpu(), expected, 2e-3, 1e-2)
    (profile,), queue = gpu.profile, runtime.cuda.executor(operands[0].device).queue
    assert profile.bytes_read == weight.nbytes + profile.grid * x.nbytes == profile.bytes_fetched
    assert not any(profile.bank_conflicts.values())
    (binary,) = (
        x for x in (toolchain.binary_of(x, queue.architecture) for x in queue.functions) if x.name == profile.name
    )
    assert inspection.flaws(binary) == [] and re.search(r"ld\.global(\.nc)?\.v4\.[bu]32", binary.ptx)
