"""Evicted tensors come back with the values that they had, whatever has been written or dropped since."""

import os
import signal
import threading

import pytest

import minitensor as flow
from minitensor.remat import evict, is_in_memory, set_budget, stats
from minitensor.vm.remat import resident_set
from minitensor.vm.remat.executor import RematExecutor
from minitensor.vm.remat.storage import value_of

N = 4096  # elements, and so one unit of 16 KiB
UNIT = 4 * N
pytestmark = pytest.mark.usefixtures("without_gc")


def read(*tensors):
    """The value of each, which is uniform, after all have been evicted."""
    for x in tensors:
        evict(x)
    return [value for x in tensors for value in set(x.flatten().tolist())]


def test_a_chain_in_room_for_three(remat):
    set_budget(3 * UNIT)
    first = flow.ones(N, device=remat)
    chain = [first + 2]
    assert stats().live == 2 * UNIT
    del first
    assert stats().live == UNIT
    for _ in range(4):
        chain.append(chain[-1] + 2)
    assert sum(map(is_in_memory, chain)) == 3
    assert [x[0].item() for x in chain] == [3, 5, 7, 9, 11]
    assert (stats().peak, stats().spills) == (3 * UNIT, 0)
    del chain
    assert (stats().live, stats().recipes) == (0, 0)


def test_writes_in_place_and_through_views(remat):
    set_budget(3 * UNIT)
    x1 = flow.ones(2, N // 2, device=remat)
    x2 = x1 * -2
    x3 = x2 - 2
    x2.relu_()
    assert all(map(is_in_memory, (x1, x2, x3)))
    assert read(x3, x2) == [-4, 0]
    x2 += x1
    row = x2[0]
    row.mul_(5)
    x1.zero_()
    assert read(x1, x3, row, x2[1]) == [0, -4, 5, 1]
    assert stats().spills == 0


def test_an_old_value_and_its_successor_may_be_needed_by_one_replay(remat):
    x = flow.ones(N, device=remat)
    before = x + 1
    x.mul_(10)
    after = x * 1
    x.add_(x[:1] * 1)
    total = before + x + after
    del before, after
    assert read(x, total) == [20, 32] and read(total, x) == [32, 20]


def test_updating_a_weight_leaves_its_dependants_their_old_values(remat):
    w = flow.nn.Parameter(flow.ones(N).to(remat))
    view, y = w.detach()[5:], (w * 2 + 1) * 3
    z = y + 1
    evict(y), evict(z)
    with flow.no_grad():
        w.add_(10)
    assert read(y, z, view) == [9, 10, 11]


def test_one_update_may_write_a_weight_and_another_that_was_made_from_it(remat):
    first = flow.ones(N).to(remat)
    second = first * 2
    evict(result := second + 1)
    for weight in (first, second):
        weight.requires_grad_().grad = flow.ones(N, device=remat)
    flow.optim.SGD([first, second], lr=1).step()
    assert read(result, first, second) == [3, 0, 1]


def test_random_ops_come_back_the_same(remat):
    x = flow.randn(N, device=remat)
    y = flow.nn.functional.dropout(x).add_(flow.rand(N, device=remat))
    expected = x.tolist(), y.tolist()
    evict(x), evict(y)
    assert (x.tolist(), y.tolist()) == expected and stats().replays >= 4


def test_a_functions_result_can_be_evicted_but_one_from_no_grad_is_a_root(remat):
    class Double(flow.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    x = flow.ones(N).to(remat).requires_grad_()
    assert read(Double.apply(x)) == [2] and (stats().replays, stats().spills) == (1, 0)
    with flow.no_grad():
        assert read(x * 2) == [2] and (stats().replays, stats().spills) == (1, 1)


def test_cheap_tensors_make_way_and_costly_ones_stay(remat):
    set_budget(8 * UNIT)
    cheap, costly = [], []
    for _ in range(4):
        cheap.append(flow.ones(N, device=remat))
        costly.append(flow.zeros(N, device=remat))
        for _ in range(30):
            costly[-1][1:].add_(1)
    double = flow.ones(2 * N, device=remat)
    assert all(map(is_in_memory, [*costly, double])) and any(map(is_in_memory, cheap))
    assert stats().moves > 0 and {x[-1].item() for x in costly} == {30}


def test_temporaries_add_to_a_cost_only_if_an_absent_tensor_needs_them(remat):
    x = flow.ones(N, device=remat)
    value, policy = value_of(x._storage.vm), x._storage.vm.memory.executor.residents.policy
    alone = policy.replay_cost(value)
    y = (x + 1 + 1).exp()
    assert policy.replay_cost(value) == alone
    evict(y)
    assert policy.replay_cost(value) > 4 * alone


@pytest.mark.parametrize(
    "start", [lambda device: flow.zeros(N, device=device), lambda device: flow.zeros(N).to(device)]
)
@pytest.mark.parametrize("step", [lambda x: x + 1, lambda x: x.add_(1), lambda x: x + flow.ones(N).to(x.device)])
def test_an_endless_chain_holds_bounded_memory_and_recipes(start, step, no_budget):
    set_budget(8 * UNIT)
    x, before = start("cpu+remat"), stats().recipes
    for _ in range(2500):
        x = step(x)
        assert stats().recipes - before <= 1024
    assert read(x) == [2500]


def test_data_that_is_summed_as_it_arrives_is_not_kept(remat):
    total = flow.zeros(N, device=remat)
    for _ in range(5):
        total = total + flow.ones(N).to(remat) * 2
    assert (stats().live, stats().recipes) == (UNIT, 0)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_running_sum_keeps_no_more_of_its_small_terms_than_its_own_size(no_budget, in_place):
    def term():
        return flow.ones(N // 2).to("cpu+remat").expand(8, -1) * 2

    total = flow.zeros(8, N // 2, device="cpu+remat")
    for _ in range(40):
        total = total.add_(term()) if in_place else total + term()
        assert stats().live <= 2 * total.nbytes
    assert read(total) == [80]


def test_the_features_from_a_deep_frozen_network_do_not_keep_their_batches(remat):
    features = []
    for _ in range(3):
        batch = flow.ones(16, N).to(remat)
        x = batch.sum(0)
        for _ in range(100):
            x = x + 1
        del batch
        features.append(x)
        assert (stats().live, stats().recipes) == (len(features) * UNIT, 0)


def test_a_failed_op_leaks_nothing(remat):
    if remat.type == "cuda":
        pytest.skip("a GPU reports a bad index later")
    x = flow.ones(N, device=remat)
    with pytest.raises(IndexError):
        x[flow.full([N], N, device=remat)]
    with pytest.raises(OverflowError):
        x.long() + 2**70
    assert stats().live == UNIT


def test_a_failed_spill_loses_nothing(monkeypatch):
    x = flow.ones(N).to("cpu+remat")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="temporary file"):
        patch.setattr(os, "pwrite", lambda *_: os.write(-1, b""))
        evict(x)
    assert is_in_memory(x) and read(x) == [1]


def test_a_copy_survives_another_thread_spilling_its_destination_before_the_bytes_arrive(remat, monkeypatch):
    allocate = RematExecutor.allocate

    def allocate_and_spill(executor, nbytes):
        executor.evict(value_of(storage := allocate(executor, nbytes)))
        return storage

    monkeypatch.setattr(RematExecutor, "allocate", allocate_and_spill)
    assert read(flow.full([N], 77.0).to(remat)) == [77]


def test_delete_hooks_run_at_destruction_and_not_at_eviction(remat):
    x, calls = flow.ones(N, device=remat), []
    x._register_storage_delete_hook(lambda: calls.append(1))
    y = x.add_(1) + 1
    assert (read(x), calls) == ([2], [])
    del x
    assert (read(y), calls) == ([3], [1])


def test_a_signal_waits_until_the_books_are_closed(monkeypatch):
    x = flow.ones(N, device="cpu+remat") + 1
    evict(x)
    place = resident_set.ResidentSet.place
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            resident_set.ResidentSet, "place", lambda *args: (signal.raise_signal(signal.SIGINT), place(*args))
        )
        x + 1
    assert is_in_memory(x) and read(x) == [2]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_threads_share_a_budget(remat):
    set_budget(10 * UNIT)
    results = {}

    def work(number):
        chain = [flow.full([N], float(number), device=remat)]
        for _ in range(20):
            chain.append(chain[-1] + 1)
        results[number] = [x[-1].item() - number for x in chain]

    for thread in (threads := [threading.Thread(target=work, args=(n,)) for n in range(3)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert list(results.values()) == [list(range(21))] * 3 and stats().peak <= 10 * UNIT
