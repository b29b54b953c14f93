"""A plain device under a budget does all that it does with none."""

import ctypes
import mmap
import os
import pickle

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.remat import evict, get_budget, is_in_memory, set_budget, stats
from minitensor.utils.data import DataLoader, TensorDataset
from tests import nets
from tests.support import assert_same, budgeted, run_python

N = 16384  # elements, and so one unit of 64 KiB
UNIT = 4 * N
pytestmark = pytest.mark.usefixtures("without_gc", "no_budget")


def crowd(device="cpu"):
    """Takes every value out of a budget of 8 units that can leave."""
    flow.empty(8 * N - lent(device) // 4, device=device)


def lent(device):
    flow.remat.reset_stats()
    return stats(device).floor


def floats_at(address, count=N):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def test_tensors_keep_the_plain_name_and_share_the_budget_of_the_remat_side(plain, remat):
    with budgeted(3 * UNIT, [plain.type]):
        tensors = [flow.full([N], float(n), device=where) for n in range(4) for where in (plain, remat)]
        assert [x.device for x in tensors] == [plain, remat] * 4 and sum(map(is_in_memory, tensors)) == 3
        assert [(a.to(remat) + b).to(plain)[-1].item() for a, b in zip(tensors[::2], tensors[1::2], strict=True)] == [
            0,
            2,
            4,
            6,
        ]
        assert stats(plain) == stats(remat) and stats(plain).peak == 3 * UNIT
        del tensors


def test_training(plain):
    expected = nets.train(plain, side=16)
    with budgeted(None, ["cpu", "cuda"]):
        assert nets.train(plain, side=16) == expected
        set_budget(stats().floor)
        assert nets.train(plain, side=16) == expected and stats(plain).evictions


def test_each_device_has_its_own_budget():
    with budgeted("2MB", ["cuda"]):
        assert (get_budget("cuda:3"), get_budget("cpu"), get_budget()) == (2 << 20, None, 2 << 20)
        set_budget("1MB", "cuda:1")
        assert (get_budget("cuda:0"), get_budget("cuda:1+remat"), get_budget()) == (2 << 20, 1 << 20, 1 << 20)
        set_budget("3MB", ["cuda"])
        assert get_budget("cuda:1") == 3 << 20
        set_budget(None)
        assert get_budget() is None
        with pytest.raises(RuntimeError, match="there is no device"):
            set_budget("1MB", ["cpu", "gpu"])
        assert get_budget() is None


def test_the_variable_needs_no_change_to_the_program():
    code = """
        import minitensor as flow
        tensors = [flow.full([1 << 18], float(n)) for n in range(8)]
        print(sum(x.mean().item() for x in tensors), flow.remat.stats().peak <= flow.remat.get_budget() == 3 << 20)
    """
    assert run_python(code, env={"MINITENSOR_BUDGET": "3MB"}) == "28.0 True\n"


def test_auto_is_what_is_free(monkeypatch):
    from minitensor.vm.runtime import cpu_executor

    monkeypatch.setattr(cpu_executor, "free_bytes", lambda: 5 << 20)
    flow.cpu.empty_cache()
    with budgeted("auto"):
        assert get_budget() == get_budget("cpu") == 5 << 20


def test_older_tensors_and_foreign_memory_are_not_counted_and_no_recipe_reads_them():
    older, array = flow.ones(N), np.ones(N, np.float32)
    with budgeted(2 * UNIT):
        result = older + flow.from_numpy(array)
        older.add_(result)
        array[:] = 7
        evict(result)
        assert (result[-1].item(), older[-1].item(), stats().peak, stats().replays) == (2, 3, UNIT, 0)
        del result


def test_an_array_shares_the_tensors_memory_which_still_counts():
    with budgeted(8 * UNIT):
        x = flow.ones(N) + 1
        before, array = x * 2, x.numpy()
        array[:] = 5
        after = x * 2
        x.add_(1)
        assert lent("cpu") == UNIT
        crowd()
        assert is_in_memory(x) and not is_in_memory(before) and stats().peak <= 8 * UNIT
        assert (before[0].item(), after[0].item(), array[0]) == (4, 10, 6)
        with pytest.raises(flow.OutOfMemoryError, match="cannot be lowered"):
            set_budget(UNIT - 1)
        del array
        assert lent("cpu") == 0
        crowd()
        assert not is_in_memory(x) and x[-1].item() == 6
        del x, before, after
        assert (stats().live, stats().stored) == (0, 0)


def test_a_large_loan_takes_its_memory_from_the_arena():
    with budgeted("16MB"):
        tensors = [flow.full([3 << 20], 1.0), flow.full([1 << 20], 2.0)]
        array = tensors[0].numpy()
        assert (array[-1], tensors[1][-1].item(), stats().peak) == (1, 2, 16 << 20)
        assert flow.cpu.memory_reserved() and tensors[1]._storage.vm.memory.executor.residents.arena.limit == 4 << 20
        del tensors, array
        flow.empty(4 << 20)


@pytest.mark.parametrize("look", [repr, flow.Tensor.tolist, pickle.dumps, lambda x: flow.tensor([x]).tolist()])
def test_a_look_at_the_values_costs_no_recipe_and_no_write(look):
    expected = look(flow.ones(N))
    with budgeted(8 * UNIT):
        weight = flow.ones(N)
        evict(nn.Parameter(weight))
        result = weight * 2
        assert look(weight) == expected
        evict(weight), evict(result)
        assert (result[-1].item(), stats().replays, stats().bytes_written) == (2, 1, UNIT)
        del weight, result


def test_one_loan_after_another_does_not_move_the_whole_arena_each_time():
    with budgeted("96MB"):
        tensors = [flow.full([(1 << 19) + 128 * (n % 3)], float(n)) for n in range(47)]
        assert [x.numpy()[-1] for x in tensors[:16]] == list(range(16)) and stats().moves < 32
        assert [x[-1].item() for x in tensors] == list(range(47))
        del tensors


def has_page(address):
    flag = ctypes.c_ubyte()
    result = ctypes.CDLL(None).mincore(ctypes.c_void_p(address & -mmap.PAGESIZE), 1, ctypes.byref(flag))
    return result == 0 and bool(flag.value & 1)


def test_a_value_that_was_lent_gives_up_its_pages_though_its_neighbour_stays():
    with budgeted(8 * UNIT):
        x, neighbour = flow.ones(N), flow.ones(N).numpy()
        assert has_page(middle := x.numpy().ctypes.data + UNIT // 2)
        evict(x)
        assert not has_page(middle) and x.sum().item() == neighbour.sum() == N
        del x, neighbour


def test_an_overlap_through_an_array_is_seen():
    with budgeted(8 * UNIT):
        x = flow.arange(float(N))
        x[1:] += flow.from_numpy(x.numpy())[:-1]
        assert_same(x[1:], np.arange(N - 1) * 2 + 1)
        del x


def test_dlpack(plain):
    with budgeted(8 * UNIT, [plain]):
        x = flow.ones(N, device=plain)
        other = flow.from_dlpack(x)
        crowd(plain)
        other.add_(1)
        del other
        crowd(plain)
        assert x[-1].item() == 2
        del x


def test_data_ptr_holds_for_life_and_pins_nothing():
    with budgeted(8 * UNIT):
        weights = [flow.full([N], float(n)) for n in range(20)]
        addresses = [x.data_ptr() for x in weights]
        result = weights[3] + 1
        weights[0].add_(100)
        floats_at(addresses[1])[:] = 50
        crowd()
        assert [floats_at(address)[-1] for address in addresses] == [100, 50, *range(2, 20)]
        assert [x.data_ptr() for x in weights] == addresses and weights[2][4:].data_ptr() == addresses[2] + 16
        assert (weights[1].sum().item(), result[0].item(), lent("cpu")) == (50 * N, 4, 0)
        assert weights[5].numpy().ctypes.data == addresses[5]
        weights[6].offload().load()
        assert weights[6][0].item() == 6
        del weights, result
        assert stats().live == 0


def test_offloading_counts_the_pages_that_it_reads_at_a_data_ptr():
    with budgeted(8 * UNIT):
        (x := flow.ones(N)).data_ptr()
        flow.remat.reset_stats()
        assert stats().peak == 0 and x.offload().is_offloaded() and stats().peak == UNIT
        del x


def test_data_ptr_on_a_gpu_tells_tied_weights(cuda):
    with budgeted(2 * UNIT, [cuda]):
        tensors = [flow.ones(N, device=cuda) for _ in range(4)]
        addresses = [x.data_ptr() for x in tensors]
        assert len(set(addresses)) == 4 and [x.view(2, -1).data_ptr() for x in tensors] == addresses
        del tensors


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_reads_data_that_has_been_written_out(workers):
    with budgeted(8 * UNIT):
        data = TensorDataset(flow.arange(4.0 * N).view(8, -1), flow.arange(8))
        crowd()
        batches = DataLoader(data, batch_size=2, num_workers=workers)
        assert [(x[:, 0] / (N / 2) - y).tolist() for x, y in batches] == [[0, 0]] * 4
        del data, batches


def test_a_forked_child_and_its_parent_each_keep_their_own_values():
    with budgeted(8 * UNIT):
        tensors = [flow.full([N], float(n)).detach() for n in range(24)]
        tensors[0].data_ptr()

        def has_added(number):
            with flow.no_grad():
                for _ in range(number):
                    for x in tensors:
                        x.add_(1)
            return [x[-1].item() for x in tensors] == [n + 3 + number for n in range(24)]

        assert not has_added(3) and tensors[0][0].item() == 3
        if not (child := os.fork()):
            os._exit(not has_added(2))
        assert has_added(5) and os.waitpid(child, 0)[1] == 0
        tensors.clear()
