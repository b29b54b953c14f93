import numpy as np
import pytest

import minitensor as flow
from minitensor.core.apply import apply
from minitensor.ops.nn.dropout import dropout
from minitensor.ops.tensor.creation import factory
from minitensor_kernels.expression import call
from tests.ops import references
from tests.ops.table.row import FLOATS, ones
from tests.support import assert_close, assert_same, to_array

COUNT = 200_000
ERROR = 5 / COUNT**0.5  # five standard errors of the mean, where the deviation is 1

# The known answers of Random123: a counter, a key, and the result.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def signed(low, high):
    return int.from_bytes((high << 32 | low).to_bytes(8), signed=True)


# No tensor is long enough to reach the indices of the known answers, so this op takes the index as a number.
_AT_INDEX = factory(
    "test_philox", "seed offset index", lambda out, seed, offset, index: call("random_below", seed, offset, index, -1)
)
_NORMAL_AT_INDEX = factory("test_philox_normal", "seed offset index", lambda out, *key: call("normal_float64", *key))


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_known_answers(counter, key, answer):
    assert references.philox(counter, key) == answer
    numbers = signed(*key), signed(*counter[2:]), signed(*counter[:2])
    assert apply(_AT_INDEX, numbers, (ones(dtype="int64")._spec,)).item() == signed(*answer[:2])
    first, second = ((high << 32 | low) / 2**64 for low, high in (answer[:2], answer[2:]))
    normal = np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second)
    assert_close(apply(_NORMAL_AT_INDEX, numbers, (ones(dtype="float64")._spec,)), normal, 1e-13, 0)


def test_each_draw_takes_the_next_offset():
    flow.manual_seed(2**63 + 5)
    for offset in range(3):
        assert_same(flow.rand(3, 7), (references.random_words(2**63 + 5, offset, (3, 7))[0] >> 40) / 2**24)


@pytest.mark.parametrize(
    "draw",
    [
        lambda **options: flow.rand(50, **options),
        lambda **options: flow.randn(50, **options),
        lambda **options: flow.randint(1000, (50,), **options),
        lambda **options: flow.randperm(50, **options),
        lambda **options: ones(50).uniform_(**options),
        lambda **options: ones(50).normal_(**options),
        lambda **options: ones(50).bernoulli_(**options),
    ],
)
def test_seeding(draw):
    flow.manual_seed(1)
    first, state, second = draw(), flow.get_rng_state(), draw()
    assert not flow.equal(first, second)
    flow.set_rng_state(state)
    assert_same(draw(generator=flow.Generator().manual_seed(1)), first)
    assert_same(draw(), second)
    flow.manual_seed(2)
    assert not flow.equal(draw(), first)


@pytest.mark.parametrize("dtype", FLOATS)
def test_moments(dtype):
    uniform, normal = (to_array(draw(COUNT, dtype=getattr(flow, dtype))) for draw in (flow.rand, flow.randn))
    assert 0 <= uniform.min() < 1e-3 < 0.999 < uniform.max() < 1
    assert_close([np.mean(uniform**power) for power in (1, 2, 3)], [1 / 2, 1 / 3, 1 / 4], 0, 0.3 * ERROR)
    for power, moment, deviation in ((1, 0, 1), (2, 1, 2**0.5), (3, 0, 15**0.5), (4, 3, 96**0.5)):
        assert abs(np.mean(normal**power) - moment) < deviation * ERROR
    assert abs(np.mean(normal[1:] * normal[:-1])) < ERROR


def test_uniform_never_rounds_up_to_its_end():
    assert set(ones(1000).uniform_(2**23, 2**23 + 2).tolist()) == {2**23, 2**23 + 1}
    assert ones(2).uniform_(3, 3).tolist() == [3, 3]


def test_randint_covers_its_range_evenly():
    values, counts = np.unique(to_array(flow.randint(-2, 3, (COUNT,))), return_counts=True)
    assert values.tolist() == [-2, -1, 0, 1, 2]
    assert_close(counts / COUNT, [0.2] * 5, 0, 0.4 * ERROR)
    widest = to_array(flow.randint(-(2**63), 2**63, (1000,)))
    assert widest.min() < -(2**62) and widest.max() > 2**62
    assert set(flow.randint(254, 256, size=(100,), dtype=flow.uint8).tolist()) == {254, 255}


@pytest.mark.parametrize("n", [0, 1, 1000])
def test_randperm_is_a_permutation(n):
    assert sorted(flow.randperm(n).tolist()) == list(range(n))


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_bernoulli_frequency(p):
    assert abs(ones(COUNT).bernoulli_(p).mean().item() - p) <= (p * (1 - p)) ** 0.5 * ERROR


@pytest.mark.parametrize("p", [0.3, 1])
def test_dropout_and_its_gradient_share_a_mask(p):
    x = ones(500, COUNT // 500).t().requires_grad_()
    y = dropout(x, p)
    flow.rand(3)
    state = flow.get_rng_state()
    y.backward(ones(*y.shape))
    assert_same(x.grad, y)
    assert_same(flow.get_rng_state(), state)
    assert abs((y == 0).float().mean().item() - p) <= (p * (1 - p)) ** 0.5 * ERROR


def test_idle_dropout_is_its_input():
    x = ones(3)
    assert dropout(x, 0.5, training=False) is x
    assert dropout(x, 0) is x


@pytest.mark.parametrize("span", [1, 3, 1000, 2**32 + 1, 2**63 - 1, 2**63 + 5, 2**64 - 1])
def test_randint_is_the_remainder_of_a_word(span):
    flow.manual_seed(4)
    expected = [word % span - 2**63 for word in references.random_words(4, 0, (999,))[0].tolist()]
    assert flow.randint(-(2**63), span - 2**63, (999,)).tolist() == expected


def test_randperm_is_the_order_of_random_keys():
    """As in 0.1.0, whose saved loaders shuffle again as they resume."""
    flow.manual_seed(4)
    assert_same(flow.randperm(70_000), np.argsort(references.random_words(4, 0, (70_000,))[0] % (2**63 - 1)))


def test_multinomial_with_replacement_over_several_blocks_of_rows():
    weights = flow.randint(3, (70, 9001)).float()
    flow.manual_seed(4)
    edges, fractions = to_array(weights).cumsum(1), references.random_words(4, 0, (70, 5))[0] / 2**64
    expected = [np.searchsorted(row, own * row[-1], "right") for row, own in zip(edges, fractions, strict=True)]
    assert_same(weights.multinomial(5, True), expected)
