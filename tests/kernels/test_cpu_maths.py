"""The CPU's functions of floats, in units in the last place against wider arithmetic."""

import math

import numpy as np
import pytest

import minitensor as flow
from tests.kernels.test_targets import ROOT, skip_unless_narrower
from tests.support import assert_close, assert_same, run_python

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
floats = pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
WIDER = {"float32": np.float64, "float64": np.longdouble}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 1e30, -1e30, 1e-40, math.inf, -math.inf, math.nan]


def by_element(function):
    return lambda x: np.array([function(value) for value in x.astype("float64")])


# The reference, and the greatest error. Python's error functions are themselves off by a unit of float64.
UNARY = {
    "exp": (np.exp, 1),
    "exp2": (np.exp2, 1),
    "expm1": (np.expm1, 1.8),
    "log": (np.log, 1),
    "log2": (np.log2, 1.5),
    "log10": (np.log10, 1),
    "log1p": (np.log1p, 1),
    "tanh": (np.tanh, 1.5),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 2.5),
    "sin": (np.sin, 1.6),
    "cos": (np.cos, 1.6),
    "tan": (np.tan, 2.5),
    "asin": (np.arcsin, 2.2),
    "acos": (np.arccos, 1.5),
    "atan": (np.arctan, 1.6),
    "sinh": (np.sinh, 3),
    "cosh": (np.cosh, 3),
    "asinh": (np.arcsinh, 2.5),
    "acosh": (np.arccosh, 3),
    "atanh": (np.arctanh, 2.5),
    "erf": (by_element(math.erf), 2),
    "erfc": (by_element(math.erfc), 5),
}


def samples(dtype, seed=0, count=20_000):
    """Any bits at all, and numbers of ordinary sizes."""
    rng = np.random.default_rng(seed)
    anything = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    ordinary = [rng.uniform(-reach, reach, count) for reach in (1, 4, 110, 750, 1e5)]
    return np.concatenate([SPECIAL, anything, np.arange(1000) * (math.pi / 2), *ordinary]).astype(dtype)


def units_off(actual, expected):
    """The greatest error. What is not finite must be the same, and so must the signs of zeros."""
    rounded = expected.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
    return float((abs(actual - expected)[finite] / np.spacing(abs(rounded[finite]))).max())


def error_of(name, dtype):
    x = samples(dtype)
    return units_off(getattr(flow, name)(flow.tensor(x)).numpy(), UNARY[name][0](x.astype(WIDER[dtype])))


def pairs(dtype):
    grid = np.array(np.meshgrid(SPECIAL, SPECIAL), dtype).reshape(2, -1)
    x, y = samples(dtype), samples(dtype, 1)
    to_the_ends = y / np.log(abs(x))  # exponents that take powers all over the range
    return np.concatenate([grid[0], x, x, abs(x)]), np.concatenate([grid[1], y, y[::-1].round(), to_the_ends])


@floats
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(name, dtype):
    assert error_of(name, dtype) <= UNARY[name][1]


@floats
@pytest.mark.parametrize(("name", "reference", "units"), [("pow", np.power, 1), ("atan2", np.arctan2, 2)])
def test_functions_of_two_numbers(name, reference, units, dtype):
    x, y = pairs(dtype)
    actual = getattr(flow, name)(flow.tensor(x), flow.tensor(y)).numpy()
    assert units_off(actual, reference(x.astype(WIDER[dtype]), y.astype(WIDER[dtype]))) <= units


@pytest.mark.slow
def test_special_functions_of_float32_keep_its_digits():
    """They take shorter series than those of float64."""
    x = flow.tensor(samples("float32"))
    shares = flow.cat([x, x.abs() % 1, 1 - x.abs() % 1e-4])
    for name, given, units in (
        ("erfinv", shares, 3),
        ("ndtri", shares, 4),
        ("ndtr", x, 6),
        ("gammaln", x.abs(), 1),
        ("i0", x, 1),
        ("i1e", x, 1),
    ):
        function = getattr(flow.special, name)
        assert units_off(function(given).numpy(), function(given.double()).numpy()) <= units, name


def test_the_share_that_gelu_keeps():
    x = flow.tensor(samples("float32"))
    x = x[~(x.abs() < 1e-30)]
    shares = (flow.nn.functional.gelu(each).double() / x.double() for each in (x, x.double()))
    assert_close(*shares, 0, np.finfo("float32").eps)
    assert_same(flow.nn.functional.gelu(x[9]), flow.nn.functional.gelu(x)[9])


@floats
def test_remainders_are_exact(dtype):
    x, y = pairs(dtype)
    assert units_off(flow.fmod(flow.tensor(x), flow.tensor(y)).numpy(), np.fmod(x, y)) == 0


@floats
def test_whole_powers_and_their_logarithms_are_exact(dtype):
    cases = [(base, power, base**power) for base in range(-300, 300) for power in range(24) if abs(base**power) < 2**24]
    base, power, expected = flow.tensor(np.array(cases, dtype)).T.contiguous()
    assert_same(base**power, expected)
    assert flow.tensor(10 ** np.arange(11, dtype=dtype)).log10().tolist() == list(range(11))
    exponents = flow.tensor(np.arange(-149, 128, dtype=dtype))
    assert_same(exponents.exp2().log2(), exponents)


@pytest.mark.parametrize("name", ["sin", "exp", "log"])
def test_bits_depend_on_neither_the_lane_nor_the_neighbours(name):
    x = flow.tensor(samples("float32", count=20))
    assert_same(getattr(flow, name)(x[:, None].expand(-1, 40))[:, 0], getattr(flow, name)(x))


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16], ids=str)
def test_half_precision_is_rounded_alike_in_vectors_and_alone(dtype):
    x = flow.tensor(samples("float32", count=2000))
    assert_same(x[:, None].expand(-1, 40).to(dtype)[:, 0].view(flow.int16), x.to(dtype).view(flow.int16))


@pytest.mark.slow
@pytest.mark.parametrize("level", ["avx2", "sse4"])
def test_on_smaller_instruction_sets(level):
    """Without fused multiply-adds, a result may be a unit further off."""
    skip_unless_narrower(level)
    script = f"""
from tests.kernels.test_cpu_maths import UNARY, error_of
for name, (_, units) in UNARY.items():
    for dtype in ("float32", "float64"):
        assert error_of(name, dtype) <= units + {int(level == "sse4")}, (name, dtype, error_of(name, dtype))
"""
    run_python(script, cwd=ROOT, env={"MINITENSOR_CPU": level})
