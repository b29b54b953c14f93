"""What the kernels of ResNet-50's and GPT-2's steps must keep to, as far as it shows with no GPU."""

import functools

import pytest

from benchmarks import hot_kernels
from benchmarks.gpu.launches import kernel_name
from minitensor_kernels.cuda import inspection, toolchain
from minitensor_kernels.cuda.driver import Binary
from minitensor_kernels.cuda.emulator.limits import properties_of

pytest.importorskip("numba_cuda")

launches_of = functools.cache(hot_kernels.launches_of)


def on(*architectures):
    cases = [pytest.param(step, sm, marks=pytest.mark.slow) for step in hot_kernels.STEPS for sm in architectures]
    return pytest.mark.parametrize(("step", "architecture"), cases)


@on(90, 86, 89, 120)
def test_they_have_no_flaws_and_fit_a_multiprocessor_as_planned(step, architecture):
    found, room = [], properties_of(divmod(architecture, 10), 0).shared_memory_per_block_optin
    for call, _, grid in launches_of(step, architecture):
        binary, (_, planned, *_) = toolchain.binary_of(grid.kernel, architecture), grid.kernel.variant[1]
        has_rates = any(spec and spec.dtype.name == "float64" for spec in call.inputs)  # a Graph's table of them
        flaws = [flaw for flaw in inspection.flaws(binary) if not (flaw == "float64" and has_rates)]
        if (blocks := inspection.resident_blocks(binary, grid.threads, grid.shared_bytes, room)) < max(planned, 1):
            flaws.append(f"{blocks} resident blocks of {planned}, with {grid.shared_bytes} bytes of shared memory")
        found += [(kernel_name(grid.kernel), binary.name, flaw) for flaw in flaws]
    assert found == []


@on(90, 86)
def test_they_have_no_bank_conflicts(step, architecture):
    profiles = hot_kernels.profiles_of(step, architecture)
    assert all(profiles.values())
    assert any(sum(run.shared_instructions.values()) for runs in profiles.values() for run in runs)
    conflicts = {(kernel_name(kernel), run.name): run.bank_conflicts for kernel in profiles for run in profiles[kernel]}
    assert {name: counts for name, counts in conflicts.items() if any(counts.values())} == {}


@on(90, 86)
def test_products_run_on_tensor_cores_inside_their_loops(step, architecture):
    ptx, machine = ("wgmma.mma_async", "HGMMA") if architecture == 90 else ("mma.sync", "HMMA")
    binaries = [toolchain.binary_of(grid.kernel, architecture) for *_, grid in launches_of(step, architecture)]
    products = [binary for binary in binaries if ptx in binary.ptx]
    assert products
    assert [binary.name for binary in products if not hot_kernels.innermost_loop(binary, machine)] == []


@on(90)
def test_it_is_known_where_they_can_run(step, architecture):
    for *_, grid in launches_of(step, architecture):
        text = toolchain.binary_of(grid.kernel, architecture).ptx
        runs_on = [90] if "wgmma" in text else [86, 90, 120] if "mma.sync" in text else [75, 86, 90, 120]
        assert [other for other in (75, 86, 90, 120) if toolchain.can_run(grid.kernel, other)] == runs_on


def binary_with(registers, note=""):
    return Binary("", "", b"", f"{note}\n0 bytes stack frame, 0 bytes spill stores\nUsed {registers} registers")


def test_a_note_from_ptxas_is_a_flaw():
    note = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized"
    assert inspection.flaws(binary_with(32)) == []
    assert inspection.flaws(binary_with(32, note)) == ["ptxas's note C7510"]


@pytest.mark.parametrize(
    ("registers", "threads", "shared_bytes", "blocks"),
    [
        (168, 384, 0, 1),
        (169, 384, 0, 0),
        (128, 128, 0, 4),
        (129, 128, 0, 3),
        (32, 128, 49 << 10, 2),
        (32, 32, 99 << 10, 1),
    ],
)
def test_resident_blocks(registers, threads, shared_bytes, blocks):
    assert inspection.resident_blocks(binary_with(registers), threads, shared_bytes, 99 << 10) == blocks
