import copy
import itertools
import multiprocessing
import os
import signal
import threading
import time
import traceback

import pytest

import minitensor as flow
from minitensor.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from tests.support import ROOT, start_python
from tests.utils.data.support import (
    Computed,
    Shards,
    augmented,
    is_running,
    on_linux,
    plain,
    row,
    segment_of,
    segments,
    wait_until,
)

pytestmark = pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="passes lambdas")


@pytest.fixture(autouse=True)
def _no_worker_is_left(without_gc):
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def pids(length=8):
    return Computed(lambda index: os.getpid(), length)


def epoch(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "shuffle": True},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": None},
        {"batch_sampler": [[1], [3, 2]]},
        {"batch_size": 2, "sampler": []},
        {"batch_size": 2, "collate_fn": lambda samples: flow.tensor(sum(samples))},
    ],
)
def test_workers_give_the_batches_that_the_caller_would(options):
    def two_epochs(**workers):
        flow.manual_seed(0)
        loader = DataLoader(flow.arange(7), **options, **workers)
        return epoch(loader), epoch(loader)

    assert two_epochs(num_workers=2, prefetch_factor=1) == two_epochs()


class Counted:
    """It holds a shared value, which can be pickled only while a process is being started."""

    def __init__(self, context):
        self.count = context.Value("i", 0)

    def __getitem__(self, index):
        self.count.value += 1
        return row(index), *augmented(index), flow.get_num_threads()

    def __len__(self):
        return 4


@on_linux
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_every_start_method_gives_the_same_batches(method):
    def load(method):
        flow.manual_seed(0)
        dataset = Counted(multiprocessing.get_context(method))
        batches = list(DataLoader(dataset, 2, True, num_workers=1, multiprocessing_context=method))
        assert dataset.count.value == 4 and segment_of(batches[0][0]) and batches[0][-1].tolist() == [1, 1]
        return plain(batches)

    assert load(method) == load("fork")


class FailsToArrive(list):
    def __reduce__(self):
        return int, ("no number",), bytes(1 << 20)


def test_a_data_set_that_cannot_reach_a_spawned_worker_is_an_error():
    with pytest.raises(ValueError, match="no number"):
        list(DataLoader(FailsToArrive([1]), num_workers=1, multiprocessing_context="spawn"))
    with pytest.raises(AttributeError, match="local object"):
        iter(DataLoader(pids(), num_workers=1, multiprocessing_context="spawn"))


def test_workers_take_turns_with_a_stream_until_each_has_ended():
    loader = DataLoader(Shards(1, 7, 4), 2, num_workers=3)
    expected = [[0], [100, 101], [200, 201], [102, 103], [202, 203], [104, 105], [106]]
    assert [batch[0].tolist() for batch in loader] == expected
    loader = DataLoader(Shards(1, 3), 2, num_workers=2, drop_last=True)
    assert [batch[0].tolist() for batch in loader] == [[100, 101]]


class Rewinding(IterableDataset):
    """Its own iterator, which is ready for the next epoch as soon as it has ended."""

    def __init__(self, *divisors):
        self.divisors, self.place = divisors, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.place = (self.place + 1) % (len(self.divisors) + 1)
        if not self.place:
            raise StopIteration
        return 12 // self.divisors[self.place - 1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("batch_size", "expected"), [(None, [12, 6, 4]), (2, [[12, 6], [4]])])
def test_a_stream_is_read_past_a_bad_sample_and_only_to_its_first_end(workers, batch_size, expected):
    batches = iter(DataLoader(Rewinding(0, 1, 2, 3), batch_size, num_workers=workers))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [flow.as_tensor(batch).tolist() for batch in itertools.islice(batches, 9)] == expected


def test_a_worker_knows_who_it_is():
    def start(worker):
        get_worker_info().dataset.started = worker, flow.initial_seed()

    def describe(index):
        info = get_worker_info()
        return info.id, info.num_workers, info.seed - info.id, info.dataset.started == (info.id, info.seed)

    samples = list(DataLoader(Computed(describe, 3), None, num_workers=2, worker_init_fn=start))
    assert samples == [[worker, 2, samples[0][2], True] for worker in (0, 1, 0)]
    assert get_worker_info() is None


def test_only_so_many_batches_are_loaded_ahead():
    dataset = Counted(multiprocessing)
    batches = iter(DataLoader(dataset, sampler=[0] * 20, num_workers=1, prefetch_factor=3))
    next(batches)
    wait_until(lambda: dataset.count.value >= 4)
    time.sleep(0.05)
    assert dataset.count.value == 4


def test_out_of_order_a_slow_batch_holds_up_no_other():
    released = multiprocessing.Event()
    dataset = Computed(lambda index: index if index or released.wait(30) else None, 9)
    batches = iter(DataLoader(dataset, None, num_workers=2, prefetch_factor=1, in_order=False))
    assert [next(batches) for _ in range(8)] == list(range(1, 9))
    released.set()
    assert list(batches) == [0]


def test_large_requests_and_large_replies_do_not_wait_for_each_other():
    text = ["x" * (1 << 20) + str(n) for n in range(6)]
    assert list(DataLoader(Computed(str, 0), None, sampler=text, num_workers=1)) == text


def test_persistent_workers_serve_each_epoch_from_its_start():
    dataset = Computed(lambda index: (index, os.getpid()), 6)
    loader = DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    first, abandoned = list(loader), iter(loader)
    next(abandoned)
    assert list(loader) == first
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(abandoned)
    assert {pid for _, pid in copy.copy(loader)}.isdisjoint(pid for _, pid in first)


def test_two_iterators_of_one_loader_do_not_meet():
    loader = DataLoader(range(5), None, num_workers=1)
    assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(5)]


# Randomness


@pytest.mark.parametrize("dataset", [Computed(augmented, 8), Shards(2, 2)], ids=["indexed", "stream"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_draws_differ_over_workers_epochs_and_ranks_and_one_seed_repeats_them(dataset, persistent, as_rank):
    def run(seed):
        draws = []
        for rank in range(2):
            as_rank(rank, 2)
            flow.manual_seed(seed)
            sampler = DistributedSampler(dataset) if isinstance(dataset, Computed) else None
            loader = DataLoader(dataset, sampler=sampler, num_workers=2, persistent_workers=persistent)
            draws += [part.item() for _ in range(2) for batch in loader for part in batch[1:]]
        return draws

    first = run(1)
    assert len(set(first + run(2))) == 2 * (2 * 2 * 4 * 3) and run(1) == first


def test_draws_do_not_depend_on_the_number_of_workers():
    def load(**options):
        generator = flow.Generator().manual_seed(1)
        return sorted(plain(DataLoader(Computed(augmented, 8), 2, True, generator=generator, **options)))

    state = flow.get_rng_state().tolist()
    assert load(num_workers=1) == load(num_workers=3, in_order=False)
    assert flow.get_rng_state().tolist() == state


# Errors


class Picky(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (FileNotFoundError(2, "gone", "a.jpg"), FileNotFoundError, "gone: 'a.jpg'"),
        (Picky(code=7), RuntimeError, "Picky: code 7"),
        (StopIteration(), RuntimeError, "raised StopIteration"),
    ],
)
def test_an_exception_arrives_in_its_turn_with_its_traceback(error, kind, message):
    def read_sample(index):
        if index == 1:
            raise error
        return index

    batches = iter(DataLoader(Computed(read_sample, 4), None, num_workers=2))
    assert next(batches) == 0
    with pytest.raises(kind, match=message) as caught:
        next(batches)
    shown = "".join(traceback.format_exception(caught.value))
    assert "DataLoader worker 1" in shown and "in read_sample\n    raise error" in shown
    assert list(batches) == [2, 3]


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="cannot pickle"):
        list(DataLoader(Computed(lambda index: (row(0), threading.Lock()), 1), None, num_workers=1))


def test_a_worker_that_cannot_start_ends_the_epoch():
    batches = iter(DataLoader(Shards(1), num_workers=1, worker_init_fn=lambda worker: 1 / worker))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    with pytest.raises(RuntimeError, match="have stopped"):
        next(batches)


def test_a_stop_iteration_while_starting_does_not_pass_for_an_empty_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(range(3), num_workers=1, worker_init_fn=lambda worker: next(iter(()))))


def test_a_worker_that_hangs_times_out():
    with pytest.raises(RuntimeError, match=r"timed out after 0\.1 seconds"):
        list(DataLoader(Computed(lambda index: time.sleep(600), 1), num_workers=1, timeout=0.1))


@pytest.mark.parametrize(
    ("die", "message"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9"), (lambda: os._exit(3), "exited with code 3")],
)
def test_a_dead_worker_is_an_error_even_while_another_is_awaited(die, message):
    dataset = Computed(lambda index: die() if index == 1 else time.sleep(600) if index == 0 else index, 4)
    order = [0, 1]
    loader = DataLoader(dataset, None, sampler=order, num_workers=2, persistent_workers=True, timeout=30)
    with pytest.raises(RuntimeError, match=f"worker 1 .*{message}"):
        list(loader)
    assert not multiprocessing.active_children()
    order[:] = 2, 3
    assert list(loader) == [2, 3]


# Endings


@on_linux
def test_breaking_out_leaves_no_process_descriptor_or_shared_memory():
    descriptors, mapped = os.listdir("/proc/self/fd"), segments()
    loader = DataLoader(Computed(row, 100), num_workers=2)
    for batch in loader:
        workers = [process.pid for process in multiprocessing.active_children()]
        assert segment_of(batch)
        break
    del batch
    assert len(workers) == 2 and not any(map(is_running, workers))
    assert os.listdir("/proc/self/fd") == descriptors and segments() == mapped


STUCK = """
    import multiprocessing, time
    from minitensor.utils.data import DataLoader
    from tests.utils.data.support import Computed, row

    dataset = Computed(lambda index: row(index) if index < 2 else time.sleep(600), 9)
    for batch in DataLoader(dataset, num_workers=2):
        if batch[0, 0] == 1:
            print(*[process.pid for process in multiprocessing.active_children()], flush=True)
"""


@on_linux
@pytest.mark.parametrize("stop", [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)], ids=["Ctrl-C", "SIGKILL"])
def test_workers_end_with_their_loaders_process(stop):
    process = start_python(STUCK, cwd=ROOT, start_new_session=True)
    workers = [int(pid) for pid in process.stdout.readline().split()]
    try:
        assert len(workers) == 2 and all(map(segments, workers))
        assert not [name for name in os.listdir("/dev/shm") if "minitensor" in name]
        stop[0](process.pid, stop[1])
        errors = process.communicate(timeout=30)[1]
        assert errors.count("Traceback") == (stop[1] == signal.SIGINT)
        wait_until(lambda: not any(map(is_running, workers)))
    finally:
        for pid in filter(is_running, [process.pid, *workers]):
            os.kill(pid, signal.SIGKILL)


# What a forked worker inherits


def test_workers_fork_from_a_parent_that_is_busy_on_all_its_threads(threads):
    a, done = flow.ones(256, 256), threading.Event()

    def compute():
        while not done.is_set():
            (a @ a + flow.rand(256)).sum()

    threads(3)
    (busy := threading.Thread(target=compute)).start()
    try:
        dataset = Computed(lambda index: ((a @ a)[0, 0].item(), flow.get_num_threads()), 2)
        loader = DataLoader(dataset, None, num_workers=2, timeout=60)
        assert [sample for _ in range(3) for sample in loader] == [[256, 1]] * 6
        assert flow.get_num_threads() == 3
    finally:
        done.set()
        busy.join()


def test_workers_do_not_inherit_autocast():
    dataset = Computed(lambda index: flow.ones(2, 2) @ flow.ones(2, 2), 1)
    with flow.autocast("cpu", flow.bfloat16):
        assert next(iter(DataLoader(dataset, num_workers=1))).dtype is flow.float32


def test_workers_fork_under_a_remat_budget(no_budget):
    flow.remat.set_budget(4 << 20)
    x = flow.ones(1 << 18, device="cpu+remat", requires_grad=True)
    chain = [x := x * 2 for _ in range(6)]
    assert flow.remat.stats().evictions
    loader = DataLoader(Computed(lambda index: chain[index].detach()[:3], 6), None, num_workers=2, timeout=60)
    assert epoch(loader) == [[2.0**n] * 3 for n in range(1, 7)] == [x[:3].tolist() for x in chain]


def test_workers_fork_after_cuda_and_their_batches_are_pinned(cuda):
    on_gpu = flow.ones(2, device=cuda)
    dataset = Computed(lambda index: on_gpu + 1 if index else row(5), 2)
    batches = iter(DataLoader(dataset, num_workers=1, pin_memory=True, timeout=60))
    batch = next(batches)
    assert batch.is_pinned() and batch.to(cuda, non_blocking=True).cpu()[0, -1] == 5
    with pytest.raises(RuntimeError, match="'spawn' start method"):
        next(batches)
    assert on_gpu.tolist() == [1, 1] and not list(batches)
