"""Special values, the edges of each dtype's range, and sums that must keep their digits."""

import numpy as np
import pytest

import minitensor as flow
import minitensor.nn.functional as F
from tests.ops.checks import LAYOUTS, contiguous, gradients
from tests.ops.table.row import FLOATS, INTEGERS, OURS, ones, tensor
from tests.support import assert_close, assert_same, to_array

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the special values
floats = pytest.mark.parametrize("dtype", FLOATS)
nan, inf = np.nan, np.inf


def sigmoid(x):
    return np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


def whole_range(dtype):
    """Random bit patterns, dense samples where the functions bend, and the neighbours of every edge."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    patterns = np.frombuffer(rng.bytes(100_000 * info.bits // 8), dtype)
    edges = np.array([0, 1, 40, info.max, info.tiny, info.smallest_subnormal, info.eps, info.eps / 2, inf], dtype)
    edges = np.concatenate([edges, np.log(edges[3:6]), np.log(edges[5:6]) - np.log(edges[1] * 2)])
    near = [edges, np.nextafter(edges, info.max), np.nextafter(edges, -info.max)]
    dense = [rng.uniform(0, reach, 30_000) for reach in (0.01, 2, 20, 1.2 * np.log(info.max))]
    magnitudes = np.concatenate([*near, *dense, [nan]]).astype(dtype)
    return np.concatenate([patterns, magnitudes, -magnitudes])


def assert_within_four_units(name, dtype, device="cpu"):
    x = whole_range(dtype)
    actual = to_array(getattr(flow, name)(flow.tensor(x, device=device)))
    exact = (sigmoid if name == "sigmoid" else getattr(np, name))(x.astype(np.longdouble))
    rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    assert_same(actual[~finite], rounded[~finite])
    assert_same(np.signbit(actual[x == 0]), np.signbit(rounded[x == 0]))
    unit = np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(dtype).max, 0)))
    error = (abs(actual - exact) / unit)[finite]
    assert error.max() <= 4, f"at {x[finite][error.argmax()]!r}"


@floats
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sqrt", "sin", "cos"])
def test_error_is_a_few_units_in_the_last_place(name, dtype):
    assert_within_four_units(name, dtype)


SPECIAL = [0.0, -0.0, 0.1, 0.5, 1, -1, 2.5, -3, 1e30, inf, -inf, nan]


@floats
@pytest.mark.parametrize("name", ["maximum", "minimum", "remainder", "fmod", "floor_divide", "pow", "isclose"])
def test_pairs_of_special_values(name, dtype):
    x = np.array(SPECIAL, dtype)
    actual = getattr(flow, name)(tensor(x[:, None]), tensor(x))
    assert_close(actual, getattr(np, name)(x[:, None], x), 4 * np.finfo(dtype).eps, 0)


def test_special_values_in_tests_and_steps():
    x = np.array(SPECIAL, "float32")
    for name in ("isnan", "isinf", "isfinite", "round", "floor", "ceil", "trunc", "abs"):
        assert_same(getattr(flow, name)(tensor(x)), getattr(np, name)(x))
    assert_same(tensor(x).relu(), np.maximum(x, 0))
    assert_same(tensor(x).clamp(-1, 1), x.clip(-1, 1))
    assert not flow.allclose(tensor(x), tensor(x))
    assert flow.allclose(tensor(x), tensor(x), equal_nan=True)


def test_nan_ranks_above_every_number():
    x = tensor([1, nan, inf, nan, -inf])
    assert_same(x.max(), nan)
    assert_same(x.min(), nan)
    assert (x.argmax().item(), x.argmin().item()) == (1, 1)
    assert x.argsort().tolist() == [4, 0, 2, 1, 3]
    assert x.topk(3).indices.tolist() == [1, 3, 2]


def test_softmax_of_extreme_scores():
    x = tensor([[1e4, 0, -1e4], [-inf, 0, 0]])
    assert_same(x.softmax(1), [[1, 0, 0], [0, 0.5, 0.5]])
    assert_same(x.log_softmax(1)[0], [0, -1e4, -2e4])
    assert_close(OURS.cross_entropy(x, tensor([2, 1]), reduction="none"), [2e4, np.log(2)])


def test_an_ignored_label_adds_nothing_even_at_an_impossible_class():
    x = tensor([[-inf, 0, 0], [0, 0, 0]], requires_grad=True)
    loss = OURS.cross_entropy(x, tensor([-100, 1]))
    assert_close(loss, np.log(3))
    assert_close(gradients([loss], [x], [None])[0], [[0, 0, 0], [1 / 3, -2 / 3, 1 / 3]])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (flow.relu, [0.0], [0]),
        (flow.abs, [0.0], [0]),
        (lambda x: x.clamp(0, 1), [0.0, 1.0, 2.0], [1, 1, 0]),
        (lambda x: flow.maximum(x, x.new_ones(())), [1.0], [0.5]),
        (flow.amax, [2.0, 1.0, 2.0], [0.5, 0, 0.5]),
        (lambda x: x.max(0).values, [2.0, 1.0, 2.0], [1, 0, 0]),
        (lambda x: x**0, [0.0], [0]),
        (lambda x: x**2, [0.0], [0]),
        (lambda x: 0**x, [0.0, 2.0], [0, 0]),
        (flow.std, [3.0, 3.0], [0, 0]),
        (flow.prod, [2.0, 0.0, 3.0], [0, 6, 0]),
    ],
)
def test_gradient_at_kinks_and_ties(function, x, expected):
    leaf = tensor(x, requires_grad=True)
    function(leaf).sum().backward()
    assert_same(leaf.grad, expected)


DIVISIONS = {
    "floor_divide": flow.floor_divide,
    "remainder": flow.remainder,
    "fmod": flow.fmod,
    "trunc_divide": lambda x, y: flow.div(x, y, rounding_mode="trunc"),
}


@pytest.mark.parametrize("name", DIVISIONS)
@pytest.mark.parametrize("dtype", ["int64", "uint8"])
def test_integer_division_by_zero(name, dtype):
    x, y = ones(37, dtype=dtype), ones(37, dtype=dtype)
    y[36] = 0
    for divisor in (y, 0):
        with pytest.raises(RuntimeError, match=f"{name}: ZeroDivisionError"):
            DIVISIONS[name](x, divisor)
    assert_same(DIVISIONS[name](x[:36], y[:36]), np.full(36, "divide" in name))


@pytest.mark.parametrize("dtype", INTEGERS[1:])
def test_the_least_integer_over_minus_one_wraps(dtype):
    least = np.iinfo(dtype).min
    for name, divide in DIVISIONS.items():
        assert divide(tensor(np.array([least], dtype)), -1).item() == (least if "divide" in name else 0)


def test_large_integers_stay_exact():
    x = tensor([2**62 + 1, -(2**62) - 3])
    assert (x + 1).tolist() == [2**62 + 2, -(2**62) - 2]
    assert (x // 3).tolist() == [(2**62 + 1) // 3, (-(2**62) - 3) // 3]
    assert (x == 2**62).tolist() == [False, False]
    assert x.sum().item() == (x @ ones(2, dtype="int64")).item() == -2
    assert (tensor([3]) ** 39).item() == 3**39
    assert (tensor([2, 1, -1]) ** tensor([-3])).tolist() == [0, 1, -1]


def test_numbers_beyond_a_narrow_dtype_do_not_wrap():
    x = tensor([0, 44, 255], dtype=flow.uint8)
    assert (x == 300).tolist() == (x < -1).tolist() == [False] * 3
    assert x.clamp(-1, 300).tolist() == [0, 44, 255]


def test_a_count_past_the_last_float32_integer():
    assert ones(1).expand(2**24 + 1000).sum().item() == 2**24 + 1000
    assert_same(ones(2).expand(2**24 + 1000, 2).sum(0), [2**24 + 1000] * 2)


def test_ten_million_tenths():
    x, tenth = ones(1).new_full((10**7,), 0.1), float(np.float32(0.1))
    assert_same(x.sum(), np.float32(10**7 * tenth))
    assert_same(x.view(-1, 20).sum(0), np.full(20, 500_000 * tenth, "float32"))
    assert x.mean().item() == tenth
    assert_close(x @ ones(1).expand(10**7), 10**7 * tenth, rtol=1e-5)


@pytest.mark.parametrize("layout", [contiguous, *LAYOUTS[:2]])
def test_a_huge_mean_does_not_swamp_the_variance(layout):
    array = (np.random.default_rng(0).standard_normal((8, 3, 9, 9)) + 1e6).astype("float32")
    exact, dims = array.astype("float64"), (0, 2, 3)
    x, mean, variance = layout(array), ones(3), ones(3)
    y = OURS.nn.functional.batch_norm(x, mean, variance, training=True, momentum=1)
    assert_close(mean, exact.mean(dims), rtol=1e-7)
    assert_close(variance, exact.var(dims, ddof=1), rtol=1e-6)
    assert_close(to_array(y).var(dims), np.ones(3), rtol=1e-4)
    assert_close(x.var(dims), exact.var(dims, ddof=1), rtol=1e-6)


@pytest.mark.parametrize(
    "factors",
    [
        np.arange(600.0),
        np.array([2.0**-1000, 1, 2.0**1000, 2.0**1000, 2.0**-1000, 2.0**-1000, 3]),
        np.array([2.0**-1074, 2.0**1023, -3, inf, 2, 0, 1]),
        np.array([2, nan, 0]),
    ],
)
def test_a_running_product_overflows_only_where_one_by_one_it_would(plain, factors):
    np.testing.assert_array_equal(to_array(flow.tensor(factors, device=plain).cumprod(0)), factors.cumprod())


def test_the_gradient_of_a_running_product_before_a_zero():
    x = flow.tensor([2.0, 3.0, 0.0, *[1e30] * 20], requires_grad=True)
    x.cumprod(0)[:3].sum().backward()
    assert x.grad.tolist() == [4, 2, 6, *[0] * 20]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.kl_div(x.log_softmax(0), y.softmax(0), reduction="sum"),
        lambda x, y: F.kl_div(x.log_softmax(0), y.log_softmax(0), reduction="sum", log_target=True),
        lambda x, y: F.cross_entropy(x, y.softmax(0)),
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="sum"),
        lambda x, y: F.poisson_nll_loss(x, y.exp(), reduction="sum"),
    ],
)
def test_a_class_that_both_sides_mask_adds_nothing_to_a_loss(loss):
    def outcome(*masked):
        x, y = (flow.tensor([*logits, *masked], requires_grad=True) for logits in ([1.0, 2.0], [0.5, -1.0]))
        (value := loss(x, y)).backward()
        return [value.item(), *flow.stack([x.grad, y.grad], 1).flatten().tolist()]

    assert outcome(-inf) == pytest.approx([*outcome(), 0, 0], abs=1e-6)


def test_a_weight_of_zero_is_never_drawn():
    weights = flow.tensor([0.0, 5.0, 1.0])
    assert sorted(weights.multinomial(2).tolist()) == [1, 2]
    with pytest.raises(RuntimeError, match="each sample needs a weight"):
        weights.multinomial(3)


def test_linear_takes_a_vector_of_weights():
    x, weight = flow.arange(6.0).view(2, 3), flow.tensor([1.0, 0.0, 2.0])
    assert (F.linear(x, weight).tolist(), F.linear(x[1], weight, flow.tensor(1.0)).tolist()) == ([4, 13], 14)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_masked_scores_that_do_not_count_leave_cross_entropy_finite(plain, smoothing):
    def outcome(masked):
        x = flow.tensor([[1.0, 2.0, masked], [masked] * 3], device=plain, requires_grad=True)
        labels, weight = flow.tensor([0, -100], device=plain), flow.tensor([1.0, 1.0, 0.0], device=plain)
        (loss := F.cross_entropy(x, labels, weight, label_smoothing=smoothing)).backward()
        return [loss.item(), *x.grad.flatten().tolist()]

    assert outcome(-inf) == pytest.approx(outcome(-1000.0))


def test_a_floored_quotient_of_zero_has_the_true_quotients_sign(plain):
    pairs = [(x, y) for x in (0.0, -0.0, 1.0, -1.0) for y in (3.0, -3.0, np.inf, -np.inf)]
    x, y = flow.tensor(pairs, device=plain).unbind(1)
    assert [*map(repr, (x // y).tolist())] == [repr(a // b) for a, b in pairs]
