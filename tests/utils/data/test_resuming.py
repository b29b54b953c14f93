import functools
import io
import itertools
import json
import operator
import random

import numpy as np
import pytest

import minitensor as flow
from minitensor.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from tests.utils.data.support import Computed, Shards, augmented, plain, seed_everything

SAMPLES = Computed(augmented, 10)


class ShuffledByRandom:
    def __iter__(self):
        return iter(random.sample(range(10), 10))


class Rotating:
    """Its order comes from a state of its own."""

    turn = 0

    def __iter__(self):
        self.turn += 1
        return iter([(n + self.turn) % 10 for n in range(10)])


class SavedRotating(Rotating):
    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


DRAWS = {
    "minitensor": lambda _: flow.rand(()).item(),
    "random": lambda _: random.gauss(0, 1),
    "numpy": lambda _: np.random.randn(),
    "its own": lambda owner: owner.generator.random() + owner.other.random(),
}


class Buffered(IterableDataset):
    """A stream that shuffles as it goes."""

    def __init__(self, draw):
        self.draw, self.generator, self.other = draw, random.Random(1), np.random.default_rng(1)

    def __iter__(self):
        worker = get_worker_info()
        items = list(range(10 // worker.num_workers if worker else 10))
        while items:
            drawn = self.draw(self)
            yield items.pop(int(abs(drawn) * 1000) % len(items)), drawn


class Drawing(Dataset):
    def __init__(self):
        self.generator = np.random.RandomState(0)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return *augmented(index), self.generator.rand()


def seed_worker(identity):
    """PyTorch's recipe, and a generator for the data set."""
    seed = flow.initial_seed() % 2**32
    np.random.seed(seed), random.seed(seed)
    get_worker_info().dataset.generator = np.random.RandomState(seed + 1)


LOADERS = {
    "shuffled": lambda **options: DataLoader(SAMPLES, 2, True, **options),
    "in order": lambda **options: DataLoader(SAMPLES, 2, **options),
    "own generator": lambda **options: DataLoader(SAMPLES, 2, True, generator=flow.Generator(), **options),
    "rounds": lambda **options: DataLoader(SAMPLES, 5, sampler=RandomSampler(SAMPLES, num_samples=25), **options),
    "weighted": lambda **options: DataLoader(
        SAMPLES, 2, sampler=WeightedRandomSampler([1] * 10, 10, generator=flow.Generator()), **options
    ),
    "distributed": lambda **options: DataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES, 2, 1), **options),
    "by random": lambda **options: DataLoader(SAMPLES, 2, sampler=ShuffledByRandom(), **options),
    "stateful": lambda **options: DataLoader(SAMPLES, 2, sampler=SavedRotating(), **options),
    "stream": lambda **options: DataLoader(Shards(10 - options["num_workers"], 2), 2, **options),
}


def train(loader, first_epoch=0):
    """Three epochs. Gives each step's batch, with the epoch and the state to resume from; None marks an epoch's end."""
    for epoch in range(first_epoch, 3):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            dropout = (
                flow.rand(1) + random.gauss(0, 1) + np.random.randn(401).sum().item() + random.choices([0], k=700)[0]
            )
            yield plain([[*batch, dropout]]), epoch, loader.state_dict()
        yield None, epoch + 1, loader.state_dict()


def through_a_file(state):
    flow.save(state, file := io.BytesIO())
    file.seek(0)
    return flow.load(file)


def assert_resumes(loader):
    seed_everything(1)
    unbroken = list(train(loader()))
    end = [place for place, (batch, *_) in enumerate(unbroken) if batch is None][1]
    for stop in (end - 3, end - 1, end):  # in the middle of the second epoch, at its last batch, and after it
        _, epoch, state = unbroken[stop]
        seed_everything(2)
        (resumed := loader()).load_state_dict(through_a_file(state))
        assert [batch for batch, *_ in train(resumed, epoch)] == [batch for batch, *_ in unbroken[stop + 1 :]]


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_goes_on_as_the_unbroken_one(kind, workers):
    assert_resumes(lambda: LOADERS[kind](num_workers=workers, persistent_workers=bool(workers)))


@pytest.mark.filterwarnings("error:DataLoader")
@pytest.mark.parametrize("draw", DRAWS)
def test_a_stream_that_shares_its_generator_with_the_training_step_resumes(draw):
    assert_resumes(lambda: DataLoader(Buffered(DRAWS[draw]), 2))


@pytest.mark.filterwarnings("error:DataLoader")
@pytest.mark.parametrize("persists", [False, True])
@pytest.mark.parametrize(
    "make", [Drawing, lambda: Buffered(lambda x: DRAWS["numpy"](x) + DRAWS["its own"](x))], ids=["indexed", "stream"]
)
@pytest.mark.slow
def test_generators_that_worker_init_fn_seeded_resume(make, persists):
    assert_resumes(
        lambda: DataLoader(make(), 2, num_workers=2, worker_init_fn=seed_worker, persistent_workers=persists)
    )


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, value):
        return value + self.generator.random()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transforms_generator_resumes_under_any_name(workers):
    class Jittered(Dataset):
        def __init__(self):
            self.first, self.others = Jitter(), [abs, Jitter()]

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.others[1](self.first(index))

    assert_resumes(lambda: DataLoader(Jittered(), 2, num_workers=workers))


def test_what_worker_init_fn_seeds_is_left_alone_and_the_rest_differs_between_epochs():
    def draws(index):
        return np.random.rand(), flow.rand(()).item(), random.random()

    def seed(identity):
        np.random.seed(7), flow.manual_seed(7)

    loader = DataLoader(Computed(draws, 3), None, num_workers=1, worker_init_fn=seed)
    first, second = (np.array(list(loader)) for _ in range(2))
    seed(0)
    assert first[:, :2].tolist() == second[:, :2].tolist() == [list(draws(0)[:2]) for _ in range(3)]
    assert not set(first[:, 2]) & set(second[:, 2])


def test_workers_that_seed_one_order_for_a_stream_share_it_out():
    class Agreed(IterableDataset):
        def __iter__(self):
            random.seed(3)
            return itertools.islice(Buffered(DRAWS["random"]), get_worker_info().id, None, 2)

    assert sorted(item for item, _ in DataLoader(Agreed(), None, num_workers=2)) == list(range(5))


def resumed_with(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def state_after(loader, count):
    return plain(itertools.islice(loader, count)), loader.state_dict()


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_an_epoch_may_be_broken_at_every_batch(kind):
    seed_everything(1)
    unbroken = plain(LOADERS[kind](num_workers=2))
    seed_everything(1)
    pieces, state = [], LOADERS[kind](num_workers=2).state_dict()
    for _ in unbroken:
        state = resumed_with(LOADERS[kind](num_workers=2), state).state_dict()
        piece, state = state_after(resumed_with(LOADERS[kind](num_workers=2), state), 1)
        pieces += piece
    assert pieces == unbroken


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 1), (3, 1)])
def test_the_number_of_workers_may_change_and_batches_may_have_come_out_of_order(before, after):
    seen, state = state_after(DataLoader(SAMPLES, shuffle=True, num_workers=before, in_order=False), 4)
    seen += plain(resumed_with(DataLoader(SAMPLES, shuffle=True, num_workers=after), state))
    assert sorted(index for (index,), *_ in seen) == list(range(10))


class Reciprocals(IterableDataset):
    def __iter__(self):
        return map(functools.partial(operator.truediv, 1), [1, 0, 2, 4])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_bad_sample_is_not_raised_again(workers):
    batches = iter(loader := DataLoader(Reciprocals(), None, num_workers=workers))
    with pytest.raises(ZeroDivisionError):
        list(batches)
    states = loader.state_dict(), next(batches) and loader.state_dict()
    assert [list(resumed_with(loader, state)) for state in states] == [[0.5, 0.25], [0.25]]


def test_the_state_of_one_rank_resumes_them_all(as_rank):
    def loader(rank):
        as_rank(rank, 2)
        flow.manual_seed(1)
        return DataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES), num_workers=1)

    (second := loader(1)).sampler.set_epoch(3)
    unbroken = plain(second) + plain(second)
    (first := loader(0)).sampler.set_epoch(3)
    state = state_after(first, 2)[1]
    resumed = resumed_with(loader(1), state)
    assert plain(resumed) + plain(resumed) == unbroken[2:]

    flow.manual_seed(5)  # a rank with a seed of its own keeps it
    assert plain(resumed_with(resumed, state)) == unbroken[2:5] and flow.initial_seed() == 5


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        (lambda: DataLoader(SAMPLES, 2), lambda: DataLoader(SAMPLES, 3), "batch_size was 2.*now 3"),
        (lambda: DataLoader(SAMPLES), lambda: DataLoader(range(9)), r"len\(dataset\) was 10"),
        (lambda: DataLoader(Shards(4)), lambda: DataLoader(Shards(2, 2), num_workers=2), "num_workers was 0"),
        (lambda: DataLoader(SAMPLES), lambda: DataLoader(SAMPLES, generator=flow.Generator()), "has a generator"),
    ],
)
def test_the_state_of_another_loader_is_refused(saved, loading, message):
    with pytest.raises(ValueError, match=message):
        loading().load_state_dict(state_after(saved(), 1)[1])
    with pytest.raises(ValueError, match=r"state_dict\(\) gives"):
        loading().load_state_dict({"epoch": 1})


def test_an_order_that_cannot_be_repeated_is_refused():
    loader = DataLoader(SAMPLES, sampler=Rotating())
    with pytest.raises(RuntimeError, match="another order"):
        list(resumed_with(loader, state_after(loader, 2)[1]))
    with pytest.raises(RuntimeError, match="after 3 batches, as there are 2"):
        list(resumed_with(DataLoader(Shards(2)), state_after(DataLoader(Shards(5)), 3)[1]))


class Buckets:
    def __iter__(self):
        for start in (0, 50):
            yield from random.sample(range(start, start + 50), 50)


@pytest.mark.filterwarnings("error:DataLoader")
def test_a_sampler_that_shares_its_generator_with_the_samples_may_be_broken_twice():
    seen, state = [], DataLoader(Computed(augmented, 100), 10, sampler=Buckets()).state_dict()
    for count in (6, 2, 2):
        piece, state = state_after(
            resumed_with(DataLoader(Computed(augmented, 100), 10, sampler=Buckets()), state), count
        )
        seen += [index for indices, *_ in piece for index in indices]
    assert sorted(seen) == list(range(100))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_cannot_be_repeated_gets_a_warning(workers):
    loader = DataLoader(Buffered(lambda _: random.Random().random()), 2, num_workers=workers)
    with pytest.warns(UserWarning, match="starts with other samples"):
        list(resumed_with(loader, state_after(loader, 2)[1]))


def test_a_generator_that_was_seeded_under_a_stream_gets_a_warning():
    batches = iter(loader := DataLoader(Buffered(DRAWS["random"]), 2))
    next(batches), random.seed(5), next(batches)
    with pytest.warns(UserWarning, match="draws from random, which was seeded again"):
        list(resumed_with(loader, loader.state_dict()))


@pytest.mark.parametrize(("seed", "is_taken_over"), [(0, True), (1, False)])
def test_a_data_sets_generator_comes_from_another_rank_only_if_they_were_seeded_alike(as_rank, seed, is_taken_over):
    as_rank(0, 2)
    state = state_after(first := DataLoader(Drawing()), 2)[1]
    as_rank(1, 2)
    (data := Drawing()).generator.seed(seed)
    resumed_with(DataLoader(data), state)
    assert (data.generator.rand() == first.dataset.generator.rand()) is is_taken_over


def test_a_stream_that_ranks_shuffle_apart_warns_of_another_ranks_state(as_rank):
    as_rank(0, 2)
    state = state_after(DataLoader(Buffered(DRAWS["minitensor"])), 2)[1]
    as_rank(1, 2), flow.manual_seed(1)
    with pytest.warns(UserWarning, match="a state for each rank"):
        resumed_with(DataLoader(Buffered(DRAWS["minitensor"])), state)
