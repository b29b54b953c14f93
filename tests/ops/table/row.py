"""What a row of the op table is, and how its inputs are made."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import minitensor as flow
from minitensor.nn import functional

# The device of every input, as the `device` fixture sets it. Rows that make tensors put them where their inputs are
DEVICE = "cpu"

HALVES = ("float16", "bfloat16")  # a row takes these if it takes float32
FLOATS = ("float32", "float64")
INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
NUMBERS = (*FLOATS, *INTEGERS)
ALL = (*NUMBERS, "bool")

N = "N"  # a size that the checks choose: small, zero, or large enough to be shared among threads
IMAGES = (N, 3, 4, 5)


class Library:
    """The functions of some modules under one name, so that a row can also be run on another library."""

    def __init__(self, *modules, **functions):
        for module in reversed(modules):
            vars(self).update({name: value for name, value in vars(module).items() if not name.startswith("_")})
        vars(self).update(functions)


OURS = Library(flow, functional)


class Input(NamedTuple):
    shape: tuple = IMAGES
    low: float = -4
    high: float = 4
    dtype: str | None = None  # if fixed, where others take the dtype under test
    whole: bool = False  # so that there are ties
    nonzero: bool = False
    constant: bool = False  # has no gradient

    def draw(self, rng, dtype, shape):
        dtype = self.dtype or dtype
        if dtype in FLOATS and not self.whole:
            values = rng.uniform(self.low, self.high, shape)
        else:
            least = math.ceil(self.low if dtype not in ("uint8", "bool") else max(self.low, 0))
            values = rng.integers(least, 1 if dtype == "bool" else self.high, shape, endpoint=True)
        return np.array(np.where(abs(values) < 0.5, 1, values) if self.nonzero else values, dtype)


X = Input()
POSITIVE, NONZERO, TIED = Input(low=0.25), Input(nonzero=True), Input(low=-2, high=2, whole=True)
MASK = Input(dtype="bool")


def same(dtype):
    return dtype


def floating(dtype):
    return dtype if dtype in FLOATS else "float32"


def widened(dtype):
    return dtype if dtype in FLOATS else "int64"


def always(result):
    return lambda dtype: result


def with_indices(dtype):
    return dtype, "int64"


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


@dataclass(frozen=True)
class Row:
    name: str  # the op as errors name it, and after a space what sets this row apart
    call: Callable  # (library, *tensors)
    reference: Callable  # (*arrays), which are float64 or int64
    inputs: tuple = (X,)
    dtypes: tuple = ALL  # any other must be refused
    result: Callable = same  # from the dtype under test, that of the result or of each result
    in_place: Callable | None = None  # (*tensors)
    differentiable: bool = True  # if the first result is a float
    zero_dim: bool = False  # also takes inputs that are all 0-dim
    empty: bool = True  # also takes N = 0
    view: bool = False  # shares the memory of its first input
    strides: bool = False  # has PyTorch's strides
    peer: bool = True  # PyTorch gives the same values
    traces: bool = True  # False if it reads values on the host, as for a shape that depends on them
    slow: bool = False  # all its checks are, since it compiles many kernels or is seldom used

    def __str__(self):
        return self.name.replace(" ", "-")

    @property
    def has_gradient(self):
        return self.differentiable and "float64" in self.dtypes and listed(self.result("float64"))[0] in FLOATS

    @property
    def usual_dtype(self):
        return "float32" if "float32" in self.dtypes else "int64"

    @property
    def variables(self):
        """The places of the inputs that have gradients."""
        return [place for place, x in enumerate(self.inputs) if self.has_gradient and not (x.dtype or x.constant)]

    def arrays(self, dtype, n=2, zero_dim=False):
        rng = np.random.default_rng(0)
        shapes = [() if zero_dim else [n if size is N else size for size in x.shape] for x in self.inputs]
        return [x.draw(rng, dtype, shape) for x, shape in zip(self.inputs, shapes, strict=True)]

    def run(self, tensors, library=OURS):
        return listed(self.call(library, *tensors))

    def expected(self, arrays, dtype):
        """The reference's results: floats with all their digits, and others wrapped into their dtypes."""
        kinds = listed(self.result(dtype))
        wide = "float64" if dtype in FLOATS or kinds[0] in FLOATS else "bool" if dtype == "bool" else "int64"
        arrays = [array if x.dtype else array.astype(wide) for x, array in zip(self.inputs, arrays, strict=True)]
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = listed(self.reference(*arrays))
        pairs = zip(results, kinds, strict=True)
        return [np.asarray(result).astype("float64" if kind in FLOATS else kind) for result, kind in pairs]


class Refusal(NamedTuple):
    """A bad call, and a pattern for its message: the op's name, and then the values at fault."""

    call: Callable  # (library)
    error: type
    pattern: str


def tensor(data, **options):
    return flow.tensor(data, device=DEVICE, **options)


def ones(*shape, dtype="float32"):
    return tensor(np.ones(shape, dtype))


def method(name, *arguments, **keywords):
    """The call of a method of the first input, on the other inputs and then on these arguments."""
    return lambda x, *others: getattr(x, name)(*others, *arguments, **keywords)


def function(name, *arguments, **keywords):
    """The call of a library's function, on the inputs and then on these arguments."""
    return lambda library, *tensors: getattr(library, name)(*tensors, *arguments, **keywords)
