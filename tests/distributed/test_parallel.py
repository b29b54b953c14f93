"""DistributedDataParallel: on one rank here, and on several in replicas.py."""

import copy
import pickle
from pathlib import Path

import pytest

import minitensor as flow
import minitensor.nn.parallel
from minitensor import nn
from minitensor.nn.parallel import DistributedDataParallel as DDP
from tests.distributed import hosts, ranks, replicas
from tests.graph.support import Training, eager, mlp, rows, weights
from tests.support import calls_of, run_python

ON_GPUS = [name for name in replicas.CHECKS if "gpu" in name]
ON_THREE = [
    "ranks_start_from_the_state_of_rank_0",
    "ranks_whose_models_differ_all_get_an_error",
    "ranks_equal_one_process_on_the_whole_batch",
    "ranks_that_freeze_different_parameters_get_an_error",
]
ON_TWO = [name for name in replicas.CHECKS if name not in (*ON_GPUS, ON_THREE[-1])]


# One test for each job, as parallel test runners would each start the job that several tests shared.
@pytest.mark.parametrize(("count", "names"), [(2, ON_TWO), (3, ON_THREE), (2, ON_GPUS)], ids=["2", "3", "emulated"])
def test_on_ranks(count, names):
    if names is ON_GPUS:
        pytest.importorskip("numba_cuda")
    environment = {"MINITENSOR_CUDA": "emulated", "MINITENSOR_CUDA_AWARE_MPI": 1}  # the emulator must ignore that
    assert ranks.run_ranks(count, Path(replicas.__file__), *names, timeout=600, env=environment).split() == names


def test_on_two_hosts():
    names = ["ranks_equal_one_process_on_the_whole_batch"]
    assert ranks.run_ranks(2, Path(replicas.__file__), *names, command=hosts.on_two_hosts()).split() == names


def test_one_rank_trains_as_the_bare_model_does():
    model, bare = DDP(mlp(), find_unused_parameters=True), mlp()
    step, bare_step = eager(model), eager(bare)
    assert calls_of(lambda: step(*rows(4))) == calls_of(lambda: bare_step(*rows(4)))
    with model.no_sync():
        assert not model.require_backward_grad_sync
    assert model.require_backward_grad_sync
    Training(model)(*rows(4)), Training(bare)(*rows(4))
    assert weights(model) == weights(bare)


def test_one_rank_needs_no_mpi_and_leaves_backward_alone():
    assert run_python("""
        import sys, minitensor as flow
        flow.nn.parallel.DistributedDataParallel(flow.nn.Linear(2, 2))(flow.ones(2)).sum().backward()
        print("mpi4py" in sys.modules, flow.autograd.observing.backward_observer)
    """).split() == ["False", "None"]


def test_it_is_a_module_whose_keys_have_a_prefix():
    model = DDP(inner := mlp())
    assert model.module is inner and minitensor.nn.parallel.DataParallel is nn.DataParallel
    assert list(model.state_dict()) == [f"module.{key}" for key in inner.state_dict()]
    assert weights(copy.deepcopy(model)) == weights(pickle.loads(pickle.dumps(model))) == weights(inner)
    assert not model.eval().module.training


def test_device_ids(emulate):
    emulate(devices=2)
    assert DDP(mlp(), device_ids=[0], output_device=0)(rows(4)[0]).is_cpu
    assert DDP(mlp("cuda:1"), device_ids=["cuda:1"])(rows(4)[0]).device == flow.device("cuda:1")
    with pytest.raises(ValueError, match="names cuda:0, but the module's parameters are on cuda:1"):
        DDP(mlp("cuda:1"), device_ids=[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"module": len}, TypeError, "expected an nn.Module"),
        ({"device_ids": [0, 1]}, ValueError, "one GPU"),
        ({"bucket_cap_mb": -1}, ValueError, "bucket_cap_mb"),
        ({"bucket_cap_mb": "25"}, ValueError, "bucket_cap_mb"),
        ({"process_group": "world"}, ValueError, "group"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        DDP(**{"module": mlp()} | options)
