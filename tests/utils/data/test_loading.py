import itertools
from collections import UserDict, namedtuple

import numpy as np
import pytest

import minitensor as flow
from minitensor.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    default_collate,
)
from tests.support import assert_same

Point = namedtuple("Point", "x y")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


def epoch(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0], [1], [2], [3], [4]]),
        ({"batch_size": 2, "pin_memory": True}, [[0, 1], [2, 3], [4]]),
        ({"batch_size": 2, "drop_last": True}, [[0, 1], [2, 3]]),
        ({"batch_size": 9, "drop_last": True}, []),
        ({"batch_size": None}, [0, 1, 2, 3, 4]),
        ({"batch_size": 2, "sampler": [4, 0, 4]}, [[4, 0], [4]]),
        ({"batch_sampler": [[1], [3, 2]]}, [[1], [3, 2]]),
        ({"batch_size": 3, "collate_fn": sum}, [3, 7]),
    ],
)
def test_batches(options, expected):
    loader = DataLoader(np.arange(5), **options)
    assert epoch(loader) == epoch(loader) == expected
    assert len(loader) == len(iter(loader)) == len(expected)


def test_a_stream_is_batched_too():
    assert epoch(DataLoader(Stream(), 2)) == [[0, 1], [2, 3], [4]]
    assert epoch(DataLoader(Stream(), 2, drop_last=True)) == [[0, 1], [2, 3]]
    assert list(DataLoader(Stream(), None)) == [0, 1, 2, 3, 4]


def test_leaving_an_epoch_closes_its_stream():
    class Open(IterableDataset):
        def __iter__(self):
            try:
                yield from range(5)
            finally:
                self.is_closed = True

    loader = DataLoader(Open(), 2)
    next(iter(loader))
    assert loader.dataset.is_closed


def test_a_data_set_may_fetch_a_whole_batch():
    class Bulk(list):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert epoch(DataLoader(Bulk("abc"), 3)) == [[0, -1, -2]]
    assert epoch(DataLoader(Subset(Bulk("abc"), [2, 1]), 2)) == [[-2, -1]]

    class Doubled(Subset):
        def __getitem__(self, index):
            return 2 * self.indices[index]

    assert epoch(DataLoader(Doubled(Bulk("abc"), [2, 1]), 2)) == [[4, 2]]


def test_tensor_data_sets_and_subsets():
    ((rows, labels),) = DataLoader(Subset(TensorDataset(flow.arange(6).view(3, 2), flow.arange(3)), [2, 0]), 2)
    assert_same(rows, [[4, 5], [0, 1]])
    assert_same(labels, [2, 0])


def test_the_default_generators_state_fixes_the_epochs_to_come():
    loader = DataLoader(range(20), 20, shuffle=True)
    first, state = epoch(loader), flow.get_rng_state()
    later = [epoch(loader), epoch(loader)]
    assert sorted(first[0]) == list(range(20)) and first not in later
    resumed = DataLoader(range(20), 20, shuffle=True)
    flow.set_rng_state(state)
    assert [epoch(resumed), epoch(resumed)] == later


def test_a_loaders_own_generator_is_the_only_one_drawn_from():
    state = flow.get_rng_state()
    orders = [epoch(DataLoader(range(20), 20, True, generator=flow.Generator().manual_seed(n))) for n in (1, 1, 2)]
    epoch(DataLoader(range(20)))
    assert orders[0] == orders[1] != orders[2]
    assert_same(flow.get_rng_state(), state)


def test_a_sampler_can_draw_more_than_there_is():
    drawn = list(RandomSampler(range(4), num_samples=10))
    assert len(drawn) == 10 and sorted(drawn[:4]) == sorted(drawn[4:8]) == [0, 1, 2, 3]
    drawn = list(RandomSampler(range(4), replacement=True, num_samples=5000))
    assert len(drawn) == 5000 and set(drawn) == {0, 1, 2, 3} and drawn.count(0) != 1250


def test_an_epoch_goes_on_after_a_bad_sample_and_never_ends_early_in_silence():
    batches = iter(DataLoader([[1], [], [3]], None, collate_fn=lambda sample: next(iter(sample))))
    assert next(batches) == 1
    with pytest.raises(RuntimeError, match="StopIteration"):
        next(batches)
    assert list(batches) == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DataLoader([1], num_workers=-1), "num_workers cannot be negative"),
        (lambda: DataLoader([1], persistent_workers=True), "persistent_workers cannot be used with num_workers=0"),
        (lambda: DataLoader([1], num_workers=1, prefetch_factor=0), "prefetch_factor must be at least 1"),
        (lambda: DataLoader([1], num_workers=1, multiprocessing_context="thread"), "'spawn'.*not 'thread'"),
        (lambda: DataLoader([1], batch_size=0), "batch_size.*0"),
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), "shuffle cannot be used with a sampler"),
        (lambda: DataLoader([1], 2, batch_sampler=[[0]]), "batch_size cannot be used with a batch_sampler"),
        (lambda: DataLoader([1], None, drop_last=True), "drop_last"),
        (lambda: DataLoader(Stream(), shuffle=True), "IterableDataset"),
        (lambda: DataLoader([], shuffle=True), "empty"),
        (lambda: setattr(DataLoader([1]), "batch_size", 2), "batch_size cannot be changed"),
        (lambda: BatchSampler([1], 1, "no"), "drop_last"),
        (lambda: TensorDataset(flow.ones(2), flow.ones(3)), r"\[\[2\], \[3\]\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("samples", "dtype"),
    [
        ([1, 2], flow.int64),
        ([True, False], flow.bool),
        ([0.1, 0.2], flow.float64),
        ([1, 0.1], flow.float64),
        ([np.float32(1), np.float32(2)], flow.float32),
        ([np.arange(3, dtype=np.uint8)[::-1]] * 2, flow.uint8),
        ([flow.ones(2, 1)] * 3, flow.float32),
        ([flow.arange(4).view(2, 2), flow.arange(4).view(2, 2).t()], flow.int64),
        ([flow.arange(2), flow.ones(2) / 2], flow.float32),
        ([flow.empty(0, 2)] * 2, flow.float32),
    ],
)
def test_collating_keeps_values_and_types(samples, dtype):
    batch = default_collate(samples)
    assert batch.dtype is dtype
    assert_same(batch, np.array(samples))


def test_gradients_flow_through_collating():
    x = flow.ones(2, requires_grad=True)
    default_collate([x, 2 * x]).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_collating_keeps_the_structure():
    batch = default_collate([{"at": Point(n, (n, -n)), "name": name} for n, name in enumerate("ab")])
    assert batch["name"] == ["a", "b"] and isinstance(batch["at"], Point)
    assert batch["at"].x.tolist() == [0, 1] and epoch(batch["at"].y) == [[0, 1], [0, -1]]


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([], ValueError, "empty"),
        ([{"x": np.ones(2)}, {"x": np.ones(3)}], RuntimeError, r"sample\['x'\] has shape \[2\].*\[3\] in item 1"),
        ([(1, 2), (1,)], RuntimeError, "length 2.*length 1"),
        ([{"a": 1}, {"a": 1, "b": 2}], RuntimeError, r"keys \['a'\].*keys \['a', 'b'\]"),
        ([1, None], RuntimeError, "a number.*NoneType"),
        ([(1, None)], TypeError, r"sample\[1\] is of type NoneType"),
    ],
)
def test_samples_that_do_not_fit_are_named(samples, error, message):
    with pytest.raises(error, match=message):
        default_collate(samples)


def test_a_sample_that_contains_itself_is_refused():
    sample = []
    sample += [sample, sample]
    with pytest.raises(ValueError, match="more than 32 deep"):
        default_collate([sample])


def test_a_subclass_may_wrap_its_sampler_as_timms_does():
    class Endless(DataLoader):
        def __init__(self, *args):
            super().__init__(*args)
            self._DataLoader__initialized = False
            self.batch_sampler = itertools.cycle(self.batch_sampler)
            self._DataLoader__initialized = True

    loader = Endless(range(3), 2)
    assert [batch.tolist() for batch in itertools.islice(loader, 3)] == [[0, 1], [2], [0, 1]]
    with pytest.raises(ValueError, match="cannot be changed"):
        loader.batch_sampler = None


def test_a_batch_of_user_dicts_keeps_their_class():
    """A tokenizer's results are such, and programs call the batch's `to`."""

    class Encoding(UserDict):
        pass

    samples = [Encoding(ids=1), Encoding(ids=2)]
    (batch,) = DataLoader(samples, 2)
    assert (type(batch), batch["ids"].tolist(), samples[0]["ids"]) == (Encoding, [1, 2], 1)
