import multiprocessing
import os
import pickle
import resource

import numpy as np
import pytest

import minitensor as flow
from minitensor.base import notices
from minitensor.utils.data import DataLoader, default_collate, transport
from tests.support import assert_same, bits
from tests.utils.data.support import WIDTH, Computed, on_linux, row, segment_of, segments

pytestmark = [
    on_linux,
    pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="passes lambdas"),
    pytest.mark.usefixtures("without_gc"),
]


def rows(count, **options):
    return DataLoader(Computed(row, count), num_workers=1, **options)


def assert_rows(batches):
    assert batches and [np.unique(batch.numpy()).tolist() for batch in batches] == [[n] for n in range(len(batches))]


def test_a_batch_is_stacked_in_the_very_memory_that_the_caller_gets():
    def collate(samples):
        batch = default_collate(samples)
        return batch, batch[:, 1:], segment_of(batch)

    ((batch, view, stacked_in),) = rows(3, batch_size=3, collate_fn=collate)
    assert segment_of(batch) == stacked_in is not None and view.data_ptr() == batch.data_ptr() + 4
    assert_rows(list(batch))


def test_segments_are_used_again_once_the_last_view_has_gone():
    used, views = set(), []
    for number, batch in enumerate(rows(40)):
        used.add(segment_of(batch))
        views += [batch[0, :9]] if number < 3 else []
    assert len(used) <= 3 + 5
    assert_rows(views)


def test_segments_that_are_no_longer_needed_go_back_to_the_system():
    before, batches = len(segments()), iter(rows(100))
    kept = [next(batches) for _ in range(30)]
    assert len(segments()) >= before + 30
    del kept
    for _ in range(50):
        next(batches)
    (worker,) = multiprocessing.active_children()
    assert len(segments()) <= before + 5 and len(segments(worker.pid)) <= before + 5


def test_a_kept_batch_outlives_its_loader():
    before = segments()
    batches = list(rows(4))
    assert not multiprocessing.active_children() and all(map(segment_of, batches))
    assert_rows([batch.add_(1).sub_(1) for batch in batches])
    del batches
    assert segments() == before


def test_thousands_of_kept_batches_hold_no_descriptors(monkeypatch):
    monkeypatch.setattr(transport, "_MOST_SEGMENTS", 1500)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 20, limits[1]))
    try:
        batches = list(rows(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert 1400 < len(segments()) < 1600
    assert_rows(batches)


def test_a_batch_that_collate_fn_keeps_is_not_overwritten():
    kept = []

    def collate(samples):
        kept.append(default_collate(samples))
        return kept[-1], [batch[0, 0].item() for batch in kept]

    assert [values for _, values in rows(12, collate_fn=collate)][-1] == list(range(12))


def test_a_batch_that_a_forked_child_holds_is_not_overwritten():
    batches, go_on = iter(rows(20)), multiprocessing.Event()
    held = [next(batches)]
    child = multiprocessing.Process(target=lambda: go_on.wait(30) and assert_rows(held))
    child.start()
    held.clear()
    assert sum(1 for _ in batches) == 19
    go_on.set()
    child.join()
    assert child.exitcode == 0


def test_shared_memory_needs_no_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    batches = list(rows(3))
    assert all(map(segment_of, batches)) and not [name for name in os.listdir("/dev/shm") if "minitensor" in name]
    assert_rows(batches)


def test_without_shared_memory_batches_are_copied_and_one_warning_says_so(monkeypatch):
    def limit_files(worker):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    monkeypatch.setattr(notices, "given", set())
    with pytest.warns(UserWarning, match="--shm-size") as caught:
        batches = list(rows(3, worker_init_fn=limit_files))
    assert len([x for x in caught if x.category is UserWarning]) == 1 and not any(map(segment_of, batches))
    assert_rows(batches)


def channels_last(index):
    return flow.nn.functional.max_pool2d(flow.arange(4.0 * WIDTH).view(1, 8, 64, -1) + index, 1)


@pytest.mark.parametrize(
    "sample",
    [
        lambda index: (flow.arange(WIDTH).view(64, -1) + index).t(),
        lambda index: row(index).bfloat16(),
        lambda index: row(index).to(flow.float64 if index else flow.int32),
        lambda index: np.arange(WIDTH)[::-1] + index,
        lambda index: flow.tensor(index).expand(WIDTH),
        lambda index: row(index).requires_grad_(),
        lambda index: flow.empty(0, 3),
        channels_last,
    ],
)
@pytest.mark.parametrize("batch_size", [2, None])
def test_any_tensor_crosses(sample, batch_size):
    here, there = (list(DataLoader(Computed(sample, 2), batch_size, num_workers=n)) for n in (0, 1))
    assert bits(there) == bits(here) and there[0].requires_grad == here[0].requires_grad


@pytest.mark.parametrize("width", [4, WIDTH])
def test_a_view_crosses_without_the_rest_of_its_storage(width):
    table = flow.arange(50.0 * width).view(50, width)
    (sample,) = DataLoader(table, None, sampler=[7], num_workers=1)
    assert_same(sample, table[7])
    assert sample.untyped_storage().nbytes() == sample.nbytes and bool(segment_of(sample)) == (width == WIDTH)
    assert pickle.loads(transport.dumps(table[7])).untyped_storage().nbytes() == sample.nbytes
