import itertools
import linecache
import random
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import minitensor as flow
from minitensor.memory.allocator import MIB, NOTHING, BinAllocator, outside_locks
from minitensor.memory.recycling import with_shortcut


class FakeDevice:
    """Hands out neighbouring addresses, so that a merge across two blocks would go unnoticed by the allocator."""

    def __init__(self, capacity=1 << 50):
        self.capacity, self.blocks, self.top = capacity, {}, 1 << 20
        self.allocator = with_shortcut(BinAllocator("fake", self.acquire, self.blocks.pop))

    def acquire(self, size):
        if sum(self.blocks.values()) + size > self.capacity:
            return None
        self.blocks[self.top], self.top = size, self.top + size
        return self.top - size

    def largest_gap(self, pieces):
        largest = 0
        for start, size in self.blocks.items():
            inside = sorted((p.address, p.address + p.size) for p in pieces if start <= p.address < start + size)
            edges = [start, *(edge for span in inside for edge in span), start + size]
            assert edges == sorted(edges), "pieces overlap, or leave their block"
            largest = max(largest, *(high - low for low, high in zip(edges[::2], edges[1::2], strict=True)))
        return largest


def free(*pieces):
    for piece in pieces:
        piece.release(piece)


@pytest.fixture
def device():
    return FakeDevice()


@pytest.fixture
def allocate(device):
    return device.allocator.allocate


@pytest.mark.parametrize(("asked", "given"), [(0, 0), (1, 512), (512, 512), (513, 1024), (3 * MIB + 1, 3 * MIB + 512)])
def test_requests_round_up_to_512_bytes(device, allocate, asked, given):
    piece = allocate(asked)
    assert (piece.size, piece.address % 512, device.allocator.statistics().live) == (given, 0, given)
    free(piece)
    assert device.allocator.statistics().live == 0


@pytest.mark.parametrize(
    ("asked", "block"), [(1, 2), (MIB - 512, 2), (MIB, 20), (10 * MIB - 512, 20), (10 * MIB, 10), (10 * MIB + 1, 12)]
)
def test_block_sizes(device, allocate, asked, block):
    allocate(asked)
    assert list(device.blocks.values()) == [block * MIB]


def test_best_fit_takes_the_smallest_hole_and_the_lowest_of_equals(allocate):
    wide, _, low, _, high, _ = (allocate(size * MIB) for size in (3, 1, 2, 1, 2, 1))
    addresses = [piece.address for piece in (low, high, wide)]
    free(high, wide, low)
    assert [allocate(2 * MIB).address for _ in range(3)] == addresses


def test_freed_neighbours_merge(device, allocate):
    first, second, third, _ = (allocate(5 * MIB) for _ in range(4))
    address = first.address
    free(first, third, second)
    assert allocate(15 * MIB).address == address
    assert len(device.blocks) == 1


def test_recycled_small_pieces_merge_before_the_pool_grows(device, allocate):
    free(*[allocate(512) for _ in range(4096)])
    allocate(MIB - 512)
    assert device.allocator.statistics().blocks_acquired == 1


def test_small_survivors_do_not_break_up_a_huge_block(device, allocate):
    huge = allocate(400 * MIB)
    address = huge.address
    free(huge)
    for _ in range(10):
        allocate(4000)
    assert allocate(400 * MIB).address == address
    assert device.allocator.statistics().reserved == 402 * MIB


def test_reserved_stays_near_live_when_small_tensors_outlive_big_ones(device, allocate):
    for _ in range(100):
        big = allocate(30 * MIB), allocate(30 * MIB)
        allocate(2000)
        free(*big)
    counts = device.allocator.statistics()
    assert counts.peak_reserved <= counts.peak_live + 2 * MIB


@pytest.mark.parametrize("batches", [range(8, 108), range(107, 7, -1), random.Random(0).sample(range(8, 108), 100)])
def test_reserved_stays_near_live_when_batch_sizes_drift(device, allocate, batches):
    for batch in batches:
        free(*[allocate(batch * per_image) for per_image in (3_200_000, 800_000, 3_200_000, 1_600_000, 400_000)])
    counts = device.allocator.statistics()
    assert counts.peak_reserved <= 1.25 * counts.peak_live


def test_a_repeated_pattern_stops_asking_the_system(device, allocate):
    def step():
        sizes, held = random.Random(1), []
        for _ in range(200):
            held.append(allocate(sizes.choice([600, 200_000, 3 * MIB, 13 * MIB, 25 * MIB, 50 * MIB])))
            if sizes.random() < 0.4:
                free(held.pop(sizes.randrange(len(held))))
        free(*held)
        return device.allocator.statistics().blocks_acquired

    acquired = [step() for _ in range(12)]
    assert acquired[-1] == acquired[-5]


def test_a_refusal_returns_free_blocks_and_retries():
    device = FakeDevice(capacity=40 * MIB)
    free(*[device.allocator.allocate(MIB // 2) for _ in range(40)])
    device.allocator.allocate(30 * MIB)
    counts = device.allocator.statistics()
    assert (counts.retries, counts.failures, counts.reserved) == (1, 0, 30 * MIB)


def test_a_snug_block_serves_when_a_full_one_is_refused():
    device = FakeDevice(capacity=5 * MIB)
    device.allocator.allocate(3 * MIB)
    assert list(device.blocks.values()) == [4 * MIB]


def test_out_of_memory_gives_the_figures_and_leaves_the_allocator_usable():
    device = FakeDevice(capacity=40 * MIB)
    held = device.allocator.allocate(11 * MIB)
    with pytest.raises(
        flow.OutOfMemoryError, match=r"30\.00 MiB requested, with 11\.00 MiB live and 12\.00 MiB reserved"
    ):
        device.allocator.allocate(30 * MIB)
    free(held)
    assert device.allocator.allocate(30 * MIB).size == 30 * MIB


def test_empty_cache_returns_exactly_the_wholly_free_blocks(device, allocate):
    kept, *others = (allocate(size) for size in (2 * MIB, 2 * MIB, 30 * MIB, 100))
    free(*others)
    device.allocator.empty_cache()
    assert device.blocks == {kept.address: 20 * MIB}


SIZES = st.one_of(st.integers(1, 20_000), st.integers(1, MIB), st.integers(MIB, 12 * MIB), st.integers(1, 40 * MIB))


@given(st.lists(st.one_of(SIZES, SIZES, st.integers(-50, 0)), min_size=20, max_size=80))
def test_random_requests_against_a_model(script):
    """A positive number allocates, a negative one frees, and zero empties the cache."""
    device, live = FakeDevice(capacity=64 * MIB), []
    for number in script:
        if number > 0:
            try:
                live.append(device.allocator.allocate(number))
                assert 0 <= live[-1].size - number < 512
            except flow.OutOfMemoryError:
                assert device.largest_gap(live) < number
                assert device.capacity - sum(device.blocks.values()) < number + 2 * MIB
        elif number == 0:
            device.allocator.empty_cache()
        elif live:
            free(live.pop(number % len(live)))
        counts = device.allocator.statistics()
        device.largest_gap(live)
        assert (counts.live, counts.reserved) == (sum(piece.size for piece in live), sum(device.blocks.values()))
    free(*live)
    device.allocator.empty_cache()
    assert not device.blocks


def test_a_release_may_arrive_in_the_middle_of_an_allocation(device):
    victims, order = [], []

    def acquire(size):
        free(*victims)
        outside_locks(lambda: order.append(allocator.statistics().live))
        order.append("acquired")
        return device.acquire(size)

    allocator = BinAllocator("fake", acquire, device.blocks.pop)
    victims.append(allocator.allocate(12 * MIB))
    allocator.allocate(30 * MIB)
    assert order == ["acquired", 12 * MIB, "acquired", 30 * MIB]


def test_the_piece_freed_last_is_handed_on_with_no_lock_and_stays_counted(device, allocate):
    small, other = allocate(600), allocate(5000)
    free(other, small)
    lock, device.allocator.lock = device.allocator.lock, None
    assert allocate(1000) is small
    device.allocator.lock = lock
    assert allocate(1000) not in (small, other)
    counts = device.allocator.statistics()
    assert (counts.live, counts.peak_live, counts.allocations) == (2048, 1024 + 5120, 4)


@given(st.lists(st.tuples(st.sampled_from([0, 1, 600, 1000, 5000, 256 << 10, 300_000, 3 * MIB]), st.integers(0, 3))))
def test_the_shortcut_counts_as_the_allocator_does(steps):
    def counts(is_plain):
        allocator, live, seen = FakeDevice().allocator, [], []
        if is_plain:
            del allocator.allocate
        for size, freed in steps:
            live.append(allocator.allocate(size))
            assert len({*live} - {NOTHING}) == sum(piece is not NOTHING for piece in live)
            seen.append((live[-1].size, allocator._counts.peak_live, allocator._counts.allocations))
            free(*(live.pop(0) for _ in range(min(freed, len(live)))))
        return seen, allocator.statistics().live

    assert counts(is_plain=False) == counts(is_plain=True)


def test_threads_never_share_a_piece(device, allocate):
    kept = [[] for _ in range(4)]

    def work(pieces, seed):
        choices = random.Random(seed)
        for _ in range(3000):
            pieces.append(allocate(choices.choice([100, 5000, 70_000, 2 * MIB])))
            if len(pieces) > 20:
                free(pieces.pop(choices.randrange(20)))

    threads = [threading.Thread(target=work, args=(pieces, seed)) for seed, pieces in enumerate(kept)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    live = [piece for pieces in kept for piece in pieces]
    device.largest_gap(live)
    assert (len(live), device.allocator.statistics().live) == (80, sum(piece.size for piece in live))


def test_an_interrupt_at_any_line_leaves_the_allocator_whole():
    def script(allocator, live):
        for size in (600, 3 * MIB, 2 * MIB, 400_000, 30 * MIB):
            live.append(allocator.allocate(size))
        free(live.pop(), live.pop(1), live.pop(0))
        for size in (MIB, 40 * MIB, 900_000):
            live.append(allocator.allocate(size))
        free(allocator.allocate(600))
        live.append(allocator.allocate(600))
        free(live.pop(0))
        allocator.empty_cache()

    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, argument):
            # CPython takes no interrupt at a `try`, nor between the end of a `with` body and the release of its lock.
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            is_ours = frame.f_globals["__name__"].startswith("minitensor.memory")
            if event == "line" and is_ours and text not in ("try:", "with self.lock:") and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        return trace

    for line in itertools.count():
        device, live = FakeDevice(), []
        sys.settrace(interrupt_at(line))
        try:
            script(device.allocator, live)
        except KeyboardInterrupt:
            sys.settrace(None)
        else:
            sys.settrace(None)
            break
        script(device.allocator, more := [])
        device.largest_gap(live + more)
        free(*live, *more)
        device.allocator.empty_cache()
        assert len(device.blocks) <= 1  # only what was in hand at that moment may be lost
    assert line > 300
