"""Further pointwise maths."""

import math
import operator
from dataclasses import replace

import numpy as np

from tests.ops.table.pointwise import BOOL, named, pointwise
from tests.ops.table.row import (
    FLOATS,
    INTEGERS,
    NONZERO,
    NUMBERS,
    POSITIVE,
    TIED,
    Input,
    Refusal,
    X,
    floating,
    method,
    ones,
)

INSIDE, COUNT = Input(low=-0.9, high=0.9), Input(low=0, high=6)
erf, erfc = (np.vectorize(f, otypes=[float]) for f in (math.erf, math.erfc))


def erfinv(x):
    y = np.zeros_like(x)
    for _ in range(12):
        y = y - (erf(y) - x) * np.exp(y * y) * math.sqrt(math.pi) / 2
    return np.where(x == 1, np.inf, y)


def real(name, reference=None, *inputs, **keywords):
    """A row for a function that gives floats and has an in-place form. By default NumPy has its reference."""
    return named(name, reference or getattr(np, name), inputs or (X,), result=floating, in_place=True, **keywords)


def stored(name, reference, *inputs):
    """A row for the in-place form of a test, which keeps its target's dtype."""
    call = method(f"{name}_")
    return pointwise(f"{name}_", lambda _, x, *rest: call(x.clone(), *rest), reference, inputs, differentiable=False)


ROWS = [
    real("tan", None, Input(low=-1.25, high=1.25)),
    *(real(name, None, INSIDE) for name in ("asin", "acos", "atanh")),
    *(real(name) for name in ("atan", "sinh", "cosh", "asinh", "exp2", "deg2rad", "rad2deg", "sinc")),
    real("acosh", None, Input(low=1)),
    *(real(name, None, POSITIVE) for name in ("log2", "log10")),
    real("erf", erf),
    real("erfc", erfc),
    real("erfinv", erfinv, INSIDE),
    real("logit", lambda x: np.log(x.clip(0.25, 0.75) / (1 - x.clip(0.25, 0.75))), Input(low=0, high=1), eps=0.25),
    real("atan2", None, X, NONZERO),
    real("copysign", None, X, X),
    real("xlogy", lambda x, y: x * np.log(y), X, POSITIVE),
    named("hypot", np.hypot, (X, X), FLOATS, in_place=True),
    *(named(name, getattr(np, name), (X, X), FLOATS) for name in ("logaddexp", "logaddexp2")),
    named("round decimals", lambda x: np.round(x, 1), dtypes=FLOATS, decimals=1),
    named("frac", lambda x: x - np.trunc(x), dtypes=FLOATS, in_place=True),
    named("lerp", lambda x, y, w: x + w * (y - x), (X, X, Input(low=0, high=1)), FLOATS, in_place=True),
    named("addcmul", lambda x, a, b: x + 2 * a * b, (X, X, X), NUMBERS, in_place=True, value=2),
    named("addcdiv", lambda x, a, b: x - 0.5 * a / b, (X, X, NONZERO), FLOATS, in_place=True, value=-0.5),
    named("rsub", lambda x, y: y - 2 * x, (X, X), NUMBERS, alpha=2),
    *(named(name, getattr(np, name), (X, X)) for name in ("fmax", "fmin")),
    named("nan_to_num", np.copy, in_place=True),
    replace(
        named("heaviside", lambda x, y: np.where(x == 0, y, x > 0), (TIED, X), in_place=True), differentiable=False
    ),
    named("signbit", lambda x: x < 0, result=BOOL),
    named("bitwise_left_shift", np.left_shift, (X, COUNT), INTEGERS, in_place=operator.ilshift),
    named("bitwise_right_shift", np.right_shift, (X, COUNT), INTEGERS, in_place=operator.irshift),
    stored("ge", np.greater_equal, TIED, TIED),
    *(replace(stored(name, getattr(operator, name), TIED, TIED), slow=True) for name in ("eq", "ne", "lt", "le", "gt")),
    stored("logical_not", np.logical_not, TIED),
]

REFUSALS = [
    Refusal(lambda f: ones(3, dtype="int64").erf_(), RuntimeError, "erf_: .*float32.*int64"),
    Refusal(lambda f: ones(3).eq_(ones(2, 3)), RuntimeError, r"eq_: .*\[2, 3\].*\[3\]"),
    Refusal(lambda f: ones(3, dtype="int64").logit_(), RuntimeError, "logit_: .*float32.*int64"),
    Refusal(lambda f: f.round(ones(3, dtype="int64"), decimals=1), RuntimeError, "round: .*int64"),
    Refusal(lambda f: f.heaviside(ones(3), ones(3, dtype="int64")), RuntimeError, "heaviside: .*float32.*int64"),
]
