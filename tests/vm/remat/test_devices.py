"""The remat devices as a user meets them: names, the budget, mixing, and data in and out."""

import copy
import io
import pickle
import sys

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.base import notices
from minitensor.vm import runtime
from tests.support import assert_same, bits, memory_of, run_python

KIB = 1024


def test_names():
    device = flow.device("cuda:1+remat")
    assert (device.type, device.index, device.rematable, str(device)) == ("cuda", 1, True, "cuda:1+remat")
    assert repr(device) == "device(type='cuda', index=1, rematable=True)"
    assert device is flow.device("cuda+remat", 1) is pickle.loads(pickle.dumps(device))
    assert device != flow.device("cuda:1") and not flow.device("cpu").rematable
    for name in ("remat", "cpu+", "cpu+remat+remat", "cuda+remat:0", "cpu:1+remat"):
        with pytest.raises(RuntimeError, match="there is no device"):
            flow.device(name)


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [
        ("512B", 512), ("1.5GB", 3 << 29), ("300MiB", 300 << 20), (" 2 kb ", 2048), ("4096", 4096), ("1T", 1 << 40),
        (".5MB", 1 << 19), (12345, 12345), (2e9, 2 * 10**9), (np.int64(4096), 4096), (0, 0), (None, None),
    ],
)  # fmt: skip
def test_budgets(given, nbytes, remat):
    flow.remat.set_budget(given)
    assert flow.remat.get_budget() == nbytes and type(flow.remat.get_budget()) is type(nbytes)


@pytest.mark.parametrize(
    "given", ["", "MB", "-1MB", "1,5GB", "1 ZB", "1iB", "1" * 5000, -1, 0.5, 1.5, 2.0, "1.5", float("nan"), True, b"1"]
)
def test_bad_budgets_change_nothing(given, no_budget):
    with pytest.raises((ValueError, TypeError), match="set_budget"):
        flow.remat.set_budget(given)
    assert flow.remat.get_budget() is None


def test_results_casts_and_type_moves_stay(plain, remat):
    x, model = flow.ones(3).to(f"{plain.type}+remat"), nn.Linear(3, 3).to(remat)
    to_own_type = getattr(x, plain.type)
    assert to_own_type() is x and getattr(model, plain.type)().weight.device is remat
    assert {y.device for y in (x, x + 1, x.long(), x[0], model(x), x.new_zeros(2), flow.rand_like(x))} == {remat}
    assert (x.to(plain).device, x.is_cuda) == (plain, plain.type == "cuda")
    assert repr(x) == f"tensor([1., 1., 1.], device='{remat}')"


def test_mixing_says_what_to_move(plain, remat):
    move = rf"tensor, or its module, with \.to\('{plain}\+remat'\)"
    with pytest.raises(RuntimeError, match=rf"linear: .*move x, a float32\[2, 3\] {move}"):
        nn.Linear(3, 4).to(remat)(flow.ones(2, 3, device=plain))
    with pytest.raises(RuntimeError, match=rf"move weight, a float32\[4, 3\] {move}"):
        nn.Linear(3, 4).to(plain)(flow.ones(2, 3, device=remat))
    x = flow.arange(3.0, device=remat)
    assert (x * flow.tensor(2.0))[flow.tensor([2])].tolist() == [4]


def test_copies_between_all_four_devices_carry_gradients(cuda):
    devices = ["cpu", "cpu+remat", "cuda", "cuda+remat"]
    for first in devices:
        for second in devices:
            x = flow.arange(6.0, device=first).view(2, 3).requires_grad_()
            (x.t().to(second, non_blocking=first.startswith("cpu")) ** 2).sum().backward()
            assert (x.grad.device, x.grad.tolist()) == (x.device, [[0, 2, 4], [6, 8, 10]])


def test_each_of_two_gpus_keeps_to_the_budget(emulate, no_budget):
    emulate(devices=2)

    def gradient(*gpus):
        x = weight = flow.full([4 * KIB], 0.5).to(gpus[0]).requires_grad_()
        for gpu in gpus * 4:
            x = x.to(gpu).tanh().tanh().tanh()
        x.sum().backward()
        return bits([weight.grad])

    gpus, expected = ("cuda:0+remat", "cuda:1+remat"), gradient("cuda:0", "cuda:1")
    flow.remat.set_budget(128 * KIB)
    assert gradient(*gpus) == expected
    for stats in map(flow.remat.stats, gpus):
        assert stats.peak <= 128 * KIB and stats.replays and not stats.live


def test_no_address_leaves_the_arena(remat):
    x = flow.ones(2000, device=remat)
    with pytest.raises(RuntimeError, match="no lasting address"):
        x.data_ptr()
    with pytest.raises(BufferError, match="cannot be shared"):
        x.__dlpack__()
    assert not hasattr(x, "__cuda_array_interface__")
    assert_same(np.from_dlpack(x, device="cpu", copy=True), np.ones(2000))


def test_numpy_needs_no_force_on_the_cpu():
    assert_same(np.asarray(x := flow.ones(2, device="cpu+remat")), x.numpy())


def test_a_write_through_numpy_is_refused_and_not_lost():
    x = flow.ones(2, device="cpu+remat")
    for array in (x.numpy(), x.numpy(force=True), np.asarray(x)):
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 0
    assert np.array(x).flags.writeable


def test_a_write_that_is_refused_does_not_count_as_one(remat):
    weight = flow.ones(4 * KIB).to(remat).requires_grad_()
    result, other = weight.exp(), flow.ones(4 * KIB, device=remat)
    flow.remat.set_budget(31 * KIB)
    with flow.no_grad(), pytest.raises(flow.OutOfMemoryError):
        result.add_(other)
    flow.remat.set_budget(None)
    with flow.no_grad(), pytest.raises(RuntimeError, match="offloaded"):
        result.add_(other.offload())
    result.sum().backward()
    assert_same(weight.grad, weight.exp())


def test_autocast_needs_room_for_one_cast_at_a_time(remat):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8))).to(remat)
    x = flow.randn(2, 64).to(remat)

    def twice():
        with flow.no_grad(), flow.autocast(remat.type, flow.bfloat16):
            return bits([model(model(x))])

    expected, stats = twice(), flow.remat.stats()
    assert stats.peak - stats.floor >= 7 * 8 * KIB  # all the casts but one
    flow.remat.set_budget(stats.floor)
    assert twice() == expected


def test_backward_warns_once_of_a_budget_that_nothing_has_been_under(no_budget, monkeypatch, recwarn):
    monkeypatch.setattr(runtime, "remat_executors", lambda: [])
    monkeypatch.setattr(notices, "given", set())
    x = flow.ones(1, requires_grad=True)
    x.backward()
    flow.remat.set_budget("1MB")
    x.backward(), x.backward()
    assert [(x.filename, "no tensor has ever been under it" in str(x.message)) for x in recwarn] == [(__file__, True)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits address space")
def test_under_a_limit_on_address_space_the_arena_takes_only_what_it_uses():
    code = """
        import mmap, resource, minitensor as flow
        flow.ones(1 << 20).sum()
        limit = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE + (600 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        kept = [flow.full([1 << 22], float(n), device="cpu+remat") for n in range(3)]  # the arena grows, and moves
        flow.empty(400 << 20, dtype=flow.uint8)
        kept.append(flow.empty(400 << 20, dtype=flow.uint8, device="cpu+remat"))
        try:
            flow.empty(400 << 20, dtype=flow.uint8, device="cpu+remat")
        except flow.OutOfMemoryError as error:
            print("address space" in str(error), [x.mean().item() for x in kept[:3]], flow.remat.stats().replays)
    """
    assert run_python(code) == "True [0.0, 1.0, 2.0] 0\n"


def test_saving_pickling_and_copying_read_evicted_tensors(remat):
    x = flow.arange(2000.0, device=remat) + 1

    def saved(x):
        flow.save(x, stream := io.BytesIO())
        return flow.load(io.BytesIO(stream.getvalue()))

    for duplicate in (saved, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        flow.remat.evict(x)
        other = duplicate(x)
        assert other.device is remat
        assert_same(other, np.arange(2000) + 1)


def test_the_devices_counters_include_the_arena(remat, without_gc):
    memory = memory_of(remat)
    memory.empty_cache()
    live, reserved = memory.memory_allocated(), memory.memory_reserved()
    memory.reset_peak_memory_stats()
    low, x = flow.empty(5 << 20, device=remat), flow.ones(KIB, device=remat)
    del low
    assert (memory.memory_allocated() - live, memory.max_memory_allocated() - live) == (4 * KIB, (20 << 20) + 4 * KIB)
    memory.empty_cache()
    assert memory.memory_reserved() - reserved == 2 << 20
    assert x.sum().item() == KIB


def test_the_budget_may_change_at_any_time(remat):
    root = flow.ones(4 * KIB).to(remat)
    results = [root + n for n in range(8)]
    flow.remat.set_budget("64KB")
    assert flow.remat.stats().live <= 64 * KIB
    flow.remat.set_budget("8KB")
    assert (flow.remat.stats().live, flow.remat.stats().stored) == (0, 16 * KIB)
    flow.remat.set_budget("64KB")
    assert [y[-1].item() for y in results] == list(range(1, 9))
    flow.remat.set_budget("1GB")
    assert [y[-1].item() for y in results] == list(range(1, 9)) and all(map(flow.remat.is_in_memory, results))


def test_a_gpu_that_has_less_than_the_budget_says_so(emulate, no_budget):
    emulate(total_memory=8 << 20)
    flow.remat.set_budget("7MB")
    other = flow.empty(1 << 20, device="cuda")
    with pytest.raises(flow.OutOfMemoryError, match="set a budget that it can meet"):
        flow.empty(1 << 20, device="cuda+remat")
    del other
    assert flow.empty(1 << 20, device="cuda+remat").device.rematable


def test_evict_and_is_in_memory(remat):
    root, result = flow.ones(2000).to(remat), flow.ones(2000, device=remat)
    for x in (root, result):
        flow.remat.evict(x[1:]), flow.remat.evict(x)
        assert not flow.remat.is_in_memory(x)
        assert x.sum().item() == 2000 and flow.remat.is_in_memory(x)
    stats = flow.remat.stats(remat)
    assert (stats.evictions, stats.replays, stats.spills) == (1, 1, 1) and stats.extra_seconds > 0
    flow.remat.reset_stats()
    assert (flow.remat.stats().replays, flow.remat.stats().peak) == (0, 16 * KIB)
    assert flow.remat.is_in_memory(flow.ones(1)) and not flow.remat.is_in_memory(root.offload())
    with pytest.raises(ValueError, match="under no budget"):
        flow.remat.evict(flow.ones(1))
