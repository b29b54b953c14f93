import json
import os
import sys
from pathlib import Path

import pytest

import minitensor as flow
from minitensor.base import launchers
from minitensor.distributed import cores, launch, mpiexec, startup
from tests.distributed.ranks import bare, launcher, run_job, run_ranks, started
from tests.distributed.test_ending import assert_all_end
from tests.support import run_python

OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
MPICH = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3"
SLURM = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=10 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),2"


def set_variables(monkeypatch, text):
    for setting in text.split():
        monkeypatch.setenv(*setting.split("="))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 0, 1, 1)),
        (OPEN_MPI, (5, 1, 8, 2)),
        (MPICH, (2, 2, 3, 1)),
        (SLURM, (9, 1, 10, 3)),
        ("PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=4", (5, 1, 8, 2)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 1, 2, 1)),
        (OPEN_MPI.replace("OMPI", "MV2"), (5, 1, 8, 2)),
        (f"{SLURM} PMI_RANK=9 PMI_SIZE=10", (9, 1, 10, 3)),
        (f"{SLURM} {MPICH} RANK=0 WORLD_SIZE=1", (2, 2, 3, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (0, 0, 1, 1)),  # a batch script
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", (3, 1, 4, 2)),
    ],
)
def test_env(variables, expected, monkeypatch):
    set_variables(monkeypatch, variables)
    env = flow.env
    assert (env.get_rank(), env.get_local_rank(), env.get_world_size(), env.get_node_size()) == expected


@pytest.mark.parametrize(
    ("variables", "message"), [("RANK=x", "whole number"), ("RANK=2", "is not a rank"), ("PMIX_RANK=1", "of how many")]
)
def test_bad_variables(variables, message, monkeypatch):
    set_variables(monkeypatch, f"WORLD_SIZE=2 {variables}")
    with pytest.raises(ValueError, match=message):
        flow.env.get_rank()


@pytest.mark.parametrize(("visible", "gpu"), [("", 3), ("4,5,6,7", 3), ("0,1", 1), ("5", 0)])
def test_ranks_share_the_visible_gpus(visible, gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert startup._gpu_of(3) == gpu


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the system has no affinity")
@pytest.mark.parametrize(
    ("ours", "ranks", "asked", "bound_to", "threads"),
    [
        (range(8), 3, None, [[2, 3, 4]], "3"),
        (range(8), 2, "2", [[4, 5, 6, 7]], "2"),
        (range(8), 2, "2,1", [[4, 5, 6, 7]], "2,1"),
        (range(8), 2, "", [[4, 5, 6, 7]], "4"),
        (range(8), 2, "8", [], "8"),
        (range(8), 9, None, [], "1"),
        (range(4), 2, None, [], None),  # the launcher has bound it
    ],
)
def test_the_share_of_cores(ours, ranks, asked, bound_to, threads, monkeypatch):
    bindings = []
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": asked} if asked is not None else {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8) if pid else ours))
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, chosen: bindings.append(chosen))
    monkeypatch.setattr(cores, "_position", int)
    monkeypatch.setattr(cores.allowance, "_quotas", list)
    cores.take_share(1, ranks)
    assert (bindings, os.environ.get("OMP_NUM_THREADS")) == (bound_to, threads)


REPORT = """
    import json, os, sys
    early = os.environ.get("RANK")
    import minitensor as flow
    from minitensor.base.devices import resolve

    report = dict(
        early=early,
        variables=[os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")],
        machines=flow.env.get_node_size(),
        has_mpi="mpi4py" in sys.modules,
        gpu=str(resolve("cuda")),
        cores=sorted(os.sched_getaffinity(0)),
        threads=flow.get_num_threads(),
        arguments=sys.argv[1:],
        name=__name__,
        folder=sys.path[0] == os.path.dirname(os.path.realpath(__file__)),
    )
    os.write(1, json.dumps(report).encode() + b"\\n")
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the system has no affinity")
@pytest.mark.parametrize("start", [bare, launcher])
def test_what_a_rank_finds(start):
    arguments = ["--hosts", "a b"] + [":", "", "-m"] * (start is launcher)
    unset = dict.fromkeys(["OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"])
    lines = run_ranks(2, REPORT, *arguments, command=start(2), env=unset).splitlines()
    reports = sorted(map(json.loads, lines), key=lambda report: report["variables"])
    for rank, report in zip("01", reports, strict=True):
        assert report["variables"] == [rank, rank, "2"]
        assert (report["gpu"], report["machines"]) == (f"cuda:{rank}", 1)
        assert (report["arguments"], report["name"], report["folder"]) == (arguments, "__main__", True)
        assert report["threads"] == len(report["cores"])
        assert report["early"] == rank if start is launcher else not report["has_mpi"]
    if len(everything := os.sched_getaffinity(0)) > 1:
        assert sorted(reports[0]["cores"] + reports[1]["cores"]) == sorted(everything)


@pytest.mark.slow
def test_a_module_and_the_children_of_its_ranks(tmp_path):
    (tmp_path / "family.py").write_text("""
import multiprocessing, os, subprocess, sys
import minitensor as flow
import minitensor.distributed as dist

def child(rank):
    assert flow.env.get_rank() == rank
    try:
        dist.barrier() if dist.is_initialized() else dist.init_process_group()
    except RuntimeError as error:
        sys.exit(7 if "itself can communicate" in str(error) else 1)

if __name__ == "__main__":
    dist.init_process_group()
    if dist.get_rank() == 1:
        for method in ("fork", "spawn"):
            process = multiprocessing.get_context(method).Process(target=child, args=(1,))
            process.start()
            process.join()
            assert process.exitcode == 7
        assert subprocess.run([sys.executable, "-c", "import minitensor; 1 / 0"], close_fds=False).returncode == 1
        if not os.fork():
            raise KeyError("this child runs the exit handlers")
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 1
    dist.all_reduce(x := flow.ones(1))
    os.write(1, b"%d " % x.item())
""")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    job = run_job(launcher(2, "-m"), Path("family"), env={"PYTHONPATH": paths})
    assert (job.returncode, job.stdout) == (0, "2 2 "), job.stderr
    assert "ending the job" not in job.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nproc_per_node 0 x.py", "whole number from 1"),
        ("--nnodes 2 --node_rank 1 x.py", "run this once"),
        ("--nnodes 3 --hosts a,b x.py", "--hosts names 2"),
        ("--hosts a,,b x.py", "different names"),
        ("absent.py", "no file 'absent.py'"),
        ("--mpiexec absent -m x", "no program 'absent'"),
    ],
)
def test_bad_commands(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["launch", *arguments.split()])
    with pytest.raises(SystemExit):
        launch._main()
    assert message in capsys.readouterr().err


def test_the_command_for_open_mpi(tmp_path, monkeypatch):
    (program := tmp_path / "mpiexec").write_text("#!/bin/sh\necho 'mpiexec (Open MPI) 5.0.8'\n")
    program.chmod(0o700)
    monkeypatch.setattr(os, "environ", {"PYTHONPATH": ".", "HOME": "."})
    assert " ".join(mpiexec.command(str(program), 4, 2, ["a", "b"])[1:]) == (
        "-n 8 --map-by ppr:4:node:OVERSUBSCRIBE --bind-to none --host a:4,b:4 -x PYTHONPATH"
    )


def test_without_the_extra():
    source = """
        import sys
        sys.modules["mpi4py"] = None
        import minitensor as flow

        print(flow.env.get_rank(), flow.distributed.is_available())
        try:
            flow.distributed.init_process_group()
        except ImportError as error:
            print(error)
    """
    output = run_python(source, env=dict(setting.split("=") for setting in OPEN_MPI.split()))
    assert output.startswith("5 False\n")
    assert "pip install '.[distributed]'" in output


def test_variables_alone_make_no_job():
    job = run_job([sys.executable], "import minitensor as m; m.distributed.init_process_group()", env=PYTORCH_STYLE)
    assert "no MPI launcher started this process" in job.stderr


PYTORCH_STYLE = dict(zip(launchers.PYTORCH, "0202", strict=True))
SPAWNING = """
    import os, sys, time
    import minitensor as flow
    import minitensor.distributed as dist
    import minitensor.multiprocessing as mp

    def add(rank, size, x):
        dist.init_process_group("nccl", init_method="tcp://unused:1", world_size=size, rank=rank)
        dist.all_reduce(x.add_(rank))
        if rank == 0:
            print(x.item())

    def fail(rank):
        time.sleep(600) if rank == 0 else {}["lost"]

    def linger(rank):
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(600)

    if __name__ == "__main__":
"""


def test_spawn():
    main = """
        mp.spawn(add, args=(2, flow.ones(1)), nprocs=2)
        context = mp.spawn(add, (1, flow.ones(1)), join=False)
        while not context.join(0.1):
            pass
        try:
            mp.spawn(fail, nprocs=2)
        except mp.ProcessRaisedException as error:
            print(error.error_index, "in fail" in str(error), str(error).splitlines()[-1])
    """
    assert run_ranks(1, SPAWNING + main, command=[sys.executable]) == "3.0\n1.0\n1 True KeyError: 'lost'\n"


def test_spawned_ranks_end_with_their_parent(tmp_path):
    with started([sys.executable], SPAWNING + "        mp.spawn(linger, nprocs=2)", env={"TMPDIR": tmp_path}) as job:
        pids = [int(job.stdout.readline()) for _ in range(2)]
        job.kill()
        assert_all_end(pids)


def test_bad_spawns(monkeypatch):
    mp = flow.multiprocessing
    with pytest.raises(ValueError, match="nprocs"):
        mp.spawn(print, nprocs=0)
    with pytest.raises(ValueError, match="cannot be forked"):
        mp.spawn(print, start_method="fork")
    with pytest.raises(RuntimeError, match="use a Manager's"):
        mp.spawn(print, (mp.Lock(),))
    monkeypatch.setenv("MINITENSOR_RANK_PID", "1")
    with pytest.raises(RuntimeError, match="part of a job already"):
        mp.spawn(print)
