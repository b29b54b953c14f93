import os
import re
import weakref
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import minitensor as flow
import minitensor.distributed as dist
from minitensor.distributed import communicator, progress, staging
from minitensor.vm import runtime
from tests.distributed import hosts, on_ranks
from tests.distributed.ranks import launcher, run_ranks

ON_RANKS = Path(on_ranks.__file__)
WITHOUT_A_GPU = [name for name in on_ranks.CHECKS if "cuda" not in name]


@pytest.fixture
def alone():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", sorted(set(WITHOUT_A_GPU) - on_ranks.NEED_COMPANY))
def test_one_process(name, alone, no_budget):
    on_ranks.CHECKS[name]()


def test_one_process_on_a_gpu(alone, cuda):
    on_ranks.cuda_tensors()


@pytest.mark.parametrize("is_cuda_aware", [False, True])
def test_the_memory_that_mpi_gets_of_a_gpu(is_cuda_aware, cuda):
    ranks = communicator.Communicator("alone", None)
    ranks.takes_cuda_memory = is_cuda_aware
    x = flow.ones(4, device=cuda)
    spans = [staging._Stage(ranks, y, flow.float32, is_read=True, shares=True).span for y in (x, x.half())]
    assert (spans[0].address == x.data_ptr()) == is_cuda_aware
    for span in spans:
        assert span.owner.device is cuda if is_cuda_aware else runtime.cuda.is_pinned(span.owner)


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
def test_a_forked_child_that_drops_a_collective_leaves_the_driver_alone(cuda, monkeypatch):
    ranks, destroyed = communicator.Communicator("alone", None), []
    monkeypatch.setattr(runtime.cuda.executor(cuda).gpu, "destroy_event", destroyed.append)
    stage = staging._Stage(ranks, flow.ones(4, device=cuda), flow.float32, is_read=True, shares=True)
    destroyed.clear()
    if not (child := os.fork()):
        del stage
        os._exit(len(destroyed))
    assert os.waitpid(child, 0)[1] == 0
    del stage
    assert destroyed


@pytest.mark.slow
def test_three_ranks():
    assert run_ranks(3, ON_RANKS, *WITHOUT_A_GPU).split() == WITHOUT_A_GPU


@pytest.mark.slow
def test_two_ranks_on_gpus(cuda):
    assert run_ranks(2, ON_RANKS, "cuda_tensors", command=launcher(2)).split() == ["cuda_tensors"]


def test_two_hosts():
    script = """
        import socket
        from tests.distributed import hosts
        from tests.distributed.on_ranks import *

        dist.init_process_group()
        assert (flow.env.get_node_size(), flow.env.get_local_rank()) == (2, 0)
        assert gathered(socket.gethostname()) == ["host0", "host1"]
        for check in (strided_tensors, every_op, every_rank_gets_the_same_bits, objects, disagreement_is_an_error):
            check()
        before = hosts.bytes_received()
        dist.barrier()
        dist.all_reduce(x := flow.full((1 << 20,), RANK + 1.0))
        assert (x == 3).all()
        print(hosts.bytes_received() - before >= x.nbytes)
    """
    assert run_ranks(2, script, command=hosts.on_two_hosts()).split() == ["True", "True"]


def test_the_life_of_a_group():
    assert not dist.is_initialized()
    assert dist.group.WORLD is None
    with pytest.raises(ValueError, match="call init_process_group first"):
        dist.all_reduce(flow.ones(1))
    dist.init_process_group("NCCL", "env://", timedelta(minutes=1), 1, 0, device_id=flow.device("cuda", 0))
    try:
        assert dist.is_initialized()
        assert (dist.get_rank(), dist.get_world_size(dist.group.WORLD), dist.get_backend()) == (0, 1, "nccl")
        with pytest.raises(ValueError, match="already"):
            dist.init_process_group()
    finally:
        dist.destroy_process_group()
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "ucc"}, ValueError, "one of nccl, gloo, mpi"),
        ({"timeout": 60}, TypeError, "timedelta"),
        ({"rank": 1, "world_size": 2}, ValueError, "started as rank 0 of 1.*distributed.launch"),
    ],
)
def test_bad_groups(options, error, message):
    with pytest.raises(error, match=message):
        dist.init_process_group(**options)
    assert not dist.is_initialized()


def test_a_work_that_nobody_waits_for_lets_go_of_its_tensor(alone):
    x = flow.ones(4)
    memory = weakref.ref(x._storage)
    dist.all_reduce(x, async_op=True)
    del x
    dist.barrier(async_op=True)
    assert memory() is None


def test_a_wait_may_time_out_and_be_repeated():
    opened = []
    work = dist.Work(progress.Request(object(), iter([lambda: bool(opened)]), lambda seconds: None))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.01 s"):
        work.wait(timedelta(milliseconds=10))
    opened.append(True)
    assert work.wait(timedelta(0))


def read_only():
    return flow.from_numpy(np.frombuffer(bytes(8), "float32"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dist.all_reduce([x]), TypeError, "must be a tensor"),
        (lambda x: dist.all_reduce(x, "sum"), TypeError, "must be a ReduceOp"),
        (lambda x: dist.all_reduce(x, dist.ReduceOp.BOR), TypeError, "BOR cannot be used on float32"),
        (lambda x: dist.all_reduce(x.long(), dist.ReduceOp.AVG), TypeError, "AVG cannot be used on int64"),
        (lambda x: dist.all_reduce(x, group=0), ValueError, "group.WORLD"),
        (lambda x: dist.all_reduce(read_only()), RuntimeError, "read-only"),
        (lambda x: dist.all_reduce(x.expand(3, 2)), RuntimeError, "share memory"),
        (lambda x: (x.offload(), dist.all_reduce(x)), RuntimeError, "offloaded"),
        (lambda x: dist.broadcast(x, 1), ValueError, "src must be a rank from 0 to 0"),
        (lambda x: dist.reduce(x, -1), ValueError, "dst must be a rank"),
        (lambda x: dist.all_gather([x, x], x), ValueError, "an item for each of the 1 ranks"),
        (lambda x: dist.all_gather([x.double()], x), ValueError, "must match"),
        (lambda x: dist.all_gather_into_tensor(x[:1], x), ValueError, "is not made of"),
        (lambda x: dist.reduce_scatter(x, [x[:1]]), ValueError, "must match"),
        (lambda x: dist.reduce_scatter_tensor(x, x.double()), ValueError, "is not made of"),
        (lambda x: dist.all_gather_object([], 0), ValueError, "an item for each"),
        (lambda x: dist.broadcast_object_list("text"), TypeError, "must be a list"),
    ],
)
def test_bad_arguments(call, error, message, alone):
    with pytest.raises(error, match=re.escape(message)):
        call(flow.ones(2))
    dist.barrier()
