"""A family of kernels is checked before its first use, and the proven kernels stand in if it fails."""

import uuid
import warnings

import pytest

import minitensor as flow
from minitensor.cuda import checks, self_check
from minitensor.vm import runtime, verdicts
from minitensor_kernels.cuda import launcher, ranking, toolchain
from minitensor_kernels.cuda.hopper_gemm.tiles import Block, Tile
from minitensor_kernels.cuda.hopper_gemm.tiling import TILES
from minitensor_kernels.cuda.launcher import Queue
from minitensor_kernels.cuda.plan import CudaPlan
from tests.cuda import planted
from tests.support import finish, start_python


class Machine:
    """An emulated GPU that passes for a real one, with a driver that no verdict is known for."""

    def __init__(self, emulate, monkeypatch, folder):
        self._emulate, self._monkeypatch, self._log = emulate, monkeypatch, folder / "checks"
        self.driver_version = uuid.uuid4().hex
        self._log.touch()
        monkeypatch.setenv("CHECKS_RUN", str(self._log))
        monkeypatch.setenv("MINITENSOR_CUDA", "emulated")
        monkeypatch.setenv(verdicts.VARIABLE, "+fast_maths")  # which every kernel would ask about

    def start(self, fault):
        """As a new process would."""
        verdicts._forced_by_environment.cache_clear()
        self._monkeypatch.setattr(verdicts, "_verdicts", {})
        self._monkeypatch.setattr(verdicts, "_COMMAND", ("-m", planted.__name__, fault))
        self._monkeypatch.setattr(CudaPlan, "map", planted.with_fault(fault))
        self._emulate().gpu(0).driver_version = self.driver_version

    @property
    def checks_run(self):
        return len(self._log.read_text().splitlines())


@pytest.fixture
def machine(emulate, monkeypatch, tmp_path):
    yield Machine(emulate, monkeypatch, tmp_path)
    verdicts._forced_by_environment.cache_clear()


def is_allowed():
    return runtime.cuda.executor(flow.device("cuda", 0)).queue.allows(planted.FAMILY)


def warnings_of_right_results():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = flow.tensor([1.0, 2.0]).to("cuda")
        assert (x + x).tolist() == [2, 4]
        assert (x * x).tolist() == [1, 4]
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("wrong", "result 0 is off by"), ("stuck", "a kernel did not end"), ("giving_up", "gave up waiting")],
)
def test_a_faulty_family_costs_one_warning_and_is_checked_once(fault, reason, machine):
    for _ in range(2):
        machine.start(fault)
        (warning,) = warnings_of_right_results()
        assert reason in warning
        assert f"{verdicts.VARIABLE}=-{planted.FAMILY}" in warning
        assert not is_allowed()
    assert machine.checks_run == 1


def test_a_sound_family_is_checked_once_for_each_driver(machine):
    for count in (1, 1, 2):
        machine.driver_version += "new" * (count == 2)
        machine.start("none")
        assert warnings_of_right_results() == []
        assert is_allowed()
        assert machine.checks_run == count


@pytest.mark.slow
def test_a_full_gpu_decides_for_one_process_alone(machine, monkeypatch):
    machine.start("no room")
    (warning,) = warnings_of_right_results()
    assert "could not be checked" in warning
    assert "out of memory" in warning
    monkeypatch.setattr(verdicts, "_COMMAND", ("-m", planted.__name__, "none"))
    assert not is_allowed()
    machine.start("none")
    assert is_allowed()


def test_with_no_python_to_start_the_proven_kernels_run(machine, monkeypatch):
    machine.start("wrong")
    monkeypatch.setattr("sys.executable", None)
    assert "could not be checked" in warnings_of_right_results()[0]


def test_a_faulty_family_with_no_stand_in_raises_each_time_unless_forced(machine, monkeypatch):
    machine.start("none")
    monkeypatch.setattr(verdicts, "_check", lambda family, index: "failed the self-check" * (family == "sorts"))
    x = flow.tensor([2.0, 1.0]).to("cuda")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"sorts failed the self-check.*{verdicts.VARIABLE}=\+sorts"):
            x.sort()
    assert (x + x).tolist() == [4, 2]
    with verdicts.forcing("+sorts"):
        assert x.sort().values.tolist() == [1, 2]


def test_a_family_with_no_stand_in_runs_after_a_warning_if_it_cannot_be_checked(machine, monkeypatch):
    machine.start("none")
    monkeypatch.setattr("sys.executable", None)
    with verdicts.forcing("+early_starts"), pytest.warns(RuntimeWarning, match="sorts could not be checked") as caught:
        assert [flow.arange(n).to("cuda").sort().values[-1].item() for n in (2, 3)] == [1, 2]
    assert len(caught) == 1


@pytest.mark.usefixtures("cuda")
def test_a_wrong_sort_differs_from_the_cpus(monkeypatch):
    add_rank = ranking.add_rank
    monkeypatch.setattr(ranking, "add_rank", lambda plan, job: add_rank(plan, job._replace(largest=not job.largest)))
    with pytest.raises(self_check.MismatchError, match="sorts"):
        self_check.verify("sorts", checks.sorts(2, 11))


def test_the_environment_forces_either_path_with_no_check(machine, monkeypatch):
    for choices, result in (f"-all, +{planted.FAMILY}", 3), (f"+all,-{planted.FAMILY}", 2):
        monkeypatch.setenv(verdicts.VARIABLE, choices)
        machine.start("wrong")
        x = flow.tensor([1.0]).to("cuda")
        assert (x + x).item() == result
    assert machine.checks_run == 0
    monkeypatch.setenv(verdicts.VARIABLE, "wgmma")
    machine.start("none")
    with pytest.raises(RuntimeError, match=r"MINITENSOR_CUDA_KERNELS has 'wgmma'.*wgmma_products"):
        is_allowed()


ASKING = """
    import sys, types
    from minitensor.vm import verdicts

    verdicts._COMMAND = "-c", f"import time; time.sleep(0.5); open({sys.argv[1]!r}, 'a').write('x'); print('passed')"
    gpu = types.SimpleNamespace(driver_version="1", properties=types.SimpleNamespace(name="GPU"))
    print(verdicts.allows(gpu, 0, "wgmma_products"), verdicts.allows(gpu, 0, "wgmma_products"))
"""


@pytest.mark.parametrize(("folder", "marks"), [("cache", "x"), ("log/cannot be made", "xx")])
@pytest.mark.slow
def test_ranks_that_start_together_share_a_check_if_they_have_a_cache(folder, marks, tmp_path):
    (log := tmp_path / "log").touch()
    environment = {"MINITENSOR_CACHE": tmp_path / folder, verdicts.VARIABLE: ""}
    ranks = [start_python(ASKING, log, env=environment) for _ in range(2)]
    assert [finish(rank)[0] for rank in ranks] == ["True True\n"] * 2
    assert log.read_text() == marks


@pytest.mark.parametrize("family", sorted({*verdicts.FAMILIES} - {"early_starts", *verdicts.SOLE_FAMILIES}))
def test_each_check_plans_its_familys_kernels_and_the_proven_path_does_not(family, emulate, monkeypatch):
    def is_new(kernel):
        if family == "fast_maths":
            return kernel.variant[1][-1]
        if family == "few_rows":
            return kernel.family == "cuda.few_rows" or kernel[:2] == ("cuda.quantized", "build_product")
        if family == "row_kernels":
            return kernel.family == "cuda.row_kernel"
        if family == "mma_epilogues":
            return kernel.family == "cuda.gemm" and kernel.variant[-1] is not None
        return not toolchain.can_run(kernel, 80) if "wgmma" in family else "attention" in kernel.family

    planned = []
    monkeypatch.setattr(Queue, "function", lambda queue, kernel, shared_bytes: planned.append(kernel) or 0)
    emulate(run_kernels=False, pooling=True)
    for check in checks.checks_of(family):
        for kernels, has_new in (self_check.trying(family), True), (verdicts.forcing("-all"), False):
            planned.clear()
            with kernels:
                self_check._prepare(check.work)
            assert any(map(is_new, planned)) == has_new, check.title


@pytest.mark.parametrize("family", verdicts.SOLE_FAMILIES)
def test_the_checks_of_a_sole_family_plan_kernels_of_each_of_its_modules(family, emulate, monkeypatch):
    planned = set()
    monkeypatch.setattr(Queue, "function", lambda queue, kernel, shared_bytes: planned.add(kernel.family) or 0)
    emulate(run_kernels=False, pooling=True)
    for check in checks.checks_of(family):
        self_check._prepare(check.work)
    modules = {module for module, its_family in launcher.SOLE_KERNELS.items() if its_family == family}
    assert modules and modules <= planned


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80])
def test_what_a_hopper_has_cached_for_one_query_builds_wherever_it_is_said_to_run(architecture, emulate, monkeypatch):
    planned = set()
    monkeypatch.setattr(Queue, "function", lambda queue, kernel, shared_bytes: planned.add(kernel) or 0)
    emulate(run_kernels=False, pooling=True)
    q, k = flow.empty(1, 1, 1, 64, device="cuda"), flow.empty(1, 1, 1031, 64, device="cuda")
    self_check._prepare(lambda: flow.nn.functional.scaled_dot_product_attention(q, k, k))
    older = {kernel for kernel in planned if toolchain.can_run(kernel, architecture)}
    assert older < planned
    assert all(toolchain.binary_of(kernel, architecture).cubin for kernel in older)


def test_the_products_checks_meet_each_form_of_block_and_each_height_of_tile(emulate, monkeypatch):
    def forms(tiles):
        return {Block(tile, True).epilogue_warps for tile in tiles}, {tile.rows for tile in tiles}

    planned = []
    monkeypatch.setattr(Queue, "function", lambda queue, kernel, shared_bytes: planned.append(kernel) or 0)
    emulate(run_kernels=False, pooling=True)
    for check in checks.checks_of("wgmma_products"):
        with self_check.trying("wgmma_products"):
            self_check._prepare(check.work)
    assert forms([Tile(*x.variant[2]) for x in planned if x.family == "cuda.hopper_gemm.kernel"]) == forms(TILES)


@pytest.mark.usefixtures("cuda")
def test_a_hopper_product_stores_its_relu_in_half_precision():
    self_check.verify("wgmma_products", checks.epilogues(flow.float16, 1, 15, 136, 200))


@pytest.mark.slow
@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("family", verdicts.FAMILIES)
def test_every_family_passes(family):
    assert verdicts._check(family, 0) == ""
